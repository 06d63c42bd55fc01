//! The process-wide registry of counters and histories.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use wakegate_limit::Refusal;
use wakegate_limit::internal::BucketKey;

use super::ring_buffer::RingBuffer;
use super::text::escape_with_limit;
use super::{
    FunctionStats, LifecycleEventKind, LifecycleEventQueue, RefusalCount, RefusalCounts,
    TopClients, WakeRecord, WakeTrigger,
};

const WAKE_HISTORY_SIZE: usize = 100;
/// One hour at one sample per second.
const SAMPLE_HISTORY_SIZE: usize = 3600;
const MAX_REQUEST_LOG_LINES_PER_SECOND: u64 = 100;
/// A wake error can quote the output of a child process.
const MAX_WAKE_ERROR_BYTES: usize = 1024;

/// All counters and histories. It persists across reloads.
pub struct Metrics {
    pub started: Timestamp,
    /// Requests that are not attributed to a function.
    pub unrouted: Arc<FunctionStats>,
    pub top_clients: TopClients,
    pub lifecycle_events: LifecycleEventQueue,
    stats_by_function: Mutex<BTreeMap<Arc<str>, Arc<FunctionStats>>>,
    /// The empty key holds the refusals that no rule caused.
    refusals_by_rule: Mutex<BTreeMap<Arc<str>, Arc<RefusalCounts>>>,
    wake_history: Mutex<RingBuffer<WakeRecord, WAKE_HISTORY_SIZE>>,
    sample_history: Mutex<RingBuffer<TrafficSample, SAMPLE_HISTORY_SIZE>>,
    /// Calls of `try_acquire_log_permit` since the last `on_stats_tick`.
    log_attempt_count: AtomicU64,
}

/// Cumulative request counts at one point in time.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TrafficSample {
    /// Unix time in seconds.
    pub time: i64,
    pub admitted: u64,
    pub refused: u64,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            started: Timestamp::now(),
            unrouted: Arc::new(FunctionStats::new("".into())),
            top_clients: TopClients::default(),
            lifecycle_events: LifecycleEventQueue::default(),
            stats_by_function: Mutex::default(),
            refusals_by_rule: Mutex::default(),
            wake_history: Mutex::default(),
            sample_history: Mutex::default(),
            log_attempt_count: AtomicU64::new(0),
        }
    }
}

impl Metrics {
    /// Returns the counters of the function `id`, and creates them on first use.
    pub fn get_function_stats(&self, id: &str) -> Arc<FunctionStats> {
        self.stats_by_function
            .lock()
            .entry(id.into())
            .or_insert_with_key(|id| Arc::new(FunctionStats::new(id.clone())))
            .clone()
    }

    /// Returns `unrouted` and every function's counters. Functions that a reload removed are
    /// included, so that totals are monotonic.
    pub fn collect_function_stats(&self) -> Vec<Arc<FunctionStats>> {
        let mut all_stats = vec![self.unrouted.clone()];
        all_stats.extend(self.stats_by_function.lock().values().cloned());
        all_stats
    }

    /// Returns the counters of `rule`, and creates them on first use. `""` selects the refusals
    /// that no rule caused.
    pub fn get_refusal_counts(&self, rule: &str) -> Arc<RefusalCounts> {
        self.refusals_by_rule.lock().entry(rule.into()).or_default().clone()
    }

    /// Reads the refusal counters of all rules.
    pub fn collect_refusal_counts(&self) -> Vec<RefusalCount> {
        let mut all_counts = Vec::new();
        for (rule, counts) in &*self.refusals_by_rule.lock() {
            let rule = if rule.is_empty() { None } else { Some(&**rule) };
            all_counts.extend(counts.collect_counts(rule));
        }
        all_counts
    }

