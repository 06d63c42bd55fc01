use std::fmt::{Debug, Display};
use std::str::FromStr;

use super::*;

/// Asserts that each input parses as a `T` that is displayed as its expected text.
#[track_caller]
fn assert_canonical_forms<T: FromStr<Err = String> + Display>(cases: &[(&str, &str)]) {
    for &(input, expected) in cases {
        assert_eq!(input.parse::<T>().map(|value| value.to_string()), Ok(expected.into()));
    }
}

#[track_caller]
fn assert_rejected<T: FromStr<Err = String> + Debug>(inputs: &[&str]) {
    for input in inputs {
        let error = input.parse::<T>().expect_err(input);
        assert!(
            error.starts_with("expected ") && error.ends_with(&format!(", got {input:?}")),
            "{error}"
        );
    }
}

#[test]
fn duration_requires_unit_and_is_at_most_365_days() {
    assert_canonical_forms::<ConfigDuration>(&[
        ("500ms", "500ms"),
        (" 90S ", "1m 30s"),
        ("0s", "0s"),
        ("365d", "8760h"),
    ]);
    assert_rejected::<ConfigDuration>(&["", "10", "-1s", "366d", "1month"]);
}

#[test]
fn size_rejects_ambiguous_unit() {
    assert_canonical_forms::<Size>(&[
        ("0", "0B"),
        ("4096", "4KiB"),
        ("10mib", "10MiB"),
        ("1kB", "1000B"),
    ]);
    assert_rejected::<Size>(&["", "1m", "1K", "-1", "MiB"]);
}

#[test]
fn rate_requires_positive_count_and_known_unit() {
    assert_canonical_forms::<RateSpec>(&[
        ("5/m", "5/min"),
        ("1 / SECOND", "1/s"),
        ("2/d", "2/day"),
    ]);
    assert_rejected::<RateSpec>(&["5", "0/s", "-1/s", "5/week", "4294967296/s"]);
}

#[test]
fn names_are_limited_in_length_and_alphabet() {
    assert!("a".repeat(63).parse::<Name>().is_ok());
    assert!("Login_v1.2".parse::<RuleName>().is_ok());
    assert_rejected::<Name>(&["", "Shop", "a.b", &"a".repeat(64)]);
    assert_rejected::<RuleName>(&["", "a b", "a:b", &"a".repeat(64)]);
}

#[test]
fn single_address_parses_as_full_length_network() {
    assert_eq!("192.0.2.1".parse::<Network>(), "192.0.2.1/32".parse());
    assert_rejected::<Network>(&["192.0.2.0/33", "example.com"]);
}

#[test]
fn upstream_address_is_a_url_or_unix_socket() {
    assert_canonical_forms::<UpstreamAddress>(&[
        ("http://App.test", "http://app.test:80"),
        ("https://[::1]/", "https://[::1]:443"),
        ("http://a:8080/function/Resize/", "http://a:8080/function/Resize"),
        ("unix:app.sock", "unix:app.sock"),
    ]);
    assert_rejected::<UpstreamAddress>(&[
        "a:80",
        "ftp://a",
        "http://a/b/../c",
        "http://a/b#c",
        "http://a/b c",
        "http://a?b",
        "http://a:65536",
        "unix:",
    ]);
}

#[test]
fn upstream_host_is_a_host_with_an_optional_port() {
    assert_canonical_forms::<UpstreamHost>(&[("A.test", "a.test"), ("[::1]:80", "[::1]:80")]);
    assert_rejected::<UpstreamHost>(&[
        "",
        ":80",
        "a:",
        "a:65536",
        "http://a",
        "a/b",
        "user@a",
        "*.a",
        "a\r\nb: c",
    ]);
}

#[test]
fn route_is_normalized_and_rejects_scheme_port_and_wildcard() {
    assert_canonical_forms::<Route>(&[
        ("Shop.Test.", "shop.test/"),
        ("//a//b/", "/a/b"),
        ("[::1]/a", "[::1]/a"),
    ]);
    assert_rejected::<Route>(&["", "http://a", "a:80", "*.a", "/a/*", "/a?b", "/a/../b"]);
}

#[test]
fn keywords_are_case_insensitive() {
    assert_eq!("HTTP2".parse(), Ok(Protocol::Http2));
    assert_eq!("Refuse".parse(), Ok(OnFailure::Refuse));
    assert_eq!(
        "Header: X-Key".parse(),
        Ok(RuleKey::Header(http::HeaderName::from_static("x-key")))
    );
}

#[test]
fn unknown_keywords_are_rejected() {
    assert_rejected::<Protocol>(&["h2"]);
    assert_rejected::<LimitKey>(&["namespace", "header:a"]);
    assert_rejected::<RuleKey>(&["ip", "header:"]);
}
