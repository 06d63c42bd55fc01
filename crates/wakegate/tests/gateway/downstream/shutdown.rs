//! Open connections at shutdown.

use http::Request;
use rustix::process::Signal;

use crate::fixture::forwarding::*;
use crate::fixture::*;

/// Starts a gateway whose shutdown timeout exceeds `TEST_TIMEOUT`, and opens a tunnel.
fn start_gateway_with_tunnel() -> (Gateway, Connection) {
    let function = build_command_config("", "");
    let gateway = Gateway::start(&format!("timeouts.shutdown = '2m'{function}"));
    let mut tunnel = gateway.connect();
    assert_eq!(tunnel.request_upgrade().status, 101);
    assert!(tunnel.is_echoing());
    (gateway, tunnel)
}

#[test]
fn idle_tunnel_does_not_delay_shutdown() {
    let (mut gateway, mut tunnel) = start_gateway_with_tunnel();
    assert_eq!(gateway.terminate(), 0);
    assert_eq!(tunnel.read_until_closed(), b"");
}

#[test]
fn busy_tunnel_stays_open_until_it_becomes_idle() {
    let (mut gateway, mut tunnel) = start_gateway_with_tunnel();
    gateway.process.send_signal(Signal::TERM);
    // Traffic for twice the idle threshold.
    for _ in 0..40 {
        assert!(tunnel.is_echoing());
        sleep_for_millis(50);
    }
    assert_eq!(tunnel.read_until_closed(), b"");
    assert_eq!(gateway.process.wait_for_exit_code(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn active_http2_stream_completes_during_shutdown() {
    let mut gateway = start_http2_gateway(start_http2_echo_upstream(), "");
    let mut client = connect_h2c(&gateway).await;
    let request = Request::post("http://a/echo").body(()).unwrap();
    let (response, mut request_body) = client.send_request(request, false).unwrap();
    let mut response_body = await_with_timeout(response).await.unwrap().into_body();
    gateway.process.send_signal(Signal::TERM);
    gateway.wait_for_log("shutting down");
    request_body.send_data("late".into(), true).unwrap();
    assert_eq!(read_http2_body(&mut response_body).await.unwrap(), b"late");
    assert_eq!(gateway.process.wait_for_exit_code(), 0);
}
