//! Aggregates the simulation's decisions into a [`Report`], in memory independent of the log size.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use wakegate_limit::internal::BucketKey;
use wakegate_limit::{Refusal, RefusalKind};

use super::client::ClientNames;
use super::input::{LogEntry, TextFields};
use super::notes::MissingFieldCounts;
use super::report::{FunctionReport, Report, SimulatedWake, TriggerCount};
use crate::admission::Client;
use crate::config::Config;
use crate::telemetry::{RefusalCount, TopClients, TrafficSample};

const MAX_TRAFFIC_SAMPLES: i64 = 240;
/// The successive values of `step_seconds`. After the last, the step doubles.
const TRAFFIC_STEPS_SECS: [i64; 12] =
    [1, 5, 15, 60, 300, 900, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86_400];
/// At twice this many awake intervals for one function, the closest are merged.
const TARGET_AWAKE_INTERVALS: usize = 1000;
const MAX_TRACKED_USER_AGENTS: usize = 10_000;
const MAX_REPORTED_WAKES: usize = 15;

/// The properties under which a request's outcome is counted.
pub struct RequestSummary {
    /// The arrival time, since the Unix epoch.
    pub time: Duration,
    pub client_key: BucketKey,
    /// Empty unless the log has a host name for the client.
    pub client_name: Box<str>,
    pub token_name: Option<Arc<str>>,
    pub function_index: Option<usize>,
}

pub struct ReportBuilder {
    config: Arc<Config>,
    report: Report,
    first_request_time: Option<Duration>,
    /// The start time of each function's running instance.
    awake_since: Vec<Option<Duration>>,
    /// By rule name (empty for no rule), then by kind and `dry_run`.
    refusal_counts: BTreeMap<String, BTreeMap<(RefusalKind, bool), u64>>,
    top_clients: TopClients,
    client_names: ClientNames,
    triggers_by_user_agent: HashMap<String, TriggerCount>,
    pub missing_fields: MissingFieldCounts,
}

impl ReportBuilder {
    pub fn new(config: Arc<Config>) -> Self {
        let functions = config
            .functions
            .iter()
            .map(|function| FunctionReport { name: function.get_id(), ..FunctionReport::default() })
            .collect();
        Self {
            report: Report { step_seconds: TRAFFIC_STEPS_SECS[0], functions, ..Report::default() },
            first_request_time: None,
            awake_since: vec![None; config.functions.len()],
            refusal_counts: BTreeMap::new(),
            top_clients: TopClients::default(),
            client_names: ClientNames::default(),
            triggers_by_user_agent: HashMap::new(),
            missing_fields: MissingFieldCounts::default(),
            config,
        }
    }

    /// Counts the arrival of `entry`, whose fields are `text`, from `client`.
    pub fn record_request(&mut self, entry: &LogEntry, text: &TextFields<'_>, client: &Client) {
        self.first_request_time.get_or_insert(Duration::from_nanos(entry.time_nanos));
        self.report.requests += 1;
        self.missing_fields.record_entry(entry, text, client);
    }

    /// Counts `request` as refused with `refusal`, or else as admitted.
    pub fn record_outcome(&mut self, request: &RequestSummary, refusal: Option<&Refusal>) {
        if let Some(index) = request.function_index {
            self.report.functions[index].requests += 1;
        }
        let sample = self.get_traffic_sample(request.time.as_secs() as i64);
        let Some(refusal) = refusal else {
            sample.admitted += 1;
            return;
        };
        sample.refused += 1;
        self.increment_refusal_count(refusal, false);
        self.top_clients.record_refusal(
            request.client_key,
            refusal.kind(),
            request.token_name.as_ref(),
        );
        if !request.client_name.is_empty() {
            let get_top_clients =
                || self.top_clients.get_top_clients(self.config.clients.ipv6_prefix);
            self.client_names.insert_name(
                request.client_key,
                &request.client_name,
                get_top_clients,
            );
        }
    }

    pub fn record_dry_run_refusal(&mut self, refusal: &Refusal) {
        self.increment_refusal_count(refusal, true);
    }

    /// Counts a request that would have woken the function `index`, but had no wake pass.
    pub fn record_prevented_wake(&mut self, index: usize) {
        self.report.prevented_wakes += 1;
        self.report.functions[index].prevented_wakes += 1;
    }

    /// Begins an awake interval of the function `index` at `now`, whether or not the start succeeds.
    pub fn record_start(&mut self, index: usize, now: Duration) {
        self.awake_since[index] = Some(now);
    }

    /// Counts `wake`, a successful start of the function `index`, and sets its time and function.
    pub fn record_wake(&mut self, index: usize, mut wake: SimulatedWake) {
        let function = &mut self.report.functions[index];
        function.wakes += 1;
        wake.function = function.name.clone();
        wake.time = convert_to_timestamp(self.awake_since[index].unwrap_or_default());

        let triggers = &mut self.triggers_by_user_agent;
        let is_tracked =
            triggers.len() < MAX_TRACKED_USER_AGENTS || triggers.contains_key(&wake.user_agent);
        let user_agent = if is_tracked { &wake.user_agent } else { "(others)" };
        let trigger = triggers.entry(user_agent.into()).or_insert_with(|| TriggerCount {
            user_agent: user_agent.into(),
            path: wake.path.clone(),
            token: wake.token.clone(),
            count: 0,
        });
        trigger.count += 1;

        self.report.last_wakes.truncate(MAX_REPORTED_WAKES - 1);
        self.report.last_wakes.insert(0, wake);
    }

