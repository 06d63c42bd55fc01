//! The response future of the layer.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::options::LayerOptions;
use crate::layer::ResponseBody;
use crate::rate::allowance::Allowance;
use crate::refusal::{Refusal, append_rate_limit_headers};

pin_project! {
    /// The future of a [`RateLimitService`](super::RateLimitService) around `S`, for a request with
    /// the body `B` and a limiter whose future is `D`.
    pub struct RateLimitFuture<S, B, D>
    where
        S: Service<Request<B>>,
    {
        #[pin]
        state: FutureState<S, B, D, S::Future>,
    }
}

pin_project! {
    #[project = FutureStateProjection]
    enum FutureState<S, B, D, F> {
        Deciding { #[pin] decision: D, request: Option<Box<PendingRequest<S, B>>> },
        Called { #[pin] inner: F, header_allowance: Option<Box<Allowance>> },
        Refused { response: Option<Box<Response<Bytes>>> },
    }
}

/// A request that waits for a remote limiter. It is boxed, to keep the future small.
pub(super) struct PendingRequest<S, B> {
    pub service: S,
    pub head: Parts,
    pub body: B,
    pub options: LayerOptions,
}

impl<S: Service<Request<B>>, B> PendingRequest<S, B> {
    /// Calls the service or builds the refusal, according to `result`.
    fn apply_decision<D>(
        mut self,
        result: Result<Allowance, Refusal>,
    ) -> FutureState<S, B, D, S::Future> {
        match result {
            Ok(allowance) => {
                let header_allowance = self.options.admit_request(&mut self.head, allowance);
                let inner = self.service.call(Request::from_parts(self.head, self.body));
                FutureState::Called { inner, header_allowance }
            }
            Err(refusal) => {
                let response = self.options.refuse_request(&self.head, refusal);
                FutureState::Refused { response: Some(response) }
            }
        }
    }
}

impl<S: Service<Request<B>>, B, D> RateLimitFuture<S, B, D> {
    pub(super) fn from_decision(decision: D, request: PendingRequest<S, B>) -> Self {
        Self { state: FutureState::Deciding { decision, request: Some(Box::new(request)) } }
    }

    pub(super) fn from_inner(inner: S::Future, header_allowance: Option<Box<Allowance>>) -> Self {
        Self { state: FutureState::Called { inner, header_allowance } }
    }

    pub(super) fn from_refusal(response: Box<Response<Bytes>>) -> Self {
        Self { state: FutureState::Refused { response: Some(response) } }
    }
}

impl<S, B, D, R> Future for RateLimitFuture<S, B, D>
where
    S: Service<Request<B>, Response = Response<R>>,
    D: Future<Output = Result<Allowance, Refusal>>,
{
    type Output = Result<Response<ResponseBody<R>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.project().state;
        loop {
            match state.as_mut().project() {
                FutureStateProjection::Deciding { decision, request } => {
                    let result = ready!(decision.poll(cx));
                    let request = request.take().expect("future polled after a panic");
                    state.set(request.apply_decision(result));
                }
                FutureStateProjection::Called { inner, header_allowance } => {
                    let mut response = ready!(inner.poll(cx))?;
                    if let Some(allowance) = header_allowance {
                        append_rate_limit_headers(response.headers_mut(), None, allowance);
                    }
                    return Poll::Ready(Ok(response.map(ResponseBody::from_unlimited)));
                }
                FutureStateProjection::Refused { response } => {
                    let response = response.take().expect("future polled after completion");
                    return Poll::Ready(Ok(response.map(ResponseBody::from_refusal)));
                }
            }
        }
    }
}

impl<S: Service<Request<B>>, B, D> fmt::Debug for RateLimitFuture<S, B, D> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("RateLimitFuture").finish_non_exhaustive()
    }
}
