//! HTTP/2 bodies whose memory is bounded by the flow-control window.
//!
//! h2 keeps about 256 bytes for each unread DATA frame, and the read buffer that the frame points
//! into. Flow control counts only the payload, so an unread stream of small frames uses many times
//! its window, until h2 closes the whole connection with `too_many_data_frames`.
//!
//! [`ReceiveBuffers`] suspends a connection when it has used its read quota, so that the consumers
//! of its bodies can run. It then copies what they left unread into contiguous blocks, without
//! releasing flow-control capacity. A body that is read promptly needs no allocation or copy, and
//! no body needs a task. For each connection:
//!
//! 1. Pass [`DATA_FRAME_BUDGET`] to h2's builder.
//! 2. Give h2 the I/O object from [`ReceiveBuffers::wrap_io`].
//! 3. Call [`ReceiveBuffers::begin_poll`] once per poll of the task, before h2's connection.
//! 4. Pass each `RecvStream` to [`ReceiveBuffers::wrap_stream`] as soon as h2 returns it.

mod read_cost;

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use h2::RecvStream;
use http_body::{Body, Frame};
use parking_lot::Mutex;
use slab::Slab;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use read_cost::ReadCostMeter;

/// Disables h2's own limit, which [`ReceiveBuffers`] replaces. h2 never refunds the frames that
/// arrive for a cancelled stream, so cancellations would exhaust any finite budget.
pub const DATA_FRAME_BUDGET: usize = usize::MAX;

/// The size of a block of copied data. It is the default maximum size of a DATA frame.
const MAX_BLOCK_BYTES: usize = 16 << 10;
/// A frame below this size is merged with the frames that are queued behind it.
const SMALL_FRAME_BYTES: usize = 1 << 10;

/// The receive state of all bodies on one HTTP/2 connection.
pub struct ReceiveBuffers {
    streams: Mutex<Slab<BufferedStream>>,
    read_quota: usize,
    /// The cost of the reads since the streams were last drained. Only the connection's task accesses it.
    used_quota: AtomicUsize,
}

impl ReceiveBuffers {
    /// Between two drains, the connection reads `read_quota` bytes of small frames or 8 times as
    /// many of large ones, rounded up to a whole read. A frame takes at least 10 bytes, so h2 holds
    /// at most about 26 times `read_quota` bytes.
    pub fn new(read_quota: usize) -> Arc<Self> {
        Arc::new(Self { streams: Mutex::default(), read_quota, used_quota: 0.into() })
    }

    /// Subjects the reads of `io` to the read quota.
    pub fn wrap_io<T>(self: &Arc<Self>, io: T) -> ReadQuotaIo<T> {
        ReadQuotaIo { io, buffers: self.clone(), meter: ReadCostMeter::default() }
    }

    /// Converts `stream`, which must belong to this connection, to a body.
    pub fn wrap_stream(self: &Arc<Self>, stream: RecvStream) -> H2Body {
        let stream = BufferedStream { stream, blocks: VecDeque::new(), buffered_byte_count: 0 };
        H2Body { key: self.streams.lock().insert(stream), buffers: self.clone() }
    }

    /// If the read quota is exhausted, drains all streams and renews it.
    pub fn begin_poll(&self) {
        if !self.is_quota_exhausted() {
            return;
        }
        for (_, stream) in self.streams.lock().iter_mut() {
            stream.drain_frames();
        }
        self.used_quota.store(0, Relaxed);
    }

    /// The cost of the reads since the quota was last renewed. Every read increases it.
    pub fn get_used_quota(&self) -> usize {
        self.used_quota.load(Relaxed)
    }

    fn is_quota_exhausted(&self) -> bool {
        self.get_used_quota() >= self.read_quota
    }
}

/// The receiving half of an HTTP/2 stream. It releases flow-control capacity only for the bytes
/// that it yields.
pub struct H2Body {
    buffers: Arc<ReceiveBuffers>,
    key: usize,
}

