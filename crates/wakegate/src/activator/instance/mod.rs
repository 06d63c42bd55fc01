//! The task that takes one instance of a function from its start or adoption to its stop.
//!
//! It calls the [`Driver`], reports to the scheduler, and records metrics. This sequence is the
//! same for every kind of backend.

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use wakegate_limit::{Refusal, RefusalKind};

use super::busy::monitor::BusyMonitor;
use super::dispatcher::StopReceiver;
use super::driver::{
    CommandDriver, Driver, ExternalDriver, StartError, StartStopDriver, StopDecision,
};
use super::liveness::LivenessMonitor;
use super::process::ProcessSelector;
use super::readiness::{ProbeFailure, describe_probe};
use super::scheduler::{FunctionId, StopReason};
use super::shared_function::SharedFunction;
use super::wake_request::WakeRequest;
use crate::config::{Backend, UpstreamAddress};
use crate::upstream::Upstream;

const GENERATION_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Why an instance task was spawned.
pub(super) enum InstanceCause {
    /// This request triggered a start.
    Wake(Arc<WakeRequest>),
    /// The backend may already be running. The sender is dropped once that is known.
    Adoption(oneshot::Sender<()>),
    /// The backend has been detected while the function was asleep.
    Discovery,
}

/// How an instance's startup ended.
enum StartupOutcome {
    Ready(Arc<Upstream>),
    /// Nothing was started, and the trigger gets this refusal.
    Rejected(Refusal),
    /// The driver must stop whatever it has started.
    Failed(StopReason),
}

/// One instance. Dropping it reports its end to the scheduler, so the function returns to `asleep`
/// even if the task panics.
pub(super) struct Instance {
    id: FunctionId,
    generation: u64,
    function: Arc<SharedFunction>,
    stop_receiver: StopReceiver,
    created_at: Instant,
    /// Whether the function's awake time is being counted for this instance.
    is_counted_as_awake: bool,
    /// The trigger's refusal, if nothing was started.
    rejection: Option<Refusal>,
}

impl Instance {
    /// Creates the instance for the function `id`, which the scheduler has just marked as waking.
    pub fn new(id: FunctionId, function: Arc<SharedFunction>, stop_receiver: StopReceiver) -> Self {
        Self {
            id,
            generation: function
                .dispatcher
                .with_scheduler(|scheduler| scheduler.get_generation(id)),
            function,
            stop_receiver,
            created_at: Instant::now(),
            is_counted_as_awake: false,
            rejection: None,
        }
    }

    /// Runs the instance on the control runtime, with the driver for its backend.
    pub fn spawn_task(self, cause: InstanceCause) {
        let runtime = self.function.control_runtime.clone();
        runtime.spawn(async move {
            let context = self.function.context.clone();
            match context.load_config().get_backend().clone() {
                Backend::Command { argv } => {
                    self.run_lifecycle(CommandDriver::new(context, argv), cause).await;
                }
                Backend::StartStop { upstream, start, .. } => {
                    let driver = StartStopDriver::new(context, upstream, start);
                    self.run_lifecycle(driver, cause).await;
                }
                Backend::External { upstream } => {
                    self.run_lifecycle(ExternalDriver::new(context, upstream), cause).await;
                }
            }
        });
    }

    async fn run_lifecycle(mut self, mut driver: impl Driver, cause: InstanceCause) {
        let outcome = match cause {
            InstanceCause::Wake(request) => self.handle_wake(&mut driver, &request).await,
            InstanceCause::Adoption(_completion_sender) => match driver.adopt().await {
                Some(address) => self.adopt_backend(address),
                None => StartupOutcome::Rejected(RefusalKind::WakeFailed.into()),
            },
            InstanceCause::Discovery => match driver.adopt_discovered().await {
                // A waiter would be admitted without a readiness probe, so it gets a wake instead.
                Some(address) if !self.has_waiters() => {
                    self.function.is_unverified.store(true, Relaxed);
                    self.adopt_backend(address)
                }
                _ => StartupOutcome::Rejected(RefusalKind::WakeFailed.into()),
            },
        };
        let reason = match outcome {
            StartupOutcome::Ready(upstream) => {
                let Some(reason) = self.supervise_instance(&mut driver, upstream).await else {
                    return;
                };
                self.function.upstream.store(None);
                tracing::info!(function = self.get_name(), "going to sleep: {}", reason.as_str());
                reason
            }
            StartupOutcome::Rejected(refusal) => {
                driver.cancel_start().await;
                self.rejection = Some(refusal);
                return;
            }
            StartupOutcome::Failed(reason) => reason,
        };
        driver.stop(reason).await;
        let superseded = wait_until_superseded(self.function.clone(), self.id, self.generation);
        drop(self);
        driver.clean_up(superseded).await;
    }

