//! Converts the stored buckets of a table whose rates have changed.
//!
//! Any operation converts the bucket that it touches. An untouched key would still expire when the
//! old rate has refilled it, so a node with new rates also scans the store and rewrites every key.
//! The table's announcement records that, so a node that starts with the same rates scans nothing.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use redis::{FromRedisValue, ScriptInvocation};
use tokio::sync::Notify;
use wakegate_limit::internal::Rate;

use super::cache::SharedTable;
use super::operation::Operation;
use super::script::{BucketArguments, BucketScripts};
use crate::connection::StoreClient;

const QUERY_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// The `COUNT` of a `SCAN`. It bounds the time for which one conversion blocks the store.
const SCAN_BATCH_SIZE: u32 = 200;

/// Rates by table name.
type TableRates = HashMap<String, Vec<Rate>>;

/// Announces rates, and converts the stored buckets to them.
pub struct RateConverter {
    client: Arc<StoreClient>,
    scripts: Arc<BucketScripts>,
    pending_rates: Mutex<TableRates>,
    rates_added: Notify,
    /// Serializes conversions, so that an earlier one cannot overwrite a later one.
    conversion_mutex: tokio::sync::Mutex<()>,
}

impl RateConverter {
    pub fn new(client: Arc<StoreClient>, scripts: Arc<BucketScripts>) -> Self {
        Self {
            client,
            scripts,
            pending_rates: Mutex::default(),
            rates_added: Notify::new(),
            conversion_mutex: tokio::sync::Mutex::new(()),
        }
    }

    /// Schedules the conversion of each of `tables` to its current rates.
    pub fn schedule_conversions(&self, tables: &[Arc<dyn SharedTable>]) {
        let mut pending_rates = self.pending_rates.lock();
        for table in tables {
            pending_rates.insert(table.get_name().into(), table.get_buckets().get_rates());
        }
        self.rates_added.notify_one();
    }

    /// Performs scheduled conversions, and retries them after a failure, until the future is dropped.
    pub async fn run_conversions(&self) -> Infallible {
        loop {
            self.rates_added.notified().await;
            while self.convert_pending_tables().await.is_none() {
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
        }
    }

    /// Performs the conversions scheduled so far. Returns `None` if the store is unavailable, and
    /// they then stay scheduled.
    pub async fn convert_pending_tables(&self) -> Option<()> {
        let _conversion_guard = self.conversion_mutex.lock().await;
        let table_rates = self.pending_rates.lock().clone();
        let mut changed_rates = TableRates::new();
        for (table_name, rates) in &table_rates {
            if self.announce_rates(table_name, rates, false).await? {
                changed_rates.insert(table_name.clone(), rates.clone());
            }
        }
        if !changed_rates.is_empty() {
            self.convert_buckets(&changed_rates).await?;
        }
        for (table_name, rates) in &changed_rates {
            self.announce_rates(table_name, rates, true).await?;
        }
        self.pending_rates.lock().retain(|name, rates| table_rates.get(name) != Some(rates));
        Some(())
    }

    /// Counts the stored buckets of the table `table_name`. `SCAN` may return a key twice while the
    /// store resizes its hash table.
    pub async fn count_buckets(&self, table_name: &str) -> Option<usize> {
        let is_in_table = |key: &&String| self.scripts.parse_table_name(key) == Some(table_name);
        let mut bucket_count = 0;
        let mut cursor = Some(0);
        while let Some(position) = cursor {
            let keys;
            (keys, cursor) = self.scan_keys(position).await?;
            bucket_count += keys.iter().filter(is_in_table).count();
        }
        Some(bucket_count)
    }

    /// Runs `announce.lua`, and returns whether the buckets have to be converted.
    async fn announce_rates(
        &self,
        table_name: &str,
        rates: &[Rate],
        is_conversion_end: bool,
    ) -> Option<bool> {
        let invocation = self.scripts.prepare_announcement(table_name, rates, is_conversion_end);
        self.invoke_script(&invocation).await
    }

    /// Rewrites the buckets of all tables in `table_rates`, in one scan.
    async fn convert_buckets(&self, table_rates: &TableRates) -> Option<()> {
        let mut cursor = Some(0);
        while let Some(position) = cursor {
            let keys;
            (keys, cursor) = self.scan_keys(position).await?;
            let mut buckets = Vec::new();
            for redis_key in keys {
                let table_name = self.scripts.parse_table_name(&redis_key);
                if let Some((table_name, rates)) =
                    table_name.and_then(|name| table_rates.get_key_value(name))
                {
                    let log_entry = String::new();
                    buckets.push(BucketArguments {
                        table_name,
                        redis_key,
                        rates,
                        cost: 0,
                        log_entry,
                    });
                }
            }
            if !buckets.is_empty() {
                let invocation = self.scripts.prepare_operation(Operation::Convert, buckets);
                self.invoke_script::<()>(&invocation).await?;
            }
        }
        Some(())
    }

    async fn invoke_script<T: FromRedisValue>(
        &self,
        invocation: &ScriptInvocation<'_>,
    ) -> Option<T> {
        let query = |mut connection| async move { invocation.invoke_async(&mut connection).await };
        self.client.run_background_query(QUERY_TIMEOUT, query).await
    }

    /// Returns the batch of keys at the cursor `position`, and the next position unless it is the last.
    async fn scan_keys(&self, position: u64) -> Option<(Vec<String>, Option<u64>)> {
        let mut command = redis::cmd("SCAN");
        command.arg(position).arg("MATCH").arg(self.scripts.build_scan_pattern());
        command.arg("COUNT").arg(SCAN_BATCH_SIZE);
        let query = |mut connection| async move { command.query_async(&mut connection).await };
        let (next_position, keys): (u64, Vec<Vec<u8>>) =
            self.client.run_background_query(QUERY_TIMEOUT, query).await?;
        let keys = keys.into_iter().filter_map(|key| String::from_utf8(key).ok()).collect();
        Some((keys, (next_position != 0).then_some(next_position)))
    }
}
