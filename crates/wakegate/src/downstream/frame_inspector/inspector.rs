//! The state machine that observes the frames of an HTTP/2 connection. It performs no I/O.

use std::collections::VecDeque;

use ahash::HashMap;
use h2::Reason;
use http::StatusCode;

use super::cursor::{
    CONTINUATION, DATA, END_HEADERS, END_STREAM, FrameCursor, FrameFragment, GOAWAY, HEADERS,
    PADDED, PRIORITY, RST_STREAM, take_prefix,
};
use super::hpack::RetentionEstimator;
use crate::downstream::limits::{
    CONNECTION_WINDOW_BYTES, HTTP2_READ_QUOTA_BYTES, INITIAL_STREAM_WINDOW_BYTES, MAX_BUFFER_BYTES,
    MAX_HEAD_BYTES, MAX_STREAM_COUNT,
};

/// The length of the client's connection preface, which precedes its first frame.
const PREFACE_BYTES: usize = 24;
/// The length of the stream dependency and weight in a HEADERS frame.
const PRIORITY_FIELD_BYTES: usize = 5;
/// h2 closes the connection before a header block is longer than this.
const MAX_BLOCK_BYTES: usize = 2 * MAX_HEAD_BYTES;
/// The capacity that the block buffer keeps between blocks.
const RETAINED_BLOCK_CAPACITY: usize = 1 << 10;
/// Bounds the streams that h2 ignores without an answer, as it does after a GOAWAY.
const MAX_UNACCEPTED_STREAM_COUNT: usize = 4096;
/// The number of DATA frames that fit in the read quota and one more read.
const MAX_QUEUED_FRAME_COUNT: usize = (HTTP2_READ_QUOTA_BYTES + (16 << 10)) / 10;

/// h2's codec buffers and HPACK tables.
const BASE_MEMORY_BYTES: usize = 40 << 10;
/// An entry in h2's queue of received frames, which doubles its capacity and never shrinks.
const QUEUED_FRAME_BYTES: usize = 512;
/// A stream's entries in h2's stream store and send queue, which never shrink either.
const STREAM_ENTRY_BYTES: usize = 1536;
/// A response head that h2 queues while the socket is not writable.
const QUEUED_HEAD_BYTES: usize = 3 << 10;
/// The header map and buffers of a block that decodes to `MAX_HEAD_BYTES` of minimal fields.
const DECODED_BLOCK_BYTES: usize = 512 << 10;
/// A block of one-byte indexed fields expands by this factor in a header map.
const BLOCK_EXPANSION_FACTOR: usize = 160;
/// The stream window is selected again after this many bytes of request bodies.
const WINDOW_SELECTION_INTERVAL_BYTES: usize = 32 << 10;

/// What h2 has received and not yet passed on.
#[derive(Default)]
pub struct FrameInspector {
    preface_length: usize,
    input_cursor: FrameCursor,
    output_cursor: FrameCursor,
    /// The padding length of the DATA or HEADERS frame that is being read.
    padding_length: usize,
    /// The fragments of the header block that is being read.
    block: Vec<u8>,
    /// `block` is a request head, not trailers.
    is_reading_head: bool,
    retention: RetentionEstimator,
    last_stream_id: u32,
    /// The streams that the client has opened and h2 has neither returned nor answered.
    unaccepted_stream_ids: VecDeque<u32>,
    peak_stream_count: usize,
    /// The streams that the client has opened, less the HEADERS frames that were written.
    unanswered_stream_count: usize,
    is_write_blocked: bool,
    /// The memory of each open request body's unread data and trailers, by stream id.
    unread_bytes_by_stream: HashMap<u32, usize>,
    unread_bytes: usize,
    /// The data that enlarged stream windows admit. It is charged before it arrives, because a
    /// window cannot be withdrawn in time.
    reserved_window_bytes: usize,
    body_bytes_since_window_selection: usize,
    /// The DATA frames received since `unread_bytes` was last 0.
    queued_frame_count: usize,
    peak_queued_frame_count: usize,
}

impl FrameInspector {
    /// Returns an estimate of the memory that h2 uses for the connection, excluding accepted heads
    /// and response data.
    pub fn estimate_memory(&self) -> usize {
        let queued_head_count = if self.is_write_blocked {
            self.unanswered_stream_count.min(MAX_STREAM_COUNT)
        } else {
            0
        };
        BASE_MEMORY_BYTES
            + queued_head_count * QUEUED_HEAD_BYTES
            + estimate_decoded_size(self.block.len())
            + self.retention.get_retained_bytes()
            + self.peak_stream_count * STREAM_ENTRY_BYTES
            + self.peak_queued_frame_count * QUEUED_FRAME_BYTES
            // The buffers that hold unread data are not all full.
            + self.unread_bytes.max(self.reserved_window_bytes) * 3 / 2
    }

