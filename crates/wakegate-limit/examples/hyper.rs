//! A hyper server behind the layer: `cargo run --example hyper [ADDR]`.

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::net::TcpListener;
use tower::{BoxError, ServiceBuilder};
use wakegate_limit::{Chain, Config, chain::RequestBody};

/// Echoes bodies of up to 1 KiB, with a burst of 5 requests and a rate of 6 per minute for each
/// client.
pub async fn serve(listener: TcpListener) -> std::io::Result<()> {
    let config = Config {
        rate_per_min: 6,
        burst: 5,
        max_body_bytes: 1024,
        max_keys: 100_000,
        ..Config::default()
    };
    // One layer for all connections, so that they share its buckets.
    let chain = Chain::new(&config);
    loop {
        let (stream, peer) = listener.accept().await?;
        let service = ServiceBuilder::new()
            .map_request(move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(peer);
                request
            })
            .layer(chain.clone())
            .service_fn(echo_body);
        let service = TowerToHyperService::new(service);
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn echo_body(
    request: Request<RequestBody<Incoming>>,
) -> Result<Response<Full<Bytes>>, BoxError> {
    Ok(Response::new(Full::new(request.into_body().collect().await?.to_bytes())))
}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    println!("listening on {address}");
    serve(TcpListener::bind(address).await?).await
}
