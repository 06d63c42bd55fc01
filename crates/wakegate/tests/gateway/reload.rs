//! Config reloads.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::process::Signal;

use crate::fixture::*;

fn build_rate_limited_config(rate_per_min: u32) -> String {
    format!("[limits]\nrate_per_min = {rate_per_min}\nburst = 2\n{}", build_command_config("", ""))
}

fn build_access_log_config() -> String {
    format!("access_log = 'log'{}", build_upstream_config(start_echo_upstream(), ""))
}

fn get_first_warning(gateway: &Gateway) -> String {
    gateway.get_status()["warnings"][0].as_str().unwrap().into()
}

#[test]
fn reload_preserves_buckets_streams_and_instances_and_applies_a_new_rate() {
    let gateway = Gateway::start(&build_rate_limited_config(1));
    let mut stream = gateway.connect_as(2);
    stream.send_head("GET /stream/1000/0.05", &[]);
    stream.read_head();
    assert_eq!(gateway.collect_status_codes(1, "GET /", &[], 3), [200, 200, 429]);

    for _ in 0..5 {
        gateway.reload(&build_rate_limited_config(1));
    }
    assert!(gateway.get("/").get_retry_after() > 40);
    assert_eq!(gateway.get_usage("slots", "requests"), 1);

    gateway.reload(&build_rate_limited_config(2));
    assert!((15..=30).contains(&gateway.get("/").get_retry_after()), "the bucket was reset");
    gateway.reload(&build_rate_limited_config(100));
    wait_until("a token at the new rate", || {
        let response = gateway.get("/");
        assert!(response.status == 200 || response.get_retry_after() == 1);
        response.status == 200
    });
    assert!((0..30).all(|_| stream.read_chunk().unwrap().is_some()));
    assert_eq!(gateway.get_start_count(), 1);
}

#[test]
fn reloads_under_load_lose_no_request_and_add_no_token() {
    let upstream = start_echo_upstream();
    let build_config = |max_keys: usize| {
        let rule = "[[rule]]\nname = 'limited'\nmatch.path = '/limited'\nrate = '5/day'";
        let limits = format!(
            "[limits]\nrate_per_min = 0\nmax_keys = {max_keys}\n[clients]\npace_floods = false"
        );
        format!("{limits}{}{rule}", build_upstream_config(upstream, ""))
    };
    let gateway = Gateway::start(&build_config(10));
    let is_done = AtomicBool::new(false);
    assert_eq!(gateway.collect_status_codes(1, "GET /limited", &[], 5), [200; 5]);
    run_in_parallel(5, |thread_index| {
        if thread_index == 0 {
            for max_keys in 11..30 {
                gateway.reload(&build_config(max_keys));
            }
            is_done.store(true, Relaxed);
        }
        while !is_done.load(Relaxed) {
            assert_eq!(gateway.collect_status_codes(1, "GET /", &[], 5), [200; 5]);
            assert_eq!(gateway.get("/limited").status, 429);
        }
    });
}

#[test]
fn invalid_config_is_rejected_with_a_warning() {
    let gateway = Gateway::start(&build_upstream_config(start_echo_upstream(), ""));
    gateway.reload("[limitz]");
    assert_eq!(gateway.get("/").status, 200);
    assert!(get_first_warning(&gateway).contains("`limits`"));
}

#[test]
fn config_without_a_reachable_function_is_rejected() {
    let config = build_upstream_config(start_echo_upstream(), "");
    let gateway = Gateway::start(&config);
    let unreachable = config.replace("routes = '/'", "invoke = false");
    // The internal listener would only open after a restart.
    let internal_only = format!("internal_listen = '127.0.0.1:0'{unreachable}");
    let files = ["", "# comment\n\n", "[limits]\nburst = 5\n", &unreachable, &internal_only];
    for (index, file) in files.into_iter().enumerate() {
        gateway.write(&gateway.get_config_file_name(), file);
        gateway.process.send_signal(Signal::HUP);
        wait_until("the rejection", || gateway.read_log().matches("reload failed").count() > index);
        assert_eq!(gateway.get("/").status, 200, "{file:?}");
        assert!(get_first_warning(&gateway).contains("the previous config remains active"));
    }
}