    /// Adopts another node's backend, or charges the budgets of `request` and starts one.
    async fn handle_wake(
        &mut self,
        driver: &mut impl Driver,
        request: &WakeRequest,
    ) -> StartupOutcome {
        let prepared = tokio::select! {
            prepared = driver.prepare_start() => prepared,
            _ = receive_stop(&mut self.stop_receiver) => Err(RefusalKind::WakeFailed.into()),
        };
        match prepared {
            Ok(Some(address)) => return self.adopt_backend(address),
            Ok(None) => {}
            Err(refusal) => return StartupOutcome::Rejected(refusal),
        }
        if let Err(refusal) = request.consume_budget().await {
            self.function.lease_cache.record_not_running().await;
            return StartupOutcome::Rejected(refusal);
        }

        let asleep_duration = self.begin_awake_time();
        // Discards the output of earlier instances.
        self.function.context.recent_output.take_summary();
        let result = self.start_backend(driver).await;
        self.function.metrics.record_wake(
            &self.function.stats,
            &request.trigger,
            asleep_duration,
            self.created_at.elapsed(),
            result.as_ref().err().map(|error| self.describe_failure(error)).as_deref(),
        );
        let reason = match result {
            Ok(upstream) => return self.mark_ready(upstream),
            Err(StartError::Cancelled(reason)) => reason,
            Err(_) => StopReason::StartFailed,
        };
        let dispatcher = &self.function.dispatcher;
        dispatcher.dispatch_event(|scheduler, now| scheduler.on_start_failed(self.id, now));
        StartupOutcome::Failed(reason)
    }

    /// Starts the backend and waits for its readiness, unless the scheduler requests a stop first.
    async fn start_backend(
        &mut self,
        driver: &mut impl Driver,
    ) -> Result<Arc<Upstream>, StartError> {
        let mut probed_upstream = None;
        let mut failure = ProbeFailure::NoResponse;
        let startup = async {
            let address = driver.start().await?;
            let upstream = probed_upstream.insert(self.function.create_upstream(address));
            driver.wait_until_ready(upstream, &mut failure).await?;
            Ok(upstream.clone())
        };
        let reason = tokio::select! {
            result = startup => return result,
            reason = receive_stop(&mut self.stop_receiver) => reason,
        };
        if reason != StopReason::StartFailed {
            return Err(StartError::Cancelled(reason));
        }
        let config = self.function.context.load_config();
        let timeout = config.wake_timeout;
        Err(match (probed_upstream, config.get_backend()) {
            (Some(upstream), _) => StartError::ReadinessTimeout {
                timeout,
                address: upstream.get_address().clone(),
                probe: describe_probe(&upstream, &config),
                failure,
            },
            (None, Backend::StartStop { .. }) => StartError::StartTimeout(timeout),
            (None, _) => StartError::SpawnTimeout(timeout),
        })
    }

    /// Formats `error` with the last lines of the start's output, which the log level may hide.
    fn describe_failure(&self, error: &StartError) -> String {
        let description = error.to_string();
        let output = self.function.context.recent_output.take_summary();
        if description.ends_with(&output) {
            return description;
        }
        format!("{description}; last output: {output}")
    }

    fn adopt_backend(&mut self, address: UpstreamAddress) -> StartupOutcome {
        tracing::info!(function = self.get_name(), "adopted the running backend at {address}");
        self.begin_awake_time();
        self.mark_ready(self.function.create_upstream(address))
    }

