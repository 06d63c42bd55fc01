//! The response body that the layer returns.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::state::{BodyLimitState, ResponsePermit};

pin_project! {
    /// Either the inner service's body, which holds the request's slot until it ends, or the body
    /// of a refusal.
    #[derive(Debug)]
    pub struct ResponseBody<B> {
        #[pin]
        kind: BodyKind<B>,
    }
}

pin_project! {
    #[project = BodyKindProjection]
    #[derive(Debug)]
    enum BodyKind<B> {
        Inner { #[pin] body: B, permit: ResponsePermit, grpc_limit: Option<Arc<BodyLimitState>> },
        Refusal { remaining_data: Bytes },
    }
}

impl<B> ResponseBody<B> {
    /// Wraps `body`. If `grpc_limit` is exceeded when `body` ends, its status replaces the trailers.
    pub(super) fn from_inner(
        body: B,
        permit: ResponsePermit,
        grpc_limit: Option<Arc<BodyLimitState>>,
    ) -> Self {
        Self { kind: BodyKind::Inner { body, permit, grpc_limit } }
    }

    /// Wraps the `body` of a response that holds no slot.
    pub(crate) fn from_unlimited(body: B) -> Self {
        Self::from_inner(body, ResponsePermit::None, None)
    }

    pub(crate) fn from_refusal(remaining_data: Bytes) -> Self {
        Self { kind: BodyKind::Refusal { remaining_data } }
    }
}

impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::from_refusal(Bytes::new())
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let mut kind = self.project().kind;
        Poll::Ready(match kind.as_mut().project() {
            BodyKindProjection::Refusal { remaining_data } => (!remaining_data.is_empty())
                .then(|| Ok(Frame::data(std::mem::take(remaining_data)))),
            BodyKindProjection::Inner { mut body, permit, grpc_limit } => {
                let frame = ready!(body.as_mut().poll_frame(cx));
                if let Some(limit) = grpc_limit
                    && limit.is_exceeded()
                    && !matches!(&frame, Some(Ok(frame)) if frame.is_data())
                {
                    // The inner service saw a truncated stream, so its status may even be OK.
                    let mut trailers = HeaderMap::new();
                    limit.build_refusal().insert_grpc_status(&mut trailers);
                    kind.set(BodyKind::Refusal { remaining_data: Bytes::new() });
                    return Poll::Ready(Some(Ok(Frame::trailers(trailers))));
                }
                if !matches!(frame, Some(Ok(_))) || body.is_end_stream() {
                    *permit = ResponsePermit::None;
                }
                frame
            }
        })
    }

    fn is_end_stream(&self) -> bool {
        match &self.kind {
            BodyKind::Inner { body, grpc_limit, .. } => {
                body.is_end_stream()
                    && !grpc_limit.as_ref().is_some_and(|limit| limit.is_exceeded())
            }
            BodyKind::Refusal { remaining_data } => remaining_data.is_empty(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            BodyKind::Inner { body, .. } => body.size_hint(),
            BodyKind::Refusal { remaining_data } => {
                SizeHint::with_exact(remaining_data.len() as u64)
            }
        }
    }
}
