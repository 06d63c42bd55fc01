//! Three replicas of a service that together admit a burst of 10 requests per client.
//!
//! ```text
//! cargo run -p wakegate-limit-redis --example replicas -- redis://127.0.0.1:6379
//! cargo run -p wakegate-limit-redis --example replicas -- redis+sentinel://127.0.0.1:26379/main
//! ```

use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use axum::{Router, routing::get};
use tokio::net::TcpListener;
use wakegate_limit::{ClientIpResolver, Quota, RateLimitLayer};
use wakegate_limit_redis::{RedisRateLimiter, RedisStore};

/// Starts a replica on a free port, and returns its address. Like a separate process, it has its own
/// connection to the store at `store_url`, and its own cache.
pub async fn start_replica(store_url: &str) -> Result<SocketAddr, Box<dyn Error>> {
    let store = RedisStore::builder(store_url).timeout(Duration::from_secs(2)).connect().await?;
    if !store.is_healthy() {
        eprintln!("{} is unavailable; limiting locally until it recovers", store.get_address());
    }
    let limiter = RedisRateLimiter::new(&store, "api", &[Quota::per_hour(10)])?;
    let resolver = ClientIpResolver::default();
    let layer = RateLimitLayer::new(move |head| {
        Some((limiter.clone(), resolver.resolve_client_key(head), 1))
    });
    let app = Router::new().route("/", get(|| async { "hello\n" })).layer(layer);

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    let service = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener, service).into_future());
    Ok(address)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let store_url = std::env::args().nth(1).ok_or("usage: replicas STORE_URL")?;
    for _ in 0..3 {
        println!("listening on http://{}", start_replica(&store_url).await?);
    }
    std::future::pending().await
}
