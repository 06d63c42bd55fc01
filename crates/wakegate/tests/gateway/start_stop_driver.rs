//! The lifecycle of a function that has `start` and `stop` commands.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use crate::fixture::*;

/// A budget of one wake per client, and the function `other` on which to spend it.
fn build_budget_config(redis: &Redis) -> String {
    format!(
        "{}[wakes]\nper_client = '1/day'\n[limits]\nrate_per_min = 0\n\
         [clients]\npace_floods = false{}",
        build_function_config("other", "", ""),
        redis.build_store_config("")
    )
}

#[test]
fn backend_is_left_running_at_shutdown_and_adopted_by_the_next_gateway() {
    let backend = StartStopBackend::new();
    let mut first_gateway = backend.start_gateway("");
    assert_eq!(first_gateway.get_start_count(), 0);
    assert_eq!(first_gateway.get("/").status, 200);
    assert_eq!(first_gateway.terminate(), 0);
    assert!(is_alive(first_gateway.get_event_pids("start")[0]));
    assert!(first_gateway.get_event_pids("stop").is_empty());

    let no_wake_rule = "[[rule]]\nname = 'health'\nmatch.path = '/health'\nwake = false";
    let gateway = backend.start_gateway(&format!("idle_timeout = '2s'\n{no_wake_rule}"));
    assert_eq!(gateway.get("/health").status, 200);
    gateway.wait_for_state("app", "asleep");
    assert_eq!(gateway.get_start_count(), 1);
    assert_eq!(gateway.get_event_pids("stop").len(), 1);
    assert_eq!(gateway.get("/").status, 200);
    assert_eq!(gateway.get_start_count(), 2);
}

#[test]
fn externally_killed_backend_is_restarted() {
    let backend = StartStopBackend::new();
    let gateway = backend.start_gateway("");
    gateway.get("/");
    backend.kill_processes();
    assert_eq!(gateway.get("/").status, 200);
    assert_eq!(gateway.get_start_count(), 2);
}

#[test]
fn failing_and_hanging_commands_are_reported_and_the_function_recovers() {
    let backend = StartStopBackend::new();
    let gateway =
        backend.start_gateway("wake_timeout = '3s'\nidle_timeout = '300ms'\nstop_grace = '0s'");
    gateway.write("broken", "echo no such container >&2; exit 7");
    assert_eq!(gateway.get("/").get_problem_type(), "wake-failed");
    gateway.wait_for_log("`start` failed with exit status: 7: no such container");
    gateway.wait_for_log("`stop` failed with exit status: 7");
    gateway.wait_for_state("app", "asleep");

    gateway.write("broken", "echo hung app $$ >> events; echo still pulling; exec sleep 600");
    assert_eq!(gateway.get("/").get_problem_type(), "wake-failed");
    gateway.wait_for_log("`stop` timed out after 5s and was killed: still pulling");
    wait_until("both to be killed", || !gateway.get_event_pids("hung").into_iter().any(is_alive));
    std::fs::remove_file(gateway.get_path("broken")).unwrap();
    assert_eq!(gateway.get("/").status, 200);
}

#[test]
fn start_that_fails_after_a_flood_of_output_is_reported_with_its_last_line() {
    let backend = StartStopBackend::new();
    let gateway = backend.start_gateway("");
    gateway.write("output", format!("{}\n", "a".repeat(999)).repeat(3000) + "no such container\n");
    gateway.write("broken", "rm broken; cat output; exit 7");
    assert_eq!(gateway.get("/").get_problem_type(), "wake-failed");
    gateway.wait_for_log("`start` failed with exit status: 7: no such container");
}

#[test]
fn renamed_function_keeps_its_backend_until_both_versions_are_idle() {
    let backend = StartStopBackend::new();
    let gateway = backend.start_gateway("");
    let request_before_reload = gateway.open_pending_request(1, "/hold");
    gateway.reload(&backend.build_config("idle_timeout = '1s'").replace("'app'", "'renamed'"));
    let request_after_reload = gateway.open_pending_request(1, "/hold");
    drop(request_before_reload);
    gateway.wait_for_log("the config has changed");
    assert_eq!(gateway.get("/").status, 200);
    assert_eq!(gateway.get_start_count(), 1);
    assert!(gateway.get_event_pids("stop").is_empty());

    drop(request_after_reload);
    wait_until("the stop", || gateway.get_event_pids("stop").len() == 1);
}

