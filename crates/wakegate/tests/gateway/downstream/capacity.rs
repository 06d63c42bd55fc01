//! The connection limits, eviction, and the descriptor budget.

use std::io::{Read, Write};

use super::load::*;
use super::raw_http2::*;
use crate::fixture::forwarding::*;
use crate::fixture::*;

const DENY_RULE: &str = "[[rule]]\nname = 'r'\nmatch.path = '/denied'\ndeny = true\n";

/// An upstream that answers `/`, holds `/hold` without a response, and echoes after an upgrade on
/// `/tunnel`.
fn build_holding_upstream_config() -> String {
    let upstream = start_scripted_upstream(|_, mut connection| {
        while let Some(request_line) = read_request_head(&mut connection) {
            if request_line.contains("/tunnel") {
                connection.write("HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n");
                let _ = std::io::copy(&mut connection.get_stream(), &mut connection.get_stream());
            } else if request_line.contains("/hold") {
                let _ = connection.get_reader().read(&mut [0]);
            } else {
                connection.write(OK_RESPONSE);
            }
        }
    });
    build_upstream_config(upstream, "")
}

fn open_tunnel(connection: &mut Connection) -> TestResponse {
    connection.send_request("GET /tunnel", &["Connection: upgrade", "Upgrade: echo"], b"")
}

/// Opens more connections than 256 descriptors allow, from seven addresses, with `open_connection`.
/// Asserts that a visitor is served, and that a tunnel and an admitted request survive.
#[track_caller]
fn assert_connections_are_evicted<T>(open_connection: impl Fn(&Gateway, u8) -> T) {
    let config = format!("{DENY_RULE}{}", build_holding_upstream_config());
    let gateway = start_gateway_with_descriptor_limit(256, &config);
    let mut tunnel = gateway.connect_as(2);
    assert_eq!(open_tunnel(&mut tunnel).status, 101);
    let mut admitted = RawHttp2Client::connect(&gateway, 2, 0);
    admitted.send(&encode_requests(1, END_STREAM, &encode_head("GET", "/hold")));
    gateway.wait_for_slots(1);

    let _load: Vec<_> =
        (2..9).cycle().take(400).map(|client| open_connection(&gateway, client)).collect();
    assert_visitor_is_served(&gateway);
    assert!(tunnel.is_echoing());
    assert!(admitted.synchronize());
}

#[test]
fn silent_connections_are_evicted() {
    assert_connections_are_evicted(Gateway::connect_as);
}

#[test]
fn zero_window_connections_with_an_unread_refusal_are_evicted() {
    assert_connections_are_evicted(|gateway, client| {
        let mut client = RawHttp2Client::connect(gateway, client, 0);
        client.send(&encode_requests(1, END_STREAM, &encode_head("GET", "/denied")));
        client
    });
}

#[test]
fn zero_window_connections_with_a_completed_request_are_evicted() {
    assert_connections_are_evicted(|gateway, client| {
        let mut client = RawHttp2Client::connect(gateway, client, 0);
        client.send(&encode_requests(1, END_STREAM, &encode_head("GET", "/")));
        client.read_frame_of_type(&[HEADERS]).unwrap();
        client
    });
}

#[test]
fn connections_with_tarpitted_refusals_are_evicted() {
    assert_connections_are_evicted(|gateway, client| {
        let connection = gateway.connect_as(client);
        let requests = "GET /denied HTTP/1.1\r\nHost: a\r\n\r\n".repeat(200);
        let _ = connection.get_stream().write_all(requests.as_bytes());
        connection
    });
}

#[test]
fn lingering_connections_are_evicted() {
    assert_connections_are_evicted(|gateway, client| {
        let connection = gateway.connect_as(client);
        let request = b"POST /denied HTTP/1.1\r\nHost: a\r\nContent-Length: 1000\r\n\r\n";
        let _ = connection.get_stream().write_all(request);
        connection
    });
}

#[test]
fn heavy_client_is_evicted_before_an_older_idle_connection() {
    let gateway = start_gateway_with_descriptor_limit(256, &build_holding_upstream_config());
    let mut idle = gateway.connect_as(3);
    assert_eq!(idle.send_request("GET /", &[], b"").status, 200);
    let mut load: Vec<_> = (0..400).map(|_| gateway.connect_as(2)).collect();
    assert_eq!(load[0].read_until_closed(), b"");
    assert_visitor_is_served(&gateway);
    assert_eq!(idle.send_request("GET /", &[], b"").status, 200);
}

