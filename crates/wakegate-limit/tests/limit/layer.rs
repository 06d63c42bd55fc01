//! The tower layer, called without a runtime.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Channel, Full};
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use wakegate_limit::chain::RequestBody;
use wakegate_limit::*;

use crate::fixture::*;

fn build_single_slot_chain() -> Chain {
    Chain::new(&Config { max_in_flight: 1, ..Config::default() })
}

fn build_streamed_request(chunks: &[&'static str]) -> Request<Channel<Bytes>> {
    let (mut sender, body) = Channel::new(8);
    for chunk in chunks {
        now_or_never(sender.send_data(Bytes::from(*chunk))).unwrap();
    }
    Request::new(body)
}

#[test]
fn default_config_admits_every_request() {
    let chain = Chain::new(&Config::default());
    let responses: Vec<_> =
        (0..100).map(|_| send_request(&chain, Request::new(Full::from("body")))).collect();
    assert!(responses.iter().all(|response| response.status() == 200));
}

#[test]
fn checks_run_in_order_and_each_refusal_invokes_the_callback_once() {
    let reported_statuses = Arc::new(Mutex::new(Vec::new()));
    let config = Config { max_body_bytes: 1, max_in_flight: 1, ..build_rate_config(1, 3) };
    let callback_statuses = reported_statuses.clone();
    let chain = Chain::builder(&config)
        .on_refusal(move |refusal| callback_statuses.lock().unwrap().push(refusal.status()))
        .build();
    let send_with_length =
        |length| send_request(&chain, build_request("::1", &[("content-length", length)]));
    let responses = ["1", "2", "1", "2"].map(send_with_length);
    assert_eq!(responses.map(|response| response.status()), [200, 413, 503, 429]);
    assert_eq!(*reported_statuses.lock().unwrap(), [413, 503, 429]);
}

#[test]
fn streamed_body_is_admitted_at_the_limit_and_refused_above_it() {
    let chain = Chain::new(&Config { max_body_bytes: 4, max_in_flight: 1, ..Config::default() });
    let failing_service = service_fn(async |request: Request<RequestBody<_>>| {
        Ok::<_, BoxError>(Response::new(Full::new(request.into_body().collect().await?.to_bytes())))
    });
    let error_ignoring_service = service_fn(async |mut request: Request<RequestBody<_>>| {
        while let Some(Ok(_)) = request.frame().await {}
        assert!(request.frame().await.unwrap().unwrap_err().is::<Refusal>());
        Ok::<_, BoxError>(Response::new(Full::<Bytes>::default()))
    });
    let get_status = |chunks| {
        now_or_never(chain.layer(failing_service).oneshot(build_streamed_request(chunks)))
            .unwrap()
            .status()
    };
    assert_eq!([get_status(&["ab", "cd"]), get_status(&["ab", "cde"])], [200, 413]);
    let response = now_or_never(
        chain.layer(error_ignoring_service).oneshot(build_streamed_request(&["abcde"])),
    )
    .unwrap();
    assert_eq!(response.status(), 413);
    assert_eq!(chain.in_flight(), 0);
    let problem = read_json(response);
    assert!(problem["detail"].as_str().unwrap().ends_with("Limit: max_body_bytes = 4 bytes."));
}

#[test]
fn body_overrun_after_the_response_head_fails_the_response_body() {
    let chain = Chain::new(&Config { max_body_bytes: 4, ..Config::default() });
    let echo_service = service_fn(async |request: Request<_>| {
        Ok::<_, Infallible>(Response::new(request.into_body()))
    });
    let response =
        now_or_never(chain.layer(echo_service).oneshot(build_streamed_request(&["abcde"])))
            .unwrap();
    assert_eq!(response.status(), 200);
    assert!(now_or_never(response.into_body().collect()).is_err());
}

#[test]
fn slot_is_held_until_the_response_body_ends_or_is_dropped() {
    let chain = build_single_slot_chain();
    let mut first_response = send_request(&chain, Request::default());
    let refused_response = send_request(&chain.clone(), Request::default());
    assert_eq!(
        (refused_response.status().as_u16(), &refused_response.headers()["retry-after"]),
        (503, &1.into())
    );
    now_or_never(first_response.body_mut().collect()).unwrap();
    assert_eq!(send_request(&chain, Request::default()).status(), 200);
    assert_eq!(chain.in_flight(), 0);
}

#[test]
fn inner_readiness_and_errors_propagate_and_release_the_slot() {
    let chain = build_single_slot_chain();
    let failing_service = service_fn(async |_| Err::<Response<Full<Bytes>>, _>("inner"));
    let mut service = chain.layer(tower::limit::ConcurrencyLimit::new(failing_service, 1));
    let mut try_call = || {
        let cx = &mut Context::from_waker(Waker::noop());
        let readiness = Service::<Request<Full<Bytes>>>::poll_ready(&mut service, cx);
        readiness.map(|_| service.call(Request::<Full<Bytes>>::default()))
    };
    let Poll::Ready(unpolled_future) = try_call() else { panic!("the inner service is not ready") };
    assert!(try_call().is_pending());
    drop(unpolled_future);
    let Poll::Ready(future) = try_call() else { panic!("the inner permit was not released") };
    assert_eq!(now_or_never(future).unwrap_err(), "inner");
    assert_eq!(chain.in_flight(), 0);
}

#[test]
fn upgrade_slot_is_held_until_the_last_clone_is_dropped() {
    let chain = build_single_slot_chain();
    let retained_slot = Mutex::new(None);
    let handler = service_fn(|request: Request<_>| {
        *retained_slot.lock().unwrap() = request.extensions().get::<Slot>().cloned();
        std::future::ready(Ok::<_, Infallible>(Response::new(Full::<Bytes>::default())))
    });
    now_or_never(chain.layer(handler).oneshot(build_request("::1", &[("upgrade", "websocket")])))
        .unwrap();
    assert_eq!(chain.in_flight(), 1);
    retained_slot.lock().unwrap().take();
    assert_eq!(chain.in_flight(), 0);
}

#[test]
fn admitting_a_request_allocates_nothing() {
    let chain =
        Chain::new(&Config { max_body_bytes: 10, max_in_flight: 10, ..build_rate_config(100, 0) });
    let mut service = chain.layer(service_fn(async |_| Ok::<_, Infallible>(Response::new(()))));
    let mut count_allocations = |request| {
        let admit_request =
            || assert_eq!(now_or_never(service.call(request)).unwrap().status(), 200);
        allocation_counter::measure(admit_request).count_total
    };
    count_allocations(build_request("::1", &[]));
    assert_eq!(count_allocations(build_request("::1", &[("content-length", "5")])), 0);
}
