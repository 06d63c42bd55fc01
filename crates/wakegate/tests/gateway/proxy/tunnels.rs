//! Protocol upgrades, including WebSockets.

use std::io::Write;
use std::net::Shutdown;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use tokio_tungstenite::tungstenite::{Error, Message};

use crate::fixture::forwarding::*;
use crate::fixture::*;

const UPGRADE_RESPONSE: &str = "HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n";

fn wait_for_no_tunnels(gateway: &Gateway) {
    wait_until("the tunnel slot to be released", || gateway.get_usage("slots", "tunnels") == 0);
}

#[test]
fn rate_limited_upgrade_does_not_wake_the_function() {
    let limits = "[limits]\nrate_per_min = 1\nburst = 2";
    let gateway = Gateway::start(&format!("{limits}{}", build_command_config("", "")));
    gateway.collect_status_codes(2, "GET /..", &[], 2);
    assert_eq!(gateway.connect_as(2).request_upgrade().status, 429);
    assert_eq!(gateway.get_start_count(), 0);
}

#[test]
fn tunnel_holds_a_tunnel_slot_and_no_request_slot() {
    let limits = "max_tunnels = 1\nlimits.max_in_flight = 1";
    let gateway = Gateway::start(&format!("{limits}{}", build_command_config("", "")));
    let mut tunnel = gateway.connect();
    assert_eq!(tunnel.request_upgrade().get_header("upgrade"), Some("echo"));
    assert_eq!(gateway.connect_as(3).request_upgrade().get_problem_type(), "overloaded");
    assert_eq!(gateway.get("/").status, 200);
    drop(tunnel);
    wait_for_no_tunnels(&gateway);
}

#[test]
fn tunnel_keeps_the_function_awake() {
    let control_config = build_function_config("control", "", "idle_timeout = '600ms'");
    let app_config = build_command_config("", "idle_timeout = '200ms'");
    let gateway = Gateway::start(&format!("{control_config}{app_config}"));
    let mut tunnel = gateway.connect();
    assert_eq!(tunnel.request_upgrade().status, 101);
    // The control function's idle timeout starts later and is longer.
    assert_eq!(gateway.get("/function/control").parse_json()["name"], "control");
    gateway.wait_for_state("control", "asleep");
    assert!(tunnel.is_echoing());
    drop(tunnel);
    gateway.wait_for_state("app", "asleep");
}

#[test]
fn declined_upgrade_releases_its_tunnel_slot() {
    let function_config = build_upstream_config(start_echo_upstream(), "");
    let gateway = Gateway::start(&format!("max_tunnels = 1{function_config}"));
    for _ in 0..3 {
        assert_eq!(gateway.connect().request_upgrade().parse_json()["headers"]["upgrade"], "echo");
    }
}

#[test]
fn h2c_upgrade_is_not_forwarded() {
    let gateway = Gateway::start(&build_upstream_config(start_echo_upstream(), ""));
    let headers = ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AA"];
    let response = gateway.send_request("GET /", &headers);
    assert_eq!(response.status, 200);
    assert!(response.parse_json()["headers"]["upgrade"].is_null());
}

#[test]
fn tunnel_forwards_data_after_a_half_close() {
    let upstream = start_scripted_upstream(|_, mut connection| {
        read_request_head(&mut connection);
        connection.write(UPGRADE_RESPONSE);
        connection.read_until_closed();
        connection.write("done");
    });
    let gateway = Gateway::start(&build_upstream_config(upstream, ""));
    let mut tunnel = gateway.connect();
    tunnel.request_upgrade();
    tunnel.get_stream().shutdown(Shutdown::Write).unwrap();
    assert_eq!(tunnel.read_until_closed(), b"done");
}

#[test]
fn client_reset_closes_a_tunnel_whose_upstream_is_not_reading() {
    // The channel keeps the upstream's connection open until the test ends.
    let (connection_sender, _connection_receiver) = std::sync::mpsc::channel();
    let upstream = start_scripted_upstream(move |_, mut connection| {
        read_request_head(&mut connection);
        connection.write(UPGRADE_RESPONSE);
        connection_sender.send(connection).unwrap();
    });
    let gateway = Gateway::start(&build_upstream_config(upstream, ""));
    let mut tunnel = gateway.connect();
    assert_eq!(tunnel.request_upgrade().status, 101);
    let mut stream = tunnel.get_stream();
    stream.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
    while stream.write(&[0; 65_536]).is_ok() {}
    socket2::SockRef::from(stream).set_linger(Some(Duration::ZERO)).unwrap();
    drop(tunnel);
    wait_for_no_tunnels(&gateway);
}

#[tokio::test(flavor = "multi_thread")]
async fn websockets_are_limited_by_max_tunnels_and_not_by_max_body_bytes() {
    let (listener, upstream) = bind_listener().await;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (sink, messages) = tokio_tungstenite::accept_async(stream).await.unwrap().split();
            tokio::spawn(messages.forward(sink));
        }
    });
    let limits = "max_tunnels = 1\nlimits.max_body_bytes = 10";
    let gateway = Gateway::start(&format!("{limits}{}", build_upstream_config(upstream, "")));
    let open_websocket = async || {
        let stream = tokio::net::TcpStream::connect(gateway.address).await.unwrap();
        tokio_tungstenite::client_async("ws://app.test/", stream).await
    };
    let (mut websocket, _) = open_websocket().await.unwrap();
    for message in [Message::text("hello"), Message::binary(vec![1; 1 << 20])] {
        websocket.send(message.clone()).await.unwrap();
        assert_eq!(websocket.next().await.unwrap().unwrap(), message);
    }
    assert!(
        matches!(open_websocket().await, Err(Error::Http(response)) if response.status() == 503)
    );
    drop(websocket);
    wait_for_no_tunnels(&gateway);
    assert!(open_websocket().await.is_ok());
}
