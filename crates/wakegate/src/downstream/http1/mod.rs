//! An HTTP/1 connection that holds no buffers between requests.
//!
//! hyper allocates 16 KiB per connection, and more after a large body. A hyper connection is
//! therefore created when a request arrives, and destructured when it is idle.

mod io;
mod service;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::server::conn::http1::{Builder, UpgradeableConnection};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use super::connection_state::ConnectionState;
use super::handler::{Handler, Peer};
use super::limits::{MAX_BUFFER_BYTES, MAX_HEAD_BYTES};
use super::malformed::MalformedRequestReporter;
use crate::runtime::PrefixedIo;
use crate::runtime::clock::MonotonicTime;
use io::Http1Io;
use service::Http1Service;

/// A connection whose requests are less than this apart retains its buffers between them.
const BUFFER_RETENTION: Duration = Duration::from_secs(1);

type HyperConnection<T, H> = UpgradeableConnection<TokioIo<Http1Io<T, H>>, Http1Service<H>>;

/// A future that serves HTTP/1 on `T` until the connection closes or is upgraded.
pub struct Http1Connection<T, H: Handler> {
    connection: Arc<ConnectionState>,
    phase: Phase<T, H>,
    buffers_released_at: Option<MonotonicTime>,
    /// The current request arrived within [`BUFFER_RETENTION`] of `buffers_released_at`.
    retains_buffers: bool,
}

enum Phase<T, H: Handler> {
    /// Waiting for input, without buffers.
    Idle(PrefixedIo<T>, Http1Service<H>),
    Active(Box<HyperConnection<T, H>>),
    Closed,
}

impl<T, H> Http1Connection<T, H>
where
    T: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    H: Handler,
{
    pub fn new(
        io: PrefixedIo<T>,
        connection: Arc<ConnectionState>,
        peer: Arc<Peer>,
        handler: H,
    ) -> Self {
        let service = Http1Service { connection: connection.clone(), peer, handler };
        let phase = Phase::Idle(io, service);
        Self { connection, phase, buffers_released_at: None, retains_buffers: false }
    }

    /// Closes the connection after the active request.
    pub fn graceful_shutdown(mut self: Pin<&mut Self>) {
        self.resume_connection();
        if let Phase::Active(hyper_connection) = &mut self.phase {
            Pin::new(&mut **hyper_connection).graceful_shutdown();
        }
    }

    /// Changes the phase from `Idle` to `Active`.
    fn resume_connection(&mut self) {
        self.retains_buffers = (self.buffers_released_at)
            .is_some_and(|released_at| MonotonicTime::now() < released_at + BUFFER_RETENTION);
        self.phase = match std::mem::replace(&mut self.phase, Phase::Closed) {
            Phase::Idle(io, service) => {
                let reporter =
                    MalformedRequestReporter::new(service.handler.clone(), service.peer.clone());
                let io = Http1Io::new(io, self.connection.clone(), reporter);
                let hyper_connection = Builder::new()
                    .header_read_timeout(None)
                    .max_header_size(MAX_HEAD_BYTES)
                    .max_buf_size(MAX_BUFFER_BYTES)
                    .serve_connection(TokioIo::new(io), service);
                Phase::Active(Box::new(hyper_connection.with_upgrades()))
            }
            phase => phase,
        };
    }

    /// Changes the phase from `Active` to `Idle`.
    fn release_buffers(&mut self) {
        let Phase::Active(hyper_connection) = std::mem::replace(&mut self.phase, Phase::Closed)
        else {
            return;
        };
        let Some(parts) = hyper_connection.into_parts() else { return };
        let now = MonotonicTime::now();
        let mut io = parts.io.into_inner().into_inner();
        // Some clients send a line break after a body, which does not start a request.
        if !io.prefix.is_empty() || parts.read_buf.iter().any(|byte| !b"\r\n".contains(byte)) {
            io.prefix = [parts.read_buf, io.prefix].concat().into();
            self.connection.lock().activity.head_started_at = Some(now);
        }
        self.phase = Phase::Idle(io, parts.service);
        self.buffers_released_at = Some(now);
    }

    fn can_release_buffers(&self) -> bool {
        let retention = if self.retains_buffers { BUFFER_RETENTION } else { Duration::ZERO };
        self.connection.lock().activity.can_release_buffers(retention, MonotonicTime::now())
    }
}

impl<T, H> Future for Http1Connection<T, H>
where
    T: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    H: Handler,
{
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            match &mut self.phase {
                Phase::Idle(io, _) => match ready!(io.poll_fill(cx)) {
                    Ok(()) => self.resume_connection(),
                    Err(_) => return Poll::Ready(()),
                },
                Phase::Active(hyper_connection) => {
                    if Pin::new(&mut **hyper_connection).poll(cx).is_ready() {
                        return Poll::Ready(());
                    }
                    if !self.can_release_buffers() {
                        return Poll::Pending;
                    }
                    self.release_buffers();
                }
                Phase::Closed => return Poll::Ready(()),
            }
        }
    }
}
