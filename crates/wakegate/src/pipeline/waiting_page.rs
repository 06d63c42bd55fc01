//! The page that a browser gets while its function is not ready.

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode, Uri};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

/// The characters that a browser encodes anyway, and that could end an attribute.
const UNSAFE_IN_REFERENCE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>');

/// What the page does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitingPageMode {
    /// The function is starting. The page reloads.
    Waking,
    /// The script obtains a pass and reloads.
    Browser,
    /// The visitor presses a button to obtain a pass.
    Click,
}

/// The page in `mode` for a request to `uri`.
pub fn build_waiting_page(mode: WaitingPageMode, uri: &Uri) -> Response<Bytes> {
    let (mode_name, title) = match mode {
        WaitingPageMode::Waking => ("waking", "Waking up…"),
        WaitingPageMode::Browser => ("browser", "Waking up…"),
        WaitingPageMode::Click => ("click", "Asleep"),
    };
    let mut refresh = String::new();
    if mode == WaitingPageMode::Waking {
        // A refresh without a URL does nothing if the page's URL has a fragment.
        let url = build_self_reference(uri).replace('&', "&amp;");
        let build_refresh =
            |seconds: u32| format!(r#"<meta http-equiv="refresh" content="{seconds}; url={url}">"#);
        // The second applies if a Content-Security-Policy blocks the script.
        refresh = format!("<noscript>{}</noscript>{}", build_refresh(1), build_refresh(5));
    }
    // The text from the request is inserted last, so that it cannot contain a placeholder.
    let page = include_str!("waiting_page.html")
        .replace("{mode}", mode_name)
        .replace("{title}", title)
        .replace("{script}", include_str!("waiting_page.js"))
        .replace("{refresh}", &refresh);
    let mut response = Response::new(page.into());
    *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/html; charset=utf-8"));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    if mode == WaitingPageMode::Waking {
        headers.insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}

/// A relative reference to `uri` itself, in visible ASCII. It cannot name another host, and stays
/// correct behind a proxy that strips a prefix.
pub fn build_self_reference(uri: &Uri) -> String {
    let (prefix, suffix) = match uri.query() {
        Some(query) => ("?", query),
        None => ("./", uri.path().rsplit('/').next().unwrap_or_default()),
    };
    format!("{prefix}{}", utf8_percent_encode(suffix, UNSAFE_IN_REFERENCE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn self_reference_never_names_a_host() {
        let cases = [
            ("//other.test/", "./"),
            ("//other.test", "./other.test"),
            ("/a/b:c", "./b:c"),
            ("/a?//x", "?//x"),
        ];
        for (target, expected) in cases {
            assert_eq!(build_self_reference(&target.parse().unwrap()), expected);
        }
    }

    #[test]
    fn request_text_cannot_leave_the_refresh_attribute() {
        let page =
            build_waiting_page(WaitingPageMode::Waking, &"/\"&quot;{script}".parse().unwrap());
        let expected = r#"content="1; url=./%22&amp;quot;{script}">"#;
        assert!(str::from_utf8(page.body()).unwrap().contains(expected));
    }
}
