//! The process group of a `command`, controlled through its shim.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::process::Child;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::output::forward_output;
use super::shim::SUPERVISE_MODE;
use super::spawn::SpawnOptions;

/// A process in uninterruptible sleep survives SIGKILL, and must not block its function's stop.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);
/// The output pipe stays open for as long as any descendant runs.
const OUTPUT_EOF_TIMEOUT: Duration = Duration::from_millis(100);

/// A running process group. Dropping it closes the shim's socket, which kills the group.
pub struct ProcessGroup {
    shim: Child,
    shim_reports: Lines<BufReader<UnixStream>>,
    /// `None` until the shim has reported it.
    id: Option<Pid>,
    /// `None` once it has ended.
    output_task: Option<JoinHandle<io::Result<()>>>,
}

impl ProcessGroup {
    /// Spawns `argv` with the variable `PORT` set to `port`, and logs its output.
    pub fn spawn(argv: &[String], port: u16, options: &SpawnOptions) -> io::Result<Self> {
        let (output_reader, output_writer) = io::pipe()?;
        let (gateway_socket, shim_socket) = std::os::unix::net::UnixStream::pair()?;
        gateway_socket.set_nonblocking(true)?;
        let shim_reports = BufReader::new(UnixStream::from_std(gateway_socket)?).lines();
        let shim = options
            .build_command(SUPERVISE_MODE, argv, output_writer.into())?
            .env("PORT", port.to_string())
            .stdin(OwnedFd::from(shim_socket))
            .spawn()?;
        let output_task = tokio::spawn(forward_output(output_reader, options.create_log()));
        Ok(Self { shim, shim_reports, id: None, output_task: Some(output_task) })
    }

    /// Waits for the shim to execute the program. Returns the shim's error if it cannot.
    pub async fn wait_for_exec(&mut self) -> io::Result<()> {
        let report = self.read_report().await;
        match report.parse() {
            Ok(id) => self.id = Pid::from_raw(id),
            Err(_) => return Err(io::Error::other(report)),
        }
        Ok(())
    }

    /// The process group id, after [`Self::wait_for_exec`] has succeeded.
    pub fn get_id(&self) -> Option<Pid> {
        self.id
    }

    /// The id of the shim, which is the ancestor of every process of the command.
    pub fn get_shim_id(&self) -> Option<Pid> {
        Pid::from_raw(self.shim.id()? as i32)
    }

    /// Waits briefly for the remaining output to be logged, after the leader has exited.
    pub async fn flush_output(&mut self) {
        if let Some(task) = &mut self.output_task
            && timeout(OUTPUT_EOF_TIMEOUT, task).await.is_ok()
        {
            self.output_task = None;
        }
    }

    /// Waits for the group leader to exit, and returns its exit status as text. Cancel safe.
    pub async fn wait_for_leader_exit(&mut self) -> String {
        self.read_report().await
    }

    /// Sends SIGTERM, and SIGKILL after `stop_grace`. Returns false if SIGKILL was needed.
    pub async fn terminate(mut self, stop_grace: Duration) -> bool {
        if self.id.is_none() {
            let _ = timeout(KILL_TIMEOUT, self.wait_for_exec()).await;
        }
        self.send_signal(Signal::TERM);
        // A stopped process does not handle SIGTERM until it is continued.
        self.send_signal(Signal::CONT);
        let shim_status = timeout(stop_grace, self.shim.wait()).await;
        let is_graceful = matches!(shim_status, Ok(Ok(status)) if implies_empty_group(status));
        if !is_graceful {
            // EOF makes the shim kill every descendant, including those outside the group.
            let _ = self.shim_reports.get_mut().shutdown().await;
            let shim_status = timeout(KILL_TIMEOUT, self.shim.wait()).await;
            self.send_signal(Signal::KILL);
            if shim_status.is_err() {
                let _ = self.shim.start_kill();
            }
        }
        self.flush_output().await;
        is_graceful
    }

    async fn read_report(&mut self) -> String {
        match self.shim_reports.next_line().await {
            Ok(Some(line)) => line,
            Ok(None) | Err(_) => "the keeper process exited unexpectedly".into(),
        }
    }

    fn send_signal(&mut self, signal: Signal) {
        // The id of an empty group can be reused by an unrelated process.
        if matches!(self.shim.try_wait(), Ok(Some(status)) if implies_empty_group(status)) {
            return;
        }
        if let Some(id) = self.id {
            let _ = kill_process_group(id, signal);
        }
    }
}

/// The shim exits only when its group is empty, unless a signal terminates it.
fn implies_empty_group(shim_status: ExitStatus) -> bool {
    shim_status.signal().is_none()
}
