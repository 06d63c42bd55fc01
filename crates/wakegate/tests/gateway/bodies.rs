//! Request and response bodies: size limits, framing and streaming.

use std::io::BufRead;
use std::sync::mpsc;

use crate::fixture::*;

const BODY_LIMIT_CONFIG: &str = "[limits]\nmax_body_bytes = '1KiB'";

fn start_with_body_limit(extra_config: &str) -> Gateway {
    Gateway::start(&format!("{BODY_LIMIT_CONFIG}\n{extra_config}"))
}

/// Discards a request head. Returns `false` at EOF, which is all that a readiness probe sends.
fn skip_request_head(connection: &mut Connection) -> bool {
    connection.get_reader().lines().map_while(Result::ok).any(|line| line.is_empty())
}

/// What the upstream of [`start_chunk_reporting_upstream`] has read.
#[derive(Debug, PartialEq)]
enum BodyEvent {
    Chunk { length: usize },
    Complete,
    Truncated,
}

/// Starts an upstream that reports its progress through each chunked request body. Returns its
/// `[[function]]` config, followed by `extra_config`, and the receiver of the reports.
fn start_chunk_reporting_upstream(extra_config: &str) -> (String, mpsc::Receiver<BodyEvent>) {
    let (sender, receiver) = mpsc::channel();
    let address = start_scripted_upstream(move |_, mut connection| {
        if !skip_request_head(&mut connection) {
            return;
        }
        loop {
            match connection.read_chunk() {
                Ok(Some(chunk)) => sender.send(BodyEvent::Chunk { length: chunk.len() }).unwrap(),
                Ok(None) => break,
                Err(_) => return sender.send(BodyEvent::Truncated).unwrap(),
            }
        }
        sender.send(BodyEvent::Complete).unwrap();
        connection.write("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n");
        connection.read_until_closed();
    });
    (build_upstream_config(address, extra_config), receiver)
}

/// Waits until `events` has reported exactly `expected_bytes` of chunk data.
#[track_caller]
fn wait_for_body_bytes(events: &mpsc::Receiver<BodyEvent>, expected_bytes: usize) {
    let mut received_bytes = 0;
    while received_bytes < expected_bytes {
        match events.recv_timeout(TEST_TIMEOUT).unwrap() {
            BodyEvent::Chunk { length } => received_bytes += length,
            event => panic!("{event:?} after {received_bytes} of {expected_bytes} bytes"),
        }
    }
    assert_eq!(received_bytes, expected_bytes);
}

#[test]
fn client_that_sends_its_whole_body_before_reading_receives_the_refusal() {
    let gateway = start_with_body_limit(&format!(
        "rate_per_min = 1\nburst = 2{}",
        build_command_config("", "")
    ));
    let body = vec![0; 20_000_000];
    assert_eq!(gateway.connect().send_request("POST /", &[], &body).status, 413);
    assert_eq!(gateway.connect().send_chunked_request("POST /", &[body.len()]).status, 413);
    let rate_limited = gateway.connect().send_request("POST /", &[], &body);
    assert_eq!(rate_limited.status, 429);
    assert_eq!(rate_limited.get_header("connection"), Some("close"));
    assert_eq!(gateway.get_start_count(), 0);
}

#[test]
fn refusal_keeps_the_connection_open_if_the_body_was_received() {
    let gateway = Gateway::start("");
    let mut connection = gateway.connect();
    for _ in 0..3 {
        assert_eq!(connection.send_request("POST /", &[], b"small").status, 404);
    }
}

#[test]
fn refused_request_gets_no_100_continue() {
    let gateway = start_with_body_limit(&build_command_config("", ""));
    let mut connection = gateway.connect();
    connection.send_head("POST /", &["Expect: 100-continue", "Content-Length: 1025"]);
    assert_eq!(connection.read_response().status, 413);
    assert_eq!(gateway.get_start_count(), 0);
}

