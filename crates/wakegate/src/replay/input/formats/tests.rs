#![allow(clippy::unwrap_used)]

use std::time::Duration;

use serde_json::{Value, json};

use super::*;
use crate::replay::input::entry::TextFields;

/// 2015-05-17T10:00:00Z.
const START_NANOS: u64 = 1_431_856_800_000_000_000;
const COMMON_SUFFIX: &str = r#"[17/May/2015:10:00:00 +0000] "GET /a?b HTTP/1.1" 200 5"#;
const EXPECTED_TEXT: TextFields<'_> = TextFields {
    method: "POST",
    host: "app.test",
    path: "/a",
    user_agent: "x \"y\" z",
    referrer: "https://r.test/",
    forwarded_for: "",
    client_name: "",
};

/// Parses the first of `lines`. The others are the sample that resolves an ambiguity.
fn parse_first_line(lines: &[String]) -> Result<LogEntry, LineError> {
    let mut parser = FormatParser::new(&ParseOptions::default());
    for line in lines {
        let _ = parser.parse_line(line);
    }
    parser.resolve_ambiguities().map_err(LineError::InvalidField)?;
    parser.parse_line(&lines[0])
}

fn parse_line(line: &str) -> Result<LogEntry, LineError> {
    parse_first_line(&[line.into()])
}

/// Asserts that `line` is a 201 for 192.0.2.1 at [`START_NANOS`] with `text` and `duration_ms`.
#[track_caller]
fn assert_entry(line: &str, text: TextFields<'_>, duration_ms: Option<u64>) -> LogEntry {
    let entry = parse_line(line).unwrap();
    assert_eq!(entry.time_nanos, START_NANOS);
    assert_eq!(entry.client_ip, "192.0.2.1".parse().ok());
    assert_eq!(entry.status, Some(201));
    assert_eq!(entry.text.unpack(), text);
    assert_eq!(entry.duration, duration_ms.map(Duration::from_millis));
    entry
}

/// Returns `host|forwarded_for|client` for the first of the common log `leading_fields`.
fn describe_leading_fields(leading_fields: &[&str]) -> String {
    let lines: Vec<_> =
        leading_fields.iter().map(|leading| format!("{leading} {COMMON_SUFFIX}")).collect();
    let entry = parse_first_line(&lines).unwrap();
    let text = entry.text.unpack();
    let client = entry.client_ip.map_or(text.client_name.into(), |address| address.to_string());
    format!("{}|{}|{client}", text.host, text.forwarded_for)
}

fn build_caddy_line(time: Value, duration: Value) -> String {
    json!({
        "level": "info", "ts": time, "logger": "http.log.access.log0", "msg": "handled request",
        "request": {
            "remote_ip": "10.0.0.1", "client_ip": "192.0.2.1", "method": "POST",
            "host": "app.test", "uri": "/a?b",
            "headers": { "User-Agent": ["x \"y\" z"], "Referer": ["https://r.test/"] },
        },
        "bytes_read": 7, "duration": duration, "status": 201,
    })
    .to_string()
}

#[test]
fn combined_line_is_unescaped() {
    for agent in [r"x \x22y\x22 z", r#"x \"y\" z"#] {
        let line = format!(
            r#"app.test 192.0.2.1 - - [17/May/2015:12:00:00 +0200] "POST /a?b HTTP/1.1" 201 5 "https://r.test/" "{agent}" "10.1.1.1""#
        );
        assert_entry(&line, TextFields { forwarded_for: "10.1.1.1", ..EXPECTED_TEXT }, None);
    }
}

