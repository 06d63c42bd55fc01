//! Recognizes the requests that browsers make by themselves.

use http::header::{ACCEPT, ACCESS_CONTROL_REQUEST_METHOD, ORIGIN};
use http::{HeaderMap, HeaderName, Method};

use super::headers::split_header_tokens;

static SEC_FETCH_MODE: HeaderName = HeaderName::from_static("sec-fetch-mode");
/// The headers with which browsers mark a prefetch, a prerender or a link preview.
const PURPOSE_HEADERS: [&str; 4] = ["sec-purpose", "purpose", "x-moz", "x-purpose"];

/// Whether a request with `method` and `headers` is a browser loading a page for a person.
pub fn is_navigation(method: &Method, headers: &HeaderMap) -> bool {
    if method != Method::GET {
        return false;
    }
    let is_page_request = match headers.get(&SEC_FETCH_MODE) {
        Some(mode) => mode == "navigate",
        // Browsers send `Sec-Fetch-*` only over HTTPS and to localhost.
        None => headers.get_all(ACCEPT).iter().flat_map(split_header_tokens).any(|media_range| {
            let media_type = media_range.split(|&byte| byte == b';').next().unwrap_or_default();
            media_type.trim_ascii_end().eq_ignore_ascii_case(b"text/html")
        }),
    };
    is_page_request && !PURPOSE_HEADERS.iter().any(|name| headers.contains_key(*name))
}

/// The method that a CORS preflight with `method` and `headers` asks permission for, or `None` if
/// the request is not a preflight.
pub fn get_preflight_method(method: &Method, headers: &HeaderMap) -> Option<Method> {
    if method != Method::OPTIONS || !headers.contains_key(ORIGIN) {
        return None;
    }
    Method::from_bytes(headers.get(ACCESS_CONTROL_REQUEST_METHOD)?.as_bytes()).ok()
}

/// The authority and the path of `referrer`, without its query and fragment. The authority is empty
/// if `referrer` is only a path. Returns `None` if it is neither a path nor an absolute URL.
pub fn split_referrer(referrer: &str) -> Option<(&str, &str)> {
    let end = memchr::memchr2(b'?', b'#', referrer.as_bytes()).unwrap_or(referrer.len());
    let url = &referrer[..end];
    if url.starts_with('/') {
        return Some(("", url));
    }
    let rest = url.strip_prefix("https://").or_else(|| url.strip_prefix("http://"))?;
    Some(match memchr::memchr(b'/', rest.as_bytes()) {
        Some(index) => rest.split_at(index),
        None => (rest, "/"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_get_navigation(lines: &[(&str, &str)]) -> bool {
        let headers =
            lines.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        is_navigation(&Method::GET, &headers.collect())
    }

    #[test]
    fn fetch_mode_overrides_accept() {
        assert!(is_get_navigation(&[("sec-fetch-mode", "navigate")]));
        assert!(!is_get_navigation(&[("sec-fetch-mode", "cors"), ("accept", "text/html")]));
    }

    #[test]
    fn without_fetch_mode_a_navigation_accepts_html() {
        assert!(is_get_navigation(&[("accept", "image/png, Text/HTML;q=0.9")]));
        assert!(!is_get_navigation(&[("accept", "*/*")]));
    }

    #[test]
    fn referrer_is_split_without_its_query_and_fragment() {
        assert_eq!(split_referrer("https://a.test/b#c?d"), Some(("a.test", "/b")));
        assert_eq!(split_referrer("http://a.test:81?next=/b"), Some(("a.test:81", "/")));
        assert_eq!(split_referrer("/b?c"), Some(("", "/b")));
        assert_eq!(split_referrer("a.test/b"), None);
    }

    #[test]
    fn prefetch_is_not_a_navigation() {
        assert!(!is_get_navigation(&[("sec-fetch-mode", "navigate"), ("sec-purpose", "prefetch")]));
    }
}
