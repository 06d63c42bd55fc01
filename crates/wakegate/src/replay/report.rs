//! The result of a replay. The field names are a public interface, documented in `docs/replay.md`.

use jiff::Timestamp;
use serde::Serialize;

use crate::telemetry::{RefusalCount, RefusedClient, TrafficSample};

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub requests: u64,
    /// The non-blank lines that gave no request.
    pub skipped: u64,
    /// The skipped lines that are in a known format, and describe no request.
    pub non_requests: u64,
    pub admitted: u64,
    pub refused: u64,
    pub wakes: u64,
    /// The requests that would have woken a function, but had no wake pass.
    pub prevented_wakes: u64,
    pub hours_awake: f64,
    /// Whether the results depend on wake passes that were inferred.
    pub is_estimate: bool,
    pub from: Timestamp,
    pub to: Timestamp,
    pub refusals: Vec<RefusalCount>,
    pub most_refused: Vec<RefusedClient>,
    pub functions: Vec<FunctionReport>,
    pub wake_causes: Vec<TriggerCount>,
    pub last_wakes: Vec<SimulatedWake>,
    pub step_seconds: i64,
    /// The request counts of each interval of `step_seconds`.
    pub traffic: Vec<TrafficSample>,
    pub unreadable: Vec<String>,
    pub notes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub suggestion: Option<Suggestion>,
}

#[derive(Debug, Default, Serialize)]
pub struct FunctionReport {
    pub name: String,
    pub requests: u64,
    pub wakes: u64,
    pub prevented_wakes: u64,
    pub hours_awake: f64,
    /// The awake intervals in Unix seconds. Intervals too close to plot separately are merged.
    pub awake: Vec<(f64, f64)>,
}

/// The number of wakes that one user agent triggered, and the path and token name of the first.
#[derive(Debug, Serialize)]
pub struct TriggerCount {
    pub user_agent: String,
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
    pub count: u64,
}

/// One wake, and the request that triggered it.
#[derive(Debug, Default, Serialize)]
pub struct SimulatedWake {
    pub time: Timestamp,
    pub function: String,
    /// An address or a host name, or `-` if the log has neither.
    pub client: String,
    /// The name of the verified token.
    pub token: Option<String>,
    pub method: String,
    pub path: String,
    pub user_agent: String,
}

#[derive(Debug, Serialize)]
pub struct Suggestion {
    /// A `[limits]` table in TOML.
    pub limits: String,
    pub clients: usize,
    pub never_refused: usize,
    pub idle_timeout: String,
    pub idle_timeouts: Vec<IdleTimeoutTrial>,
    /// Omits a policy for which the log supports no estimate.
    pub wake_policies: Vec<WakePolicyTrial>,
}

/// The totals if every function had one `wake_on`.
#[derive(Debug, Serialize)]
pub struct WakePolicyTrial {
    pub wake_on: &'static str,
    pub wakes: u64,
    pub prevented_wakes: u64,
    pub hours_awake: f64,
    pub is_estimate: bool,
}

impl WakePolicyTrial {
    pub fn from_report(wake_on: &'static str, report: &Report) -> Self {
        let &Report { wakes, prevented_wakes, hours_awake, is_estimate, .. } = report;
        Self { wake_on, wakes, prevented_wakes, hours_awake, is_estimate }
    }
}

/// The totals of all functions under one candidate `idle_timeout`.
#[derive(Debug, Serialize)]
pub struct IdleTimeoutTrial {
    pub idle_timeout: String,
    pub wakes: u64,
    pub hours_awake: f64,
}
