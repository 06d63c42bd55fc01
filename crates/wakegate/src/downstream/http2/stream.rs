//! The task of one HTTP/2 stream: it calls the handler and sends the response.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use h2::server::SendResponse;
use h2::{Reason, SendStream};
use http::{Request, Response};
use http_body::{Body, Frame};

use super::head::prepare_response_headers;
use crate::downstream::body::DownstreamRequestBody;
use crate::downstream::handler::{Handler, Peer};
use crate::downstream::request_guard::ActiveRequestGuard;
use crate::downstream::stream_state::{QueuedChunk, SendStatus, StreamState};
use crate::runtime::DeadlineTimer;

/// What the streams of one connection share.
pub struct StreamService<H> {
    pub handler: H,
    pub peer: Arc<Peer>,
}

/// The sending side of one stream.
pub struct StreamResponder {
    pub sender: SendResponse<QueuedChunk>,
    pub stream: Arc<StreamState>,
    pub guard: ActiveRequestGuard,
}

impl<H: Handler> StreamService<H> {
    /// Answers `request` through `responder`, or resets the stream if that fails or is cancelled.
    pub fn spawn_response(
        &self,
        request: Request<DownstreamRequestBody>,
        responder: StreamResponder,
    ) {
        // Boxed, because spawning copies the future several times.
        let response = Box::pin(self.handler.handle_request(request, &self.peer));
        tokio::spawn(responder.send_response(response));
    }
}

impl StreamResponder {
    /// Awaits `response`, and sends its head and body.
    async fn send_response<B: Body<Data = Bytes> + Unpin>(
        mut self,
        mut response: impl Future<Output = Response<B>> + Unpin,
    ) {
        let result = poll_fn(|cx| match Pin::new(&mut response).poll(cx) {
            Poll::Ready(response) => Poll::Ready(self.send_head(response)),
            Poll::Pending => self.poll_cancelled(cx).map(Err),
        })
        .await;
        drop(response);
        let result = match result {
            Ok(Some(mut body_sender)) => poll_fn(|cx| body_sender.poll_send_body(cx)).await,
            Ok(None) => Ok(()),
            Err(reason) => Err(reason),
        };
        if let Err(reason) = result {
            self.sender.send_reset(reason);
        }
    }

    /// Ready when the client has reset the stream, or the request was aborted.
    fn poll_cancelled(&mut self, cx: &mut Context<'_>) -> Poll<Reason> {
        if self.sender.poll_reset(cx).is_ready() || self.stream.poll_task_aborted(cx) {
            return Poll::Ready(Reason::CANCEL);
        }
        Poll::Pending
    }

    /// Sends the head of `response`, and returns the sender of its body unless that is empty.
    fn send_head<B: Body>(
        &mut self,
        response: Response<B>,
    ) -> Result<Option<BodySender<B>>, Reason> {
        let (mut head, body) = response.into_parts();
        let is_end_stream = body.is_end_stream();
        let body_length = if is_end_stream { None } else { body.size_hint().exact() };
        prepare_response_headers(&mut head.headers, body_length);
        let sender = (self.sender.send_response(Response::from_parts(head, ()), is_end_stream))
            .or(Err(Reason::INTERNAL_ERROR))?;
        if is_end_stream {
            return Ok(None);
        }
        Ok(Some(BodySender {
            body,
            sender,
            stream: self.stream.clone(),
            stall_timeout: self.guard.get_connection().lock().activity.timeouts.stall.as_duration(),
            stall_timer: DeadlineTimer::default(),
        }))
    }
}

/// Copies a response body to h2's send queue.
struct BodySender<B> {
    body: B,
    sender: SendStream<QueuedChunk>,
    stream: Arc<StreamState>,
    stall_timeout: Duration,
    stall_timer: DeadlineTimer,
}

impl<B: Body<Data = Bytes> + Unpin> BodySender<B> {
    /// Ready when the whole body is queued, or with the reason for resetting the stream.
    fn poll_send_body(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Reason>> {
        if let Poll::Ready(result) = self.poll_queue_frames(cx) {
            return Poll::Ready(result);
        }
        // A client that withholds flow-control credit never blocks the socket, so the connection's
        // own stall timeout does not apply.
        if self.sender.poll_reset(cx).is_pending() {
            let Some(stalled_since) = self.stream.get_stalled_since() else { return Poll::Pending };
            ready!(self.stall_timer.poll_until(stalled_since + self.stall_timeout, cx));
        }
        Poll::Ready(Err(Reason::CANCEL))
    }

    fn poll_queue_frames(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Reason>> {
        loop {
            match self.stream.poll_send_status(cx) {
                SendStatus::Ready => {}
                SendStatus::Blocked => return Poll::Pending,
                SendStatus::Aborted => return Poll::Ready(Err(Reason::CANCEL)),
            }
            let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
            let frame = frame.transpose().or(Err(Reason::INTERNAL_ERROR))?;
            let has_ended = self.queue_frame(frame).or(Err(Reason::INTERNAL_ERROR))?;
            if has_ended {
                return Poll::Ready(Ok(()));
            }
        }
    }

    /// Queues `frame`, where `None` is the end of the body. Returns whether the stream has ended.
    fn queue_frame(&mut self, frame: Option<Frame<Bytes>>) -> Result<bool, h2::Error> {
        let (mut data, is_end_stream) = match frame.map(Frame::into_data) {
            None => (Bytes::new(), true),
            Some(Ok(data)) => (data, self.body.is_end_stream()),
            Some(Err(frame)) => {
                self.sender.send_trailers(frame.into_trailers().unwrap_or_default())?;
                return Ok(true);
            }
        };
        if is_end_stream && !data.is_empty() {
            // The last chunk outlives the request's slot. If it must wait for the client, it is
            // copied, because it may be a small slice of a large upstream buffer.
            self.sender.reserve_capacity(data.len());
            if self.sender.capacity() < data.len() {
                data = Bytes::copy_from_slice(&data);
            }
        }
        self.sender.send_data(self.stream.enqueue_chunk(data), is_end_stream)?;
        Ok(is_end_stream)
    }
}
