//! Connects to the primary, checks its health, and reconnects after a failure or a failover.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use redis::ConnectionInfo;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::client::{StoreClient, open_connection};
use super::health_check::{HealthCheck, is_eviction_enabled};
use super::sentinel::SentinelGroup;
use super::url::StoreUrl;

const RECONNECT_INTERVAL: Duration = Duration::from_millis(250);
/// Below 1 s, the smallest idle `timeout` of a server.
const HEALTH_CHECK_INTERVAL: Duration = Duration::from_millis(500);
const SENTINEL_POLL_INTERVAL: Duration = Duration::from_millis(250);
const EVICTION_WARNING: &str =
    "the store's maxmemory-policy is not noeviction: evicting a bucket's key resets its limit";

/// The current primary, or the reason why it is unknown.
type PrimaryResolution = Result<ConnectionInfo, String>;

/// The settings for a program that has one runtime per thread, or scripts of its own.
#[derive(Clone, Debug)]
pub struct ConnectionOptions {
    /// The runtimes that get a connection each. If it is empty, the current runtime gets one.
    pub workers: Vec<Handle>,
    /// Returns the index in `workers` of the calling thread.
    pub get_worker_index: fn() -> usize,
    /// Further commands that the health check runs. The argument `MISSING` is replaced with a key
    /// that does not exist.
    pub required_commands: &'static [&'static str],
    /// Reports a server setting that weakens the limits.
    pub log_warning: fn(&'static str),
}

impl Default for ConnectionOptions {
    fn default() -> Self {
        Self {
            workers: Vec::new(),
            get_worker_index: || 0,
            required_commands: &[],
            log_warning: |message| tracing::warn!("{message}"),
        }
    }
}

/// Keeps a [`StoreClient`] connected.
pub struct ConnectionManager {
    client: Arc<StoreClient>,
    options: ConnectionOptions,
    health_check: HealthCheck,
    sentinels: Option<SentinelGroup>,
    primary: watch::Sender<PrimaryResolution>,
    /// The last reason for which a connection attempt failed, so that a repetition is not logged.
    logged_error: Option<String>,
}

impl ConnectionManager {
    /// Makes the first connection attempt to `url`, whose keys start with `prefix`. If it fails, the
    /// circuit stays open until [`Self::maintain_connections`] succeeds.
    pub async fn connect_store(
        url: StoreUrl,
        prefix: &str,
        mut options: ConnectionOptions,
    ) -> Self {
        // The `redis` crate panics without a default provider, if the build has none or several.
        #[cfg(feature = "tls")]
        if url.uses_tls() {
            let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        }
        if options.workers.is_empty() {
            options.workers.push(Handle::current());
        }
        let client = Arc::new(StoreClient::new(url.to_string(), prefix, options.get_worker_index));
        let (primary, sentinels) = match url {
            StoreUrl::Primary(primary) => (Ok(primary), None),
            StoreUrl::Sentinel(url) => {
                let mut sentinels = SentinelGroup::new(url);
                (sentinels.resolve_primary().await, Some(sentinels))
            }
        };
        let mut manager = Self {
            health_check: HealthCheck::new(client.get_key_prefix(), options.required_commands),
            client,
            options,
            sentinels,
            primary: watch::Sender::new(primary.clone()),
            logged_error: None,
        };
        manager.replace_connections(primary, false).await;
        manager
    }

    pub fn get_client(&self) -> &Arc<StoreClient> {
        &self.client
    }

    /// Checks the connections and replaces them when necessary, until the future is dropped.
    pub fn maintain_connections(mut self) -> impl Future<Output = Infallible> {
        let sentinels = self.sentinels.take();
        let sender = self.primary.clone();
        let receiver = sender.subscribe();
        async move {
            match sentinels {
                Some(sentinels) => tokio::select! {
                    never = poll_sentinels(sentinels, sender) => never,
                    never = self.reconnect_on_failure(receiver) => never,
                },
                None => self.reconnect_on_failure(receiver).await,
            }
        }
    }

