//! The tower service of the layer.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response, request::Parts};
use tower_service::Service;

use super::future::{PendingRequest, RateLimitFuture};
use super::options::LayerOptions;
use crate::layer::ResponseBody;
use crate::rate::backend::{Acquisition, RateLimitBackend};

/// A service wrapped by a [`RateLimitLayer`](crate::RateLimitLayer).
pub struct RateLimitService<S, F> {
    pub(super) inner: S,
    pub(super) selector: Arc<F>,
    pub(super) options: LayerOptions,
}

impl<S, F, L, B, R> Service<Request<B>> for RateLimitService<S, F>
where
    S: Service<Request<B>, Response = Response<R>> + Clone,
    F: Fn(&Parts) -> Option<(L, L::Key, u32)>,
    L: RateLimitBackend,
{
    type Response = Response<ResponseBody<R>>;
    type Error = S::Error;
    type Future = RateLimitFuture<S, B, L::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (mut head, body) = request.into_parts();
        let mut header_allowance = None;
        if let Some((limiter, key, cost)) = (self.selector)(&head) {
            match limiter.begin_acquisition(&key, cost) {
                Acquisition::Ready(Ok(allowance)) => {
                    header_allowance = self.options.admit_request(&mut head, allowance);
                }
                Acquisition::Ready(Err(refusal)) => {
                    let response = self.options.refuse_request(&head, refusal);
                    return RateLimitFuture::from_refusal(response);
                }
                Acquisition::Pending(decision) => {
                    // `poll_ready` was called on `self.inner`, so the future takes that instance.
                    let replacement = self.inner.clone();
                    let service = std::mem::replace(&mut self.inner, replacement);
                    let options = self.options.clone();
                    let request = PendingRequest { service, head, body, options };
                    return RateLimitFuture::from_decision(decision, request);
                }
            }
        }
        let future = self.inner.call(Request::from_parts(head, body));
        RateLimitFuture::from_inner(future, header_allowance)
    }
}

impl<S: Clone, F> Clone for RateLimitService<S, F> {
    fn clone(&self) -> Self {
        Self {
            inner: self.inner.clone(),
            selector: self.selector.clone(),
            options: self.options.clone(),
        }
    }
}

impl<S: fmt::Debug, F> fmt::Debug for RateLimitService<S, F> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("RateLimitService").field(&self.inner).field(&self.options).finish()
    }
}
