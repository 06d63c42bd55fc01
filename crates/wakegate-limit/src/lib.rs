//! Rate limits for any key, with costs and several quotas, and tower layers that also limit the body
//! size (413) and the number of concurrent requests (503). Refusals are RFC 9457 problem documents,
//! or gRPC statuses.
//!
//! The crate needs no runtime, starts no task and does no I/O.
//!
//! ```
//! use axum::{Router, routing::get};
//! use wakegate_limit::{ClientIpResolver, Quota, RateLimitLayer, RateLimiter};
//!
//! let quotas = [Quota::per_second(10), Quota::per_day(1000).with_name("daily")];
//! let limiter = RateLimiter::builder(&quotas).max_keys(100_000).build()?;
//! let resolver = ClientIpResolver::default();
//! let layer =
//!     RateLimitLayer::new(move |head| Some((limiter.clone(), resolver.resolve_client_key(head), 1)));
//!
//! let app = Router::new().route("/", get(|| async { "hello" })).layer(layer);
//! // The resolver reads the peer address from the connect info.
//! let service = app.into_make_service_with_connect_info::<std::net::SocketAddr>();
//! # Ok::<(), wakegate_limit::ConfigError>(())
//! ```
//!
//! | to | use |
//! |---|---|
//! | acquire, wait for, charge or refund tokens in your own code | [`RateLimiter`] |
//! | limit requests by plan, route, key or cost | [`RateLimitLayer`] |
//! | limit each address's rate, the body size and the concurrency of a server | [`Chain`] |
//! | limit by address, from a [`Config`] | [`ClientLimiter`] |
//! | limit each function of a platform, after your own lookup | [`TargetLimiter`] |
//!
//! # Buckets
//!
//! The rate limiter is a token bucket, implemented with the generic cell rate algorithm (GCRA). A
//! full bucket admits exactly `burst` tokens immediately, then the quota's rate on average. A rate
//! refusal consumes no token. A [`Chain`] checks the rate first, so a request that it refuses for
//! its size or for concurrency has spent its token.
//!
//! Rates are accurate to 0.1% from one per day to a million per second. On Linux, a bucket whose
//! refill period is at least 1,000 kernel ticks uses the coarse clock, so its refill may begin up
//! to one tick (1 to 10 ms) early. A refusal whose retry delay is within three ticks is rechecked
//! with the precise clock.
//!
//! # Sizing `max_keys`
//!
//! At most `max_keys` buckets are stored, and only a full bucket is evicted, so a flood of new keys
//! cannot reset an empty one. While no bucket can be evicted, a new key is refused.
//!
//! Set `max_keys` above the peak number of distinct keys within the longest refill time, which is
//! `burst / token_count` periods: the clients of one minute for `Quota::per_minute(60)`, and those
//! of one day for `Quota::per_day(1000)`. The default is 1,000,000 for a [`RateLimiter`], but only
//! 4,096 for a [`Config`].
//!
//! The table starts at a few KiB and doubles on demand, so a high limit costs nothing until it
//! is used. A large table that has reached `max_keys` takes 44 bytes per key, and 15 more for each
//! further quota. On Linux, outgrown arrays are returned to the kernel. Elsewhere they stay
//! allocated, which doubles these figures.
//!
//! # Features
//!
//! | feature | adds |
//! |---|---|
//! | `axum` | the peer from `ConnectInfo<SocketAddr>`, and `IntoResponse` for [`Refusal`] |
//! | `tonic` | the peer from tonic's connect info, and `From<Refusal>` for `tonic::Status` |
//! | `tokio` | `RateLimiter::acquire_tokens`, which waits, and `TokioClock` |
//! | `serde` | `Serialize` and `Deserialize` for [`Config`] |

mod body_limit;
mod builder;
pub mod chain;
mod client_ip;
mod clock;
mod concurrency;
mod config;
mod error;
#[doc(hidden)]
pub mod internal;
mod layer;
mod rate;
mod rate_layer;
pub mod rate_limit;
mod refusal;

/// Compiles the README's example as a doctest.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct ReadmeExample;

pub use builder::{Builder, ClientId};
pub use chain::{Chain, Slot};
pub use client_ip::ClientIpResolver;
#[cfg(feature = "tokio")]
pub use clock::TokioClock;
pub use clock::{Clock, ManualClock};
pub use config::{Config, Key, RateHeaders};
pub use error::ConfigError;
pub use ipnet::IpNet;
pub use rate::allowance::Allowance;
pub use rate::backend::{Acquisition, RateLimitBackend};
pub use rate::client::ClientLimiter;
pub use rate::keyed::{RateLimiter, RateLimiterBuilder};
pub use rate::quota::Quota;
pub use rate::target::{TargetLimiter, TargetLimiterExt};
pub use rate_limit::RateLimitLayer;
pub use refusal::{Refusal, RefusalKind};
