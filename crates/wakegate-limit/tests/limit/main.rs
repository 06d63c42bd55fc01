//! Integration tests of the library's API.
#![allow(clippy::unwrap_used)]

mod body_limit;
mod chain_options;
mod client_ip;
mod concurrent_access;
mod fixture;
mod grpc;
mod layer;
mod model;
mod operations_model;
mod rate_layer;
mod rate_limit;
mod rate_limiter;
mod refusals;
mod servers;
