//! How HTTP/2 connections to an upstream are opened, shared and closed.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use http::Response;
use tokio::net::TcpStream;
use tokio::sync::{Notify, mpsc};

use crate::fixture::forwarding::*;
use crate::fixture::*;

/// Starts a TCP relay that runs `relay` with the index of each connection, the accepted stream and
/// a new stream to `upstream`.
async fn start_relay<F: Future<Output = ()> + Send + 'static>(
    upstream: SocketAddr,
    relay: impl Fn(usize, TcpStream, TcpStream) -> F + Send + 'static,
) -> SocketAddr {
    let (listener, address) = bind_listener().await;
    tokio::spawn(async move {
        for index in 0.. {
            let (accepted, _) = listener.accept().await.unwrap();
            let connected = TcpStream::connect(upstream).await.unwrap();
            tokio::spawn(relay(index, accepted, connected));
        }
    });
    address
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_requests_share_one_connection_attempt_and_its_failure() {
    let (listener, upstream) = bind_listener().await;
    let gateway = start_http2_gateway(upstream, "");
    let mut connections = [(); 3].map(|()| gateway.connect());
    for connection in &mut connections {
        connection.send_head("GET /", &[]);
    }
    let (silent_stream, _) = listener.accept().await.unwrap();
    gateway.wait_for_slots(3);
    // A second attempt would stay in the listener's backlog, and its requests would not end.
    drop(silent_stream);
    for connection in &mut connections {
        assert_eq!(connection.read_response().get_problem_type(), "bad-gateway");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn connection_that_stops_responding_is_replaced() {
    let drop_signal = Arc::new(Notify::new());
    let (dropped_sender, mut dropped_receiver) = mpsc::unbounded_channel();
    let relay_signal = drop_signal.clone();
    let relay = start_relay(
        start_http2_echo_upstream(),
        move |index, mut accepted, mut connected| {
            let drop_signal = relay_signal.clone();
            let dropped_sender = dropped_sender.clone();
            async move {
                tokio::select! {
                    _ = tokio::io::copy_bidirectional(&mut accepted, &mut connected) => {}
                    // Like a NAT that has lost its mapping, it neither forwards nor closes.
                    () = drop_signal.notified(), if index == 0 => dropped_sender.send(accepted).unwrap(),
                }
            }
        },
    );
    let gateway = start_http2_gateway(relay.await, "timeouts.response = '3s'");
    assert_eq!(gateway.get("/").status, 200);
    drop_signal.notify_one();
    let mut dropped_stream = dropped_receiver.recv().await.unwrap();
    assert_eq!(gateway.get("/").status, 504);
    assert_eq!(gateway.get("/").status, 200);

    let mut received = Vec::new();
    await_with_timeout(tokio::io::copy(&mut dropped_stream, &mut received)).await.unwrap();
    let ping_frame_header = [0, 0, 8, 6, 0, 0, 0, 0, 0];
    assert!(received.windows(9).any(|window| window == ping_frame_header), "{received:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn idle_connection_is_closed() {
    let closed_count = Arc::new(AtomicUsize::new(0));
    let counter = closed_count.clone();
    let relay = start_relay(start_http2_echo_upstream(), move |_, mut accepted, mut connected| {
        let counter = counter.clone();
        async move {
            let _ = tokio::io::copy_bidirectional(&mut accepted, &mut connected).await;
            counter.fetch_add(1, SeqCst);
        }
    });
    let gateway = start_http2_gateway(relay.await, "");
    assert_eq!(gateway.get("/").status, 200);
    wait_until("the idle connection to close", || closed_count.load(SeqCst) == 1);
    assert_eq!(gateway.send_request("POST /", &[]).status, 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn upstream_stream_limit_applies_from_the_first_request() {
    const REQUEST_COUNT: usize = 12;
    // No request is answered until all have arrived, so none may be queued behind another.
    let barrier = Arc::new(tokio::sync::Barrier::new(REQUEST_COUNT));
    let mut builder = h2::server::Builder::new();
    builder.max_concurrent_streams(2);
    let upstream = start_http2_upstream(builder, move |_, mut responder| {
        let barrier = barrier.clone();
        async move {
            barrier.wait().await;
            responder.send_response(Response::new(()), true).unwrap();
        }
    });
    let relay = start_relay(upstream.await, |_, mut accepted, mut connected| async move {
        // Network latency, during which the gateway does not know the upstream's SETTINGS.
        tokio::time::sleep(Duration::from_millis(50)).await;
        let _ = tokio::io::copy_bidirectional(&mut accepted, &mut connected).await;
    });
    let gateway = start_http2_gateway(relay.await, "");
    let statuses = run_in_parallel(REQUEST_COUNT, |_| gateway.send_request("POST /", &[]).status);
    assert_eq!(statuses, [200; REQUEST_COUNT]);
}

#[tokio::test(flavor = "multi_thread")]
async fn client_disconnect_resets_a_stream_that_is_waiting_for_capacity() {
    let (reason_sender, mut reason_receiver) = mpsc::unbounded_channel();
    let upstream =
        start_http2_upstream(h2::server::Builder::new(), move |request, mut responder| {
            let reason_sender = reason_sender.clone();
            async move {
                let _unread_request = request;
                let mut stream = responder.send_response(Response::new(()), false).unwrap();
                reason_sender.send(poll_fn(|cx| stream.poll_reset(cx)).await.unwrap()).unwrap();
            }
        });
    let gateway = start_http2_gateway(upstream.await, "");
    let mut connection = gateway.connect();
    connection.send_head("POST /", &["Content-Length: 900000"]);
    connection.write(vec![0; 150_000]);
    assert_eq!(connection.read_head().status, 200);
    drop(connection);
    assert_eq!(await_with_timeout(reason_receiver.recv()).await, Some(h2::Reason::CANCEL));
}

#[tokio::test(flavor = "multi_thread")]
async fn connection_specific_trailer_is_not_forwarded_and_does_not_stall_the_request() {
    let gateway = start_http2_gateway(start_http2_echo_upstream(), "");
    let mut connection = gateway.connect();
    connection.send_head("POST /echo", &["Transfer-Encoding: chunked", "TE: trailers"]);
    connection.write("0\r\nKeep-Alive: 5\r\nChecksum: 1\r\n\r\n");
    let response = connection.read_response();
    assert_eq!(response.status, 200);
    assert_eq!(response.trailers, "checksum: 1");
}
