//! [`Refusal`], and its conversion to a response.

mod callback;
mod decision;
mod grpc;
mod kind;
mod limit;
mod rate_headers;
mod response;
mod text;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Method, Response, StatusCode};

pub(crate) use callback::RefusalCallback;
pub use kind::RefusalKind;
pub use limit::LimitValue;
use limit::{Limit, StoredValue, is_valid_limit_name};
pub use rate_headers::append_rate_limit_headers;
pub use response::{ResponseFormat, X_REQUEST_ID};

use crate::clock::duration_to_nanos;
use crate::rate::quota::Quota;

/// The reason why a request was refused.
///
/// It converts to an RFC 9457 response, and is also stored in that response's extensions.
///
/// ```
/// use http_body_util::Full;
/// use wakegate_limit::{Refusal, RefusalKind};
///
/// let response: http::Response<Full<bytes::Bytes>> = Refusal::new(RefusalKind::NotFound).into();
/// assert_eq!(response.status(), 404);
/// assert_eq!(response.headers()["content-type"], "application/problem+json");
/// assert!(response.extensions().get::<Refusal>().is_some());
/// ```
///
/// Equality ignores the limit that the `detail` names, so a refusal from a limiter can be compared
/// with one from [`Refusal::new`].
#[derive(Clone, Debug)]
pub struct Refusal {
    kind: RefusalKind,
    /// 0 if a retry cannot succeed.
    retry_after_nanos: u64,
    limit: Option<Limit>,
    rule: Option<RuleName>,
}

/// The name of a quota, which needs no allocation, or of a rule.
#[derive(Clone, Debug)]
enum RuleName {
    Static(&'static str),
    Shared(Arc<str>),
}

impl Refusal {
    /// Creates a refusal of `kind` with no `Retry-After`.
    #[inline]
    pub fn new(kind: RefusalKind) -> Self {
        Self { kind, retry_after_nanos: 0, limit: None, rule: None }
    }

    /// Creates the refusal for a request body longer than `max_body_bytes`.
    pub(crate) fn from_oversized_body(max_body_bytes: u64) -> Self {
        Self::new(RefusalKind::BodyTooLarge)
            .with_limit("max_body_bytes", LimitValue::Bytes(max_body_bytes))
    }

    /// Sets `Retry-After` to `delay`.
    #[must_use]
    pub fn with_retry_after(mut self, delay: Duration) -> Self {
        self.retry_after_nanos = duration_to_nanos(delay).max(1);
        self
    }

    /// Sets the name of the rule that refused the request. In responses, every byte of `rule`
    /// other than an ASCII letter, a digit or one of `-_.` is replaced with `_`.
    #[must_use]
    pub fn with_rule(mut self, rule: Arc<str>) -> Self {
        self.rule = Some(RuleName::Shared(rule));
        self
    }

    /// Ends the `detail` with `Limit: NAME = VALUE.`, replacing any previous limit. `name` must be
    /// printable ASCII without `"`, `\` or `%`.
    #[doc(hidden)]
    #[must_use]
    #[inline]
    pub fn with_limit(mut self, name: &'static str, value: LimitValue) -> Self {
        self.limit = Some(Limit { name, value: value.into() });
        self.with_limit_name(name)
    }

    /// Renames the limit to `name` and keeps its value. It has no effect if no limit is set.
    #[doc(hidden)]
    #[must_use]
    #[inline]
    pub fn with_limit_name(mut self, name: &'static str) -> Self {
        debug_assert!(is_valid_limit_name(name), "limit name {name:?} would need escaping");
        if let Some(limit) = &mut self.limit {
            limit.name = name;
        }
        self
    }

    /// Changes the kind to `kind`, and keeps the retry delay, the limit and the rule. Only
    /// [`RefusalKind::RateLimited`] is sent with `RateLimit` headers.
    #[doc(hidden)]
    #[must_use]
    pub fn with_kind(mut self, kind: RefusalKind) -> Self {
        self.kind = kind;
        self
    }

    /// Returns the quota to report in `RateLimit-Policy`.
    fn get_quota(&self) -> Option<Quota> {
        match (self.kind, self.limit?.value) {
            (RefusalKind::RateLimited, StoredValue::Rate { token_count, period_nanos, .. }) => {
                Some(Quota::new(token_count, Duration::from_nanos(period_nanos)))
            }
            _ => None,
        }
    }

    /// Why the request was refused.
    pub fn kind(&self) -> RefusalKind {
        self.kind
    }

    /// The HTTP status.
    pub fn status(&self) -> StatusCode {
        self.kind.status()
    }

    /// The delay before a retry can succeed, if any. `Retry-After` rounds it up to whole seconds.
    pub fn retry_after(&self) -> Option<Duration> {
        (self.retry_after_nanos > 0).then(|| Duration::from_nanos(self.retry_after_nanos))
    }

    /// The name of the rule or quota that refused the request, if any.
    pub fn rule(&self) -> Option<&str> {
        match self.rule.as_ref()? {
            RuleName::Static(name) => Some(name),
            RuleName::Shared(name) => Some(name),
        }
    }

    /// Builds the response to a request with `method` and `headers`: a gRPC status for a gRPC
    /// or gRPC-Web call, no body for `HEAD`, and CORS headers if the request has an `Origin`.
    pub fn response_to<B: From<Bytes>>(self, method: &Method, headers: &HeaderMap) -> Response<B> {
        ResponseFormat::from_request(method, headers).build_response(self).map(B::from)
    }
}

impl<B: From<Bytes>> From<Refusal> for Response<B> {
    fn from(refusal: Refusal) -> Self {
        ResponseFormat::default().build_response(refusal).map(B::from)
    }
}

impl From<RefusalKind> for Refusal {
    fn from(kind: RefusalKind) -> Self {
        Self::new(kind)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut result =
            write!(formatter, "{}: {}", self.kind.name(), self.kind.get_problem().detail);
        if let Some(limit) = &self.limit {
            limit.write_text(&mut |fragment| {
                result = result.and_then(|()| formatter.write_str(fragment));
            });
        }
        result
    }
}

impl PartialEq for Refusal {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind
            && self.retry_after_nanos == other.retry_after_nanos
            && self.rule() == other.rule()
            && self.get_quota() == other.get_quota()
    }
}

impl Eq for Refusal {}

impl std::error::Error for Refusal {}

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for Refusal {
    fn into_response(self) -> axum::response::Response {
        self.into()
    }
}

#[cfg(test)]
mod tests;
