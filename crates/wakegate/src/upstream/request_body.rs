//! The request body type of the upstream client.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use tokio_util::task::AbortOnDropHandle;
use wakegate_limit::Refusal;

/// A source of request body frames. An error aborts the upstream request.
pub trait StreamingBody: Body<Data = Bytes, Error = Refusal> + Send + Unpin {}

impl<B: Body<Data = Bytes, Error = Refusal> + Send + Unpin> StreamingBody for B {}

/// The body of an upstream request. The default value is "no body".
#[derive(Default)]
pub struct RequestBody {
    inner: Option<Box<dyn StreamingBody>>,
    /// A reference to a [`BodyDropTracker`], released when the body is dropped.
    drop_token: Option<Arc<()>>,
}

impl RequestBody {
    /// A body that streams the frames of `body`.
    pub fn new(body: Box<dyn StreamingBody>) -> Self {
        Self { inner: Some(body), drop_token: None }
    }

    /// Whether the request has a body.
    pub fn is_present(&self) -> bool {
        self.inner.is_some()
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        match &mut self.inner {
            Some(body) => Pin::new(body).poll_frame(cx),
            None => Poll::Ready(None),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.inner.as_ref().is_none_or(|body| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.as_ref().map_or(SizeHint::with_exact(0), |body| body.size_hint())
    }
}

/// Detects when hyper drops a request body, which it does after reading the last frame.
#[derive(Default)]
pub(super) struct BodyDropTracker {
    token: Arc<()>,
}

impl BodyDropTracker {
    /// Starts to track `body`, if it is present.
    pub fn track_body(&self, body: &mut RequestBody) {
        if body.is_present() {
            body.drop_token = Some(self.token.clone());
        }
    }

    /// Whether a tracked body has not been dropped yet.
    pub fn has_live_body(&self) -> bool {
        Arc::strong_count(&self.token) > 1
    }
}

/// The task that sends the remainder of a request body, whether or not the response is being
/// read. It completes when the body is sent or fails. Dropping it cancels the request.
pub struct RequestBodyTask {
    handle: AbortOnDropHandle<()>,
}

impl RequestBodyTask {
    /// Polls `future` once, and spawns it if it is pending. Most bodies need no task.
    pub(super) fn spawn_if_pending(future: impl Future + Send + 'static) -> Option<Self> {
        let mut future = Box::pin(async move { drop(future.await) });
        if future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready() {
            return None;
        }
        Some(Self { handle: AbortOnDropHandle::new(tokio::spawn(future)) })
    }
}

impl Future for RequestBodyTask {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.handle).poll(cx).map(drop)
    }
}
