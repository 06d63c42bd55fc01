//! Downstream connections, from the listening socket to a parsed request: accepting, the PROXY
//! protocol, TLS, HTTP/1 and HTTP/2, and the timeouts and resource limits of a connection.

mod accept;
mod body;
mod connection_config;
mod connection_state;
mod descriptors;
mod frame_inspector;
mod handler;
mod handshake;
mod http1;
mod http2;
mod limits;
mod listener;
mod malformed;
mod memory;
mod registry;
mod request_guard;
mod serve;
mod stream_state;
mod tcp_info;
mod timeouts;
mod tls;
mod tracked_io;

pub use accept::Acceptor;
pub use body::{DownstreamRequestBody, RequestAbortHandle};
pub use connection_config::ConnectionConfig;
pub use connection_state::ConnectionState;
pub use descriptors::{get_slot_limit, get_tunnel_limit};
pub use handler::{Handler, MalformedRequest, Peer, ResponseDelay, ip_to_header_value};
pub use limits::get_allowed_wait;
pub use listener::bind_all;