    /// Returns the receive window for the connection's streams, or `None` if it is not due for a
    /// change. Memory is reserved for an enlarged window, unless `is_under_memory_pressure` holds.
    pub fn select_stream_window(
        &mut self,
        is_under_memory_pressure: impl FnOnce() -> bool,
    ) -> Option<usize> {
        let body_count = self.unread_bytes_by_stream.len();
        if self.body_bytes_since_window_selection < WINDOW_SELECTION_INTERVAL_BYTES
            || body_count == 0
        {
            return None;
        }
        self.body_bytes_since_window_selection = 0;
        let required_bytes = CONNECTION_WINDOW_BYTES.min(body_count * MAX_BUFFER_BYTES);
        if required_bytes > self.reserved_window_bytes && is_under_memory_pressure() {
            self.reserved_window_bytes = 0;
            return Some(INITIAL_STREAM_WINDOW_BYTES);
        }
        self.reserved_window_bytes = required_bytes;
        Some(MAX_BUFFER_BYTES)
    }

    /// Records the bytes that h2 has read.
    pub fn record_input(&mut self, mut input: &[u8]) {
        self.retention.record_input(input.len());
        self.preface_length += take_prefix(&mut input, PREFACE_BYTES - self.preface_length).len();
        while let Some(fragment) = self.input_cursor.next_fragment(&mut input) {
            if fragment.is_first {
                self.padding_length = get_padding_length(&fragment);
            }
            match fragment.header.frame_type {
                DATA if fragment.is_first => self.record_data_frame(&fragment),
                HEADERS | CONTINUATION => self.record_block_fragment(&fragment),
                _ => {}
            }
        }
    }

    /// Records that h2 has returned the request of `stream_id`, and that the connection now has
    /// `stream_count` streams.
    pub fn record_accepted_stream(&mut self, stream_id: u32, stream_count: usize) {
        self.remove_unaccepted_stream(stream_id);
        self.peak_stream_count = self.peak_stream_count.max(stream_count);
    }

    /// Records that `byte_count` bytes of the request body of `stream_id` were consumed.
    pub fn record_consumed_data(&mut self, stream_id: u32, byte_count: usize) {
        if let Some(stream_bytes) = self.unread_bytes_by_stream.get_mut(&stream_id) {
            let byte_count = byte_count.min(*stream_bytes);
            *stream_bytes -= byte_count;
            self.release_unread_bytes(byte_count);
        }
    }

    /// Records that h2 discards the rest of the request body of `stream_id`.
    pub fn record_dropped_body(&mut self, stream_id: u32) {
        if let Some(byte_count) = self.unread_bytes_by_stream.remove(&stream_id) {
            self.release_unread_bytes(byte_count);
        }
        if self.unread_bytes_by_stream.is_empty() {
            self.reserved_window_bytes = 0;
        }
    }

