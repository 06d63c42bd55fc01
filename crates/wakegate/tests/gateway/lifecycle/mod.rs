//! Busy checks, readiness, adoption, stops and replacements, with real processes.

mod adoption;
mod busy;
mod failures;
mod notebook;
mod processes;
mod readiness;
mod stops;

use std::process::Command;

use serde_json::Value;

use crate::fixture::*;

/// The function `app`, which runs the shell command `prologue` and then executes `function.py`.
fn build_shell_config(prologue: &str, extra_config: &str) -> String {
    let script = format!("{prologue}\nexec {} -S function.py", *PYTHON);
    format!(
        "\n[[function]]\nname = 'app'\nroutes = '/'\ncommand = ['sh', '-c', {script:?}]\n{extra_config}\n"
    )
}

/// The status of the first function of `gateway`.
fn get_function_status(gateway: &Gateway) -> Value {
    gateway.get_status()["functions"][0].clone()
}

#[track_caller]
fn wait_for_busy_reason(gateway: &Gateway, reason: &str) {
    wait_until(reason, || get_function_status(gateway)["busy"] == reason);
}

/// The `error` of the latest wake of `gateway`, once there is one.
#[track_caller]
fn wait_for_wake_error(gateway: &Gateway) -> String {
    wait_until("a failed wake", || gateway.get_status()["wakes"][0]["error"].is_string());
    gateway.get_status()["wakes"][0]["error"].as_str().unwrap().into()
}

/// Runs the `start` script of `backend` without a gateway, and waits until it listens.
fn start_externally(backend: &StartStopBackend) {
    let mut command = Command::new("sh");
    command.args(["-c", "sh start > /dev/null 2>&1"]).current_dir(backend.directory.get_root());
    assert!(command.status().unwrap().success());
    wait_until("the backend", || std::net::TcpStream::connect(("127.0.0.1", backend.port)).is_ok());
}

fn get_stop_count(directory: &TestDirectory) -> usize {
    directory.get_event_pids("stop").len()
}
