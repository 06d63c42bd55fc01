//! The components that the gateway shares with the layer.
//!
//! **This module is unstable and may change in any release.** The stable API is at the crate root.

pub use crate::body_limit::{BodyLimitCounter, get_content_length};
pub use crate::client_ip::{IpRangeSet, ip_to_u128};
pub use crate::clock::TimeSource;
pub use crate::concurrency::{
    ConcurrencyLimiter, FairConcurrencyLimiter, FairPermit, KeyedConcurrencyLimiter, KeyedPermit,
    Permit, RESERVE_ELIGIBLE_BELOW,
};
pub use crate::error::MAX_QUOTAS;
pub use crate::rate::bucket::Bucket;
pub use crate::rate::burst_meter::BurstMeter;
pub use crate::rate::gcra::Rate;
pub use crate::rate::key::BucketKey;
pub use crate::rate::keyed::DEFAULT_MAX_KEYS;
pub use crate::rate::migration::RateMigration;
pub use crate::rate::table::BucketTable;
pub use crate::rate::transaction::{
    Allowances, TokenRequest, acquire_all, check_all, collect_allowances,
};
pub use crate::refusal::{LimitValue, ResponseFormat, X_REQUEST_ID, append_rate_limit_headers};
