//! The task of one downstream connection.

use std::io;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use super::connection_state::ConnectionState;
use super::handler::{Handler, Peer};
use super::handshake::{Transport, perform_handshake};
use super::http1::Http1Connection;
use super::http2::serve_http2;
use super::registry::ConnectionGuard;
use super::timeouts::Mode;
use super::tracked_io::TrackedIo;
use crate::config::ListenerKind;
use crate::runtime::{CoalescingStream, PrefixedIo};

/// An accepted socket on its way to the worker that serves it.
pub enum AcceptedSocket {
    /// It stays on the worker that accepted it.
    Local(TcpStream),
    /// It must be registered with the poller of another worker.
    Transferred(io::Result<std::net::TcpStream>),
}

impl AcceptedSocket {
    fn into_tcp_stream(self) -> io::Result<TcpStream> {
        match self {
            Self::Local(stream) => Ok(stream),
            Self::Transferred(stream) => TcpStream::from_std(stream?),
        }
    }
}

/// Serves the connection from `ip` on `socket` until it closes or is upgraded.
pub async fn serve_connection(
    socket: AcceptedSocket,
    ip: IpAddr,
    listener_kind: ListenerKind,
    guard: ConnectionGuard,
    handler: impl Handler,
) {
    let Ok(stream) = socket.into_tcp_stream().map(CoalescingStream::new) else { return };
    let config = handler.get_connection_config();
    let connection = ConnectionState::new(stream.clone(), guard, config.timeouts);
    // Each phase is boxed, so that a connection occupies memory only for its current phase.
    let handshake = Box::pin(async {
        let io = TrackedIo::new(connection.clone(), stream);
        let handshake = pin!(perform_handshake(&connection, io, ip, listener_kind, config));
        connection.run_with_timeouts(handshake, None).await
    });
    let Some(Ok((ip, transport))) = handshake.await else { return };
    let peer = Arc::new(Peer::new(ip, listener_kind));
    let serving = match transport {
        Transport::Plain(io) => serve_http(io, &connection, peer.clone(), handler),
        Transport::Tls(stream) => {
            let io = PrefixedIo { prefix: Bytes::new(), inner: stream };
            serve_http(io, &connection, peer.clone(), handler)
        }
    };
    serving.await;
    // A request may retain `peer` for longer, and an extension may refer back to it.
    peer.extensions.lock().clear();
}

/// Returns the future that serves the negotiated HTTP version on `io`.
fn serve_http<'a, T>(
    io: PrefixedIo<T>,
    connection: &'a Arc<ConnectionState>,
    peer: Arc<Peer>,
    handler: impl Handler,
) -> Pin<Box<dyn Future<Output = ()> + Send + 'a>>
where
    T: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    if connection.lock().activity.mode == Mode::Http2 {
        return Box::pin(serve_http2(io, connection, peer, handler));
    }
    let mut http1 = Box::new(Http1Connection::new(io, connection.clone(), peer, handler));
    Box::pin(async move {
        let http1 = Pin::new(&mut *http1);
        connection.run_with_timeouts(http1, Some(Http1Connection::graceful_shutdown)).await;
    })
}
