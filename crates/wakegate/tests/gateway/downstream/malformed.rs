//! Requests that the HTTP parsers reject.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::load::start_echo_gateway;
use super::raw_http2::*;
use crate::fixture::forwarding::start_gateway_with_response;
use crate::fixture::*;

const ACCESS_LOG: &str = "access_log = 'access.log'\n";
const TARPIT_DELAY: Duration = Duration::from_millis(250);

fn get_bad_request_count(gateway: &Gateway) -> usize {
    let metrics = gateway.send_admin_request("/metrics");
    let is_counter =
        |line: &&str| line.starts_with("wakegate_refusals") && line.contains("\"bad-request\"");
    let parse_value = |line: &str| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap();
    metrics.get_text().lines().filter(is_counter).map(parse_value).sum()
}

/// Asserts that the metrics, the log and the access log have one `bad-request` from 127.0.0.2 for
/// each of `expected_statuses`.
#[track_caller]
fn assert_refusals_are_recorded(mut gateway: Gateway, expected_statuses: &[u16]) {
    assert_eq!(get_bad_request_count(&gateway), expected_statuses.len());
    gateway.terminate();
    assert_eq!(gateway.read_log().matches("bad-request").count(), expected_statuses.len());
    let mut statuses = Vec::new();
    for line in gateway.read("access.log").lines() {
        let entry: Value = serde_json::from_str(line).unwrap();
        if entry["refusal"] == "bad-request" {
            assert_eq!(entry["client"], "127.0.0.2");
            statuses.push(entry["status"].as_u64().unwrap() as u16);
        }
    }
    statuses.sort_unstable();
    assert_eq!(statuses, expected_statuses);
}

/// Sends `request` on a new connection, and returns the status of the response.
fn send_raw_request(gateway: &Gateway, request: &str) -> u16 {
    let mut connection = gateway.connect_as(2);
    connection.write(request);
    connection.read_head().status
}

/// Sends `block` as a request on a new connection, and returns the type of the frame that answers it.
fn send_header_block(gateway: &Gateway, block: &[u8]) -> u8 {
    let mut client = RawHttp2Client::connect(gateway, 2, 0);
    client.send(&encode_requests(1, END_STREAM, block));
    client.read_frame_of_type(&[HEADERS, RST_STREAM, GOAWAY]).unwrap().frame_type
}

#[test]
fn head_is_limited_to_64_kib() {
    let gateway = start_echo_gateway("");
    let statuses = [60_000, 70_000, 5_000_000].map(|length| {
        gateway.send_request("GET /", &[&format!("Cookie: {}", "a".repeat(length))]).status
    });
    assert_eq!(statuses, [200, 431, 431]);
}

#[test]
fn unparsable_http1_requests_are_recorded() {
    let gateway = start_echo_gateway(ACCESS_LOG);
    let requests = [
        "\x16\x03\x01 not HTTP\r\n\r\n".into(),
        "GET / HTTP/1.1\r\nHost: a\r\nContent-Length: x\r\n\r\n".into(),
        format!("GET / HTTP/1.1\r\n{}\r\n", "a: b\r\n".repeat(101)),
    ];
    assert_eq!(requests.map(|request| send_raw_request(&gateway, &request)), [400, 400, 431]);
    assert_refusals_are_recorded(gateway, &[400, 400, 431]);
}

#[test]
fn unparsable_request_pipelined_after_a_valid_one_is_recorded() {
    let gateway = start_echo_gateway(ACCESS_LOG);
    for valid in [
        "GET / HTTP/1.1\r\nHost: a\r\n\r\n",
        "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\nx",
    ] {
        let mut connection = gateway.connect_as(2);
        connection.write(format!("{valid}not HTTP\r\n\r\n"));
        assert_eq!(connection.read_response().status, 200);
        assert_eq!(connection.read_head().status, 400);
    }
    assert_refusals_are_recorded(gateway, &[400, 400]);
}

#[test]
fn upstream_400_is_not_a_refusal() {
    let gateway = start_gateway_with_response("HTTP/1.1 400 Bad\r\nContent-Length: 0\r\n\r\n");
    assert_eq!(gateway.get("/").status, 400);
    assert_eq!(get_bad_request_count(&gateway), 0);
}

#[test]
fn malformed_http2_heads_are_recorded() {
    let gateway = start_echo_gateway(ACCESS_LOG);
    let head = encode_head("GET", "/");
    let missing_method = encode_field(":path", "/");
    let forbidden_field = [&head[..], &encode_field("connection", "close")].concat();
    let invalid_hpack_index = [0xff, 0x7f];
    let oversized = [&head[..], &[0x40, 1, b'x', 1, b'y'], &[0xbe; 2500]].concat();
    assert_eq!(send_header_block(&gateway, &missing_method), RST_STREAM);
    assert_eq!(send_header_block(&gateway, &forbidden_field), RST_STREAM);
    assert_eq!(send_header_block(&gateway, &invalid_hpack_index), GOAWAY);
    assert_eq!(send_header_block(&gateway, &oversized), HEADERS);
    assert_refusals_are_recorded(gateway, &[400, 400, 400, 431]);
}

#[test]
fn stream_over_the_concurrency_limit_is_not_a_bad_request() {
    let gateway = start_echo_gateway("");
    let mut client = RawHttp2Client::connect(&gateway, 2, 0);
    client.send(&encode_requests(129, 0, &encode_head("POST", "/")));
    assert_eq!(client.read_frame_of_type(&[RST_STREAM]).unwrap().stream_id, 257);
    assert_eq!(get_bad_request_count(&gateway), 0);
}

/// Asserts that in a flood of `send_request`, which returns at the answer, most are delayed.
#[track_caller]
fn assert_flood_is_paced(send_request: impl Fn(&Gateway) + Sync) {
    let gateway = start_echo_gateway("");
    let durations = run_in_parallel(100, |_| {
        let started_at = Instant::now();
        send_request(&gateway);
        started_at.elapsed()
    });
    let delayed_count = durations.iter().filter(|&&duration| duration >= TARPIT_DELAY).count();
    assert!(delayed_count >= 50, "{delayed_count} of 100 answers were delayed");
    assert_eq!(get_bad_request_count(&gateway), 100);
}

#[test]
fn flood_of_unparsable_http1_requests_is_paced() {
    assert_flood_is_paced(|gateway| assert_eq!(send_raw_request(gateway, "not HTTP\r\n\r\n"), 400));
}

#[test]
fn flood_of_http2_stream_errors_is_paced() {
    let block = encode_field(":path", "/");
    assert_flood_is_paced(|gateway| assert_eq!(send_header_block(gateway, &block), RST_STREAM));
}

#[test]
fn flood_of_http2_connection_errors_is_paced() {
    assert_flood_is_paced(|gateway| assert_eq!(send_header_block(gateway, &[0xff, 0x7f]), GOAWAY));
}
