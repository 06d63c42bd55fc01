//! The status of a gRPC call that fails after it was admitted, as a tonic client sees it.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use futures_util::{Stream, stream};
use http::{HeaderMap, Response};
use tokio::sync::mpsc;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::{Code, Status, Streaming};

use crate::fixture::forwarding::*;
use crate::fixture::*;

/// Messages are opaque bytes.
struct BytesCodec;

impl Codec for BytesCodec {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for BytesCodec {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put(message);
        Ok(())
    }
}

impl Decoder for BytesCodec {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}

/// Starts a bidirectional call that sends `messages`. `timeout` is sent as `grpc-timeout`, but the
/// client does not enforce it, so that only the gateway can produce its status.
async fn start_call(
    gateway: &Gateway,
    messages: impl Stream<Item = Bytes> + Send + 'static,
    timeout: Option<Duration>,
) -> Result<Streaming<Bytes>, Status> {
    let stream = tokio::net::TcpStream::connect(gateway.address).await.unwrap();
    let origin = http::Uri::from_static("http://app.test");
    let (sender, connection) = hyper::client::conn::http2::handshake(
        hyper_util::rt::TokioExecutor::new(),
        hyper_util::rt::TokioIo::new(stream),
    )
    .await
    .unwrap();
    tokio::spawn(connection);
    let mut client = tonic::client::Grpc::with_origin(Http2Channel { sender }, origin)
        .max_decoding_message_size(usize::MAX);
    let mut request = tonic::Request::new(messages);
    if let Some(timeout) = timeout {
        request.set_timeout(timeout);
    }
    let call = client.streaming(request, "/test.Service/Call".parse().unwrap(), BytesCodec);
    Ok(await_with_timeout(call).await?.into_inner())
}

/// A transport without the client-side timeout of tonic's `Channel`.
struct Http2Channel {
    sender: hyper::client::conn::http2::SendRequest<tonic::body::Body>,
}

impl tonic::client::GrpcService<tonic::body::Body> for Http2Channel {
    type ResponseBody = hyper::body::Incoming;
    type Error = hyper::Error;
    type Future =
        futures_util::future::BoxFuture<'static, hyper::Result<Response<Self::ResponseBody>>>;

    fn poll_ready(
        &mut self,
        cx: &mut std::task::Context<'_>,
    ) -> std::task::Poll<hyper::Result<()>> {
        self.sender.poll_ready(cx)
    }

    fn call(&mut self, request: http::Request<tonic::body::Body>) -> Self::Future {
        Box::pin(self.sender.send_request(request))
    }
}

async fn receive_message(call: &mut Streaming<Bytes>) -> Result<Option<Bytes>, Status> {
    await_with_timeout(call.message()).await
}

fn frame_message(payload: &[u8]) -> Bytes {
    [&[0][..], &(payload.len() as u32).to_be_bytes(), payload].concat().into()
}

fn build_response_head() -> Response<()> {
    Response::builder().header("content-type", "application/grpc").body(()).unwrap()
}

/// Starts a server that answers one call with `head` and `data`, and then stays silent. Aborting
/// the returned task closes its socket without a GOAWAY, as the death of a process does.
async fn start_stalling_upstream(
    head: Response<()>,
    data: Bytes,
) -> (SocketAddr, tokio::task::AbortHandle) {
    let (listener, address) = bind_listener().await;
    let task = tokio::spawn(async move {
        let (stream, _) = listener.accept().await.unwrap();
        let mut connection = h2::server::handshake(stream).await.unwrap();
        let (_request, mut responder) = connection.accept().await.unwrap().unwrap();
        let mut body = responder.send_response(head, false).unwrap();
        body.send_data(data, false).unwrap();
        while connection.accept().await.is_some() {}
    });
    (address, task.abort_handle())
}

