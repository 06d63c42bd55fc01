//! TLS, HTTP/2 and gRPC clients.

mod grpc;
mod grpc_failures;
mod http2;
mod tls;
