//! `RateLimitLayer`, called without a runtime.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use http_body_util::{BodyExt, Full};
use tower::{Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use wakegate_limit::*;

use crate::fixture::*;

type Selection = Option<(RateLimiter<u32>, u32, u32)>;

/// Responds with the remaining tokens, or with `exempt`.
fn report_allowance(
    request: Request<Full<Bytes>>,
) -> Ready<Result<Response<Full<Bytes>>, Infallible>> {
    let allowance = request.extensions().get::<Allowance>();
    let text = allowance.map_or("exempt".into(), |allowance| allowance.remaining().to_string());
    ready(Ok(Response::new(text.into())))
}

fn call_layer<F, L>(layer: &RateLimitLayer<F>, headers: &[(&str, &str)]) -> TestResponse
where
    F: Fn(&Parts) -> Option<(L, L::Key, u32)>,
    L: RateLimitBackend,
{
    let service = layer.layer(service_fn(report_allowance));
    now_or_never(service.oneshot(build_request("192.0.2.1", headers))).unwrap()
}

fn read_text(response: TestResponse) -> Bytes {
    now_or_never(response.into_body().collect()).unwrap().to_bytes()
}

fn build_layer(quota: Quota) -> RateLimitLayer<impl Fn(&Parts) -> Selection> {
    let (limiter, _) = build_keyed_limiter(&[quota], 10);
    RateLimitLayer::new(move |head| {
        (!head.headers.contains_key("exempt")).then(|| (limiter.clone(), 1, 1))
    })
}

#[test]
fn allowance_is_an_extension_unless_the_request_is_exempt() {
    let layer = build_layer(Quota::per_minute(1));
    assert_eq!(read_text(call_layer(&layer, &[])), "0");
    assert_eq!(read_text(call_layer(&layer, &[("exempt", "")])), "exempt");
    assert_eq!(call_layer(&layer, &[]).headers()["retry-after"], "60");
}

#[test]
fn observer_sees_each_decision_and_renderer_replaces_the_body() {
    let decisions = Arc::new(Mutex::new(Vec::new()));
    let observed_decisions = decisions.clone();
    let layer = build_layer(Quota::per_minute(1))
        .on_decision(move |_, decision| observed_decisions.lock().unwrap().push(decision.is_ok()))
        .refusal_renderer(|_, refusal, response| response.map(|_| refusal.kind().name().into()));
    call_layer(&layer, &[]);
    call_layer(&layer, &[("exempt", "")]);
    let response = call_layer(&layer, &[]);
    assert_eq!(response.status(), 429);
    assert!(response.extensions().get::<Refusal>().is_some());
    assert_eq!(read_text(response), "rate-limited");
    assert_eq!(*decisions.lock().unwrap(), [true, false]);
}

#[test]
fn stacked_layers_send_named_policies() {
    let quota = Quota::new(5, Duration::from_millis(500)).with_name("account");
    let chain = Chain::builder(&build_rate_config(60, 0)).policy_name("address");
    let service = ServiceBuilder::new()
        .layer(build_layer(quota).rate_headers(RateHeaders::All))
        .layer(chain.rate_headers(RateHeaders::All).try_build().unwrap())
        .service_fn(async |_| Ok::<_, Infallible>(Response::new(())));
    let response = now_or_never(service.oneshot(build_request("::1", &[]))).unwrap();
    let policies = Vec::from_iter(response.headers().get_all("ratelimit-policy"));
    assert_eq!(policies, [r#""address";q=60;w=60"#, r#""account";q=10;w=1"#]);
}

/// A backend that returns every decision through a future.
#[derive(Clone)]
struct DeferredLimiter {
    limiter: RateLimiter<u32>,
}

impl RateLimitBackend for DeferredLimiter {
    type Key = u32;
    type Future = Ready<Result<Allowance, Refusal>>;

    fn begin_acquisition(&self, key: &u32, cost: u32) -> Acquisition<Self::Future> {
        Acquisition::Pending(ready(self.limiter.try_acquire_tokens(key, cost)))
    }
}

#[test]
fn asynchronous_backend_calls_the_instance_that_is_ready() {
    let backend = DeferredLimiter { limiter: build_keyed_limiter(&[Quota::per_minute(1)], 1).0 };
    // `ConcurrencyLimit` panics if an instance is called without its own `poll_ready`.
    let mut service = ServiceBuilder::new()
        .layer(RateLimitLayer::new(move |_| Some((backend.clone(), 1, 1))))
        .concurrency_limit(1)
        .service_fn(report_allowance);
    for expected in [200, 429, 429] {
        let ready_service = now_or_never(service.ready()).unwrap();
        let response = now_or_never(ready_service.call(build_request("::1", &[]))).unwrap();
        assert_eq!(response.status(), expected);
    }
}

#[test]
fn admitting_without_the_extension_allocates_nothing() {
    let layer = build_layer(Quota::per_minute(5)).allowance_extension(false);
    let mut service = layer.layer(service_fn(async |_| Ok::<_, Infallible>(Response::new(()))));
    let mut admit_request =
        || assert_eq!(now_or_never(service.call(Request::new(()))).unwrap().status(), 200);
    admit_request();
    assert_eq!(allocation_counter::measure(admit_request).count_total, 0);
}

#[test]
fn client_key_is_the_ipv6_prefix_and_is_shared_without_a_peer() {
    let resolver =
        ClientIpResolver::default().with_trusted_proxies(["10.0.0.0/8".parse().unwrap()]);
    let resolve_key =
        |request: Request<_>| resolver.resolve_client_key(&request.into_parts().0).to_string();
    let forwarded = [("x-forwarded-for", "2001:db8::5")];
    assert_eq!(resolve_key(build_request("10.0.0.1", &forwarded)), "2001:db8::");
    assert_eq!(resolve_key(build_request("::ffff:192.0.2.1", &forwarded)), "192.0.2.1");
    assert_eq!(resolve_key(Request::default()), "::");
}
