//! An I/O wrapper that replays bytes already read from a transport.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// The maximum length of the prefix that [`PrefixedIo::poll_fill`] reads.
const MAX_FILL_BYTES: usize = 4096;

/// A transport whose reads return `prefix` first, then the bytes of `inner`.
pub struct PrefixedIo<T> {
    pub prefix: Bytes,
    pub inner: T,
}

impl<T: AsyncRead + Unpin> PrefixedIo<T> {
    /// Reads from `inner` into `prefix` if `prefix` is empty. It stays empty at EOF.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.prefix.is_empty() {
            let mut storage = [MaybeUninit::uninit(); MAX_FILL_BYTES];
            let mut read_buffer = ReadBuf::uninit(&mut storage);
            ready!(Pin::new(&mut self.inner).poll_read(cx, &mut read_buffer))?;
            self.prefix = Bytes::copy_from_slice(read_buffer.filled());
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for PrefixedIo<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let length = self.prefix.len().min(buf.remaining());
        if length == 0 {
            return Pin::new(&mut self.inner).poll_read(cx, buf);
        }
        buf.put_slice(&self.prefix[..length]);
        self.prefix.advance(length);
        if self.prefix.is_empty() {
            // An empty `Bytes` still references its allocation.
            self.prefix = Bytes::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for PrefixedIo<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.inner.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use tokio::io::AsyncReadExt;

    use super::*;

    fn build_io(prefix: &'static str, inner: &'static str) -> PrefixedIo<&'static [u8]> {
        PrefixedIo { prefix: prefix.into(), inner: inner.as_bytes() }
    }

    #[tokio::test]
    async fn short_reads_return_the_prefix_before_the_inner_bytes() {
        let mut io = build_io("ab", "cd");
        for expected in b"abcd" {
            assert_eq!(io.read_u8().await.unwrap(), *expected);
        }
    }

    #[tokio::test]
    async fn fill_reads_into_an_empty_prefix() {
        let mut io = build_io("", "cd");
        poll_fn(|cx| io.poll_fill(cx)).await.unwrap();
        assert_eq!(io.prefix, "cd");
    }

    #[tokio::test]
    async fn fill_keeps_an_unread_prefix() {
        let mut io = build_io("ab", "cd");
        poll_fn(|cx| io.poll_fill(cx)).await.unwrap();
        assert_eq!(io.prefix, "ab");
    }
}