    /// Ends the awake interval of the function `index` at `now`.
    pub fn record_stop(&mut self, index: usize, now: Duration) {
        let Some(since) = self.awake_since[index].take() else { return };
        let Some(awake_duration) = now.checked_sub(since) else { return };
        let function = &mut self.report.functions[index];
        function.hours_awake += awake_duration.as_secs_f64() / 3600.0;
        function.awake.push((since.as_secs_f64(), now.as_secs_f64()));
        if function.awake.len() > 2 * TARGET_AWAKE_INTERVALS {
            merge_close_intervals(&mut function.awake);
        }
    }

    /// Builds the report. Awake time is counted up to `end_time`, the time of the last request.
    pub fn build_report(mut self, end_time: Duration) -> Report {
        let start_time = self.first_request_time.unwrap_or(end_time);
        for index in 0..self.config.functions.len() {
            if !self.config.functions[index].can_sleep() {
                self.record_start(index, start_time);
            }
            self.record_stop(index, end_time);
        }
        let refusals = self.collect_refusal_counts();
        let mut most_refused = self.top_clients.get_top_clients(self.config.clients.ipv6_prefix);
        self.client_names.replace_keys(&mut most_refused);
        let mut wake_causes: Vec<_> = self.triggers_by_user_agent.into_values().collect();
        wake_causes.sort_by_cached_key(|cause| (Reverse(cause.count), cause.user_agent.clone()));
        wake_causes.truncate(MAX_REPORTED_WAKES);

        let report = self.report;
        Report {
            admitted: report.traffic.iter().map(|sample| sample.admitted).sum(),
            refused: report.traffic.iter().map(|sample| sample.refused).sum(),
            wakes: report.functions.iter().map(|function| function.wakes).sum(),
            // `sum` would give -0.0 for no functions.
            hours_awake: report
                .functions
                .iter()
                .fold(0.0, |sum, function| sum + function.hours_awake),
            from: convert_to_timestamp(start_time),
            to: convert_to_timestamp(end_time),
            refusals,
            most_refused,
            wake_causes,
            notes: self.missing_fields.build_notes(report.requests, &self.config),
            ..report
        }
    }

    fn collect_refusal_counts(&self) -> Vec<RefusalCount> {
        let mut all_counts = Vec::new();
        for (rule, counts) in &self.refusal_counts {
            for (&(kind, dry_run), &count) in counts {
                let rule = if rule.is_empty() { None } else { Some(rule.clone()) };
                all_counts.push(RefusalCount { reason: kind.name().into(), rule, dry_run, count });
            }
        }
        all_counts
    }

    fn increment_refusal_count(&mut self, refusal: &Refusal, dry_run: bool) {
        let rule = refusal.rule().unwrap_or("");
        // The lookup avoids allocating the key for each refusal.
        let counts = match self.refusal_counts.get_mut(rule) {
            Some(counts) => counts,
            None => self.refusal_counts.entry(rule.into()).or_default(),
        };
        *counts.entry((refusal.kind(), dry_run)).or_default() += 1;
    }

    /// Returns the sample whose interval contains `time_secs`, and creates it if necessary.
    fn get_traffic_sample(&mut self, time_secs: i64) -> &mut TrafficSample {
        while let Some(first) = self.report.traffic.first()
            && time_secs - first.time >= MAX_TRAFFIC_SAMPLES * self.report.step_seconds
        {
            self.increase_traffic_step();
        }
        let time = time_secs - time_secs % self.report.step_seconds;
        let samples = &mut self.report.traffic;
        // A request that waited for a wake is counted after later ones.
        let end =
            samples.iter().rposition(|sample| sample.time <= time).map_or(0, |index| index + 1);
        if end > 0 && samples[end - 1].time == time {
            return &mut samples[end - 1];
        }
        samples.insert(end, TrafficSample { time, admitted: 0, refused: 0 });
        &mut samples[end]
    }

    /// Advances `step_seconds`, and merges the samples that then share an interval.
    fn increase_traffic_step(&mut self) {
        let previous_step = self.report.step_seconds;
        let next_step = TRAFFIC_STEPS_SECS.into_iter().find(|&step| step > previous_step);
        self.report.step_seconds = next_step.unwrap_or(previous_step * 2);
        for sample in &mut self.report.traffic {
            sample.time -= sample.time % self.report.step_seconds;
        }
        self.report.traffic.dedup_by(|next, previous| {
            let is_same_interval = next.time == previous.time;
            if is_same_interval {
                previous.admitted += next.admitted;
                previous.refused += next.refused;
            }
            is_same_interval
        });
    }
}

/// Merges the `intervals` whose gap is at most `1 / TARGET_AWAKE_INTERVALS` of their total range.
fn merge_close_intervals(intervals: &mut Vec<(f64, f64)>) {
    let [(first_start, _), .., (_, last_end)] = intervals[..] else { return };
    let max_gap = (last_end - first_start) / TARGET_AWAKE_INTERVALS as f64;
    intervals.dedup_by(|(next_start, next_end), (_, previous_end)| {
        let is_close = *next_start - *previous_end <= max_gap;
        if is_close {
            *previous_end = *next_end;
        }
        is_close
    });
}

fn convert_to_timestamp(since_epoch: Duration) -> Timestamp {
    Timestamp::UNIX_EPOCH.saturating_add(since_epoch).unwrap_or_default()
}
