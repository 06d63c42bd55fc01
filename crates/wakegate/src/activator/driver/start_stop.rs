//! The driver for a backend that `start` and `stop` commands control.
//!
//! With `[store]`, a node holds a lease while it uses the backend, and a lock while it starts,
//! adopts or stops it. The last node to release its lease runs `stop`.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::Pid;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use wakegate_limit::Refusal;

use super::backend_registry::BackendRef;
use super::stop_command;
use super::{Driver, DriverContext, StartError, StopDecision};
use crate::activator::process::{CompletedCommand, run_command};
use crate::activator::readiness::{self, ProbeFailure};
use crate::activator::scheduler::StopReason;
use crate::config::UpstreamAddress;
use crate::store::{Lease, ReleaseOutcome};
use crate::upstream::Upstream;

/// The limit on the wait for the lock during adoption.
const ADOPTION_TIMEOUT: Duration = Duration::from_secs(2);

/// Runs `start_argv`, and the current config's `stop`, for the backend at `address`.
pub struct StartStopDriver {
    context: Arc<DriverContext>,
    address: UpstreamAddress,
    start_argv: Vec<String>,
    /// `None` without `[store]`.
    lease: Option<Arc<Lease>>,
    /// Set while the lease is held.
    renewal_task: Option<AbortOnDropHandle<()>>,
    /// Whether the lock was acquired with the lease and has not been released.
    holds_lock: bool,
    /// The result of releasing the lease, once that has been done.
    release_outcome: Option<ReleaseOutcome>,
    /// Prevents other functions of this node from running `stop`.
    backend: Option<BackendRef>,
    /// Logs the output of the processes that `start` left running.
    output_task: Option<AbortOnDropHandle<()>>,
    /// The process group of `start`, which contains those processes.
    group_id: Option<Pid>,
}

impl StartStopDriver {
    pub fn new(
        context: Arc<DriverContext>,
        address: UpstreamAddress,
        start_argv: Vec<String>,
    ) -> Self {
        Self {
            lease: context.create_lease().map(Arc::new),
            context,
            address,
            start_argv,
            renewal_task: None,
            holds_lock: false,
            release_outcome: None,
            backend: None,
            output_task: None,
            group_id: None,
        }
    }

    /// Waits for any other node's start or stop, then acquires the lease and the lock.
    async fn acquire_lease(&mut self) -> Result<(), Refusal> {
        let Some(lease) = &self.lease else { return Ok(()) };
        lease.acquire_lease().await?;
        self.holds_lock = true;
        self.spawn_lease_renewal();
        Ok(())
    }

    fn spawn_lease_renewal(&mut self) {
        let Some(lease) = self.lease.clone() else { return };
        let task = tokio::spawn(async move { match lease.renew_lease().await {} });
        self.renewal_task = Some(AbortOnDropHandle::new(task));
    }

    async fn release_lease(&mut self) -> ReleaseOutcome {
        self.renewal_task = None;
        match &self.lease {
            Some(lease) => lease.release_lease().await,
            None => ReleaseOutcome::MustStop,
        }
    }

    async fn release_lock(&mut self) {
        if let Some(lease) = &self.lease {
            lease.release_lock().await;
        }
        self.holds_lock = false;
    }

    /// Waits for any `stop` that another function of this node runs, then references the backend.
    async fn acquire_backend(&self) -> BackendRef {
        self.context.resources.backends.acquire_backend(&self.context.load_config()).await
    }

    /// References the backend if it is running, and returns whether it is. A reference to a
    /// backend that is not running would prevent the `stop` of another function.
    async fn acquire_running_backend(&mut self) -> bool {
        if !self.is_running().await {
            return false;
        }
        let backend = self.acquire_backend().await;
        // `acquire_backend` may have waited for a `stop`.
        if !self.is_running().await {
            return false;
        }
        self.backend = Some(backend);
        true
    }

    async fn is_running(&self) -> bool {
        self.context.is_backend_ready(&self.address).await
    }

    /// Releases `backend`, and runs `stop` if that was this node's last reference. The caller
    /// must hold the lock.
    async fn stop_backend(&self, backend: BackendRef) {
        let Some(_exclusive_guard) = backend.try_into_exclusive() else { return };
        let lock_renewal = async {
            match &self.lease {
                Some(lease) => lease.renew_lock().await,
                None => pending().await,
            }
        };
        tokio::select! {
            () = stop_command::stop_backend(&self.context, &self.address) => {}
            never = lock_renewal => match never {},
        }
    }
}

