//! The lifecycle of a function that has a `command`.

use rustix::process::Signal;

use crate::fixture::*;

/// The function `app`, as a shell that runs `function.py` and a second process, `helper`.
fn build_wrapper_config(env: &str, extra_config: &str) -> String {
    let command = format!(
        "['sh', '-c', '{} -S function.py & sh -c \"echo helper app \\$\\$ >> events; exec sleep 600\" & wait']",
        *PYTHON
    );
    format!(
        "[[function]]\nname = 'app'\nroutes = '/'\ncommand = {command}\nenv = {{ {env} }}\n{extra_config}"
    )
}

/// Wakes a function from [`build_wrapper_config`], and returns the pids of its server and helper.
fn wake_wrapper(gateway: &Gateway) -> [i32; 2] {
    assert_eq!(gateway.get("/").status, 200);
    wait_until("the helper to start", || !gateway.get_event_pids("helper").is_empty());
    [gateway.get_event_pids("start")[0], gateway.get_event_pids("helper")[0]]
}

#[test]
fn readme_quick_start_wakes_serves_refuses_and_sleeps() {
    let directory = TestDirectory::new();
    let flags =
        "--listen 127.0.0.1:0 --admin 127.0.0.1:0 --rate-per-min 60 --burst 3 --idle-timeout 300ms";
    let mut command = directory.build_command(&format!("run {flags} --"));
    command.args([&PYTHON, "-m", "http.server", "--bind", "127.0.0.1", "{port}"]);
    let gateway = Gateway::launch(&directory, "run".into(), command);
    assert!(gateway.read_log().contains("60/min per client, burst 3"));
    assert!(gateway.get("/").get_text().contains("function.py"));
    assert!(gateway.collect_status_codes(1, "GET /", &[], 12).contains(&429));
    gateway.wait_for_state("app", "asleep");
}

#[test]
fn concurrent_requests_trigger_one_start() {
    let gateway = Gateway::start(&build_command_config("BOOT_TAKES = '0.5'", ""));
    assert_eq!(run_in_parallel(100, |_| gateway.get("/").status), [200; 100]);
    assert_eq!(gateway.get_start_count(), 1);
}

#[test]
fn idle_function_is_stopped_and_woken_again() {
    let gateway = Gateway::start(&build_command_config("", "idle_timeout = '200ms'"));
    let first_pid = gateway.get("/").parse_json()["pid"].clone();
    gateway.wait_for_state("app", "asleep");
    assert!(!is_alive(gateway.get_event_pids("start")[0]));
    assert_ne!(gateway.get("/").parse_json()["pid"], first_pid);
}

#[test]
fn wake_is_logged_with_its_trigger_and_the_escaped_output() {
    let gateway = Gateway::start(&build_command_config("", ""));
    gateway.send_request("GET /a?secret=1", &["User-Agent: test-agent"]);
    gateway.wait_for_log("woke");
    gateway.wait_for_log("booting");

    let log = gateway.read_log();
    let wake_line = log.lines().find(|line| line.contains("woke")).unwrap();
    for field in [
        "client=127.0.0.1",
        r#"method="GET""#,
        r#"path="/a""#,
        "test-agent",
        "asleep_seconds",
        "ready_seconds",
    ] {
        assert!(wake_line.contains(field), "{wake_line}");
    }
    assert!(!log.contains('\x1b'));
    assert!(!log.contains("secret"));
}

#[test]
fn requests_during_a_slow_exit_are_served_by_one_new_process_after_it() {
    let gateway =
        Gateway::start(&build_command_config("EXIT_TAKES = '2'", "idle_timeout = '700ms'"));
    gateway.get("/");
    wait_until("SIGTERM", || gateway.get_event_pids("term").len() == 1);
    let response_pids = run_in_parallel(10, |_| gateway.get("/").parse_json()["pid"].clone());

    let started_pids = gateway.get_event_pids("start");
    assert_eq!(started_pids.len(), 2);
    assert_eq!(response_pids, [started_pids[1]; 10]);
    let events = gateway.read("events");
    assert!(events.find("exit").unwrap() < events.rfind("start").unwrap());
}

#[test]
fn stream_longer_than_the_idle_timeout_is_not_interrupted() {
    let gateway = Gateway::start(&build_command_config("", "idle_timeout = '1s'"));
    assert_eq!(gateway.get("/stream/2/2").get_text(), "tick\ntick\n");
    assert_eq!(gateway.get("/").status, 200);
    assert_eq!(gateway.get_start_count(), 1);
}

#[test]
fn process_group_that_ignores_sigterm_is_killed_after_stop_grace() {
    let timeouts = "idle_timeout = '1s'\nstop_grace = '300ms'";
    let gateway = Gateway::start(&build_wrapper_config("IGNORE_TERM = '1'", timeouts));
    let pids = wake_wrapper(&gateway);
    gateway.wait_for_state("app", "asleep");
    assert_eq!(pids.map(is_alive), [false; 2]);
    gateway.wait_for_log("did not exit within stop_grace=300ms");
}

#[test]
fn stopped_process_handles_sigterm_without_waiting_for_stop_grace() {
    let mut gateway = Gateway::start(&build_command_config("", "stop_grace = '10m'"));
    gateway.get("/");
    send_signal_to(gateway.get_event_pids("start")[0], Signal::STOP);
    assert_eq!(gateway.terminate(), 0);
    assert_eq!(gateway.get_event_pids("exit").len(), 1);
}

