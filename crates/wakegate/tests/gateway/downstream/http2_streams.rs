//! The flow control and response heads of downstream HTTP/2 streams.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use h2::SendStream;
use http::Request;
use serde_json::Value;
use tokio::net::TcpListener;

use super::load::start_echo_gateway;
use crate::fixture::forwarding::*;
use crate::fixture::*;

/// A gRPC message with a ten-byte payload.
const MESSAGE: &[u8] = b"\0\0\0\0\x0a0123456789";
/// The number of messages that fill a stream's enlarged window of 256 KiB.
const WINDOW_MESSAGE_COUNT: usize = (256 << 10) / MESSAGE.len();

/// Sends `message_count` DATA frames on `stream` as flow control permits, and counts them.
async fn send_messages(
    mut stream: SendStream<Bytes>,
    message_count: usize,
    sent_count: Arc<AtomicUsize>,
) {
    for _ in 0..message_count {
        stream.reserve_capacity(MESSAGE.len());
        while stream.capacity() < MESSAGE.len() {
            poll_fn(|cx| stream.poll_capacity(cx)).await.unwrap().unwrap();
        }
        stream.send_data(Bytes::from_static(MESSAGE), false).unwrap();
        sent_count.fetch_add(1, Relaxed);
    }
    stream.send_data(Bytes::new(), true).unwrap();
}

/// Starts `stream_count` calls of `message_count` messages on one channel. The function becomes
/// ready only when their windows are full. Asserts that it receives every message.
async fn assert_calls_survive_a_cold_start(stream_count: usize, message_count: usize) {
    let address = ([127, 0, 0, 1], find_free_port()).into();
    let settings = "protocol = 'http2'\nstart = ['true']\nstop = ['true']";
    let gateway = Gateway::start(&build_upstream_config(address, settings));
    let mut client = connect_h2c(&gateway).await;
    let sent_count = Arc::new(AtomicUsize::new(0));
    let mut responses = Vec::new();
    for _ in 0..stream_count {
        let request = Request::post("http://a/").header("content-type", "application/grpc");
        let (response, stream) = client.send_request(request.body(()).unwrap(), false).unwrap();
        tokio::spawn(send_messages(stream, message_count, sent_count.clone()));
        responses.push(response);
    }
    wait_until("the windows to fill", || {
        sent_count.load(Relaxed) == stream_count * WINDOW_MESSAGE_COUNT
    });
    // The answer to this refused request follows the messages that were sent before it.
    let barrier = Request::options("http://a/").header("max-forwards", "0").body(()).unwrap();
    let (barrier_response, _) = client.send_request(barrier, true).unwrap();
    assert_eq!(await_with_timeout(barrier_response).await.unwrap().status(), 400);

    let listener = TcpListener::bind(address).await.unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve_echo_connection(stream, true));
        }
    });
    for response in responses {
        let mut body = await_with_timeout(response).await.unwrap().into_body();
        let received: Value =
            serde_json::from_slice(&read_http2_body(&mut body).await.unwrap()).unwrap();
        assert_eq!(received["length"], message_count * MESSAGE.len());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn long_stream_of_small_messages_survives_a_cold_start() {
    assert_calls_survive_a_cold_start(1, 200_000).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn several_streams_of_small_messages_survive_a_cold_start() {
    assert_calls_survive_a_cold_start(4, 20_000).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn local_response_has_date_and_content_length_and_head_has_no_body() {
    let gateway = start_echo_gateway("[[rule]]\nname = 'r'\nmatch.path = '/denied'\ndeny = true");
    let mut client = connect_h2c(&gateway).await;
    let (get, _) =
        client.send_request(Request::get("http://a/denied").body(()).unwrap(), true).unwrap();
    let mut get = await_with_timeout(get).await.unwrap();
    let body = read_http2_body(get.body_mut()).await.unwrap();
    assert_eq!(get.headers()["content-length"], body.len().to_string());
    assert!(get.headers()["date"].as_bytes().ends_with(b" GMT"));

    let (head, _) =
        client.send_request(Request::head("http://a/denied").body(()).unwrap(), true).unwrap();
    assert!(await_with_timeout(head).await.unwrap().body().is_end_stream());
}
