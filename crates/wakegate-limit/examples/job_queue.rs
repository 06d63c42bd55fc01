//! Jobs that wait for tokens instead of being refused: `cargo run --features tokio --example
//! job_queue [ADDR]`, then `curl -i -X POST 127.0.0.1:3000/jobs/email`.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::{BoxError, Router, routing::post};
use tokio::net::TcpListener;
use wakegate_limit::{Quota, RateLimiter, Refusal, RefusalKind};

const QUEUE_NAMES: [&str; 2] = ["email", "webhook"];
const MAX_QUEUE_DELAY: Duration = Duration::from_secs(2);

/// Serves `/jobs/QUEUE`. Each queue starts one job every 100 ms, in order of arrival.
pub async fn serve(listener: TcpListener) -> Result<(), BoxError> {
    let quota = Quota::per_second(10).with_burst(1);
    let limiter = RateLimiter::<String>::builder(&[quota]).max_keys(100).build()?;
    let app = Router::new().route("/jobs/{queue}", post(run_job)).with_state(limiter);
    Ok(axum::serve(listener, app).await?)
}

async fn run_job(
    State(limiter): State<RateLimiter<String>>,
    Path(queue): Path<String>,
) -> Result<String, Refusal> {
    if !QUEUE_NAMES.contains(&queue.as_str()) {
        return Err(RefusalKind::NotFound.into());
    }
    // If the client disconnects, this future is dropped and the token is refunded.
    limiter.acquire_tokens(&queue, 1, MAX_QUEUE_DELAY).await?;
    Ok(format!("ran a job of queue {queue}\n"))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    println!("listening on {address}");
    serve(TcpListener::bind(address).await?).await
}
