//! Reports malformed requests to the handler, and delays the parser's error response.
//!
//! hyper and h2 answer a malformed request without calling the service. The I/O wrappers of both
//! protocols therefore detect the error response when it is about to be written.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::handler::{Handler, MalformedRequest, Peer, ResponseDelay};

/// The reporting state of one connection.
pub struct MalformedRequestReporter<H> {
    handler: H,
    peer: Arc<Peer>,
    delay: Option<ResponseDelay>,
}

impl<H: Handler> MalformedRequestReporter<H> {
    pub fn new(handler: H, peer: Arc<Peer>) -> Self {
        Self { handler, peer, delay: None }
    }

    /// Passes `request` to the handler. The responses of one write share the first delay.
    pub fn report_request(&mut self, request: MalformedRequest) {
        let delay = self.handler.handle_malformed_request(request, &self.peer);
        if self.delay.is_none() {
            self.delay = delay;
        }
    }

    /// Ready when the connection may read and write.
    pub fn poll_delay(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(delay) = &mut self.delay {
            ready!(delay.as_mut().poll(cx));
            self.delay = None;
        }
        Poll::Ready(())
    }
}
