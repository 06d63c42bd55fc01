//! Admission control: every decision that precedes a wake. The live gateway and `replay` both call
//! [`AdmissionController::admit_request`]. The only I/O is to the store, in [`rate_limit`].

mod auth;
mod body_limit;
mod buffer_limits;
mod charging;
mod concurrency;
mod controller;
mod function_limits;
mod header_results;
mod matched_rules;
mod matching;
pub mod preemption;
mod prepaid;
pub mod rate_limit;
mod rate_tables;
mod request;
mod rule;
mod steps;
mod tarpit;

pub use auth::VerifiedToken;
pub use body_limit::BodyLimit;
pub use buffer_limits::{BUFFER_CHUNK_BYTES, RequestBufferPool};
pub use concurrency::{ConcurrencyLimits, RequestPermits, add_function_reserve};
pub use controller::AdmissionController;
pub use header_results::HeaderResults;
pub use request::{
    AdmissionMetadata, Admitted, Client, RecordedHeaders, RequestAttributes, WakePermission,
};
pub use tarpit::{Tarpit, TarpitDelay};
