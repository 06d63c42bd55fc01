//! The hyper service that passes HTTP/1 requests to the handler.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::CONNECTION;
use http::{HeaderValue, Request, Response, StatusCode, Version};
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;

use crate::downstream::body::{BodySource, DownstreamRequestBody};
use crate::downstream::connection_state::ConnectionState;
use crate::downstream::handler::{Handler, Peer};
use crate::downstream::request_guard::ActiveRequestGuard;
use crate::http_util::headers::split_header_tokens;

/// After this many bytes of a response body, the rest waits until hyper has written them. hyper
/// would otherwise queue up to 512 KiB, and 100 slow downloads would exceed their client's budget.
const MAX_UNFLUSHED_BYTES: usize = 32 << 10;

/// The service of one connection.
pub struct Http1Service<H> {
    pub connection: Arc<ConnectionState>,
    pub peer: Arc<Peer>,
    pub handler: H,
}

impl<H: Handler> hyper::service::Service<Request<Incoming>> for Http1Service<H> {
    type Response = Response<DownstreamResponseBody<H::Body>>;
    type Error = Infallible;
    type Future = ResponseFuture<H::Body>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        let is_last_request = is_last_request(&request);
        let (head, body) = request.into_parts();
        let source = if body.is_end_stream() { BodySource::Empty } else { BodySource::Http1(body) };
        let (body, guard) = DownstreamRequestBody::begin_request(source, &self.connection, None);
        let response = self.handler.handle_request(Request::from_parts(head, body), &self.peer);
        ResponseFuture { response: Box::pin(response), guard: Some(guard), is_last_request }
    }
}

/// Whether the client has asked for the connection to close after `request`.
fn is_last_request(request: &Request<Incoming>) -> bool {
    let has_option = |option: &[u8]| {
        let mut options =
            request.headers().get_all(CONNECTION).iter().flat_map(split_header_tokens);
        options.any(|token| token.eq_ignore_ascii_case(option))
    };
    match request.version() {
        Version::HTTP_10 => !has_option(b"keep-alive"),
        _ => has_option(b"close"),
    }
}

/// The handler's future, with the guard that moves into the response body.
pub struct ResponseFuture<B> {
    response: Pin<Box<dyn Future<Output = Response<B>> + Send>>,
    guard: Option<ActiveRequestGuard>,
    is_last_request: bool,
}

impl<B> Future for ResponseFuture<B> {
    type Output = Result<Response<DownstreamResponseBody<B>>, Infallible>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut response = ready!(self.response.as_mut().poll(cx));
        let guard = self.guard.take().expect("the future is not polled after completion");
        // The connection is not reusable if the request body of a refusal stays unread.
        if response.status() >= StatusCode::BAD_REQUEST
            && guard.get_connection().lock().activity.has_unread_body
        {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if is_upgrade {
            // Protects the connection from eviction until the tunnel's task has started.
            guard.get_connection().lock().is_upgraded = true;
        }
        let is_last_response = self.is_last_request && !is_upgrade;
        Poll::Ready(Ok(response.map(|body| DownstreamResponseBody {
            body,
            guard,
            is_last_response,
            unflushed_bytes: 0,
        })))
    }
}

/// A response body that keeps its request active until it is dropped.
pub struct DownstreamResponseBody<B> {
    body: B,
    guard: ActiveRequestGuard,
    is_last_response: bool,
    /// The bytes yielded since the last pause, some of which hyper may have written.
    unflushed_bytes: usize,
}

impl<B> Drop for DownstreamResponseBody<B> {
    /// hyper drops the body before it flushes the final bytes, which can then share a packet with
    /// the FIN. With an unread request body the FIN would come later, and delay them.
    fn drop(&mut self) {
        let connection = self.guard.get_connection();
        if self.is_last_response && !connection.lock().activity.has_unread_body {
            connection.stream.set_closing();
        }
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for DownstreamResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        if self.unflushed_bytes >= MAX_UNFLUSHED_BYTES {
            // `Http1Io` runs in the same task, and wakes it when it ends the pause.
            if self.guard.get_connection().lock().is_response_body_paused {
                return Poll::Pending;
            }
            self.unflushed_bytes = 0;
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)?);
        self.unflushed_bytes += frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len);
        if self.unflushed_bytes >= MAX_UNFLUSHED_BYTES && !self.body.is_end_stream() {
            self.guard.get_connection().lock().is_response_body_paused = true;
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
