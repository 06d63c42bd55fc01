//! Opens the listening sockets.

use std::io;
use std::net::SocketAddr;

use anyhow::{Context, bail};
use socket2::{Domain, Socket, Type};

use crate::config::{Config, ListenerKind};

const BACKLOG: i32 = 4096;
/// The value of `TCP_NOTSENT_LOWAT`. Without it the kernel queues megabytes for a slow client and
/// reports writability only when a third of them are sent, which would exceed `timeouts.stall`.
#[cfg(target_os = "linux")]
const MAX_UNSENT_BYTES: u32 = 128 << 10;

/// A listening socket.
pub struct Listener {
    pub(super) socket: Socket,
    pub address: SocketAddr,
    pub kind: ListenerKind,
}

/// Opens every listener of `config`, using the sockets in `LISTEN_FDS` where there are any.
pub fn bind_all(config: &Config) -> anyhow::Result<Vec<Listener>> {
    let configured: Vec<_> = config.iter_listeners().collect();
    let mut listeners = Vec::new();
    let mut replaced = Vec::new();
    for socket in take_inherited_sockets().context("cannot use the sockets in LISTEN_FDS")? {
        let address = get_local_address(&socket)?;
        let replaced_by_socket = select_replaced_listeners(address, &configured);
        let Some(&(_, kind)) = replaced_by_socket.first() else {
            bail!("the socket {address} in LISTEN_FDS matches no address in listen or tls.listen");
        };
        listeners.push(Listener::new(socket, kind)?);
        replaced.extend(replaced_by_socket);
    }
    for &(address, kind) in configured.iter().filter(|listener| !replaced.contains(listener)) {
        // "[::]" also accepts IPv4, unless IPv4 has its own listener on that port.
        let is_ipv6_only =
            configured.iter().any(|(other, _)| other.is_ipv4() && other.port() == address.port());
        let listener =
            bind_socket(address, is_ipv6_only).and_then(|socket| Listener::new(socket, kind));
        listeners.push(listener.with_context(|| format!("cannot listen on {address}"))?);
    }
    Ok(listeners)
}

/// Returns the entries of `configured` that an inherited socket bound to `inherited` replaces. They
/// all have the same kind, which becomes the socket's.
///
/// A socket that matches no address replaces `listen`, or `tls.listen` if `listen` is empty, so
/// that plain HTTP is served only if the config enables it.
fn select_replaced_listeners(
    inherited: SocketAddr,
    configured: &[(SocketAddr, ListenerKind)],
) -> Vec<(SocketAddr, ListenerKind)> {
    let matching = configured.iter().find(|(address, _)| {
        let are_wildcards = address.ip().is_unspecified() && inherited.ip().is_unspecified();
        address.port() == inherited.port() && (are_wildcards || address.ip() == inherited.ip())
    });
    let has_plain_listener = configured.iter().any(|(_, kind)| *kind == ListenerKind::Plain);
    let inherited_kind = match matching {
        Some(&(_, kind)) => kind,
        None if has_plain_listener => ListenerKind::Plain,
        None => ListenerKind::Tls,
    };
    let replaces_all_ports = matching.is_none() || inherited_kind == ListenerKind::Plain;
    let is_replaced = |&(address, kind): &(SocketAddr, ListenerKind)| {
        kind == inherited_kind && (replaces_all_ports || address.port() == inherited.port())
    };
    configured.iter().copied().filter(is_replaced).collect()
}

impl Listener {
    fn new(socket: Socket, kind: ListenerKind) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        // Accepted sockets inherit these options, which saves system calls per connection.
        socket.set_tcp_nodelay(true)?;
        #[cfg(target_os = "linux")]
        socket.set_tcp_notsent_lowat(MAX_UNSENT_BYTES)?;
        Ok(Self { address: get_local_address(&socket)?, socket, kind })
    }
}

fn get_local_address(socket: &Socket) -> io::Result<SocketAddr> {
    socket.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable.into())
}

fn bind_socket(address: SocketAddr, is_ipv6_only: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(is_ipv6_only)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

fn take_inherited_sockets() -> io::Result<Vec<Socket>> {
    let mut descriptors = listenfd::ListenFd::from_env();
    let mut sockets = Vec::new();
    for index in 0..descriptors.len() {
        sockets.extend(descriptors.take_tcp_listener(index)?.map(Socket::from));
    }
    Ok(sockets)
}

#[cfg(test)]
mod tests {
    use super::*;
    use ListenerKind::{Admin, Plain, Tls};

    fn select_replaced_ports(inherited: &str, configured: &[(u16, ListenerKind)]) -> Vec<u16> {
        let configured: Vec<_> =
            configured.iter().map(|&(port, kind)| (([0, 0, 0, 0], port).into(), kind)).collect();
        let inherited = inherited.parse().expect("the address is valid");
        let replaced = select_replaced_listeners(inherited, &configured);
        replaced.iter().map(|(address, _)| address.port()).collect()
    }

    #[test]
    fn matching_socket_replaces_its_address() {
        let configured = [(80, Plain), (443, Tls), (8443, Tls)];
        assert_eq!(select_replaced_ports("[::]:443", &configured), [443]);
    }

    #[test]
    fn unmatched_socket_replaces_the_plain_listeners() {
        let configured = [(80, Plain), (81, Plain), (443, Tls)];
        assert_eq!(select_replaced_ports("0.0.0.0:1", &configured), [80, 81]);
    }

    #[test]
    fn unmatched_socket_replaces_the_tls_listeners_if_plain_http_is_disabled() {
        assert_eq!(select_replaced_ports("0.0.0.0:1", &[(443, Tls), (9000, Admin)]), [443]);
    }

    #[test]
    fn unmatched_socket_never_replaces_the_admin_listener() {
        assert!(select_replaced_ports("0.0.0.0:1", &[(9000, Admin)]).is_empty());
    }
}