    /// Calls `on_rejection` with a status for each malformed request that h2 answers in `output`,
    /// which it is about to write. A request is reported once, even if its answer is passed again.
    pub fn find_rejections<'a>(
        &mut self,
        output: impl Iterator<Item = &'a [u8]>,
        mut on_rejection: impl FnMut(StatusCode),
    ) {
        if self.unaccepted_stream_ids.is_empty() {
            return;
        }
        let mut cursor = self.output_cursor.clone();
        for mut buffer in output {
            while let Some(fragment) = cursor.next_fragment(&mut buffer) {
                if fragment.is_first
                    && let Some(status) = self.classify_output_frame(&fragment)
                {
                    self.retention.record_rejected_block();
                    on_rejection(status);
                }
            }
        }
    }

    /// Records that the socket is not writable. That holds until the next [`Self::record_output`].
    pub fn record_blocked_write(&mut self) {
        self.is_write_blocked = true;
    }

    /// Records that the first `byte_count` bytes of `output` were written.
    pub fn record_output<'a>(
        &mut self,
        output: impl Iterator<Item = &'a [u8]>,
        mut byte_count: usize,
    ) {
        self.is_write_blocked = false;
        for mut buffer in output {
            let mut written = take_prefix(&mut buffer, byte_count);
            byte_count -= written.len();
            while let Some(fragment) = self.output_cursor.next_fragment(&mut written) {
                if fragment.is_first && fragment.header.frame_type == HEADERS {
                    self.unanswered_stream_count = self.unanswered_stream_count.saturating_sub(1);
                }
            }
        }
    }

    /// Returns a status if the frame of `fragment` rejects an unaccepted stream as malformed.
    fn classify_output_frame(&mut self, fragment: &FrameFragment<'_>) -> Option<StatusCode> {
        let stream_id = fragment.header.stream_id;
        let read_reason = |offset: usize| {
            let bytes = fragment.payload.get(offset..)?.first_chunk()?;
            Some(Reason::from(u32::from_be_bytes(*bytes)))
        };
        let status = match fragment.header.frame_type {
            GOAWAY if read_reason(4)? != Reason::NO_ERROR => {
                let was_reading_request = !self.unaccepted_stream_ids.is_empty();
                self.unaccepted_stream_ids.clear();
                return was_reading_request.then_some(StatusCode::BAD_REQUEST);
            }
            // This is the only response that h2 generates.
            HEADERS => Some(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE),
            // A valid request over the stream limit is refused, and the client retries it.
            RST_STREAM if read_reason(0)? == Reason::REFUSED_STREAM => None,
            RST_STREAM => Some(StatusCode::BAD_REQUEST),
            _ => return None,
        };
        if !self.remove_unaccepted_stream(stream_id) {
            return None;
        }
        self.record_dropped_body(stream_id);
        status
    }

    fn record_data_frame(&mut self, fragment: &FrameFragment<'_>) {
        let header = fragment.header;
        let overhead = usize::from(header.has_flag(PADDED)) + self.padding_length;
        if self.add_unread_bytes(header.stream_id, header.payload_length.saturating_sub(overhead)) {
            self.body_bytes_since_window_selection += header.payload_length;
            self.queued_frame_count = MAX_QUEUED_FRAME_COUNT.min(self.queued_frame_count + 1);
            self.peak_queued_frame_count =
                self.peak_queued_frame_count.max(self.queued_frame_count);
        }
    }

    fn record_block_fragment(&mut self, fragment: &FrameFragment<'_>) {
        let header = fragment.header;
        let is_headers_frame = header.frame_type == HEADERS;
        if is_headers_frame && fragment.is_first {
            self.block.clear();
            if header.stream_id > self.last_stream_id {
                self.open_stream(header.stream_id, !header.has_flag(END_STREAM));
            }
        }
        let mut payload = fragment.payload;
        self.block.extend_from_slice(take_prefix(&mut payload, MAX_BLOCK_BYTES - self.block.len()));
        if !fragment.is_last {
            return;
        }
        if is_headers_frame {
            let prefix_length = usize::from(header.has_flag(PADDED))
                + usize::from(header.has_flag(PRIORITY)) * PRIORITY_FIELD_BYTES;
            self.block.truncate(self.block.len().saturating_sub(self.padding_length));
            self.block.drain(..prefix_length.min(self.block.len()));
        }
        if header.has_flag(END_HEADERS) {
            self.end_block(header.stream_id);
        }
    }

    fn open_stream(&mut self, stream_id: u32, has_body: bool) {
        self.last_stream_id = stream_id;
        self.is_reading_head = true;
        self.unanswered_stream_count += 1;
        if self.unaccepted_stream_ids.len() == MAX_UNACCEPTED_STREAM_COUNT
            && let Some(ignored_id) = self.unaccepted_stream_ids.pop_front()
        {
            self.record_dropped_body(ignored_id);
        }
        self.unaccepted_stream_ids.push_back(stream_id);
        // h2 also retains the streams that it has recently reset.
        let stream_count = self.unaccepted_stream_ids.len().min(3 * MAX_STREAM_COUNT);
        self.peak_stream_count = self.peak_stream_count.max(stream_count);
        if has_body {
            self.unread_bytes_by_stream.insert(stream_id, 0);
        }
    }

    fn end_block(&mut self, stream_id: u32) {
        self.retention.record_block(&self.block);
        let is_trailer_block = !std::mem::take(&mut self.is_reading_head);
        if is_trailer_block {
            self.add_unread_bytes(stream_id, estimate_decoded_size(self.block.len()));
        }
        self.block.clear();
        self.block.shrink_to(RETAINED_BLOCK_CAPACITY);
    }

    /// Returns whether `stream_id` was unaccepted.
    fn remove_unaccepted_stream(&mut self, stream_id: u32) -> bool {
        let index = self.unaccepted_stream_ids.binary_search(&stream_id);
        index.is_ok_and(|index| self.unaccepted_stream_ids.remove(index).is_some())
    }

    /// Returns whether `stream_id` has an open request body, without which h2 discards the bytes.
    fn add_unread_bytes(&mut self, stream_id: u32, byte_count: usize) -> bool {
        let Some(stream_bytes) = self.unread_bytes_by_stream.get_mut(&stream_id) else {
            return false;
        };
        *stream_bytes += byte_count;
        self.unread_bytes += byte_count;
        true
    }

    fn release_unread_bytes(&mut self, byte_count: usize) {
        self.unread_bytes -= byte_count;
        if self.unread_bytes == 0 {
            self.queued_frame_count = 0;
        }
    }
}

/// Returns an upper bound on the memory that decoding `block_length` bytes of a block allocates.
fn estimate_decoded_size(block_length: usize) -> usize {
    DECODED_BLOCK_BYTES.min(block_length * BLOCK_EXPANSION_FACTOR)
}

/// Returns the padding length of the DATA or HEADERS frame that `fragment` starts.
fn get_padding_length(fragment: &FrameFragment<'_>) -> usize {
    match fragment.payload.first() {
        Some(&length) if fragment.header.has_flag(PADDED) => usize::from(length),
        _ => 0,
    }
}
