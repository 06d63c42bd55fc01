//! The inputs and outputs of the scheduler.

use std::time::Duration;

use wakegate_limit::Refusal;

use crate::config;

/// A function's key in the scheduler. It can be reused after the function is removed.
pub type FunctionId = usize;
/// Identifies one waiting caller. Ids increase and are never reused.
pub type WaiterId = u64;

/// The timeouts of one function.
#[derive(Clone, Copy, Debug)]
pub struct LifecycleTimeouts {
    /// The limit on a start, and separately on the wait for capacity.
    pub wake_timeout: Duration,
    /// `None` disables the idle stop.
    pub idle_timeout: Option<Duration>,
    /// How long a stop waits for no-wake requests.
    pub stop_grace: Duration,
}

impl From<&config::Function> for LifecycleTimeouts {
    fn from(function: &config::Function) -> Self {
        Self {
            wake_timeout: function.wake_timeout.as_duration(),
            idle_timeout: function.get_idle_timeout(),
            stop_grace: function.stop_grace.as_duration(),
        }
    }
}

/// A function's state, as reported in status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LifecycleState {
    Asleep,
    Waking,
    Awake,
    Stopping,
    BackingOff,
}

impl LifecycleState {
    /// The state's name in status and metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Asleep => "asleep",
            Self::Waking => "waking",
            Self::Awake => "awake",
            Self::Stopping => "stopping",
            Self::BackingOff => "backing-off",
        }
    }
}

/// An effect that the scheduler's owner must execute.
#[derive(Debug, PartialEq)]
pub enum Action<C> {
    /// Charge the wake budgets of `trigger`, and start `function`.
    Start { function: FunctionId, trigger: C },
    /// Check whether the instance of `function` is busy, and call `on_busy_checked`.
    CheckBusy { function: FunctionId },
    /// Stop the instance of `function`.
    Stop { function: FunctionId, reason: StopReason },
    /// Forward the request of `caller`, and pass `token` to `end_request` when it ends.
    Admit { caller: C, token: RequestToken },
    /// Respond to `caller` with `refusal`.
    Refuse { caller: C, refusal: Refusal },
}

/// Why an instance is stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    Idle,
    Evicted,
    Replaced,
    /// The start failed, or did not finish within `wake_timeout`.
    StartFailed,
    /// The instance exited, stopped listening or failed a liveness probe.
    Crashed,
    /// A discovered backend failed its first readiness probe. It is released, and not stopped.
    NotReady,
    Shutdown,
}

impl StopReason {
    /// The reason as a phrase for the log.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Idle => "idle_timeout expired",
            Self::Evicted => "evicted to stay within wakes.max_awake",
            Self::Replaced => "the config has changed",
            Self::StartFailed => "the start failed",
            Self::Crashed => "the instance exited, stopped listening or stopped responding",
            Self::NotReady => "the adopted backend is not ready",
            Self::Shutdown => "the gateway is shutting down",
        }
    }
}

/// Why a function without requests is not stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BusyReason {
    Cpu,
    Command,
}

impl BusyReason {
    /// The config key of the check, which is the reason's name in status.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Cpu => "busy_cpu",
            Self::Command => "busy_command",
        }
    }
}

/// The result of a check that found a function busy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BusyReport {
    pub reason: BusyReason,
    /// The time until the idle stop is due again.
    pub recheck_delay: Duration,
}

/// The time since an awake function's last activity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IdlePeriod {
    pub started_at: Duration,
    /// When the idle stop is due, or `None` without an `idle_timeout`.
    pub check_at: Option<Duration>,
}

/// One in-flight request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestToken {
    pub function: FunctionId,
    /// The generation of the instance that serves the request.
    pub generation: u64,
    /// The request matched a `wake = false` rule, and does not keep the function awake.
    pub is_no_wake: bool,
    /// If false, the end of the request does not restart the idle timer.
    pub counts_as_activity: bool,
    /// The number of liveness probes that the function had been sent when the request began.
    pub probe_epoch: u32,
}
