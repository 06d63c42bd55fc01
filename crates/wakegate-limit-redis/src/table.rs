//! The state of one limiter, without its key type.

use std::sync::Arc;

use wakegate_limit::Refusal;
use wakegate_limit::internal::{BucketKey, BucketTable, TimeSource, TokenRequest};

use crate::buckets::{Operation, Outcome, SharedRequest, SharedTable};
use crate::store::RedisStore;

/// A limiter's table in the store, and this node's cache of it.
pub struct LimiterTable {
    pub store: RedisStore,
    pub name: String,
    pub buckets: BucketTable,
    pub time: TimeSource,
}

impl SharedTable for LimiterTable {
    fn get_name(&self) -> &str {
        &self.name
    }

    fn get_buckets(&self) -> &BucketTable {
        &self.buckets
    }
}

/// Identifies `cost` tokens of the bucket for `key` in `table`.
#[derive(Clone)]
pub struct BucketRequest {
    pub table: Arc<LimiterTable>,
    pub key: BucketKey,
    pub cost: u32,
}

impl BucketRequest {
    /// Applies `operation` to the bucket in the store.
    pub async fn run_operation(&self, operation: Operation) -> Result<Outcome, Refusal> {
        let LimiterTable { store, time, .. } = &*self.table;
        let requests = std::slice::from_ref(self);
        Ok(store.get_buckets().run_operation(operation, requests, time).await?[0])
    }

    /// Refunds the tokens only to the cached bucket.
    pub fn refund_locally(&self) {
        self.get_table().update_existing_bucket(self.key, |bucket| bucket.refund_tokens(self.cost));
    }
}

impl TokenRequest for BucketRequest {
    fn get_table(&self) -> &BucketTable {
        &self.table.buckets
    }

    fn get_key(&self) -> BucketKey {
        self.key
    }

    fn get_cost(&self) -> u32 {
        self.cost
    }

    fn annotate_refusal(&self, refusal: Refusal) -> Refusal {
        refusal
    }
}

impl SharedRequest for BucketRequest {
    fn get_table_name(&self) -> &str {
        &self.table.name
    }
}
