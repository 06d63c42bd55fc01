//! gRPC calls, with tonic as client and server.

use bytes::Bytes;
use http::Request;
use tonic::Code;
use tonic::transport::{Channel, Endpoint, Server, server::TcpIncoming};
use tonic_health::ServingStatus::{NotServing, Serving};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_health::server::HealthReporter;

use crate::fixture::forwarding::*;
use crate::fixture::*;

/// Starts a health service in which `shop` is serving, a gateway with `limits`, and a client.
async fn start_health_service(limits: &str) -> (Gateway, HealthReporter, HealthClient<Channel>) {
    let (listener, upstream) = bind_listener().await;
    let (reporter, service) = tonic_health::server::health_reporter();
    tokio::spawn(
        Server::builder().add_service(service).serve_with_incoming(TcpIncoming::from(listener)),
    );
    reporter.set_service_status("shop", Serving).await;
    let gateway = start_http2_gateway(upstream, limits);
    let endpoint = Endpoint::try_from(format!("http://{}", gateway.address)).unwrap();
    (gateway, reporter, HealthClient::new(endpoint.connect().await.unwrap()))
}

fn build_check_request(service: &str) -> HealthCheckRequest {
    HealthCheckRequest { service: service.into() }
}

#[tokio::test(flavor = "multi_thread")]
async fn unary_call_returns_the_upstream_message_or_status() {
    let (_gateway, _reporter, mut client) = start_health_service("").await;
    let response = client.check(build_check_request("shop")).await.unwrap();
    assert_eq!(response.get_ref().status(), ServingStatus::Serving);
    assert_eq!(
        client.check(build_check_request("other")).await.unwrap_err().code(),
        Code::NotFound
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn server_stream_delivers_each_message_as_it_is_sent() {
    let (_gateway, reporter, mut client) = start_health_service("").await;
    let mut updates = client.watch(build_check_request("shop")).await.unwrap().into_inner();
    assert_eq!(updates.message().await.unwrap().unwrap().status(), ServingStatus::Serving);
    reporter.set_service_status("shop", NotServing).await;
    assert_eq!(updates.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
}

#[tokio::test(flavor = "multi_thread")]
async fn refusal_is_a_grpc_status() {
    let limits = "[limits]\nrate_per_min = 1\nburst = 1\nmax_body_bytes = 100";
    let (_gateway, _reporter, mut client) = start_health_service(limits).await;
    for (service, problem) in [(&*"a".repeat(200), "body-too-large"), ("shop", "rate-limited")] {
        let status = client.check(build_check_request(service)).await.unwrap_err();
        assert_eq!(status.code(), Code::ResourceExhausted, "{status}");
        assert!(status.message().starts_with(problem), "{status}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn bidirectional_stream_has_a_per_message_limit_and_forwards_trailers() {
    let gateway = start_http2_gateway(start_http2_echo_upstream(), "limits.max_body_bytes = 100");
    let request =
        Request::post("http://a/echo").header("content-type", "application/grpc").body(());
    let (response, mut request_body) =
        connect_h2c(&gateway).await.send_request(request.unwrap(), false).unwrap();
    let mut response_body = response.await.unwrap().into_body();
    let message = Bytes::from([&[0, 0, 0, 0, 100][..], &[7; 100]].concat());
    for _ in 0..5 {
        request_body.send_data(message.clone(), false).unwrap();
        assert_eq!(response_body.data().await.unwrap().unwrap(), message);
    }
    let trailers = http::HeaderMap::from_iter([("checksum".parse().unwrap(), 1.into())]);
    request_body.send_trailers(trailers.clone()).unwrap();
    assert_eq!(response_body.trailers().await.unwrap(), Some(trailers));
}
