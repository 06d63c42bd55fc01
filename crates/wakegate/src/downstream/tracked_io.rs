//! A socket whose reads and writes update the connection's activity.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

use super::connection_state::ConnectionState;
use super::timeouts::{Mode, ShutdownState};
use crate::runtime::CoalescingStream;
use crate::runtime::clock::MonotonicTime;

/// An HTTP/2 write up to this size may be only a PING acknowledgement, which is not activity.
const MAX_CONTROL_FRAME_BYTES: usize = 64;
const DISCARD_BUFFER_BYTES: usize = 16 << 10;
/// How often a suspended connection checks whether it may read again.
const SUSPENSION_CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// The socket of a [`ConnectionState`].
pub struct TrackedIo {
    connection: Arc<ConnectionState>,
    stream: CoalescingStream,
    suspension_timer: Option<Pin<Box<Sleep>>>,
    has_unflushed_bytes: bool,
    is_shut_down: bool,
}

impl TrackedIo {
    pub fn new(connection: Arc<ConnectionState>, stream: CoalescingStream) -> Self {
        Self {
            connection,
            stream,
            suspension_timer: None,
            has_unflushed_bytes: false,
            is_shut_down: false,
        }
    }

    /// Ready when the memory budgets allow the connection to read.
    fn poll_read_permitted(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while self.connection.guard.must_suspend_reads() {
            let timer = self
                .suspension_timer
                .get_or_insert_with(|| Box::pin(sleep(SUSPENSION_CHECK_INTERVAL)));
            ready!(timer.as_mut().poll(cx));
            self.suspension_timer = None;
        }
        self.suspension_timer = None;
        Poll::Ready(())
    }

    /// Records the `result` of a write, which holds the number of bytes written, and returns it.
    fn record_write(&self, result: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        let activity = &mut self.connection.lock().activity;
        let Poll::Ready(completed) = &result else {
            activity.write_blocked_since.get_or_insert_with(MonotonicTime::now);
            return result;
        };
        activity.write_blocked_since = None;
        let threshold = if activity.mode == Mode::Http2 { MAX_CONTROL_FRAME_BYTES } else { 0 };
        if completed.as_ref().is_ok_and(|&byte_count| byte_count > threshold) {
            activity.last_activity_at = MonotonicTime::now();
        }
        result
    }

    /// Discards input until EOF, or until none is available and the client has nothing to send.
    fn poll_discard_input(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut storage = [MaybeUninit::uninit(); DISCARD_BUFFER_BYTES];
        loop {
            let mut buffer = ReadBuf::uninit(&mut storage);
            let result = Pin::new(&mut self.stream).poll_read(cx, &mut buffer)?;
            let activity = &mut self.connection.lock().activity;
            let may_be_sending = activity.has_unread_body
                || activity.head_started_at.is_some()
                || activity.mode == Mode::Http2;
            if result.is_pending() && may_be_sending {
                return Poll::Pending;
            }
            if buffer.filled().is_empty() {
                return Poll::Ready(Ok(()));
            }
            // Unexpected input, such as pipelined requests, may be followed by more.
            activity.has_unread_body = true;
        }
    }
}

impl AsyncRead for TrackedIo {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_read_permitted(cx));
        let initial_length = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        let is_eof = buffer.filled().len() == initial_length;
        let activity = &mut self.connection.lock().activity;
        // An aborted connection must not start further requests or allocate more memory.
        if activity.shutdown_state == ShutdownState::Aborted {
            buffer.set_filled(initial_length);
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        match activity.mode {
            Mode::Tunnel if is_eof => activity.half_closed_since = Some(MonotonicTime::now()),
            Mode::Tunnel => activity.last_activity_at = MonotonicTime::now(),
            Mode::Http1 if activity.active_count == 0 && !is_eof => {
                activity.head_started_at.get_or_insert_with(MonotonicTime::now);
            }
            Mode::Http1 | Mode::Http2 => {}
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for TrackedIo {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buffer)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.has_unflushed_bytes = true;
        let result = Pin::new(&mut self.stream).poll_write_vectored(cx, buffers);
        self.record_write(result)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // hyper and h2 flush on every poll, mostly without having written.
        if !self.has_unflushed_bytes {
            return Poll::Ready(Ok(()));
        }
        let result = Pin::new(&mut self.stream).poll_flush(cx);
        ready!(self.record_write(result.map_ok(|()| 0)))?;
        self.has_unflushed_bytes = false;
        Poll::Ready(Ok(()))
    }

    /// Performs a lingering close. Closing a socket with unread input sends a TCP reset, which can
    /// discard a response that the client has not yet read. Input is therefore discarded until the
    /// client closes or the connection's deadline expires.
    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.is_shut_down {
            let result = Pin::new(&mut self.stream).poll_shutdown(cx);
            ready!(self.record_write(result.map_ok(|()| 0)))?;
            self.is_shut_down = true;
            let mut fields = self.connection.lock();
            fields.activity.half_closed_since = Some(MonotonicTime::now());
            if fields.resets_on_close {
                self.stream.with_tcp_stream(|stream| SockRef::from(stream).set_linger(None))?;
            }
        }
        if self.connection.lock().activity.mode == Mode::Tunnel {
            return Poll::Ready(Ok(()));
        }
        self.poll_discard_input(cx)
    }
}
