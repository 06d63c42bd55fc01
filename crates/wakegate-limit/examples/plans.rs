//! Plans by API key, each with two windows: `cargo run --example plans [ADDR]`, then
//! `curl -i -H 'x-api-key: free-key' 127.0.0.1:3000/search`.

use axum::extract::{Extension, Request};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::{BoxError, Router, routing::get};
use http::StatusCode;
use tokio::net::TcpListener;
use tower::ServiceBuilder;
use wakegate_limit::{Allowance, Quota, RateHeaders, RateLimitLayer, RateLimiter};

#[derive(Clone, Copy)]
enum Plan {
    Free,
    Paid,
}

#[derive(Clone, Copy)]
struct Account {
    id: u64,
    plan: Plan,
}

/// Serves `/search`, which costs 1 token, and `/export`, which costs 5.
pub async fn serve(listener: TcpListener) -> Result<(), BoxError> {
    let build_limiter = |per_minute, per_day| {
        let quotas = [
            Quota::per_minute(per_minute).with_name("minute"),
            Quota::per_day(per_day).with_name("daily"),
        ];
        RateLimiter::<u64>::builder(&quotas).max_keys(100_000).build()
    };
    let free_limiter = build_limiter(3, 100)?;
    let paid_limiter = build_limiter(600, 10_000)?;
    let rate_limit = RateLimitLayer::new(move |head| {
        let account = head.extensions.get::<Account>()?;
        let limiter = match account.plan {
            Plan::Free => &free_limiter,
            Plan::Paid => &paid_limiter,
        };
        let cost = if head.uri.path() == "/export" { 5 } else { 1 };
        Some((limiter.clone(), account.id, cost))
    });
    // Authentication comes first, so that an invented key creates no bucket.
    let layers = ServiceBuilder::new()
        .layer(from_fn(authenticate_request))
        .layer(rate_limit.rate_headers(RateHeaders::All));
    let app = Router::new()
        .route("/search", get(report_allowance))
        .route("/export", get(report_allowance))
        .layer(layers);
    Ok(axum::serve(listener, app).await?)
}

/// Inserts the [`Account`] of the API key into `request`, or responds with 401.
async fn authenticate_request(mut request: Request, next: Next) -> Response {
    let account = match request.headers().get("x-api-key").map(|value| value.as_bytes()) {
        Some(b"free-key") => Account { id: 1, plan: Plan::Free },
        Some(b"paid-key") => Account { id: 2, plan: Plan::Paid },
        _ => return StatusCode::UNAUTHORIZED.into_response(),
    };
    request.extensions_mut().insert(account);
    next.run(request).await
}

async fn report_allowance(Extension(allowance): Extension<Allowance>) -> String {
    format!("{} tokens remain\n", allowance.remaining())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    println!("listening on {address}");
    serve(TcpListener::bind(address).await?).await
}
