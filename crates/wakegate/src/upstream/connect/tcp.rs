//! TCP connection attempts, staggered across addresses as in Happy Eyeballs (RFC 8305).

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use rustix::io::Errno;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

/// The delay before the next address is tried, as RFC 8305, section 5 recommends.
const CONNECTION_ATTEMPT_DELAY: Duration = Duration::from_millis(250);
/// Bounds the sockets that one connect holds.
const MAX_ADDRESSES: usize = 16;

/// Connects to `address`, with `TCP_NODELAY`.
pub async fn connect_address(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    // On loopback, a socket whose ephemeral port equals the destination port connects to itself.
    if stream.local_addr()? == stream.peer_addr()? {
        stream.set_zero_linger()?;
        return Err(ErrorKind::ConnectionRefused.into());
    }
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// Returns the first connection to any of `addresses` that is established. The next attempt starts
/// when one fails or after [`CONNECTION_ATTEMPT_DELAY`], and the earlier ones continue.
pub async fn connect_first(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let mut remaining = interleave_families(addresses).into_iter().take(MAX_ADDRESSES);
    let mut attempts = JoinSet::new();
    let mut errors = Vec::new();
    loop {
        if let Some(address) = remaining.next() {
            attempts.spawn(connect_address(address));
        }
        tokio::select! {
            result = attempts.join_next() => match result.transpose()? {
                Some(Ok(stream)) => return Ok(stream),
                Some(Err(error)) => errors.push(error),
                None => return Err(select_error(errors)),
            },
            () = tokio::time::sleep(CONNECTION_ATTEMPT_DELAY), if remaining.len() > 0 => {}
        }
    }
}

/// Reorders `addresses` so that IPv4 and IPv6 alternate, starting with the first address.
fn interleave_families(addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
    let prefers_ipv6 = addresses.first().is_some_and(SocketAddr::is_ipv6);
    let (preferred, fallback): (Vec<_>, Vec<_>) =
        addresses.into_iter().partition(|address| address.is_ipv6() == prefers_ipv6);
    let mut fallback = fallback.into_iter();
    let mut interleaved = Vec::new();
    for address in preferred {
        interleaved.push(address);
        interleaved.extend(fallback.next());
    }
    interleaved.extend(fallback);
    interleaved
}

/// Returns the one of `errors` that describes the upstream best. "Connection refused" is returned
/// only if every other address is refused or unreachable, as `::1` is on a host without IPv6.
fn select_error(errors: Vec<io::Error>) -> io::Error {
    let get_priority = |error: &io::Error| match error.kind() {
        ErrorKind::NetworkUnreachable
        | ErrorKind::HostUnreachable
        | ErrorKind::AddrNotAvailable => 0,
        _ if Errno::from_io_error(error) == Some(Errno::AFNOSUPPORT) => 0,
        ErrorKind::ConnectionRefused => 1,
        _ => 2,
    };
    let error = errors.into_iter().max_by_key(get_priority);
    error.unwrap_or_else(|| io::Error::new(ErrorKind::NotFound, "host resolved to no address"))
}

#[cfg(test)]
mod tests {
    use tokio::net::{TcpListener, TcpSocket};

    use super::*;

    /// A loopback socket that refuses connections until `listen` is called.
    fn bind_socket() -> io::Result<TcpSocket> {
        let socket = TcpSocket::new_v4()?;
        socket.bind(([127, 0, 0, 1], 0).into())?;
        Ok(socket)
    }

    #[test]
    fn families_alternate_and_keep_their_order() {
        let parse_addresses = |list: &str| -> Vec<SocketAddr> {
            list.split(' ').map(|address| address.parse().expect("address")).collect()
        };
        assert_eq!(
            interleave_families(parse_addresses(
                "[::1]:1 [::1]:2 127.0.0.1:3 127.0.0.1:4 127.0.0.1:5"
            )),
            parse_addresses("[::1]:1 127.0.0.1:3 [::1]:2 127.0.0.1:4 127.0.0.1:5")
        );
    }

    #[test]
    fn refusal_takes_priority_over_unreachable_addresses_only() {
        for (other, expected) in [
            (Errno::NETUNREACH, Errno::CONNREFUSED),
            (Errno::HOSTUNREACH, Errno::CONNREFUSED),
            (Errno::ADDRNOTAVAIL, Errno::CONNREFUSED),
            (Errno::AFNOSUPPORT, Errno::CONNREFUSED),
            (Errno::MFILE, Errno::MFILE),
        ] {
            for errors in [[other, Errno::CONNREFUSED], [Errno::CONNREFUSED, other]] {
                let error = select_error(errors.map(io::Error::from).into());
                assert_eq!(Errno::from_io_error(&error), Some(expected), "{errors:?}");
            }
        }
    }

    #[tokio::test]
    async fn connect_skips_addresses_that_refuse_or_drop_syns() -> io::Result<()> {
        let refusing = bind_socket()?;
        // Linux drops SYNs while the accept queue is full, and a backlog of 0 holds one entry.
        let full = bind_socket()?.listen(0)?;
        let _queued = TcpStream::connect(full.local_addr()?).await?;
        let accepting = TcpListener::bind("127.0.0.1:0").await?;
        let addresses = vec![full.local_addr()?, refusing.local_addr()?, accepting.local_addr()?];
        assert_eq!(connect_first(addresses).await?.peer_addr()?, accepting.local_addr()?);
        Ok(())
    }
}
