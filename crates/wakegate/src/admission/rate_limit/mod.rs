//! Rate limits: the bucket tables, acquisition from several buckets, and persistence.

mod limiter;
pub mod state_file;
mod tables;
mod wake_budget;

pub use limiter::{RateLimitService, RateLimitStatus};
pub use tables::{BucketRef, NamedTable, TableRegistry};
pub use wake_budget::WakeBudgets;
pub use wakegate_limit_redis::internal::hash_stable_key;

#[cfg(test)]
mod tests;
