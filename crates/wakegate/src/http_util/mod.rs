//! Parsing and normalization of paths, hosts and header values, and the HTTP/2 body type.

pub mod browser;
pub mod cache;
pub mod h2_body;
pub mod headers;
pub mod path;
pub mod request_head;