impl Driver for StartStopDriver {
    async fn adopt(&mut self) -> Option<UpstreamAddress> {
        if !self.acquire_running_backend().await {
            return None;
        }
        // A node that holds the lock may be stopping the backend. The first request checks again.
        let _ = timeout(ADOPTION_TIMEOUT, self.acquire_lease()).await.ok()?;
        // If the store is down, the renewal creates the lease when the store recovers.
        self.spawn_lease_renewal();
        Some(self.address.clone())
    }

    async fn adopt_discovered(&mut self) -> Option<UpstreamAddress> {
        timeout(ADOPTION_TIMEOUT, self.acquire_lease()).await.ok()?.ok()?;
        let backend = timeout(ADOPTION_TIMEOUT, self.acquire_backend()).await.ok()?;
        // Either call may have waited for a `stop`.
        if !self.context.detect_backend(&self.address).await {
            return None;
        }
        self.backend = Some(backend);
        Some(self.address.clone())
    }

    async fn prepare_start(&mut self) -> Result<Option<UpstreamAddress>, Refusal> {
        self.acquire_lease().await?;
        // The budgets may yet refuse the request, so only a backend that is in use is probed.
        if let Some(lease) = &self.lease
            && lease.has_other_holders().await
            && self.acquire_running_backend().await
        {
            return Ok(Some(self.address.clone()));
        }
        Ok(None)
    }

    async fn cancel_start(&mut self) {
        if self.renewal_task.take().is_some()
            && let Some(lease) = &self.lease
        {
            lease.cancel_lease().await;
        }
    }

    async fn start(&mut self) -> Result<UpstreamAddress, StartError> {
        // A node that has shut down leaves its backend running without a lease.
        if self.lease.is_some() && self.acquire_running_backend().await {
            return Ok(self.address.clone());
        }
        self.backend = Some(self.acquire_backend().await);
        let options = self.context.build_spawn_options();
        let CompletedCommand { mut output, group_id } =
            run_command(&self.start_argv, &options, options.config.wake_timeout.as_duration())
                .await?;
        let task = tokio::spawn(async move { output.tail_until(pending()).await });
        self.output_task = Some(AbortOnDropHandle::new(task));
        self.group_id = group_id;
        Ok(self.address.clone())
    }

    async fn wait_until_ready(
        &mut self,
        upstream: &Upstream,
        last_failure: &mut ProbeFailure,
    ) -> Result<(), StartError> {
        readiness::wait_until_ready(upstream, &self.context.load_config(), last_failure).await;
        Ok(())
    }

    fn get_process_group(&self) -> Option<Pid> {
        self.group_id
    }

    /// The backend's exit is not observable: a refused connection reveals it.
    async fn wait_for_exit(&mut self) -> String {
        if self.holds_lock {
            self.release_lock().await;
        }
        pending().await
    }

    async fn prepare_stop(&mut self, reason: StopReason) -> StopDecision {
        if reason == StopReason::Shutdown {
            return StopDecision::Detach;
        }
        if reason == StopReason::NotReady {
            self.cancel_start().await;
            return StopDecision::Detach;
        }
        let outcome = self.release_lease().await;
        if outcome == ReleaseOutcome::Unknown
            && !matches!(reason, StopReason::Crashed | StopReason::StartFailed)
        {
            self.spawn_lease_renewal();
            return StopDecision::Defer;
        }
        self.release_outcome = Some(outcome);
        StopDecision::Stop
    }

    async fn stop(&mut self, reason: StopReason) {
        // `stop` also runs after a failed start, which may have left the backend partly running.
        if reason != StopReason::Shutdown && self.release_outcome.is_none() {
            self.release_outcome = Some(self.release_lease().await);
        }
        self.renewal_task = None;
        if let Some(backend) = self.backend.take()
            && self.release_outcome == Some(ReleaseOutcome::MustStop)
        {
            self.stop_backend(backend).await;
        }
        self.release_lock().await;
    }

    /// If the nodes that still use the backend crash, their leases expire and this node stops it.
    async fn clean_up(&mut self, superseded: impl Future<Output = ()> + Send) {
        let Some(lease) = &self.lease else { return };
        if matches!(self.release_outcome, None | Some(ReleaseOutcome::MustStop)) {
            return;
        }
        let must_stop = tokio::select! {
            must_stop = lease.wait_for_other_holders() => must_stop,
            () = superseded => false,
        };
        if must_stop {
            self.stop_backend(self.acquire_backend().await).await;
            self.release_lock().await;
        }
    }
}
