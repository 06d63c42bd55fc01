//! All-or-nothing token acquisition, from the local tables or through the store.

use std::sync::Arc;

use wakegate_limit::internal::{TimeSource, TokenRequest, acquire_all, check_all};
use wakegate_limit::{Allowance, Refusal};
use wakegate_limit_redis::internal::Operation;

use super::tables::{BucketRef, TableRegistry};
use crate::store::Store;

/// Acquires tokens from `store` if there is one, and otherwise locally. It is kept across reloads.
pub struct RateLimitService {
    pub time: TimeSource,
    pub store: Option<Arc<Store>>,
}

/// The remaining quota of a bucket that admitted a request, for the `RateLimit` headers.
#[derive(Clone, Debug)]
pub struct RateLimitStatus {
    /// The name of the rule that owns the bucket, if any.
    pub rule: Option<Arc<str>>,
    pub allowance: Allowance,
}

impl RateLimitService {
    pub fn new(time: TimeSource, store: Option<Arc<Store>>) -> Self {
        Self { time, store }
    }

    /// Like [`Self::acquire_all`], for one `bucket` that belongs to no rule.
    pub async fn acquire_one(
        &self,
        bucket: BucketRef<'_>,
    ) -> Result<Option<RateLimitStatus>, Refusal> {
        if self.store.is_some() {
            return self.acquire_all(&[bucket]).await;
        }
        let allowance = bucket.table.buckets.try_acquire(bucket.get_key(), &self.time)?;
        Ok(Some(RateLimitStatus { rule: None, allowance }))
    }

    /// Acquires one token from each of `buckets`, or from none. Returns the most restrictive status,
    /// which is `None` if `buckets` is empty, or the refusal with the longest retry delay.
    pub async fn acquire_all(
        &self,
        buckets: &[BucketRef<'_>],
    ) -> Result<Option<RateLimitStatus>, Refusal> {
        if buckets.is_empty() {
            return Ok(None);
        }
        let allowances = match &self.store {
            Some(store) => {
                // An empty local bucket refuses the request without a round trip.
                check_all(buckets, &self.time)?;
                let shared = store.redis.get_buckets();
                let acquisition = shared.run_operation(Operation::TRY_ACQUIRE, buckets, &self.time);
                Box::pin(acquisition).await?.iter().map(|outcome| outcome.allowance).collect()
            }
            None => acquire_all(buckets, &self.time)?,
        };
        let statuses = buckets.iter().zip(allowances).map(|(bucket, allowance)| RateLimitStatus {
            rule: bucket.table.rule.clone(),
            allowance,
        });
        Ok(statuses.reduce(RateLimitStatus::select_most_restrictive))
    }

    /// Refills `buckets` on this node and, within 1 s, on every node that shares the store. If the
    /// store is unavailable, it refills only this node's and returns `StoreUnavailable`.
    pub async fn reset_buckets(&self, buckets: &[BucketRef<'_>]) -> Result<(), Refusal> {
        if let Some(store) = &self.store {
            store.redis.get_buckets().run_operation(Operation::Reset, buckets, &self.time).await?;
            return Ok(());
        }
        for request in buckets {
            let table = request.get_table();
            table.update_existing_bucket(request.get_key(), |bucket| bucket.reset_tokens());
        }
        Ok(())
    }

    /// Subscribes `tables` to other nodes' resets, and converts the store's buckets to each changed
    /// rate. Call it once `tables` hold the buckets of the state file or of the previous config,
    /// since those can predate a reset.
    pub fn share_tables(&self, tables: &TableRegistry) {
        if let Some(store) = &self.store {
            store.redis.register_tables(tables.iter_shared_tables());
            store.redis.replay_invalidations();
        }
    }
}

impl RateLimitStatus {
    /// Returns the status with fewer remaining tokens or, on a tie, the later next token.
    pub fn select_most_restrictive(self, other: Self) -> Self {
        if other.allowance.is_more_restrictive_than(&self.allowance) { other } else { self }
    }
}
