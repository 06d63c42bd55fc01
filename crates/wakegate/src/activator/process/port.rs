//! Allocates the port on which a `command` must listen.
//!
//! The port is unbound while the function boots, and any process that bound it would pass the
//! readiness probe. It is therefore chosen so that neither the kernel nor another gateway
//! allocates it.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::RangeInclusive;

/// Above Linux's default ephemeral range, which `connect` and a `bind` to port 0 use.
const PORT_RANGE: RangeInclusive<u16> = 61_000..=u16::MAX;

/// A loopback TCP port that no other gateway on this host allocates until this is dropped.
pub struct ReservedPort {
    pub number: u16,
    /// The UDP port with the same number, which gateways use as a lock.
    _lock: UdpSocket,
}

impl ReservedPort {
    /// Reserves the first free port after a random offset into [`PORT_RANGE`].
    pub fn reserve_any() -> io::Result<Self> {
        let offset = RandomState::new().hash_one(0) as usize % PORT_RANGE.len();
        for number in PORT_RANGE.cycle().skip(offset).take(PORT_RANGE.len()) {
            match Self::reserve_number(number) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                result => return result,
            }
        }
        Err(io::Error::other(format!("no free port in {PORT_RANGE:?}")))
    }

    fn reserve_number(number: u16) -> io::Result<Self> {
        let address = (Ipv4Addr::LOCALHOST, number);
        let lock = UdpSocket::bind(address)?;
        TcpListener::bind(address)?;
        Ok(Self { number, _lock: lock })
    }
}

/// Returns `argv` with each `{port}` replaced by `port`.
pub fn substitute_port(argv: &[String], port: u16) -> Vec<String> {
    argv.iter().map(|argument| argument.replace("{port}", &port.to_string())).collect()
}
