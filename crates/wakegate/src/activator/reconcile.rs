//! Applies a config to the set of functions, in two phases.
//!
//! `prepare_functions` can take seconds and leaves the previous functions serving.
//! `commit_functions` retires them, and must follow the publication of the new config: a request
//! that is routed to a removed function restarts it.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use arc_swap::{ArcSwap, ArcSwapOption};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::discovery::run_discovery;
use super::driver::DriverContext;
use super::instance::{Instance, InstanceCause};
use super::lease_cache::LeaseCache;
use super::scheduler::FunctionId;
use super::shared_function::SharedFunction;
use super::{Activator, Function};
use crate::config::{self, Backend, Config};

impl Activator {
    /// Returns the functions of `config`, in its order. Those of `previous` with the same name and
    /// backend are reused. Waits until the running backends of the others have been adopted.
    pub async fn prepare_functions(
        &self,
        config: &Config,
        previous: &[Arc<Function>],
    ) -> Vec<Arc<Function>> {
        self.remove_unreferenced_functions();
        self.resources.backends.update_functions(&config.functions);
        let previous_by_name: HashMap<_, _> =
            previous.iter().map(|function| (&*function.stats.name, function)).collect();
        let mut functions = Vec::with_capacity(config.functions.len());
        let mut adoptions = Vec::new();
        for desired in &config.functions {
            let predecessor = previous_by_name.get(&*desired.get_id()).copied();
            let previous_config = predecessor.map(|function| function.shared.context.load_config());
            if let Some((function, previous_config)) = predecessor.zip(previous_config.as_deref())
                && has_same_backend(previous_config, desired)
            {
                functions.push(function.clone());
                continue;
            }
            let predecessor_id = predecessor.and_then(|function| function.id);
            let function = self.create_function(config, desired, predecessor_id);
            if let Some(id) = function.id
                && desired.adopt
                && is_adoptable(desired, previous_config.as_deref())
            {
                adoptions.push(self.spawn_adoption(id, &function));
            }
            functions.push(function);
        }
        for adoption in adoptions {
            let _ = adoption.await;
        }
        functions
    }

    /// Applies the settings of `config` to `functions`, the result of [`Self::prepare_functions`].
    /// Retires the rest of `previous`: each stops when its in-flight requests have ended, or after
    /// `timeouts.shutdown`. The start of one that has a replacement is cancelled.
    pub fn commit_functions(
        &self,
        config: &Config,
        functions: &[Arc<Function>],
        previous: &[Arc<Function>],
    ) {
        for (function, desired) in functions.iter().zip(&config.functions) {
            function.shared.context.config.store(Arc::new(desired.clone()));
            *function.shared.response_timeout.lock() = config.timeouts.response.as_duration();
        }
        let current_ids: HashSet<_> = functions.iter().filter_map(|function| function.id).collect();
        let replaced_ids = link_successors(functions, previous);
        self.dispatcher.dispatch_event(|scheduler, now| {
            scheduler.set_capacity(config.wakes.max_awake, config.wakes.min_idle.as_duration());
            for (function, desired) in functions.iter().zip(&config.functions) {
                if let Some(id) = function.id {
                    scheduler.set_timeouts(id, desired.into());
                }
            }
            for id in previous.iter().filter_map(|function| function.id) {
                if !current_ids.contains(&id) {
                    scheduler.retire_function(id, config.timeouts.shutdown.as_duration(), now);
                }
            }
            for id in replaced_ids {
                scheduler.mark_replaced(id);
            }
            scheduler.tick(now);
        });
    }

