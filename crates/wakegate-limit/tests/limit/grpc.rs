//! gRPC streams through tonic over TCP, and the retry delay of gRPC refusals.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::Request;
use tonic::transport::{Endpoint, Server, server::TcpIncoming};
use tonic::{Code, Status, Streaming};
use tonic_prost::ProstCodec;
use tower::service_fn;
use wakegate_limit::{Chain, Config, Refusal, RefusalKind};

use crate::fixture::*;

/// Echoes each message of `request`. If `should_ignore_errors` is set, it ends with OK at an error.
async fn echo_messages(
    request: Request<tonic::body::Body>,
    should_ignore_errors: bool,
) -> Result<http::Response<tonic::body::Body>, Infallible> {
    let handler = service_fn(move |request: tonic::Request<Streaming<String>>| {
        let messages = request.into_inner().take_while(move |message| {
            std::future::ready(message.is_ok() || !should_ignore_errors)
        });
        std::future::ready(Ok::<_, Status>(tonic::Response::new(messages)))
    });
    let mut grpc = tonic::server::Grpc::new(ProstCodec::<String, String>::default());
    Ok(grpc.streaming(handler, request).await)
}

/// Streams messages of `lengths` bytes under a limit of 1,024, each after the echo of the previous
/// one. Returns the number of echoes and the final status.
async fn stream_messages(lengths: Vec<usize>, should_ignore_errors: bool) -> (usize, Code) {
    let server = start_server(move |listener| {
        let chain = Chain::new(&Config { max_body_bytes: 1024, ..Config::default() });
        let service = service_fn(move |request: Request<_>| {
            echo_messages(request.map(tonic::body::Body::new), should_ignore_errors)
        });
        Server::builder().layer(chain).serve_with_incoming(service, TcpIncoming::from(listener))
    })
    .await;
    let channel = Endpoint::from_shared(format!("http://{server}")).unwrap().connect().await;
    let mut client = tonic::client::Grpc::new(channel.unwrap());
    client.ready().await.unwrap();
    let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel::<String>();
    let request = tonic::Request::new(stream::poll_fn(move |cx| receiver.poll_recv(cx)));
    let path = "/test.Echo/Stream".parse().unwrap();
    let response = client.streaming(request, path, ProstCodec::<String, String>::default()).await;
    let mut echoes = response.unwrap().into_inner();
    for (index, &length) in lengths.iter().enumerate() {
        sender.send("a".repeat(length)).unwrap();
        match echoes.message().await {
            Ok(Some(_)) => {}
            Ok(None) => return (index, Code::Ok),
            Err(status) => return (index, status.code()),
        }
    }
    drop(sender);
    (lengths.len(), echoes.message().await.map_or_else(|status| status.code(), |_| Code::Ok))
}

#[tokio::test]
async fn body_limit_applies_to_each_message_of_a_stream() {
    assert_eq!(stream_messages(vec![100; 30], false).await, (30, Code::Ok));
}

#[tokio::test]
async fn oversized_message_is_resource_exhausted_whatever_the_handler_returns() {
    for should_ignore_errors in [false, true] {
        let outcome = stream_messages(vec![100, 100, 2000], should_ignore_errors).await;
        assert_eq!(outcome, (2, Code::ResourceExhausted));
    }
}

#[test]
fn grpc_content_type_lifts_the_whole_body_limit_only_in_a_grpc_service() {
    let builder = Chain::builder(&Config { max_body_bytes: 10, ..Config::default() });
    let headers = [("content-type", "application/grpc"), ("content-length", "100")];
    let is_refused = |chain| {
        send_request(&chain, build_request("::1", &headers)).headers().contains_key("grpc-status")
    };
    assert!(is_refused(builder.clone().build()));
    assert!(!is_refused(builder.grpc_service(true).build()));
}

fn build_delayed_refusal() -> Refusal {
    Refusal::new(RefusalKind::RateLimited).with_retry_after(Duration::from_millis(1500))
}

#[test]
fn tonic_status_carries_the_retry_delay() {
    let status = Status::from(build_delayed_refusal());
    assert_eq!(status.code(), Code::ResourceExhausted);
    assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), "1500");
    assert_eq!(status.metadata().get("retry-after").unwrap(), "2");
}

#[test]
fn grpc_web_refusal_is_a_status_that_a_browser_can_read() {
    for content_type in ["application/grpc-web+proto", "application/grpc-web-text"] {
        let request = build_request("::1", &[("content-type", content_type), ("origin", "null")]);
        let response: http::Response<bytes::Bytes> =
            build_delayed_refusal().response_to(request.method(), request.headers());
        let get_header = |name| response.headers()[name].to_str().unwrap();
        assert_eq!((response.status().as_u16(), response.body().len()), (200, 0));
        assert!(get_header("content-type").starts_with(content_type));
        assert_eq!(["grpc-status", "grpc-retry-pushback-ms"].map(get_header), ["8", "1500"]);
        assert!(get_header("access-control-expose-headers").contains("grpc-status"));
    }
}
