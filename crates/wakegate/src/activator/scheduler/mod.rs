//! The lifecycle of every function, as a sans-I/O state machine.
//!
//! Events and `now` are the input; [`Action`]s and the next deadline are the output. The owner
//! responds to each `Start` with [`Scheduler::on_ready`], [`Scheduler::on_start_failed`] or
//! [`Scheduler::on_start_rejected`], and reports the end of every instance that was not rejected
//! with [`Scheduler::on_stopped`]. Each enqueued caller of type `C` is returned exactly once.

mod busy;
mod function_state;
#[cfg(test)]
mod tests;
mod tick;
mod types;

use std::collections::VecDeque;
use std::time::Duration;

use slab::Slab;
use wakegate_limit::{Refusal, RefusalKind};

use function_state::{BusyCheck, FunctionState, Phase, Waiter};
pub use types::{
    Action, BusyReason, BusyReport, FunctionId, IdlePeriod, LifecycleState, LifecycleTimeouts,
    RequestToken, StopReason, WaiterId,
};

const INITIAL_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// A crash sooner than this after readiness is early. A second one in succession begins a backoff.
const MIN_STABLE_UPTIME: Duration = Duration::from_secs(10);
/// The minimum time between a deferred stop, or a check that found a function busy, and the next attempt.
const STOP_RETRY_DELAY: Duration = Duration::from_secs(1);
/// The `Retry-After` for waiters whose start is cancelled.
const CANCELLED_RETRY_AFTER: Duration = Duration::from_secs(1);

/// Decides when functions start and stop. `C` is the owner's handle to a waiting caller.
pub struct Scheduler<C> {
    functions: Slab<FunctionState<C>>,
    /// The functions that need a start, in FIFO order.
    start_queue: VecDeque<FunctionId>,
    actions: VecDeque<Action<C>>,
    max_awake: usize,
    min_idle: Duration,
    /// Never later than the earliest time-driven transition.
    next_deadline: Option<Duration>,
    last_waiter_id: WaiterId,
    is_closed: bool,
}

impl<C: Clone> Default for Scheduler<C> {
    fn default() -> Self {
        Self {
            functions: Slab::new(),
            start_queue: VecDeque::new(),
            actions: VecDeque::new(),
            max_awake: usize::MAX,
            min_idle: Duration::ZERO,
            next_deadline: None,
            last_waiter_id: 0,
            is_closed: false,
        }
    }
}

impl<C: Clone> Scheduler<C> {
    /// Sets the instance limit `max_awake` (0 disables it), and the idle time `min_idle` after
    /// which an instance can be evicted. Takes effect at the next [`Self::tick`].
    pub fn set_capacity(&mut self, max_awake: u32, min_idle: Duration) {
        self.max_awake = if max_awake == 0 { usize::MAX } else { max_awake as usize };
        self.min_idle = min_idle;
    }

    /// Adds an asleep function. It starts only after `predecessor` has stopped, or has been
    /// retired for the handover timeout.
    pub fn add_function(
        &mut self,
        timeouts: LifecycleTimeouts,
        predecessor: Option<FunctionId>,
    ) -> FunctionId {
        self.functions.insert(FunctionState::new(timeouts, predecessor))
    }

    /// Replaces the timeouts of `function`. Takes effect at the next [`Self::tick`].
    pub fn set_timeouts(&mut self, function: FunctionId, timeouts: LifecycleTimeouts) {
        self.functions[function].timeouts = timeouts;
    }

    /// Makes `function` stop as soon as it is idle, and at the latest after `drain_timeout`. Takes
    /// effect at the next [`Self::tick`].
    pub fn retire_function(
        &mut self,
        function: FunctionId,
        drain_timeout: Duration,
        now: Duration,
    ) {
        let state = &mut self.functions[function];
        state.retired_at.get_or_insert(now);
        state.drain_deadline = state.drain_deadline.min(now + drain_timeout);
    }

