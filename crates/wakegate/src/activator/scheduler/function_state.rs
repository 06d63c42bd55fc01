//! The scheduler's state for one function.

use std::collections::VecDeque;
use std::time::Duration;

use super::types::{
    BusyReason, FunctionId, LifecycleState, LifecycleTimeouts, RequestToken, StopReason, WaiterId,
};

/// How long a replacement waits for its predecessor's requests before both run concurrently.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(2);

/// The internal counterpart of [`LifecycleState`], with the data of each state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Asleep,
    /// `trigger` is the waiter that caused the start, or `None` for an adoption.
    Waking {
        deadline: Duration,
        trigger: Option<WaiterId>,
    },
    Awake,
    /// A stop is due and waits until `deadline` for no-wake requests. New ones are not admitted.
    Draining {
        deadline: Duration,
        reason: StopReason,
    },
    Stopping,
}

/// What an idle stop or an eviction does about a busy check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BusyCheck {
    /// It proceeds without one.
    Skipped,
    /// It requests one.
    Required,
    /// It waits for the result. The function stays awake meanwhile.
    Pending,
}

/// A caller that waits for the function to become ready.
pub(super) struct Waiter<C> {
    pub id: WaiterId,
    /// When the wait for capacity under `max_awake` expires.
    pub deadline: Duration,
    pub caller: C,
}

pub(super) struct FunctionState<C> {
    pub timeouts: LifecycleTimeouts,
    pub phase: Phase,
    /// Sorted by [`Waiter::id`].
    pub waiters: VecDeque<Waiter<C>>,
    /// In-flight requests that keep the function awake.
    pub active_request_count: u32,
    /// In-flight requests that matched a `wake = false` rule.
    pub no_wake_request_count: u32,
    /// Incremented by each liveness probe, and copied into each new [`RequestToken`].
    pub probe_epoch: u32,
    /// In-flight requests that began before the latest liveness probe.
    pub pre_probe_request_count: u32,
    pub idle_since: Duration,
    /// When the instance became ready.
    pub ready_at: Duration,
    pub busy_check: BusyCheck,
    /// The result of the latest busy check of the idle period.
    pub busy_reason: Option<BusyReason>,
    /// After a busy check, the earliest time of the next idle stop.
    pub earliest_idle_stop: Duration,
    /// After a busy check or a deferred stop, the earliest time of any stop that can wait.
    pub earliest_stop: Duration,
    /// Incremented by each start and adoption.
    pub generation: u64,
    pub consecutive_failure_count: u32,
    /// How many instances in succession have crashed soon after they became ready.
    pub early_crash_count: u32,
    /// The end of the backoff after a failed start or an early crash.
    pub retry_at: Duration,
    /// When a reload removed or replaced the function.
    pub retired_at: Option<Duration>,
    /// When a retired function is stopped despite its in-flight requests.
    pub drain_deadline: Duration,
    /// Whether the function has a replacement, and so must not start again.
    pub is_replaced: bool,
    /// The function that this one replaces.
    pub predecessor: Option<FunctionId>,
}

impl<C> FunctionState<C> {
    pub fn new(timeouts: LifecycleTimeouts, predecessor: Option<FunctionId>) -> Self {
        Self {
            timeouts,
            phase: Phase::Asleep,
            waiters: VecDeque::new(),
            active_request_count: 0,
            no_wake_request_count: 0,
            probe_epoch: 0,
            pre_probe_request_count: 0,
            idle_since: Duration::ZERO,
            ready_at: Duration::ZERO,
            busy_check: BusyCheck::Skipped,
            busy_reason: None,
            earliest_idle_stop: Duration::ZERO,
            earliest_stop: Duration::ZERO,
            early_crash_count: 0,
            drain_deadline: Duration::MAX,
            is_replaced: false,
            generation: 0,
            consecutive_failure_count: 0,
            retry_at: Duration::ZERO,
            retired_at: None,
            predecessor,
        }
    }

    pub fn get_lifecycle_state(&self, now: Duration) -> LifecycleState {
        match self.phase {
            Phase::Asleep | Phase::Stopping if now < self.retry_at => LifecycleState::BackingOff,
            Phase::Asleep => LifecycleState::Asleep,
            Phase::Waking { .. } => LifecycleState::Waking,
            Phase::Awake => LifecycleState::Awake,
            Phase::Draining { .. } | Phase::Stopping => LifecycleState::Stopping,
        }
    }

