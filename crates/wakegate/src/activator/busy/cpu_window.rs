//! Estimates the CPU usage that is not caused by requests, from periodic samples. No I/O.

use std::collections::VecDeque;
use std::time::Duration;

use crate::activator::process::CLOCK_TICK;

/// The intervals without requests are used alone if they make up the window divided by this.
const MIN_QUIET_DIVISOR: u32 = 10;
/// An instance that is runnable in this percentage of the samples is computing, even if an
/// overloaded host gives it little CPU time.
const MIN_RUNNABLE_PERCENT: usize = 90;

/// The cumulative counters of an instance at `time`.
#[derive(Clone, Copy, Debug)]
pub(super) struct CpuSample {
    pub time: Duration,
    pub cpu_time: Duration,
    /// Whether a process was running or waiting for a core.
    pub is_runnable: bool,
    /// The time spent serving requests that are not activity.
    pub serving_time: Duration,
}

/// Consecutive samples of one idle period, oldest first.
#[derive(Default)]
pub(super) struct CpuWindow {
    samples: VecDeque<CpuSample>,
}

impl CpuWindow {
    pub fn push_sample(&mut self, sample: CpuSample) {
        self.samples.push_back(sample);
    }

    pub fn is_empty(&self) -> bool {
        self.samples.is_empty()
    }

    /// Discards the samples that are older than `start_time`.
    pub fn discard_before(&mut self, start_time: Duration) {
        self.samples.retain(|sample| sample.time >= start_time);
    }

    /// The time between the first sample and the last.
    pub fn get_duration(&self) -> Duration {
        match (self.samples.front(), self.samples.back()) {
            (Some(first), Some(last)) => last.time - first.time,
            _ => Duration::ZERO,
        }
    }

    /// The average usage in cores, over the intervals in which no request was served. If requests
    /// leave too few of those, it is the average over the window, less one core per request.
    pub fn estimate_cores(&self) -> f64 {
        let runnable_count = self.samples.iter().filter(|sample| sample.is_runnable).count();
        let is_always_runnable = runnable_count * 100 >= self.samples.len() * MIN_RUNNABLE_PERCENT;
        let mut quiet_duration = Duration::ZERO;
        let mut quiet_cpu_time = Duration::ZERO;
        let mut cpu_time = Duration::ZERO;
        let mut serving_time = Duration::ZERO;
        for (previous, sample) in self.samples.iter().zip(self.samples.iter().skip(1)) {
            // The counter decreases if a process exits and its parent does not wait for it.
            let mut interval_cpu_time = sample.cpu_time.saturating_sub(previous.cpu_time);
            if is_always_runnable {
                interval_cpu_time = interval_cpu_time.max(sample.time - previous.time);
            }
            cpu_time += interval_cpu_time;
            serving_time += sample.serving_time - previous.serving_time;
            if sample.serving_time == previous.serving_time {
                quiet_duration += sample.time - previous.time;
                quiet_cpu_time += interval_cpu_time;
            }
        }
        let duration = self.get_duration();
        if quiet_duration >= duration / MIN_QUIET_DIVISOR {
            return compute_cores(quiet_cpu_time, quiet_duration);
        }
        compute_cores(cpu_time.saturating_sub(serving_time), duration)
    }
}

/// Any amount of work can advance the counter by one tick, so one is not counted.
fn compute_cores(cpu_time: Duration, duration: Duration) -> f64 {
    cpu_time.saturating_sub(CLOCK_TICK).div_duration_f64(duration.max(CLOCK_TICK))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Estimates the usage in hundredths of a core. Each of `intervals` is the CPU time and the
    /// serving time, in milliseconds, of 250 ms; they repeat for 10 s.
    fn estimate_percent(intervals: &[(u64, u64)]) -> u32 {
        estimate_percent_in_state(intervals, false)
    }

    fn estimate_percent_in_state(intervals: &[(u64, u64)], is_runnable: bool) -> u32 {
        let zero = Duration::ZERO;
        let mut sample = CpuSample { time: zero, cpu_time: zero, is_runnable, serving_time: zero };
        let mut window = CpuWindow::default();
        window.push_sample(sample);
        for &(cpu_millis, serving_millis) in intervals.iter().cycle().take(40) {
            sample.time += Duration::from_millis(250);
            sample.cpu_time += Duration::from_millis(cpu_millis);
            sample.serving_time += Duration::from_millis(serving_millis);
            window.push_sample(sample);
        }
        (window.estimate_cores() * 100.0).round() as u32
    }

    #[test]
    fn usage_without_requests_is_the_average() {
        assert_eq!(estimate_percent(&[(250, 0), (0, 0)]), 50);
    }

    #[test]
    fn requests_that_use_several_cores_are_left_out() {
        assert_eq!(estimate_percent(&[(1600, 200), (1600, 200), (5, 0), (5, 0)]), 2);
    }

    #[test]
    fn continuous_requests_are_left_out() {
        assert_eq!(estimate_percent(&[(240, 245)]), 0);
    }

    #[test]
    fn frequent_short_requests_do_not_hide_a_computation() {
        assert_eq!(estimate_percent(&[(250, 25)]), 90);
    }

    #[test]
    fn starved_computation_counts_as_one_core_unless_it_serves_requests() {
        assert_eq!(estimate_percent_in_state(&[(10, 0)], true), 100);
        assert_eq!(estimate_percent_in_state(&[(10, 250)], true), 0);
    }

    #[test]
    fn empty_window_has_no_usage() {
        assert_eq!(CpuWindow::default().estimate_cores(), 0.0);
    }
}
