//! The leases and the pass key that several gateways share, on the connections of
//! `wakegate-limit-redis`.

mod client;
mod lease;
mod pass_key;

pub use client::Store;
pub use lease::{BackendIdentity, Lease, ReleaseOutcome};