    /// Creates the function `desired` of `config`, as the replacement of `predecessor`.
    fn create_function(
        &self,
        config: &Config,
        desired: &config::Function,
        predecessor: Option<FunctionId>,
    ) -> Arc<Function> {
        let stats = self.metrics.get_function_stats(&desired.get_id());
        let shared = Arc::new(SharedFunction {
            context: Arc::new(DriverContext {
                function_name: stats.name.clone(),
                config: ArcSwap::from_pointee(desired.clone()),
                resources: self.resources.clone(),
                recent_output: Arc::default(),
                is_behind_proxy: Default::default(),
            }),
            dispatcher: self.dispatcher.clone(),
            control_runtime: self.control_runtime.clone(),
            worker_count: self.worker_count,
            metrics: self.metrics.clone(),
            stats: stats.clone(),
            upstream: ArcSwapOption::empty(),
            response_timeout: Mutex::new(config.timeouts.response.as_duration()),
            probe_requested: Notify::new(),
            busy_check_requested: Arc::default(),
            serving_meter: Default::default(),
            is_unverified: Default::default(),
            lease_cache: LeaseCache::default(),
        });
        if !desired.can_sleep() {
            let address = desired.get_backend().get_upstream().cloned();
            shared.upstream.store(address.map(|address| shared.create_upstream(address)));
            return Arc::new(Function { stats, id: None, shared, successor: OnceLock::new() });
        }
        let id = self
            .dispatcher
            .with_scheduler(|scheduler| scheduler.add_function(desired.into(), predecessor));
        self.functions_by_id.lock().insert(id, Arc::downgrade(&shared));
        if shared.is_restartable() {
            self.dispatcher.enable_busy_checks(id, shared.busy_check_requested.clone());
        }
        if matches!(desired.get_backend(), Backend::StartStop { .. }) {
            self.control_runtime.spawn(run_discovery(Arc::downgrade(&shared), id));
        }
        Arc::new(Function { stats, id: Some(id), shared, successor: OnceLock::new() })
    }

    /// Adopts the backend of `function` if it is running. The receiver closes once that is known.
    fn spawn_adoption(&self, id: FunctionId, function: &Function) -> oneshot::Receiver<()> {
        let (completion_sender, completion_receiver) = oneshot::channel();
        let stop_receiver = self.dispatcher.begin_adoption(id);
        Instance::new(id, function.shared.clone(), stop_receiver)
            .spawn_task(InstanceCause::Adoption(completion_sender));
        completion_receiver
    }

    /// Removes from the scheduler the functions that no snapshot, request or instance references.
    fn remove_unreferenced_functions(&self) {
        let mut functions_by_id = self.functions_by_id.lock();
        for (id, _) in functions_by_id.extract_if(|_, function| function.strong_count() == 0) {
            self.dispatcher.with_scheduler(|scheduler| scheduler.remove_function(id));
        }
    }
}

/// Makes each of `functions` the successor of the function of `previous` that it replaces, and
/// returns the ids of those that were replaced.
fn link_successors(functions: &[Arc<Function>], previous: &[Arc<Function>]) -> Vec<FunctionId> {
    let functions_by_name: HashMap<_, _> =
        functions.iter().map(|function| (&*function.stats.name, function)).collect();
    let get_protocol = |function: &Function| function.shared.context.load_config().protocol;
    let mut replaced_ids = Vec::new();
    for predecessor in previous {
        let Some(&successor) = functions_by_name.get(&*predecessor.stats.name) else { continue };
        if Arc::ptr_eq(predecessor, successor) {
            continue;
        }
        replaced_ids.extend(predecessor.id);
        // A waiting request has already been prepared for the protocol of `predecessor`.
        if get_protocol(predecessor) == get_protocol(successor) {
            let _ = predecessor.successor.set(successor.clone());
        }
    }
    replaced_ids
}

/// Whether an instance of `previous` can continue as an instance of `desired`. Routes, timeouts
/// and `stop` can change under a running instance.
fn has_same_backend(previous: &config::Function, desired: &config::Function) -> bool {
    let (previous_backend, backend) = (previous.get_backend(), desired.get_backend());
    let has_same_launch = match backend {
        Backend::Command { .. } => previous.get_launch_spec() == desired.get_launch_spec(),
        _ => previous_backend.get_start_argv() == backend.get_start_argv(),
    };
    has_same_launch
        && previous_backend.get_upstream() == backend.get_upstream()
        && previous.upstream_host == desired.upstream_host
        && previous.protocol == desired.protocol
        && previous.can_sleep() == desired.can_sleep()
}

/// Whether a backend that runs at the address of `desired` belongs to it. It does not if
/// `predecessor` has started it with a different `start`, and is about to stop it.
fn is_adoptable(desired: &config::Function, predecessor: Option<&config::Function>) -> bool {
    let Backend::StartStop { upstream, start, .. } = desired.get_backend() else { return false };
    match predecessor.map(config::Function::get_backend) {
        Some(Backend::StartStop { upstream: previous_upstream, start: previous_start, .. }) => {
            previous_upstream != upstream || previous_start == start
        }
        _ => true,
    }
}
