//! The state that an HTTP/2 stream's task, request body and queued response data share.

use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use bytes::{Buf, Bytes};
use parking_lot::Mutex;

use super::connection_state::ConnectionState;
use super::limits::get_allowed_wait;
use super::memory::MemoryCharge;
use crate::runtime::clock::MonotonicTime;

/// The response body is not polled while another chunk as large as the last would make h2's queue
/// exceed this size. An empty queue accepts any chunk.
const MAX_QUEUED_BYTES: usize = 64 << 10;
/// The same limit for chunks, each of which takes about 300 bytes in h2 whatever its length.
const MAX_QUEUED_CHUNKS: usize = 32;
/// The memory of a stream's task, h2 state and response head.
const STREAM_MEMORY_BYTES: usize = 8 << 10;

/// One HTTP/2 stream. Its memory charge lasts until h2 has written or discarded its response.
pub struct StreamState {
    fields: Mutex<StreamFields>,
}

struct StreamFields {
    charge: MemoryCharge,
    /// The number of the stream's `ActiveRequestGuard`s.
    active_direction_count: u8,
    is_admitted: bool,
    is_aborted: bool,
    queued_bytes: usize,
    queued_chunk_count: usize,
    last_chunk_bytes: usize,
    /// The maximum of `queued_bytes`. A large chunk implies an upstream read buffer of that size.
    peak_queued_bytes: usize,
    /// When the queue last became non-empty or was written from.
    last_progress_at: MonotonicTime,
    /// The time up to which the written data meets the minimum transfer rate.
    rate_met_until: MonotonicTime,
    /// The stream's task is waiting for the queue to fall below its limits.
    is_send_blocked: bool,
    task_waker: Option<Waker>,
    request_body_waker: Option<Waker>,
}

/// Whether the stream's task may queue more response data.
#[derive(Debug, PartialEq, Eq)]
pub enum SendStatus {
    Ready,
    /// The queue is full. The task is woken when it no longer is.
    Blocked,
    Aborted,
}

impl StreamState {
    /// The state for a request on `connection` whose head occupies `head_bytes`.
    pub fn new(connection: Arc<ConnectionState>, head_bytes: usize, has_body: bool) -> Arc<Self> {
        let fields = StreamFields {
            charge: MemoryCharge::new(connection, STREAM_MEMORY_BYTES + head_bytes),
            active_direction_count: 1 + u8::from(has_body),
            is_admitted: false,
            is_aborted: false,
            queued_bytes: 0,
            queued_chunk_count: 0,
            last_chunk_bytes: 0,
            peak_queued_bytes: 0,
            last_progress_at: MonotonicTime::MAX,
            rate_met_until: MonotonicTime::default(),
            is_send_blocked: false,
            task_waker: None,
            request_body_waker: None,
        };
        Arc::new(Self { fields: Mutex::new(fields) })
    }

    /// Records that the request holds a slot. Returns whether that is a change.
    pub fn mark_admitted(&self) -> bool {
        let mut fields = self.fields.lock();
        fields.active_direction_count > 0 && !std::mem::replace(&mut fields.is_admitted, true)
    }

    /// Records that the request body or the response has ended. Returns whether the request has
    /// thereby released a slot.
    pub fn end_direction(&self) -> bool {
        let mut fields = self.fields.lock();
        fields.active_direction_count -= 1;
        fields.active_direction_count == 0 && fields.is_admitted
    }

    /// Makes the stream's task reset the stream, and the request body fail.
    pub fn abort(&self) {
        let mut fields = self.fields.lock();
        fields.is_aborted = true;
        for waker in
            [fields.task_waker.take(), fields.request_body_waker.take()].into_iter().flatten()
        {
            waker.wake();
        }
    }

    /// Returns whether the stream is aborted. The stream's task `cx` is woken when it is.
    pub fn poll_task_aborted(&self, cx: &Context<'_>) -> bool {
        let mut fields = self.fields.lock();
        store_waker(&mut fields.task_waker, cx);
        fields.is_aborted
    }

    /// Returns whether the stream is aborted. The request body's reader `cx` is woken when it is.
    pub fn poll_request_body_aborted(&self, cx: &Context<'_>) -> bool {
        let mut fields = self.fields.lock();
        store_waker(&mut fields.request_body_waker, cx);
        fields.is_aborted
    }

    /// Returns the status for the stream's task `cx`.
    pub fn poll_send_status(&self, cx: &Context<'_>) -> SendStatus {
        let mut fields = self.fields.lock();
        if fields.is_aborted {
            return SendStatus::Aborted;
        }
        store_waker(&mut fields.task_waker, cx);
        fields.is_send_blocked = fields.is_queue_full();
        if fields.is_send_blocked { SendStatus::Blocked } else { SendStatus::Ready }
    }

    /// Returns since when the client has accepted none of the queued data, if there is any.
    pub fn get_stalled_since(&self) -> Option<MonotonicTime> {
        let fields = self.fields.lock();
        (fields.queued_bytes > 0).then_some(fields.last_progress_at)
    }

    /// Returns how far the client is behind the minimum transfer rate at `now`, if data is queued.
    pub fn get_send_lag(&self, now: MonotonicTime) -> Option<Duration> {
        let fields = self.fields.lock();
        (fields.queued_bytes > 0).then(|| now.duration_since(fields.rate_met_until))
    }

