#![doc = include_str!("../README.md")]

mod buckets;
mod connection;
mod error;
mod key;
mod limiter;
mod reservation;
mod store;
mod table;

pub use buckets::FailureMode;
pub use error::BuildError;
pub use key::{KeyEncoder, StableKey};
pub use limiter::{RedisRateLimiter, RedisRateLimiterBuilder};
pub use store::{RedisStore, RedisStoreBuilder};

/// The components that the gateway shares with the limiter.
///
/// **This module is unstable and may change in any release**, as may every hidden method.
#[doc(hidden)]
pub mod internal {
    pub use crate::buckets::{
        Operation, Outcome, Outcomes, SharedBuckets, SharedRequest, SharedTable,
    };
    pub use crate::connection::{ConnectionOptions, StoreClient, StoreUrl};
    pub use crate::key::hash_stable_key;
}
