//! `/status.json`. The field names are a public interface, documented in `docs/observability.md`.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::activator::scheduler::LifecycleState;
use crate::config::{describe_limits, find_missing_programs};
use crate::routing::FunctionIndex;
use crate::state::ConfigSnapshot;
use crate::telemetry::{self, RefusalCount, RefusedClient, TrafficSample, WakeRecord};

/// The response body of `/status.json`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub started: Timestamp,
    pub now: Timestamp,
    pub limits: Vec<String>,
    pub requests: u64,
    pub admitted: u64,
    pub refused: u64,
    pub slots: Vec<Usage>,
    pub buckets: Vec<Usage>,
    pub store: Option<StoreStatus>,
    pub functions: Vec<FunctionStatus>,
    pub wakes: Vec<WakeRecord>,
    pub refusals: Vec<RefusalCount>,
    pub most_refused: Vec<RefusedClient>,
    pub warnings: Vec<String>,
    pub history: Vec<TrafficSample>,
}

/// The usage of a slot pool or a bucket table. A `limit` of 0 means no limit.
#[derive(Debug, Serialize, Deserialize)]
pub struct Usage {
    pub name: String,
    pub in_use: u64,
    pub limit: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct StoreStatus {
    pub address: String,
    pub healthy: bool,
}

/// The lifecycle state and the counters of one function.
#[derive(Debug, Serialize, Deserialize)]
pub struct FunctionStatus {
    pub name: String,
    pub state: String,
    /// If false, the function is always awake, and `serving` and `waiting` are not counted.
    pub sleeps: bool,
    /// `busy_cpu` or `busy_command`, if that check is why the function is awake.
    pub busy: Option<String>,
    pub serving: u32,
    pub waiting: usize,
    pub requests: u64,
    pub refused: u64,
    pub wakes: u64,
    pub failed_wakes: u64,
    /// Requests that would have woken the function, but had no wake pass.
    pub prevented_wakes: u64,
    pub awake_seconds: f64,
    /// Start and end of recent awake intervals, in Unix seconds.
    pub awake: Vec<(f64, Option<f64>)>,
}

impl Status {
    /// Reads the current status. It scans bucket tables and the file system, so it must not run on
    /// a worker thread.
    pub fn from_snapshot(snapshot: &ConfigSnapshot) -> Self {
        let metrics = &snapshot.shared.metrics;
        let TrafficSample { admitted, refused, .. } = metrics.get_totals();
        let mut refusals = metrics.collect_refusal_counts();
        refusals.retain(|refusal| refusal.count > 0);
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            started: metrics.started,
            now: Timestamp::now(),
            limits: describe_limits(&snapshot.config),
            requests: admitted + refused,
            admitted,
            refused,
            slots: collect_slot_usage(snapshot),
            buckets: collect_bucket_usage(snapshot),
            store: get_store_status(snapshot),
            functions: collect_function_statuses(snapshot),
            wakes: metrics.get_wake_history(),
            refusals,
            most_refused: metrics.top_clients.get_top_clients(snapshot.config.clients.ipv6_prefix),
            warnings: collect_active_warnings(snapshot),
            history: metrics.get_sample_history(),
        }
    }
}

/// The usage of each slot pool.
pub(super) fn collect_slot_usage(snapshot: &ConfigSnapshot) -> Vec<Usage> {
    let concurrency = &snapshot.shared.concurrency;
    let config = &snapshot.config;
    let pools = [
        ("requests", &concurrency.public, concurrency.get_slot_limit(config.limits.max_in_flight)),
        ("internal", &concurrency.internal, config.limits.max_in_flight),
        ("tunnels", &concurrency.tunnels, concurrency.get_tunnel_limit(config)),
    ];
    let usages = pools.map(|(name, pool, limit)| Usage {
        name: name.into(),
        in_use: pool.get_in_flight_count().into(),
        limit: limit.into(),
    });
    let mut usages = Vec::from(usages);
    for (index, function) in snapshot.functions.iter().enumerate() {
        let usage = snapshot.admission.get_dedicated_slot_usage(FunctionIndex::new(index));
        if let Some((in_use, limit)) = usage {
            let name = format!("requests:{}", function.stats.name);
            usages.push(Usage { name, in_use: in_use.into(), limit: limit.into() });
        }
    }
    usages
}

/// The usage of each bucket table. A full bucket is not in use, since any new key can evict it.
pub(super) fn collect_bucket_usage(snapshot: &ConfigSnapshot) -> Vec<Usage> {
    let time = &snapshot.shared.rate_limiter.time;
    let usages = snapshot.admission.tables.iter_tables().map(|table| Usage {
        name: table.name.clone(),
        in_use: table.buckets.iter_active_buckets(time).count() as u64,
        limit: table.buckets.get_max_keys() as u64,
    });
    usages.collect()
}

/// The store's health, or `None` if `[store]` is not configured.
pub(super) fn get_store_status(snapshot: &ConfigSnapshot) -> Option<StoreStatus> {
    let store = snapshot.shared.rate_limiter.store.as_ref()?;
    Some(StoreStatus { address: store.get_address().into(), healthy: store.is_healthy() })
}

/// The status of each function, in the order of `snapshot.functions`.
pub(super) fn collect_function_statuses(snapshot: &ConfigSnapshot) -> Vec<FunctionStatus> {
    let statuses = snapshot.functions.iter().map(|function| {
        let stats = &function.stats;
        let lifecycle = function.get_status();
        let (state, serving, waiting) = lifecycle.unwrap_or((LifecycleState::Awake, 0, 0));
        let refused = stats.get_refused_count();
        FunctionStatus {
            name: stats.name.to_string(),
            state: state.as_str().into(),
            sleeps: lifecycle.is_some(),
            busy: function.get_busy_reason().map(|reason| reason.as_str().into()),
            serving,
            waiting,
            requests: stats.get_admitted_count() + refused,
            refused,
            wakes: stats.get_ready_wake_count(),
            failed_wakes: stats.get_failed_wake_count(),
            prevented_wakes: stats.get_prevented_wake_count(),
            awake_seconds: stats.get_time_awake().as_secs_f64(),
            awake: stats.get_awake_intervals(),
        }
    });
    statuses.collect()
}

fn collect_active_warnings(snapshot: &ConfigSnapshot) -> Vec<String> {
    let mut warnings = snapshot.warnings.clone();
    // Evaluated on each call, so that installing the program clears the warning without a reload.
    warnings.extend(find_missing_programs(&snapshot.config));
    warnings.extend(telemetry::get_logged_warnings().into_iter().map(Into::into));
    warnings.extend(snapshot.shared.active_warnings.lock().values().cloned());
    if let Some(store) = get_store_status(snapshot)
        && !store.healthy
    {
        warnings.push(format!("the store at {} is down; see the log for the cause", store.address));
    }
    let dropped_count = snapshot.access_log.as_ref().map_or(0, |writer| writer.get_dropped_count());
    if dropped_count > 0 {
        warnings.push(format!("{dropped_count} lines could not be written to the access log"));
    }
    warnings
}
