//! Detects a frozen instance, without letting a client force the restart of a healthy one.
//!
//! A request that ends without a response head triggers one HTTP probe. An unanswered probe alone
//! proves nothing, because a single-threaded server queues it behind the request that it is
//! processing. [`ProbeWindow::is_frozen`] therefore also considers what else the instance did.

use std::error::Error;
use std::io;
use std::time::Duration;

use rustix::process::Pid;
use tokio::time::{Instant, sleep, sleep_until};

use super::process::{GroupUsage, ProcessTable};
use super::readiness::send_probe;
use super::scheduler::FunctionId;
use super::shared_function::SharedFunction;
use crate::config;
use crate::upstream::{ProxyError, Upstream};

/// A pending probe is evaluated once per window. The window is `timeouts.response`, clamped to
/// this range.
const MIN_WINDOW: Duration = Duration::from_secs(1);
const MAX_WINDOW: Duration = Duration::from_secs(10);
/// An instance is computing if its CPU time in a window is at least the window divided by this.
const COMPUTING_CPU_DIVISOR: u32 = 50;
/// A probe that fails sooner than this was rejected by the instance. A later failure can be a
/// connect or keep-alive timeout.
const MAX_REJECTION_LATENCY: Duration = Duration::from_secs(1);

/// What was observed during one window in which the probe remained unanswered.
#[derive(Clone, Copy, Debug)]
struct ProbeWindow {
    duration: Duration,
    /// The time since the probe was sent, at the end of the window.
    probe_age: Duration,
    /// The CPU time that the instance's process group used during the window.
    cpu_time: Duration,
    has_stopped_process: bool,
    /// Whether a request older than the probe was in flight at the start of the window.
    has_pre_probe_requests: bool,
}

impl ProbeWindow {
    /// Whether the instance must be replaced, given that no response has progressed.
    fn is_frozen(&self, response_timeout: Duration) -> bool {
        if self.cpu_time >= self.duration / COMPUTING_CPU_DIVISOR {
            return false;
        }
        if self.has_stopped_process {
            return true;
        }
        // A deadlock is indistinguishable from blocking I/O for a request, even one whose client
        // has disconnected, until the time that a request is allowed has passed.
        !self.has_pre_probe_requests && self.probe_age >= response_timeout.max(MAX_WINDOW)
    }
}

/// Probes one awake instance of `function`.
pub(super) struct LivenessMonitor<'a> {
    pub function: &'a SharedFunction,
    pub id: FunctionId,
    pub upstream: &'a Upstream,
    /// The instance's process group, if it is known.
    pub group_id: Option<Pid>,
}

impl LivenessMonitor<'_> {
    /// Sends one probe at a time, when one is requested, and at most two per window. If the
    /// instance is frozen, returns how long the probe was unanswered.
    pub async fn wait_until_frozen(&self) -> Duration {
        loop {
            self.function.probe_requested.notified().await;
            let response_timeout = self.function.get_response_timeout();
            let window = response_timeout.clamp(MIN_WINDOW, MAX_WINDOW);
            let sent_at = Instant::now();
            let config = self.function.context.load_config();
            let is_frozen = tokio::select! {
                biased;
                () = wait_for_probe_response(self.upstream, &config) => false,
                is_frozen = self.evaluate_pending_probe(window, response_timeout) => is_frozen,
            };
            if is_frozen {
                return sent_at.elapsed();
            }
            sleep_until(sent_at + window / 2).await;
        }
    }

    /// Returns true after the first `window` that shows the instance to be frozen, or false after
    /// the first in which another response progressed.
    async fn evaluate_pending_probe(&self, window: Duration, response_timeout: Duration) -> bool {
        let dispatcher = &self.function.dispatcher;
        dispatcher.with_scheduler(|scheduler| scheduler.begin_probe(self.id));
        let last_response_at = self.upstream.get_last_response_at();
        let mut window_end = Instant::now();
        let mut probe_age = Duration::ZERO;
        // A responsive instance answers during this delay, so `/proc` is not read for it.
        sleep(window / 10).await;
        let mut previous_usage = self.read_usage().await;
        loop {
            let has_pre_probe_requests =
                dispatcher.with_scheduler(|scheduler| scheduler.has_pre_probe_requests(self.id));
            window_end += window;
            probe_age += window;
            sleep_until(window_end).await;
            let usage = self.read_usage().await;
            if self.upstream.get_last_response_at() != last_response_at {
                return false;
            }
            let observed = ProbeWindow {
                duration: window,
                probe_age,
                cpu_time: usage.cpu_time.saturating_sub(previous_usage.cpu_time),
                has_stopped_process: usage.has_stopped_process,
                has_pre_probe_requests,
            };
            if observed.is_frozen(response_timeout) {
                return true;
            }
            previous_usage = usage;
        }
    }

    async fn read_usage(&self) -> GroupUsage {
        let Some(group_id) = self.group_id else { return GroupUsage::default() };
        tokio::task::spawn_blocking(move || ProcessTable::read().get_group_usage(group_id))
            .await
            .unwrap_or_default()
    }
}

/// Returns when `upstream` responds to a probe with any status, or rejects it. The probe is
/// resent after failures that a frozen instance with a full listen backlog also causes.
async fn wait_for_probe_response(upstream: &Upstream, config: &config::Function) {
    loop {
        let retry_at = Instant::now() + MAX_REJECTION_LATENCY;
        let Err(error) = send_probe(upstream, config).await else { return };
        if Instant::now() < retry_at && !is_backlog_full(&error) {
            return;
        }
        sleep_until(retry_at).await;
    }
}

/// A non-blocking `connect` to a Unix socket fails with `EAGAIN` when the backlog is full.
fn is_backlog_full(error: &ProxyError) -> bool {
    let io_error = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    io_error.is_some_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}

#[cfg(test)]
mod tests {
    use super::*;

    const RESPONSE_TIMEOUT: Duration = Duration::from_secs(600);
    /// The first window of an instance that is blocked in a system call.
    const BLOCKED: ProbeWindow = ProbeWindow {
        duration: MAX_WINDOW,
        probe_age: MAX_WINDOW,
        cpu_time: Duration::ZERO,
        has_stopped_process: false,
        has_pre_probe_requests: false,
    };

    #[test]
    fn stopped_process_is_frozen_after_one_window_despite_older_requests() {
        let window =
            ProbeWindow { has_stopped_process: true, has_pre_probe_requests: true, ..BLOCKED };
        assert!(window.is_frozen(RESPONSE_TIMEOUT));
    }

    #[test]
    fn blocked_instance_is_frozen_only_after_the_response_timeout() {
        assert!(!BLOCKED.is_frozen(RESPONSE_TIMEOUT));
        assert!(ProbeWindow { probe_age: RESPONSE_TIMEOUT, ..BLOCKED }.is_frozen(RESPONSE_TIMEOUT));
    }

    #[test]
    fn instance_with_an_older_request_is_not_frozen() {
        let window =
            ProbeWindow { probe_age: RESPONSE_TIMEOUT, has_pre_probe_requests: true, ..BLOCKED };
        assert!(!window.is_frozen(RESPONSE_TIMEOUT));
    }

    #[test]
    fn computing_instance_is_not_frozen() {
        let window =
            ProbeWindow { probe_age: RESPONSE_TIMEOUT, cpu_time: MAX_WINDOW / 10, ..BLOCKED };
        assert!(!window.is_frozen(RESPONSE_TIMEOUT));
    }
}
