//! The record of each wake: its trigger, its timing and its result.

use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::text::truncate_for_log;

/// The request that triggered a start. Its text fields are escaped and truncated.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WakeTrigger {
    pub client: IpAddr,
    pub method: String,
    pub path: String,
    pub user_agent: String,
    /// The name of the verified token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

impl WakeTrigger {
    pub fn new(client: IpAddr, method: &str, path: &str, user_agent: &[u8]) -> Self {
        Self {
            client,
            method: truncate_for_log(method.as_bytes()),
            path: truncate_for_log(path.as_bytes()),
            user_agent: truncate_for_log(user_agent),
            token: None,
        }
    }
}

/// One completed start, as `/status.json` reports it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WakeRecord {
    /// When the start began.
    pub time: Timestamp,
    pub function: String,
    #[serde(flatten)]
    pub trigger: WakeTrigger,
    /// How long the function was asleep before this start.
    pub asleep_seconds: f64,
    /// Time from the start to readiness or failure.
    pub ready_seconds: f64,
    /// The failure's cause, or `None` if the function became ready.
    pub error: Option<String>,
}

impl WakeRecord {
    /// Writes the `woke` or `wake failed` event to the process log.
    pub(super) fn log_event(&self) {
        // A tracing call site has a constant level.
        macro_rules! log_at_level {
            ($level:ident, $message:literal) => {
                tracing::$level!(
                    function = self.function,
                    client = %self.trigger.client,
                    method = self.trigger.method,
                    path = self.trigger.path,
                    user_agent = self.trigger.user_agent,
                    token = self.trigger.token,
                    asleep_seconds = self.asleep_seconds,
                    ready_seconds = self.ready_seconds,
                    error = self.error.as_deref(),
                    $message
                )
            };
        }
        if self.error.is_none() {
            log_at_level!(info, "woke");
        } else {
            log_at_level!(error, "wake failed");
        }
    }
}
