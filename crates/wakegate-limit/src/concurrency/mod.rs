//! Non-blocking concurrency limiters. Each call receives the limit as an argument, so the in-flight
//! counts remain valid when the limit changes.

mod fair;
mod global;
mod keyed;
mod limit;

pub use fair::{FairConcurrencyLimiter, FairPermit, RESERVE_ELIGIBLE_BELOW};
pub use global::{ConcurrencyLimiter, Permit};
pub use keyed::{KeyedConcurrencyLimiter, KeyedPermit};

#[cfg(test)]
mod tests;
