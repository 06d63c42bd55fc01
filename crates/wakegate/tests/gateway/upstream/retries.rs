//! Which requests are sent again, and which are not.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};

use h2::Reason;
use http::Response;

use crate::fixture::forwarding::*;
use crate::fixture::*;

#[test]
fn only_an_idempotent_request_is_retried_when_a_reused_connection_closes() {
    let (line_sender, line_receiver) = mpsc::channel();
    // Each connection responds to one request, and closes after reading the next.
    let upstream = start_scripted_upstream(move |connection_index, mut connection| {
        for response in [OK_RESPONSE, ""] {
            let Some(request_line) = read_request_head(&mut connection) else { return };
            let request_line = request_line.trim_end_matches(" HTTP/1.1");
            line_sender.send(format!("{connection_index} {request_line}")).unwrap();
            connection.write(response);
        }
    });
    let gateway = Gateway::start(&build_upstream_config(upstream, ""));
    let mut connection = gateway.connect();
    let statuses = ["GET /a", "GET /b", "POST /c"]
        .map(|request_line| connection.send_request(request_line, &[], b"").status);
    assert_eq!(statuses, [200, 200, 502]);
    let received: Vec<_> = line_receiver.try_iter().collect();
    assert_eq!(received, ["0 GET /a", "0 GET /b", "1 GET /b", "1 POST /c"]);
}

#[test]
fn post_succeeds_when_the_pooled_connection_was_closed_earlier() {
    let (connection_sender, connection_receiver) = mpsc::channel();
    let upstream = start_scripted_upstream(move |_, mut connection| {
        read_request_head(&mut connection);
        connection.write(OK_RESPONSE);
        connection_sender.send(connection).unwrap();
    });
    let gateway = Gateway::start(&build_upstream_config(upstream, ""));
    let mut connection = gateway.connect();
    for _ in 0..3 {
        assert_eq!(connection.send_request("POST /", &[], b"").status, 200);
        drop(connection_receiver.recv_timeout(TEST_TIMEOUT).unwrap());
    }
}

/// Starts a gateway whose HTTP/2 upstream reads each request body, resets the first `reset_count`
/// streams with `reason`, and echoes the others. Also returns the upstream's request count.
async fn start_resetting_upstream(
    reason: Reason,
    reset_count: usize,
) -> (Gateway, Arc<AtomicUsize>) {
    let request_count = Arc::new(AtomicUsize::new(0));
    let counter = request_count.clone();
    let upstream =
        start_http2_upstream(h2::server::Builder::new(), move |mut request, mut responder| {
            let request_index = counter.fetch_add(1, SeqCst);
            async move {
                let body = read_http2_body(request.body_mut()).await.unwrap();
                if request_index < reset_count {
                    return responder.send_reset(reason);
                }
                let mut stream = responder.send_response(Response::new(()), false).unwrap();
                stream.send_data(body.into(), true).unwrap();
            }
        });
    (start_http2_gateway(upstream.await, ""), request_count)
}

#[tokio::test(flavor = "multi_thread")]
async fn refused_stream_is_retried_with_its_body() {
    let (gateway, request_count) = start_resetting_upstream(Reason::REFUSED_STREAM, 2).await;
    let body: Vec<u8> = (0..60_000_u32).map(|index| (index % 251) as u8).collect();
    let response = gateway.connect().send_request("POST /", &[], &body);
    assert_eq!(response.status, 200);
    assert!(response.body == body, "the {} echoed bytes differ", response.body.len());
    assert_eq!(request_count.load(SeqCst), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn refused_stream_is_sent_at_most_16_times() {
    let (gateway, request_count) =
        start_resetting_upstream(Reason::REFUSED_STREAM, usize::MAX).await;
    assert_eq!(gateway.send_request("POST /", &[]).get_problem_type(), "bad-gateway");
    assert_eq!(request_count.load(SeqCst), 16);
}

#[tokio::test(flavor = "multi_thread")]
async fn refused_stream_is_not_retried_after_the_replay_limit() {
    let (gateway, request_count) = start_resetting_upstream(Reason::REFUSED_STREAM, 1).await;
    let response = gateway.connect().send_request("POST /", &[], &vec![0; 2_000_000]);
    assert_eq!(response.get_problem_type(), "bad-gateway");
    assert_eq!(request_count.load(SeqCst), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn stream_that_is_reset_for_another_reason_is_not_retried() {
    let (gateway, request_count) = start_resetting_upstream(Reason::INTERNAL_ERROR, 2).await;
    // The second request is on a reused connection.
    for _ in 0..2 {
        assert_eq!(gateway.send_request("DELETE /", &[]).get_problem_type(), "bad-gateway");
    }
    assert_eq!(request_count.load(SeqCst), 2);
}

#[test]
#[ignore = "needs nginx"]
fn posts_that_race_with_a_goaway_from_nginx_are_processed_exactly_once() {
    const CLIENT_COUNT: usize = 16;
    const REQUESTS_PER_CLIENT: usize = 100;
    let directory = TestDirectory::new();
    let port = find_free_port();
    let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"));
    let config = format!(
        "daemon off; master_process off; pid pid; events {{}}
         http {{ {} log_format length $content_length; access_log access.log length;
           keepalive_requests 50; server {{ listen 127.0.0.1:{port} http2; return 204; }} }}",
        temp_paths.concat()
    );
    directory.write("nginx.conf", config);
    let _nginx = Process::start_server(&directory, "nginx -p . -e stderr -c nginx.conf", port);
    let gateway = start_http2_gateway(
        ([127, 0, 0, 1], port).into(),
        "limits.rate_per_min = 1000000\nlimits.burst = 10000",
    );

    let statuses = run_in_parallel(CLIENT_COUNT, |_| {
        let mut connection = gateway.connect();
        [(); REQUESTS_PER_CLIENT].map(|()| connection.send_request("POST /", &[], b"hello").status)
    });
    assert_eq!(statuses.concat().iter().filter(|&&status| status != 204).count(), 0);
    let expected_log = "5\n".repeat(CLIENT_COUNT * REQUESTS_PER_CLIENT);
    wait_until("one log line per request", || directory.read("access.log") == expected_log);
}
