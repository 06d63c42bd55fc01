//! `/metrics`. The metric names are a public interface, documented in `docs/observability.md`.
//! No label value is client-controlled, which bounds the cardinality.

use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::{counter::ConstCounter, gauge::ConstGauge};
use prometheus_client::registry::Registry;

use super::status::{self, Usage};
use crate::state::ConfigSnapshot;
use crate::telemetry::STATUS_CLASSES;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Renders the current metrics of `snapshot` in the OpenMetrics text format.
pub fn render_metrics(snapshot: Arc<ConfigSnapshot>) -> String {
    let mut registry = Registry::with_prefix("wakegate");
    registry.register_collector(Box::new(SnapshotCollector { snapshot }));
    let mut output = String::new();
    text::encode(&mut output, &registry).expect("writing to a string cannot fail");
    output
}

struct SnapshotCollector {
    snapshot: Arc<ConfigSnapshot>,
}

impl Collector for SnapshotCollector {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        self.encode_request_metrics(&mut encoder)?;
        self.encode_wake_metrics(&mut encoder)?;
        let slots = status::collect_slot_usage(&self.snapshot);
        encode_usage(&mut encoder, "slots", "kind", &slots)?;
        let buckets = status::collect_bucket_usage(&self.snapshot);
        encode_usage(&mut encoder, "buckets", "table", &buckets)?;
        self.encode_health_metrics(&mut encoder)
    }
}

impl SnapshotCollector {
    fn encode_request_metrics(&self, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
        let metrics = &self.snapshot.shared.metrics;
        let all_stats = metrics.collect_function_stats();
        let mut requests = Vec::new();
        for stats in &all_stats {
            for (class, count) in STATUS_CLASSES.into_iter().zip(stats.get_request_counts()) {
                // The `2xx` series is always present, so that every function has one.
                if count > 0 || class == "2xx" {
                    let labels = [("function", &*stats.name), ("code", class)];
                    requests.push((labels, ConstCounter::new(count)));
                }
            }
        }
        encode_family(encoder, "requests", "Requests, counted at the response head.", requests)?;

        let refusals = metrics.collect_refusal_counts();
        for (name, help, dry_run) in [
            ("refusals", "Refused requests.", false),
            ("dry_run_refusals", "Requests that a dry-run rule would have refused.", true),
        ] {
            let counts = refusals.iter().filter(|refusal| refusal.dry_run == dry_run);
            let series = counts.map(|refusal| {
                let rule = refusal.rule.as_deref().unwrap_or("");
                ([("reason", &*refusal.reason), ("rule", rule)], ConstCounter::new(refusal.count))
            });
            encode_family(encoder, name, help, series)?;
        }

        let durations = self.snapshot.functions.iter().map(|function| {
            ([("function", &*function.stats.name)], function.stats.request_seconds.clone())
        });
        let help = "Time from an admitted request's head to the end of its response.";
        encode_family(encoder, "request_duration_seconds", help, durations)
    }

    fn encode_wake_metrics(&self, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
        let statuses = status::collect_function_statuses(&self.snapshot);
        let functions = self.snapshot.functions.iter().zip(&statuses);
        let sleepable_functions = functions.filter(|(_, status)| status.sleeps);

        let wakes = sleepable_functions.clone().flat_map(|(_, status)| {
            [("ready", status.wakes), ("failed", status.failed_wakes)].map(|(result, count)| {
                ([("function", &*status.name), ("result", result)], ConstCounter::new(count))
            })
        });
        encode_family(encoder, "wakes", "Function starts, by result.", wakes)?;

        let durations = sleepable_functions.clone().map(|(function, status)| {
            ([("function", &*status.name)], function.stats.wake_seconds.clone())
        });
        let help = "Time from a function's start to its readiness.";
        encode_family(encoder, "wake_duration_seconds", help, durations)?;

        let prevented_wakes = sleepable_functions.clone().map(|(_, status)| {
            ([("function", &*status.name)], ConstCounter::new(status.prevented_wakes))
        });
        let help = "Requests that would have woken a function, but had no wake pass.";
        encode_family(encoder, "prevented_wakes", help, prevented_wakes)?;

        let awake_seconds = sleepable_functions.map(|(_, status)| {
            ([("function", &*status.name)], ConstCounter::new(status.awake_seconds))
        });
        let help = "Total time from each start of a function until it stopped.";
        encode_family(encoder, "awake_seconds", help, awake_seconds)?;

        let awake = statuses.iter().map(|status| {
            ([("function", &*status.name)], ConstGauge::new(i64::from(status.state == "awake")))
        });
        encode_family(encoder, "function_awake", "1 while the function is awake.", awake)
    }

    fn encode_health_metrics(&self, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
        if let Some(store) = status::get_store_status(&self.snapshot) {
            let series = [([], ConstGauge::new(i64::from(store.healthy)))];
            let help = "1 while limits are shared through the store.";
            encode_family(encoder, "store_up", help, series)?;
        }
        if let Some(writer) = &self.snapshot.access_log {
            let series = [([], ConstCounter::new(writer.get_dropped_count()))];
            let help = "Lines that could not be written to the access log.";
            encode_family(encoder, "access_log_dropped_lines", help, series)?;
        }
        Ok(())
    }
}

impl fmt::Debug for SnapshotCollector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("SnapshotCollector")
    }
}

/// Encodes the gauges `{resource}_in_use` and `{resource}_limit`, with each name under `label`.
fn encode_usage(
    encoder: &mut DescriptorEncoder<'_>,
    resource: &str,
    label: &str,
    usages: &[Usage],
) -> fmt::Result {
    let build_series = |get_value: fn(&Usage) -> u64| {
        usages
            .iter()
            .map(move |usage| ([(label, &*usage.name)], ConstGauge::new(get_value(usage) as i64)))
    };
    let help = format!("Number of {resource} in use.");
    encode_family(
        encoder,
        &format!("{resource}_in_use"),
        &help,
        build_series(|usage| usage.in_use),
    )?;
    let help = format!("Maximum number of {resource}; 0 means no limit.");
    encode_family(encoder, &format!("{resource}_limit"), &help, build_series(|usage| usage.limit))
}

/// Encodes the metric family `name` from `(labels, metric)` pairs. Omits it if `series` is empty.
fn encode_family<'a, const LABEL_COUNT: usize>(
    encoder: &mut DescriptorEncoder<'_>,
    name: &str,
    help: &str,
    series: impl IntoIterator<Item = ([(&'a str, &'a str); LABEL_COUNT], impl EncodeMetric)>,
) -> fmt::Result {
    let mut series = series.into_iter().peekable();
    let Some((_, first_metric)) = series.peek() else { return Ok(()) };
    let mut family = encoder.encode_descriptor(name, help, None, first_metric.metric_type())?;
    if LABEL_COUNT == 0 {
        return first_metric.encode(family);
    }
    series.try_for_each(|(labels, metric)| metric.encode(family.encode_family(&labels)?))
}
