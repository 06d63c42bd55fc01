//! Helpers shared by the tests.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use proptest::test_runner::{Config as ProptestConfig, RngSeed};
use tokio::net::TcpListener;
use tower::{Layer, ServiceExt, service_fn};
use wakegate_limit::chain::ResponseBody;
use wakegate_limit::{Chain, ClientLimiter, Config, ManualClock, Quota, RateLimiter};

pub type TestResponse = Response<ResponseBody<Full<Bytes>>>;

pub fn build_ip(bits: u32) -> IpAddr {
    Ipv4Addr::from_bits(bits).into()
}

pub fn build_rate_config(rate_per_min: u32, burst: u32) -> Config {
    Config { rate_per_min, burst, ..Config::default() }
}

/// Builds a limiter for `config`, and the manual clock that it reads.
pub fn build_limiter(config: &Config) -> (ClientLimiter, ManualClock) {
    let clock = ManualClock::new();
    (ClientLimiter::builder(config).clock(clock.clone()).build().unwrap(), clock)
}

/// Sends `attempt_count` requests from the address `client`, and returns how many were admitted.
pub fn count_admitted(limiter: &ClientLimiter, client: u32, attempt_count: usize) -> usize {
    (0..attempt_count).filter(|_| limiter.throttle(build_ip(client)).is_ok()).count()
}

/// Returns a config that runs `cases` cases with a fixed seed.
pub fn build_proptest_config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

pub fn build_request(peer: &str, headers: &[(&str, &str)]) -> Request<Full<Bytes>> {
    let builder = Request::builder().extension(SocketAddr::new(peer.parse().unwrap(), 1));
    let builder =
        headers.iter().fold(builder, |builder, (name, value)| builder.header(*name, *value));
    builder.body(Full::default()).unwrap()
}

/// Sends `request` through `chain` to a service that responds with 200.
pub fn send_request(chain: &Chain, request: Request<Full<Bytes>>) -> TestResponse {
    let inner = service_fn(|_| async { Ok::<_, Infallible>(Response::new(Full::from("hello"))) });
    now_or_never(chain.layer(inner).oneshot(request)).unwrap()
}

pub fn read_json(response: TestResponse) -> serde_json::Value {
    serde_json::from_slice(&now_or_never(response.into_body().collect()).unwrap().to_bytes())
        .unwrap()
}

/// Polls `future` once without a runtime, and panics if it is pending.
pub fn now_or_never<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("the future returned Pending"),
    }
}

/// Builds a limiter for `quotas` and `max_keys`, and the manual clock that it reads.
pub fn build_keyed_limiter(quotas: &[Quota], max_keys: u32) -> (RateLimiter<u32>, ManualClock) {
    let clock = ManualClock::new();
    (RateLimiter::builder(quotas).max_keys(max_keys).clock(clock.clone()).build().unwrap(), clock)
}

/// Spawns `serve` on a free loopback port, and returns its address.
pub async fn start_server<F: Future<Output: Send> + Send + 'static>(
    serve: impl FnOnce(TcpListener) -> F,
) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(serve(listener));
    address
}
