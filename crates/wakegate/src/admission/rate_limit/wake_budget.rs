//! Rate limits on wakes.

use std::sync::Arc;

use smallvec::SmallVec;
use wakegate_limit::internal::{BucketKey, check_all};
use wakegate_limit::{Refusal, RefusalKind};

use super::limiter::RateLimitService;
use super::tables::{BucketRef, NamedTable};

/// The tables of `wakes.per_client` and `wakes.per_function`. A wake consumes a token from both or
/// from neither.
pub struct WakeBudgets {
    pub rate_limiter: Arc<RateLimitService>,
    pub per_client: Option<Arc<NamedTable>>,
    pub per_function: Option<Arc<NamedTable>>,
}

impl WakeBudgets {
    /// Returns a refusal if a local bucket for `client_key` or `function_key` is empty, and consumes
    /// no token. `client_key` is `None` for an exempt client, to which no budget applies.
    pub fn check_budget(
        &self,
        client_key: Option<BucketKey>,
        function_key: BucketKey,
    ) -> Result<(), Refusal> {
        let buckets = self.collect_buckets(client_key, function_key);
        check_all(&buckets, &self.rate_limiter.time).map_err(to_wake_budget_refusal)?;
        Ok(())
    }

    /// Consumes one token from the buckets for `client_key` and `function_key`, through the store if
    /// there is one. `client_key` is `None` for an exempt client, to which no budget applies.
    pub async fn consume_budget(
        &self,
        client_key: Option<BucketKey>,
        function_key: BucketKey,
    ) -> Result<(), Refusal> {
        let buckets = self.collect_buckets(client_key, function_key);
        self.rate_limiter.acquire_all(&buckets).await.map_err(to_wake_budget_refusal)?;
        Ok(())
    }

    fn collect_buckets(
        &self,
        client_key: Option<BucketKey>,
        function_key: BucketKey,
    ) -> SmallVec<[BucketRef<'_>; 2]> {
        let mut buckets = SmallVec::new();
        let Some(client_key) = client_key else { return buckets };
        if let Some(table) = &self.per_client {
            buckets.push(BucketRef { table, key: client_key });
        }
        if let Some(table) = &self.per_function {
            buckets.push(BucketRef { table, key: function_key });
        }
        buckets
    }
}

/// Changes the kind of a `RateLimited` refusal to `WakeBudget`. Other kinds, such as a full table or
/// an unavailable store, are unchanged.
fn to_wake_budget_refusal(refusal: Refusal) -> Refusal {
    match refusal.kind() {
        RefusalKind::RateLimited => refusal.with_kind(RefusalKind::WakeBudget),
        _ => refusal,
    }
}
