//! A bounded copy of the start of a request body, for retries.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame};
use wakegate_limit::Refusal;

use crate::upstream::request_body::RequestBody;

/// No frame is recorded after this many bytes. It covers HTTP/2's default stream window, which is
/// all that can be sent on a stream that the upstream does not process.
const MAX_REPLAY_BYTES: usize = 64 << 10;

/// The frames that have been read from a request body. It holds at most [`MAX_REPLAY_BYTES`] and
/// one frame.
#[derive(Default)]
pub struct ReplayBuffer {
    /// The data before `last_data`. It is copied, since a small frame can pin a whole read buffer.
    earlier_data: Vec<u8>,
    /// Not copied, so that a body of one frame needs no allocation.
    last_data: Bytes,
    trailers: Option<Box<HeaderMap>>,
    is_complete: bool,
}

impl ReplayBuffer {
    /// Appends `frame`, which ends the body if `is_last` is set. Returns false if it does not fit.
    pub fn try_record_frame(&mut self, frame: &Frame<Bytes>, is_last: bool) -> bool {
        self.is_complete = is_last || frame.is_trailers();
        if let Some(trailers) = frame.trailers_ref() {
            self.trailers = Some(Box::new(trailers.clone()));
        }
        if let Some(data) = frame.data_ref()
            && !data.is_empty()
        {
            if self.earlier_data.len() + self.last_data.len() > MAX_REPLAY_BYTES {
                return false;
            }
            self.earlier_data.extend_from_slice(&self.last_data);
            self.last_data = data.clone();
        }
        true
    }

    /// Returns a body that yields the recorded frames, and then those of `remainder`.
    pub fn into_body(self, remainder: RequestBody) -> RequestBody {
        if !remainder.is_present() {
            return remainder;
        }
        RequestBody::new(Box::new(ReplayBody { buffer: self, remainder }))
    }

    fn is_empty(&self) -> bool {
        self.earlier_data.is_empty() && self.last_data.is_empty() && self.trailers.is_none()
    }

    fn pop_frame(&mut self) -> Option<Frame<Bytes>> {
        if !self.earlier_data.is_empty() {
            return Some(Frame::data(std::mem::take(&mut self.earlier_data).into()));
        }
        if !self.last_data.is_empty() {
            return Some(Frame::data(std::mem::take(&mut self.last_data)));
        }
        self.trailers.take().map(|trailers| Frame::trailers(*trailers))
    }
}

struct ReplayBody {
    buffer: ReplayBuffer,
    remainder: RequestBody,
}

impl Body for ReplayBody {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        match self.buffer.pop_frame() {
            Some(frame) => Poll::Ready(Some(Ok(frame))),
            None if self.buffer.is_complete => Poll::Ready(None),
            None => Pin::new(&mut self.remainder).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.buffer.is_empty() && (self.buffer.is_complete || self.remainder.is_end_stream())
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::{BodyExt, Full};

    use super::*;

    fn build_remainder() -> RequestBody {
        RequestBody::new(Box::new(Full::from("rest").map_err(|never| match never {})))
    }

    fn record_data(frames: &[&'static str]) -> ReplayBuffer {
        let mut buffer = ReplayBuffer::default();
        for &data in frames {
            assert!(buffer.try_record_frame(&Frame::data(data.into()), false));
        }
        buffer
    }

    #[tokio::test]
    async fn recorded_data_precedes_the_remainder() {
        let body = record_data(&["a", "", "b", "c"]).into_body(build_remainder());
        assert_eq!(body.collect().await.expect("body").to_bytes(), "abcrest");
    }

    #[tokio::test]
    async fn recorded_trailers_end_the_body() {
        let mut buffer = record_data(&["a"]);
        let trailers = HeaderMap::from_iter([(http::header::ETAG, 1.into())]);
        assert!(buffer.try_record_frame(&Frame::trailers(trailers.clone()), false));
        let collected = buffer.into_body(build_remainder()).collect().await.expect("body");
        assert_eq!(collected.trailers(), Some(&trailers));
        assert_eq!(collected.to_bytes(), "a");
    }

    #[test]
    fn data_after_the_limit_is_not_recorded() {
        let mut buffer = record_data(&["a"]);
        assert!(buffer.try_record_frame(&Frame::data(vec![0; MAX_REPLAY_BYTES].into()), false));
        assert!(!buffer.try_record_frame(&Frame::data("b".into()), true));
    }
}
