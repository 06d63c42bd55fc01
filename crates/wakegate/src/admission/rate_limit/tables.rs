//! Named bucket tables, and their migration across reloads.

use std::sync::Arc;

use wakegate_limit::internal::{BucketKey, BucketTable, Rate, TimeSource, TokenRequest};
use wakegate_limit::{Refusal, RefusalKind};
use wakegate_limit_redis::internal::{SharedRequest, SharedTable};

/// A bucket table with a name that is stable across reloads, restarts and nodes.
pub struct NamedTable {
    /// Identifies the table in the state file, in Redis keys and in metrics.
    pub name: String,
    /// The name of the rule that owns the table, if any.
    pub rule: Option<Arc<str>>,
    pub buckets: BucketTable,
}

impl NamedTable {
    /// Names the rule or the wake budget that owns this table in `refusal`.
    pub(super) fn annotate_refusal(&self, refusal: Refusal) -> Refusal {
        if let Some(rule) = &self.rule {
            return refusal.with_rule(rule.clone());
        }
        match (refusal.kind(), self.name.as_str()) {
            (RefusalKind::RateLimited, "wakes:client") => {
                refusal.with_limit_name("wakes.per_client")
            }
            (RefusalKind::RateLimited, "wakes:function") => {
                refusal.with_limit_name("wakes.per_function")
            }
            _ => refusal,
        }
    }
}

impl SharedTable for NamedTable {
    fn get_name(&self) -> &str {
        &self.name
    }

    fn get_buckets(&self) -> &BucketTable {
        &self.buckets
    }
}

/// Identifies the bucket for `key` in `table`.
#[derive(Clone, Copy)]
pub struct BucketRef<'a> {
    pub table: &'a NamedTable,
    pub key: BucketKey,
}

impl TokenRequest for BucketRef<'_> {
    fn get_table(&self) -> &BucketTable {
        &self.table.buckets
    }

    fn get_key(&self) -> BucketKey {
        self.key
    }

    fn get_cost(&self) -> u32 {
        1
    }

    fn annotate_refusal(&self, refusal: Refusal) -> Refusal {
        self.table.annotate_refusal(refusal)
    }
}

impl SharedRequest for BucketRef<'_> {
    fn get_table_name(&self) -> &str {
        &self.table.name
    }
}

/// The tables of one config version.
#[derive(Clone, Default)]
pub struct TableRegistry {
    tables: Vec<Arc<NamedTable>>,
}

impl TableRegistry {
    /// Registers and returns the table `name`. It is shared with `previous` if that has a table
    /// with the same `name`, `rate` and `max_keys`. Otherwise it is new and has no buckets.
    pub fn get_or_create_table(
        &mut self,
        previous: &Self,
        name: String,
        rule: Option<&Arc<str>>,
        rate: Rate,
        max_keys: u32,
    ) -> Arc<NamedTable> {
        // The table normalizes `max_keys`, so the comparison needs the new table.
        let buckets = BucketTable::new(rate, max_keys);
        let table = match previous.find_table(&name) {
            Some(previous_table)
                if previous_table.buckets.get_rate() == buckets.get_rate()
                    && previous_table.buckets.get_max_keys() == buckets.get_max_keys() =>
            {
                previous_table.clone()
            }
            _ => Arc::new(NamedTable { name, rule: rule.cloned(), buckets }),
        };
        self.tables.push(table.clone());
        table
    }

    /// Copies consumed-token counts from `previous` into each table whose `rate` or `max_keys`
    /// changed. Idempotent.
    pub fn migrate_from(&self, previous: &Self, time: &TimeSource) {
        for table in &self.tables {
            if let Some(previous_table) = previous.find_table(&table.name)
                && !Arc::ptr_eq(previous_table, table)
            {
                table.buckets.migrate_from(&previous_table.buckets, time);
            }
        }
    }

    /// Iterates over the tables in creation order.
    pub fn iter_tables(&self) -> impl Iterator<Item = &NamedTable> {
        self.tables.iter().map(Arc::as_ref)
    }

    pub(super) fn iter_shared_tables(&self) -> impl Iterator<Item = Arc<dyn SharedTable>> {
        self.tables.iter().map(|table| table.clone() as Arc<dyn SharedTable>)
    }

    pub(super) fn find_table(&self, name: &str) -> Option<&Arc<NamedTable>> {
        self.tables.iter().find(|table| table.name == name)
    }
}
