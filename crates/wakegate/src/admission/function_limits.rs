//! The limits that apply to one function: `[limits]`, overridden by the function's own `limits`.

use wakegate_limit::internal::BucketKey;

use super::concurrency::SlotPolicy;
use super::rate_tables::RateTables;

/// The effective limits of one function, or of the requests that match no route.
pub struct EffectiveLimits {
    /// The buckets under `key = "clientIP"`.
    pub client_tables: Option<RateTables>,
    /// The buckets under `key = "function"`.
    pub function_tables: Option<RateTables>,
    /// 0 means unlimited.
    pub max_body_bytes: u64,
    pub slots: SlotPolicy,
}

/// The bucket keys that are derived from a function's name.
#[derive(Clone, Copy)]
pub struct FunctionKeys {
    pub function: BucketKey,
    pub namespace: BucketKey,
}
