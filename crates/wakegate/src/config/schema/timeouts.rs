//! `[timeouts]`.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::values::ConfigDuration;

/// Connection, request and shutdown timeouts.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Timeouts {
    /// Maximum time from accept, or from a later request's first byte, to the end of the head.
    pub header: ConfigDuration,
    /// Maximum idle time between requests on a connection.
    pub keep_alive: ConfigDuration,
    /// Maximum time blocked on the client. After this period an upload must average 1 KiB/s.
    pub stall: ConfigDuration,
    /// Maximum idle time of a response body, a gRPC stream or a tunnel.
    pub stream_idle: ConfigDuration,
    /// Maximum time from the end of the request to the response head, excluding the wake.
    pub response: ConfigDuration,
    /// Maximum time for in-flight requests to complete after SIGTERM.
    pub shutdown: ConfigDuration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            header: ConfigDuration::from_secs(10),
            keep_alive: ConfigDuration::from_secs(75),
            stall: ConfigDuration::from_secs(60),
            stream_idle: ConfigDuration::from_secs(3600),
            response: ConfigDuration::from_secs(600),
            shutdown: ConfigDuration::from_secs(30),
        }
    }
}