#[test]
fn config_with_only_internal_functions_is_accepted_if_the_internal_listener_is_open() {
    let function = build_upstream_config(start_echo_upstream(), "");
    let config = format!("internal_listen = '127.0.0.1:0'{function}");
    let gateway = Gateway::start(&config);
    gateway.reload(&config.replace("routes = '/'", "invoke = false"));
    assert_eq!(gateway.get("/").status, 404);
}

#[test]
fn change_to_a_restart_only_setting_is_reported() {
    let function = build_upstream_config(start_echo_upstream(), "");
    let gateway = Gateway::start(&function);
    gateway.reload(&format!("workers = 7{function}"));
    let expected = serde_json::json!(["a change to workers needs a restart"]);
    assert_eq!(gateway.get_status()["warnings"], expected);
}

#[test]
fn changed_function_is_replaced_and_removed_function_completes_its_requests() {
    let other_function = build_function_config("other", "", "");
    let gateway = Gateway::start(&(build_command_config("", "") + &other_function));
    let replaced_pid = gateway.get("/").parse_json()["pid"].as_i64().unwrap() as i32;
    let mut slow_connection = gateway.connect();
    slow_connection.send_head("GET /function/other/sleep/1", &[]);
    wait_until("the slow request", || !gateway.get_event_pids("sleep").is_empty());

    gateway.reload(&build_command_config("CHANGED = '1'", ""));
    assert_eq!(gateway.get("/function/other").parse_json()["name"], "app");
    assert!(!is_alive(replaced_pid));
    let removed_pid = slow_connection.read_response().parse_json()["pid"].as_i64().unwrap() as i32;
    wait_until("the removed function to exit", || !is_alive(removed_pid));
}

#[test]
fn previous_function_keeps_its_instance_during_a_slow_adoption_probe() {
    let gateway = Gateway::start(&build_command_config("", ""));
    let initial_pid = gateway.get("/").parse_json()["pid"].as_i64().unwrap();
    let silent_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let config = format!(
        "{}[[function]]\nname = 'silent'\nupstream = 'http://{}'\nstart = ['true']\nstop = ['true']",
        build_command_config("CHANGED = '1'", ""),
        silent_listener.local_addr().unwrap()
    );

    std::thread::scope(|scope| {
        scope.spawn(|| gateway.reload(&config));
        // The reload is blocked until this probe is closed, or times out after 2 s.
        let _probe = silent_listener.accept().unwrap();
        let pids: BTreeSet<_> =
            (0..3).map(|_| gateway.get("/").parse_json()["pid"].as_i64().unwrap()).collect();
        assert_eq!(pids, BTreeSet::from([initial_pid]));
    });
    assert_ne!(gateway.get("/").parse_json()["pid"], initial_pid);
    assert_eq!(gateway.get_start_count(), 2);
}

#[test]
fn blocked_reload_does_not_delay_sigterm() {
    let mut gateway = Gateway::start(&build_command_config("", ""));
    let config_path = gateway.get_path(&gateway.get_config_file_name());
    std::fs::remove_file(&config_path).unwrap();
    assert!(Command::new("mkfifo").arg(&config_path).status().unwrap().success());
    gateway.process.send_signal(Signal::HUP);
    // This returns once the gateway has opened the FIFO, whose read then blocks.
    let _writer = std::fs::File::options().write(true).open(&config_path).unwrap();
    assert_eq!(gateway.terminate(), 0);
}

#[test]
fn reload_reopens_the_access_log() {
    let config = build_access_log_config();
    let gateway = Gateway::start(&config);
    gateway.get("/before");
    wait_until("the entry", || gateway.read("log").contains("/before"));
    std::fs::rename(gateway.get_path("log"), gateway.get_path("log.1")).unwrap();
    gateway.reload(&config);
    gateway.get("/after");
    wait_until("the entry in the new file", || gateway.read("log").contains("/after"));
}

#[test]
fn failed_reload_reopens_the_access_log() {
    let gateway = Gateway::start(&build_access_log_config());
    std::fs::rename(gateway.get_path("log"), gateway.get_path("log.1")).unwrap();
    gateway.reload("invalid");
    gateway.get("/after");
    wait_until("the entry in the new file", || gateway.read("log").contains("/after"));
}
