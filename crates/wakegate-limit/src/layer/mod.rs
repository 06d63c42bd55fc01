//! The implementation of [`crate::chain`].

mod admission;
mod chain;
mod client;
mod future;
mod limits;
mod request_body;
mod response_body;
mod service;
mod state;

pub use chain::Chain;
pub use future::ResponseFuture;
pub use request_body::RequestBody;
pub use response_body::ResponseBody;
pub use service::ChainService;
pub use state::Slot;