    /// Cancels the start of the retired `function`, and refuses its present and future waiters,
    /// which can wait for its replacement instead.
    pub fn mark_replaced(&mut self, function: FunctionId) {
        self.functions[function].is_replaced = true;
        self.cancel_start(function, StopReason::Replaced);
    }

    /// Removes `function`, which must have no instance, request or waiter. Its successor inherits
    /// its predecessor.
    pub fn remove_function(&mut self, function: FunctionId) {
        let removed = self.functions.remove(function);
        self.start_queue.retain(|&queued| queued != function);
        for (_, state) in &mut self.functions {
            if state.predecessor == Some(function) {
                state.predecessor = removed.predecessor;
            }
        }
    }

    /// Begins a request if `function` is awake. Unless `is_no_wake`, this also cancels a stop
    /// that is still waiting for no-wake requests.
    pub fn try_begin_request(
        &mut self,
        function: FunctionId,
        is_no_wake: bool,
    ) -> Option<RequestToken> {
        let state = &mut self.functions[function];
        match state.phase {
            Phase::Awake => {}
            Phase::Draining { .. } if !is_no_wake => state.phase = Phase::Awake,
            _ => return None,
        }
        Some(state.begin_request(function, is_no_wake))
    }

    /// Ends the request of `token`.
    pub fn end_request(&mut self, token: RequestToken, now: Duration) {
        let state = &mut self.functions[token.function];
        state.end_request(token, now);
        if state.active_request_count > 0 {
            return;
        }
        // The common case avoids `tick`, which is linear in the function count.
        if state.phase == Phase::Awake && self.start_queue.is_empty() {
            self.next_deadline = self.next_deadline.into_iter().chain(state.get_deadline()).min();
        } else {
            self.tick(now);
        }
    }

    /// Whether a caller enqueued at `now` would be the trigger of a start of `function`.
    pub fn would_trigger_start(&self, function: FunctionId, now: Duration) -> bool {
        let state = &self.functions[function];
        matches!(state.get_lifecycle_state(now), LifecycleState::Asleep | LifecycleState::Stopping)
            && state.waiters.is_empty()
    }

    /// Makes `caller` wait for `function`, and schedules a start if one is needed.
    pub fn enqueue_waiter(&mut self, function: FunctionId, caller: C, now: Duration) -> WaiterId {
        self.last_waiter_id += 1;
        let id = self.last_waiter_id;
        if let Some(token) = self.try_begin_request(function, false) {
            self.actions.push_back(Action::Admit { caller, token });
            return id;
        }
        let state = &mut self.functions[function];
        if self.is_closed || state.is_replaced || now < state.retry_at {
            let refusal = build_wake_failed_refusal(state.retry_at.saturating_sub(now));
            self.actions.push_back(Action::Refuse { caller, refusal });
            return id;
        }
        let deadline = now + state.timeouts.wake_timeout;
        state.waiters.push_back(Waiter { id, deadline, caller });
        if state.waiters.len() == 1 {
            self.enqueue_start(function, now);
        }
        id
    }

    /// Removes `waiter` and returns its caller, if it still waits. A start that it triggered
    /// continues.
    pub fn cancel_waiter(&mut self, function: FunctionId, waiter: WaiterId) -> Option<C> {
        let waiters = &mut self.functions[function].waiters;
        let index = waiters.binary_search_by_key(&waiter, |queued| queued.id).ok()?;
        waiters.remove(index).map(|removed| removed.caller)
    }

    /// Marks the asleep `function` as waking while the owner checks whether it is already
    /// running. The owner responds as to a `Start`.
    pub fn begin_adoption(&mut self, function: FunctionId, now: Duration) {
        self.functions[function].begin_waking(None, now);
        self.tick(now);
    }

