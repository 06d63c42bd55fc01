//! Leases on `start`/`stop` backends that several gateways share through Redis.

use rustix::process::Signal;

use crate::fixture::*;

fn get_stop_count(backend: &StartStopBackend) -> usize {
    backend.directory.get_event_pids("stop").len()
}

/// Starts two gateways that share `backend` through `redis`, with a short `idle_timeout`.
fn start_gateway_pair(backend: &StartStopBackend, redis: &Redis) -> [Gateway; 2] {
    [(); 2].map(|()| {
        backend.start_gateway(&format!("idle_timeout = '300ms'{}", redis.build_store_config("")))
    })
}

#[test]
#[ignore = "needs redis-server"]
fn shared_backend_starts_once_and_stops_after_the_last_lease() {
    let backend = StartStopBackend::new();
    let redis = Redis::start();
    let gateways = start_gateway_pair(&backend, &redis);
    assert_eq!(run_in_parallel(10, |index| gateways[index % 2].get("/").status), [200; 10]);
    let pending_request = gateways[1].open_pending_request(1, "/hold");
    gateways[0].wait_for_state("app", "asleep");
    assert_eq!(backend.directory.get_start_count(), 1);
    assert_eq!(get_stop_count(&backend), 0);

    drop(pending_request);
    wait_until("the stop command", || get_stop_count(&backend) > 0);
    assert_eq!(gateways[0].get("/").status, 200);
    assert_eq!(backend.directory.get_start_count(), 2);
}

#[test]
#[ignore = "needs redis-server"]
fn lease_of_a_killed_gateway_expires() {
    let backend = StartStopBackend::new();
    let redis = Redis::start();
    let [surviving_gateway, mut killed_gateway] = start_gateway_pair(&backend, &redis);
    let _pending = killed_gateway.open_pending_request(1, "/hold");
    surviving_gateway.get("/");
    killed_gateway.process.kill();
    surviving_gateway.wait_for_state("app", "asleep");
    assert_eq!(get_stop_count(&backend), 0);
    wait_until("the stop command", || get_stop_count(&backend) == 1);
}

#[test]
#[ignore = "needs redis-server"]
fn stop_does_not_run_while_the_store_is_down() {
    let backend = StartStopBackend::new();
    let mut redis = Redis::start();
    let gateways = start_gateway_pair(&backend, &redis);
    let pending_request = gateways[0].open_pending_request(1, "/hold");
    redis.process.kill();
    drop(pending_request);
    // The duration is under test: it covers `idle_timeout` and one retry of the deferred stop.
    sleep_for_millis(1500);
    assert_eq!(get_stop_count(&backend), 0);
    let _redis = Redis::start_on(redis.port, "");
    wait_until("the stop command", || get_stop_count(&backend) == 1);
}

#[test]
#[ignore = "needs redis-server"]
fn sigterm_cancels_a_stop_that_waits_for_an_unresponsive_store() {
    let backend = StartStopBackend::new();
    let redis = Redis::start();
    let mut gateway = backend.start_gateway(&format!(
        "idle_timeout = '10ms'\nbusy_cpu = 0{}",
        redis.build_store_config("")
    ));
    let pending_request = gateway.open_pending_request(1, "/hold");
    redis.process.send_signal(Signal::STOP);
    drop(pending_request);
    gateway.wait_for_state("app", "stopping");
    assert_eq!(gateway.terminate(), 0);
    assert_eq!(gateway.get_event_pids("stop").len(), 0);
}

#[test]
#[ignore = "needs redis-server"]
fn client_without_wake_budget_evicts_no_function_for_a_shared_backend() {
    let backend = StartStopBackend::new();
    let redis = Redis::start();
    let wakes_config = "[wakes]\nper_client = '1/day'\nmax_awake = 1\nmin_idle = '0s'";
    let gateway = backend.start_gateway(&format!(
        "{}{wakes_config}{}",
        build_function_config("other", "", ""),
        redis.build_store_config("")
    ));
    assert_eq!(gateway.get("/function/other").status, 200);
    assert_eq!(gateway.get("/").get_problem_type(), "wake-budget");
    assert!(gateway.get_event_pids("term").is_empty());
}

#[test]
#[ignore = "needs redis-server"]
fn functions_with_the_same_backend_share_its_leases() {
    let backend = StartStopBackend::new();
    let redis = Redis::start();
    let alias_config =
        backend.build_config("").replace("'app'", "'alias'").replace("'/'", "'/hold'");
    let extra_config =
        format!("idle_timeout = '300ms'{alias_config}{}", redis.build_store_config(""));
    let gateways = [(); 2].map(|()| backend.start_gateway(&extra_config));
    let _pending = gateways[0].open_pending_request(1, "/hold");
    assert_eq!(gateways[1].get("/").status, 200);
    gateways[1].wait_for_state("app", "asleep");
    assert_eq!(get_stop_count(&backend), 0);
}

#[test]
#[ignore = "needs redis-server"]
fn lease_applies_if_either_the_function_name_or_the_start_command_matches() {
    for (original, replacement) in [("'app'", "'renamed'"), ("'start']", "'./start']")] {
        let backend = StartStopBackend::new();
        let redis = Redis::start();
        let config = backend
            .build_config(&format!("idle_timeout = '300ms'{}", redis.build_store_config("")));
        let idle_gateway = Gateway::start_in(&backend.directory, &config, |_| {});
        let busy_gateway =
            Gateway::start_in(&backend.directory, &config.replace(original, replacement), |_| {});
        let pending_request = busy_gateway.open_pending_request(1, "/hold");
        assert_eq!(idle_gateway.get("/").status, 200);
        idle_gateway.wait_for_state("app", "asleep");
        assert_eq!(get_stop_count(&backend), 0);
        drop(pending_request);
        wait_until("the stop command", || get_stop_count(&backend) > 0);
    }
}

#[test]
#[ignore = "needs redis-server"]
fn replaced_backend_stops_after_every_gateway_has_reloaded() {
    let old_backend = StartStopBackend::new();
    let new_backend = StartStopBackend::new();
    let redis = Redis::start();
    let gateways = [(); 2].map(|()| old_backend.start_gateway(&redis.build_store_config("")));
    for gateway in &gateways {
        assert_eq!(gateway.get("/").status, 200);
    }
    let new_config = new_backend.build_config(&format!(
        "dir = {:?}{}",
        new_backend.directory.get_root(),
        redis.build_store_config("")
    ));

    gateways[0].reload(&new_config);
    assert_eq!(gateways[0].get("/").status, 200);
    assert_eq!(new_backend.directory.get_start_count(), 1);
    assert_eq!(get_stop_count(&old_backend), 0);
    gateways[1].reload(&new_config);
    wait_until("the stop command", || get_stop_count(&old_backend) > 0);
    assert_eq!(get_stop_count(&new_backend), 0);
}
