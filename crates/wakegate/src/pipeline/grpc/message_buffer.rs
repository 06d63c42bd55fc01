//! Withholds each message of a gRPC response until all of it has arrived.
//!
//! Clients report a stream that ends inside a message as `INTERNAL`, and ignore the status in its
//! trailers. They cannot use part of a message, so withholding it costs only its transmission time.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame};
use tokio::sync::{Semaphore, SemaphorePermit};

/// One compression flag byte, then a big-endian `u32` length.
const PREFIX_BYTES: usize = 5;
/// The default receive limit of gRPC clients. A larger message is forwarded as it arrives.
const MAX_MESSAGE_BYTES: usize = (4 << 20) + PREFIX_BYTES;
/// A buffered message is released in chunks, so that the client's flow control still applies.
const MAX_CHUNK_BYTES: usize = 64 << 10;

/// The bytes that all streams may buffer. Without a permit, a message is forwarded as it arrives.
static BUFFER_BUDGET: Semaphore = Semaphore::const_new(32 << 20);

/// Realigns the data frames of a body to message boundaries. Whole messages are not copied.
#[derive(Default)]
pub struct MessageBuffer {
    /// The unprocessed part of the last data frame.
    input: Bytes,
    /// The unreturned part of a released message.
    output: Bytes,
    partial_message: PartialMessage,
    /// The bytes that remain of a message which is forwarded as it arrives.
    unbuffered_bytes: usize,
    /// The trailers or the end of the body, if `output` must be returned first.
    final_frame: Option<Option<Frame<Bytes>>>,
}

/// The start of a message, including its prefix. The permit is held until the client has read it.
#[derive(Default)]
struct PartialMessage {
    data: Vec<u8>,
    permit: Option<SemaphorePermit<'static>>,
}

impl AsRef<[u8]> for PartialMessage {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl MessageBuffer {
    /// Polls `body` for the next frame. If `body` fails, its incomplete message is not returned.
    pub fn poll_frame<B: Body<Data = Bytes> + Unpin>(
        &mut self,
        body: &mut B,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        loop {
            if let Some(chunk) = self.take_chunk() {
                return Poll::Ready(Some(Ok(Frame::data(chunk))));
            }
            if let Some(frame) = self.final_frame.take() {
                return Poll::Ready(frame.map(Ok));
            }
            match ready!(Pin::new(&mut *body).poll_frame(cx)).transpose()?.map(Frame::into_data) {
                Some(Ok(data)) => self.input = data,
                final_frame => {
                    // Discarding a message that the upstream itself truncated would hide the fault.
                    self.release_message();
                    self.final_frame = Some(final_frame.and_then(Result::err));
                }
            }
        }
    }

    /// Whether everything that was read from the body has been returned.
    pub fn is_empty(&self) -> bool {
        self.input.is_empty()
            && self.output.is_empty()
            && self.partial_message.data.is_empty()
            && self.final_frame.is_none()
    }

    /// Returns the next bytes that can be forwarded, or `None` if more input is needed.
    fn take_chunk(&mut self) -> Option<Bytes> {
        while self.output.is_empty() {
            if self.input.is_empty() {
                return None;
            }
            if self.unbuffered_bytes > 0 {
                let chunk = split_front(&mut self.input, self.unbuffered_bytes);
                self.unbuffered_bytes -= chunk.len();
                return Some(chunk);
            }
            if self.partial_message.data.is_empty()
                && let length @ 1.. = measure_whole_messages(&self.input)
            {
                return Some(split_front(&mut self.input, length));
            }
            self.extend_partial_message();
        }
        Some(split_front(&mut self.output, MAX_CHUNK_BYTES))
    }

    /// Moves bytes from `input` to `partial_message`, up to the end of its prefix or its payload.
    fn extend_partial_message(&mut self) {
        let PartialMessage { data, permit } = &mut self.partial_message;
        let missing_bytes = get_message_length(data).unwrap_or(PREFIX_BYTES) - data.len();
        data.extend_from_slice(&split_front(&mut self.input, missing_bytes));
        let Some(length) = get_message_length(data) else { return };
        if permit.is_none() && length <= MAX_MESSAGE_BYTES {
            *permit = BUFFER_BUDGET.try_acquire_many(length as u32).ok();
        }
        if permit.is_some() && data.len() < length {
            data.reserve_exact(length - data.len());
            return;
        }
        self.unbuffered_bytes = length - data.len();
        self.release_message();
    }

