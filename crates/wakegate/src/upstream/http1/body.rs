//! The body of an HTTP/1.1 response.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;

use super::pool::{Pool, PooledConnection};

/// A response body that drives its connection, and releases it on drop.
pub struct ResponseBody {
    incoming: Incoming,
    /// `None` if a task drives the connection.
    connection: Option<PooledConnection>,
}

impl ResponseBody {
    pub(super) fn new(incoming: Incoming, connection: Option<PooledConnection>) -> Self {
        Self { incoming, connection }
    }

    /// Releases the connection to `pool` instead of the pool that it came from.
    pub fn set_pool(&mut self, pool: &Arc<Pool>) {
        if let Some(connection) = &mut self.connection {
            connection.set_pool(pool);
        }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        // A small body arrives with its head, so it is ready without polling the connection.
        if let Poll::Ready(frame) = Pin::new(&mut self.incoming).poll_frame(cx) {
            return Poll::Ready(frame);
        }
        let Some(connection) = &mut self.connection else { return Poll::Pending };
        connection.poll_driver(cx);
        Pin::new(&mut self.incoming).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming.size_hint()
    }
}
