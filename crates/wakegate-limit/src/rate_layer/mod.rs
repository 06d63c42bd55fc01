//! The implementation of [`crate::rate_limit`].

mod future;
mod layer;
mod options;
mod service;

pub use future::RateLimitFuture;
pub use layer::RateLimitLayer;
pub use service::RateLimitService;