    /// Whether `function` is asleep, is not about to start, and has no running predecessor.
    pub fn can_adopt(&self, function: FunctionId, now: Duration) -> bool {
        let state = &self.functions[function];
        !self.is_closed
            && state.get_lifecycle_state(now) == LifecycleState::Asleep
            && state.waiters.is_empty()
            && state.retired_at.is_none()
            && self.get_handover_deadline(function).is_none()
    }

    /// Records which requests to `function` are in flight when a liveness probe is sent.
    pub fn begin_probe(&mut self, function: FunctionId) {
        let state = &mut self.functions[function];
        state.probe_epoch = state.probe_epoch.wrapping_add(1);
        state.pre_probe_request_count = state.get_request_count();
    }

    /// Whether a request that began before the latest [`Self::begin_probe`] is still in flight.
    pub fn has_pre_probe_requests(&self, function: FunctionId) -> bool {
        self.functions[function].pre_probe_request_count > 0
    }

    /// The instance of `function` is ready: admits the waiters and resets the backoff.
    pub fn on_ready(&mut self, function: FunctionId, now: Duration) {
        if self.functions[function].is_waking() {
            self.functions[function].consecutive_failure_count = 0;
            self.functions[function].ready_at = now;
            self.functions[function].idle_since = now;
            self.mark_ready(function);
        }
        self.tick(now);
    }

    /// No instance was started. The trigger gets `refusal`, and the next waiter becomes the
    /// trigger of a new start.
    pub fn on_start_rejected(&mut self, function: FunctionId, refusal: Refusal, now: Duration) {
        if let Phase::Waking { trigger: Some(waiter), .. } = self.functions[function].phase
            && let Some(caller) = self.cancel_waiter(function, waiter)
        {
            self.actions.push_back(Action::Refuse { caller, refusal });
        }
        self.on_stopped(function, now);
    }

    /// The start failed, and the owner is stopping the instance: refuses the waiters and begins
    /// the backoff. Ignored unless `function` is waking.
    pub fn on_start_failed(&mut self, function: FunctionId, now: Duration) {
        if self.functions[function].is_waking() {
            let refusal = self.begin_backoff(function, now);
            self.refuse_waiters(function, &refusal);
        }
        self.tick(now);
    }

    /// The instance with `generation` failed after it became ready. Ignored if that instance has
    /// already been sent a stop.
    pub fn on_crashed(&mut self, function: FunctionId, generation: u64, now: Duration) {
        let state = &mut self.functions[function];
        if state.generation != generation || !state.is_serving() {
            return;
        }
        if now.saturating_sub(state.ready_at) >= MIN_STABLE_UPTIME {
            state.early_crash_count = 0;
        } else {
            if let Some(backoff_count) = state.early_crash_count.checked_sub(1) {
                state.retry_at = now + compute_backoff(backoff_count);
            }
            state.early_crash_count = state.early_crash_count.saturating_add(1);
        }
        self.request_stop(function, StopReason::Crashed);
        self.tick(now);
    }

    /// The adopted instance with `generation` failed its first readiness probe.
    pub fn on_not_ready(&mut self, function: FunctionId, generation: u64, now: Duration) {
        let state = &self.functions[function];
        if state.generation == generation && state.is_serving() {
            self.request_stop(function, StopReason::NotReady);
            self.tick(now);
        }
    }

    /// The owner did not execute a `Stop`, so `function` is awake again. Its idle timer does not
    /// restart.
    pub fn on_stop_deferred(&mut self, function: FunctionId, now: Duration) {
        self.functions[function].earliest_stop = now + STOP_RETRY_DELAY;
        self.mark_ready(function);
        self.tick(now);
    }

    /// The instance of `function` has ended.
    pub fn on_stopped(&mut self, function: FunctionId, now: Duration) {
        self.functions[function].phase = Phase::Asleep;
        self.enqueue_start(function, now);
    }

    /// Refuses all waiters, cancels the starts in progress and disables new ones. Awake functions
    /// continue to serve.
    pub fn close(&mut self, now: Duration) {
        self.is_closed = true;
        for function in self.collect_function_ids() {
            self.cancel_start(function, StopReason::Shutdown);
        }
        self.tick(now);
    }

