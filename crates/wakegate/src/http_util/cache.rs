//! Keeps a response out of shared caches.

use http::header::CACHE_CONTROL;
use http::{HeaderMap, HeaderName, HeaderValue};

/// Marks the response with `headers` as `private`. The directives for the browser's own cache are
/// kept, and those for shared caches are removed.
pub fn make_response_private(headers: &mut HeaderMap) {
    let mut directives = b"private".to_vec();
    for directive in headers.get_all(CACHE_CONTROL).iter().flat_map(split_directives) {
        let name = directive.split(|&byte| byte == b'=').next().unwrap_or_default();
        let is_for_shared_caches = ["", "public", "private", "s-maxage"]
            .iter()
            .any(|listed| name.eq_ignore_ascii_case(listed.as_bytes()));
        if !is_for_shared_caches {
            directives.extend_from_slice(b", ");
            directives.extend_from_slice(directive);
        }
    }
    let value =
        HeaderValue::try_from(directives).expect("the directives are parts of header values");
    headers.insert(CACHE_CONTROL, value);
    while let Some(name) = headers.keys().find(|name| overrides_cache_control(name)).cloned() {
        headers.remove(name);
    }
}

/// Splits `value` at each comma that is outside a quoted string.
fn split_directives(value: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    let mut is_quoted = false;
    let is_separator = move |&byte: &u8| {
        is_quoted ^= byte == b'"';
        byte == b',' && !is_quoted
    };
    value.as_bytes().split(is_separator).map(<[u8]>::trim_ascii)
}

/// Whether a CDN or nginx gives the header `name` precedence over `Cache-Control`.
fn overrides_cache_control(name: &HeaderName) -> bool {
    name.as_str().ends_with("-cache-control")
        || matches!(name.as_str(), "edge-control" | "surrogate-control" | "x-accel-expires")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_directives_for_the_browser_remain() {
        let lines = [
            ("cache-control", r#"private="a, b", no-cache="c,d", max-age=60"#),
            ("vendor-cdn-cache-control", "max-age=600"),
            ("edge-control", "cache-maxage=1d"),
        ];
        let mut headers: HeaderMap = lines
            .iter()
            .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
            .collect();
        make_response_private(&mut headers);
        assert_eq!(headers[CACHE_CONTROL], r#"private, no-cache="c,d", max-age=60"#);
        assert_eq!(headers.len(), 1);
    }
}
