//! The tower layer. It checks the rate, then the body size, then the concurrency limit.
//!
//! ```
//! use bytes::Bytes;
//! use http::{Request, Response};
//! use http_body_util::Full;
//! use tower::{Layer, ServiceExt, service_fn};
//! use wakegate_limit::{Chain, Config};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() {
//! let inner = service_fn(|_request| async {
//!     Ok::<_, std::convert::Infallible>(Response::new(Full::<Bytes>::from("hello")))
//! });
//! let service = Chain::new(&Config { max_body_bytes: 4, ..Config::default() }).layer(inner);
//!
//! let response = service.oneshot(Request::new(Full::<Bytes>::from("too long"))).await.unwrap();
//! assert_eq!(response.status(), 413);
//! # }
//! ```
//!
//! - **Rate.** The peer address comes from a `SocketAddr` extension, or from axum's or tonic's
//!   connect info. With [`Key::Function`](crate::Key::Function) and no `client` closure, the layer
//!   applies no rate limit. The token stays spent if a later check refuses the request.
//! - **Body size.** A declared length above `max_body_bytes` is refused before the inner service is
//!   called. A body of unknown length that exceeds the limit yields an error, and the response is
//!   the same 413 unless the inner service has already responded.
//! - **gRPC.** In a [gRPC service](crate::Builder::grpc_service) the limit applies to each message.
//!   A call with an oversized message ends with `RESOURCE_EXHAUSTED`, whatever the handler returns.
//! - **Concurrency.** The layer refuses and never queues. A slot is held until the response body
//!   ends or is dropped. An upgrade request carries a [`Slot`] for its handler to retain.
//!
//! Refusals are `Ok` responses. Errors and readiness are those of the inner service.
//!
//! # Order with axum's `from_fn`
//!
//! `Chain` wraps the request body in a [`RequestBody`], but `from_fn` accepts only axum's `Body`.
//! Add each with its own call of `Router::layer`, which converts the body between them. The last
//! call is the outermost layer. [`RateLimitLayer`](crate::RateLimitLayer) works in any order.
//!
//! ```
//! use axum::middleware::{Next, from_fn};
//! use axum::{Router, extract::Request, routing::get};
//! use wakegate_limit::{Chain, Config};
//!
//! let config = Config { rate_per_min: 60, max_keys: 100_000, ..Config::default() };
//! let app: Router = Router::new()
//!     .route("/", get(|| async { "hello" }))
//!     .layer(from_fn(async |request: Request, next: Next| next.run(request).await))
//!     .layer(Chain::new(&config));
//! ```

pub use crate::layer::{Chain, ChainService, RequestBody, ResponseBody, ResponseFuture, Slot};
