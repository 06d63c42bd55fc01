//! `busy_cpu`, `busy_timeout` and `busy_command`.

use super::*;

const BUSY_CONFIG: &str = "idle_timeout = '2s'\nstop_grace = '1s'";
const ROBOT_RULE: &str = "[[rule]]\nname = 'robots'\nmatch.user_agent = 'robot'\nwake = false";
/// Computes for as long as the file `work` exists, as an orphan in a new session.
const DETACHED_WORK: &str = "touch work; (setsid sh -c 'while [ -e work ]; do :; done' &)";
/// The same, in children that each run for a few milliseconds.
const SHORT_LIVED_WORK: &str = "touch work; while [ -e work ]; do seq 300000 > /dev/null; done &";

/// Asserts that `reason` keeps the function awake until the file `work` is removed.
#[track_caller]
fn assert_awake_until_work_ends(gateway: &Gateway, reason: &str) {
    wait_for_busy_reason(gateway, reason);
    // The duration is under test: it covers a second check.
    sleep_for_millis(2500);
    assert_eq!(get_function_status(gateway)["state"], "awake");
    std::fs::remove_file(gateway.get_path("work")).unwrap();
    gateway.wait_for_state("app", "asleep");
    assert_eq!(get_function_status(gateway)["busy"], Value::Null);
}

#[test]
fn work_in_any_descendant_postpones_the_idle_stop() {
    for work in [DETACHED_WORK, SHORT_LIVED_WORK] {
        let gateway = Gateway::start(&build_shell_config(work, BUSY_CONFIG));
        assert_eq!(gateway.get("/").status, 200);
        assert_awake_until_work_ends(&gateway, "busy_cpu");
    }
}

#[test]
fn work_of_an_adopted_daemon_postpones_the_idle_stop() {
    let backend = StartStopBackend::new();
    let launcher =
        format!("{SHORT_LIVED_WORK}\nPORT={} exec {} -S function.py", backend.port, *PYTHON);
    backend.directory.write("launcher", launcher);
    backend.directory.write("start", "setsid sh launcher &\necho $! > pid");
    start_externally(&backend);
    assert_awake_until_work_ends(&backend.start_gateway(BUSY_CONFIG), "busy_cpu");
}

#[test]
fn light_background_work_does_not_postpone_the_idle_stop() {
    let config = build_shell_config("while sleep 0.2; do :; done &", "idle_timeout = '2s'");
    let gateway = Gateway::start(&config);
    assert_eq!(gateway.get("/").status, 200);
    gateway.wait_for_state("app", "asleep");
    assert!(!gateway.read_log().contains("staying awake"));
}

#[test]
fn busy_cpu_of_zero_disables_the_check() {
    let config = build_shell_config(DETACHED_WORK, "idle_timeout = '500ms'\nbusy_cpu = 0");
    let gateway = Gateway::start(&config);
    assert_eq!(gateway.get("/").status, 200);
    gateway.wait_for_state("app", "asleep");
}

#[test]
fn busy_timeout_limits_the_postponement() {
    let config = build_shell_config(DETACHED_WORK, &format!("{BUSY_CONFIG}\nbusy_timeout = '1s'"));
    let gateway = Gateway::start(&config);
    assert_eq!(gateway.get("/").status, 200);
    gateway.wait_for_state("app", "asleep");
    gateway.wait_for_log("after busy_timeout=1s");
}

#[test]
fn expensive_no_wake_requests_do_not_keep_a_function_busy() {
    let gateway =
        Gateway::start(&build_command_config("", &format!("{BUSY_CONFIG}\n{ROBOT_RULE}")));
    assert_eq!(gateway.get("/").status, 200);
    let mut served_count = 0;
    wait_until("the idle stop", || {
        let status = gateway.send_request("GET /compute/0.2", &["User-Agent: robot"]).status;
        served_count += usize::from(status == 200);
        status == 503
    });
    assert!(served_count > 0);
    assert!(!gateway.read_log().contains("staying awake"));
}

#[test]
fn open_no_wake_tunnel_neither_hides_work_nor_keeps_the_function_awake() {
    let rule = "[[rule]]\nname = 'tabs'\nmatch.upgrade = true\nwake = false";
    let gateway =
        Gateway::start(&build_shell_config(DETACHED_WORK, &format!("{BUSY_CONFIG}\n{rule}")));
    assert_eq!(gateway.get("/").status, 200);
    let mut tunnel = gateway.connect();
    assert_eq!(tunnel.request_upgrade().status, 101);
    assert_awake_until_work_ends(&gateway, "busy_cpu");
}

