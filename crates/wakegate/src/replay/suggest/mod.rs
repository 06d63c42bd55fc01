//! Estimates the limits and the idle timeout that a log's traffic needs, independently of the
//! configured ones.

mod idle_timeout;
mod limits;

use std::time::Duration;

use super::report::Suggestion;
use idle_timeout::IdleTimeoutEstimator;
use limits::LimitEstimator;

pub struct Estimators {
    pub limits: LimitEstimator,
    pub idle_timeout: IdleTimeoutEstimator,
}

impl Estimators {
    pub fn new(function_count: usize) -> Self {
        Self {
            limits: LimitEstimator::new(function_count),
            idle_timeout: IdleTimeoutEstimator::new(function_count),
        }
    }

    /// `end_time` is the time of the last request.
    pub fn build_suggestion(self, end_time: Duration) -> Suggestion {
        let (limits, never_refused) = self.limits.select_limits();
        let (idle_timeout, idle_timeouts) = self.idle_timeout.select_timeout(end_time);
        let clients = self.limits.get_client_count();
        Suggestion {
            limits,
            clients,
            never_refused,
            idle_timeout,
            idle_timeouts,
            wake_policies: Vec::new(),
        }
    }
}
