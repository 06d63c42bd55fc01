//! The parameters and the result of one attempt to send a request on one connection.

use http::{Request, Response};

use super::auth_scheme::Credentials;
use super::buffer_size::BufferSize;
use super::error::ProxyError;
use super::request_body::{RequestBody, RequestBodyTask};

/// Who may use the connections of a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolScope {
    /// All clients of one worker.
    Shared,
    /// One client on one downstream connection. Its connections hold authentication state, so
    /// they are not closed for being idle or for a DNS change.
    Private,
}

/// Determines which connection an attempt uses.
#[derive(Clone, Copy)]
pub struct AttemptOptions {
    /// If false, the attempt needs a new connection.
    pub may_reuse: bool,
    pub buffer_size: BufferSize,
    pub credentials: Credentials,
    /// Whether other requests of the same downstream connection may be in a handshake.
    pub is_multiplexed: bool,
}

/// The response, and the task that sends the remainder of the request body, if any.
pub type AttemptResult<B> = Result<(Response<B>, Option<RequestBodyTask>), AttemptError>;

/// A failed attempt, classified by whether the request can be sent again.
pub enum AttemptError {
    /// The upstream did not process `request`, so it can be sent on any connection.
    NotProcessed {
        request: Box<Request<RequestBody>>,
        error: ProxyError,
    },
    /// A reused connection failed. The request is idempotent and has no body, so it can be sent
    /// once more, on a new connection.
    Retryable(Box<Request<RequestBody>>),
    Fatal(ProxyError),
}

impl From<ProxyError> for AttemptError {
    fn from(error: ProxyError) -> Self {
        Self::Fatal(error)
    }
}

/// Whether `request` can be sent again although the upstream may have processed it.
pub fn is_safe_to_repeat(request: &Request<RequestBody>) -> bool {
    request.method().is_idempotent() && !request.body().is_present()
}

/// Returns a request with the method, target and headers of `request`, and the default body.
pub fn clone_request_head<B: Default>(request: &Request<RequestBody>) -> Request<B> {
    let mut clone = Request::new(B::default());
    *clone.method_mut() = request.method().clone();
    *clone.uri_mut() = request.uri().clone();
    *clone.headers_mut() = request.headers().clone();
    clone
}
