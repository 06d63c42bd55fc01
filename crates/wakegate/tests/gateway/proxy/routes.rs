//! Route selection, and validation of the request target.

use crate::fixture::*;

fn start_gateway_with_routes() -> Gateway {
    let functions = [
        ("host", "routes = ['app.test', '[::1]']"),
        ("deep", "routes = ['app.test/api/v2', '/caf%C3%A9']\nstrip_prefix = true"),
        ("api", "routes = '/api'"),
        ("named", ""),
    ];
    Gateway::start(
        &functions.map(|(name, config)| build_function_config(name, "", config)).concat(),
    )
}

#[test]
fn routes_match_by_host_then_function_name_then_longest_prefix() {
    let gateway = start_gateway_with_routes();
    for (host, target, expected_function, expected_target) in [
        ("APP.test:8080", "/api", "host", "/api"),
        ("app.test.", "/function/named", "host", "/function/named"),
        ("[::1]:80", "/", "host", "/"),
        ("app.test", "/api/v2?q=1", "deep", "/?q=1"),
        ("app.test", "//%61pi//v2/a%2Fb//c", "deep", "/a%2Fb//c"),
        ("other", "http://app.test/api/v2/x", "deep", "/x"),
        ("other", "/caf%c3%a9/%FF", "deep", "/%FF"),
        ("other", "/api/a%2Fb", "api", "/api/a%2Fb"),
        ("other", "/function/named", "named", "/"),
        ("other", "/function/named.default/a/?b", "named", "/a/?b"),
    ] {
        let response = gateway.send_request(&format!("GET {target}"), &[&format!("Host: {host}")]);
        let received = response.parse_json();
        assert_eq!(received["name"], expected_function, "{host} {target}");
        assert_eq!(received["path"], expected_target, "{host} {target}");
    }
}

#[test]
fn partial_segment_or_unknown_function_matches_no_route() {
    let gateway = start_gateway_with_routes();
    for path in
        ["/apiary", "/API", "/api%2Fa", "/function/api", "/function/named.other", "/function/"]
    {
        let response = gateway.send_request(&format!("GET {path}"), &["Host: other"]);
        assert_eq!(response.get_problem_type(), "not-found", "{path}");
    }
}

#[test]
fn ambiguous_target_is_refused_without_a_wake() {
    let gateway = Gateway::start(&build_command_config("", ""));
    for path in [
        "/a/../b",
        "/./a",
        "/a/%2e%2E/b",
        "/a/..;x/b",
        "/a%2F..%2Fb",
        "/a\\..\\b",
        "/a;%2F..%2Fb",
        "/..",
    ] {
        assert_eq!(gateway.get(path).get_problem_type(), "bad-request", "{path}");
    }
    for (request_line, header) in [
        ("CONNECT a:1", "Host: a"),
        ("OPTIONS *", "Host: a"),
        ("OPTIONS /", "Max-Forwards: 0"),
        ("GET /", "Host: a@b"),
        ("GET /", "Host: a/b"),
    ] {
        let response = gateway.send_request(request_line, &[header]);
        assert_eq!(response.get_problem_type(), "bad-request", "{request_line} {header}");
    }
    assert_eq!(gateway.get_start_count(), 0);
    assert_eq!(gateway.get("/a..b/...").status, 200);
}
