//! The body of a downstream request, which also gives access to the request's connection.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;

use super::connection_state::ConnectionState;
use super::frame_inspector::InspectedBody;
use super::registry::RegisteredConnection;
use super::request_guard::ActiveRequestGuard;
use super::stream_state::StreamState;
use super::tcp_info::get_time_since_last_send;
use crate::config::Timeouts;
use crate::runtime::clock::MonotonicTime;

/// The client closed the connection, reset the stream, or sent a malformed request body.
pub type RequestBodyError = Box<dyn std::error::Error + Send + Sync>;

/// The body of a downstream request.
pub struct DownstreamRequestBody {
    source: BodySource,
    connection: Arc<ConnectionState>,
    /// `None` over HTTP/1.
    stream: Option<Arc<StreamState>>,
    /// `None` once the body has ended.
    guard: Option<ActiveRequestGuard>,
}

/// The protocol's own body type.
pub(super) enum BodySource {
    Empty,
    Http1(Incoming),
    Http2(InspectedBody),
}

impl DownstreamRequestBody {
    /// Starts a request on `connection`. Returns its body and the guard of its response.
    pub(super) fn begin_request(
        source: BodySource,
        connection: &Arc<ConnectionState>,
        stream: Option<&Arc<StreamState>>,
    ) -> (Self, ActiveRequestGuard) {
        let has_body = !matches!(source, BodySource::Empty);
        let (response_guard, guard) =
            ActiveRequestGuard::begin_request(connection, stream, has_body);
        let body = Self { source, connection: connection.clone(), stream: stream.cloned(), guard };
        (body, response_guard)
    }

    pub fn get_connection(&self) -> &Arc<ConnectionState> {
        &self.connection
    }

    /// Returns a handle that ends this request. Over HTTP/1 it must not be used after the request
    /// has ended, because the connection may then carry another.
    pub fn get_abort_handle(&self) -> RequestAbortHandle {
        let target = match &self.stream {
            Some(stream) => AbortTarget::Stream(Arc::downgrade(stream)),
            None => AbortTarget::Connection(Arc::downgrade(&self.connection)),
        };
        RequestAbortHandle { target }
    }

    /// Records that the request holds a slot, which protects its connection from eviction.
    pub fn mark_admitted(&self) {
        if self.stream.as_ref().is_none_or(|stream| stream.mark_admitted()) {
            self.connection.lock().admitted_count += 1;
        }
    }

    /// Applies `timeouts` to the connection, which may have been accepted before a reload.
    pub fn set_timeouts(&self, timeouts: &Timeouts) {
        self.connection.lock().activity.timeouts = *timeouts;
    }

    /// Discards the data that has already arrived. If that is the whole body, an HTTP/1 connection
    /// stays reusable.
    pub fn discard_buffered(&mut self) {
        let cx = &mut Context::from_waker(Waker::noop());
        while !self.is_end_stream()
            && matches!(Pin::new(&mut *self).poll_frame(cx), Poll::Ready(Some(Ok(_))))
        {}
    }
}

impl Body for DownstreamRequestBody {
    type Data = Bytes;
    type Error = RequestBodyError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, RequestBodyError>>> {
        let this = self.get_mut();
        if this.stream.as_ref().is_some_and(|stream| stream.poll_request_body_aborted(cx)) {
            return Poll::Ready(Some(Err("the request was aborted".into())));
        }
        let (frame, is_end_stream) = match &mut this.source {
            BodySource::Empty => return Poll::Ready(None),
            BodySource::Http1(body) => {
                (ready!(Pin::new(&mut *body).poll_frame(cx)?), body.is_end_stream())
            }
            BodySource::Http2(body) => {
                (ready!(Pin::new(&mut *body).poll_frame(cx)?), body.is_end_stream())
            }
        };
        let has_ended = is_end_stream || frame.as_ref().is_none_or(Frame::is_trailers);
        if has_ended && this.guard.take().is_some() {
            this.connection.lock().activity.has_unread_body = false;
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.guard.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            BodySource::Empty => SizeHint::with_exact(0),
            BodySource::Http1(body) => body.size_hint(),
            BodySource::Http2(body) => body.size_hint(),
        }
    }
}

/// Ends one request from any thread, even if its client has stopped reading.
#[derive(Clone)]
pub struct RequestAbortHandle {
    target: AbortTarget,
}

#[derive(Clone)]
enum AbortTarget {
    Connection(Weak<ConnectionState>),
    Stream(Weak<StreamState>),
}

impl RequestAbortHandle {
    /// Returns for how long the response has not been progressing at `now`, if that is known. Over
    /// HTTP/1 the kernel is asked, because a socket becomes writable only once per 64 KiB.
    pub fn get_send_lag(&self, now: MonotonicTime) -> Option<Duration> {
        match &self.target {
            AbortTarget::Connection(connection) => {
                connection.upgrade()?.stream.with_tcp_stream(get_time_since_last_send)
            }
            AbortTarget::Stream(stream) => stream.upgrade()?.get_send_lag(now),
        }
    }

    /// Closes the HTTP/1 connection or resets the HTTP/2 stream, which drops the response body.
    pub fn abort(&self) {
        match &self.target {
            AbortTarget::Connection(connection) => {
                if let Some(connection) = connection.upgrade() {
                    connection.abort();
                }
            }
            AbortTarget::Stream(stream) => {
                if let Some(stream) = stream.upgrade() {
                    stream.abort();
                }
            }
        }
    }
}
