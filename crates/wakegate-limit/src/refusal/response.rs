//! Converts a [`Refusal`] to an HTTP or gRPC response.

use bytes::Bytes;
use http::header::{self, HeaderName, HeaderValue};
use http::{HeaderMap, Method, Response};

use super::Refusal;
use super::rate_headers::append_quota_headers;
use super::text::{push_quoted, round_up_to_seconds};
use crate::config::RateHeaders;

const GRPC_CONTENT_TYPE: &str = "application/grpc";
const PROBLEM_CONTENT_TYPE: &str = "application/problem+json";
const EXPOSED_HEADERS: &str = "Retry-After, RateLimit, RateLimit-Policy, X-Request-Id";
const EXPOSED_GRPC_HEADERS: &str = "Retry-After, RateLimit, RateLimit-Policy, X-Request-Id, \
    grpc-status, grpc-message, grpc-retry-pushback-ms";

/// The header that carries the request id.
pub static X_REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// The request properties that determine the format of a refusal response. It is `Copy`, so it
/// remains available after the request is consumed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ResponseFormat {
    /// The request is a gRPC call.
    pub is_grpc: bool,
    /// Set if the request is a gRPC-Web call.
    pub grpc_web_encoding: Option<GrpcWebEncoding>,
    /// The request method is `HEAD`.
    pub is_head: bool,
    /// The request has an `Origin` header.
    pub is_cross_origin: bool,
    /// Which responses carry `RateLimit` headers.
    pub rate_headers: RateHeaders,
}

/// The body encoding of a gRPC-Web call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GrpcWebEncoding {
    /// `application/grpc-web`.
    Binary,
    /// `application/grpc-web-text`, which is base64.
    Text,
}

impl ResponseFormat {
    /// Whether a refusal is a trailers-only gRPC status, with the HTTP status 200.
    pub fn has_grpc_status(self) -> bool {
        self.is_grpc || self.grpc_web_encoding.is_some()
    }

    /// Selects the format for a request with `method` and `headers`.
    pub fn from_request(method: &Method, headers: &HeaderMap) -> Self {
        let grpc_suffix = headers
            .get(header::CONTENT_TYPE)
            .and_then(|value| value.as_bytes().strip_prefix(b"application/grpc"));
        let has_variant = |variant: &[u8]| {
            let remainder = grpc_suffix.and_then(|suffix| suffix.strip_prefix(variant));
            matches!(remainder, Some([] | [b'+' | b';', ..]))
        };
        let grpc_web_encoding = if has_variant(b"-web") {
            Some(GrpcWebEncoding::Binary)
        } else {
            has_variant(b"-web-text").then_some(GrpcWebEncoding::Text)
        };
        Self {
            is_grpc: has_variant(b""),
            grpc_web_encoding,
            is_head: method == Method::HEAD,
            is_cross_origin: headers.contains_key(header::ORIGIN),
            rate_headers: RateHeaders::default(),
        }
    }

    /// Builds the response for `refusal`, and stores `refusal` in its extensions.
    pub fn build_response(self, refusal: Refusal) -> Response<Bytes> {
        let mut response = self.render_refusal(&refusal, None);
        response.extensions_mut().insert(refusal);
        response
    }

    /// Builds the response for `refusal` without extensions. `request_id` is added to the problem
    /// document and to the headers.
    pub fn render_refusal(
        self,
        refusal: &Refusal,
        request_id: Option<HeaderValue>,
    ) -> Response<Bytes> {
        let mut headers = self.build_headers(refusal);
        let mut response = Response::new(Bytes::new());
        if !self.has_grpc_status() {
            *response.status_mut() = refusal.status();
            let json = build_problem_json(refusal, request_id.as_ref());
            if self.is_head {
                headers.insert(header::CONTENT_LENGTH, json.len().into());
            } else {
                *response.body_mut() = json;
            }
        }
        if let Some(request_id) = request_id {
            headers.insert(&X_REQUEST_ID, request_id);
        }
        *response.headers_mut() = headers;
        response
    }

    fn build_headers(self, refusal: &Refusal) -> HeaderMap {
        let mut headers = HeaderMap::with_capacity(8);
        let content_type = match self.grpc_web_encoding {
            Some(GrpcWebEncoding::Binary) => {
                const { HeaderValue::from_static("application/grpc-web+proto") }
            }
            Some(GrpcWebEncoding::Text) => {
                const { HeaderValue::from_static("application/grpc-web-text+proto") }
            }
            None if self.is_grpc => const { HeaderValue::from_static(GRPC_CONTENT_TYPE) },
            None => const { HeaderValue::from_static(PROBLEM_CONTENT_TYPE) },
        };
        headers.insert(header::CONTENT_TYPE, content_type);
        if self.has_grpc_status() {
            refusal.insert_grpc_status(&mut headers);
        }
        headers.insert(header::CACHE_CONTROL, const { HeaderValue::from_static("no-store") });
        if refusal.kind() == super::RefusalKind::Unauthorized {
            headers.insert(header::WWW_AUTHENTICATE, const { HeaderValue::from_static("Bearer") });
        }
        let retry_after_secs = round_up_to_seconds(refusal.retry_after_nanos);
        if retry_after_secs > 0 {
            headers.insert(header::RETRY_AFTER, retry_after_secs.into());
        }
        if self.rate_headers != RateHeaders::Off
            && let Some(quota) = refusal.get_quota()
        {
            append_quota_headers(&mut headers, refusal.rule(), quota, 0, retry_after_secs);
        }
        if self.is_cross_origin {
            let exposed_headers = if self.has_grpc_status() {
                const { HeaderValue::from_static(EXPOSED_GRPC_HEADERS) }
            } else {
                const { HeaderValue::from_static(EXPOSED_HEADERS) }
            };
            headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
            headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, exposed_headers);
        }
        headers
    }
}

/// Builds the RFC 9457 document for `refusal`, with at most one allocation.
fn build_problem_json(refusal: &Refusal, request_id: Option<&HeaderValue>) -> Bytes {
    let static_json = refusal.kind.get_problem().json;
    let members = [
        (r#","rule":"#, refusal.rule().map(str::as_bytes)),
        (r#","request_id":"#, request_id.map(HeaderValue::as_bytes)),
    ];
    // `Bytes` allocates again unless the vector's capacity equals its length.
    let mut length = static_json.len();
    if let Some(limit) = &refusal.limit {
        limit.write_text(&mut |fragment| length += fragment.len());
    }
    for (prefix, value) in members {
        length += value.map_or(0, |value| prefix.len() + value.len() + r#""""#.len());
    }
    if length == static_json.len() {
        return Bytes::from_static(static_json.as_bytes());
    }

    // `detail` is the last member of the static document, so the limit is appended to it.
    let mut json = Vec::with_capacity(length);
    json.extend(&static_json.as_bytes()[..static_json.len() - r#""}"#.len()]);
    if let Some(limit) = &refusal.limit {
        limit.write_text(&mut |fragment| json.extend(fragment.as_bytes()));
    }
    json.push(b'"');
    for (prefix, value) in members {
        if let Some(value) = value {
            json.extend(prefix.as_bytes());
            push_quoted(&mut json, value);
        }
    }
    json.push(b'}');
    json.into()
}
