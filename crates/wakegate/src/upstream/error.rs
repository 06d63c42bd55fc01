//! The error type of the proxy, and its mapping to a refusal.

use std::error::Error;
use std::time::Duration;
use std::{fmt, iter};

use http::Request;
use parking_lot::Mutex;
use wakegate_limit::internal::LimitValue;
use wakegate_limit::{Refusal, RefusalKind};

use super::connect::ConnectError;
use super::request_body::RequestBody;
use crate::config::ConfigDuration;

type BoxError = Box<dyn Error + Send + Sync>;

/// A failure to forward a request or its response. `Display` includes the whole cause chain.
#[derive(thiserror::Error)]
pub struct ProxyError {
    kind: ErrorKind,
    side: Side,
    /// The request, if it can be retried after the function is restarted. The mutex is never
    /// locked: it makes the error `Sync`.
    unsent_request: Option<Box<Mutex<Request<RequestBody>>>>,
    #[source]
    source: Option<BoxError>,
}

#[derive(Debug, thiserror::Error)]
enum ErrorKind {
    #[error("function stopped before the request was sent")]
    NotRunning,
    #[error("failed to connect to upstream")]
    Connect,
    #[error("upstream request failed")]
    Protocol,
    #[error("invalid upstream response: {0}")]
    InvalidResponse(&'static str),
    #[error("upstream timed out: {name}={}", ConfigDuration(*.duration))]
    Timeout { name: &'static str, duration: Duration },
    #[error("request body failed: {0}")]
    RequestBody(Box<Refusal>),
}

/// The side of the proxy that caused an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Side {
    Downstream,
    Upstream,
}

impl ProxyError {
    /// The upstream sent a response that cannot be forwarded, for the given `reason`.
    pub fn invalid_response(reason: &'static str) -> Self {
        Self::new(ErrorKind::InvalidResponse(reason), Side::Upstream)
    }

    /// The timeout with the config key `name` expired after `duration`.
    pub fn timeout(name: &'static str, duration: Duration) -> Self {
        Self::new(ErrorKind::Timeout { name, duration }, Side::Upstream)
    }

    /// The client's request body failed with `refusal`.
    pub fn from_request_body(refusal: Refusal) -> Self {
        Self::new(ErrorKind::RequestBody(Box::new(refusal)), Side::Downstream)
    }

    /// The function has no running instance to send the request to.
    pub fn not_running() -> Self {
        Self::new(ErrorKind::NotRunning, Side::Upstream)
    }

    /// A connection attempt failed with `error`. Keeps `request` if the address has no listener.
    pub(super) fn from_connect(error: ConnectError, request: Request<RequestBody>) -> Self {
        Self {
            unsent_request: error.is_not_listening().then(|| Box::new(Mutex::new(request))),
            source: Some(error.into()),
            ..Self::new(ErrorKind::Connect, Side::Upstream)
        }
    }

    /// An established connection or stream failed with `error`. If the request body caused
    /// `error`, the result is a downstream error.
    pub(super) fn from_protocol(error: impl Into<BoxError>) -> Self {
        let error = error.into();
        if let Some(refusal) = iter_causes(&*error).find_map(|cause| cause.downcast_ref()) {
            return Self::from_request_body(Refusal::clone(refusal));
        }
        Self { source: Some(error), ..Self::new(ErrorKind::Protocol, Side::Upstream) }
    }

    fn new(kind: ErrorKind, side: Side) -> Self {
        Self { kind, side, unsent_request: None, source: None }
    }

    /// Returns the request if the upstream address has no listener, in which case the upstream
    /// has not processed it and it can be retried.
    pub fn take_unsent_request(&mut self) -> Option<Request<RequestBody>> {
        self.unsent_request.take().map(|request| request.into_inner())
    }

    /// The request that [`Self::take_unsent_request`] would return.
    pub(super) fn get_unsent_request_mut(&mut self) -> Option<&mut Request<RequestBody>> {
        self.unsent_request.as_deref_mut().map(Mutex::get_mut)
    }

    /// Whether the upstream, and not the client, caused the error. This includes timeouts.
    pub fn is_upstream_failure(&self) -> bool {
        self.side == Side::Upstream
    }

    /// The refusal that the client receives. It contains no upstream address or cause.
    pub fn to_refusal(&self) -> Refusal {
        match &self.kind {
            ErrorKind::NotRunning
            | ErrorKind::Connect
            | ErrorKind::Protocol
            | ErrorKind::InvalidResponse(_) => RefusalKind::BadGateway.into(),
            ErrorKind::Timeout { name, duration } => Refusal::new(RefusalKind::GatewayTimeout)
                .with_limit(name, LimitValue::Duration(*duration)),
            ErrorKind::RequestBody(refusal) => Refusal::clone(refusal),
        }
    }
}

impl fmt::Display for ProxyError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.kind)?;
        for cause in iter_causes(self).skip(1) {
            write!(formatter, ": {cause}")?;
        }
        Ok(())
    }
}

/// Omits the unsent request, whose headers may contain credentials.
impl fmt::Debug for ProxyError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("ProxyError")
            .field("kind", &self.kind)
            .field("side", &self.side)
            .field("is_retryable", &self.unsent_request.is_some())
            .field("source", &self.source)
            .finish()
    }
}

/// Iterates over `error` and its transitive sources.
fn iter_causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&cause| cause.source())
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    fn build_connect_error(kind: io::ErrorKind) -> ProxyError {
        let request =
            Request::builder().header("authorization", "secret").body(RequestBody::default());
        ProxyError::from_connect(io::Error::from(kind).into(), request.expect("request"))
    }

    #[test]
    fn request_is_returned_only_when_there_is_no_listener() {
        for (kind, expected) in [
            (io::ErrorKind::ConnectionRefused, true),
            (io::ErrorKind::NotFound, true),
            (io::ErrorKind::PermissionDenied, false),
        ] {
            assert_eq!(
                build_connect_error(kind).take_unsent_request().is_some(),
                expected,
                "{kind}"
            );
        }
    }

    #[test]
    fn display_has_the_cause_and_debug_has_no_headers() {
        let error = build_connect_error(io::ErrorKind::ConnectionRefused);
        assert_eq!(error.to_string(), "failed to connect to upstream: connection refused");
        assert!(!format!("{error:?}").contains("secret"));
    }

    #[test]
    fn errors_map_to_a_status_and_a_side() {
        let refusal = Refusal::new(RefusalKind::BodyTooLarge);
        for (error, status, is_upstream_failure) in [
            (ProxyError::not_running(), 502, true),
            (ProxyError::invalid_response("reason"), 502, true),
            (ProxyError::timeout("timeouts.response", Duration::from_secs(1)), 504, true),
            (ProxyError::from_request_body(refusal.clone()), 413, false),
            (ProxyError::from_protocol(refusal), 413, false),
        ] {
            assert_eq!(error.to_refusal().status(), status, "{error}");
            assert_eq!(error.is_upstream_failure(), is_upstream_failure, "{error}");
        }
    }
}
