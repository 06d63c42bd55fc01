//! The request path's handle to a function.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::oneshot;
use wakegate_limit::{Refusal, RefusalKind};

use super::dispatcher::{Dispatcher, StopReceiver, Waiter};
use super::guard::ActivityGuard;
use super::instance::{Instance, InstanceCause};
use super::readiness;
use super::scheduler::{BusyReason, FunctionId, LifecycleState, RequestToken, WaiterId};
use super::shared_function::SharedFunction;
use super::wake_request::WakeRequest;
use crate::telemetry::FunctionStats;

/// A configured function. It survives every reload that leaves its backend unchanged.
pub struct Function {
    pub stats: Arc<FunctionStats>,
    /// `None` if the function is always awake, and therefore not in the scheduler.
    pub(super) id: Option<FunctionId>,
    pub(super) shared: Arc<SharedFunction>,
    /// The replacement of this function, which takes over its waiters.
    pub(super) successor: OnceLock<Arc<Function>>,
}

impl Function {
    /// Begins a request if the function is awake. If `is_no_wake`, the request is not activity.
    pub fn try_begin_request(&self, is_no_wake: bool) -> Option<ActivityGuard> {
        let Some(id) = self.id else { return Some(ActivityGuard::new(self.shared.clone(), None)) };
        // `wake` probes the instance first. A no-wake request cannot call it.
        if !is_no_wake && self.shared.is_unverified.load(Relaxed) {
            return None;
        }
        let dispatcher = &self.shared.dispatcher;
        let token =
            dispatcher.with_scheduler(|scheduler| scheduler.try_begin_request(id, is_no_wake))?;
        Some(ActivityGuard::new(self.shared.clone(), Some(token)))
    }

    /// Begins `request` once the function is awake, and starts the function if necessary.
    /// Dropping the future cancels the wait, but not the start.
    pub async fn wake(&self, request: WakeRequest) -> Result<ActivityGuard, Refusal> {
        let request = Arc::new(request);
        let mut function = self;
        loop {
            let result = function.wait_for_instance(request.clone()).await;
            match (&result, function.successor.get()) {
                (Err(refusal), Some(successor)) if refusal.kind() == RefusalKind::WakeFailed => {
                    function = successor;
                }
                _ => return result,
            }
        }
    }

    /// Like [`Self::wake`], but for this version of the function only.
    async fn wait_for_instance(&self, request: Arc<WakeRequest>) -> Result<ActivityGuard, Refusal> {
        let function = &self.shared;
        let Some(id) = self.id else { return Ok(ActivityGuard::new(function.clone(), None)) };
        let dispatcher = &function.dispatcher;
        if function.is_unverified.load(Relaxed) {
            self.verify_instance(id).await;
        }
        // The budgets are checked before the wait, which could evict another function. Adopting a
        // backend that another node runs needs no budget.
        if dispatcher.dispatch_event(|scheduler, now| scheduler.would_trigger_start(id, now))
            && let Err(refusal) = request.check_budget()
            && !function.lease_cache.is_backend_leased(&function.context).await
        {
            return Err(refusal);
        }
        let (sender, receiver) = oneshot::channel();
        let pending_wake = Arc::new(PendingWake {
            id,
            function: function.clone(),
            request,
            outcome_sender: Mutex::new(Some(sender)),
        });
        let waiter = dispatcher
            .dispatch_event(|scheduler, now| scheduler.enqueue_waiter(id, pending_wake, now));
        let _cancel_on_drop = CancelOnDrop { dispatcher, function: id, waiter };
        receiver.await.unwrap_or_else(|_| Err(RefusalKind::WakeFailed.into()))
    }

    /// Probes the discovered instance of the function `id`. If it is not ready, it is released, so
    /// that a wake runs `start` and waits for readiness.
    async fn verify_instance(&self, id: FunctionId) {
        let function = &self.shared;
        let dispatcher = &function.dispatcher;
        let generation = dispatcher.with_scheduler(|scheduler| scheduler.get_generation(id));
        let Some(upstream) = function.upstream.load_full() else { return };
        if readiness::probe_once(&upstream, &function.context.load_config()).await.is_ok() {
            function.is_unverified.store(false, Relaxed);
        } else {
            dispatcher.dispatch_event(|scheduler, now| scheduler.on_not_ready(id, generation, now));
        }
    }

    /// Why the function is awake without requests, if a busy check has postponed its stop.
    pub fn get_busy_reason(&self) -> Option<BusyReason> {
        let id = self.id?;
        self.shared.dispatcher.with_scheduler(|scheduler| scheduler.get_busy_reason(id))
    }

    /// Whether a request would be forwarded now, without a wake.
    pub fn is_awake(&self) -> bool {
        self.get_status().is_none_or(|(state, ..)| state == LifecycleState::Awake)
    }

    /// The lifecycle state, the in-flight request count and the waiter count, or `None` if the
    /// function is always awake.
    pub fn get_status(&self) -> Option<(LifecycleState, u32, usize)> {
        let id = self.id?;
        self.shared.dispatcher.dispatch_event(|scheduler, now| {
            let (request_count, waiter_count) = scheduler.get_load(id);
            Some((scheduler.get_state(id, now), request_count, waiter_count))
        })
    }
}

/// A [`Function::wake`] call, as it is queued in the scheduler.
struct PendingWake {
    id: FunctionId,
    function: Arc<SharedFunction>,
    request: Arc<WakeRequest>,
    outcome_sender: Mutex<Option<oneshot::Sender<Result<ActivityGuard, Refusal>>>>,
}

impl Waiter for PendingWake {
    fn start_instance(&self, stop_receiver: StopReceiver) {
        let cause = InstanceCause::Wake(self.request.clone());
        Instance::new(self.id, self.function.clone(), stop_receiver).spawn_task(cause);
    }

    fn complete_wait(&self, outcome: Result<RequestToken, Refusal>) {
        // If the caller has disconnected, dropping the guard ends the request.
        let outcome = outcome.map(|token| ActivityGuard::new(self.function.clone(), Some(token)));
        let sender = self.outcome_sender.lock().take();
        if let Some(sender) = sender {
            let _ = sender.send(outcome);
        }
    }
}

/// Removes `waiter` from the scheduler's queue when its caller disconnects.
struct CancelOnDrop<'a> {
    dispatcher: &'a Dispatcher,
    function: FunctionId,
    waiter: WaiterId,
}

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        self.dispatcher
            .with_scheduler(|scheduler| scheduler.cancel_waiter(self.function, self.waiter));
    }
}
