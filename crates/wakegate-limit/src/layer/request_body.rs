//! The request body that the inner service receives.

use std::error::Error;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::state::BodyLimitState;
use crate::body_limit::BodyLimitCounter;

pin_project! {
    /// A request body that yields a boxed [`Refusal`](crate::Refusal) as its error if it exceeds
    /// `max_body_bytes`.
    #[derive(Debug)]
    pub struct RequestBody<B> {
        #[pin]
        inner: B,
        limit: Option<(Box<BodyLimitCounter>, Arc<BodyLimitState>)>,
    }
}

impl<B> RequestBody<B> {
    /// Wraps `inner`. Its bytes are counted only if `limit_state` is set.
    #[inline]
    pub(super) fn new(inner: B, limit_state: Option<Arc<BodyLimitState>>) -> Self {
        let limit = limit_state.map(|state| (Box::new(state.build_counter()), state));
        Self { inner, limit }
    }
}

impl<B> Body for RequestBody<B>
where
    B: Body<Error: Into<Box<dyn Error + Send + Sync>>>,
{
    type Data = B::Data;
    type Error = Box<dyn Error + Send + Sync>;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, Self::Error>>> {
        let this = self.project();
        // The error repeats, so that a caller that polls again never observes a normal end of stream.
        if let Some((_, state)) = this.limit
            && state.is_exceeded()
        {
            return Poll::Ready(Some(Err(state.build_refusal().into())));
        }
        let frame = ready!(this.inner.poll_frame(cx));
        if let (Some(Ok(frame)), Some((counter, state))) = (&frame, this.limit)
            && let Some(data) = frame.data_ref()
            && !counter.try_consume(data)
        {
            state.mark_exceeded();
            return Poll::Ready(Some(Err(state.build_refusal().into())));
        }
        Poll::Ready(frame.map(|result| result.map_err(Into::into)))
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
            && self.limit.as_ref().is_none_or(|(_, state)| !state.is_exceeded())
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}