#[test]
fn no_process_survives_a_killed_gateway() {
    let mut gateway = Gateway::start(&build_wrapper_config("IGNORE_TERM = '1'", ""));
    let pids = wake_wrapper(&gateway);
    gateway.process.kill();
    wait_until("the process group to exit", || pids.map(is_alive) == [false; 2]);
}

#[test]
fn failed_start_is_refused_with_backoff_and_recovers() {
    let gateway = Gateway::start(&build_command_config("", ""));
    gateway.write("fail", "");
    let response = gateway.get("/");
    assert_eq!(response.get_problem_type(), "wake-failed");
    assert_eq!(response.status, 503);
    assert_eq!(response.get_retry_after(), 1);
    assert_eq!(gateway.get("/").get_problem_type(), "wake-failed");
    assert_eq!(gateway.get_start_count(), 1);
    gateway.wait_for_log("process exited before readiness: exit status: 1");

    gateway.wait_for_state("app", "asleep");
    assert_eq!(gateway.get("/").get_retry_after(), 2);
    assert_eq!(gateway.get_start_count(), 2);

    std::fs::remove_file(gateway.get_path("fail")).unwrap();
    gateway.wait_for_state("app", "asleep");
    assert_eq!(gateway.get("/").status, 200);
    assert_eq!(gateway.get_start_count(), 3);
}

#[test]
fn start_that_exceeds_wake_timeout_is_stopped_and_the_refusal_names_the_limit() {
    let gateway = Gateway::start(&build_command_config("BOOT_TAKES = '60'", "wake_timeout = '2s'"));
    let response = gateway.get("/");
    assert_eq!(response.get_problem_type(), "wake-failed");
    gateway.wait_for_state("app", "asleep");
    assert!(!gateway.get_event_pids("start").into_iter().any(is_alive));
    assert!(response.get_text().contains("wake_timeout"), "{}", response.get_text());
    gateway.wait_for_log("not ready within wake_timeout=2s at http://127.0.0.1:");
}

#[test]
fn sigterm_during_a_start_refuses_the_waiters_and_leaves_no_process() {
    let mut gateway = Gateway::start(&build_command_config("BOOT_TAKES = '60'", ""));
    let mut connection = gateway.connect();
    connection.send_head("GET /", &[]);
    wait_until("the start", || gateway.get_start_count() == 1);
    assert_eq!(gateway.terminate(), 0);
    assert_eq!(connection.read_response().status, 503);
    assert!(!is_alive(gateway.get_event_pids("start")[0]));
}

#[test]
fn crashed_function_is_asleep_until_the_next_request() {
    let gateway = Gateway::start(&build_command_config("", ""));
    let response = gateway.connect().send_request("POST /crash", &[], b"x");
    assert_eq!(response.get_problem_type(), "bad-gateway");
    gateway.wait_for_state("app", "asleep");
    assert_eq!(gateway.get("/").status, 200);
    assert_eq!(gateway.get_start_count(), 2);
}

#[test]
fn server_that_exits_inside_its_wrapper_is_restarted() {
    let gateway = Gateway::start(&build_wrapper_config("", ""));
    let [server_pid, helper_pid] = wake_wrapper(&gateway);
    send_signal_to(server_pid, Signal::KILL);
    wait_until("the server to be reaped", || {
        !std::fs::exists(format!("/proc/{server_pid}")).unwrap()
    });
    assert_eq!(gateway.get("/").status, 200);
    assert_eq!(gateway.get_start_count(), 2);
    assert!(!is_alive(helper_pid));
}

#[test]
fn start_continues_after_its_trigger_disconnects() {
    let gateway = Gateway::start(&build_command_config("BOOT_TAKES = '0.5'", ""));
    let mut connection = gateway.connect();
    connection.send_head("GET /", &[]);
    wait_until("the start", || gateway.get_start_count() == 1);
    drop(connection);
    gateway.wait_for_state("app", "awake");
    assert_eq!(gateway.get("/").status, 200);
    assert_eq!(gateway.get_start_count(), 1);
}

#[test]
fn requests_wait_for_ready_path() {
    let gateway =
        Gateway::start(&build_command_config("WARMING_TAKES = '0.5'", "ready_path = '/healthz'"));
    assert_eq!(gateway.get("/healthz").status, 200);
}

#[test]
fn only_a_browser_gets_the_waiting_page() {
    let gateway = Gateway::start(&build_command_config("BOOT_TAKES = '3'", "waiting_page = true"));
    let page = gateway.send_request("GET /%3Cscript%3E", &["Accept: text/html,*/*"]);
    assert_eq!(page.status, 503);
    assert_eq!(page.get_header("cache-control"), Some("no-store"));
    assert!(page.get_text().contains(r#"http-equiv="refresh""#));
    assert!(page.get_text().contains("url=./%3Cscript%3E\""));
    assert_eq!(gateway.get("/").status, 200);
    assert_eq!(gateway.get_start_count(), 1);
}

#[test]
fn port_is_outside_the_ephemeral_range_and_locked() {
    let gateway = Gateway::start(&build_command_config("", ""));
    let environ_path = format!("/proc/{}/environ", gateway.get("/").parse_json()["pid"]);
    let environment = std::fs::read_to_string(environ_path).unwrap();
    let port = environment.split('\0').find_map(|entry| entry.strip_prefix("PORT=")).unwrap();
    let port: u16 = port.parse().unwrap();
    assert!(port > 60_999, "port {port} is in the ephemeral range");
    assert!(std::net::UdpSocket::bind(("127.0.0.1", port)).is_err(), "port {port} is not locked");
}
