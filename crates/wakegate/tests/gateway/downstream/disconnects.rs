//! Clients that disconnect during a request.

use std::sync::mpsc;

use crate::fixture::forwarding::read_request_head;
use crate::fixture::*;

const REQUEST_COUNT: usize = 20;

/// Starts [`REQUEST_COUNT`] requests with `start_request`, and disconnects once `is_stage_reached`.
/// Asserts that their slots are then released.
fn disconnect_at_stage(
    gateway: &Gateway,
    start_request: impl Fn(&mut Connection),
    is_stage_reached: impl FnMut() -> bool,
) {
    let mut connections: Vec<_> = (0..REQUEST_COUNT).map(|_| gateway.connect()).collect();
    for connection in &mut connections {
        start_request(connection);
    }
    gateway.wait_for_slots(REQUEST_COUNT as u64);
    wait_until("the requests to reach the stage", is_stage_reached);
    drop(connections);
    gateway.wait_for_slots(0);
}

#[test]
fn disconnect_at_any_stage_releases_the_slot_and_lets_the_function_sleep() {
    let gateway = Gateway::start(&build_command_config("BOOT_TAKES = '1'", "idle_timeout = '1s'"));
    let has_all_events = |event| gateway.get_event_pids(event).len() == REQUEST_COUNT;

    disconnect_at_stage(&gateway, |connection| connection.send_head("GET /", &[]), || true);
    gateway.wait_for_state("app", "awake");

    let start_pending_request =
        |connection: &mut Connection| connection.send_head("GET /hold", &[]);
    disconnect_at_stage(&gateway, start_pending_request, || has_all_events("hold"));
    wait_until("the upstream connections to close", || has_all_events("closed"));

    let start_download = |connection: &mut Connection| {
        connection.send_head("GET /stream/1000/1", &[]);
        connection.read_head();
    };
    disconnect_at_stage(&gateway, start_download, || true);
    gateway.wait_for_state("app", "asleep");
    assert_eq!(gateway.get_start_count(), 1);
}

#[test]
fn disconnect_during_an_upload_releases_the_slot_and_closes_the_upstream_connection() {
    let (sender, receiver) = mpsc::channel();
    let upstream = start_scripted_upstream(move |_, mut connection| {
        read_request_head(&mut connection);
        connection.get_stream().set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        sender.send(connection).unwrap();
    });
    let gateway = Gateway::start(&build_upstream_config(upstream, ""));
    let start_upload = |connection: &mut Connection| {
        connection.send_head("POST /", &["Content-Length: 100"]);
        connection.write("part");
    };
    let mut upstream_connections = Vec::new();
    disconnect_at_stage(&gateway, start_upload, || {
        upstream_connections.extend(receiver.try_iter());
        upstream_connections.len() == REQUEST_COUNT
    });
    for connection in &mut upstream_connections {
        assert!(b"part".starts_with(&connection.read_until_closed()));
    }
}

#[test]
fn disconnect_is_detected_while_an_unread_body_waits_for_a_wake() {
    let gateway = Gateway::start(&build_command_config("BOOT_TAKES = '60'", ""));
    let mut connection = gateway.connect();
    connection.send_head("POST /", &["Content-Length: 100000"]);
    connection.write([0; 50_000]);
    gateway.wait_for_slots(1);
    drop(connection);
    gateway.wait_for_slots(0);
}
