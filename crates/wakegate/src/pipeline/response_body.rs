//! The response body. It owns a proxied request's slots, activity guard and context, and dropping
//! it releases them.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use wakegate_limit::Refusal;

use super::grpc::{MessageBuffer, build_status_trailers};
use super::guards::RequestGuards;
use crate::runtime::DeadlineTimer;
use crate::runtime::clock::MonotonicTime;
use crate::upstream::{ProxyError, RequestBodyTask, UpstreamBody};

/// A response that is silent for longer is not the cause of the function's CPU usage.
const MAX_SERVING_PAUSE: Duration = Duration::from_secs(2);

pub enum ResponseBody {
    /// The remaining bytes of a response that the gateway generated.
    Local(Bytes),
    Proxied(Box<ProxiedBody>),
}

/// The upstream's response body. It ends in an error if the upstream fails or is idle for
/// `timeouts.stream_idle`, so that a truncated response never appears complete. A gRPC response
/// ends in trailers with the error's status instead.
pub struct ProxiedBody {
    /// Declared first, so that the connection returns to its pool before the function may stop.
    inner: UpstreamBody,
    /// Present for a gRPC response.
    grpc_messages: Option<Box<MessageBuffer>>,
    /// `None` only during drop.
    guards: Option<RequestGuards>,
    /// Whether the status is 2xx. The upstream may then still need the rest of the request body.
    is_success: bool,
    idle_since: Option<MonotonicTime>,
    timer: DeadlineTimer,
    /// `None` until the body has ended.
    outcome: Option<Result<(), Refusal>>,
}

impl ResponseBody {
    /// Streams `inner`, and holds `guards` until it ends. `timer` is reused for the idle timeout.
    pub fn from_upstream(
        inner: UpstreamBody,
        guards: RequestGuards,
        is_success: bool,
        timer: DeadlineTimer,
    ) -> Self {
        let grpc_messages = guards.context.has_status_trailers.then(Box::default);
        let guards = Some(guards);
        let body = ProxiedBody {
            inner,
            grpc_messages,
            guards,
            is_success,
            idle_since: None,
            timer,
            outcome: None,
        };
        Self::Proxied(Box::new(body))
    }
}

impl ProxiedBody {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        if let Some(outcome) = &self.outcome {
            return Poll::Ready(outcome.clone().err().map(Err));
        }
        let Some(guards) = &mut self.guards else { return Poll::Ready(None) };
        let progress = guards.slot.get_progress();
        let polled = match &mut self.grpc_messages {
            Some(messages) => messages.poll_frame(&mut self.inner, cx),
            None => Pin::new(&mut self.inner).poll_frame(cx),
        };
        let now = MonotonicTime::now();
        let error = match polled {
            Poll::Ready(Some(Ok(frame))) => {
                let byte_count = frame.data_ref().map_or(0, Bytes::len);
                self.idle_since = None;
                guards.activity.begin_serving_time();
                progress.record_response_poll(Some(byte_count), now);
                guards.context.response_bytes += byte_count as u64;
                return Poll::Ready(Some(Ok(frame)));
            }
            Poll::Ready(None) => {
                self.outcome = Some(Ok(()));
                return Poll::Ready(None);
            }
            Poll::Ready(Some(Err(error))) => error,
            Poll::Pending => {
                progress.record_response_poll(None, now);
                let idle_since = *self.idle_since.get_or_insert(now);
                let timeout = guards.context.snapshot.config.timeouts.stream_idle.as_duration();
                let deadline = idle_since.max(progress.get_last_activity_at()) + timeout;
                if guards.activity.is_metered() {
                    let pause_deadline = deadline.min(idle_since + MAX_SERVING_PAUSE);
                    ready!(self.timer.poll_until(pause_deadline, cx));
                    guards.activity.end_serving_time();
                }
                ready!(self.timer.poll_until(deadline, cx));
                ProxyError::timeout("timeouts.stream_idle", timeout)
            }
        };
        // A failed request body is the cause of any upstream error that follows it.
        let error = progress.get_failure().map_or(error, ProxyError::from_request_body);
        guards.context.record_body_error(&error);
        if self.grpc_messages.is_some() {
            let trailers =
                build_status_trailers(&error.to_refusal(), guards.context.response_format);
            self.is_success = false;
            self.outcome = Some(Ok(()));
            return Poll::Ready(Some(Ok(Frame::trailers(trailers))));
        }
        self.outcome = Some(Err(error.to_refusal()));
        // hyper discards its write buffer on an error, so it first gets one poll to flush.
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn is_complete(&self) -> bool {
        match &self.outcome {
            Some(outcome) => outcome.is_ok(),
            None => {
                self.inner.is_end_stream()
                    && self.grpc_messages.as_deref().is_none_or(MessageBuffer::is_empty)
            }
        }
    }
}

impl Drop for ProxiedBody {
    fn drop(&mut self) {
        if let Some(task) = self.inner.take_request_body_task()
            && self.is_success
            && self.is_complete()
            && let Some(guards) = self.guards.take()
        {
            tokio::spawn(finish_request_body(task, guards));
        }
    }
}

/// Holds `guards` after an early response until `task` has sent the rest of the request body, or
/// has made no progress for `timeouts.stall`.
async fn finish_request_body(mut task: RequestBodyTask, guards: RequestGuards) {
    let progress = guards.slot.get_progress();
    progress.record_response_end();
    let timeout = guards.context.snapshot.config.timeouts.stall.as_duration();
    let mut timer = DeadlineTimer::default();
    std::future::poll_fn(|cx| match Pin::new(&mut task).poll(cx) {
        Poll::Pending => timer.poll_until(progress.get_last_activity_at() + timeout, cx),
        Poll::Ready(()) => Poll::Ready(()),
    })
    .await;
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        match &mut *self {
            Self::Local(bytes) if bytes.is_empty() => Poll::Ready(None),
            Self::Local(bytes) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes))))),
            Self::Proxied(body) => body.poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Local(bytes) => bytes.is_empty(),
            Self::Proxied(body) => body.is_complete(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Local(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Self::Proxied(body) if body.grpc_messages.is_some() => SizeHint::default(),
            Self::Proxied(body) => body.inner.size_hint(),
        }
    }
}
