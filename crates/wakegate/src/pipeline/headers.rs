//! Rewrites heads and trailers as they pass through the proxy.

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Response, StatusCode, Uri, Version, request};
use smallvec::SmallVec;
use wakegate_limit::RateHeaders;
use wakegate_limit::internal::{X_REQUEST_ID, append_rate_limit_headers};

use super::context::RequestContext;
use super::forwarded::{OriginalTarget, is_forwarding_header};
use crate::http_util::headers::{has_header_token, is_same_cgi_name, split_header_tokens};
use crate::http_util::path::{iter_segments, strip_segments};
use crate::http_util::request_head::get_max_forwards;
use crate::state::ConfigSnapshot;
use crate::upstream::ProxyError;

/// Fields that affect framing, routing or authentication, and so must not be merged from a trailer
/// into the head (RFC 9110, section 6.5.1).
const FORBIDDEN_TRAILERS: [&str; 10] = [
    "authorization",
    "content-encoding",
    "content-length",
    "content-type",
    "cookie",
    "host",
    "max-forwards",
    "trailer",
    "user-agent",
    "via",
];

/// What [`remove_hop_by_hop_headers`] found.
#[derive(Default)]
struct HopByHopSummary {
    accepts_trailers: bool,
    has_unsupported_coding: bool,
    /// Whether `Connection` listed header names. They can include `Host`.
    has_connection_options: bool,
}

/// The `User-Agent` in `headers`, or an empty slice.
pub fn get_user_agent(headers: &HeaderMap) -> &[u8] {
    headers.get(header::USER_AGENT).map_or(&[], HeaderValue::as_bytes)
}

/// Rewrites `head` for the upstream, and returns the parts of the target that this removes.
///
/// `stripped_segment_count` segments are removed from the path. `upgrade_protocol` is the upgrade
/// to forward. `Via` is appended if `sends_via`.
pub fn prepare_request_head(
    head: &mut request::Parts,
    stripped_segment_count: usize,
    upgrade_protocol: Option<HeaderValue>,
    sends_via: bool,
) -> OriginalTarget {
    let is_absolute_target = head.uri.authority().is_some();
    let host = match head.uri.authority() {
        Some(authority) => HeaderValue::from_str(authority.as_str()).ok(),
        None => head.headers.get(header::HOST).cloned(),
    };
    let headers = &mut head.headers;
    let summary = remove_hop_by_hop_headers(headers);
    if summary.accepts_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    if let Some(protocol) = upgrade_protocol {
        insert_upgrade_headers(headers, protocol);
    }
    if head.version == Version::HTTP_2 {
        join_cookie_headers(headers);
    }
    if let Some(host) = &host
        && (is_absolute_target || summary.has_connection_options)
    {
        headers.insert(header::HOST, host.clone());
    }
    if let Some(max_forwards) = get_max_forwards(&head.method, headers) {
        headers.insert(header::MAX_FORWARDS, max_forwards.saturating_sub(1).into());
    }
    // One allocation for the forwarding headers and the request id.
    headers.reserve(4);
    if sends_via {
        let via = match head.version {
            Version::HTTP_10 => "1.0 wakegate",
            Version::HTTP_2 => "2 wakegate",
            _ => "1.1 wakegate",
        };
        headers.append(header::VIA, HeaderValue::from_static(via));
    }

    let mut stripped_prefix = Vec::new();
    for segment in iter_segments(head.uri.path().as_bytes()).take(stripped_segment_count) {
        stripped_prefix.push(b'/');
        stripped_prefix.extend_from_slice(segment);
    }
    if stripped_segment_count > 0 || is_absolute_target {
        let path = strip_segments(head.uri.path(), stripped_segment_count);
        let target = head.uri.query().map_or(path.into(), |query| format!("{path}?{query}"));
        // A suffix of a valid target that starts with a slash is valid too.
        head.uri = target.try_into().unwrap_or_else(|_| Uri::default());
    }
    head.version = Version::HTTP_11;
    OriginalTarget { host, stripped_prefix }
}

