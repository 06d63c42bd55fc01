//! Runs commands on the current worker's connection, with a timeout.

use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Client, ConnectionInfo, FromRedisValue, RedisResult, ScriptInvocation,
};

use super::circuit_breaker::CircuitBreaker;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// Part of every key, so that keys of a later format can coexist with these.
const KEY_FORMAT_VERSION: &str = "v1";

/// A client of the current primary. Each worker has a connection, which pipelines its commands.
pub struct StoreClient {
    key_prefix: String,
    pub(super) breaker: CircuitBreaker<MultiplexedConnection>,
    get_worker_index: fn() -> usize,
}

impl StoreClient {
    /// Creates a disconnected client of the store at `address`, whose keys start with `prefix`.
    pub(super) fn new(address: String, prefix: &str, get_worker_index: fn() -> usize) -> Self {
        let key_prefix = format!("{prefix}:{KEY_FORMAT_VERSION}");
        Self { key_prefix, breaker: CircuitBreaker::new(address), get_worker_index }
    }

    /// Returns the configured prefix and the format version, with which every key starts.
    pub fn get_key_prefix(&self) -> &str {
        &self.key_prefix
    }

    /// Returns the store's address, without credentials.
    pub fn get_address(&self) -> &str {
        self.breaker.get_address()
    }

    /// Returns whether the circuit is closed.
    pub fn is_healthy(&self) -> bool {
        self.breaker.is_closed()
    }

    /// Returns the time since the last reconnection, `Duration::MAX` if there has been none, or
    /// `None` if the circuit is open.
    pub fn get_healthy_duration(&self) -> Option<Duration> {
        self.breaker.get_closed_duration()
    }

    /// Runs `invocation` at most once: the `redis` crate resends a script only after `NOSCRIPT`.
    /// Returns `None` if the circuit is open, the script fails or `timeout` expires.
    pub async fn invoke_script<T: FromRedisValue>(
        &self,
        invocation: &ScriptInvocation<'_>,
        timeout: Duration,
    ) -> Option<T> {
        let pool = self.breaker.get_pool()?;
        let worker_connection = pool.connections.get((self.get_worker_index)());
        let mut connection = worker_connection.or(pool.connections.first())?.clone();
        match tokio::time::timeout(timeout, invocation.invoke_async(&mut connection)).await {
            Ok(Ok(reply)) => {
                pool.record_success();
                return Some(reply);
            }
            Ok(Err(error)) => self.breaker.open_circuit(&pool, error),
            Err(_) => self.breaker.record_timeout(&pool, timeout),
        }
        None
    }

    /// Runs `query` on the first connection, for at most `timeout`. A failure does not open the
    /// circuit, so background work cannot cause refusals; the health check diagnoses it.
    pub(crate) async fn run_background_query<T, F: Future<Output = RedisResult<T>>>(
        &self,
        timeout: Duration,
        query: impl FnOnce(MultiplexedConnection) -> F,
    ) -> Option<T> {
        let connection = self.breaker.get_pool()?.connections.first()?.clone();
        let result = tokio::time::timeout(timeout, query(connection)).await.ok()?;
        result.inspect_err(|error| tracing::debug!("a background query failed: {error}")).ok()
    }
}

/// Opens a connection to the server of `info`. Its I/O task runs on the current runtime.
pub(super) async fn open_connection(info: ConnectionInfo) -> RedisResult<MultiplexedConnection> {
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(CONNECT_TIMEOUT))
        .set_response_timeout(None);
    Client::open(info)?.get_multiplexed_async_connection_with_config(&config).await
}