    /// Starts counting awake time, and returns how long the function was asleep.
    fn begin_awake_time(&mut self) -> Duration {
        self.is_counted_as_awake = true;
        self.function.stats.record_instance_start()
    }

    fn mark_ready(&self, upstream: Arc<Upstream>) -> StartupOutcome {
        self.function.upstream.store(Some(upstream.clone()));
        self.function.dispatcher.dispatch_event(|scheduler, now| scheduler.on_ready(self.id, now));
        StartupOutcome::Ready(upstream)
    }

    /// Returns the reason once the driver agrees to a stop, or `None` if it detaches.
    ///
    /// `upstream` is consumed so that its idle connections close before the stop: a graceful
    /// shutdown of the backend may wait for them.
    async fn supervise_instance(
        &mut self,
        driver: &mut impl Driver,
        upstream: Arc<Upstream>,
    ) -> Option<StopReason> {
        let function = self.function.clone();
        let selector = ProcessSelector {
            roots: Vec::from_iter(driver.get_root_process()),
            group_id: driver.get_process_group(),
        };
        let mut busy_monitor =
            BusyMonitor::new(&function, self.id, upstream.get_address(), selector);
        loop {
            let reason = tokio::select! {
                reason = self.wait_for_stop_reason(driver, &upstream) => reason,
                never = busy_monitor.answer_checks(), if function.is_restartable() => match never {},
            };
            match driver.prepare_stop(reason).await {
                StopDecision::Stop => return Some(reason),
                StopDecision::Detach => return None,
                StopDecision::Defer => {
                    let dispatcher = &self.function.dispatcher;
                    dispatcher
                        .dispatch_event(|scheduler, now| scheduler.on_stop_deferred(self.id, now));
                }
            }
        }
    }

    /// Waits until the scheduler requests a stop, or the instance exits or freezes.
    async fn wait_for_stop_reason(
        &mut self,
        driver: &mut impl Driver,
        upstream: &Upstream,
    ) -> StopReason {
        let function = &*self.function;
        let name = &*function.context.function_name;
        let group_id = driver.get_process_group();
        let monitor = LivenessMonitor { function, id: self.id, upstream, group_id };
        tokio::select! {
            biased;
            status = driver.wait_for_exit() => {
                tracing::warn!(function = name, "process exited while awake: {status}");
            }
            reason = receive_stop(&mut self.stop_receiver) => return reason,
            probe_age = monitor.wait_until_frozen(), if function.is_restartable() => {
                let seconds = probe_age.as_secs();
                tracing::warn!(function = name, "liveness probe timed out after {seconds}s");
            }
        }
        function.report_crash(self.id, self.generation);
        StopReason::Crashed
    }

    fn has_waiters(&self) -> bool {
        let dispatcher = &self.function.dispatcher;
        let (_, waiter_count) = dispatcher.with_scheduler(|scheduler| scheduler.get_load(self.id));
        waiter_count > 0
    }

    fn get_name(&self) -> &str {
        &self.function.context.function_name
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.function.upstream.store(None);
        self.function.is_unverified.store(false, Relaxed);
        if self.is_counted_as_awake {
            self.function.stats.record_instance_stop();
        }
        let rejection = self.rejection.take();
        self.function.dispatcher.end_instance(self.id, |scheduler, now| match rejection {
            Some(refusal) => scheduler.on_start_rejected(self.id, refusal, now),
            None => {
                // After a panic during startup, this begins the backoff. Otherwise it is ignored.
                scheduler.on_start_failed(self.id, now);
                scheduler.on_stopped(self.id, now);
            }
        });
    }
}

async fn receive_stop(stop_receiver: &mut StopReceiver) -> StopReason {
    stop_receiver.recv().await.unwrap_or(StopReason::Shutdown)
}

/// Returns once the function `id` has an instance newer than `generation`.
async fn wait_until_superseded(function: Arc<SharedFunction>, id: FunctionId, generation: u64) {
    let dispatcher = &function.dispatcher;
    while dispatcher.with_scheduler(|scheduler| scheduler.get_generation(id)) == generation {
        tokio::time::sleep(GENERATION_POLL_INTERVAL).await;
    }
}