/// Removes from `trailers` every field that the gateway checks or sets in a request head. Some
/// servers merge trailers into the head, which would bypass those checks.
pub fn sanitize_request_trailers(trailers: &mut HeaderMap, snapshot: &ConfigSnapshot) {
    remove_hop_by_hop_headers(trailers);
    let client_header = snapshot.admission.client_ip_resolver.get_header();
    let checked_names = snapshot
        .key_headers
        .iter()
        .chain(&snapshot.checked_headers)
        .chain([client_header, &X_REQUEST_ID]);
    let checked_names = checked_names.map(HeaderName::as_str).chain(FORBIDDEN_TRAILERS);
    let is_forbidden = |name: &&HeaderName| {
        is_forwarding_header(name.as_str())
            || checked_names.clone().any(|checked| is_same_cgi_name(checked, name.as_str()))
    };
    for name in trailers.keys().filter(is_forbidden).cloned().collect::<Vec<_>>() {
        trailers.remove(name);
    }
}

/// Rewrites the head of `response` for the client. Fails if the client would misread what follows
/// the head. `is_upgrade` is whether the request asked to switch protocols.
pub fn prepare_response_head<B>(
    response: &mut Response<B>,
    is_upgrade: bool,
) -> Result<(), ProxyError> {
    let mut upgrade_protocol = None;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        if !is_upgrade {
            return Err(ProxyError::invalid_response("status 101 without an upgrade request"));
        }
        upgrade_protocol = response.headers().get(header::UPGRADE).cloned();
    }
    if remove_hop_by_hop_headers(response.headers_mut()).has_unsupported_coding {
        return Err(ProxyError::invalid_response("Transfer-Encoding is not `chunked`"));
    }
    if let Some(protocol) = upgrade_protocol {
        insert_upgrade_headers(response.headers_mut(), protocol);
    }
    // An HTTP/1.0 upstream must not disable keep-alive or chunked framing downstream.
    *response.version_mut() = Version::HTTP_11;
    Ok(())
}

/// Under `rate_headers = "all"`, describes the most restrictive bucket of `context` in `headers`.
pub fn append_rate_limit_status(headers: &mut HeaderMap, context: &RequestContext) {
    if context.response_format.rate_headers == RateHeaders::All
        && let Some(status) = &context.metadata.rate_limit_status
    {
        append_rate_limit_headers(headers, status.rule.as_deref(), &status.allowance);
    }
}

fn insert_upgrade_headers(headers: &mut HeaderMap, protocol: HeaderValue) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(header::UPGRADE, protocol);
}

/// Removes the connection-specific headers (RFC 9110, section 7.6.1), `Expect`, which the gateway
/// answers itself, and `Proxy`, which CGI servers turn into the `HTTP_PROXY` variable.
fn remove_hop_by_hop_headers(headers: &mut HeaderMap) -> HopByHopSummary {
    let mut summary = HopByHopSummary::default();
    let mut names = SmallVec::<[HeaderName; 4]>::new();
    for (name, value) in &*headers {
        match name.as_str() {
            "connection" => {
                for token in split_header_tokens(value) {
                    if !token.eq_ignore_ascii_case(b"keep-alive")
                        && !token.eq_ignore_ascii_case(b"close")
                    {
                        names.extend(HeaderName::from_bytes(token));
                        summary.has_connection_options = true;
                    }
                }
            }
            "te" => summary.accepts_trailers |= has_header_token(value, "trailers"),
            "transfer-encoding" => {
                summary.has_unsupported_coding |=
                    !value.as_bytes().eq_ignore_ascii_case(b"chunked");
                // The transfer coding overrides the declared length (RFC 9112, section 6.3).
                names.push(header::CONTENT_LENGTH);
            }
            "expect" | "http2-settings" | "keep-alive" | "upgrade" => {}
            "proxy" | "proxy-authenticate" | "proxy-authorization" | "proxy-connection" => {}
            _ => continue,
        }
        names.push(name.clone());
    }
    for name in names {
        headers.remove(name);
    }
    summary
}

/// HTTP/2 may split `Cookie` into several fields, and HTTP/1.1 requires one (RFC 9113, section
/// 8.2.3).
fn join_cookie_headers(headers: &mut HeaderMap) {
    let lines = headers.get_all(header::COOKIE);
    if lines.iter().nth(1).is_none() {
        return;
    }
    let joined = lines.iter().map(HeaderValue::as_bytes).collect::<Vec<_>>().join(&b"; "[..]);
    if let Ok(joined) = HeaderValue::try_from(joined) {
        headers.insert(header::COOKIE, joined);
    }
}
