//! The header handling that h2 leaves to its caller.

use std::cell::RefCell;
use std::time::{SystemTime, UNIX_EPOCH};

use http::header::{CONNECTION, CONTENT_LENGTH, DATE, TE, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderMap, HeaderName, HeaderValue, request};

use crate::http_util::headers::split_header_tokens;

/// A field's entry in a `HeaderMap`, with the spare capacity of the map.
const FIELD_OVERHEAD_BYTES: usize = 192;

/// The fields besides `Connection` that RFC 9113, section 8.2.2, forbids in a response.
static CONNECTION_SPECIFIC_HEADERS: [HeaderName; 5] = [
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
    TE,
    TRANSFER_ENCODING,
    UPGRADE,
];

/// Returns the `Content-Length` of a request, which h2 has validated.
pub fn get_content_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

/// Estimates the memory of `head` and of the copy that is sent upstream.
pub fn estimate_head_memory(head: &request::Parts) -> usize {
    let target_bytes = head.uri.path_and_query().map_or(0, |target| target.as_str().len());
    let authority_bytes = head.uri.authority().map_or(0, |authority| authority.as_str().len());
    let field_bytes: usize =
        head.headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    let text_bytes = head.method.as_str().len() + target_bytes + authority_bytes + field_bytes;
    2 * text_bytes + head.headers.len() * FIELD_OVERHEAD_BYTES
}

/// Removes the connection-specific fields from response `headers`, and adds `Date` and, if
/// `body_length` is known, `Content-Length` where they are missing.
pub fn prepare_response_headers(headers: &mut HeaderMap, body_length: Option<u64>) {
    for name in &CONNECTION_SPECIFIC_HEADERS {
        headers.remove(name);
    }
    if headers.contains_key(CONNECTION) {
        let values: Vec<_> = headers.get_all(CONNECTION).iter().cloned().collect();
        headers.remove(CONNECTION);
        for name in values.iter().flat_map(split_header_tokens).flat_map(HeaderName::from_bytes) {
            headers.remove(name);
        }
    }
    headers.entry(DATE).or_insert_with(get_date_header);
    if let Some(length) = body_length {
        headers.entry(CONTENT_LENGTH).or_insert_with(|| length.into());
    }
}

/// Returns the current time as a `Date` value, which is formatted once per second and thread.
fn get_date_header() -> HeaderValue {
    thread_local!(static CACHE: RefCell<Option<(u64, HeaderValue)>> = const { RefCell::new(None) });

    let now = SystemTime::now().max(UNIX_EPOCH);
    let unix_seconds = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    CACHE.with_borrow_mut(|cache| match cache {
        Some((cached_seconds, value)) if *cached_seconds == unix_seconds => value.clone(),
        _ => {
            let value = HeaderValue::try_from(httpdate::fmt_http_date(now))
                .expect("an HTTP date is printable ASCII");
            *cache = Some((unix_seconds, value.clone()));
            value
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prepare_headers(fields: &[(&'static str, &'static str)], body_length: u64) -> HeaderMap {
        let mut headers = HeaderMap::new();
        for &(name, value) in fields {
            headers.append(name, HeaderValue::from_static(value));
        }
        prepare_response_headers(&mut headers, Some(body_length));
        headers
    }

    #[test]
    fn connection_specific_fields_are_removed() {
        let fields = [("connection", "close, X-Hop"), ("x-hop", "1"), ("keep-alive", "timeout=5")];
        let headers = prepare_headers(&fields, 1);
        assert!(fields.iter().all(|(name, _)| !headers.contains_key(*name)), "{headers:?}");
    }

    #[test]
    fn missing_date_and_content_length_are_added() {
        let headers = prepare_headers(&[], 7);
        assert!(headers[DATE].as_bytes().ends_with(b" GMT"));
        assert_eq!(headers[CONTENT_LENGTH], "7");
    }

    #[test]
    fn existing_date_and_content_length_are_kept() {
        let headers = prepare_headers(&[("date", "original"), ("content-length", "3")], 7);
        assert_eq!(headers[DATE], "original");
        assert_eq!(headers[CONTENT_LENGTH], "3");
    }
}
