//! Path prefixes, routes and readiness probe paths.

use std::fmt;

use http::uri::PathAndQuery;

use super::text_value::impl_text_value;
use crate::http_util::path;

/// A prefix that matches a path on whole segments. Neither form has a trailing slash, so both are
/// empty for `/`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PathPrefix {
    /// The result of [`path::normalize_path`].
    pub normalized: Vec<u8>,
    /// The first result of [`path::normalize_path_lenient`].
    pub lenient: Vec<u8>,
}

impl_text_value!(
    PathPrefix,
    "a path prefix that starts with / and has no *, ?, # or dot segment",
    { "type": "string", "pattern": "^/[^*?#]*$" }
);

impl PathPrefix {
    /// The number of segments.
    pub fn get_depth(&self) -> usize {
        path::iter_segments(&self.normalized).count()
    }

    fn parse_text(text: &str) -> Option<Self> {
        let bytes = text.trim_end_matches('/').as_bytes();
        if !text.starts_with('/') || text.contains(['*', '?', '#']) || path::has_dot_segment(bytes)
        {
            return None;
        }
        Some(Self {
            normalized: path::normalize_path(bytes).into(),
            lenient: path::normalize_path_lenient(bytes)[0].to_vec(),
        })
    }
}

impl fmt::Display for PathPrefix {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.normalized.is_empty() {
            return formatter.write_str("/");
        }
        formatter.write_str(&String::from_utf8_lossy(&self.normalized))
    }
}

/// A path prefix, on one host or on any host.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    /// The result of [`path::normalize_host`], or `None` to match any host.
    pub host: Option<String>,
    pub prefix: PathPrefix,
}

impl_text_value!(
    Route,
    r#"a route without scheme, port or *, such as "shop.example.com", "example.com/shop" or "/shop""#,
    { "type": "string", "minLength": 1, "pattern": r"^([A-Za-z0-9._-]*|\[[^/]*\])(/[^*?#]*)?$" }
);

impl Route {
    fn parse_text(text: &str) -> Option<Self> {
        let (host, prefix) = text.find('/').map_or((text, "/"), |index| text.split_at(index));
        let is_ip_literal = host.starts_with('[') && host.ends_with(']');
        let is_name =
            host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
        if text.is_empty() || !(is_ip_literal || is_name) {
            return None;
        }
        let host = (!host.is_empty()).then(|| path::normalize_host(host).into_owned());
        Some(Self { host, prefix: PathPrefix::parse_text(prefix)? })
    }
}

impl fmt::Display for Route {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", self.host.as_deref().unwrap_or(""), self.prefix)
    }
}

/// The request target of a readiness probe: a path and an optional query.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReadyPath(pub PathAndQuery);

impl_text_value!(ReadyPath, r#"a path, such as "/healthz""#, { "type": "string", "pattern": "^/" });

impl ReadyPath {
    /// The path of the standard gRPC health check.
    pub const GRPC_HEALTH_CHECK: &str = "/grpc.health.v1.Health/Check";

    pub fn is_grpc_health_check(&self) -> bool {
        self.as_path_and_query().path() == Self::GRPC_HEALTH_CHECK
    }

    /// The `NAME` of the query `service=NAME`. It is empty for the health of the whole server.
    pub fn get_grpc_service(&self) -> &str {
        let query = self.as_path_and_query().query().unwrap_or_default();
        query.strip_prefix("service=").unwrap_or_default()
    }

    pub fn as_path_and_query(&self) -> &PathAndQuery {
        &self.0
    }

    fn parse_text(text: &str) -> Option<Self> {
        if !text.starts_with('/') {
            return None;
        }
        text.parse().ok().map(Self)
    }
}