    /// Counts one more in-flight request, and returns its token. `function` is this state's id.
    pub fn begin_request(&mut self, function: FunctionId, is_no_wake: bool) -> RequestToken {
        if is_no_wake {
            self.no_wake_request_count += 1;
        } else {
            self.active_request_count += 1;
        }
        RequestToken {
            function,
            generation: self.generation,
            is_no_wake,
            counts_as_activity: true,
            probe_epoch: self.probe_epoch,
        }
    }

    /// Ends the request of `token`, and restarts the idle timer at `now` if it was activity.
    pub fn end_request(&mut self, token: RequestToken, now: Duration) {
        if token.probe_epoch != self.probe_epoch {
            self.pre_probe_request_count -= 1;
        }
        if token.is_no_wake {
            self.no_wake_request_count -= 1;
            return;
        }
        self.active_request_count -= 1;
        if token.counts_as_activity {
            self.idle_since = self.idle_since.max(now);
            self.busy_reason = None;
        }
    }

    pub fn get_request_count(&self) -> u32 {
        self.active_request_count + self.no_wake_request_count
    }

    /// Enters [`Phase::Waking`] with a new generation.
    pub fn begin_waking(&mut self, trigger: Option<WaiterId>, now: Duration) {
        self.generation += 1;
        self.busy_reason = None;
        self.earliest_idle_stop = Duration::ZERO;
        self.earliest_stop = Duration::ZERO;
        self.phase = Phase::Waking { deadline: now + self.timeouts.wake_timeout, trigger };
    }

    pub fn is_waking(&self) -> bool {
        matches!(self.phase, Phase::Waking { .. })
    }

    /// Whether an instance is ready and has not been sent a stop.
    pub fn is_serving(&self) -> bool {
        matches!(self.phase, Phase::Awake | Phase::Draining { .. })
    }

    pub fn is_idle(&self) -> bool {
        self.phase == Phase::Awake && self.active_request_count == 0
    }

    /// Whether the instance is stopping, or will be unless its pending check finds it busy.
    pub fn is_stop_expected(&self) -> bool {
        matches!(self.phase, Phase::Draining { .. } | Phase::Stopping)
            || (self.is_idle() && self.busy_check == BusyCheck::Pending)
    }

    /// When the idle stop of an idle instance is due, or `None` without an `idle_timeout`.
    pub fn get_idle_deadline(&self) -> Option<Duration> {
        let deadline = self.idle_since + self.timeouts.idle_timeout?;
        Some(deadline.max(self.earliest_idle_stop).max(self.earliest_stop))
    }

    /// Whether callers wait for an instance that has not been started yet.
    pub fn needs_start(&self) -> bool {
        !self.waiters.is_empty() && matches!(self.phase, Phase::Asleep | Phase::Stopping)
    }

    /// When the current phase expires, if it does.
    pub fn get_deadline(&self) -> Option<Duration> {
        match self.phase {
            Phase::Draining { .. } if self.no_wake_request_count == 0 => Some(Duration::ZERO),
            Phase::Waking { deadline, .. } | Phase::Draining { deadline, .. } => Some(deadline),
            Phase::Awake if self.retired_at.is_some() && self.active_request_count > 0 => {
                Some(self.drain_deadline.max(self.earliest_stop))
            }
            Phase::Awake if self.retired_at.is_some() => Some(self.earliest_stop),
            Phase::Awake if self.active_request_count > 0 => None,
            Phase::Awake if self.busy_check == BusyCheck::Pending => None,
            Phase::Awake => self.get_idle_deadline(),
            Phase::Asleep | Phase::Stopping => None,
        }
    }

    /// The earliest start time of this function's replacement, or `None` if it can start now.
    /// `Duration::MAX` means that the time depends on a later event.
    pub fn get_handover_deadline(&self) -> Option<Duration> {
        match (self.phase, self.retired_at) {
            (Phase::Asleep, _) => None,
            (Phase::Awake, Some(retired_at)) => Some(retired_at + HANDOVER_TIMEOUT),
            _ => Some(Duration::MAX),
        }
    }
}
