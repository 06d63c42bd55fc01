//! Fuzzes the parsing and removal of wake pass cookies, and the tokens file parser.
#![no_main]

use std::sync::LazyLock;
use std::time::Duration;

use http::header::{CACHE_CONTROL, COOKIE};
use http::{HeaderMap, HeaderValue};
use wakegate::config::parse_tokens;
use wakegate::wake_pass::cookie::{iter_pass_values, remove_pass_cookies, set_pass_cookie};
use wakegate::wake_pass::{PassKind, PassSigner, SigningKey};

static SIGNER: LazyLock<PassSigner> = LazyLock::new(|| PassSigner::new(SigningKey::generate()));

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let lines =
        input.split(|&byte| byte == b'\n').filter_map(|line| HeaderValue::from_bytes(line).ok());
    let mut request_headers: HeaderMap = lines.clone().map(|line| (COOKIE, line)).collect();
    for value in iter_pass_values(&request_headers).chain([input]) {
        assert_eq!(SIGNER.verify_pass(value, "app.test", Duration::ZERO), None);
    }
    remove_pass_cookies(&mut request_headers);
    assert_eq!(iter_pass_values(&request_headers).next(), None);

    let mut response_headers: HeaderMap = lines.map(|line| (CACHE_CONTROL, line)).collect();
    set_pass_cookie(&mut response_headers, "pass", PassKind::Provisional, false);
    assert!(response_headers[CACHE_CONTROL].as_bytes().starts_with(b"private"));

    for entry in parse_tokens(&String::from_utf8_lossy(input)) {
        assert!(!entry.token.expose().is_empty() && !entry.name.is_empty());
    }
});
