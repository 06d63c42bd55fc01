//! Liveness probes: a frozen function is replaced, and a client cannot restart a healthy one.

use std::time::Instant;

use rustix::process::Signal;

use crate::fixture::*;

const SHORT_RESPONSE_TIMEOUT: &str = "timeouts.response = '1s'";

/// Records each request as a `METHOD` event, and handles one at a time. `/block` waits and
/// `/compute` spins until the file `release` exists.
const SINGLE_THREADED_SERVER: &str = r#"
import os, time
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer

def record_event(event):
    with open("events", "a") as events:
        events.write(f"{event} app {os.getpid()}\n")

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        record_event(self.command)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while self.path != "/" and not os.path.exists("release"):
            if self.path == "/block":
                time.sleep(0.2)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_POST = do_GET

record_event("start")
TCPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
"#;

fn start_single_threaded_gateway(settings: &str) -> Gateway {
    let directory = TestDirectory::new();
    directory.write("function.py", SINGLE_THREADED_SERVER);
    let config = format!("{settings}{}", build_command_config("", ""));
    let gateway = Gateway::start_in(&directory, &config, |_| {});
    assert_eq!(gateway.get("/").status, 200);
    gateway
}

/// Sends `GET path` and disconnects once the gateway has forwarded it. `other_request_count`
/// requests must be in flight.
fn abandon_request(gateway: &Gateway, path: &str, other_request_count: u64) {
    gateway.wait_for_slots(other_request_count);
    let mut connection = gateway.connect_as(2);
    connection.send_head(&format!("GET {path}"), &[]);
    gateway.wait_for_slots(other_request_count + 1);
}

/// Waits until a probe has been unanswered for longer than the 10 s that can show a function to
/// be frozen. Then unblocks the server, and asserts that it was probed and not replaced.
fn assert_not_replaced(gateway: &Gateway, unblock_server: impl FnOnce()) {
    sleep_for_millis(12_500);
    unblock_server();
    wait_until("the probe", || !gateway.get_event_pids("HEAD").is_empty());
    assert_eq!(gateway.get("/").status, 200);
    assert_eq!(gateway.get_start_count(), 1);
}

#[test]
fn frozen_function_is_replaced_after_a_disconnect_with_default_settings() {
    let gateway = Gateway::start(&build_command_config("", ""));
    // An open request must not protect a stopped process.
    let _pending_request = gateway.open_pending_request(1, "/hold");
    let frozen_pid = gateway.get_event_pids("start")[0];
    send_signal_to(frozen_pid, Signal::STOP);
    abandon_request(&gateway, "/", 1);
    wait_until("the frozen process to exit", || !is_alive(frozen_pid));
    assert_eq!(gateway.get("/").status, 200);
    assert_eq!(gateway.get_start_count(), 2);
}

#[test]
fn frozen_function_with_a_full_backlog_is_replaced_after_504s() {
    let gateway = start_single_threaded_gateway(SHORT_RESPONSE_TIMEOUT);
    send_signal_to(gateway.get_event_pids("start")[0], Signal::STOP);
    assert!(run_in_parallel(12, |_| gateway.get("/").status).contains(&504));
    wait_until("a successful response", || gateway.get("/").status == 200);
    assert_eq!(gateway.get_start_count(), 2);
}

#[test]
fn frozen_start_stop_backend_is_stopped_and_started_again() {
    let backend = StartStopBackend::new();
    let config = format!("{SHORT_RESPONSE_TIMEOUT}{}", backend.build_config(""));
    let gateway = Gateway::start_in(&backend.directory, &config, |_| {});
    assert_eq!(gateway.get("/").status, 200);
    gateway.write("broken", "[ $0 = stop ] && kill -KILL $(cat pid)");
    send_signal_to(gateway.get_event_pids("start")[0], Signal::STOP);
    assert_eq!(gateway.get("/").status, 504);
    gateway.wait_for_state("app", "asleep");
    assert_eq!(gateway.get("/").status, 200);
    assert_eq!(gateway.get_start_count(), 2);
}

#[test]
fn deadlocked_function_is_replaced_after_the_response_timeout() {
    let gateway = start_single_threaded_gateway(SHORT_RESPONSE_TIMEOUT);
    assert_eq!(gateway.get("/block").status, 504);
    gateway.wait_for_log("liveness probe timed out");
    gateway.wait_for_state("app", "asleep");
    assert_eq!(gateway.get("/").status, 200);
}

#[test]
fn server_that_is_blocked_on_an_abandoned_request_is_not_replaced() {
    let gateway = start_single_threaded_gateway("");
    let mut connection = gateway.connect();
    connection.send_head("GET /block", &[]);
    wait_until("the request", || gateway.get_event_pids("GET").len() == 2);
    drop(connection);
    assert_not_replaced(&gateway, || gateway.write("release", ""));
}

#[test]
fn server_that_is_busy_with_another_clients_request_is_not_replaced() {
    let gateway = start_single_threaded_gateway(SHORT_RESPONSE_TIMEOUT);
    let mut upload = gateway.connect();
    upload.send_head("POST /", &["Content-Length: 65537"]);
    upload.write([0; 65536]);
    wait_until("the upload", || !gateway.get_event_pids("POST").is_empty());
    assert_eq!(gateway.get("/").status, 504);
    assert_not_replaced(&gateway, || {
        upload.write([0]);
        assert_eq!(upload.read_response().status, 200);
    });
}

#[test]
fn computing_server_is_not_replaced() {
    let gateway = start_single_threaded_gateway(SHORT_RESPONSE_TIMEOUT);
    assert_eq!(gateway.get("/compute").status, 504);
    assert_not_replaced(&gateway, || gateway.write("release", ""));
}

#[test]
fn probes_are_rate_limited() {
    let directory = TestDirectory::new();
    let function = directory.read("function.py").replace(
        "do_GET = do_HEAD = ",
        "def do_HEAD(self):\n        record_event('probe')\n        self.send_error(500)\n\n    do_GET = ",
    );
    directory.write("function.py", function);
    let gateway = Gateway::start_in(&directory, &build_command_config("", ""), |_| {});
    let started_at = Instant::now();
    for _ in 0..20 {
        drop(gateway.open_pending_request(1, "/hold"));
    }
    wait_until("a probe", || !gateway.get_event_pids("probe").is_empty());
    let probe_count = gateway.get_event_pids("probe").len() as u64;
    assert!(probe_count <= 1 + started_at.elapsed().as_secs() / 5, "{probe_count} probes");
    assert_eq!(gateway.get_start_count(), 1);
}