#[test]
fn silent_no_wake_stream_neither_hides_work_nor_keeps_the_function_awake() {
    let config = format!("idle_timeout = '4s'\nstop_grace = '1s'\n{ROBOT_RULE}");
    let gateway = Gateway::start(&build_shell_config(DETACHED_WORK, &config));
    assert_eq!(gateway.get("/").status, 200);
    let mut stream = gateway.connect();
    stream.send_head("GET /stream/2/600", &["User-Agent: robot"]);
    assert_eq!(stream.read_head().status, 200);
    assert_awake_until_work_ends(&gateway, "busy_cpu");
}

#[test]
fn eviction_skips_a_busy_function() {
    let others = build_function_config("second", "", "") + &build_function_config("third", "", "");
    let config = format!("busy_cpu = 0.001{others}[wakes]\nmax_awake = 2\nmin_idle = '0s'");
    // Three processes get two clock ticks in the 150 ms of a check, even on a loaded machine.
    let gateway = Gateway::start(&build_shell_config(&[DETACHED_WORK; 3].join("\n"), &config));
    for path in ["/", "/function/second", "/function/third"] {
        assert_eq!(gateway.get(path).status, 200);
    }
    gateway.wait_for_state("second", "asleep");
    assert_eq!(get_function_status(&gateway)["busy"], "busy_cpu");
}

#[test]
fn busy_command_gets_the_port_and_is_not_limited_by_busy_timeout() {
    let config = "idle_timeout = '300ms'\nbusy_timeout = '1ms'\nbusy_command = ['grep', '-qx', '{port}', 'work']";
    let gateway = Gateway::start(&build_shell_config("echo $PORT > work", config));
    assert_eq!(gateway.get("/").status, 200);
    wait_for_busy_reason(&gateway, "busy_command");
    let (_, stdout, _) =
        gateway.run_wakegate(&format!("status --admin {}", gateway.get_admin_address()));
    assert!(stdout.contains("awake (busy_command)"), "{stdout}");
    assert_awake_until_work_ends(&gateway, "busy_command");
}

#[test]
fn failed_busy_command_is_logged_and_counts_as_not_busy() {
    for (argv, expected_error) in [
        ("['sleep', '600']", "`busy_command` timed out after 5s"),
        ("['sh', '-c', 'exit 3']", "`busy_command` failed with exit status: 3"),
        ("['no-such-check']", "cannot execute \"no-such-check\""),
    ] {
        let config = format!("idle_timeout = '200ms'\nbusy_command = {argv}");
        let gateway = Gateway::start(&build_command_config("", &config));
        assert_eq!(gateway.get("/").status, 200);
        gateway.wait_for_state("app", "asleep");
        gateway.wait_for_log("treating the function as not busy");
        gateway.wait_for_log(expected_error);
    }
}

#[test]
fn request_during_a_busy_check_is_served_by_the_same_instance() {
    let check = "echo check app 0 >> events; until [ -e checked ]; do sleep 0.05; done; exit 1";
    let config = format!("idle_timeout = '200ms'\nbusy_command = ['sh', '-c', '{check}']");
    let gateway = Gateway::start(&build_command_config("", &config));
    assert_eq!(gateway.get("/").status, 200);
    wait_until("the check", || !gateway.get_event_pids("check").is_empty());
    let pending_request = gateway.open_pending_request(1, "/hold");
    gateway.write("checked", "");
    assert_eq!(gateway.get("/sleep/0.5").status, 200);
    assert_eq!(gateway.get_start_count(), 1);
    drop(pending_request);
    gateway.wait_for_state("app", "asleep");
}

#[test]
fn invalid_check_settings_are_rejected() {
    let directory = TestDirectory::new();
    for (setting, expected_error) in [
        ("busy_cpu = -1", "at least 0, got -1"),
        ("busy_cpu = nan", "at least 0, got NaN"),
        ("busy_timeout = '0s'", "busy_timeout"),
        ("busy_command = []", "must have a program name"),
        ("ready_path = '/grpc.health.v1.Health/Check'", "requires protocol"),
    ] {
        directory.write("w.toml", build_command_config("", setting));
        let (exit_code, _, stderr) = directory.run_wakegate("check -c w.toml");
        assert_eq!(exit_code, 2, "{setting}");
        assert!(stderr.contains(expected_error), "{stderr}");
    }
}