impl Body for H2Body {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        self.buffers.streams.lock()[self.key].poll_frame(cx).map(Result::transpose)
    }

    fn is_end_stream(&self) -> bool {
        let buffered = &self.buffers.streams.lock()[self.key];
        buffered.blocks.is_empty() && buffered.stream.is_end_stream()
    }
}

impl Drop for H2Body {
    fn drop(&mut self) {
        let mut buffered = self.buffers.streams.lock().remove(self.key);
        // h2 may return the connection's capacity only when the sending half is dropped too.
        if buffered.buffered_byte_count > 0 {
            let _ = buffered.stream.flow_control().release_capacity(buffered.buffered_byte_count);
        }
    }
}

struct BufferedStream {
    stream: RecvStream,
    /// Data that was taken from `stream` and precedes the frames that are still queued in it.
    blocks: VecDeque<Vec<u8>>,
    /// The total length of `blocks`.
    buffered_byte_count: usize,
}

impl BufferedStream {
    fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Frame<Bytes>>, h2::Error>> {
        let data = match self.pop_block() {
            Some(block) => block,
            None => match ready!(self.stream.poll_data(cx)).transpose()? {
                Some(data) => self.merge_small_frames(data),
                None => {
                    let trailers = ready!(self.stream.poll_trailers(cx))?;
                    return Poll::Ready(Ok(trailers.map(Frame::trailers)));
                }
            },
        };
        self.stream.flow_control().release_capacity(data.len())?;
        Poll::Ready(Ok(Some(Frame::data(data))))
    }

    /// Returns `data`, extended with queued frames if it is small, so that the consumer does not
    /// incur the per-frame overhead either. `blocks` must be empty.
    fn merge_small_frames(&mut self, data: Bytes) -> Bytes {
        if data.len() >= SMALL_FRAME_BYTES || self.get_unreleased_byte_count() <= data.len() {
            return data;
        }
        self.append_data(&data);
        self.drain_frames();
        self.pop_block().unwrap_or_default()
    }

    /// Copies all queued DATA frames to `blocks`. Trailers and errors stay in `stream`.
    fn drain_frames(&mut self) {
        let unreleased_byte_count = self.get_unreleased_byte_count();
        // The queue is never polled when empty, so the consumer's waker is not replaced.
        let mut cx = Context::from_waker(Waker::noop());
        while self.buffered_byte_count < unreleased_byte_count
            && let Poll::Ready(Some(Ok(data))) = self.stream.poll_data(&mut cx)
        {
            self.append_data(&data);
        }
    }

    /// The number of bytes that were received and not yet yielded to the consumer.
    fn get_unreleased_byte_count(&mut self) -> usize {
        self.stream.flow_control().used_capacity()
    }

    fn append_data(&mut self, data: &[u8]) {
        self.buffered_byte_count += data.len();
        match self.blocks.back_mut() {
            Some(block) if block.len() + data.len() <= MAX_BLOCK_BYTES => {
                block.extend_from_slice(data);
            }
            Some(block) => {
                block.shrink_to_fit();
                self.blocks.push_back(data.to_vec());
            }
            None => self.blocks.push_back(data.to_vec()),
        }
    }

    fn pop_block(&mut self) -> Option<Bytes> {
        let block = self.blocks.pop_front()?;
        self.buffered_byte_count -= block.len();
        Some(block.into())
    }
}

/// An I/O object whose reads yield to the scheduler while the read quota is exhausted.
pub struct ReadQuotaIo<T> {
    io: T,
    buffers: Arc<ReceiveBuffers>,
    meter: ReadCostMeter,
}

impl<T: AsyncRead + Unpin> AsyncRead for ReadQuotaIo<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.buffers.is_quota_exhausted() {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let initial_length = buffer.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, buffer))?;
        let cost = self.meter.measure_cost(&buffer.filled()[initial_length..]);
        self.buffers.used_quota.fetch_add(cost, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for ReadQuotaIo<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, buffer)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(cx, buffers)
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

#[cfg(test)]
mod tests;
