//! The pacing and logging of floods of refused requests.

use std::io::Read;
use std::process::Stdio;
use std::time::{Duration, Instant};

use super::load::start_echo_gateway;
use crate::fixture::*;

#[test]
fn flood_is_delayed_on_any_connection_and_holds_no_slot() {
    let gateway = start_echo_gateway("limits = { rate_per_min = 1, max_in_flight = 1 }");
    run_in_parallel(50, |_| gateway.get("/"));
    let mut delayed: Vec<_> = (0..30).map(|_| gateway.connect()).collect();
    for connection in &mut delayed {
        connection.send_head("GET /", &[]);
    }
    assert_eq!(gateway.collect_status_codes(2, "GET /", &[], 1), [200]);

    let started_at = Instant::now();
    assert_eq!(gateway.get("/").status, 429);
    assert!(started_at.elapsed() >= Duration::from_millis(250));
    for connection in &mut delayed {
        assert_eq!(connection.read_response().status, 429);
    }
}

#[test]
fn refusals_over_the_log_rate_are_counted_in_a_summary_line() {
    let mut gateway = start_echo_gateway("limits.rate_per_min = 1\nclients.pace_floods = false");
    // Concurrent connections exceed the log rate even if each round trip is slow.
    assert_eq!(gateway.get("/").status, 200);
    run_in_parallel(50, |_| gateway.collect_status_codes(1, "GET /", &[], 40));
    gateway.terminate();
    let log = gateway.read_log();
    let parse_count = |line: &str| {
        let (_, count) = line.split_once("per second count=")?;
        count.parse::<usize>().ok()
    };
    let suppressed_count: usize = log.lines().filter_map(parse_count).sum();
    assert!(suppressed_count > 0);
    assert_eq!(suppressed_count + log.matches("INFO refused").count(), 2000);
}

#[test]
fn unread_access_log_blocks_no_request() {
    let function = build_upstream_config(start_echo_upstream(), "");
    let config = format!("access_log = '-'\nlimits.rate_per_min = 0{function}");
    let (mut reader, writer) = std::io::pipe().unwrap();
    let gateway = Gateway::start_in(&TestDirectory::new(), &config, |command| {
        command.stdout(Stdio::from(writer));
    });
    assert_eq!(gateway.collect_status_codes(1, "GET /", &[], 1000), [200; 1000]);
    let mut prefix = [0; 8];
    reader.read_exact(&mut prefix).unwrap();
    assert_eq!(&prefix, br#"{"time":"#);
}