#[test]
fn admitted_request_gets_exactly_one_100_continue() {
    let gateway = start_with_body_limit(&build_command_config("", ""));
    let mut connection = gateway.connect();
    connection.send_head("POST /", &["Expect: 100-continue", "Content-Length: 5"]);
    assert_eq!(connection.read_head().status, 100);
    connection.write("hello");
    assert_eq!(connection.read_response().parse_json()["length"], 5);
}

#[test]
fn chunked_body_over_the_limit_does_not_wake_the_function() {
    let gateway = start_with_body_limit(&build_command_config("", ""));
    let response = gateway.connect().send_chunked_request("POST /", &[1000, 25]);
    assert_eq!(response.get_problem_type(), "body-too-large");
    assert_eq!(gateway.get_start_count(), 0);
}

#[test]
fn chunked_body_at_the_limit_is_forwarded() {
    let gateway = start_with_body_limit(&build_command_config("", ""));
    for request_line in ["POST /", "GET /"] {
        let response = gateway.connect().send_chunked_request(request_line, &[1000, 24]);
        assert_eq!(response.parse_json()["length"], 1024, "{request_line}");
    }
}

#[test]
fn streamed_body_that_exceeds_the_limit_is_not_terminated_upstream() {
    let (function_config, events) = start_chunk_reporting_upstream("");
    let gateway = start_with_body_limit(&function_config);
    let mut connection = gateway.connect();
    connection.send_head("POST /", &["Transfer-Encoding: chunked"]);
    connection.write(format!("400\r\n{}\r\n", "a".repeat(1024)));
    wait_for_body_bytes(&events, 1024);

    connection.write("1\r\na\r\n0\r\n\r\n");
    assert_eq!(connection.read_response().get_problem_type(), "body-too-large");
    assert_eq!(events.recv_timeout(TEST_TIMEOUT), Ok(BodyEvent::Truncated));
}

#[test]
fn body_larger_than_the_request_buffer_wakes_the_function_and_streams() {
    let (function_config, events) = start_chunk_reporting_upstream("idle_timeout = '1m'");
    let gateway = Gateway::start(&format!("[limits]\nmax_body_bytes = '100MiB'{function_config}"));
    let get_state = || find_by_name(&gateway.get_status()["functions"], "app")["state"].clone();
    let chunk = format!("100000\r\n{}\r\n", "a".repeat(1 << 20));
    let mut connection = gateway.connect();
    connection.send_head("POST /", &["Transfer-Encoding: chunked"]);
    connection.write(&chunk);
    assert_eq!(get_state(), "asleep");

    // The request buffer holds 64 MiB. The last chunk is not sent yet.
    for _ in 1..70 {
        connection.write(&chunk);
    }
    wait_for_body_bytes(&events, 70 << 20);
    assert_eq!(get_state(), "awake");

    connection.write("0\r\n\r\n");
    assert_eq!(events.recv_timeout(TEST_TIMEOUT), Ok(BodyEvent::Complete));
    assert_eq!(connection.read_response().status, 200);
}

#[test]
fn chunks_are_forwarded_unbuffered_and_with_trailers() {
    let gateway = start_with_body_limit(&build_upstream_config(start_echo_upstream(), ""));
    let mut connection = gateway.connect();
    connection.send_head(
        "POST /echo",
        &["Transfer-Encoding: chunked", "TE: trailers", "Trailer: checksum"],
    );
    connection.write("3\r\none\r\n");
    let mut response = connection.read_head();
    assert_eq!(connection.read_chunk().unwrap().unwrap(), b"one");
    connection.write("3\r\ntwo\r\n0\r\nchecksum: 7\r\n\r\n");
    connection.read_body(&mut response).unwrap();
    assert_eq!(response.get_text(), "two");
    assert_eq!(response.trailers, "checksum: 7");
}

#[test]
fn refused_head_request_gets_the_content_length_of_get_and_no_body() {
    let gateway = Gateway::start("");
    let mut connection = gateway.connect();
    let head_response = connection.send_request("HEAD /", &[], b"");
    // A body after the first head would corrupt this response.
    let get_length = connection.send_request("GET /", &[], b"").body.len().to_string();
    assert_eq!(head_response.status, 404);
    assert_eq!(head_response.get_header("content-length"), Some(&*get_length));
}

