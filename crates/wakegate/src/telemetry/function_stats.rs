//! The counters of one function.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use http::StatusCode;
use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;

use super::ring_buffer::RingBuffer;

/// Values of the `code` label. `none` means that the client disconnected before the response head.
pub const STATUS_CLASSES: [&str; 6] = ["none", "1xx", "2xx", "3xx", "4xx", "5xx"];
const AWAKE_HISTORY_SIZE: usize = 200;

/// Request counters, indexed like [`STATUS_CLASSES`].
type StatusCounters = [AtomicU64; STATUS_CLASSES.len()];

/// Request, wake and uptime statistics of one function.
pub struct FunctionStats {
    pub name: Arc<str>,
    pub request_seconds: Histogram,
    pub wake_seconds: Histogram,
    admitted_requests: StatusCounters,
    refused_requests: StatusCounters,
    /// The subset of `admitted_requests` that was refused after its response head.
    late_refusal_count: AtomicU64,
    prevented_wake_count: AtomicU64,
    ready_wake_count: AtomicU64,
    failed_wake_count: AtomicU64,
    uptime: Mutex<Uptime>,
}

struct Uptime {
    /// Exceeds 1 while a reload replaces an instance.
    instance_count: u32,
    /// When `instance_count` last changed to or from 0.
    last_transition_at: Instant,
    /// Sum of the completed awake intervals.
    completed_duration: Duration,
    /// Start and end in Unix seconds. The end of the current interval is `None`.
    intervals: RingBuffer<(f64, Option<f64>), AWAKE_HISTORY_SIZE>,
}

impl FunctionStats {
    pub(super) fn new(name: Arc<str>) -> Self {
        Self {
            name,
            request_seconds: Histogram::new([0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0]),
            wake_seconds: Histogram::new([0.05, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0]),
            admitted_requests: StatusCounters::default(),
            refused_requests: StatusCounters::default(),
            late_refusal_count: AtomicU64::new(0),
            prevented_wake_count: AtomicU64::new(0),
            ready_wake_count: AtomicU64::new(0),
            failed_wake_count: AtomicU64::new(0),
            uptime: Mutex::new(Uptime {
                instance_count: 0,
                last_transition_at: Instant::now(),
                completed_duration: Duration::ZERO,
                intervals: RingBuffer::default(),
            }),
        }
    }

    /// Counts one request. `status` is `None` if the client disconnected before the response head.
    pub fn record_request(&self, status: Option<StatusCode>, is_refused: bool) {
        let class_index = status.map_or(0, |status| usize::from(status.as_u16() / 100).min(5));
        let counters = if is_refused { &self.refused_requests } else { &self.admitted_requests };
        counters[class_index].fetch_add(1, Relaxed);
    }

    /// Counts a request as refused after [`Self::record_request`] counted it as admitted.
    pub fn record_late_refusal(&self) {
        self.late_refusal_count.fetch_add(1, Relaxed);
    }

    /// Admitted plus refused requests, indexed like [`STATUS_CLASSES`].
    pub fn get_request_counts(&self) -> [u64; STATUS_CLASSES.len()] {
        std::array::from_fn(|index| {
            self.admitted_requests[index].load(Relaxed) + self.refused_requests[index].load(Relaxed)
        })
    }

    pub fn get_admitted_count(&self) -> u64 {
        sum_counters(&self.admitted_requests).saturating_sub(self.late_refusal_count.load(Relaxed))
    }

    pub fn get_refused_count(&self) -> u64 {
        sum_counters(&self.refused_requests) + self.late_refusal_count.load(Relaxed)
    }

    /// Counts one start. `duration` is added to the histogram only if `is_ready`.
    pub(super) fn record_wake(&self, duration: Duration, is_ready: bool) {
        if is_ready {
            self.ready_wake_count.fetch_add(1, Relaxed);
            self.wake_seconds.observe(duration.as_secs_f64());
        } else {
            self.failed_wake_count.fetch_add(1, Relaxed);
        }
    }

    /// Counts a request that would have woken the function, but had no wake pass.
    pub fn record_prevented_wake(&self) {
        self.prevented_wake_count.fetch_add(1, Relaxed);
    }

    pub fn get_prevented_wake_count(&self) -> u64 {
        self.prevented_wake_count.load(Relaxed)
    }

    pub fn get_ready_wake_count(&self) -> u64 {
        self.ready_wake_count.load(Relaxed)
    }

    pub fn get_failed_wake_count(&self) -> u64 {
        self.failed_wake_count.load(Relaxed)
    }

    /// Opens an awake interval, unless another instance is running. Returns the time spent asleep.
    pub fn record_instance_start(&self) -> Duration {
        let mut uptime = self.uptime.lock();
        uptime.instance_count += 1;
        if uptime.instance_count > 1 {
            return Duration::ZERO;
        }
        uptime.intervals.push((get_unix_seconds(), None));
        uptime.record_transition()
    }

    /// Closes the awake interval if this was the last instance. Pairs with `record_instance_start`.
    pub fn record_instance_stop(&self) {
        let mut uptime = self.uptime.lock();
        uptime.instance_count -= 1;
        if uptime.instance_count > 0 {
            return;
        }
        if let Some((_, end)) = uptime.intervals.get_newest_mut() {
            *end = Some(get_unix_seconds());
        }
        let awake_duration = uptime.record_transition();
        uptime.completed_duration += awake_duration;
    }

    /// Total time with at least one instance, including start-up and shutdown.
    pub fn get_time_awake(&self) -> Duration {
        let uptime = self.uptime.lock();
        if uptime.instance_count == 0 {
            return uptime.completed_duration;
        }
        uptime.completed_duration + uptime.last_transition_at.elapsed()
    }

    /// The last [`AWAKE_HISTORY_SIZE`] intervals in Unix seconds, oldest first.
    pub fn get_awake_intervals(&self) -> Vec<(f64, Option<f64>)> {
        self.uptime.lock().intervals.to_vec()
    }
}

impl Uptime {
    /// Returns the time since the previous transition.
    fn record_transition(&mut self) -> Duration {
        std::mem::replace(&mut self.last_transition_at, Instant::now()).elapsed()
    }
}

fn sum_counters(counters: &StatusCounters) -> u64 {
    counters.iter().map(|counter| counter.load(Relaxed)).sum()
}

fn get_unix_seconds() -> f64 {
    Timestamp::now().as_millisecond() as f64 / 1000.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_instances_form_one_awake_interval() {
        let stats = FunctionStats::new("app".into());
        stats.record_instance_start();
        assert_eq!(stats.record_instance_start(), Duration::ZERO);
        stats.record_instance_stop();
        assert!(matches!(stats.get_awake_intervals()[..], [(_, None)]));
        stats.record_instance_stop();
        assert!(matches!(stats.get_awake_intervals()[..], [(_, Some(_))]));
    }

    #[test]
    fn requests_are_counted_by_status_class() {
        let stats = FunctionStats::new("app".into());
        stats.record_request(None, false);
        stats.record_request(Some(StatusCode::TOO_MANY_REQUESTS), true);
        stats.record_request(StatusCode::from_u16(999).ok(), false);
        assert_eq!(stats.get_request_counts(), [1, 0, 0, 0, 1, 1]);
        assert_eq!((stats.get_admitted_count(), stats.get_refused_count()), (2, 1));
    }
}
