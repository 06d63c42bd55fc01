//! Enforces the size limit and the timeouts on a request body while it is forwarded.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use wakegate_limit::internal::{BodyLimitCounter, LimitValue};
use wakegate_limit::{Refusal, RefusalKind};

use super::headers::sanitize_request_trailers;
use super::progress::RequestProgress;
use crate::admission::BodyLimit;
use crate::downstream::{DownstreamRequestBody, get_allowed_wait};
use crate::runtime::DeadlineTimer;
use crate::runtime::clock::MonotonicTime;
use crate::state::ConfigSnapshot;
use crate::upstream::RequestBody;

type FrameResult = Result<Option<Frame<Bytes>>, Refusal>;

/// A request body that ends in an error if it is too large, too slow or malformed, so that the
/// upstream never mistakes a part for the whole.
struct LimitedBody {
    /// The data that was read from `inner` before admission. If it is not empty and the
    /// length was declared, it is all the data.
    prefix: Bytes,
    inner: DownstreamRequestBody,
    limit: BodyLimit,
    counter: Option<BodyLimitCounter>,
    snapshot: Arc<ConfigSnapshot>,
    progress: Arc<RequestProgress>,
    /// The time spent waiting for the client, excluding the current wait.
    total_wait: Duration,
    timer: DeadlineTimer,
    has_failed: bool,
}

/// Wraps `body` so that it enforces `limit` and the timeouts of `snapshot`, and reports to
/// `progress`. `prefix` is the content that has already been read from it, if any.
pub fn limit_request_body(
    prefix: Bytes,
    body: DownstreamRequestBody,
    limit: &BodyLimit,
    snapshot: &Arc<ConfigSnapshot>,
    progress: &Arc<RequestProgress>,
) -> RequestBody {
    if prefix.is_empty() && body.is_end_stream() {
        return RequestBody::default();
    }
    RequestBody::new(Box::new(LimitedBody {
        prefix,
        inner: body,
        limit: limit.clone(),
        counter: limit.create_counter(),
        snapshot: snapshot.clone(),
        progress: progress.clone(),
        total_wait: Duration::ZERO,
        timer: DeadlineTimer::default(),
        has_failed: false,
    }))
}

impl LimitedBody {
    fn poll_next_frame(&mut self, cx: &mut Context<'_>) -> Poll<FrameResult> {
        let polled = if self.prefix.is_empty() {
            Pin::new(&mut self.inner).poll_frame(cx)
        } else {
            Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.prefix)))))
        };
        let now = MonotonicTime::now();
        let Poll::Ready(frame) = polled else { return self.poll_timeout(now, cx).map(Err) };
        let mut frame = frame.transpose().map_err(|_| RefusalKind::BadRequest)?;
        let data = frame.as_ref().and_then(Frame::data_ref);
        self.total_wait += self.progress.record_upload_frame(data.map_or(0, Bytes::len), now)?;
        if let (Some(data), Some(counter)) = (data, &mut self.counter)
            && !counter.try_consume(data)
        {
            return Poll::Ready(Err(self.limit.build_refusal()));
        }
        if let Some(trailers) = frame.as_mut().and_then(Frame::trailers_mut) {
            sanitize_request_trailers(trailers, &self.snapshot);
        }
        Poll::Ready(Ok(frame))
    }

    /// Completes with the refusal when the client has been silent for too long, or the request has
    /// been preempted.
    fn poll_timeout(&mut self, now: MonotonicTime, cx: &mut Context<'_>) -> Poll<Refusal> {
        let wait = match self.progress.begin_upload_wait(now, cx.waker()) {
            Ok(wait) => wait,
            Err(refusal) => return Poll::Ready(refusal),
        };
        let timeouts = &self.snapshot.config.timeouts;
        let (limit_name, timeout, deadline) = if wait.is_bidirectional {
            let timeout = timeouts.stream_idle.as_duration();
            (
                "timeouts.stream_idle",
                timeout,
                wait.waiting_since.max(wait.last_activity_at) + timeout,
            )
        } else {
            // After `timeouts.stall` in total, the upload must also keep the minimum average rate.
            let timeout = timeouts.stall.as_duration();
            let allowed_wait = timeout.max(get_allowed_wait(wait.received_bytes));
            let remaining_wait = timeout.min(allowed_wait.saturating_sub(self.total_wait));
            ("timeouts.stall", timeout, wait.waiting_since + remaining_wait)
        };
        ready!(self.timer.poll_until(deadline, cx));
        let refusal = Refusal::new(RefusalKind::RequestTimeout);
        Poll::Ready(refusal.with_limit(limit_name, LimitValue::Duration(timeout)))
    }
}

impl Body for LimitedBody {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        let result = ready!(self.poll_next_frame(cx));
        if let Err(refusal) = &result {
            self.has_failed = true;
            self.progress.record_failure(refusal);
        }
        Poll::Ready(result.transpose())
    }

    fn is_end_stream(&self) -> bool {
        !self.has_failed && self.prefix.is_empty() && self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let inner_hint = self.inner.size_hint();
        if self.prefix.is_empty() || inner_hint.exact().is_none() {
            return inner_hint;
        }
        SizeHint::with_exact(self.prefix.len() as u64)
    }
}
