//! The I/O object of an h2 connection. It passes all traffic to the frame inspector.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::Version;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::downstream::frame_inspector::SharedInspector;
use crate::downstream::handler::{Handler, MalformedRequest};
use crate::downstream::malformed::MalformedRequestReporter;

/// The transport of an HTTP/2 connection, above TLS.
pub struct Http2Io<T, H> {
    pub io: T,
    pub inspector: SharedInspector,
    pub reporter: MalformedRequestReporter<H>,
}

impl<T: AsyncRead + Unpin, H: Handler> AsyncRead for Http2Io<T, H> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.reporter.poll_delay(cx));
        let initial_length = buffer.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, buffer))?;
        let input = &buffer.filled()[initial_length..];
        self.inspector.update(|inspector| inspector.record_input(input));
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin, H: Handler> AsyncWrite for Http2Io<T, H> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buffer)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { io, inspector, reporter } = self.get_mut();
        let output = buffers.iter().map(|buffer| &**buffer);
        inspector.update(|inspector| {
            inspector.find_rejections(output.clone(), |status| {
                reporter.report_request(MalformedRequest { version: Version::HTTP_2, status });
            });
            ready!(reporter.poll_delay(cx));
            let Poll::Ready(byte_count) = Pin::new(io).poll_write_vectored(cx, buffers)? else {
                inspector.record_blocked_write();
                return Poll::Pending;
            };
            inspector.record_output(output, byte_count);
            Poll::Ready(Ok(byte_count))
        })
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
