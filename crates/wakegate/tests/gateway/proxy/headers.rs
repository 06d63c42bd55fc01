//! The headers that the gateway removes, adds or normalizes.

use crate::fixture::forwarding::*;
use crate::fixture::*;

#[test]
fn hop_by_hop_request_headers_are_removed() {
    let gateway = Gateway::start(&build_upstream_config(start_echo_upstream(), ""));
    let headers = [
        "Connection: X-Private, X-Forwarded-For, Host",
        "X-Private: 1",
        "Keep-Alive: 5",
        "Upgrade: echo",
        "Proxy-Authorization: x",
        "TE: gzip",
        "Host: App.test:81",
        "traceparent: 00-a-b-01",
    ];
    let received = &gateway.send_request("GET /", &headers).parse_json()["headers"];
    let names: Vec<_> = received.as_object().unwrap().keys().collect();
    assert_eq!(
        names,
        [
            "host",
            "traceparent",
            "x-forwarded-for",
            "x-forwarded-host",
            "x-forwarded-proto",
            "x-request-id"
        ]
    );
    assert_eq!(received["host"], "App.test:81");
    assert_eq!(received["traceparent"], "00-a-b-01");
}

#[test]
fn hop_by_hop_response_headers_are_removed_and_keep_alive_is_preserved() {
    let gateway = start_gateway_with_response(
        "HTTP/1.0 200 OK\r\nConnection: close, X-Private\r\nX-Private: 1\r\n\
         Set-Cookie: a\r\nSet-Cookie: b\r\n\r\nok",
    );
    let mut connection = gateway.connect();
    for _ in 0..2 {
        let response = connection.send_request("GET /", &[], b"");
        assert_eq!(response.get_text(), "ok");
        assert_eq!(response.get_header("x-private"), None);
        assert_eq!(response.get_header("connection"), None);
        assert_eq!(response.headers.iter().filter(|(name, _)| name == "set-cookie").count(), 2);
    }
}

#[test]
fn stripped_prefix_max_forwards_and_via_are_forwarded() {
    let function_config = build_upstream_config(start_echo_upstream(), "invoke = true");
    let gateway = Gateway::start(&format!("via = true{function_config}"));
    let headers = ["Max-Forwards: 3", "Via: 1.0 first", "X-Forwarded-Prefix: //other.test"];
    let response = gateway.send_request("OPTIONS //function//app/a", &headers);
    let received = &response.parse_json()["headers"];
    assert_eq!(received["x-forwarded-prefix"], "/function/app");
    assert_eq!(received["max-forwards"], "2");
    assert_eq!(received["via"], "1.0 first\n1.1 wakegate");
}

#[tokio::test(flavor = "multi_thread")]
async fn repeated_content_length_and_space_before_a_colon_are_normalized() {
    for upstream_response in [
        "HTTP/1.1 200 OK\r\nContent-Length: 2\r\nContent-Length: 2\r\nName: value\r\n\r\nok",
        "HTTP/1.1 200 OK\r\nContent-Length: 2, 2\r\nName: value\r\n\r\nok",
        "HTTP/1.1 200 OK\r\nContent-Length : 2\r\nName \t: value\r\n\r\nok",
    ] {
        let gateway = start_gateway_with_response(upstream_response);
        let request = http::Request::get("http://app.test/").body(()).unwrap();
        let (response, _) = connect_h2c(&gateway).await.send_request(request, true).unwrap();
        let mut response = response.await.unwrap();
        let lengths: Vec<_> = response.headers().get_all("content-length").iter().collect();
        assert_eq!(lengths, ["2"], "{upstream_response}");
        assert_eq!(response.headers()["name"], "value");
        assert_eq!(read_http2_body(response.body_mut()).await.unwrap(), b"ok");
    }
}
