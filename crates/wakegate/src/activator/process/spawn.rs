//! What a child process inherits from the gateway.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use tokio::process::Command;

use super::line_logger::FunctionLog;
use super::recent_output::RecentOutput;
use super::shim::SHIM_ARGUMENT;
use crate::config;
use crate::runtime::descriptor_limit::get_original_descriptor_limit;

const SHIM_PROCESS_NAME: &str = "keeper";
/// The prefix of the gateway's own settings, which include secrets.
const GATEWAY_VARIABLE_PREFIX: &[u8] = b"WAKEGATE_";
/// Variables that systemd addresses to the gateway's process only.
const SYSTEMD_VARIABLES: [&str; 6] = [
    "NOTIFY_SOCKET",
    "LISTEN_FDS",
    "LISTEN_PID",
    "LISTEN_FDNAMES",
    "WATCHDOG_PID",
    "WATCHDOG_USEC",
];

/// The settings that all child processes of one function share.
pub struct SpawnOptions {
    /// The `function` field of the child's log lines.
    pub function_name: Arc<str>,
    pub recent_output: Arc<RecentOutput>,
    /// Provides `env` and `dir`.
    pub config: Arc<config::Function>,
}

impl SpawnOptions {
    /// Creates the destination of a child's output.
    pub(super) fn create_log(&self) -> FunctionLog {
        FunctionLog {
            function_name: self.function_name.clone(),
            recent_output: self.recent_output.clone(),
        }
    }

    /// Builds the command that runs `argv` through a shim in `shim_mode`, in a new process group,
    /// with standard output and standard error redirected to `output`.
    pub(super) fn build_command(
        &self,
        shim_mode: &str,
        argv: &[String],
        output: OwnedFd,
    ) -> io::Result<Command> {
        let directory = &self.config.dir;
        // The error from `spawn` would not distinguish this from a missing program.
        if !directory.is_dir() {
            let message = format!("dir {directory:?} does not exist or is not a directory");
            return Err(io::Error::new(io::ErrorKind::NotFound, message));
        }
        let descriptor_limit = get_original_descriptor_limit();
        let mut command = build_shim_command(shim_mode)?;
        command
            .arg(descriptor_limit.to_string())
            .args(argv)
            .envs(self.config.env.expose())
            .current_dir(directory)
            .stderr(output.try_clone()?)
            .stdout(output);
        Ok(command)
    }
}

/// Builds the command that runs a shim in `shim_mode`, in a new process group.
pub(super) fn build_shim_command(shim_mode: &str) -> io::Result<Command> {
    // `/proc/self/exe` is the running binary even after an upgrade has replaced its file.
    let mut command = if cfg!(target_os = "linux") {
        Command::new("/proc/self/exe")
    } else {
        Command::new(std::env::current_exe()?)
    };
    for (name, _) in std::env::vars_os() {
        if is_private_variable(&name) {
            command.env_remove(name);
        }
    }
    command.arg0(SHIM_PROCESS_NAME).args([SHIM_ARGUMENT, shim_mode]).process_group(0);
    Ok(command)
}

/// Whether children must not inherit the variable `name`.
fn is_private_variable(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(GATEWAY_VARIABLE_PREFIX)
        || SYSTEMD_VARIABLES.iter().any(|variable| name == *variable)
}