    /// Counts `refusal` in `counts` and, unless `dry_run`, against `client_key` in `top_clients`.
    pub fn record_refusal(
        &self,
        counts: &RefusalCounts,
        refusal: &Refusal,
        client_key: BucketKey,
        token_name: Option<&Arc<str>>,
        dry_run: bool,
    ) {
        counts.increment_count(refusal.kind(), dry_run);
        if !dry_run {
            self.top_clients.record_refusal(client_key, refusal.kind(), token_name);
        }
    }

    /// Whether a refused or failed request may be logged in the current second.
    pub fn try_acquire_log_permit(&self) -> bool {
        self.log_attempt_count.fetch_add(1, Relaxed) < MAX_REQUEST_LOG_LINES_PER_SECOND
    }

    /// Counts, logs and stores a start that has just completed after `wake_duration`. `error` is
    /// `None` if the function became ready.
    pub fn record_wake(
        &self,
        stats: &FunctionStats,
        trigger: &WakeTrigger,
        asleep_duration: Duration,
        wake_duration: Duration,
        error: Option<&str>,
    ) {
        stats.record_wake(wake_duration, error.is_none());
        let kind = match error {
            None => LifecycleEventKind::Started,
            Some(_) => LifecycleEventKind::StartFailed,
        };
        self.lifecycle_events.push_event(&stats.name, kind, wake_duration);
        let record = WakeRecord {
            time: Timestamp::now() - wake_duration,
            function: stats.name.to_string(),
            trigger: trigger.clone(),
            asleep_seconds: asleep_duration.as_millis() as f64 / 1000.0,
            ready_seconds: wake_duration.as_millis() as f64 / 1000.0,
            error: error.map(|error| escape_with_limit(error.as_bytes(), MAX_WAKE_ERROR_BYTES)),
        };
        record.log_event();
        self.wake_history.lock().push(record);
    }

    /// The last [`WAKE_HISTORY_SIZE`] wakes, newest first.
    pub fn get_wake_history(&self) -> Vec<WakeRecord> {
        let mut records = self.wake_history.lock().to_vec();
        records.reverse();
        records
    }

    /// Sums the request counters of all functions.
    pub fn get_totals(&self) -> TrafficSample {
        let mut totals =
            TrafficSample { time: Timestamp::now().as_second(), admitted: 0, refused: 0 };
        for stats in self.collect_function_stats() {
            totals.admitted += stats.get_admitted_count();
            totals.refused += stats.get_refused_count();
        }
        totals
    }

    /// The last [`SAMPLE_HISTORY_SIZE`] samples, oldest first.
    pub fn get_sample_history(&self) -> Vec<TrafficSample> {
        self.sample_history.lock().to_vec()
    }

    /// Must be called once per second. Resets the log permits, logs the number of suppressed lines
    /// and, if `record_sample`, appends the totals to the sample history.
    pub fn on_stats_tick(&self, record_sample: bool) {
        let attempt_count = self.log_attempt_count.swap(0, Relaxed);
        let suppressed_count = attempt_count.saturating_sub(MAX_REQUEST_LOG_LINES_PER_SECOND);
        if suppressed_count > 0 {
            tracing::warn!(
                count = suppressed_count,
                "refusal log lines suppressed: limit is {MAX_REQUEST_LOG_LINES_PER_SECOND} per second"
            );
        }
        if record_sample {
            let totals = self.get_totals();
            self.sample_history.lock().push(totals);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn log_permits_are_limited_and_reset_on_tick() {
        let metrics = Metrics::default();
        assert_eq!((0..500).filter(|_| metrics.try_acquire_log_permit()).count(), 100);
        metrics.on_stats_tick(false);
        assert!(metrics.try_acquire_log_permit());
    }

    #[test]
    fn wake_error_is_truncated() {
        let metrics = Metrics::default();
        let trigger = WakeTrigger::new([127, 0, 0, 1].into(), "GET", "/", b"");
        let stats = metrics.get_function_stats("app");
        let error = "e".repeat(60_000);
        metrics.record_wake(&stats, &trigger, Duration::ZERO, Duration::ZERO, Some(&error));
        assert_eq!(metrics.get_wake_history()[0].error, Some("e".repeat(1024)));
    }
}
