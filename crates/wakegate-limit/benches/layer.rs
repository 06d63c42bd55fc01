//! Compares the layer with a stack of tower_governor, tower-http's body limit and tower's
//! concurrency limit: `cargo bench --bench layer`.
//!
//! Each figure is the median round, minus the median of the service without a layer.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::hint::black_box;
use std::net::SocketAddr;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use axum::{body::Body, extract::ConnectInfo};
use http::{Request, Response};
use tower::{Layer, Service, ServiceBuilder, service_fn};
use tower_governor::{GovernorLayer, governor::GovernorConfigBuilder};
use tower_http::limit::RequestBodyLimitLayer;
use wakegate_limit::{
    Chain, ClientIpResolver, Config, Quota, RateHeaders, RateLimitLayer, RateLimiter,
};

const ROUND_COUNT: usize = 15;
/// Each round runs batches until this duration has elapsed.
const ROUND_DURATION: Duration = Duration::from_millis(30);
const BATCH_SIZE: u32 = 1000;

/// tower_governor's layers differ in type with and without headers.
macro_rules! build_governor_stack {
    ($config:expr) => {
        ServiceBuilder::new()
            .layer(GovernorLayer::new($config.finish().expect("the rate is above 0")))
            .map_response(|response: Response<_>| response.map(Body::new))
            .layer(RequestBodyLimitLayer::new(1 << 20))
            .concurrency_limit(1024)
            .service(service_fn(handle_request))
    };
}

fn main() {
    println!("| case | wakegate ns | tower_governor stack ns | ratio |\n|---|--:|--:|--:|");
    for (outcome, status, rate_per_min, interval_nanos) in
        [("admit", 200, u32::MAX, 1), ("refuse", 429, 1, 60_000_000_000)]
    {
        let config = Config {
            rate_per_min,
            max_body_bytes: 1 << 20,
            max_in_flight: 1024,
            ..Config::default()
        };
        let build_service = |headers| {
            Chain::builder(&config).rate_headers(headers).build().layer(service_fn(handle_request))
        };
        let mut governor_config = GovernorConfigBuilder::default();
        governor_config.per_nanosecond(interval_nanos).burst_size(rate_per_min);

        compare_services(
            outcome,
            status,
            build_service(RateHeaders::Off),
            build_governor_stack!(governor_config),
        );
        let label = format!("{outcome}, with rate headers");
        compare_services(
            &label,
            status,
            build_service(RateHeaders::All),
            build_governor_stack!(governor_config.use_headers()),
        );
    }
    compare_rate_only_layers("`RateLimitLayer`, admit", true);
    compare_rate_only_layers("`RateLimitLayer`, admit, no extension", false);
}

/// Compares `RateLimitLayer` with tower_governor's layer alone.
fn compare_rate_only_layers(label: &str, has_allowance_extension: bool) {
    let limiter = RateLimiter::new(&[Quota::per_minute(u32::MAX)]).expect("the quota is valid");
    let resolver = ClientIpResolver::default();
    let layer = RateLimitLayer::new(move |head| {
        Some((limiter.clone(), resolver.resolve_client_key(head), 1))
    });
    let governor_config =
        GovernorConfigBuilder::default().per_nanosecond(1).burst_size(u32::MAX).finish();
    let governor = GovernorLayer::new(governor_config.expect("the rate is above 0"));
    compare_services(
        label,
        200,
        layer.allowance_extension(has_allowance_extension).layer(service_fn(handle_request)),
        governor.layer(service_fn(handle_request)),
    );
}

fn handle_request<B>(_: Request<B>) -> Ready<Result<Response<Body>, Infallible>> {
    ready(Ok(Response::new(Body::empty())))
}

fn compare_services<A, B>(
    label: &str,
    status: u16,
    mut wakegate: impl Service<Request<Body>, Response = Response<A>>,
    mut governor: impl Service<Request<Body>, Response = Response<B>>,
) {
    let mut baseline = service_fn(handle_request);
    let samples: Vec<_> = (0..ROUND_COUNT)
        .map(|_| {
            [
                measure_round(&mut baseline, 200),
                measure_round(&mut wakegate, status),
                measure_round(&mut governor, status),
            ]
        })
        .collect();
    let [baseline, wakegate, governor] = [0, 1, 2].map(|column| {
        let mut timings: Vec<f64> = samples.iter().map(|sample| sample[column]).collect();
        timings.sort_by(f64::total_cmp);
        timings[ROUND_COUNT / 2]
    });
    let wakegate = wakegate - baseline;
    let governor = governor - baseline;
    println!("| {label} | {wakegate:.0} | {governor:.0} | {:.2} |", governor / wakegate);
}

/// Returns the nanoseconds per request to `service`, and asserts that each response has `status`.
fn measure_round<B>(
    service: &mut impl Service<Request<Body>, Response = Response<B>>,
    status: u16,
) -> f64 {
    let mut cx = Context::from_waker(Waker::noop());
    let mut send_request = || {
        let mut request = Request::new(Body::empty());
        request.extensions_mut().insert(ConnectInfo(SocketAddr::from(([192, 0, 2, 1], 1))));
        assert!(service.poll_ready(&mut cx).is_ready());
        match pin!(service.call(black_box(request))).poll(&mut cx) {
            Poll::Ready(Ok(response)) => black_box(response).status(),
            _ => panic!("the service returned Pending or an error"),
        }
    };
    send_request();
    let start = Instant::now();
    let mut request_count = 0;
    while start.elapsed() < ROUND_DURATION {
        assert!((0..BATCH_SIZE).all(|_| send_request() == status));
        request_count += BATCH_SIZE;
    }
    start.elapsed().as_nanos() as f64 / f64::from(request_count)
}
