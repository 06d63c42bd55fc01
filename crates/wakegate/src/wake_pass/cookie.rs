//! Reads, removes and sets the pass cookie.
//!
//! `Cookie` is split as bytes, because the function's own cookies need not be ASCII and must reach
//! it unchanged.

use http::header::{COOKIE, SET_COOKIE};
use http::{HeaderMap, HeaderValue};

use super::PassKind;
use crate::http_util::cache::make_response_private;

const COOKIE_PREFIX: &str = "wakegate_pass=";
/// Bounds the signatures that one request can make the gateway verify.
const MAX_PASS_COOKIES: usize = 4;

/// The values of the first [`MAX_PASS_COOKIES`] pass cookies in `headers`.
pub fn iter_pass_values(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    iter_cookies(headers)
        .filter_map(|cookie| cookie.strip_prefix(COOKIE_PREFIX.as_bytes()))
        .take(MAX_PASS_COOKIES)
}

/// Removes every pass cookie from `headers`.
pub fn remove_pass_cookies(headers: &mut HeaderMap) {
    if iter_pass_values(headers).next().is_none() {
        return;
    }
    let mut remaining = Vec::new();
    for cookie in iter_cookies(headers) {
        if cookie.is_empty() || cookie.starts_with(COOKIE_PREFIX.as_bytes()) {
            continue;
        }
        if !remaining.is_empty() {
            remaining.extend_from_slice(b"; ");
        }
        remaining.extend_from_slice(cookie);
    }
    match HeaderValue::try_from(remaining) {
        Ok(value) if !value.is_empty() => headers.insert(COOKIE, value),
        _ => headers.remove(COOKIE),
    };
}

/// Adds `pass`, which is of `kind`, to the response `headers`, and forbids shared caches to store
/// the response.
pub fn set_pass_cookie(headers: &mut HeaderMap, pass: &str, kind: PassKind, is_https: bool) {
    let max_age = kind.get_lifetime().as_secs();
    let secure = if is_https { "; Secure" } else { "" };
    let cookie =
        format!("{COOKIE_PREFIX}{pass}; Max-Age={max_age}; Path=/; HttpOnly; SameSite=Lax{secure}");
    headers.append(SET_COOKIE, cookie.try_into().expect("a pass is base64url"));
    make_response_private(headers);
}

fn iter_cookies(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(COOKIE).into_iter();
    lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';')).map(<[u8]>::trim_ascii)
}

#[cfg(test)]
mod tests {
    use http::header::CACHE_CONTROL;

    use super::*;

    fn build_cookie_headers(lines: &[&[u8]]) -> HeaderMap {
        lines.iter().map(|line| (COOKIE, HeaderValue::from_bytes(line).unwrap())).collect()
    }

    #[test]
    fn first_four_passes_are_read_across_lines() {
        let headers = build_cookie_headers(&[
            b"wakegate_pass=1;a=b; wakegate_pass=2",
            b"x_wakegate_pass=0; wakegate_pass=3; wakegate_pass=4; wakegate_pass=5",
        ]);
        assert_eq!(iter_pass_values(&headers).collect::<Vec<_>>(), [b"1", b"2", b"3", b"4"]);
    }

    #[test]
    fn removal_keeps_other_cookies_byte_for_byte() {
        let mut headers =
            build_cookie_headers(&[b"a=\xff\"; wakegate_pass=1", b"wakegate_pass=2; b"]);
        remove_pass_cookies(&mut headers);
        assert_eq!(headers, build_cookie_headers(&[b"a=\xff\"; b"]));
    }

    #[test]
    fn removal_of_the_only_cookie_removes_the_header() {
        let mut headers = build_cookie_headers(&[b"wakegate_pass=1"]);
        remove_pass_cookies(&mut headers);
        assert!(headers.is_empty());
    }

    #[test]
    fn response_with_a_pass_is_not_cacheable_by_shared_caches() {
        let mut headers = HeaderMap::new();
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("Public, max-age=60, S-MaxAge=600"));
        headers.insert("cdn-cache-control", HeaderValue::from_static("max-age=600"));
        set_pass_cookie(&mut headers, "pass", PassKind::Provisional, true);
        assert_eq!(headers[CACHE_CONTROL], "private, max-age=60");
        assert!(!headers.contains_key("cdn-cache-control"));
        let expected = "wakegate_pass=pass; Max-Age=86400; Path=/; HttpOnly; SameSite=Lax; Secure";
        assert_eq!(headers[SET_COOKIE], expected);
    }
}
