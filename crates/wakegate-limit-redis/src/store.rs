//! The handle of a store, and its settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use crate::buckets::{
    BucketScripts, FailureMode, InvalidationReader, RateConverter, ScriptTransform, SharedBuckets,
    SharedTable, TableCaches,
};
use crate::connection::{ConnectionManager, ConnectionOptions, StoreClient, StoreUrl};
use crate::error::BuildError;

/// A connection to Redis or Valkey that any number of limiters share. Clones share it too.
///
/// It runs one background task, which reconnects, follows Sentinel failovers, applies other nodes'
/// refunds and converts buckets after a change of quotas. The task ends with the last clone.
#[derive(Clone)]
pub struct RedisStore {
    state: Arc<StoreState>,
}

struct StoreState {
    buckets: SharedBuckets,
    converter: Arc<RateConverter>,
    invalidations: Arc<InvalidationReader>,
    runtime: Handle,
    _task: AbortOnDropHandle<()>,
}

impl RedisStore {
    /// Connects to `url` with the default settings. See [`RedisStoreBuilder::connect`].
    pub async fn connect(url: &str) -> Result<Self, BuildError> {
        Self::builder(url).connect().await
    }

    /// Returns a builder for the store at `url`. The [crate's page](crate#urls) lists the forms.
    pub fn builder(url: &str) -> RedisStoreBuilder {
        RedisStoreBuilder {
            url: StoreUrl::parse_url(url),
            prefix: "wakegate".into(),
            timeout: Duration::from_millis(50),
            failure_mode: FailureMode::default(),
            connection_options: ConnectionOptions::default(),
            script_transform: str::to_owned,
        }
    }

    /// Returns whether operations reach the store. Otherwise the failure mode applies.
    pub fn is_healthy(&self) -> bool {
        self.get_client().is_healthy()
    }

    /// Returns the address of the store or of its Sentinels, without credentials.
    pub fn get_address(&self) -> &str {
        self.get_client().get_address()
    }

    /// Returns the client, to run other scripts on the same connections.
    #[doc(hidden)]
    pub fn get_client(&self) -> &StoreClient {
        &self.state.buckets.client
    }

    /// Returns the interface for operations on several tables at once.
    #[doc(hidden)]
    pub fn get_buckets(&self) -> &SharedBuckets {
        &self.state.buckets
    }

    /// Applies refunds and resets to `tables` until they are dropped, and converts the stored
    /// buckets of each new one to its rates.
    #[doc(hidden)]
    pub fn register_tables(&self, tables: impl IntoIterator<Item = Arc<dyn SharedTable>>) {
        let new_tables = self.state.buckets.caches.register_tables(tables);
        self.state.converter.schedule_conversions(&new_tables);
    }

    /// Applies the logged refunds and resets again, to tables that were filled from older state.
    #[doc(hidden)]
    pub fn replay_invalidations(&self) {
        self.state.invalidations.rewind_log();
    }

    pub(crate) fn get_converter(&self) -> &RateConverter {
        &self.state.converter
    }

    /// Returns the runtime of the background task.
    pub(crate) fn get_runtime(&self) -> &Handle {
        &self.state.runtime
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("RedisStore")
            .field("address", &self.get_address())
            .field("is_healthy", &self.is_healthy())
            .finish_non_exhaustive()
    }
}

/// The settings of a [`RedisStore`].
#[derive(Clone)]
#[must_use]
pub struct RedisStoreBuilder {
    url: Result<StoreUrl, BuildError>,
    prefix: String,
    timeout: Duration,
    failure_mode: FailureMode,
    connection_options: ConnectionOptions,
    script_transform: ScriptTransform,
}

impl RedisStoreBuilder {
    /// Starts every Redis key with `prefix`. The default is `wakegate`.
    pub fn prefix(mut self, prefix: &str) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// Applies the failure mode to an operation that has no reply within `timeout`. The default is
    /// 50 ms. The operation is never retried, but the store may still apply it.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Applies `failure_mode` while the store is unavailable. The default is [`FailureMode::Local`].
    pub fn failure_mode(mut self, failure_mode: FailureMode) -> Self {
        self.failure_mode = failure_mode;
        self
    }

    #[doc(hidden)]
    pub fn connection_options(mut self, connection_options: ConnectionOptions) -> Self {
        self.connection_options = connection_options;
        self
    }

    #[doc(hidden)]
    pub fn script_transform(mut self, script_transform: ScriptTransform) -> Self {
        self.script_transform = script_transform;
        self
    }

    /// Makes one connection attempt, and starts the background task on the current tokio runtime.
    ///
    /// Only an invalid setting is an error. If the store is unavailable, the reason is logged with
    /// `tracing`, [`RedisStore::is_healthy`] is false, and the task retries every 250 ms.
    pub async fn connect(self) -> Result<RedisStore, BuildError> {
        if self.timeout.is_zero() {
            return Err(BuildError::ZeroTimeout);
        }
        let manager =
            ConnectionManager::connect_store(self.url?, &self.prefix, self.connection_options)
                .await;
        let client = manager.get_client().clone();
        let scripts = Arc::new(BucketScripts::new(client.get_key_prefix(), self.script_transform));
        let caches = Arc::new(TableCaches::new());
        let converter = Arc::new(RateConverter::new(client.clone(), scripts.clone()));
        let invalidations =
            Arc::new(InvalidationReader::new(client.clone(), &scripts, caches.clone()));
        let task =
            tokio::spawn(run_background_task(manager, converter.clone(), invalidations.clone()));
        let Self { timeout, failure_mode, .. } = self;
        let state = StoreState {
            buckets: SharedBuckets { client, scripts, caches, timeout, failure_mode },
            converter,
            invalidations,
            runtime: Handle::current(),
            _task: AbortOnDropHandle::new(task),
        };
        Ok(RedisStore { state: Arc::new(state) })
    }
}

impl fmt::Debug for RedisStoreBuilder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("RedisStoreBuilder")
            .field("address", &self.url.as_ref().map(StoreUrl::to_string))
            .field("prefix", &self.prefix)
            .field("timeout", &self.timeout)
            .field("failure_mode", &self.failure_mode)
            .finish_non_exhaustive()
    }
}

async fn run_background_task(
    manager: ConnectionManager,
    converter: Arc<RateConverter>,
    invalidations: Arc<InvalidationReader>,
) {
    tokio::join!(
        manager.maintain_connections(),
        converter.run_conversions(),
        invalidations.follow_log()
    );
}
