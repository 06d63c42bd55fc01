//! `stop` commands that fail, return early or are deferred, and instances that a reload replaces.

use super::*;

#[test]
fn failed_stop_is_retried() {
    for adopt_config in ["", "adopt = false"] {
        let backend = StartStopBackend::new();
        let gateway = backend.start_gateway(&format!("idle_timeout = '1s'\n{adopt_config}"));
        let pending_request = gateway.open_pending_request(1, "/hold");
        gateway.write("broken", "rm broken; exit 1");
        drop(pending_request);
        gateway.wait_for_state("app", "asleep");
        assert_eq!(get_stop_count(&gateway), 1);
    }
}

#[test]
fn request_is_not_sent_to_a_backend_that_outlasts_its_stop() {
    let backend = StartStopBackend::new();
    backend
        .directory
        .write("stop", "pid=$(cat pid); (sleep 2; kill -9 $pid) &\necho stop app 0 >> events");
    let gateway = backend.start_gateway("idle_timeout = '500ms'");
    let first_pid = gateway.get("/").parse_json()["pid"].clone();
    wait_until("the stop", || get_stop_count(&gateway) == 1);
    assert_ne!(gateway.get("/").parse_json()["pid"], first_pid);
}

#[test]
fn wait_for_a_backend_that_never_exits_is_bounded() {
    let backend = StartStopBackend::new();
    backend.directory.write("stop", "");
    let gateway = backend.start_gateway("idle_timeout = '200ms'\nstop_grace = '0s'");
    assert_eq!(gateway.get("/").status, 200);
    gateway.wait_for_log("the backend still responds 5s after `stop`");
}

#[test]
#[ignore = "needs redis-server"]
fn deferred_stop_does_not_wait_for_another_idle_timeout() {
    let backend = StartStopBackend::new();
    let mut redis = Redis::start();
    let gateway =
        backend.start_gateway(&format!("idle_timeout = '22s'{}", redis.build_store_config("")));
    assert_eq!(gateway.get("/").status, 200);
    // The store is down when the stop is due. A second `idle_timeout` exceeds `TEST_TIMEOUT`.
    sleep_for_millis(21_500);
    redis.process.kill();
    sleep_for_millis(1000);
    let _redis = Redis::start_on(redis.port, "");
    wait_until("the stop", || get_stop_count(&gateway) == 1);
}

#[test]
fn reload_cancels_a_hung_start_and_moves_its_waiters_to_the_replacement() {
    let gateway = Gateway::start(&build_command_config("BOOT_TAKES = '600'", ""));
    let mut connection = gateway.connect();
    connection.send_head("GET /", &[]);
    wait_until("the start", || gateway.get_start_count() == 1);
    gateway.reload(&build_command_config("", ""));
    assert_eq!(gateway.get("/").status, 200);
    assert_eq!(connection.read_response().status, 200);
    assert!(!is_alive(gateway.get_event_pids("start")[0]));
}

#[test]
fn stream_keeps_a_replaced_instance_only_for_the_shutdown_timeout() {
    let build_config = |env| format!("timeouts.shutdown = '1s'{}", build_command_config(env, ""));
    let gateway = Gateway::start(&build_config(""));
    let _pending_request = gateway.open_pending_request(1, "/hold");
    gateway.reload(&build_config("CHANGED = '1'"));
    wait_until("the old version to exit", || !is_alive(gateway.get_event_pids("start")[0]));
}
