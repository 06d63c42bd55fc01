//! The local tables that cache the store's buckets.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use wakegate_limit::internal::{BucketKey, BucketTable, TokenRequest};

/// Keys share this many version counters. More make it rarer that a reply is not cached.
const VERSION_COUNT: usize = 256;

/// A table whose buckets are in the store.
pub trait SharedTable: Send + Sync + 'static {
    /// Returns the name that identifies the table on every node.
    fn get_name(&self) -> &str;

    /// Returns this node's cache of the buckets.
    fn get_buckets(&self) -> &BucketTable;
}

/// A [`TokenRequest`] for a bucket of a [`SharedTable`].
pub trait SharedRequest: TokenRequest + Sync {
    /// Returns the [`SharedTable::get_name`] of the bucket's table.
    fn get_table_name(&self) -> &str;
}

/// The registered tables of one node.
pub struct TableCaches {
    /// Several limiters can have one name, as can a table and its predecessor.
    tables_by_name: Mutex<HashMap<String, Vec<Weak<dyn SharedTable>>>>,
    /// Incremented when a key is invalidated, so that a reply from before that is not cached. Both
    /// that and the comparison happen under the bucket's lock.
    versions: [AtomicU64; VERSION_COUNT],
}

impl TableCaches {
    pub fn new() -> Self {
        Self { tables_by_name: Mutex::default(), versions: std::array::from_fn(|_| 0.into()) }
    }

    /// Registers `tables` until they are dropped, and returns those that were not registered yet.
    pub fn register_tables(
        &self,
        tables: impl IntoIterator<Item = Arc<dyn SharedTable>>,
    ) -> Vec<Arc<dyn SharedTable>> {
        let mut tables_by_name = self.tables_by_name.lock();
        tables_by_name.retain(|_, registered| {
            registered.retain(|table| table.strong_count() > 0);
            !registered.is_empty()
        });
        let mut new_tables = Vec::new();
        for table in tables {
            let registered = tables_by_name.entry(table.get_name().into()).or_default();
            let weak_table = Arc::downgrade(&table);
            if !registered.iter().any(|other| other.ptr_eq(&weak_table)) {
                registered.push(weak_table);
                new_tables.push(table);
            }
        }
        new_tables
    }

    /// Returns a number that changes whenever `key` is invalidated.
    pub fn get_version(&self, key: BucketKey) -> u64 {
        self.select_version(key).load(SeqCst)
    }

    /// Prevents the replies that are in flight for `key` from being cached.
    pub fn increment_version(&self, key: BucketKey) {
        self.select_version(key).fetch_add(1, SeqCst);
    }

    /// Discards the cached bucket of `key` from each table named `table_name`.
    pub fn invalidate_key(&self, table_name: &str, key: BucketKey) {
        let registered = self.tables_by_name.lock().get(table_name).cloned().unwrap_or_default();
        for table in registered.iter().filter_map(Weak::upgrade) {
            self.invalidate_bucket(table.get_buckets(), key);
        }
    }

    /// Discards the cached bucket of `key` from `table`.
    pub fn invalidate_bucket(&self, table: &BucketTable, key: BucketKey) {
        table.update_existing_bucket(key, |bucket| {
            self.increment_version(key);
            bucket.reset_tokens();
        });
    }

    /// Discards every cached bucket.
    pub fn invalidate_all(&self) {
        let increment_versions = || {
            for version in &self.versions {
                version.fetch_add(1, SeqCst);
            }
        };
        increment_versions();
        let registered: Vec<_> = self.tables_by_name.lock().values().flatten().cloned().collect();
        for table in registered.iter().filter_map(Weak::upgrade) {
            table.get_buckets().reset_all_buckets();
        }
        // An operation that began meanwhile may have read a bucket before its reset.
        increment_versions();
    }

    fn select_version(&self, key: BucketKey) -> &AtomicU64 {
        // The low half of an IPv6 prefix is zero.
        let folded_bits = key.to_bits() ^ (key.to_bits() >> 64);
        &self.versions[folded_bits as usize % VERSION_COUNT]
    }
}

/// Builds the entry of the invalidation log for `key` in the table `table_name`.
pub fn build_log_entry(table_name: &str, key: BucketKey) -> String {
    format!("{table_name}:{:032x}", key.to_bits())
}

/// The inverse of [`build_log_entry`].
pub fn parse_log_entry(entry: &str) -> Option<(&str, BucketKey)> {
    let (table_name, digits) = entry.rsplit_once(':')?;
    Some((table_name, BucketKey::from_bits(u128::from_str_radix(digits, 16).ok()?)))
}
