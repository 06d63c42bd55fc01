//! Charges a model's tokens after the response, when their number is known: `cargo run --example
//! llm_tokens [ADDR]`, then `curl -i -d 'a short prompt' 127.0.0.1:3000/complete`.

use std::net::{IpAddr, SocketAddr};

use axum::extract::State;
use axum::{BoxError, Router, routing::post};
use http::request::Parts;
use tokio::net::TcpListener;
use wakegate_limit::{ClientIpResolver, Quota, RateLimiter, Refusal};

/// Serves `/complete`, with 1,000 model tokens per hour for each client.
pub async fn serve(listener: TcpListener) -> Result<(), BoxError> {
    let quota = Quota::per_hour(1000).with_name("model-tokens");
    let limiter = RateLimiter::<IpAddr>::builder(&[quota]).max_keys(100_000).build()?;
    let app = Router::new().route("/complete", post(complete_prompt)).with_state(limiter);
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}

async fn complete_prompt(
    State(limiter): State<RateLimiter<IpAddr>>,
    head: Parts,
    prompt: String,
) -> Result<String, Refusal> {
    let client = ClientIpResolver::default().resolve_client_key(&head);
    limiter.try_acquire_tokens(&client, count_tokens(&prompt).max(1))?;
    let completion = generate_completion(&prompt);
    // The balance may become negative. The client is then refused until it has refilled.
    let allowance = limiter.charge_tokens(&client, count_tokens(&completion))?;
    Ok(format!("{completion}\nbalance: {}\n", allowance.get_balance()))
}

/// Simulates a model whose output is three times as long as `prompt`.
fn generate_completion(prompt: &str) -> String {
    [prompt; 3].join(" ")
}

fn count_tokens(text: &str) -> u32 {
    text.split_whitespace().count().try_into().unwrap_or(u32::MAX)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    println!("listening on {address}");
    serve(TcpListener::bind(address).await?).await
}
