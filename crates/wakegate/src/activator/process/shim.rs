//! The shim: this program, executed between the gateway and each child. Its process name is
//! `keeper`, and its arguments are `SHIM_ARGUMENT MODE DESCRIPTOR_LIMIT PROGRAM [ARGUMENT...]`.
//!
//! [`TRUNCATE_MODE`] has no arguments after the mode.
//!
//! Before it runs a program, it restores the soft descriptor limit, which the gateway has raised for
//! itself. Doing that in the gateway with `pre_exec` would replace `posix_spawn` with `fork`.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, getpid, getrlimit, kill_process,
    kill_process_group, setrlimit, test_kill_process_group, wait,
};

use super::table::ProcessTable;

/// The first argument that makes this program run as a shim.
pub const SHIM_ARGUMENT: &str = "__shim";
/// The mode in which the shim replaces itself with the program.
pub(super) const EXEC_MODE: &str = "exec";
/// The mode in which the shim stays as the parent of the program's process group.
pub(super) const SUPERVISE_MODE: &str = "supervise";
/// The mode in which the shim bounds the size of an output file that the gateway no longer reads.
pub(super) const TRUNCATE_MODE: &str = "truncate";

const GROUP_EXIT_POLL_INTERVAL: Duration = Duration::from_millis(5);
const KILL_RETRY_INTERVAL: Duration = Duration::from_millis(50);
const TRUNCATE_INTERVAL: Duration = Duration::from_millis(100);

/// Once this is set, an unrelated process can reuse the id of the supervised group.
static IS_GROUP_EMPTY: AtomicBool = AtomicBool::new(false);

/// The shim's entry point. `arguments` are those after [`SHIM_ARGUMENT`].
pub fn run_shim(mut arguments: impl Iterator<Item = OsString>) -> io::Result<()> {
    let mode = arguments.next().unwrap_or_default();
    if mode == TRUNCATE_MODE {
        return truncate_output();
    }
    let (Some(descriptor_limit), Some(program)) = (arguments.next(), arguments.next()) else {
        return Err(io::Error::other("expected the arguments MODE DESCRIPTOR_LIMIT PROGRAM"));
    };
    restore_descriptor_limit(&descriptor_limit)?;
    let mut command = Command::new(&program);
    command.args(arguments);
    if mode == SUPERVISE_MODE {
        return supervise_group(command);
    }
    let error = command.exec();
    Err(io::Error::other(describe_exec_error(&program, &error)))
}

/// From EOF on standard input, periodically truncates the file that is standard output. Returns
/// when the file's writers, which share a lock on it, have all closed it.
fn truncate_output() -> io::Result<()> {
    let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    std::thread::Builder::new().spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        loop {
            if file.metadata().is_ok_and(|metadata| metadata.len() > 0) {
                let _ = file.set_len(0);
            }
            std::thread::sleep(TRUNCATE_INTERVAL);
        }
    })?;
    Ok(rustix::io::retry_on_intr(|| flock(io::stdout(), FlockOperation::LockExclusive))?)
}

/// Lowers the soft `RLIMIT_NOFILE` to the decimal number `limit`.
fn restore_descriptor_limit(limit: &OsStr) -> io::Result<()> {
    let limit: u64 = limit.to_string_lossy().parse().map_err(io::Error::other)?;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    if limit < current.unwrap_or(u64::MAX) {
        setrlimit(Resource::Nofile, Rlimit { current: Some(limit), maximum })?;
    }
    Ok(())
}

/// Runs `command` as the leader of a new process group, and returns when no descendant remains.
/// Once the group is empty, the descendants that have left it get SIGTERM.
///
/// Standard input is a socket to the gateway. The shim writes two lines to it: the group id, and
/// later the leader's exit status. If `command` cannot be executed, it writes only the error. When
/// the gateway's end closes, as it does on SIGKILL, the shim kills every descendant.
fn supervise_group(mut command: Command) -> io::Result<()> {
    let mut gateway_socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // Orphans remain descendants of the shim, so their CPU time is measured and they are stopped.
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(getpid()))?;

    let leader = match command.stdin(Stdio::null()).process_group(0).spawn() {
        Ok(child) => Pid::from_child(&child),
        Err(error) => {
            let message = describe_exec_error(command.get_program(), &error);
            return writeln!(gateway_socket, "{message}");
        }
    };
    let watchdog = std::thread::Builder::new().spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        if !IS_GROUP_EMPTY.load(Relaxed) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
        // A descendant can fork between the read of the process table and the signal.
        loop {
            signal_descendants(&[Signal::KILL]);
            std::thread::sleep(KILL_RETRY_INTERVAL);
        }
    });
    if watchdog.is_err() {
        let _ = kill_process_group(leader, Signal::KILL);
    }
    let _ = writeln!(gateway_socket, "{}", leader.as_raw_nonzero());
    if let Some(status) = reap_until_exit(leader) {
        let _ = writeln!(gateway_socket, "{status}");
    }
    // The remaining members need not be children of the shim, so `wait` cannot block on them.
    loop {
        while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
        if test_kill_process_group(leader).is_err() {
            break;
        }
        std::thread::sleep(GROUP_EXIT_POLL_INTERVAL);
    }
    IS_GROUP_EMPTY.store(true, Relaxed);
    if wait(WaitOptions::NOHANG).is_ok() {
        signal_descendants(&[Signal::TERM, Signal::CONT]);
        while let Ok(_) | Err(Errno::INTR) = wait(WaitOptions::empty()) {}
    }
    Ok(())
}

/// Sends each of `signals` to every descendant of the shim.
fn signal_descendants(signals: &[Signal]) {
    for id in ProcessTable::read().find_descendants(getpid()) {
        for &signal in signals {
            let _ = kill_process(id, signal);
        }
    }
}

/// Reaps children until `leader` exits, and returns its exit status.
fn reap_until_exit(leader: Pid) -> Option<ExitStatus> {
    loop {
        match wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == leader => {
                return Some(ExitStatus::from_raw(status.as_raw()));
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(_) => return None,
        }
    }
}

fn describe_exec_error(program: &OsStr, error: &io::Error) -> String {
    // `execve` also returns ENOENT for an existing script whose interpreter is missing.
    let hint = if error.kind() == io::ErrorKind::NotFound && which::which(program).is_ok() {
        "; the file exists, so check its #! line and that its lines do not end in CRLF"
    } else {
        ""
    };
    format!("cannot execute {program:?}: {error}{hint}")
}
