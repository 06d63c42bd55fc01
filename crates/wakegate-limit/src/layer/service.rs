//! The tower service of the layer.

use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use super::admission::LayerState;
use super::future::ResponseFuture;
use super::request_body::RequestBody;
use super::response_body::ResponseBody;

/// A service wrapped by a [`Chain`](crate::Chain).
#[derive(Clone, Debug)]
pub struct ChainService<S> {
    pub(super) inner: S,
    pub(super) state: Arc<LayerState>,
}

impl<S, B, R> Service<Request<B>> for ChainService<S>
where
    S: Service<Request<RequestBody<B>>, Response = Response<R>>,
    B: Body,
{
    type Response = Response<ResponseBody<R>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (mut head, body) = request.into_parts();
        match self.state.admit_request(&mut head, &body) {
            Ok(admitted) => {
                let body = RequestBody::new(body, admitted.body_limit.clone());
                let future = self.inner.call(Request::from_parts(head, body));
                ResponseFuture::from_inner(future, admitted)
            }
            Err(refusal) => {
                ResponseFuture::from_refusal(refusal, self.state.get_response_format(&head))
            }
        }
    }
}
