//! The response that a refusal produces.

use bytes::Bytes;
use http::{Method, Response};
use http_body::Body;
use wakegate_limit::*;

use crate::fixture::*;

fn build_exhausted_chain(headers: RateHeaders) -> Chain {
    let chain = Chain::builder(&build_rate_config(40, 1))
        .clock(ManualClock::new())
        .rate_headers(headers)
        .build();
    assert_eq!(send_request(&chain, build_request("192.0.2.1", &[])).status(), 200);
    chain
}

/// Parses `header` as a structured list of one item, and returns its name and parameters.
fn parse_single_item(response: &TestResponse, header: &str) -> (String, Vec<(String, i64)>) {
    let list: sfv::List = sfv::Parser::new(response.headers()[header].as_bytes()).parse().unwrap();
    let [sfv::ListEntry::Item(parse_single_item)] = &list[..] else { panic!("{list:?}") };
    let to_integer = |value: &sfv::BareItem| i64::from(value.as_integer().unwrap());
    let parameters = parse_single_item
        .params
        .iter()
        .map(|(key, value)| (key.as_str().into(), to_integer(value)));
    (parse_single_item.bare_item.as_string().unwrap().as_str().into(), parameters.collect())
}

#[test]
fn every_kind_renders_as_a_problem_document() {
    for &kind in RefusalKind::ALL {
        let response: Response<Bytes> = Refusal::new(kind).with_rule("a\"\nb".into()).into();
        assert_eq!(response.headers()["content-type"], "application/problem+json");
        assert_eq!(response.headers()["cache-control"], "no-store");
        assert_eq!(response.extensions().get::<Refusal>().unwrap().kind(), kind);
        let problem: serde_json::Value = serde_json::from_slice(response.body()).unwrap();
        assert_eq!(problem["type"], format!("urn:wakegate:problem:{}", kind.name()));
        assert_eq!(problem["status"], response.status().as_u16());
        assert_eq!(problem["rule"], "a__b");
        assert!(problem["title"].is_string() && problem["detail"].is_string());
    }
}

#[test]
fn rate_limit_headers_are_structured_fields() {
    let build_expected_item = |list: [(&str, i64); 2]| {
        ("default".into(), list.map(|(key, value)| (key.into(), value)).into())
    };
    let refused_response = send_request(
        &build_exhausted_chain(RateHeaders::Refusals),
        build_request("192.0.2.1", &[]),
    );
    assert_eq!(
        parse_single_item(&refused_response, "ratelimit"),
        build_expected_item([("r", 0), ("t", 2)])
    );
    assert_eq!(
        parse_single_item(&refused_response, "ratelimit-policy"),
        build_expected_item([("q", 40), ("w", 60)])
    );

    let all_headers_chain =
        Chain::builder(&build_rate_config(6, 5)).rate_headers(RateHeaders::All).build();
    assert_eq!(
        parse_single_item(
            &send_request(&all_headers_chain, build_request("::1", &[])),
            "ratelimit"
        ),
        build_expected_item([("r", 4), ("t", 10)])
    );
    let off_response =
        send_request(&build_exhausted_chain(RateHeaders::Off), build_request("192.0.2.1", &[]));
    assert!(
        !off_response.headers().contains_key("ratelimit")
            && off_response.headers().contains_key("retry-after")
    );
}

#[test]
fn response_format_follows_origin_content_type_and_method() {
    let chain = build_exhausted_chain(RateHeaders::Refusals);
    let plain_response = send_request(&chain, build_request("192.0.2.1", &[]));
    assert!(!plain_response.headers().contains_key("access-control-allow-origin"));

    let cors_response =
        send_request(&chain, build_request("192.0.2.1", &[("origin", "https://app.test")]));
    assert_eq!(cors_response.headers()["access-control-allow-origin"], "*");
    assert!(
        cors_response.headers()["access-control-expose-headers"]
            .to_str()
            .unwrap()
            .contains("Retry-After")
    );

    let grpc_response = send_request(
        &chain,
        build_request("192.0.2.1", &[("content-type", "application/grpc+proto")]),
    );
    assert_eq!(
        (grpc_response.status().as_u16(), grpc_response.body().is_end_stream()),
        (200, true)
    );
    assert_eq!(grpc_response.headers()["grpc-status"], "8");

    let mut head_request = build_request("192.0.2.1", &[]);
    *head_request.method_mut() = Method::HEAD;
    let head_response = send_request(&chain, head_request);
    assert!(head_response.body().is_end_stream());
    assert_eq!(
        head_response.headers()["content-length"],
        plain_response.body().size_hint().lower().to_string()
    );
}

#[test]
fn missing_peer_address_is_a_500_only_when_keyed_by_client() {
    let response = send_request(&Chain::new(&build_rate_config(1, 1)), http::Request::default());
    assert_eq!(response.status(), 500);
    assert!(
        read_json(response)["detail"]
            .as_str()
            .unwrap()
            .contains("into_make_service_with_connect_info")
    );

    let function_keyed_chain =
        Chain::new(&Config { key: Key::Function, ..build_rate_config(1, 1) });
    assert!(
        (0..3)
            .all(|_| send_request(&function_keyed_chain, http::Request::default()).status() == 200)
    );
}

#[test]
fn layer_refusals_name_their_limit_and_its_value() {
    let config =
        Config { max_body_bytes: 4, max_in_flight: 1, max_keys: 1, ..build_rate_config(2, 3) };
    let chain = Chain::builder(&config).clock(ManualClock::new()).build();
    let _response_holding_slot = send_request(&chain, build_request("192.0.2.1", &[]));
    for (peer, content_length, expected_suffix) in [
        ("192.0.2.1", "5", ". Limit: max_body_bytes = 4 bytes."),
        ("192.0.2.1", "0", ". Limit: max_in_flight = 1."),
        ("192.0.2.1", "0", ". Limit: rate = 2 requests per 60 s, burst 3."),
        ("192.0.2.2", "0", ". Limit: max_keys = 1."),
    ] {
        let request = build_request(peer, &[("content-length", content_length)]);
        let problem = read_json(send_request(&chain, request));
        assert!(problem["detail"].as_str().unwrap().ends_with(expected_suffix), "{problem}");
    }
}

#[test]
fn limit_text_is_identical_in_json_display_and_grpc_message() {
    let refusal = Refusal::new(RefusalKind::BodyTooLarge)
        .with_limit("max_body_bytes", internal::LimitValue::Bytes(10 << 20))
        .with_rule("upload".into());
    let detail = "The request body exceeds the size limit. Limit: max_body_bytes = 10485760 bytes.";
    let message = format!("body-too-large: {detail}");
    assert_eq!(refusal.to_string(), message);

    let mut format = internal::ResponseFormat::default();
    let response = format.render_refusal(&refusal, Some(7.into()));
    let problem: serde_json::Value = serde_json::from_slice(response.body()).unwrap();
    assert_eq!(problem["detail"], detail);
    assert_eq!(problem["rule"], "upload");
    assert_eq!(problem["request_id"], "7");

    format.is_grpc = true;
    assert_eq!(format.render_refusal(&refusal, None).headers()["grpc-message"], message);
}

#[test]
fn refusing_a_request_allocates_nothing() {
    let (limiter, _) = build_limiter(&Config { max_keys: 1, ..build_rate_config(1, 1) });
    assert_eq!(count_admitted(&limiter, 1, 1), 1);
    let allocations = allocation_counter::measure(|| {
        assert_eq!(count_admitted(&limiter, 1, 1), 0);
        assert_eq!(count_admitted(&limiter, 2, 1), 0);
    });
    assert_eq!(allocations.count_total, 0);
}
