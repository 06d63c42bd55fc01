//! The guard that keeps a function awake during a request.

use std::sync::Arc;
use std::time::Duration;

use super::scheduler::RequestToken;
use super::shared_function::SharedFunction;
use crate::upstream::Upstream;

/// The serving time that is assumed for a failed request, whose start is not recorded. It is the
/// longest interval between CPU samples, and an earlier start discards the samples.
const FAILED_REQUEST_SERVING_TIME: Duration = Duration::from_millis(250);

/// One in-flight request. The function is not stopped for idleness until this is dropped.
pub struct ActivityGuard {
    function: Arc<SharedFunction>,
    /// `None` if the function is always awake.
    token: Option<RequestToken>,
    /// Whether the request is in flight in the function's `serving_meter`.
    is_metered: bool,
}

impl ActivityGuard {
    pub(super) fn new(function: Arc<SharedFunction>, token: Option<RequestToken>) -> Self {
        let mut guard = Self { function, token, is_metered: false };
        guard.begin_serving_time();
        guard
    }

    /// Attributes the function's CPU time to this request, if it is not activity.
    pub fn begin_serving_time(&mut self) {
        if !self.is_metered && self.token.is_some_and(|token| token.is_no_wake) {
            self.is_metered = true;
            self.function.serving_meter.begin_request();
        }
    }

    /// Whether the function's CPU time is currently attributed to this request.
    pub fn is_metered(&self) -> bool {
        self.is_metered
    }

    /// Stops attributing the function's CPU time to this request. Called when it becomes a tunnel
    /// or its response pauses, since a function does not work on a stream merely because it is open.
    pub fn end_serving_time(&mut self) {
        if std::mem::take(&mut self.is_metered) {
            self.function.serving_meter.end_request();
        }
    }

    /// The instance to forward to, or `None` if it has stopped since the request began.
    pub fn get_upstream(&self) -> Option<Arc<Upstream>> {
        self.function.upstream.load_full()
    }

    /// Prevents the end of this request from restarting the idle timer.
    pub fn exclude_from_activity(&mut self) {
        if let Some(token) = &mut self.token {
            token.counts_as_activity = false;
            if !token.is_no_wake {
                self.function.serving_meter.add_time(FAILED_REQUEST_SERVING_TIME);
            }
        }
    }

    /// Reports that the request ended without a response head: the client disconnected, or
    /// `timeouts.response` expired. This only triggers a rate-limited liveness probe.
    pub fn report_unresponsive(&self) {
        self.function.probe_requested.notify_one();
    }

    /// Reports that the instance's address has no listener, which stops the instance. Returns
    /// whether a new wake would start another.
    pub fn report_unreachable(&self) -> bool {
        let Some(token) = self.token else { return false };
        if !self.function.is_restartable() {
            return false;
        }
        self.function.report_crash(token.function, token.generation);
        true
    }
}

impl Drop for ActivityGuard {
    fn drop(&mut self) {
        self.end_serving_time();
        if let Some(token) = self.token {
            let dispatcher = &self.function.dispatcher;
            dispatcher.dispatch_event(|scheduler, now| scheduler.end_request(token, now));
        }
    }
}
