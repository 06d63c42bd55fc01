//! Observes the frames that h2 reads and writes, to learn two things that h2 does not report: how
//! much memory the client has made it allocate, and which requests it has rejected as malformed.

mod cursor;
mod hpack;
mod inspector;
#[cfg(test)]
mod tests;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use parking_lot::Mutex;

use super::connection_state::ConnectionState;
use super::memory::MemoryCharge;
use crate::http_util::h2_body::H2Body;
use inspector::FrameInspector;

/// The [`FrameInspector`] of a connection, with the charge for its estimate.
#[derive(Clone)]
pub struct SharedInspector {
    state: Arc<Mutex<(FrameInspector, MemoryCharge)>>,
}

impl SharedInspector {
    pub fn new(connection: Arc<ConnectionState>) -> Self {
        let inspector = FrameInspector::default();
        let charge = MemoryCharge::new(connection, inspector.estimate_memory());
        Self { state: Arc::new(Mutex::new((inspector, charge))) }
    }

    /// Calls `operation` with the inspector, and then updates the charge.
    pub fn update<T>(&self, operation: impl FnOnce(&mut FrameInspector) -> T) -> T {
        let (inspector, charge) = &mut *self.state.lock();
        let output = operation(inspector);
        charge.set_byte_count(inspector.estimate_memory());
        output
    }
}

/// An HTTP/2 request body that tells the inspector how much of it has been consumed.
pub struct InspectedBody {
    pub body: H2Body,
    pub inspector: SharedInspector,
    pub stream_id: u32,
    /// The unread part of `Content-Length`, which h2 enforces.
    pub remaining_length: Option<u64>,
}

impl Body for InspectedBody {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)?);
        if let Some(data) = frame.as_ref().and_then(Frame::data_ref) {
            if let Some(length) = &mut self.remaining_length {
                *length = length.saturating_sub(data.len() as u64);
            }
            self.inspector
                .update(|inspector| inspector.record_consumed_data(self.stream_id, data.len()));
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.remaining_length.map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}

impl Drop for InspectedBody {
    fn drop(&mut self) {
        self.inspector.update(|inspector| inspector.record_dropped_body(self.stream_id));
    }
}
