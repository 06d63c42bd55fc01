//! A limit on failed logins: `cargo run --example login [ADDR]`, then
//! `curl -i -d guess 127.0.0.1:3000/login/alice`.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::{BoxError, Router, routing::post};
use http::StatusCode;
use tokio::net::TcpListener;
use wakegate_limit::{Quota, RateLimiter, Refusal};

/// Serves `/login/USER`, and allows 5 failures per user in 15 minutes.
pub async fn serve(listener: TcpListener) -> Result<(), BoxError> {
    let quota = Quota::new(5, Duration::from_secs(15 * 60)).with_name("login");
    let limiter = RateLimiter::<String>::builder(&[quota]).max_keys(1_000_000).build()?;
    let app = Router::new().route("/login/{user}", post(log_in)).with_state(limiter);
    Ok(axum::serve(listener, app).await?)
}

async fn log_in(
    State(limiter): State<RateLimiter<String>>,
    Path(user): Path<String>,
    password: String,
) -> Result<StatusCode, Refusal> {
    // The token is acquired before the check. If it were charged after a failure, any number of
    // concurrent guesses would be checked first.
    limiter.try_acquire_tokens(&user, 1)?;
    if !verify_password(&user, &password).await {
        return Ok(StatusCode::UNAUTHORIZED);
    }
    limiter.refund_tokens(&user, 1);
    Ok(StatusCode::OK)
}

/// Simulates the delay of a password hash.
async fn verify_password(user: &str, password: &str) -> bool {
    tokio::time::sleep(Duration::from_millis(50)).await;
    (user, password) == ("alice", "correct horse")
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    println!("listening on {address}");
    serve(TcpListener::bind(address).await?).await
}
