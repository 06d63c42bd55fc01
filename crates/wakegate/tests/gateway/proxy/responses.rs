//! Invalid and truncated upstream responses.

use std::io::Read;

use crate::fixture::forwarding::*;
use crate::fixture::*;

#[test]
fn truncated_response_is_truncated_for_the_client() {
    for truncated in [
        "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\npart",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\npart\r\n",
    ] {
        let gateway = start_gateway_with_response(truncated);
        let mut connection = gateway.connect();
        connection.send_head("GET /", &[]);
        let received = String::from_utf8(connection.read_until_closed()).unwrap();
        assert!(received.contains("part"), "{received}");
        assert!(!received.ends_with("0\r\n\r\n"), "{received}");

        // An HTTP/1.0 body may end at EOF, so only a reset signals the truncation.
        let mut http10_connection = gateway.connect();
        http10_connection.write("GET / HTTP/1.0\r\n\r\n");
        assert!(http10_connection.get_reader().read_to_end(&mut Vec::new()).is_err());
    }
}

#[test]
fn invalid_response_is_a_bad_gateway() {
    for invalid in [
        "",
        "garbage\r\n\r\n",
        "HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: x\r\n\r\n",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip\r\n\r\nx",
        "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nok",
    ] {
        let response = start_gateway_with_response(invalid).get("/");
        assert_eq!(response.get_problem_type(), "bad-gateway", "{invalid}");
    }
}

#[test]
fn bad_gateway_does_not_reveal_the_upstream_address() {
    let closed_address = ([127, 0, 0, 1], find_free_port()).into();
    let response = Gateway::start(&build_upstream_config(closed_address, "")).get("/");
    assert_eq!(response.get_problem_type(), "bad-gateway");
    assert!(!response.get_text().contains("127.0.0.1"));
}

#[test]
fn requests_without_a_response_do_not_keep_the_function_awake() {
    let upstream = start_scripted_upstream(|_, _| {});
    let gateway = Gateway::start(&build_upstream_config(upstream, "idle_timeout = '200ms'"));
    wait_until("a second wake", || {
        assert_eq!(gateway.get("/").status, 502);
        gateway.read_log().matches("woke").count() > 1
    });
}
