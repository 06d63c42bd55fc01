//! A platform that resolves the function, then applies its rate limit: `cargo run --example
//! platform [ADDR]`.

use axum::extract::{Path, State};
use axum::{Router, routing::any};
use tokio::net::TcpListener;
use wakegate_limit::{Chain, Config, Key, Refusal, RefusalKind, TargetLimiter, TargetLimiterExt};

const DEPLOYED_FUNCTIONS: [(&str, &str); 2] = [("default", "shop"), ("staging", "shop")];

/// Serves `/function/NAME` and `/function/NAME.NAMESPACE`, with one bucket for each function.
pub async fn serve(listener: TcpListener) -> std::io::Result<()> {
    let config = Config {
        rate_per_min: 6,
        burst: 5,
        key: Key::Function,
        max_in_flight: 100,
        max_keys: 1000,
        ..Config::default()
    };
    let app = Router::new()
        .route("/function/{target}", any(invoke_function))
        .with_state(TargetLimiter::new(&config))
        // With `Key::Function` the layer applies only the body and concurrency limits.
        // `invoke_function` applies the rate limit.
        .layer(Chain::new(&config));
    axum::serve(listener, app).await
}

async fn invoke_function(
    State(limiter): State<Option<TargetLimiter>>,
    Path(target): Path<String>,
) -> Result<String, Refusal> {
    let (name, namespace) = target.split_once('.').unwrap_or((&target, "default"));
    if !DEPLOYED_FUNCTIONS.contains(&(namespace, name)) {
        return Err(RefusalKind::NotFound.into());
    }
    limiter.throttle(namespace, name)?;
    Ok(format!("invoked function {name} in namespace {namespace}\n"))
}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    println!("listening on {address}");
    serve(TcpListener::bind(address).await?).await
}
