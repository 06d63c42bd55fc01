//! A few clients, or one function, must not be able to take every slot.

use std::io::Write;

use crate::fixture::*;

const SLOT_COUNT: usize = 1024;
const BEHIND_PROXY: &str = "[clients]\ntrusted_proxies = '127.0.0.0/8'\n";

/// Starts an upload from `address` that sends one byte and stalls.
fn open_stalled_upload(gateway: &Gateway, address: &str, path: &str) -> Connection {
    let mut connection = gateway.connect();
    let forwarded_for = format!("X-Forwarded-For: {address}");
    connection.send_head(&format!("POST {path}"), &[&forwarded_for, "Content-Length: 100000"]);
    connection.write("a");
    connection
}

fn get_as_visitor(gateway: &Gateway, path: &str) -> TestResponse {
    gateway.send_request(&format!("GET {path}"), &["X-Forwarded-For: 198.51.100.1"])
}

fn count_refusals(gateway: &Gateway, reason: &str) -> u64 {
    let status = gateway.get_status();
    let refusals = status["refusals"].as_array().unwrap().iter();
    refusals
        .filter(|entry| entry["reason"] == reason)
        .map(|entry| entry["count"].as_u64().unwrap())
        .sum()
}

/// Fills the default slots with stalled uploads from `get_address(index)`, and checks that visitors
/// are served once the uploads have been stalled for a second.
fn assert_visitors_preempt_stalled_uploads(get_address: impl Fn(usize) -> String) {
    raise_descriptor_limit();
    let upstream = start_echo_upstream();
    let gateway = Gateway::start(&format!("{BEHIND_PROXY}{}", build_upstream_config(upstream, "")));
    let _uploads: Vec<_> = (0..SLOT_COUNT)
        .map(|index| open_stalled_upload(&gateway, &get_address(index), "/"))
        .collect();
    gateway.wait_for_slots(SLOT_COUNT as u64);

    wait_until("a visitor to be served", || get_as_visitor(&gateway, "/").status == 200);
    wait_until("the cancelled upload to be counted", || {
        count_refusals(&gateway, "request-timeout") == 1
    });
    assert_eq!(gateway.send_admin_request("/healthz").status, 200);
}

fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

/// A gateway with `slot_count` slots and an echo upstream.
fn start_small_gateway(slot_count: usize) -> Gateway {
    let function = build_upstream_config(start_echo_upstream(), "");
    Gateway::start(&format!("{BEHIND_PROXY}[limits]\nmax_in_flight = {slot_count}\n{function}"))
}

#[test]
fn stalled_uploads_from_200_addresses_yield_to_a_visitor() {
    assert_visitors_preempt_stalled_uploads(|index| format!("203.0.113.{}", index % 200));
}

#[test]
fn stalled_uploads_from_a_whole_ipv6_site_yield_to_a_visitor() {
    assert_visitors_preempt_stalled_uploads(|index| format!("2001:db8:1:{index:x}::1"));
}

#[test]
fn preempted_upload_gets_a_408_that_names_the_limit() {
    let gateway = start_small_gateway(1);
    let mut upload = open_stalled_upload(&gateway, "203.0.113.1", "/");
    gateway.wait_for_slots(1);
    wait_until("a visitor to be served", || get_as_visitor(&gateway, "/").status == 200);

    let response = upload.read_response();
    assert_eq!(response.get_problem_type(), "request-timeout");
    assert!(response.get_text().contains("stall time"), "{}", response.get_text());
}

#[test]
fn upload_that_trickles_yields_to_a_visitor() {
    let gateway = start_small_gateway(1);
    let upload = open_stalled_upload(&gateway, "203.0.113.1", "/");
    gateway.wait_for_slots(1);
    wait_until("a visitor to be served", || {
        upload.get_stream().write_all(b"a").unwrap();
        get_as_visitor(&gateway, "/").status == 200
    });
}

#[test]
fn response_that_is_not_read_yields_to_a_visitor() {
    let gateway = start_small_gateway(1);
    let mut download = gateway.connect();
    download.send_head("GET /zeros/100000", &["X-Forwarded-For: 203.0.113.1"]);
    let mut response = download.read_head();
    wait_until("a visitor to be served", || get_as_visitor(&gateway, "/").status == 200);
    assert!(
        download.read_body(&mut response).is_err(),
        "a cancelled response must not look complete"
    );
}

#[test]
fn stalled_upload_does_not_yield_to_its_own_client() {
    let gateway = start_small_gateway(1);
    let _upload = open_stalled_upload(&gateway, "198.51.100.1", "/");
    gateway.wait_for_slots(1);
    sleep_for_millis(1200);
    assert_eq!(get_as_visitor(&gateway, "/").get_problem_type(), "overloaded");
}

#[test]
fn request_that_waits_for_its_function_is_not_preempted() {
    let gateway =
        Gateway::start(&format!("[limits]\nmax_in_flight = 1\n{}", build_command_config("", "")));
    let _pending = gateway.open_pending_request(2, "/hold");
    sleep_for_millis(1200);
    assert_eq!(gateway.get("/").get_problem_type(), "overloaded");
}

/// The functions `hung`, which never becomes ready, and `app`, with 16 slots.
fn start_two_functions() -> Gateway {
    let hung = build_function_config("hung", "BOOT_TAKES = '600'", "routes = '/hung'");
    let app = build_upstream_config(start_echo_upstream(), "");
    Gateway::start(&format!("{BEHIND_PROXY}[limits]\nmax_in_flight = 16\n{hung}{app}"))
}

#[test]
fn hung_function_leaves_an_eighth_of_the_slots_to_the_others() {
    let gateway = start_two_functions();
    let _callers: Vec<_> = (0..14)
        .map(|index| open_stalled_upload(&gateway, &format!("203.0.113.{index}"), "/hung"))
        .collect();
    gateway.wait_for_slots(14);

    let response = get_as_visitor(&gateway, "/hung");
    assert_eq!(response.get_problem_type(), "overloaded");
    assert!(response.get_text().contains("one function = 14"), "{}", response.get_text());
    assert_eq!(get_as_visitor(&gateway, "/").status, 200);
}

#[test]
fn stalled_uploads_yield_within_their_functions_share() {
    let gateway = start_two_functions();
    let _uploads: Vec<_> = (0..14)
        .map(|index| open_stalled_upload(&gateway, &format!("203.0.113.{index}"), "/"))
        .collect();
    gateway.wait_for_slots(14);
    wait_until("a visitor to be served", || get_as_visitor(&gateway, "/").status == 200);
}

#[test]
fn flood_of_404s_is_paced_without_a_per_client_rate() {
    let function = build_function_config("app", "", "routes = '/app'");
    let gateway = Gateway::start(&format!("[limits]\nkey = 'function'\n{function}"));
    let mut connection = gateway.connect();
    let mut request_count = 0;
    // Two in a row, because a loaded machine can delay a single response.
    let mut is_delayed = || {
        let start = std::time::Instant::now();
        assert_eq!(connection.send_request("GET /missing", &[], b"").status, 404);
        request_count += 1;
        start.elapsed().as_millis() >= 250
    };
    wait_until("refusals to be delayed", || is_delayed() && is_delayed());
    assert_eq!(count_refusals(&gateway, "not-found"), request_count);
}
