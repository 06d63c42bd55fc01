//! Normalization of a response's `Content-Length`.

use http::header::CONTENT_LENGTH;
use http::{HeaderMap, HeaderValue};

use super::error::ProxyError;
use crate::http_util::headers::split_header_tokens;

/// Replaces repeated equal `Content-Length` values in `headers` with one (RFC 9110, section 8.6),
/// because HTTP/2 clients reject the repetition. Returns an error if the values differ.
pub fn normalize_content_length(headers: &mut HeaderMap) -> Result<(), ProxyError> {
    let mut values = headers.get_all(CONTENT_LENGTH).iter().flat_map(split_header_tokens);
    let (Some(first), Some(second)) = (values.next(), values.next()) else {
        return Ok(());
    };
    let first_length = parse_length(first);
    let are_equal = values.chain([second]).all(|value| parse_length(value) == first_length);
    match first_length {
        Some(length) if are_equal => {
            headers.insert(CONTENT_LENGTH, HeaderValue::from(length));
            Ok(())
        }
        _ => Err(ProxyError::invalid_response("Content-Length has conflicting or invalid values")),
    }
}

fn parse_length(value: &[u8]) -> Option<u64> {
    str::from_utf8(value).ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn normalize_values(values: &[&'static str]) -> Option<Vec<HeaderValue>> {
        let mut headers: HeaderMap =
            values.iter().map(|value| (CONTENT_LENGTH, HeaderValue::from_static(value))).collect();
        normalize_content_length(&mut headers).ok()?;
        Some(headers.values().cloned().collect())
    }

    #[test]
    fn equal_values_become_one() {
        for values in [&["2"][..], &["2", "2"], &["2, 2"], &["02", "2 ,2"]] {
            assert_eq!(normalize_values(values), Some(vec![2.into()]), "{values:?}");
        }
    }

    #[test]
    fn conflicting_or_invalid_values_are_rejected() {
        for values in [&["2", "3"][..], &["2, 2, 3"], &["x", "x"], &["2,"]] {
            assert_eq!(normalize_values(values), None, "{values:?}");
        }
    }
}
