//! CORS preflights for a path that requires a token. They carry none, so they must neither wake the
//! function nor return its content.

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderValue};
use http::{Response, StatusCode};

/// The gateway's own answer to a preflight with `request_headers`, while the function is asleep.
///
/// It permits only a request without cookies, which then needs a token. It is not cached, so the
/// function's own policy applies once it is awake.
pub fn build_preflight_response(request_headers: &HeaderMap) -> Response<Bytes> {
    let mut response = Response::new(Bytes::new());
    *response.status_mut() = StatusCode::NO_CONTENT;
    let headers = response.headers_mut();
    headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
    headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("0"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    for (requested, allowed) in [
        (header::ACCESS_CONTROL_REQUEST_METHOD, header::ACCESS_CONTROL_ALLOW_METHODS),
        (header::ACCESS_CONTROL_REQUEST_HEADERS, header::ACCESS_CONTROL_ALLOW_HEADERS),
    ] {
        if let Some(value) = request_headers.get(requested) {
            headers.insert(allowed, value.clone());
        }
    }
    response
}

/// Removes the `headers` with which a framework would run the preflight as another method.
pub fn remove_method_overrides(headers: &mut HeaderMap) {
    for name in ["x-http-method-override", "x-http-method", "x-method-override"] {
        headers.remove(name);
        headers.remove(name.replace('-', "_"));
    }
}

/// Removes the response `headers` that describe the body, which is dropped.
pub fn remove_body_headers(headers: &mut HeaderMap) {
    for name in [header::CONTENT_LENGTH, header::CONTENT_ENCODING, header::ETAG, header::TRAILER] {
        headers.remove(name);
    }
}
