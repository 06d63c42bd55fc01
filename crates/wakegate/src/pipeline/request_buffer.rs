//! Buffers a request body of undeclared length before a wake, so that an oversized one wakes
//! nothing.
//!
//! The body goes to memory while the client's share lasts, and then to an unnamed temporary file.
//! Exhausting either never triggers the wake.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use http::HeaderMap;
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use tokio::fs::File;
use tokio::io::{AsyncSeekExt, AsyncWriteExt, BufWriter};
use tokio::time::{Instant, sleep, timeout_at};
use wakegate_limit::internal::{BucketKey, FairPermit};
use wakegate_limit::{Refusal, RefusalKind};

use crate::admission::{BUFFER_CHUNK_BYTES, RequestBufferPool};
use crate::telemetry::warn_once;
use crate::upstream::RequestBody;

/// A body that has not ended after this long may be a stream that waits for the response, so the
/// function is woken for it. Time spent waiting for a temporary file does not count.
const BUFFERING_TIMEOUT: Duration = Duration::from_secs(10);
const SPILL_FILE_TIMEOUT: Duration = Duration::from_secs(30);
const SPILL_FILE_RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// Yields the buffered part of a body, and then the rest.
#[derive(Default)]
struct BufferedBody {
    chunks: VecDeque<MemoryChunk>,
    spill_file: Option<SpillFile>,
    /// The rest of a frame that was read but not stored, because the function woke meanwhile.
    unstored_data: Bytes,
    trailers: Option<HeaderMap>,
    /// `None` if the whole body is buffered.
    remainder: Option<RequestBody>,
}

/// Up to [`BUFFER_CHUNK_BYTES`], which count against the pool until they have been sent.
struct MemoryChunk {
    bytes: Vec<u8>,
    _permit: FairPermit,
}

struct SpillFile {
    file: BufWriter<File>,
    _permit: FairPermit,
}

/// Reads `body` into buffers from `pool`, charged to `client_key`, and returns an equivalent body.
///
/// Fails if `body` fails, or if no buffer becomes available. Buffering stops early if it has to wait
/// and `is_function_awake` holds.
pub async fn buffer_body(
    mut body: RequestBody,
    pool: &RequestBufferPool,
    client_key: Option<BucketKey>,
    is_function_awake: impl Fn() -> bool,
) -> Result<RequestBody, Refusal> {
    let mut buffered = BufferedBody::default();
    let mut deadline = Instant::now() + BUFFERING_TIMEOUT;
    buffered.remainder = loop {
        let Ok(frame) = timeout_at(deadline, body.frame()).await else { break Some(body) };
        let mut data = match frame.transpose()?.map(Frame::into_data) {
            Some(Ok(data)) => data,
            Some(Err(frame)) => {
                buffered.trailers = frame.into_trailers().ok();
                break None;
            }
            None => break None,
        };
        if buffered.spill_file.is_none() {
            buffered.store_in_memory(&mut data, pool, client_key);
            if data.is_empty() {
                continue;
            }
            let wait_start = Instant::now();
            buffered.spill_file = open_spill_file(pool, client_key, &is_function_awake).await?;
            deadline += wait_start.elapsed();
        }
        let Some(spill_file) = &mut buffered.spill_file else {
            buffered.unstored_data = data;
            break Some(body);
        };
        spill_file.file.write_all(&data).await.map_err(to_storage_refusal)?;
    };
    if let Some(spill_file) = &mut buffered.spill_file {
        // Seeking a `BufWriter` flushes it, but tokio reports a failed write only on a flush.
        spill_file.file.flush().await.map_err(to_storage_refusal)?;
        spill_file.file.rewind().await.map_err(to_storage_refusal)?;
    }
    Ok(RequestBody::new(Box::new(buffered)))
}

/// Waits for a temporary file from `pool`. Returns `None` if `is_function_awake` holds first.
async fn open_spill_file(
    pool: &RequestBufferPool,
    client_key: Option<BucketKey>,
    is_function_awake: impl Fn() -> bool,
) -> Result<Option<SpillFile>, Refusal> {
    let deadline = Instant::now() + SPILL_FILE_TIMEOUT;
    while !is_function_awake() {
        match pool.try_acquire_spill_file(client_key) {
            Ok(permit) => {
                let result = tokio::task::spawn_blocking(tempfile::tempfile).await;
                let file = result.map_err(io::Error::from).and_then(|file| file);
                let file = File::from_std(file.map_err(to_storage_refusal)?);
                let file = BufWriter::with_capacity(BUFFER_CHUNK_BYTES, file);
                return Ok(Some(SpillFile { file, _permit: permit }));
            }
            Err(refusal) if Instant::now() >= deadline => return Err(refusal),
            Err(_) => sleep(SPILL_FILE_RETRY_INTERVAL).await,
        }
    }
    Ok(None)
}

fn to_storage_refusal(_: io::Error) -> Refusal {
    warn_once(
        "cannot buffer a request body in a temporary file; check that TMPDIR is writable and has space",
    );
    Refusal::new(RefusalKind::Overloaded).with_retry_after(Duration::from_secs(1))
}

impl BufferedBody {
    /// Moves as much of `data` to memory as `pool` allows for `client_key`. The bytes are copied,
    /// because a one-byte frame can retain a whole read buffer.
    fn store_in_memory(
        &mut self,
        data: &mut Bytes,
        pool: &RequestBufferPool,
        client_key: Option<BucketKey>,
    ) {
        while !data.is_empty() {
            if let Some(chunk) = self.chunks.back_mut()
                && chunk.bytes.len() < BUFFER_CHUNK_BYTES
            {
                let byte_count = data.len().min(BUFFER_CHUNK_BYTES - chunk.bytes.len());
                chunk.bytes.extend_from_slice(&data[..byte_count]);
                data.advance(byte_count);
                continue;
            }
            let Some(permit) = pool.try_acquire_chunk(client_key) else { return };
            let bytes = Vec::with_capacity(BUFFER_CHUNK_BYTES);
            self.chunks.push_back(MemoryChunk { bytes, _permit: permit });
        }
    }
}

impl AsRef<[u8]> for MemoryChunk {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Body for BufferedBody {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        if let Some(chunk) = self.chunks.pop_front() {
            return Poll::Ready(Some(Ok(Frame::data(Bytes::from_owner(chunk)))));
        }
        if let Some(spill_file) = &mut self.spill_file {
            let mut data = BytesMut::with_capacity(BUFFER_CHUNK_BYTES);
            let file = Pin::new(&mut spill_file.file);
            let result = ready!(tokio_util::io::poll_read_buf(file, cx, &mut data));
            if result.map_err(to_storage_refusal)? > 0 {
                return Poll::Ready(Some(Ok(Frame::data(data.freeze()))));
            }
            self.spill_file = None;
        }
        if !self.unstored_data.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.unstored_data)))));
        }
        match &mut self.remainder {
            Some(remainder) => Pin::new(remainder).poll_frame(cx),
            None => Poll::Ready(self.trailers.take().map(|trailers| Ok(Frame::trailers(trailers)))),
        }
    }
}
