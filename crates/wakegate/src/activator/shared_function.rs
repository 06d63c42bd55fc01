//! The state of a function that its requests and its instance task share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;

use super::busy::serving_meter::ServingMeter;
use super::dispatcher::Dispatcher;
use super::driver::DriverContext;
use super::lease_cache::LeaseCache;
use super::scheduler::FunctionId;
use crate::config::{Backend, UpstreamAddress};
use crate::telemetry::{FunctionStats, LifecycleEventKind, Metrics};
use crate::upstream::Upstream;

/// The function stays in the scheduler for as long as a reference to this exists.
pub(super) struct SharedFunction {
    pub context: Arc<DriverContext>,
    pub dispatcher: Arc<Dispatcher>,
    /// The runtime for instance tasks, which keeps them off the workers.
    pub control_runtime: Handle,
    pub worker_count: usize,
    pub metrics: Arc<Metrics>,
    pub stats: Arc<FunctionStats>,
    /// The address and connection pools of the ready instance.
    pub upstream: ArcSwapOption<Upstream>,
    /// The current `timeouts.response`.
    pub response_timeout: Mutex<Duration>,
    /// Requests a liveness probe. Notifications during a probe are coalesced into one.
    pub probe_requested: Notify,
    pub busy_check_requested: Arc<Notify>,
    pub serving_meter: ServingMeter,
    /// Whether the instance was adopted without a readiness probe, and has not passed one since.
    pub is_unverified: AtomicBool,
    pub lease_cache: LeaseCache,
}

impl SharedFunction {
    /// Creates empty connection pools for an instance at `address`.
    pub fn create_upstream(&self, address: UpstreamAddress) -> Arc<Upstream> {
        Upstream::new(address, &self.context.config.load(), self.worker_count)
    }

    /// Whether the gateway can replace a failed instance.
    pub fn is_restartable(&self) -> bool {
        !matches!(self.context.config.load().get_backend(), Backend::External { .. })
    }

    pub fn get_response_timeout(&self) -> Duration {
        *self.response_timeout.lock()
    }

    /// Stops the instance with `generation` of the function `id` as crashed. Only the first report
    /// of a crash reaches the access log.
    pub fn report_crash(&self, id: FunctionId, generation: u64) {
        self.dispatcher.dispatch_event(|scheduler, now| {
            let previous_state = scheduler.get_state(id, now);
            scheduler.on_crashed(id, generation, now);
            if scheduler.get_state(id, now) != previous_state {
                let events = &self.metrics.lifecycle_events;
                events.push_event(&self.stats.name, LifecycleEventKind::Crashed, Duration::ZERO);
            }
        });
    }
}
