//! Runs the scheduler on the system clock, and executes its actions.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::{Notify, mpsc};
use wakegate_limit::Refusal;

use super::scheduler::{Action, FunctionId, RequestToken, Scheduler, StopReason};
use crate::runtime::clock::SYSTEM_CLOCK;

pub(super) type LiveScheduler = Scheduler<Arc<dyn Waiter>>;
/// Delivers the scheduler's stop requests to one instance.
pub(super) type StopReceiver = mpsc::UnboundedReceiver<StopReason>;

/// A request that waits for a function. Its methods are called without the scheduler's lock.
pub(super) trait Waiter: Send + Sync {
    /// Starts an instance of the function, with this request as the trigger. The instance must
    /// call [`Dispatcher::end_instance`] when it ends.
    fn start_instance(&self, stop_receiver: StopReceiver);

    /// Delivers the outcome of the wait. Called at most once.
    fn complete_wait(&self, outcome: Result<RequestToken, Refusal>);
}

/// The scheduler behind a mutex, with a channel to each running instance.
#[derive(Default)]
pub(super) struct Dispatcher {
    state: Mutex<DispatcherState>,
    deadline_changed: Notify,
    instance_ended: Notify,
}

#[derive(Default)]
struct DispatcherState {
    scheduler: LiveScheduler,
    stop_senders: HashMap<FunctionId, mpsc::UnboundedSender<StopReason>>,
    /// The entry of a removed function is replaced when its id is reused.
    busy_check_signals: HashMap<FunctionId, Arc<Notify>>,
}

/// A call to a [`Waiter`], deferred until the lock is released because it can lock again.
enum WaiterCall {
    StartInstance(StopReceiver),
    CompleteWait(Result<RequestToken, Refusal>),
}

impl Dispatcher {
    /// Calls `operation`, which must not produce an action or change the next deadline.
    pub fn with_scheduler<T>(&self, operation: impl FnOnce(&mut LiveScheduler) -> T) -> T {
        operation(&mut self.state.lock().scheduler)
    }

    /// Calls `event` with the scheduler and the current time, and executes the resulting actions.
    pub fn dispatch_event<T>(&self, event: impl FnOnce(&mut LiveScheduler, Duration) -> T) -> T {
        self.update_state(|state, now| event(&mut state.scheduler, now))
    }

    /// Marks `function` as waking, and returns the stop channel for the adopting instance.
    pub fn begin_adoption(&self, function: FunctionId) -> StopReceiver {
        self.update_state(|state, now| {
            state.scheduler.begin_adoption(function, now);
            state.register_instance(function)
        })
    }

    /// Like [`Self::begin_adoption`], but returns `None` unless `function` is still asleep.
    pub fn try_begin_adoption(&self, function: FunctionId) -> Option<StopReceiver> {
        self.update_state(|state, now| {
            if !state.scheduler.can_adopt(function, now) {
                return None;
            }
            state.scheduler.begin_adoption(function, now);
            Some(state.register_instance(function))
        })
    }

    /// Enables the busy checks of `function`. `signal` is notified when one is requested.
    pub fn enable_busy_checks(&self, function: FunctionId, signal: Arc<Notify>) {
        let mut state = self.state.lock();
        state.scheduler.enable_busy_checks(function);
        state.busy_check_signals.insert(function, signal);
    }

    /// Unregisters the instance of `function`, and dispatches `event`, which reports its end.
    pub fn end_instance(
        &self,
        function: FunctionId,
        event: impl FnOnce(&mut LiveScheduler, Duration),
    ) {
        self.update_state(|state, now| {
            state.stop_senders.remove(&function);
            event(&mut state.scheduler, now);
        });
        self.instance_ended.notify_one();
    }

    /// Requests a stop of every instance, and waits until all have ended.
    pub async fn stop_all(&self) {
        self.update_state(|state, _| {
            state.scheduler.stop_all();
            // The scheduler skips an instance that is stopping, but its driver may defer that stop.
            for sender in state.stop_senders.values() {
                let _ = sender.send(StopReason::Shutdown);
            }
        });
        while !self.state.lock().stop_senders.is_empty() {
            self.instance_ended.notified().await;
        }
    }

    /// Ticks the scheduler at each of its deadlines. Never returns.
    pub async fn run_timer(self: Arc<Self>) {
        loop {
            let Some(deadline) = self.with_scheduler(|scheduler| scheduler.get_next_deadline())
            else {
                self.deadline_changed.notified().await;
                continue;
            };
            let delay = deadline.saturating_sub(SYSTEM_CLOCK.now());
            if tokio::time::timeout(delay, self.deadline_changed.notified()).await.is_err() {
                self.dispatch_event(Scheduler::tick);
            }
        }
    }

    fn update_state<T>(&self, update: impl FnOnce(&mut DispatcherState, Duration) -> T) -> T {
        let mut state = self.state.lock();
        let previous_deadline = state.scheduler.get_next_deadline();
        let output = update(&mut state, SYSTEM_CLOCK.now());
        if state.scheduler.get_next_deadline() != previous_deadline {
            self.deadline_changed.notify_one();
        }
        let mut calls = SmallVec::<[_; 1]>::new();
        while let Some(action) = state.scheduler.poll_action() {
            match action {
                Action::Start { function, trigger } => {
                    let stop_receiver = state.register_instance(function);
                    calls.push((trigger, WaiterCall::StartInstance(stop_receiver)));
                }
                Action::CheckBusy { function } => state.busy_check_signals[&function].notify_one(),
                Action::Stop { function, reason } => {
                    if let Some(sender) = state.stop_senders.get(&function) {
                        let _ = sender.send(reason);
                    }
                }
                Action::Admit { caller, token } => {
                    calls.push((caller, WaiterCall::CompleteWait(Ok(token))));
                }
                Action::Refuse { caller, refusal } => {
                    calls.push((caller, WaiterCall::CompleteWait(Err(refusal))));
                }
            }
        }
        drop(state);
        for (waiter, call) in calls {
            match call {
                WaiterCall::StartInstance(stop_receiver) => waiter.start_instance(stop_receiver),
                WaiterCall::CompleteWait(outcome) => waiter.complete_wait(outcome),
            }
        }
        output
    }
}

impl DispatcherState {
    fn register_instance(&mut self, function: FunctionId) -> StopReceiver {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.stop_senders.insert(function, sender);
        receiver
    }
}
