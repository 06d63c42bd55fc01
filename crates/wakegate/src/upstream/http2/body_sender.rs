//! Sends a request body on an HTTP/2 stream.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::{Reason, SendStream};
use http_body::{Body, Frame};
use wakegate_limit::Refusal;

use super::replay::ReplayBuffer;
use crate::upstream::request_body::RequestBody;

/// Copies frames from a request body to a stream, no faster than flow control allows.
pub struct BodySender {
    body: RequestBody,
    stream: SendStream<Bytes>,
    state: SendState,
    /// The frames that have been read. `None` once the request cannot be retried.
    replay_buffer: Option<ReplayBuffer>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SendState {
    AwaitingFrame,
    AwaitingCapacity,
    /// The body is sent, or the stream is closed.
    Finished,
}

impl BodySender {
    pub fn new(body: RequestBody, stream: SendStream<Bytes>) -> Self {
        let state = if body.is_present() { SendState::AwaitingFrame } else { SendState::Finished };
        Self { body, stream, state, replay_buffer: Some(ReplayBuffer::default()) }
    }

    /// Sends frames until the body ends or the stream closes. If the body fails, resets the stream
    /// and returns the error. A stream error is reported by the response, and not here.
    pub fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Refusal>> {
        loop {
            self.state = match self.state {
                SendState::AwaitingCapacity => ready!(self.poll_capacity(cx)),
                SendState::AwaitingFrame => match Pin::new(&mut self.body).poll_frame(cx) {
                    Poll::Ready(Some(Ok(frame))) => {
                        self.send_frame(frame, self.body.is_end_stream())
                    }
                    Poll::Ready(None) => self.send_frame(Frame::data(Bytes::new()), true),
                    Poll::Ready(Some(Err(refusal))) => {
                        self.stream.send_reset(Reason::CANCEL);
                        self.replay_buffer = None;
                        self.state = SendState::Finished;
                        return Poll::Ready(Err(refusal));
                    }
                    Poll::Pending => {
                        ready!(self.stream.poll_reset(cx).map(|_| SendState::Finished))
                    }
                },
                SendState::Finished => return Poll::Ready(Ok(())),
            };
        }
    }

    pub fn is_finished(&self) -> bool {
        self.state == SendState::Finished
    }

    pub fn discard_replay_buffer(&mut self) {
        self.replay_buffer = None;
    }

    /// Returns the whole body from its start, unless the replay buffer has overflowed.
    pub fn into_replay_body(self) -> Option<RequestBody> {
        Some(self.replay_buffer?.into_body(self.body))
    }

    fn poll_capacity(&mut self, cx: &mut Context<'_>) -> Poll<SendState> {
        self.stream.reserve_capacity(1);
        while self.stream.capacity() == 0 {
            if !matches!(ready!(self.stream.poll_capacity(cx)), Some(Ok(_))) {
                return Poll::Ready(SendState::Finished);
            }
        }
        // Capacity that stays reserved while the client is idle is unavailable to other streams.
        self.stream.reserve_capacity(0);
        Poll::Ready(SendState::AwaitingFrame)
    }

    /// Sends `frame`, which ends the stream if it has trailers or `is_last` is set.
    fn send_frame(&mut self, frame: Frame<Bytes>, is_last: bool) -> SendState {
        if let Some(buffer) = &mut self.replay_buffer
            && !buffer.try_record_frame(&frame, is_last)
        {
            self.replay_buffer = None;
        }
        match frame.into_data() {
            Ok(data) => {
                if self.stream.send_data(data, is_last).is_ok() && !is_last {
                    return SendState::AwaitingCapacity;
                }
            }
            Err(frame) => {
                // h2 rejects connection-specific fields. The body must not look complete then.
                if self.stream.send_trailers(frame.into_trailers().unwrap_or_default()).is_err() {
                    self.stream.send_reset(Reason::CANCEL);
                }
            }
        }
        SendState::Finished
    }
}