    fn release_message(&mut self) {
        if !self.partial_message.data.is_empty() {
            self.output = Bytes::from_owner(std::mem::take(&mut self.partial_message));
        }
    }
}

/// The length, including the prefix, of the message that starts `data`, if its prefix is complete.
fn get_message_length(data: &[u8]) -> Option<usize> {
    let &[_compression_flag, ref length @ ..] = data.first_chunk::<PREFIX_BYTES>()?;
    Some((u32::from_be_bytes(*length) as usize).saturating_add(PREFIX_BYTES))
}

/// The total length of the complete messages at the start of `data`.
fn measure_whole_messages(data: &[u8]) -> usize {
    let mut offset = 0;
    while let Some(length) = get_message_length(&data[offset..])
        && length <= data.len() - offset
    {
        offset += length;
    }
    offset
}

/// Removes and returns the first `max_length` bytes of `bytes`, or all of them. An emptied `bytes`
/// keeps no reference to its allocation.
fn split_front(bytes: &mut Bytes, max_length: usize) -> Bytes {
    if max_length >= bytes.len() { std::mem::take(bytes) } else { bytes.split_to(max_length) }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use http_body_util::StreamBody;

    use super::*;

    fn frame_message(payload_length: usize) -> Vec<u8> {
        let payload = (0..payload_length).map(|index| index as u8);
        [0].into_iter().chain((payload_length as u32).to_be_bytes()).chain(payload).collect()
    }

    /// The bytes that are forwarded of a body with `data` in frames of `frame_length`, which then
    /// fails if `has_error`.
    fn collect_forwarded_bytes(data: &[u8], frame_length: usize, has_error: bool) -> Vec<u8> {
        let chunks = data.chunks(frame_length).map(Bytes::copy_from_slice);
        let frames = chunks.map(Frame::data).map(Ok).chain(has_error.then_some(Err(())));
        let mut body = StreamBody::new(futures_util::stream::iter(frames));
        let mut buffer = MessageBuffer::default();
        let mut cx = Context::from_waker(Waker::noop());
        let mut forwarded = Vec::new();
        while let Poll::Ready(Some(Ok(frame))) = buffer.poll_frame(&mut body, &mut cx) {
            forwarded.extend_from_slice(frame.data_ref().unwrap());
        }
        forwarded
    }

    #[test]
    fn failed_body_yields_whole_messages_and_ended_body_yields_everything() {
        let data = [3, 0, 9].map(frame_message).concat();
        for length in 0..=data.len() {
            let whole_length = [27, 13, 8, 0].into_iter().find(|end| *end <= length).unwrap();
            for frame_length in 1..=data.len() {
                let collect =
                    |has_error| collect_forwarded_bytes(&data[..length], frame_length, has_error);
                assert_eq!(collect(true), data[..whole_length], "{length} {frame_length}");
                assert_eq!(collect(false), data[..length], "{length} {frame_length}");
            }
        }
    }

    #[test]
    fn message_above_the_limit_is_forwarded_as_it_arrives() {
        let data = [frame_message((4 << 20) + 1), frame_message(9)].concat();
        assert_eq!(collect_forwarded_bytes(&data[..100], 30, true), data[..100]);
        let forwarded = collect_forwarded_bytes(&data[..data.len() - 1], 16_384, true);
        assert!(forwarded == data[..data.len() - 14]);
    }

    #[test]
    fn budget_is_returned_when_a_message_is_dropped() {
        let data = frame_message(4 << 20);
        for _ in 0..20 {
            assert_eq!(collect_forwarded_bytes(&data[..100], 30, true), b"");
        }
        assert!(collect_forwarded_bytes(&data, 16_384, true) == data);
    }
}
