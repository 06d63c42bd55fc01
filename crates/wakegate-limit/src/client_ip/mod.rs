//! Resolves the client address from the peer address and the forwarding headers.

mod forwarded;
mod ip_range_set;
mod peer;
mod resolver;

pub use ip_range_set::{IpRangeSet, ip_to_u128};
pub(crate) use peer::{get_peer_address, is_served_by_tonic};
pub use resolver::ClientIpResolver;
