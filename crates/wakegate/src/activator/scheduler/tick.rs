//! The transitions that time and capacity cause: timeouts, idle stops, starts and evictions.

use std::time::Duration;

use wakegate_limit::internal::LimitValue;
use wakegate_limit::{Refusal, RefusalKind};

use super::function_state::{BusyCheck, FunctionState, Phase, Waiter};
use super::{Action, FunctionId, Scheduler, StopReason};

impl<C: Clone> Scheduler<C> {
    /// Applies every transition that is due at `now`, and recomputes the next deadline.
    pub fn tick(&mut self, now: Duration) {
        while let Some(function) = self.find_expired_function(now) {
            self.expire_phase(function, now);
        }
        self.start_queued_functions(now);
        self.expire_waiters(now);
        self.next_deadline = self.compute_next_deadline(now);
    }

    fn find_expired_function(&self, now: Duration) -> Option<FunctionId> {
        self.functions
            .iter()
            .find(|(_, state)| state.get_deadline().is_some_and(|deadline| deadline <= now))
            .map(|(function, _)| function)
    }

    fn expire_phase(&mut self, function: FunctionId, now: Duration) {
        let state = &self.functions[function];
        match state.phase {
            Phase::Waking { .. } => {
                let limit = LimitValue::Duration(state.timeouts.wake_timeout);
                let refusal = self.begin_backoff(function, now).with_limit("wake_timeout", limit);
                self.refuse_waiters(function, &refusal);
                self.request_stop(function, StopReason::StartFailed);
            }
            Phase::Draining { reason, .. } => self.request_stop(function, reason),
            _ if state.active_request_count > 0 => {
                self.request_stop(function, StopReason::Replaced)
            }
            _ if state.retired_at.is_some() => {
                self.drain_function(function, StopReason::Replaced, now);
            }
            _ => self.stop_unless_busy(function, StopReason::Idle, now),
        }
    }

    /// Stops `function` when its no-wake requests have ended, or after `stop_grace`.
    pub(super) fn drain_function(
        &mut self,
        function: FunctionId,
        reason: StopReason,
        now: Duration,
    ) {
        let state = &mut self.functions[function];
        if state.no_wake_request_count == 0 {
            self.request_stop(function, reason);
        } else {
            state.phase = Phase::Draining { deadline: now + state.timeouts.stop_grace, reason };
        }
    }

    /// Starts queued functions up to `max_awake`, and evicts idle ones for the remainder.
    fn start_queued_functions(&mut self, now: Duration) {
        self.start_queue.retain(|&function| self.functions[function].needs_start());
        if self.start_queue.is_empty() {
            return;
        }
        let instance_count = self.count_functions(|state| state.phase != Phase::Asleep);
        let mut free_capacity = self.max_awake.saturating_sub(instance_count);
        // Adoption, or a reload that lowers `max_awake`, can leave more instances than the limit.
        let mut required_stop_count = instance_count.saturating_sub(self.max_awake);

        for function in std::mem::take(&mut self.start_queue) {
            let is_blocked = self.get_handover_deadline(function).is_some_and(|time| time > now);
            let state = &mut self.functions[function];
            if free_capacity > 0 && state.phase == Phase::Asleep && !is_blocked {
                free_capacity -= 1;
                let trigger = &state.waiters[0];
                self.actions.push_back(Action::Start { function, trigger: trigger.caller.clone() });
                state.begin_waking(Some(trigger.id), now);
                continue;
            }
            self.start_queue.push_back(function);
            if free_capacity == 0 {
                required_stop_count += 1;
            }
        }
        for _ in self.count_functions(FunctionState::is_stop_expected)..required_stop_count {
            match self.find_eviction_candidate() {
                Some((function, evictable_at)) if evictable_at <= now => {
                    self.stop_unless_busy(function, StopReason::Evicted, now);
                }
                _ => break,
            }
        }
    }

    /// Refuses the waiters whose function has not been started within `wake_timeout`.
    fn expire_waiters(&mut self, now: Duration) {
        for &function in &self.start_queue {
            let is_blocked = self.get_handover_deadline(function).is_some_and(|time| time > now);
            let state = &mut self.functions[function];
            // A stop always ends, so waiters for the function's own stop do not expire.
            if state.phase != Phase::Asleep {
                continue;
            }
            let (name, value) = if is_blocked {
                ("wake_timeout", LimitValue::Duration(state.timeouts.wake_timeout))
            } else {
                ("wakes.max_awake", LimitValue::Count(self.max_awake as u64))
            };
            let expired_count =
                state.waiters.iter().take_while(|waiter| waiter.deadline <= now).count();
            for Waiter { caller, .. } in state.waiters.drain(..expired_count) {
                let refusal = Refusal::new(RefusalKind::Overloaded)
                    .with_retry_after(self.min_idle)
                    .with_limit(name, value);
                self.actions.push_back(Action::Refuse { caller, refusal });
            }
        }
    }

    fn compute_next_deadline(&self, now: Duration) -> Option<Duration> {
        let phase_deadlines = self.functions.iter().filter_map(|(_, state)| state.get_deadline());
        if self.start_queue.is_empty() {
            return phase_deadlines.min();
        }
        let evictable_at = self.find_eviction_candidate().map(|(_, time)| time);
        let queue_deadlines = self
            .start_queue
            .iter()
            .filter(|&&function| self.functions[function].phase == Phase::Asleep)
            .flat_map(|&function| {
                let first_waiter = self.functions[function].waiters.front();
                [first_waiter.map(|waiter| waiter.deadline), self.get_handover_deadline(function)]
            })
            .chain([evictable_at])
            .flatten()
            .filter(|&deadline| deadline > now && deadline < Duration::MAX);
        phase_deadlines.chain(queue_deadlines).min()
    }

    /// The least recently used idle function, and the time from which it can be evicted. A
    /// function that was found busy is ordered by its next check, so that others precede it.
    fn find_eviction_candidate(&self) -> Option<(FunctionId, Duration)> {
        self.functions
            .iter()
            .filter(|(_, state)| state.is_idle() && state.busy_check != BusyCheck::Pending)
            .map(|(function, state)| {
                (function, state.earliest_stop.max(state.idle_since + self.min_idle))
            })
            .min_by_key(|&(_, evictable_at)| evictable_at)
    }

    /// The earliest start time that all predecessors of `function` allow.
    pub(super) fn get_handover_deadline(&self, function: FunctionId) -> Option<Duration> {
        let get_predecessor = |&function: &FunctionId| self.functions[function].predecessor;
        std::iter::successors(get_predecessor(&function), get_predecessor)
            .filter_map(|predecessor| self.functions[predecessor].get_handover_deadline())
            .max()
    }

    fn count_functions(&self, predicate: impl Fn(&FunctionState<C>) -> bool) -> usize {
        self.functions.iter().filter(|(_, state)| predicate(state)).count()
    }
}
