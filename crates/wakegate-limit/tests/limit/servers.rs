//! Runs the examples and axum's layering variants over TCP.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::middleware::{Next, from_fn};
use axum::{Router, extract::Request, routing::get};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::{sync::Semaphore, task::JoinSet};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use wakegate_limit::{Chain, Config, Quota, RateLimitLayer};

use crate::fixture::*;

macro_rules! include_examples {
    ($($name:ident = $path:literal),*) => {
        $(#[allow(dead_code)] #[path = $path] mod $name;)*
    };
}
include_examples!(
    axum_example = "../../examples/axum.rs",
    hyper_example = "../../examples/hyper.rs",
    job_queue_example = "../../examples/job_queue.rs",
    llm_tokens_example = "../../examples/llm_tokens.rs",
    login_example = "../../examples/login.rs",
    plans_example = "../../examples/plans.rs",
    platform_example = "../../examples/platform.rs",
    tonic_example = "../../examples/tonic.rs"
);

/// Sends a request to `server` and returns the status code. `remainder` contains any further
/// headers, the blank line and the body.
async fn get_status(server: SocketAddr, method_and_target: &str, remainder: &str) -> u16 {
    let mut stream = TcpStream::connect(server).await.unwrap();
    stream
        .write_all(format!("{method_and_target} HTTP/1.1\r\nhost: test\r\n{remainder}").as_bytes())
        .await
        .unwrap();
    let mut status_line = [0; 12];
    stream.read_exact(&mut status_line).await.unwrap();
    str::from_utf8(&status_line[9..]).unwrap().parse().unwrap()
}

#[tokio::test]
async fn axum_and_hyper_examples_enforce_body_and_rate_limits() {
    let encode_chunked_body = |length: usize| {
        format!(
            "transfer-encoding: chunked\r\n\r\n{length:x}\r\n{}\r\n0\r\n\r\n",
            "a".repeat(length)
        )
    };
    for server in
        [start_server(axum_example::serve).await, start_server(hyper_example::serve).await]
    {
        assert_eq!(get_status(server, "POST /", &encode_chunked_body(1024)).await, 200);
        assert_eq!(get_status(server, "POST /", &encode_chunked_body(1025)).await, 413);
        assert_eq!(get_status(server, "POST /", "content-length: 1025\r\n\r\n").await, 413);
        for expected in [200, 200, 429] {
            assert_eq!(get_status(server, "GET /", "\r\n").await, expected);
        }
    }
}

#[tokio::test]
async fn tonic_client_receives_resource_exhausted() {
    let server = start_server(tonic_example::serve).await;
    let endpoint = tonic::transport::Endpoint::from_shared(format!("http://{server}")).unwrap();
    let mut client = HealthClient::new(endpoint.connect().await.unwrap());
    let mut check_health = async |service| client.check(HealthCheckRequest { service }).await;

    let size_error = check_health("a".repeat(2000)).await.unwrap_err();
    assert_eq!(size_error.code(), tonic::Code::ResourceExhausted);
    assert!(size_error.message().starts_with("body-too-large"));
    for _ in 0..4 {
        check_health(String::new()).await.unwrap();
    }
    assert_eq!(
        check_health(String::new()).await.unwrap_err().code(),
        tonic::Code::ResourceExhausted
    );
}

#[tokio::test]
async fn platform_example_has_one_bucket_per_function() {
    let server = start_server(platform_example::serve).await;
    let requests = [("shop", 200); 3].into_iter().chain([("shop.default", 200); 2]);
    for (name, expected) in requests.chain([("shop", 429), ("shop.staging", 200), ("unknown", 404)])
    {
        assert_eq!(get_status(server, &format!("GET /function/{name}"), "\r\n").await, expected);
    }
}

#[tokio::test]
async fn max_in_flight_is_shared_across_axum_routes() {
    for is_layer_on_router in [true, false] {
        let semaphore = Arc::new(Semaphore::new(0));
        let handler_semaphore = semaphore.clone();
        let blocking_handler = get(async move || drop(handler_semaphore.acquire().await));
        let chain = Chain::new(&Config { max_in_flight: 2, ..Config::default() });
        let build_router = |blocking_handler: axum::routing::MethodRouter| {
            Router::new().route("/0", blocking_handler.clone()).route("/1", blocking_handler)
        };
        let app = if is_layer_on_router {
            build_router(blocking_handler).layer(chain)
        } else {
            build_router(blocking_handler.layer(chain))
        };
        let server = start_server(async |listener| axum::serve(listener, app).await).await;

        let send_request =
            |index: usize| get_status(server, ["GET /0", "GET /1"][index % 2], "\r\n");
        let mut requests: JoinSet<_> = (0..10).map(send_request).collect();
        for _ in 0..8 {
            assert_eq!(requests.join_next().await.unwrap().unwrap(), 503);
        }
        semaphore.close();
        assert_eq!(requests.join_all().await, [200, 200]);
    }
}

/// Sends a request with `headers` and `body` to `server`. Returns the status code and the whole
/// response.
async fn fetch_response(
    server: SocketAddr,
    method_and_target: &str,
    headers: &str,
    body: &str,
) -> (u16, String) {
    let mut stream = TcpStream::connect(server).await.unwrap();
    let request = format!(
        "{method_and_target} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n{headers}\
         content-length: {}\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    (response[9..12].parse().unwrap(), response)
}

#[tokio::test]
async fn plans_example_limits_each_plan_and_route() {
    let server = start_server(plans_example::serve).await;
    for (api_key, target, expected_status, expected_text) in [
        ("unknown", "/search", 401, "Unauthorized"),
        ("free-key", "/export", 429, "cost-exceeds-burst"),
        ("free-key", "/search", 200, "2 tokens remain"),
        ("free-key", "/search", 200, r#"ratelimit-policy: "minute";q=3;w=60"#),
        ("free-key", "/search", 200, "0 tokens remain"),
        ("free-key", "/search", 429, r#""rule":"minute""#),
        ("paid-key", "/export", 200, "595 tokens remain"),
    ] {
        let header = format!("x-api-key: {api_key}\r\n");
        let (status, response) =
            fetch_response(server, &format!("GET {target}"), &header, "").await;
        assert!(status == expected_status && response.contains(expected_text), "{response}");
    }
}

#[tokio::test]
async fn login_example_refunds_successes_and_checks_5_of_40_concurrent_guesses() {
    let server = start_server(login_example::serve).await;
    let log_in = move |password| async move {
        let (status, _) = fetch_response(server, "POST /login/alice", "", password).await;
        status
    };
    for _ in 0..7 {
        assert_eq!(log_in("correct horse").await, 200);
    }
    let guesses: JoinSet<_> = (0..40).map(|_| log_in("guess")).collect();
    let mut statuses = guesses.join_all().await;
    statuses.sort_unstable();
    assert_eq!(statuses, [vec![401; 5], vec![429; 35]].concat());
}

#[tokio::test]
async fn llm_example_refuses_until_a_negative_balance_has_refilled() {
    let server = start_server(llm_tokens_example::serve).await;
    let (status, response) =
        fetch_response(server, "POST /complete", "", &"word ".repeat(500)).await;
    assert!(status == 200 && response.contains("balance: -"), "{response}");
    let (status, response) = fetch_response(server, "POST /complete", "", "word").await;
    assert_eq!(status, 429);
    let (_, remainder) = response.split_once("retry-after: ").unwrap();
    let retry_after_secs: u32 = remainder.lines().next().unwrap().parse().unwrap();
    // 1,001 tokens at 3.6 s each.
    assert!((3500..=3604).contains(&retry_after_secs), "{retry_after_secs}");
}

#[tokio::test]
async fn job_queue_example_delays_jobs_instead_of_refusing_them() {
    let server = start_server(job_queue_example::serve).await;
    let start = std::time::Instant::now();
    let jobs: JoinSet<_> = (0..6).map(|_| get_status(server, "POST /jobs/email", "\r\n")).collect();
    assert_eq!(jobs.join_all().await, [200; 6]);
    assert!(start.elapsed().as_millis() >= 500);
}

#[tokio::test]
async fn rate_limit_layer_can_wrap_axum_from_fn() {
    let (limiter, _) = build_keyed_limiter(&[Quota::per_day(1)], 1);
    let layers = tower::ServiceBuilder::new()
        .layer(RateLimitLayer::new(move |_| Some((limiter.clone(), 1, 1))))
        .layer(from_fn(async |request: Request, next: Next| next.run(request).await));
    let app = Router::new().route("/", get(|| async {})).layer(layers);
    let server = start_server(async |listener| axum::serve(listener, app).await).await;
    for expected in [200, 429] {
        assert_eq!(get_status(server, "GET /", "\r\n").await, expected);
    }
}
