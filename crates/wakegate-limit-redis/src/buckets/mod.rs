//! Buckets in the store, and each node's cache of them.
//!
//! A node's table holds a lower bound of the tokens consumed from each bucket. It can therefore
//! refuse without a round trip, but admits only while the store is unavailable. Only a refund or a
//! reset lowers the consumption, and [`invalidation`] tells every node about those.

mod cache;
mod invalidation;
mod operation;
mod rate_change;
mod script;
mod transaction;

pub use cache::{SharedRequest, SharedTable, TableCaches};
pub use invalidation::InvalidationReader;
pub use operation::{Operation, Outcome};
pub use rate_change::RateConverter;
pub use script::{BucketScripts, ScriptTransform};
pub use transaction::{FailureMode, Outcomes, SharedBuckets, build_unavailable_refusal};
