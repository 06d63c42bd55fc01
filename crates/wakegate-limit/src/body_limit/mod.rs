//! Enforces a size limit on a streaming body.

mod counter;
mod grpc;

pub use counter::{BodyLimitCounter, get_content_length};
