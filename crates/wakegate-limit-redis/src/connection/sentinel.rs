//! Asks the Sentinels for the address of the primary.
//!
//! They are polled even while the primary is healthy, because a primary that was replaced keeps
//! accepting writes until a Sentinel reconfigures it.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::join_all;
use redis::aio::MultiplexedConnection;
use redis::{ConnectionInfo, RedisResult};
use tokio::time::timeout;

use super::client::open_connection;
use super::url::SentinelUrl;

const QUERY_TIMEOUT: Duration = Duration::from_secs(1);

/// The Sentinels of one URL.
pub struct SentinelGroup {
    url: SentinelUrl,
    /// One per Sentinel. `None` until it is opened, and after a failure.
    connections: Vec<Option<MultiplexedConnection>>,
}

/// One Sentinel's view of the primary.
struct PrimaryReport {
    /// Increases with each failover.
    config_epoch: u64,
    host: String,
    port: u16,
}

impl SentinelGroup {
    pub fn new(url: SentinelUrl) -> Self {
        Self { connections: vec![None; url.sentinels.len()], url }
    }

    /// Queries all Sentinels concurrently, and returns the primary of the latest failover that any
    /// of them knows. If none replies, the error has each one's reason.
    pub async fn resolve_primary(&mut self) -> Result<ConnectionInfo, String> {
        let mut queries = Vec::new();
        for (sentinel, connection) in self.url.sentinels.iter().zip(&mut self.connections) {
            let query = query_sentinel(sentinel, connection, &self.url.primary_name);
            queries.push(timeout(QUERY_TIMEOUT, query));
        }
        let mut reports = Vec::new();
        let mut errors = Vec::new();
        for (sentinel, result) in self.url.sentinels.iter().zip(join_all(queries).await) {
            let address = sentinel.addr();
            match result {
                Ok(Ok(report)) => reports.push(report),
                Ok(Err(error)) => errors.push(format!("{address}: {error}")),
                Err(_) => errors.push(format!("{address}: no reply within {QUERY_TIMEOUT:?}")),
            }
        }
        match reports.into_iter().max_by_key(|report| report.config_epoch) {
            Some(report) => Ok(self.url.build_primary_info(report.host, report.port)),
            None => Err(format!("SENTINEL MASTER failed on every Sentinel: {}", errors.join("; "))),
        }
    }
}

/// Asks `sentinel` about `primary_name`. `cached_connection` is kept only after a success.
async fn query_sentinel(
    sentinel: &ConnectionInfo,
    cached_connection: &mut Option<MultiplexedConnection>,
    primary_name: &str,
) -> RedisResult<PrimaryReport> {
    let mut connection = match cached_connection.take() {
        Some(connection) => connection,
        None => open_connection(sentinel.clone()).await?,
    };
    // During a failover, `MASTER` already has the new epoch but still the old address.
    let mut pipeline = redis::pipe();
    pipeline.cmd("SENTINEL").arg("MASTER").arg(primary_name);
    pipeline.cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(primary_name);
    let (fields, (host, port)): (HashMap<String, String>, (String, u16)) =
        pipeline.query_async(&mut connection).await?;
    *cached_connection = Some(connection);
    let config_epoch = fields.get("config-epoch").and_then(|epoch| epoch.parse().ok());
    Ok(PrimaryReport { config_epoch: config_epoch.unwrap_or(0), host, port })
}