    /// Stops every awake function, regardless of its in-flight requests.
    pub fn stop_all(&mut self) {
        for function in self.collect_function_ids() {
            if self.functions[function].is_serving() {
                self.request_stop(function, StopReason::Shutdown);
            }
        }
    }

    /// Removes and returns the oldest pending action.
    pub fn poll_action(&mut self) -> Option<Action<C>> {
        self.actions.pop_front()
    }

    /// When [`Self::tick`] must next be called.
    pub fn get_next_deadline(&self) -> Option<Duration> {
        self.next_deadline
    }

    pub fn get_state(&self, function: FunctionId, now: Duration) -> LifecycleState {
        self.functions[function].get_lifecycle_state(now)
    }

    /// The generation of the latest instance of `function`.
    pub fn get_generation(&self, function: FunctionId) -> u64 {
        self.functions[function].generation
    }

    /// The in-flight request count and the waiter count of `function`.
    pub fn get_load(&self, function: FunctionId) -> (u32, usize) {
        let state = &self.functions[function];
        (state.get_request_count(), state.waiters.len())
    }

    /// Refuses the waiters of `function`, and stops it for `reason` if it is waking.
    fn cancel_start(&mut self, function: FunctionId, reason: StopReason) {
        self.refuse_waiters(function, &build_wake_failed_refusal(CANCELLED_RETRY_AFTER));
        if self.functions[function].is_waking() {
            self.request_stop(function, reason);
        }
    }

    fn mark_ready(&mut self, function: FunctionId) {
        let state = &mut self.functions[function];
        state.phase = Phase::Awake;
        while let Some(Waiter { caller, .. }) = state.waiters.pop_front() {
            let token = state.begin_request(function, false);
            self.actions.push_back(Action::Admit { caller, token });
        }
    }

    fn enqueue_start(&mut self, function: FunctionId, now: Duration) {
        if !self.start_queue.contains(&function) {
            self.start_queue.push_back(function);
        }
        self.tick(now);
    }

    /// Records a failed start of `function`, and returns the refusal for its waiters.
    fn begin_backoff(&mut self, function: FunctionId, now: Duration) -> Refusal {
        let state = &mut self.functions[function];
        let backoff = compute_backoff(state.consecutive_failure_count);
        state.consecutive_failure_count = state.consecutive_failure_count.saturating_add(1);
        state.phase = Phase::Stopping;
        state.retry_at = now + backoff;
        build_wake_failed_refusal(backoff)
    }

    fn request_stop(&mut self, function: FunctionId, reason: StopReason) {
        let state = &mut self.functions[function];
        state.phase = Phase::Stopping;
        if state.busy_check == BusyCheck::Pending {
            state.busy_check = BusyCheck::Required;
        }
        if matches!(reason, StopReason::Idle | StopReason::Evicted) {
            state.early_crash_count = 0;
        }
        self.actions.push_back(Action::Stop { function, reason });
    }

    fn refuse_waiters(&mut self, function: FunctionId, refusal: &Refusal) {
        for Waiter { caller, .. } in self.functions[function].waiters.drain(..) {
            self.actions.push_back(Action::Refuse { caller, refusal: refusal.clone() });
        }
    }

    fn collect_function_ids(&self) -> Vec<FunctionId> {
        self.functions.iter().map(|(function, _)| function).collect()
    }
}

/// The backoff that follows `backoff_count` earlier ones in succession.
fn compute_backoff(backoff_count: u32) -> Duration {
    INITIAL_BACKOFF.saturating_mul(2_u32.saturating_pow(backoff_count)).min(MAX_BACKOFF)
}

fn build_wake_failed_refusal(retry_after: Duration) -> Refusal {
    Refusal::new(RefusalKind::WakeFailed).with_retry_after(retry_after)
}
