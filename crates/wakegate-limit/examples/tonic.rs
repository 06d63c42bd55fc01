//! A tonic server behind the layer: `cargo run --example tonic [ADDR]`.

use tokio::net::TcpListener;
use tonic::transport::{Server, server::TcpIncoming};
use wakegate_limit::{Chain, Config};

/// Serves the gRPC health service. A client's calls beyond a burst of 5 get `RESOURCE_EXHAUSTED`.
pub async fn serve(listener: TcpListener) -> std::io::Result<()> {
    let config = Config {
        rate_per_min: 6,
        burst: 5,
        max_body_bytes: 1024,
        max_keys: 100_000,
        ..Config::default()
    };
    let (_reporter, health_service) = tonic_health::server::health_reporter();
    Server::builder()
        .layer(Chain::new(&config))
        .add_service(health_service)
        .serve_with_incoming(TcpIncoming::from(listener))
        .await
        .map_err(std::io::Error::other)
}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    println!("listening on {address}");
    serve(TcpListener::bind(address).await?).await
}
