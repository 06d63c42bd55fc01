//! The body of an HTTP/2 response.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use h2::RecvStream;
use http_body::{Body, Frame};

use super::connection::StreamPermit;
use crate::http_util::h2_body::H2Body;

/// A response body that counts as a stream of its connection until it is dropped.
pub struct ResponseBody {
    body: H2Body,
    permit: StreamPermit,
}

impl ResponseBody {
    pub(super) fn new(stream: RecvStream, permit: StreamPermit) -> Self {
        Self { body: permit.get_connection().wrap_stream(stream), permit }
    }

    /// Makes the connection take no further request, and close when its streams have ended.
    pub fn retire_connection(&self) {
        self.permit.get_connection().retire();
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
