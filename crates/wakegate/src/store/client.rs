//! The gateway's settings for the store.

use std::time::Duration;

use redis::{FromRedisValue, ScriptInvocation};
use tokio::runtime::Handle;
use wakegate_limit_redis::internal::ConnectionOptions;
use wakegate_limit_redis::{BuildError, FailureMode, RedisStore};

use crate::config::{self, OnFailure};
use crate::runtime::workers::get_worker_index;
use crate::telemetry::warn_once;

/// The commands that only `lease.lua` runs. The health check runs them too, so that an ACL without
/// one is reported at startup and not at the first wake.
const LEASE_COMMANDS: &[&str] = &[
    "EXISTS MISSING",
    "ZSCORE MISSING member",
    "ZREM MISSING member",
    "ZREMRANGEBYSCORE MISSING 0 0",
];

/// The connections through which this node shares buckets, leases and the pass key.
pub struct Store {
    pub redis: RedisStore,
}

impl Store {
    /// Connects each of `workers` to `config.url`. If that fails, it still returns the store, and
    /// retries in the background.
    pub async fn connect(config: &config::Store, workers: Vec<Handle>) -> Result<Self, BuildError> {
        let failure_mode = match config.on_failure {
            OnFailure::Local => FailureMode::Local,
            OnFailure::Refuse => FailureMode::Refuse,
        };
        let connection_options = ConnectionOptions {
            workers,
            get_worker_index,
            required_commands: LEASE_COMMANDS,
            log_warning: warn_once,
        };
        let builder = RedisStore::builder(config.url.expose())
            .prefix(&config.prefix)
            .timeout(config.timeout.as_duration())
            .failure_mode(failure_mode)
            .connection_options(connection_options);
        Ok(Self { redis: builder.connect().await? })
    }

    /// Returns whether the circuit is closed.
    pub fn is_healthy(&self) -> bool {
        self.redis.is_healthy()
    }

    /// Returns the store's address, without credentials.
    pub fn get_address(&self) -> &str {
        self.redis.get_address()
    }

    /// Returns `store.prefix` and the format version, with which every key starts.
    pub(super) fn get_key_prefix(&self) -> &str {
        self.redis.get_client().get_key_prefix()
    }

    /// Runs `invocation` at most once. Returns `None` if the store is unavailable, or does not reply
    /// within the longer of `min_timeout` and `store.timeout`.
    pub(super) async fn invoke_script<T: FromRedisValue>(
        &self,
        invocation: &ScriptInvocation<'_>,
        min_timeout: Duration,
    ) -> Option<T> {
        let timeout = min_timeout.max(self.redis.get_buckets().get_timeout());
        self.redis.get_client().invoke_script(invocation, timeout).await
    }
}
