//! The I/O wrapper of an HTTP/1.1 connection.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Waker, ready};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use crate::upstream::connect::Stream;

/// The state that a connection shares with its [`UpstreamIo`], which hyper owns.
pub struct IoState {
    has_pending_write: AtomicBool,
    max_read_bytes: AtomicUsize,
}

impl Default for IoState {
    fn default() -> Self {
        Self { has_pending_write: false.into(), max_read_bytes: usize::MAX.into() }
    }
}

impl IoState {
    /// Whether the last write or flush was blocked or failed.
    pub fn has_pending_write(&self) -> bool {
        self.has_pending_write.load(Relaxed)
    }

    /// Limits each read to `byte_count`, which keeps hyper's adaptive buffer from growing.
    pub fn set_max_read_bytes(&self, byte_count: usize) {
        self.max_read_bytes.store(byte_count, Relaxed);
    }
}

/// Limits the size of reads, and defers a write error until the read side reaches EOF.
///
/// An upstream may respond before it has read the request body, and then close. The next write
/// fails, and hyper would return that error without reading the response (RFC 9112, section 9.5).
pub struct UpstreamIo {
    stream: Box<dyn Stream>,
    state: Arc<IoState>,
    is_read_closed: bool,
    /// The task whose write error is deferred.
    write_waker: Option<Waker>,
}

impl UpstreamIo {
    pub fn new(stream: Box<dyn Stream>, state: Arc<IoState>) -> Self {
        Self { stream, state, is_read_closed: false, write_waker: None }
    }

    /// Returns `result`, or `Pending` if it is an error and the read side is still open.
    fn defer_write_error<T>(
        &mut self,
        cx: &Context<'_>,
        result: Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        self.state.has_pending_write.store(!matches!(result, Poll::Ready(Ok(_))), Relaxed);
        if matches!(result, Poll::Ready(Err(_))) && !self.is_read_closed {
            self.write_waker = Some(cx.waker().clone());
            return Poll::Pending;
        }
        result
    }
}

impl AsyncRead for UpstreamIo {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let initial_length = buffer.filled().len();
        let max_read_bytes = self.state.max_read_bytes.load(Relaxed) as u64;
        let mut reader = (&mut self.stream).take(max_read_bytes);
        let result = ready!(Pin::new(&mut reader).poll_read(cx, buffer));
        if buffer.filled().len() == initial_length {
            self.is_read_closed = true;
            if let Some(waker) = self.write_waker.take() {
                waker.wake();
            }
        }
        Poll::Ready(result)
    }
}

impl AsyncWrite for UpstreamIo {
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
        let result = Pin::new(&mut self.stream).poll_write_vectored(cx, buffers);
        self.defer_write_error(cx, result)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let result = Pin::new(&mut self.stream).poll_flush(cx);
        self.defer_write_error(cx, result)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    /// Returns a stream whose peer has sent `b"response"` and closed.
    async fn open_closed_stream(state: &Arc<IoState>) -> io::Result<UpstreamIo> {
        let (stream, mut peer) = tokio::io::duplex(64);
        peer.write_all(b"response").await?;
        Ok(UpstreamIo::new(Box::new(stream), state.clone()))
    }

    #[tokio::test]
    async fn write_error_is_deferred_until_eof() -> io::Result<()> {
        let state = Arc::default();
        let mut stream = open_closed_stream(&state).await?;
        let mut cx = Context::from_waker(Waker::noop());
        assert!(Pin::new(&mut stream).poll_write(&mut cx, b"body").is_pending());
        assert!(state.has_pending_write());
        assert_eq!(stream.read_to_end(&mut Vec::new()).await?, 8);
        assert!(stream.write(b"body").await.is_err());
        Ok(())
    }

    #[tokio::test]
    async fn read_is_limited_to_max_read_bytes() -> io::Result<()> {
        let state = Arc::<IoState>::default();
        state.set_max_read_bytes(3);
        assert_eq!(open_closed_stream(&state).await?.read(&mut [0; 64]).await?, 3);
        Ok(())
    }
}
