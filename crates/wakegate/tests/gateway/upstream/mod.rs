//! The upstream client: connecting, pooling, retries and flow control.

mod connect;
mod connection_auth;
mod flow_control;
mod http2_pool;
mod retries;
mod target;
