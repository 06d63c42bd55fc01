//! Builds the refusals of a rate limiter.

use std::time::Duration;

use super::limit::{Limit, StoredValue};
use super::{LimitValue, Refusal, RefusalKind, RuleName};
use crate::clock::MAX_NANOS;
use crate::rate::quota::Quota;

impl Refusal {
    /// Creates the refusal for a bucket with `quota` that holds the cost in `retry_after_nanos`.
    #[inline(always)]
    pub(crate) fn from_empty_bucket(quota: Quota, retry_after_nanos: u64) -> Self {
        let value = StoredValue::Rate {
            token_count: quota.get_token_count(),
            burst: quota.get_burst(),
            period_nanos: quota.get_period_nanos(),
        };
        Self {
            kind: RefusalKind::RateLimited,
            retry_after_nanos: retry_after_nanos.min(MAX_NANOS),
            limit: Some(Limit { name: "rate", value }),
            rule: quota.get_name().map(RuleName::Static),
        }
    }

    /// Creates the refusal for a cost above the burst of `quota`.
    pub(crate) fn from_excessive_cost(quota: Quota) -> Self {
        Self::from_empty_bucket(quota, 0).with_kind(RefusalKind::CostExceedsBurst)
    }

    /// Creates the refusal for a table of `max_keys` buckets that can evict one in
    /// `retry_after_nanos`.
    pub(crate) fn from_full_table(max_keys: usize, retry_after_nanos: u64) -> Self {
        Self::new(RefusalKind::KeyTableFull)
            .with_retry_after(Duration::from_nanos(retry_after_nanos))
            .with_limit("max_keys", LimitValue::Count(max_keys as u64))
    }
}