#[test]
fn head_request_for_a_stream_gets_no_content_length_and_releases_its_slot() {
    let gateway =
        Gateway::start(&format!("[limits]\nmax_in_flight = 1{}", build_command_config("", "")));
    let mut connection = gateway.connect();
    let response = connection.send_request("HEAD /stream/1/0", &[], b"");
    assert_eq!(response.status, 200);
    assert_eq!(response.get_header("content-length"), None);
    assert_eq!(connection.send_request("GET /stream/1/0", &[], b"").get_text(), "tick\n");
}

#[test]
fn one_gibibyte_streams_in_each_direction_in_bounded_memory() {
    let gateway = Gateway::start(&format!(
        "[limits]\nmax_body_bytes = '1GiB'{}",
        build_upstream_config(start_echo_upstream(), "")
    ));
    let mut connection = gateway.connect();
    connection.send_request("GET /", &[], b"");
    let initial_peak_kilobytes = gateway.process.get_status_kilobytes("VmHWM");

    connection.send_head("POST /", &["Content-Length: 1073741824"]);
    let block = vec![0; 1 << 20];
    for _ in 0..1024 {
        connection.write(&block);
    }
    assert_eq!(connection.read_response().parse_json()["length"], 1 << 30);

    connection.write("GET /zeros/16384 HTTP/1.0\r\n\r\n");
    connection.read_head();
    assert_eq!(std::io::copy(connection.get_reader(), &mut std::io::sink()).unwrap(), 1 << 30);
    let peak_kilobytes = gateway.process.get_status_kilobytes("VmHWM");
    assert!(peak_kilobytes < initial_peak_kilobytes + (32 << 10), "peak of {peak_kilobytes} kB");
}

/// Sends a `POST` whose bytes after the `Host` line are `headers_and_body`.
fn send_raw_post(gateway: &Gateway, headers_and_body: &str) -> Connection {
    let mut connection = gateway.connect();
    connection.write(format!("POST / HTTP/1.1\r\nHost: a\r\n{headers_and_body}"));
    connection
}

#[test]
fn malformed_framing_is_refused_whether_the_function_is_asleep_or_awake() {
    let gateway = Gateway::start(&build_command_config("", ""));
    let malformed_requests = [
        "Content-Length: 3\r\nContent-Length: 4\r\n\r\nabcd",
        "Content-Length: +3\r\n\r\nabc",
        "Content-Length : 3\r\n\r\nabc",
        "Transfer-Encoding: gzip, chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
        "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\n1\r\na\r\nzz\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\n1\r\nabc\r\n0\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\n1;\na\r\n0\r\n\r\n",
        "Host: b\r\n\r\n",
    ];
    for expected_start_count in [0, 1] {
        for request in malformed_requests {
            assert_eq!(send_raw_post(&gateway, request).read_response().status, 400, "{request:?}");
        }
        assert_eq!(gateway.get_start_count(), expected_start_count);
        assert!(gateway.get_event_pids("body").is_empty());
        gateway.get("/");
    }
}

#[test]
fn transfer_encoding_overrides_content_length_and_closes_the_connection() {
    let gateway = Gateway::start(&build_command_config("", ""));
    let body = "0\r\n\r\nGET /smuggled HTTP/1.1\r\nHost: a\r\n\r\n";
    let mut connection = send_raw_post(
        &gateway,
        &format!("Content-Length: 44\r\nTransfer-Encoding: chunked\r\n\r\n{body}"),
    );
    let upstream_request = connection.read_response().parse_json();
    assert_eq!(upstream_request["length"], 0);
    assert!(upstream_request["headers"]["content-length"].is_null());
    assert_eq!(connection.read_until_closed(), b"");
}

#[test]
fn connection_header_cannot_remove_content_length() {
    let gateway = Gateway::start(&build_command_config("", ""));
    let request = "Connection: Content-Length\r\nContent-Length: 3\r\n\r\nabc";
    assert_eq!(send_raw_post(&gateway, request).read_response().parse_json()["length"], 3);
}
