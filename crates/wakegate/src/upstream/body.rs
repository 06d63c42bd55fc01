//! The response body type of the upstream client.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use super::buffer_size::BufferPermit;
use super::error::ProxyError;
use super::request_body::RequestBodyTask;
use super::{http1, http2};
use crate::runtime::clock::MonotonicTime;

/// The body of an upstream response. Dropping it before its end cancels the request.
pub struct UpstreamBody {
    inner: ProtocolBody,
    request_body_task: Option<RequestBodyTask>,
    last_response_at: Arc<ResponseTimestamp>,
    _buffer_permit: Option<BufferPermit>,
}

/// The protocol-specific part of an [`UpstreamBody`].
pub(super) enum ProtocolBody {
    Http1(http1::ResponseBody),
    Http2(http2::ResponseBody),
}

impl UpstreamBody {
    /// Wraps `inner`. Updates `last_response_at` now, and for each frame. Holds
    /// `buffer_permit` until it is dropped.
    pub(super) fn new(
        inner: ProtocolBody,
        request_body_task: Option<RequestBodyTask>,
        last_response_at: Arc<ResponseTimestamp>,
        buffer_permit: Option<BufferPermit>,
    ) -> Self {
        last_response_at.set_to_now();
        Self { inner, request_body_task, last_response_at, _buffer_permit: buffer_permit }
    }

    /// Returns the task that sends the request body, if the upstream may have responded before it
    /// received all of it. Unless it is taken, the task is cancelled when `self` is dropped.
    pub fn take_request_body_task(&mut self) -> Option<RequestBodyTask> {
        self.request_body_task.take()
    }
}

impl Body for UpstreamBody {
    type Data = Bytes;
    type Error = ProxyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, ProxyError>>> {
        let frame = ready!(match &mut self.inner {
            ProtocolBody::Http1(body) => {
                Pin::new(body).poll_frame(cx).map_err(ProxyError::from_protocol)
            }
            ProtocolBody::Http2(body) => {
                Pin::new(body).poll_frame(cx).map_err(ProxyError::from_protocol)
            }
        });
        if let Some(Ok(_)) = frame {
            self.last_response_at.set_to_now();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        match &self.inner {
            ProtocolBody::Http1(body) => body.is_end_stream(),
            ProtocolBody::Http2(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.inner {
            ProtocolBody::Http1(body) => body.size_hint(),
            ProtocolBody::Http2(body) => body.size_hint(),
        }
    }
}

/// When one worker last received a response head or body frame. It has its own cache line, so
/// that workers do not contend on it.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct ResponseTimestamp {
    nanos: AtomicU64,
}

impl ResponseTimestamp {
    pub fn get_time(&self) -> MonotonicTime {
        MonotonicTime::from_nanos(self.nanos.load(Relaxed))
    }

    fn set_to_now(&self) {
        self.nanos.store(MonotonicTime::now().as_nanos(), Relaxed);
    }
}
