//! The driver for a function that is a child process.

use std::net::Ipv4Addr;
use std::sync::Arc;

use rustix::process::Pid;

use super::{Driver, DriverContext, StartError};
use crate::activator::process::{ProcessGroup, ReservedPort, substitute_port};
use crate::activator::readiness::{self, ProbeFailure};
use crate::activator::scheduler::StopReason;
use crate::config::UpstreamAddress;
use crate::upstream::Upstream;

/// Runs `argv` in a process group, with `{port}` replaced by a reserved port.
pub struct CommandDriver {
    context: Arc<DriverContext>,
    argv: Vec<String>,
    /// Set from `start` until `stop`.
    process: Option<(ProcessGroup, ReservedPort)>,
}

impl CommandDriver {
    pub fn new(context: Arc<DriverContext>, argv: Vec<String>) -> Self {
        Self { context, argv, process: None }
    }
}

impl Driver for CommandDriver {
    async fn start(&mut self) -> Result<UpstreamAddress, StartError> {
        let reserved_port = ReservedPort::reserve_any()?;
        let port = reserved_port.number;
        let argv = substitute_port(&self.argv, port);
        let group = ProcessGroup::spawn(&argv, port, &self.context.build_spawn_options())?;
        let (group, _) = self.process.insert((group, reserved_port));
        group.wait_for_exec().await?;
        Ok(UpstreamAddress::from_socket_addr((Ipv4Addr::LOCALHOST, port).into()))
    }

    async fn wait_until_ready(
        &mut self,
        upstream: &Upstream,
        last_failure: &mut ProbeFailure,
    ) -> Result<(), StartError> {
        let config = self.context.load_config();
        let status = tokio::select! {
            () = readiness::wait_until_ready(upstream, &config, last_failure) => return Ok(()),
            status = self.wait_for_exit() => status,
        };
        if let Some((group, _)) = &mut self.process {
            group.flush_output().await;
        }
        Err(StartError::ExitedBeforeReady(status))
    }

    fn get_process_group(&self) -> Option<Pid> {
        let (group, _) = self.process.as_ref()?;
        group.get_id()
    }

    fn get_root_process(&self) -> Option<Pid> {
        let (group, _) = self.process.as_ref()?;
        group.get_shim_id()
    }

    async fn wait_for_exit(&mut self) -> String {
        match &mut self.process {
            Some((group, _)) => group.wait_for_leader_exit().await,
            None => "no process was spawned".into(),
        }
    }

    async fn stop(&mut self, _reason: StopReason) {
        let Some((group, _reserved_port)) = self.process.take() else { return };
        let stop_grace = self.context.load_config().stop_grace;
        if !group.terminate(stop_grace.as_duration()).await {
            tracing::warn!(
                function = &*self.context.function_name,
                "process group did not exit within stop_grace={stop_grace}; sent SIGKILL"
            );
        }
    }
}