/// Asserts that the gateway has counted and logged one request, with `status` and `refusal`.
#[track_caller]
fn assert_recorded_as(gateway: &Gateway, status: u16, refusal: Option<&str>) {
    wait_until("the access log entry", || gateway.read("access.log").ends_with('\n'));
    let entry: serde_json::Value = serde_json::from_str(&gateway.read("access.log")).unwrap();
    assert_eq!(entry["status"], status);
    assert_eq!(entry["refusal"].as_str(), refusal);
    let metrics = gateway.send_admin_request("/metrics");
    let counters: Vec<_> = (metrics.get_text().lines())
        .filter(|line| line.starts_with("wakegate_requests_total{") && !line.ends_with(" 0"))
        .collect();
    let expected =
        format!(r#"wakegate_requests_total{{function="app",code="{}xx"}} 1"#, status / 100);
    assert_eq!(counters, [expected]);
}

#[tokio::test(flavor = "multi_thread")]
async fn upstream_death_is_unavailable_between_and_inside_messages() {
    // Nothing, part of a length prefix, and part of a payload follow the first message.
    for partial_length in [0, 3, 8] {
        for declares_length in [false, true] {
            let data = [frame_message(b"first"), frame_message(b"second").slice(..partial_length)];
            let mut head = build_response_head();
            if declares_length {
                head.headers_mut().insert("content-length", 21.into());
            }
            let (upstream, task) = start_stalling_upstream(head, data.concat().into()).await;
            let gateway = start_http2_gateway(upstream, "access_log = 'access.log'");
            let mut call = start_call(&gateway, stream::pending(), None).await.unwrap();
            assert_eq!(receive_message(&mut call).await.unwrap().unwrap(), "first");
            task.abort();
            let status = receive_message(&mut call).await.unwrap_err();
            assert_eq!(status.code(), Code::Unavailable, "{partial_length}: {status}");
            assert!(status.message().starts_with("bad-gateway"), "{status}");
            assert_recorded_as(&gateway, 502, None);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn later_oversized_message_is_resource_exhausted() {
    for partial_length in [0, 8] {
        let data = [frame_message(b"first"), frame_message(b"second").slice(..partial_length)];
        let (upstream, _) =
            start_stalling_upstream(build_response_head(), data.concat().into()).await;
        let config = "access_log = 'access.log'\nlimits.max_body_bytes = 100";
        let gateway = start_http2_gateway(upstream, config);
        let (sender, mut receiver) = mpsc::unbounded_channel();
        sender.send(Bytes::from(vec![0; 100])).unwrap();
        let messages = stream::poll_fn(move |cx| receiver.poll_recv(cx));
        let mut call = start_call(&gateway, messages, None).await.unwrap();
        assert_eq!(receive_message(&mut call).await.unwrap().unwrap(), "first");
        sender.send(Bytes::from(vec![0; 101])).unwrap();
        let status = receive_message(&mut call).await.unwrap_err();
        assert_eq!(status.code(), Code::ResourceExhausted, "{status}");
        assert!(status.message().starts_with("body-too-large"), "{status}");
        assert_recorded_as(&gateway, 413, Some("body-too-large"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn messages_that_span_frames_arrive_intact_below_and_above_the_buffer_limit() {
    let messages = [100_000, 0, 4 << 20, 5 << 20, 1].map(|length| Bytes::from(vec![7; length]));
    let data = messages.each_ref().map(|message| frame_message(message)).concat();
    let (upstream, _) = start_stalling_upstream(build_response_head(), data.into()).await;
    let gateway = start_http2_gateway(upstream, "");
    let mut call = start_call(&gateway, stream::pending(), None).await.unwrap();
    for expected in messages {
        assert!(receive_message(&mut call).await.unwrap() == Some(expected));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn refusal_is_recorded_with_its_http_status() {
    let config = "access_log = 'access.log'\n[[rule]]\nname = 'all'\ndeny = true\nmatch.path = '/test.Service'";
    let gateway = start_http2_gateway(start_http2_echo_upstream(), config);
    let status = start_call(&gateway, stream::empty(), None).await.unwrap_err();
    assert_eq!(status.code(), Code::PermissionDenied);
    assert_recorded_as(&gateway, 403, Some("forbidden"));
}

/// Starts a gateway whose function runs `start_script`, and is ready once the file `started`
/// exists. It answers a call with the `grpc-timeout` that it received.
async fn start_sleeping_gateway(start_script: &str) -> Gateway {
    let directory = TestDirectory::new();
    let marker_path = directory.get_path("started");
    let upstream =
        start_http2_upstream(h2::server::Builder::new(), move |request, mut responder| {
            let is_started = marker_path.exists();
            async move {
                let Some(timeout) = request.headers().get("grpc-timeout") else {
                    let head = Response::builder().status(if is_started { 200 } else { 503 });
                    let _ = responder.send_response(head.body(()).unwrap(), true);
                    return;
                };
                let mut body = responder.send_response(build_response_head(), false).unwrap();
                body.send_data(frame_message(timeout.as_bytes()), false).unwrap();
                let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
                body.send_trailers(trailers).unwrap();
            }
        })
        .await;
    let function_config = build_upstream_config(
        upstream,
        &format!("protocol = 'http2'\nstart = ['sh', '-c', '{start_script}']\nstop = ['true']"),
    );
    Gateway::start_in(&directory, &format!("access_log = 'access.log'{function_config}"), |_| {})
}

/// Makes a call with a timeout of 90 s, and returns the timeout that the function received.
async fn get_forwarded_timeout(gateway: &Gateway) -> Duration {
    let timeout = Some(Duration::from_secs(90));
    let mut call = start_call(gateway, stream::empty(), timeout).await.unwrap();
    let message = receive_message(&mut call).await.unwrap().unwrap();
    assert_eq!(receive_message(&mut call).await.unwrap(), None);
    let micros = str::from_utf8(&message).unwrap().strip_suffix('u').unwrap();
    Duration::from_micros(micros.parse().unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn wake_is_subtracted_from_the_timeout() {
    let gateway = start_sleeping_gateway("sleep 0.5; touch started").await;
    let started_at = std::time::Instant::now();
    let deducted = Duration::from_secs(90) - get_forwarded_timeout(&gateway).await;
    assert!((Duration::from_millis(500)..started_at.elapsed()).contains(&deducted), "{deducted:?}");
    assert_recorded_as(&gateway, 200, None);
    assert_eq!(get_forwarded_timeout(&gateway).await, Duration::from_secs(90));
}

#[tokio::test(flavor = "multi_thread")]
async fn timeout_during_the_wake_is_deadline_exceeded_and_the_wake_continues() {
    let gateway = start_sleeping_gateway("true").await;
    let timeout = Some(Duration::from_millis(200));
    let status = start_call(&gateway, stream::empty(), timeout).await.unwrap_err();
    assert_eq!(status.code(), Code::DeadlineExceeded, "{status}");
    assert_recorded_as(&gateway, 504, Some("deadline-exceeded"));
    gateway.wait_for_slots(0);
    gateway.write("started", "");
    gateway.wait_for_state("app", "awake");
}

#[tokio::test(flavor = "multi_thread")]
async fn grpc_web_timeout_during_the_wake_is_deadline_exceeded() {
    let gateway = start_sleeping_gateway("true").await;
    let headers = ["Content-Type: application/grpc-web", "grpc-timeout: 100m"];
    let response = gateway.send_request("POST /test.Service/Call", &headers);
    assert_eq!(response.get_header("grpc-status"), Some("4"));
    assert_recorded_as(&gateway, 504, Some("deadline-exceeded"));
}
