//! Header names and values.

use http::{HeaderMap, HeaderName, HeaderValue};

/// A header that must occur at most once occurs more often.
#[derive(Debug, PartialEq, Eq)]
pub struct RepeatedHeader;

/// The trimmed items of `value`, which is a comma-separated list of tokens.
pub fn split_header_tokens(value: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    value.as_bytes().split(|&byte| byte == b',').map(<[u8]>::trim_ascii)
}

/// Whether the comma-separated list `value` contains `token`, ignoring ASCII case.
pub fn has_header_token(value: &HeaderValue, token: &str) -> bool {
    split_header_tokens(value).any(|item| item.eq_ignore_ascii_case(token.as_bytes()))
}

/// Whether a CGI or WSGI server reads the lowercase names `left` and `right` as the same header.
/// Those servers do not distinguish `_` from `-`.
pub fn is_same_cgi_name(left: &str, right: &str) -> bool {
    let normalize = |byte| if byte == b'_' { b'-' } else { byte };
    left.len() == right.len() && left.bytes().map(normalize).eq(right.bytes().map(normalize))
}

/// The trimmed values of the header `name`, under every spelling that [`is_same_cgi_name`] accepts.
pub fn iter_header_values<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> {
    headers
        .iter()
        .filter(|(other_name, _)| is_same_cgi_name(name.as_str(), other_name.as_str()))
        .map(|(_, value)| value.as_bytes().trim_ascii())
}

/// The only value of the header `name`, or `None` if the header is absent or empty.
///
/// A repeated header is an error, because the upstream could read either value.
pub fn get_single_header<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> Result<Option<&'a [u8]>, RepeatedHeader> {
    let mut values = iter_header_values(headers, name);
    match (values.next(), values.next()) {
        (_, Some(_)) => Err(RepeatedHeader),
        (None | Some([]), None) => Ok(None),
        (value, None) => Ok(value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const API_KEY: HeaderName = HeaderName::from_static("x-api-key");

    fn build_headers(lines: &[(&str, &str)]) -> HeaderMap {
        lines.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn token_lookup_ignores_case_and_whitespace() {
        let value = HeaderValue::from_static("keep-alive , UPGRADE");
        assert!(has_header_token(&value, "upgrade"));
        assert!(!has_header_token(&value, "keep"));
    }

    #[test]
    fn single_header_is_found_under_its_underscore_spelling() {
        let headers = build_headers(&[("X_Api_Key", " abc ")]);
        assert_eq!(get_single_header(&headers, &API_KEY), Ok(Some(&b"abc"[..])));
    }

    #[test]
    fn empty_header_counts_as_absent() {
        assert_eq!(get_single_header(&build_headers(&[("x-api-key", "")]), &API_KEY), Ok(None));
    }

    #[test]
    fn two_spellings_of_one_header_are_a_repetition() {
        let headers = build_headers(&[("x-api-key", "a"), ("x_api-key", "b")]);
        assert_eq!(get_single_header(&headers, &API_KEY), Err(RepeatedHeader));
    }
}
