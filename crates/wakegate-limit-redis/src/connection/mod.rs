//! The connections to the store: discovery of the primary, health checks and the circuit breaker.

mod circuit_breaker;
mod client;
mod health_check;
mod manager;
mod sentinel;
mod url;

pub use client::StoreClient;
pub use manager::{ConnectionManager, ConnectionOptions};
pub use url::StoreUrl;
