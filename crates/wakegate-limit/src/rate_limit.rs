//! The rate-only tower layer, and the types of its service.

pub use crate::layer::ResponseBody;
pub use crate::rate_layer::{RateLimitFuture, RateLimitLayer, RateLimitService};
