//! An axum server behind the layer: `cargo run --example axum [ADDR]`.

use std::net::SocketAddr;

use axum::{Router, routing::get};
use tokio::net::TcpListener;
use wakegate_limit::{Chain, Config};

/// Serves on `listener`, with a burst of 5 requests and a rate of 6 per minute for each client.
pub async fn serve(listener: TcpListener) -> std::io::Result<()> {
    let config = Config {
        rate_per_min: 6,
        burst: 5,
        max_body_bytes: 1024,
        max_in_flight: 100,
        max_keys: 100_000,
        ..Config::default()
    };
    let app = Router::new()
        .route("/", get(|| async { "hello\n" }).post(|body: String| async { body }))
        .layer(Chain::new(&config));
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    println!("listening on {address}");
    serve(TcpListener::bind(address).await?).await
}
