//! Busy checks, which precede the idle stops and evictions of the functions that enable them.

use std::time::Duration;

use super::function_state::BusyCheck;
use super::{
    Action, BusyReason, BusyReport, FunctionId, IdlePeriod, STOP_RETRY_DELAY, Scheduler, StopReason,
};

impl<C: Clone> Scheduler<C> {
    /// Makes an [`Action::CheckBusy`] precede each idle stop and eviction of `function`.
    pub fn enable_busy_checks(&mut self, function: FunctionId) {
        self.functions[function].busy_check = BusyCheck::Required;
    }

    /// Whether the owner has yet to call [`Self::on_busy_checked`] for `function`.
    pub fn is_busy_check_pending(&self, function: FunctionId) -> bool {
        self.functions[function].busy_check == BusyCheck::Pending
    }

    /// The check of `function` has ended. With a `report`, its stop is postponed. Without one, it
    /// is stopped if the stop is still due.
    pub fn on_busy_checked(
        &mut self,
        function: FunctionId,
        report: Option<BusyReport>,
        now: Duration,
    ) {
        if !self.is_busy_check_pending(function) {
            return;
        }
        let state = &mut self.functions[function];
        state.busy_reason = report.map(|report| report.reason);
        if let Some(report) = report {
            state.busy_check = BusyCheck::Required;
            state.earliest_idle_stop = now + report.recheck_delay.max(STOP_RETRY_DELAY);
            state.earliest_stop = now + STOP_RETRY_DELAY;
            self.tick(now);
            return;
        }
        // The result is valid only for this tick.
        state.busy_check = BusyCheck::Skipped;
        self.tick(now);
        self.functions[function].busy_check = BusyCheck::Required;
    }

    /// Why `function` is awake, if its latest check has postponed a stop.
    pub fn get_busy_reason(&self, function: FunctionId) -> Option<BusyReason> {
        let state = &self.functions[function];
        if state.is_idle() { state.busy_reason } else { None }
    }

    /// The current idle period of `function`, or `None` unless it is awake and idle.
    pub fn get_idle_period(&self, function: FunctionId) -> Option<IdlePeriod> {
        let state = &self.functions[function];
        if !state.is_idle() {
            return None;
        }
        Some(IdlePeriod { started_at: state.idle_since, check_at: state.get_idle_deadline() })
    }

    /// Stops `function` for `reason`, or requests a busy check first.
    pub(super) fn stop_unless_busy(
        &mut self,
        function: FunctionId,
        reason: StopReason,
        now: Duration,
    ) {
        let state = &mut self.functions[function];
        if state.busy_check == BusyCheck::Required && state.retired_at.is_none() {
            state.busy_check = BusyCheck::Pending;
            self.actions.push_back(Action::CheckBusy { function });
        } else {
            self.drain_function(function, reason, now);
        }
    }
}
