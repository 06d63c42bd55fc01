//! Runs `start`, `stop` or `busy_command` to completion.

use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};

use super::output::OutputFile;
use super::shim::EXEC_MODE;
use super::spawn::SpawnOptions;
use crate::config::ConfigDuration;

/// Why a command failed. `Display` is a predicate, to follow the command's name.
#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error("could not be spawned: {0}")]
    Spawn(#[from] io::Error),
    #[error("timed out after {} and was killed{}", ConfigDuration(*.timeout), format_suffix(.last_line))]
    Timeout { timeout: Duration, last_line: String },
    #[error("failed with {status}{}", format_suffix(.last_line))]
    Exit { status: ExitStatus, last_line: String },
}

/// A command that has exited with status 0. Processes that it left running are not signalled.
pub struct CompletedCommand {
    /// Those processes can continue to write to this file.
    pub output: OutputFile,
    /// They remain in this process group, unless they have left it.
    pub group_id: Option<Pid>,
}

/// Runs `argv` and logs its output. Kills its process group if `timeout` expires or the future is
/// dropped.
pub async fn run_command(
    argv: &[String],
    options: &SpawnOptions,
    timeout: Duration,
) -> Result<CompletedCommand, CommandError> {
    let (mut output, writer) = OutputFile::create(options.create_log())?;
    let mut child =
        options.build_command(EXEC_MODE, argv, writer.into())?.stdin(Stdio::null()).spawn()?;
    let mut guard = KillOnDrop { group_id: child.id().and_then(|id| Pid::from_raw(id as i32)) };

    let Ok(status) = output.tail_until(tokio::time::timeout(timeout, child.wait())).await else {
        return Err(CommandError::Timeout { timeout, last_line: output.finish() });
    };
    let group_id = guard.group_id.take();
    let status = status?;
    if !status.success() {
        return Err(CommandError::Exit { status, last_line: output.finish() });
    }
    Ok(CompletedCommand { output, group_id })
}

fn format_suffix(last_line: &str) -> String {
    if last_line.is_empty() { String::new() } else { format!(": {last_line}") }
}

/// Sends SIGKILL to the process group `group_id` on drop, unless that is `None`.
struct KillOnDrop {
    group_id: Option<Pid>,
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        if let Some(group_id) = self.group_id {
            let _ = kill_process_group(group_id, Signal::KILL);
        }
    }
}
