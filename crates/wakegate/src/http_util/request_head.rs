//! Reads and validates the parts of a request head that HTTP can express in several ways.

use http::header::{CONNECTION, HOST, MAX_FORWARDS, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderMap, HeaderValue, Method, Version, request::Parts};

use super::headers::has_header_token;
use super::path::strip_port;

/// The requested host. The authority of an absolute target takes precedence over `Host`.
pub fn get_host(head: &Parts) -> Option<&str> {
    match head.uri.authority() {
        Some(authority) => Some(authority.as_str()),
        None => head.headers.get(HOST)?.to_str().ok(),
    }
}

/// Whether `head` may be forwarded. It may not if the upstream could parse it differently than the
/// gateway does, or if it addresses the proxy itself. `host` is the result of [`get_host`].
pub fn is_valid_request_head(head: &Parts, host: Option<&str>) -> bool {
    let mut host_count = 0;
    let mut chunked_count = 0;
    for (name, value) in &head.headers {
        match *name {
            HOST => host_count += 1,
            TRANSFER_ENCODING if value.as_bytes().eq_ignore_ascii_case(b"chunked") => {
                chunked_count += 1;
            }
            // hyper decodes only `chunked`, so the upstream would read another coding as content.
            TRANSFER_ENCODING => return false,
            _ => {}
        }
    }
    let is_host_valid = match (host_count, host) {
        (2.., _) | (1, None) => false,
        (0, _) if head.version == Version::HTTP_11 => false,
        _ => host.is_none_or(is_valid_authority),
    };
    let addresses_proxy =
        head.method == Method::CONNECT || get_max_forwards(&head.method, &head.headers) == Some(0);
    is_host_valid && chunked_count <= 1 && !addresses_proxy
}

/// The value of `Max-Forwards`, if it applies to `method` (RFC 9110, section 7.6.2).
pub fn get_max_forwards(method: &Method, headers: &HeaderMap) -> Option<u64> {
    if !matches!(*method, Method::OPTIONS | Method::TRACE) {
        return None;
    }
    headers.get(MAX_FORWARDS)?.to_str().ok()?.parse().ok()
}

/// The protocol to which the client requests an upgrade.
///
/// An upgrade to HTTP/2 is ignored, because the requests inside the tunnel would bypass all rules.
pub fn get_upgrade_protocol(head: &Parts) -> Option<&HeaderValue> {
    if head.version != Version::HTTP_11 {
        return None;
    }
    let protocol = head.headers.get(UPGRADE)?;
    if has_header_token(protocol, "h2c") || has_header_token(protocol, "h2") {
        return None;
    }
    let mut connection_lines = head.headers.get_all(CONNECTION).iter();
    connection_lines.any(|value| has_header_token(value, "upgrade")).then_some(protocol)
}

/// Whether `authority` is one host with an optional port, and has no user information or path.
pub fn is_valid_authority(authority: &str) -> bool {
    match strip_port(authority).as_bytes() {
        [b'[', address @ .., b']'] => {
            address.iter().all(|byte| byte.is_ascii_hexdigit() || b":.".contains(byte))
        }
        name => name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-._~".contains(byte)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_head(method: &str, target: &str, headers: &[(&str, &str)]) -> Parts {
        let mut builder = http::Request::builder().method(method).uri(target);
        for (name, value) in headers {
            builder = builder.header(*name, *value);
        }
        builder.body(()).unwrap().into_parts().0
    }

    fn is_valid(method: &str, headers: &[(&str, &str)]) -> bool {
        let head = build_head(method, "/", headers);
        is_valid_request_head(&head, get_host(&head))
    }

    #[test]
    fn absolute_target_overrides_host_header() {
        let head = build_head("GET", "http://a.test/", &[("host", "b.test")]);
        assert_eq!(get_host(&head), Some("a.test"));
    }

    #[test]
    fn http11_request_needs_exactly_one_well_formed_host() {
        assert!(is_valid("GET", &[("host", "[::1]:80")]));
        assert!(!is_valid("GET", &[]));
        assert!(!is_valid("GET", &[("host", "a"), ("host", "a")]));
        assert!(!is_valid("GET", &[("host", "user@a")]));
    }

    #[test]
    fn transfer_coding_other_than_chunked_is_invalid() {
        assert!(!is_valid("POST", &[("host", "a"), ("transfer-encoding", "gzip, chunked")]));
    }

    #[test]
    fn zero_max_forwards_is_invalid_only_where_it_applies() {
        assert!(!is_valid("OPTIONS", &[("host", "a"), ("max-forwards", "0")]));
        assert!(is_valid("GET", &[("host", "a"), ("max-forwards", "0")]));
    }

    #[test]
    fn upgrade_to_http2_is_ignored() {
        for (protocol, expected) in [("websocket", true), ("websocket, H2C", false)] {
            let head = build_head("GET", "/", &[("connection", "Upgrade"), ("upgrade", protocol)]);
            assert_eq!(get_upgrade_protocol(&head).is_some(), expected, "{protocol}");
        }
    }
}
