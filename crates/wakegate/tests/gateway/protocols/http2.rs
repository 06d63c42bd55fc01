//! HTTP/2 clients.

use std::sync::mpsc;

use bytes::Bytes;
use http::Request;

use crate::fixture::forwarding::*;
use crate::fixture::*;

/// Sends a POST with `content_length` and the DATA frame `first_data`. Once the HTTP/1.1 upstream
/// has the head, ends the stream with `last_data`. Asserts that the request fails, and returns
/// every byte that the upstream received after the head, until the gateway closed its connection.
async fn send_body_with_wrong_length(
    content_length: usize,
    first_data: &'static str,
    last_data: &'static str,
) -> Vec<u8> {
    let (connection_sender, connection_receiver) = mpsc::channel();
    let upstream = start_scripted_upstream(move |_, mut connection| {
        read_request_head(&mut connection);
        connection.get_stream().set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        connection_sender.send(connection).unwrap();
    });
    let gateway = Gateway::start(&build_upstream_config(upstream, ""));
    let request = Request::post("http://a/").header("content-length", content_length).body(());
    let (response, mut body) =
        connect_h2c(&gateway).await.send_request(request.unwrap(), false).unwrap();
    body.send_data(first_data.into(), false).unwrap();
    let mut upstream_connection = connection_receiver.recv_timeout(TEST_TIMEOUT).unwrap();
    body.send_data(last_data.into(), true).unwrap();

    let error = await_with_timeout(response).await.unwrap_err();
    assert_eq!(error.reason(), Some(h2::Reason::PROTOCOL_ERROR));
    upstream_connection.read_until_closed()
}

#[tokio::test(flavor = "multi_thread")]
async fn body_with_a_wrong_content_length_is_truncated_for_the_upstream() {
    for (content_length, last_data) in [(10, "34"), (3, "34")] {
        let received = send_body_with_wrong_length(content_length, "12", last_data).await;
        assert!(b"12".starts_with(&received), "content-length={content_length}: {received:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn data_beyond_content_length_never_reaches_the_upstream() {
    for declared_data in ["", "12"] {
        let surplus = "GET /smuggled HTTP/1.1\r\n\r\n";
        let received =
            send_body_with_wrong_length(declared_data.len(), declared_data, surplus).await;
        assert!(declared_data.as_bytes().starts_with(&received), "{received:?}");
    }
}

fn build_large_download_request() -> Request<()> {
    Request::get("http://a/zeros/100000").body(()).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn reset_stream_releases_its_slot() {
    let gateway = Gateway::start(&build_upstream_config(start_echo_upstream(), ""));
    let mut client = connect_h2c(&gateway).await;
    let (response, mut stream) = client.send_request(build_large_download_request(), true).unwrap();
    let _response = response.await.unwrap();
    gateway.wait_for_slots(1);
    stream.send_reset(h2::Reason::CANCEL);
    gateway.wait_for_slots(0);
}

#[tokio::test(flavor = "multi_thread")]
async fn unread_stream_releases_its_slot_after_the_stall_timeout() {
    let function_config = build_upstream_config(start_echo_upstream(), "");
    let gateway = Gateway::start(&format!("timeouts.stall = '1s'{function_config}"));
    let mut client = connect_h2c(&gateway).await;
    let (response, _) = client.send_request(build_large_download_request(), true).unwrap();
    let unread_response = response.await.unwrap();
    assert_eq!(unread_response.status(), 200);
    gateway.wait_for_slots(0);
}

#[tokio::test(flavor = "multi_thread")]
async fn large_body_is_unchanged_with_http2_on_both_sides() {
    let gateway = start_http2_gateway(start_http2_echo_upstream(), "");
    let expected: Bytes = (0..3_000_000_u32).map(|index| (index % 251) as u8).collect();
    let request = Request::post("http://a/echo").body(()).unwrap();
    let (response, mut stream) = connect_h2c(&gateway).await.send_request(request, false).unwrap();
    stream.send_data(expected.clone(), true).unwrap();
    let echoed = read_http2_body(response.await.unwrap().body_mut()).await.unwrap();
    assert!(echoed == expected, "the {} echoed bytes differ from the request", echoed.len());
}