    async fn reconnect_on_failure(
        &mut self,
        mut primary: watch::Receiver<PrimaryResolution>,
    ) -> Infallible {
        loop {
            let next_attempt_at = Instant::now() + RECONNECT_INTERVAL;
            tokio::select! {
                () = self.client.breaker.wait_until_open() => {}
                () = self.check_health_until_failure() => {}
                _ = primary.changed() => {}
            }
            sleep_until(next_attempt_at).await;
            let resolution = primary.borrow_and_update().clone();
            self.replace_connections(resolution, true).await;
        }
    }

    /// Returns after a failed check. A dropped connection leaves the circuit closed, since the
    /// store may be healthy and a replacement is attempted next.
    async fn check_health_until_failure(&self) {
        loop {
            sleep(HEALTH_CHECK_INTERVAL).await;
            let Some(pool) = self.client.breaker.get_pool() else { return };
            if let Err(error) = self.health_check.check_connections(&pool.connections).await {
                if !error.source.is_connection_dropped() {
                    self.client.breaker.open_circuit(&pool, error);
                }
                return;
            }
        }
    }

    /// Connects to `primary` and closes the circuit, or else opens it. `is_recovery` is set for
    /// every attempt after the first.
    async fn replace_connections(&mut self, primary: PrimaryResolution, is_recovery: bool) {
        let result = match primary {
            Ok(primary) => self.connect_workers(&primary, is_recovery).await,
            Err(error) => Err(error),
        };
        if let Err(error) = &result {
            match self.client.breaker.get_pool() {
                Some(pool) => self.client.breaker.open_circuit(&pool, error),
                None if self.logged_error.as_ref() == Some(error) => {}
                None => self.client.breaker.log_outage(error),
            }
        }
        self.logged_error = result.err();
    }

    /// Opens one connection to `primary` per worker, and publishes them if they pass the check.
    async fn connect_workers(
        &self,
        primary: &ConnectionInfo,
        is_recovery: bool,
    ) -> Result<(), String> {
        let connect_worker = |worker: &Handle| {
            let task = worker.spawn(open_connection(primary.clone()));
            async { task.await.map_err(io::Error::from)? }
        };
        let address = primary.addr();
        let describe_error = |error| format!("cannot connect to {address}: {error}");
        // The first connection is checked alone, so that an outage costs one attempt per interval.
        let (first_worker, other_workers) = self.options.workers.split_at(1);
        let mut connections =
            try_join_all(first_worker.iter().map(connect_worker)).await.map_err(describe_error)?;
        self.health_check
            .check_connections(&connections)
            .await
            .map_err(|error| error.to_string())?;
        let other_connections = try_join_all(other_workers.iter().map(connect_worker)).await;
        connections.extend(other_connections.map_err(describe_error)?);

        if is_eviction_enabled(connections[0].clone()).await {
            (self.options.log_warning)(EVICTION_WARNING);
        }
        self.client.breaker.close_circuit(connections, is_recovery);
        let store = self.client.get_address();
        tracing::info!(store, primary = %address, "sharing limits through the store");
        Ok(())
    }
}

/// Publishes each new primary that `sentinels` report to `sender`. While none of them replies, the
/// last known primary stays in use.
async fn poll_sentinels(
    mut sentinels: SentinelGroup,
    sender: watch::Sender<PrimaryResolution>,
) -> Infallible {
    loop {
        sleep(SENTINEL_POLL_INTERVAL).await;
        let resolution = sentinels.resolve_primary().await;
        let has_changed = match (&*sender.borrow(), &resolution) {
            (Ok(current), Ok(reported)) => current.addr() != reported.addr(),
            (Ok(_), Err(_)) => false,
            (Err(_), _) => true,
        };
        if has_changed {
            let _previous = sender.send_replace(resolution);
        }
    }
}
