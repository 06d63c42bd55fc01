//! The I/O object of an active hyper connection. It estimates the size of hyper's buffers, and
//! detects hyper's automatic responses to malformed requests.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::{StatusCode, Version};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::downstream::connection_state::ConnectionState;
use crate::downstream::handler::{Handler, MalformedRequest};
use crate::downstream::limits::MAX_HEAD_BYTES;
use crate::downstream::malformed::MalformedRequestReporter;
use crate::downstream::memory::MemoryCharge;
use crate::runtime::PrefixedIo;

/// hyper's initial buffers, and the state of one request.
const BASE_MEMORY_BYTES: usize = 24 << 10;
/// A tunnel's two copy buffers, and the state of its two connections.
const TUNNEL_MEMORY_BYTES: usize = 32 << 10;
/// A read or write up to this size fits in hyper's initial buffers.
const SMALL_TRANSFER_BYTES: usize = 4 << 10;
/// hyper doubles its read buffer after a full read, while the previous one is still referenced.
const READ_BUFFER_FACTOR: usize = 3;
/// The size of a read under memory pressure. hyper doubles its buffer when a read fills it, so this
/// is below a power of two.
const LIMITED_READ_BYTES: usize = 15 << 10;

/// The transport of an HTTP/1 connection, above TLS.
pub struct Http1Io<T, H> {
    io: PrefixedIo<T>,
    reporter: MalformedRequestReporter<H>,
    charge: MemoryCharge,
    /// The bytes read since the last write, except those of a request body. An incomplete head
    /// accumulates them.
    unanswered_bytes: usize,
    peak_read_bytes: usize,
    /// The most that hyper has had queued for the current response.
    peak_write_bytes: usize,
    has_unflushed_bytes: bool,
    is_read_limited: bool,
    is_tunnel: bool,
}

impl<T, H: Handler> Http1Io<T, H> {
    pub fn new(
        io: PrefixedIo<T>,
        connection: Arc<ConnectionState>,
        reporter: MalformedRequestReporter<H>,
    ) -> Self {
        Self {
            io,
            reporter,
            charge: MemoryCharge::new(connection, BASE_MEMORY_BYTES),
            unanswered_bytes: 0,
            peak_read_bytes: 0,
            peak_write_bytes: 0,
            has_unflushed_bytes: false,
            is_read_limited: false,
            is_tunnel: false,
        }
    }

    pub fn into_inner(self) -> PrefixedIo<T> {
        self.io
    }

    fn record_read(&mut self, byte_count: usize) {
        self.unanswered_bytes = MAX_HEAD_BYTES.min(self.unanswered_bytes + byte_count);
        let charged_bytes = self.peak_read_bytes.max(SMALL_TRANSFER_BYTES);
        if self.unanswered_bytes > charged_bytes
            && self.charge.get_connection().lock().activity.has_unread_body
        {
            self.unanswered_bytes = 0;
        }
        let buffered_bytes = byte_count.max(self.unanswered_bytes);
        if !self.is_tunnel && buffered_bytes > charged_bytes {
            self.peak_read_bytes = buffered_bytes;
            self.update_charge();
            self.is_read_limited = self.charge.get_connection().guard.is_under_memory_pressure();
        }
    }

    fn record_write(&mut self, queued_bytes: usize) {
        self.unanswered_bytes = 0;
        if !self.is_tunnel && queued_bytes > self.peak_write_bytes.max(SMALL_TRANSFER_BYTES) {
            self.peak_write_bytes = queued_bytes;
            self.update_charge();
        }
    }

    /// Records that hyper's write buffer is empty. Wakes the connection's task `cx` if the response
    /// body is waiting for that.
    fn record_flush(&mut self, cx: &Context<'_>) {
        let mut fields = self.charge.get_connection().lock();
        let is_responding = fields.activity.is_responding;
        fields.has_unflushed_response = is_responding;
        let was_body_paused = std::mem::take(&mut fields.is_response_body_paused);
        drop(fields);
        if was_body_paused {
            cx.waker().wake_by_ref();
        }
        if !is_responding && self.peak_write_bytes > 0 {
            self.peak_write_bytes = 0;
            self.update_charge();
        }
    }

    fn update_charge(&mut self) {
        self.is_tunnel = self.charge.get_connection().lock().is_upgraded;
        let byte_count = if self.is_tunnel {
            TUNNEL_MEMORY_BYTES
        } else {
            BASE_MEMORY_BYTES + READ_BUFFER_FACTOR * self.peak_read_bytes + self.peak_write_bytes
        };
        self.charge.set_byte_count(byte_count);
    }

    /// Reports a malformed request if `output`, the first bytes since a flush, is an error response
    /// that did not come from the handler.
    fn detect_automatic_response(&mut self, output: &[u8]) {
        let Some(status) = parse_client_error_status(output) else { return };
        let fields = self.charge.get_connection().lock();
        let is_automatic = !fields.has_unflushed_response && !fields.is_upgraded;
        drop(fields);
        if is_automatic {
            self.reporter.report_request(MalformedRequest { version: Version::HTTP_11, status });
        }
    }
}

/// Returns the status if `output` starts with the status line of a 4xx response.
fn parse_client_error_status(output: &[u8]) -> Option<StatusCode> {
    let code = output.strip_prefix(b"HTTP/1.")?.get(2..5)?;
    StatusCode::from_bytes(code).ok().filter(StatusCode::is_client_error)
}

impl<T: AsyncRead + Unpin, H: Handler> AsyncRead for Http1Io<T, H> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let initial_length = buffer.filled().len();
        if self.is_read_limited && buffer.remaining() > LIMITED_READ_BYTES {
            let mut limited = ReadBuf::new(buffer.initialize_unfilled_to(LIMITED_READ_BYTES));
            ready!(Pin::new(&mut self.io).poll_read(cx, &mut limited))?;
            let byte_count = limited.filled().len();
            buffer.advance(byte_count);
        } else {
            ready!(Pin::new(&mut self.io).poll_read(cx, buffer))?;
        }
        self.record_read(buffer.filled().len() - initial_length);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin, H: Handler> AsyncWrite for Http1Io<T, H> {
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
        if !self.has_unflushed_bytes
            && let Some(first) = buffers.first()
        {
            self.has_unflushed_bytes = true;
            self.detect_automatic_response(first);
        }
        ready!(self.reporter.poll_delay(cx));
        self.record_write(buffers.iter().map(|buffer| buffer.len()).sum());
        Pin::new(&mut self.io).poll_write_vectored(cx, buffers)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.has_unflushed_bytes {
            self.has_unflushed_bytes = false;
            self.record_flush(cx);
        }
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_4xx_status_line_is_parsed() {
        let status = parse_client_error_status(b"HTTP/1.1 414 URI Too Long\r\n");
        assert_eq!(status, Some(StatusCode::URI_TOO_LONG));
        for output in ["HTTP/1.1 200 OK\r\n", "HTTP/1.1 4", "<p>error 400", ""] {
            assert_eq!(parse_client_error_status(output.as_bytes()), None, "{output}");
        }
    }
}