#[test]
fn backend_whose_start_has_changed_is_stopped_with_its_previous_stop() {
    let backend = StartStopBackend::new();
    let gateway = backend.start_gateway("");
    gateway.get("/");
    gateway.reload(&backend.build_config("").replace("'sh'", "'true'"));
    wait_until("the backend to exit", || !is_alive(gateway.get_event_pids("start")[0]));
}

#[test]
fn backend_survives_an_env_change_and_is_stopped_after_an_address_change() {
    let backend = StartStopBackend::new();
    let gateway = backend.start_gateway("");
    gateway.get("/");
    gateway.reload(&backend.build_config("env.A = 'b'"));
    assert_eq!(gateway.get("/").status, 200);
    assert_eq!(gateway.get_start_count(), 1);

    let new_port = find_free_port().to_string();
    gateway.reload(&backend.build_config("").replace(&backend.port.to_string(), &new_port));
    wait_until("the stop", || gateway.get_event_pids("stop").len() == 1);
}

#[test]
#[ignore = "needs redis-server"]
fn wake_budget_refusals_reach_neither_the_upstream_nor_the_store_on_any_worker() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let connection_count = Arc::new(AtomicUsize::new(0));
    let counter = connection_count.clone();
    std::thread::spawn(move || {
        for _connection in listener.incoming() {
            counter.fetch_add(1, SeqCst);
        }
    });
    let redis = Redis::start();
    let function = build_upstream_config(address, "start = ['true']\nstop = ['true']");
    let config = format!("workers = 2{function}{}", build_budget_config(&redis));
    // The second node learns only from the store that the budget is exhausted.
    let gateways = [(); 2].map(|()| Gateway::start(&config));
    assert_eq!(gateways[0].get("/function/other").status, 200);
    let adoption_probe_count = connection_count.load(SeqCst);
    redis.run_command::<()>("CONFIG RESETSTAT");

    let started_at = Instant::now();
    for gateway in &gateways {
        for worker_index in [1, 0] {
            let mut connection = gateway.connect_to_worker(worker_index);
            for _ in 0..100 {
                let response = connection.send_request("GET /", &[], b"");
                assert_eq!(response.get_problem_type(), "wake-budget");
            }
        }
    }
    assert_eq!(connection_count.load(SeqCst), adoption_probe_count);
    let stats: String = redis.run_command("INFO commandstats");
    let (_, suffix) = stats.split_once("cmdstat_evalsha:calls=").unwrap();
    let script_count: u128 = suffix.split(',').next().unwrap().parse().unwrap();
    // Each node runs one script per lease query and one per health check.
    let max_script_count = 12 + 2 * started_at.elapsed().as_millis() / 250;
    assert!(script_count <= max_script_count, "400 refusals ran {script_count} scripts");
}

#[test]
#[ignore = "needs redis-server"]
fn backend_that_another_node_runs_is_adopted_without_a_budget_on_any_worker() {
    let redis = Redis::start();
    let backend = StartStopBackend::new();
    let config = format!("workers = 2{}{}", backend.build_config(""), build_budget_config(&redis));
    let gateways = [(); 3].map(|()| Gateway::start_in(&backend.directory, &config, |_| {}));
    assert_eq!(gateways[0].get("/").status, 200);

    for (worker_index, gateway) in gateways[1..].iter().enumerate() {
        assert_eq!(gateway.get("/function/other").get_problem_type(), "wake-budget");
        let response = gateway.connect_to_worker(worker_index).send_request("GET /", &[], b"");
        assert_eq!(response.status, 200);
    }
    assert_eq!(backend.directory.get_start_count(), 1);
}
