//! The response future of the layer.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::Response;
use pin_project_lite::pin_project;

use super::response_body::ResponseBody;
use super::state::{Admitted, ResponsePermit};
use crate::refusal::{Refusal, ResponseFormat, append_rate_limit_headers};

pin_project! {
    /// The future of a [`ChainService`](super::ChainService).
    pub struct ResponseFuture<F> {
        #[pin]
        state: FutureState<F>,
    }
}

pin_project! {
    #[project = FutureStateProjection]
    enum FutureState<F> {
        Refused { refusal: Option<Box<Refusal>>, format: ResponseFormat },
        Called { #[pin] inner: F, admitted: Admitted },
    }
}

impl<F> ResponseFuture<F> {
    pub(super) fn from_refusal(refusal: Box<Refusal>, format: ResponseFormat) -> Self {
        Self { state: FutureState::Refused { refusal: Some(refusal), format } }
    }

    pub(super) fn from_inner(inner: F, admitted: Admitted) -> Self {
        Self { state: FutureState::Called { inner, admitted } }
    }
}

impl<F, B, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
{
    type Output = Result<Response<ResponseBody<B>>, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let (inner, admitted) = match self.project().state.project() {
            FutureStateProjection::Called { inner, admitted } => (inner, admitted),
            FutureStateProjection::Refused { refusal, format } => {
                let refusal = refusal.take().expect("future polled after completion");
                return Poll::Ready(Ok(format
                    .build_response(*refusal)
                    .map(ResponseBody::from_refusal)));
            }
        };
        let result = ready!(inner.poll(cx));
        let permit = std::mem::replace(&mut admitted.permit, ResponsePermit::None);
        if admitted.body_limit.is_none() && admitted.allowance.is_none() {
            return Poll::Ready(result.map(|response| {
                response.map(|body| ResponseBody::from_inner(body, permit, None))
            }));
        }
        Poll::Ready(finalize_response(admitted, result, permit))
    }
}

impl<F> fmt::Debug for ResponseFuture<F> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

/// Replaces `result` with a 413 if the request body exceeded its limit. Otherwise appends the
/// `RateLimit` headers that `admitted` requires, and moves `permit` into the response body.
#[inline(never)]
fn finalize_response<B, E>(
    admitted: &Admitted,
    result: Result<Response<B>, E>,
    permit: ResponsePermit,
) -> Result<Response<ResponseBody<B>>, E> {
    // The inner service saw a truncated body, so its response or error is only a consequence.
    if let Some(state) = &admitted.body_limit
        && state.is_exceeded()
    {
        let response = state.format.build_response(state.build_refusal());
        return Ok(response.map(ResponseBody::from_refusal));
    }
    let mut response = result?;
    if let Some(allowance) = &admitted.allowance {
        append_rate_limit_headers(response.headers_mut(), None, allowance);
    }
    let mut grpc_limit = None;
    // A trailers-only response already has its status.
    if let Some(state) = &admitted.body_limit
        && state.format.is_grpc
        && !response.headers().contains_key("grpc-status")
    {
        grpc_limit = Some(state.clone());
    }
    Ok(response.map(|body| ResponseBody::from_inner(body, permit, grpc_limit)))
}
