//! Forwarding of HTTP/1.1 requests and responses.

mod early_responses;
mod headers;
mod responses;
mod routes;
mod tunnels;