#[test]
fn public_connections_do_not_evict_an_admin_connection() {
    let gateway = start_gateway_with_descriptor_limit(256, &build_holding_upstream_config());
    let mut admin = Connection::open(gateway.get_admin_address(), 1);
    let _load: Vec<_> =
        (2..202).cycle().take(400).map(|client| gateway.connect_as(client)).collect();
    assert_visitor_is_served(&gateway);
    assert_eq!(admin.send_request("GET /healthz", &["Host: localhost"], b"").status, 200);
}

#[test]
fn tunnels_beyond_the_descriptor_budget_are_refused_as_overloaded() {
    let gateway = start_gateway_with_descriptor_limit(1024, &build_holding_upstream_config());
    let mut tunnels = Vec::new();
    for client in (2..202).cycle().take(502) {
        let mut connection = gateway.connect_as(client);
        let response = open_tunnel(&mut connection);
        if response.status == 101 {
            tunnels.push(connection);
        } else {
            assert_eq!(response.get_problem_type(), "overloaded");
        }
    }
    assert_eq!(find_by_name(&gateway.get_status()["slots"], "tunnels")["limit"], tunnels.len());
    assert_visitor_is_served(&gateway);
}

#[test]
fn requests_beyond_the_descriptor_budget_are_refused_as_overloaded() {
    let config = format!("clients.exempt = '127.0.0.2'{}", build_holding_upstream_config());
    let gateway = start_gateway_with_descriptor_limit(256, &config);
    let mut clients = [(); 3].map(|()| RawHttp2Client::connect(&gateway, 2, 0));
    for client in &mut clients {
        client.send(&encode_requests(100, END_STREAM, &encode_head("GET", "/hold")));
        assert!(client.synchronize());
    }
    let slots = find_by_name(&gateway.get_status()["slots"], "requests");
    gateway.wait_for_slots(slots["limit"].as_u64().unwrap());
    assert_eq!(gateway.get("/").get_problem_type(), "overloaded");
    assert!(!gateway.read_log().contains("bad-gateway"));
}

#[test]
fn low_descriptor_limit_does_not_reduce_the_shares_of_one_client() {
    let gateway = start_gateway_with_descriptor_limit(1024, &build_holding_upstream_config());
    let mut tunnels: Vec<_> = (0..100).map(|_| gateway.connect_as(2)).collect();
    for tunnel in &mut tunnels {
        assert_eq!(open_tunnel(tunnel).status, 101);
    }
    let mut client = RawHttp2Client::connect(&gateway, 2, 0);
    client.send(&encode_requests(128, END_STREAM, &encode_head("GET", "/hold")));
    gateway.wait_for_slots(128);
    assert_visitor_is_served(&gateway);
}

#[test]
fn default_slots_are_all_usable_with_4096_descriptors() {
    let config = format!("clients.exempt = '127.0.0.0/8'{}", build_holding_upstream_config());
    let gateway = start_gateway_with_descriptor_limit(4096, &config);
    let mut connections: Vec<_> = (0..3000).map(|_| gateway.connect_as(2)).collect();
    for count in 1..=1023 {
        let mut connection = gateway.connect_as(3);
        connection.send_head("GET /hold", &[]);
        connections.push(connection);
        // Keeps the upstream's listen backlog from overflowing.
        if count % 93 == 0 {
            gateway.wait_for_slots(count);
        }
    }
    assert_visitor_is_served(&gateway);
    assert_eq!(gateway.get_usage("slots", "requests"), 1023);
}

#[test]
fn client_has_a_connection_limit_and_a_trusted_proxy_has_none() {
    let gateway =
        start_echo_gateway("[clients]\nmax_connections = 2\ntrusted_proxies = '127.0.0.3'");
    let mut connections = [2, 2, 3, 3, 3, 4].map(|client| gateway.connect_as(client));
    for connection in &mut connections {
        assert_eq!(connection.send_request("GET /", &[], b"").status, 200);
    }
    let mut excess = gateway.connect_as(2);
    let _ = excess.get_stream().write_all(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n");
    assert_eq!(excess.read_until_closed(), b"");
}
