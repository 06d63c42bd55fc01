//! The duties of PID 1, which inherits every orphan of its PID namespace.
//!
//! The gateway runs as a child of PID 1. A `wait` for any child in the gateway's own process would
//! take the exit statuses of the commands that it runs.

use std::future::poll_fn;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::task::Poll;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use tokio::signal::unix::{SignalKind, signal};

const FORWARDED_SIGNALS: [Signal; 3] = [Signal::TERM, Signal::INT, Signal::HUP];
/// Added to the number of the signal that terminated the gateway, as shells do.
const SIGNAL_EXIT_CODE_BASE: i32 = 128;

/// Runs this program again with the same arguments, forwards signals to it, and reaps every child
/// until it exits. Returns its exit code.
pub async fn run_init() -> io::Result<i32> {
    let mut receivers = Vec::new();
    for number in FORWARDED_SIGNALS.into_iter().chain([Signal::CHILD]) {
        receivers.push((number, signal(SignalKind::from_raw(number.as_raw()))?));
    }
    let gateway_id = spawn_gateway()?;
    loop {
        let received = poll_fn(|cx| {
            for (number, receiver) in &mut receivers {
                if receiver.poll_recv(cx).is_ready() {
                    return Poll::Ready(*number);
                }
            }
            Poll::Pending
        })
        .await;
        if received != Signal::CHILD {
            let _ = kill_process(gateway_id, received);
        }
        while let Ok(Some((id, status))) = wait(WaitOptions::NOHANG) {
            if id == gateway_id {
                let signal_number = status.terminating_signal().unwrap_or_default();
                return Ok(status.exit_status().unwrap_or(SIGNAL_EXIT_CODE_BASE + signal_number));
            }
        }
    }
}

fn spawn_gateway() -> io::Result<Pid> {
    let mut arguments = std::env::args_os();
    let invoked_path = arguments.next().unwrap_or_default();
    let mut command = Command::new(std::env::current_exe().unwrap_or(invoked_path.into()));
    // Without `LISTEN_PID`, the child accepts the sockets that were passed to this process.
    if std::env::var_os("LISTEN_PID").is_some_and(|id| id == "1") {
        command.env_remove("LISTEN_PID");
    }
    // In this process's group, the child would receive a terminal's SIGINT twice.
    Ok(Pid::from_child(&command.args(arguments).process_group(0).spawn()?))
}