    /// Wraps `data`, which counts as queued until h2 has written or dropped it.
    pub fn enqueue_chunk(self: &Arc<Self>, data: Bytes) -> QueuedChunk {
        let mut fields = self.fields.lock();
        if fields.queued_bytes == 0 {
            fields.last_progress_at = MonotonicTime::now();
            fields.rate_met_until = fields.last_progress_at;
        }
        fields.queued_bytes += data.len();
        fields.queued_chunk_count += 1;
        fields.last_chunk_bytes = data.len();
        fields.peak_queued_bytes = fields.peak_queued_bytes.max(fields.queued_bytes);
        let byte_count = STREAM_MEMORY_BYTES + fields.peak_queued_bytes;
        fields.charge.set_byte_count(byte_count);
        QueuedChunk { data, stream: self.clone() }
    }

    fn dequeue_data(&self, byte_count: usize, chunk_count: usize) {
        let mut fields = self.fields.lock();
        fields.queued_bytes -= byte_count;
        fields.queued_chunk_count -= chunk_count;
        fields.last_progress_at = MonotonicTime::now();
        let rate_met_until = fields.rate_met_until + get_allowed_wait(byte_count as u64);
        fields.rate_met_until = rate_met_until.min(fields.last_progress_at);
        if fields.is_send_blocked && !fields.is_queue_full() {
            fields.is_send_blocked = false;
            if let Some(waker) = &fields.task_waker {
                waker.wake_by_ref();
            }
        }
    }
}

impl StreamFields {
    fn is_queue_full(&self) -> bool {
        (self.queued_bytes > 0 && self.queued_bytes + self.last_chunk_bytes > MAX_QUEUED_BYTES)
            || self.queued_chunk_count >= MAX_QUEUED_CHUNKS
    }
}

fn store_waker(stored: &mut Option<Waker>, cx: &Context<'_>) {
    match stored {
        Some(waker) => waker.clone_from(cx.waker()),
        None => *stored = Some(cx.waker().clone()),
    }
}

/// Response data in h2's send queue. It reports to its stream how much has been written.
pub struct QueuedChunk {
    data: Bytes,
    stream: Arc<StreamState>,
}

impl Buf for QueuedChunk {
    fn remaining(&self) -> usize {
        self.data.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.data
    }

    fn advance(&mut self, byte_count: usize) {
        self.data.advance(byte_count);
        self.stream.dequeue_data(byte_count, 0);
    }
}

impl Drop for QueuedChunk {
    fn drop(&mut self) {
        self.stream.dequeue_data(self.data.len(), 1);
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::{TcpListener, TcpStream};

    use super::*;
    use crate::config::Timeouts;
    use crate::downstream::registry::Registry;
    use crate::runtime::CoalescingStream;

    async fn build_stream(has_body: bool) -> std::io::Result<Arc<StreamState>> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let socket = CoalescingStream::new(TcpStream::connect(listener.local_addr()?).await?);
        let guard = Arc::new(Registry::new(1)).reserve_entry(1, usize::MAX).await;
        Ok(StreamState::new(ConnectionState::new(socket, guard, Timeouts::default()), 0, has_body))
    }

    fn get_send_status(stream: &StreamState) -> SendStatus {
        stream.poll_send_status(&Context::from_waker(Waker::noop()))
    }

    #[tokio::test]
    async fn queue_blocks_at_its_byte_limit_until_data_is_written() -> std::io::Result<()> {
        let stream = build_stream(false).await?;
        let mut chunk = stream.enqueue_chunk(vec![0; MAX_QUEUED_BYTES / 2 + 1].into());
        assert_eq!(get_send_status(&stream), SendStatus::Blocked);
        chunk.advance(2);
        assert_eq!(get_send_status(&stream), SendStatus::Ready);
        assert!(stream.get_stalled_since().is_some());
        drop(chunk);
        assert_eq!(stream.get_stalled_since(), None);
        Ok(())
    }

    #[tokio::test]
    async fn send_lag_is_reduced_in_proportion_to_the_written_bytes() -> std::io::Result<()> {
        let stream = build_stream(false).await?;
        let mut chunk = stream.enqueue_chunk(vec![0; MAX_QUEUED_BYTES].into());
        stream.fields.lock().rate_met_until = MonotonicTime::default();
        let now = MonotonicTime::default() + Duration::from_secs(10);
        chunk.advance(1);
        assert!(stream.get_send_lag(now) >= Some(Duration::from_millis(9999)));
        drop(chunk);
        assert_eq!(stream.get_send_lag(now), None);
        Ok(())
    }

    #[tokio::test]
    async fn abort_overrides_a_queue_that_is_full_of_small_chunks() -> std::io::Result<()> {
        let stream = build_stream(false).await?;
        let _chunks = [(); MAX_QUEUED_CHUNKS].map(|()| stream.enqueue_chunk("a".into()));
        assert_eq!(get_send_status(&stream), SendStatus::Blocked);
        stream.abort();
        assert_eq!(get_send_status(&stream), SendStatus::Aborted);
        Ok(())
    }

    #[tokio::test]
    async fn slot_is_released_when_both_directions_have_ended() -> std::io::Result<()> {
        let stream = build_stream(true).await?;
        assert!(stream.mark_admitted());
        assert!(!stream.mark_admitted());
        assert!(!stream.end_direction());
        assert!(stream.end_direction());
        Ok(())
    }
}