#[test]
fn later_quoted_address_is_not_forwarded_for() {
    let line = format!(r#"10.0.0.1 - - {COMMON_SUFFIX} "-" "-" rt=0.1 upstream="10.0.0.9:80""#);
    assert_eq!(parse_line(&line).unwrap().text.unpack().forwarded_for, "");
}

#[test]
fn leading_fields_give_the_host_and_the_client() {
    for (leading, expected) in [
        ("192.0.2.1 - -", "||192.0.2.1"),
        ("192.0.2.1 - Jo [x] Doe", "||192.0.2.1"),
        ("192.0.2.1 ident 10.0.0.9", "||192.0.2.1"),
        ("192.0.2.1:4000 - -", "||192.0.2.1"),
        ("::ffff:192.0.2.1 - -", "||192.0.2.1"),
        ("fe80::1%eth0 - -", "||fe80::1"),
        ("crawler.test - -", "||crawler.test"),
        ("unix: - -", "||"),
        ("app.test - - -", "app.test||"),
        ("app.test:443 192.0.2.1 - -", "app.test:443||192.0.2.1"),
        ("app.test crawler.test - -", "app.test||crawler.test"),
        ("_ 192.0.2.1 - -", "_||192.0.2.1"),
        ("203.0.113.5 192.0.2.1 - -", "203.0.113.5||192.0.2.1"),
        ("[2001:db8::5] 192.0.2.1 - jo", "[2001:db8::5]||192.0.2.1"),
        ("192.0.2.1 app.test -", "app.test||192.0.2.1"),
        ("192.0.2.1, 10.0.0.2, 10.0.0.1 - -", "|192.0.2.1, 10.0.0.2|10.0.0.1"),
        ("unknown,10.0.0.1 - -", "|unknown|10.0.0.1"),
        ("app.test 192.0.2.1, 10.0.0.1 - -", "app.test|192.0.2.1|10.0.0.1"),
    ] {
        assert_eq!(describe_leading_fields(&[leading]), expected, "{leading}");
    }
}

#[test]
fn other_lines_decide_the_order_of_two_addresses() {
    let ambiguous = "203.0.113.5 192.0.2.1 -";
    let host_first = describe_leading_fields(&[ambiguous, "app.test 192.0.2.2 -"]);
    assert_eq!(host_first, "203.0.113.5||192.0.2.1");
    let client_first = describe_leading_fields(&[ambiguous, "192.0.2.2 app.test -"]);
    assert_eq!(client_first, "192.0.2.1||203.0.113.5");
}

#[test]
fn malformed_address_is_not_a_client() {
    for client in ["192.0.2.999", "192.0.2", "2001:db8::x", "12345", "a/b"] {
        assert!(parse_line(&format!("{client} - - {COMMON_SUFFIX}")).is_err(), "{client}");
    }
}

#[test]
fn connection_without_a_request_line_is_not_a_request() {
    for request in ["-", "", r"\x16\x03\x01", r"t3 12.1.2\n", r"\x16 /x"] {
        let line = format!(r#"192.0.2.1 - - [17/May/2015:10:00:00 +0000] "{request}" 408 0"#);
        assert_eq!(parse_line(&line).err(), Some(LineError::NotRequest), "{request}");
    }
}

#[test]
fn traefik_common_line_may_have_unescaped_quotes() {
    let line = r#"192.0.2.1 - - [17/May/2015:10:00:00 +0000] "POST /a HTTP/1.1" 201 0 "https://r.test/" "x "y" z" 1 "app@file" "http://10.0.0.9:80" 4ms"#;
    assert_entry(line, TextFields { host: "", ..EXPECTED_TEXT }, Some(4));
}

#[test]
fn traefik_json_line_is_parsed() {
    let line = json!({
        "ClientHost": "10.1.1.1, 192.0.2.1", "DownstreamStatus": 201, "Duration": 4_000_000,
        "RequestContentSize": 7, "RequestHost": "app.test", "RequestMethod": "POST",
        "RequestPath": "/a?b&c", "StartLocal": "2015-05-17T12:00:00+02:00", "level": "info",
        "msg": "", "request_Referer": "https://r.test/", "request_User-Agent": "x \"y\" z",
    });
    let text = TextFields { forwarded_for: "10.1.1.1", ..EXPECTED_TEXT };
    assert_eq!(assert_entry(&line.to_string(), text, Some(4)).request_bytes, Some(7));
}

#[test]
fn caddy_time_formats_give_the_same_entry() {
    for time in [
        json!(1_431_856_802.0),
        json!(1_431_856_802_000.0),
        json!(1_431_856_802_000_000_000_u64),
        json!("2015-05-17T19:00:02.000+0900"),
        json!("2015-05-17T10:00:02Z"),
        json!("2015/05/17 10:00:02"),
        json!("2015/05/17 10:00:02.000000000"),
        json!("17/May/2015:19:00:02 +0900"),
        json!("Sun, 17 May 2015 10:00:02 GMT"),
    ] {
        assert_entry(&build_caddy_line(time, json!("2s")), EXPECTED_TEXT, Some(2000));
    }
}

#[test]
fn caddy_custom_time_layout_is_named_in_the_error() {
    let error = parse_line(&build_caddy_line(json!("05/06/15 10:00"), json!(0.5))).unwrap_err();
    assert!(format!("{error:?}").contains("time_format"), "{error:?}");
}

#[test]
fn caddy_duration_unit_is_inferred_from_the_sample() {
    for (durations, expected) in [
        (vec![json!(0.25)], Some(Duration::from_millis(250))),
        (vec![json!("1m43.5µs")], Some(Duration::from_nanos(60_000_043_500))),
        (vec![json!(2), json!(0.25)], Some(Duration::from_secs(2))),
        (vec![json!(30_000), json!(12)], Some(Duration::from_secs(30))),
        (vec![json!(0)], Some(Duration::ZERO)),
        (vec![json!(46_000); 20], Some(Duration::from_micros(46))),
        (vec![json!(250_000_000)], Some(Duration::from_millis(250))),
        (vec![json!(46_000)], None),
    ] {
        let lines: Vec<_> = durations
            .iter()
            .map(|duration| build_caddy_line(json!(1_431_856_802.0), duration.clone()))
            .collect();
        let duration = parse_first_line(&lines).ok().and_then(|entry| entry.duration);
        assert_eq!(duration, expected, "{durations:?}");
    }
}

#[test]
fn caddy_duration_unit_is_inferred_for_each_logger() {
    let nanos_line = build_caddy_line(json!(1_431_856_802.0), json!(250_000_000));
    let millis_line = build_caddy_line(json!(1_431_856_802.0), json!(12)).replace("log0", "log1");
    let entry = parse_first_line(&[nanos_line, millis_line]).unwrap();
    assert_eq!(entry.duration, Some(Duration::from_millis(250)));
}

#[test]
fn caddy_diagnostic_lines_are_not_requests() {
    let access_line = build_caddy_line(json!(1_431_856_802.0), json!(0.5));
    for line in [
        &access_line.replace("http.log.access", "http.log.error"),
        &access_line.replace("http.log.access.log0", "http.handlers.reverse_proxy"),
        r#"{"level":"info","ts":1431856802.1,"msg":"serving initial configuration"}"#,
        "2015/05/17 10:00:02.000\tWARN\tadmin\tadmin endpoint disabled",
    ] {
        assert_eq!(parse_line(line).err(), Some(LineError::NotRequest), "{line}");
    }
}

#[test]
fn caddy_console_line_is_parsed() {
    let fields = build_caddy_line(Value::Null, json!(0.5));
    let line = format!(
        "2015/05/17 10:00:00.500\t\x1b[34mINFO\x1b[0m\thttp.log.access\thandled request\t{fields}"
    );
    assert_entry(&line, EXPECTED_TEXT, Some(500));
}

#[test]
fn haproxy_line_is_parsed() {
    let line = r#"192.0.2.1:38174 [17/May/2015:10:00:00.000] web~ app/s1 0/0/1/8/+9 201 49 - - ---- 1/1/0/0/0 0/0 {a|b} "POST https://app.test/a?b HTTP/2.0" 0/0/0/0/0 app.test/TLSv1.3/X"#;
    assert_entry(line, TextFields { user_agent: "", referrer: "", ..EXPECTED_TEXT }, Some(9));
    let ipv6_entry = parse_line(&line.replace("192.0.2.1:38174", "2001:db8::1:4433")).unwrap();
    assert_eq!(ipv6_entry.client_ip, "2001:db8::1".parse().ok());
    let bad_request = line.replace("POST https://app.test/a?b HTTP/2.0", "<BADREQ>");
    assert_eq!(parse_line(&bad_request).err(), Some(LineError::NotRequest));
}

#[test]
fn envoy_and_istio_lines_are_parsed() {
    let text = TextFields { referrer: "", forwarded_for: "10.1.1.1", ..EXPECTED_TEXT };
    let envoy = r#"[2015-05-17T10:00:00.000Z] "POST /a?b HTTP/2" 201 - 7 5 26 20 "10.1.1.1,192.0.2.1" "x "y" z" "id" "app.test" "tcp://10.0.0.9:80""#;
    assert_eq!(assert_entry(envoy, text, Some(26)).request_bytes, Some(7));
    let istio = r#"[2015-05-17T10:00:00.000Z] "POST /a HTTP/1.1" 201 - via_upstream - "-" 7 5 26 20 "10.1.1.1" "x "y" z" "id" "app.test" "10.0.0.9:80" outbound|80||app 10.0.0.2:5 10.0.0.2:80 192.0.2.1:4000 - default"#;
    assert_entry(istio, text, Some(26));
    let without_client = parse_line(&envoy.replace("10.1.1.1,192.0.2.1", "-")).unwrap();
    assert_eq!(without_client.client_ip, None);
}

#[test]
fn alb_line_arrives_at_its_request_creation_time() {
    let line = r#"h2 2015-05-17T10:00:01.500000Z app/lb/1 192.0.2.1:2817 10.0.0.9:80 0.000 1.5 0.000 201 201 340 366 "POST https://app.test:443/a?b HTTP/2.0" "x \x22y\x22 z" CIPHER TLSv1.2 arn:group "Root=1" "app.test" "arn:cert" 0 2015-05-17T10:00:00.000000Z "forward" "-" "-""#;
    let text = TextFields { host: "app.test:443", referrer: "", ..EXPECTED_TEXT };
    assert_eq!(assert_entry(line, text, Some(1500)).request_bytes, None);
}

#[test]
fn nginx_proxy_manager_lines_are_parsed() {
    for (statuses, upstream) in
        [("- 200 201", " [Sent-to app]"), ("MISS 502, 200 201", " [Sent-to app]"), ("201", "")]
    {
        let line = format!(
            r#"[17/May/2015:10:00:00 +0000] {statuses} - POST https app.test "/a?b" [Client 192.0.2.1] [Length 5] [Gzip -]{upstream} "x \x22y\x22 z" "https://r.test/""#
        );
        assert_entry(&line, EXPECTED_TEXT, None);
    }
}

#[test]
fn pattern_with_an_unknown_or_missing_group_is_rejected() {
    for (pattern, expected) in [
        ("(?<time>.)(?<ip>.)(?<path>.)", "unknown group ip"),
        ("(?<time>.)(?<path>.)", "missing group (?<client>...)"),
        ("(", "unclosed group"),
    ] {
        let error = pattern.parse::<LinePattern>().unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}
