//! Slow clients. The sleeps here set a client's transfer rate, or let a timeout elapse.

use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use super::load::start_echo_gateway;
use super::raw_http2::*;
use crate::fixture::*;

#[test]
fn silent_connection_is_closed_at_the_header_timeout() {
    let gateway = start_echo_gateway("timeouts.header = '300ms'");
    assert_eq!(gateway.connect().read_until_closed(), b"");
}

#[test]
fn slowly_sent_head_is_closed_at_the_header_timeout() {
    let gateway = start_echo_gateway("timeouts.header = '300ms'");
    let mut connection = gateway.connect();
    connection.write("GET / HTTP/1.1\r\nX: ");
    wait_until("the connection to close", || connection.get_stream().write(b"x").is_err());
}

#[test]
fn http2_connection_without_a_request_is_closed_at_the_header_timeout() {
    let gateway = start_echo_gateway("timeouts.header = '300ms'");
    let complete_preface = [PREFACE, &encode_frame(SETTINGS, 0, 0, &[])].concat();
    for length in [PREFACE.len() - 4, PREFACE.len(), complete_preface.len()] {
        let started_at = Instant::now();
        let mut connection = gateway.connect();
        connection.write(&complete_preface[..length]);
        connection.read_until_closed();
        // The linger timeout of 5 s must not be added.
        assert!(started_at.elapsed() < Duration::from_secs(5), "length={length}");
    }
}

#[test]
fn idle_connection_is_closed_at_the_keep_alive_timeout_and_not_the_header_timeout() {
    let gateway = start_echo_gateway("timeouts = { header = '300ms', keep_alive = '2s' }");
    let mut connection = gateway.connect();
    assert_eq!(connection.send_request("GET /", &[], b"").status, 200);
    sleep_for_millis(600);
    assert_eq!(connection.send_request("GET /", &[], b"").status, 200);
    assert_eq!(connection.read_until_closed(), b"");
}

#[test]
fn pipelined_requests_are_answered_in_order_and_a_partial_one_has_the_header_timeout() {
    let gateway = start_echo_gateway("timeouts.header = '1s'\nlimits.rate_per_min = 0");
    let format_request =
        |index| format!("POST /{index} HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\nx\r\n");
    let mut connection = gateway.connect();
    connection.write((0..300).map(format_request).collect::<String>() + "GET /la");
    for index in 0..300 {
        assert_eq!(connection.read_response().parse_json()["path"], format!("/{index}"));
    }
    connection.write("st HTTP/1.1\r\nHost: a\r\n\r\nGET /incomplete");
    assert_eq!(connection.read_response().parse_json()["path"], "/last");
    assert_eq!(connection.read_until_closed(), b"");
}

/// Sends `chunk_count` chunks of `chunk_bytes`, 100 ms apart, of a body of `content_length`.
fn upload_slowly(chunk_bytes: usize, chunk_count: usize, content_length: usize) -> TestResponse {
    let gateway = start_echo_gateway("timeouts = { stall = '700ms', response = '1s' }");
    let mut connection = gateway.connect();
    connection.send_head("POST /", &[&format!("Content-Length: {content_length}")]);
    for _ in 0..chunk_count {
        connection.write(vec![0; chunk_bytes]);
        sleep_for_millis(100);
    }
    connection.read_response()
}

#[test]
fn stalled_upload_times_out() {
    assert_eq!(upload_slowly(100_000, 1, 200_000).get_problem_type(), "request-timeout");
}

#[test]
fn upload_below_the_minimum_rate_times_out() {
    assert_eq!(upload_slowly(1, 20, 20).get_problem_type(), "request-timeout");
}

#[test]
fn slow_upload_above_the_minimum_rate_succeeds() {
    assert_eq!(upload_slowly(1000, 20, 20_000).parse_json()["length"], 20_000);
}

#[test]
fn grpc_content_type_does_not_disable_the_stall_timeout() {
    let gateway = start_echo_gateway("timeouts.stall = '300ms'");
    let mut connection = gateway.connect();
    connection.send_head("POST /", &["Content-Type: application/grpc", "Content-Length: 9"]);
    let response = connection.read_response();
    assert!(response.get_header("grpc-message").unwrap().starts_with("request-timeout"));
}

#[test]
fn client_that_stops_reading_is_disconnected() {
    let gateway = start_echo_gateway("timeouts.stall = '500ms'");
    let mut connection = gateway.connect();
    connection.send_head("GET /zeros/100000", &[]);
    let mut response = connection.read_head();
    gateway.wait_for_slots(0);
    assert!(connection.read_body(&mut response).is_err());
}

#[test]
fn truncated_http10_response_ends_with_a_reset() {
    let gateway = start_echo_gateway("timeouts.stall = '500ms'");
    let mut connection = gateway.connect();
    connection.write("GET /zeros/100000 HTTP/1.0\r\n\r\n");
    connection.read_head();
    gateway.wait_for_slots(0);
    assert!(io::copy(connection.get_reader(), &mut io::sink()).is_err());
}

#[test]
fn client_that_reads_slowly_is_not_disconnected() {
    let gateway = start_echo_gateway("timeouts.stall = '2s'");
    let mut connection = gateway.connect();
    connection.send_head("GET /zeros/200", &[]);
    connection.read_head();
    for _ in 0..30 {
        connection.get_reader().read_exact(&mut [0; 30_000]).unwrap();
        sleep_for_millis(100);
    }
    assert_eq!(gateway.get_usage("slots", "requests"), 1);
}

#[test]
fn client_timeouts_do_not_apply_to_a_slow_function() {
    let timeouts = "timeouts = { header = '300ms', keep_alive = '300ms', stall = '300ms' }";
    let function = build_command_config("BOOT_TAKES = '0.7'", "");
    let gateway = Gateway::start(&format!("{timeouts}{function}"));
    assert_eq!(gateway.connect().send_request("POST /sleep/1", &[], b"body").status, 200);
    assert_eq!(gateway.get("/stream/2/0.8").get_text(), "tick\ntick\n");
}

#[test]
fn response_timeout_excludes_the_wake_and_the_response_body() {
    let function = build_command_config("BOOT_TAKES = '1'", "");
    let gateway = Gateway::start(&format!("timeouts.response = '700ms'{function}"));
    assert_eq!(gateway.get("/").status, 200);
    assert_eq!(gateway.get("/stream/8/0.15").body.len(), 40);
    assert_eq!(gateway.get("/sleep/30").get_problem_type(), "gateway-timeout");
}

#[test]
fn stream_idle_timeout_ends_an_idle_response_and_an_idle_tunnel() {
    let function = build_command_config("", "");
    let gateway = Gateway::start(&format!("timeouts.stream_idle = '700ms'{function}"));
    assert_eq!(gateway.get("/stream/8/0.15").body.len(), 40);

    let mut connection = gateway.connect();
    connection.send_head("GET /stream/2/30", &[]);
    let mut response = connection.read_head();
    assert!(connection.read_body(&mut response).is_err());

    let mut tunnel = gateway.connect();
    assert_eq!(tunnel.request_upgrade().status, 101);
    assert!(tunnel.is_echoing());
    assert_eq!(tunnel.read_until_closed(), b"");
}
