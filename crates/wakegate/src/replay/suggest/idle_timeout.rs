//! Computes the wakes and the awake time under each candidate `idle_timeout`.

use std::time::Duration;

use crate::config::ConfigDuration;
use crate::replay::report::IdleTimeoutTrial;

const CANDIDATE_TIMEOUTS_SECS: [u64; 9] = [30, 60, 120, 300, 600, 900, 1800, 3600, 7200];
/// The cost of one wake, as awake time. The suggested timeout has the lowest total cost.
const WAKE_COST: Duration = Duration::from_secs(300);

pub struct IdleTimeoutEstimator {
    /// The end time of each function's last request.
    busy_until: Vec<Option<Duration>>,
    candidates: [Candidate; CANDIDATE_TIMEOUTS_SECS.len()],
}

struct Candidate {
    timeout: Duration,
    wake_count: u64,
    awake_duration: Duration,
}

impl IdleTimeoutEstimator {
    pub fn new(function_count: usize) -> Self {
        let candidates = CANDIDATE_TIMEOUTS_SECS.map(|seconds| Candidate {
            timeout: Duration::from_secs(seconds),
            wake_count: 0,
            awake_duration: Duration::ZERO,
        });
        Self { busy_until: vec![None; function_count], candidates }
    }

    /// Records a request that keeps the function `index` busy from `now` for `duration`.
    pub fn record_activity(&mut self, index: usize, now: Duration, duration: Duration) {
        let previous_end = self.busy_until[index];
        let idle_gap = previous_end.map(|end| now.saturating_sub(end));
        let busy_start = previous_end.unwrap_or(now).max(now);
        let busy_end = (now + duration).max(busy_start);
        for candidate in &mut self.candidates {
            if idle_gap.is_none_or(|gap| gap >= candidate.timeout) {
                candidate.wake_count += 1;
            }
            let idle_duration = idle_gap.unwrap_or_default().min(candidate.timeout);
            candidate.awake_duration += idle_duration + (busy_end - busy_start);
        }
        self.busy_until[index] = Some(busy_end);
    }

    /// Returns the timeout with the lowest cost up to `end_time`, and every candidate's totals.
    pub fn select_timeout(mut self, end_time: Duration) -> (String, Vec<IdleTimeoutTrial>) {
        for candidate in &mut self.candidates {
            for &busy_end in self.busy_until.iter().flatten() {
                candidate.awake_duration +=
                    end_time.saturating_sub(busy_end).min(candidate.timeout);
            }
        }
        let best = self.candidates.iter().min_by_key(|candidate| candidate.get_cost_nanos());
        let trials = self.candidates.iter().map(|candidate| IdleTimeoutTrial {
            idle_timeout: candidate.format_timeout(),
            wakes: candidate.wake_count,
            hours_awake: candidate.awake_duration.as_secs_f64() / 3600.0,
        });
        (best.map(Candidate::format_timeout).unwrap_or_default(), trials.collect())
    }
}

impl Candidate {
    fn get_cost_nanos(&self) -> u128 {
        u128::from(self.wake_count) * WAKE_COST.as_nanos() + self.awake_duration.as_nanos()
    }

    fn format_timeout(&self) -> String {
        ConfigDuration::from_secs(self.timeout.as_secs()).to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shortest_timeout_that_covers_a_regular_gap_is_selected() {
        let mut estimator = IdleTimeoutEstimator::new(1);
        for index in 0..=10 {
            estimator.record_activity(0, Duration::from_secs(index * 100), Duration::ZERO);
        }
        let (timeout, trials) = estimator.select_timeout(Duration::from_secs(1000));
        assert_eq!(timeout, "2m");
        assert_eq!(trials[1].wakes, 11);
        assert_eq!(trials[1].hours_awake, 600.0 / 3600.0);
        assert_eq!(trials[2].wakes, 1);
    }
}
