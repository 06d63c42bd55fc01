//! The Knative and OpenFaaS recipes. nginx applies the routing rule of each platform.

use std::net::SocketAddr;

use super::proxies::start_nginx;
use crate::docs::find_doc_example;
use crate::fixture::*;

const PUBLIC_HOST: &str = "Host: resize.example.com";

/// Starts nginx with `servers`, in which `LISTEN` and `FUNCTION` are placeholders, and a gateway
/// with the recipe `title`, in which nginx replaces `platform_authority`.
fn start_platform(
    title: &str,
    platform_authority: &str,
    servers: &str,
) -> (Gateway, SocketAddr, Process) {
    let address = SocketAddr::from(([127, 0, 0, 1], find_free_port()));
    let recipe = find_doc_example("recipes.md", title);
    assert!(recipe.contains(platform_authority));
    let no_wake_rule = "[[rule]]\nname = 'monitor'\nmatch.path = '/healthz'\nwake = false";
    let gateway =
        Gateway::start(&(recipe.replace(platform_authority, &address.to_string()) + no_wake_rule));
    let servers = servers
        .replace("LISTEN", &address.to_string())
        .replace("FUNCTION", &start_echo_upstream().to_string());
    let nginx = start_nginx(&gateway, &servers, address.port(), |_| {});
    (gateway, address, nginx)
}

/// Asserts that the function receives its own path, and is asleep until the first such request.
#[track_caller]
fn assert_reaches_function(gateway: &Gateway, platform_address: SocketAddr) {
    let unmodified =
        Connection::open(platform_address, 1).send_request("GET /a", &[PUBLIC_HOST], b"");
    assert_eq!(unmodified.status, 404);
    assert_eq!(gateway.send_request("GET /healthz", &[PUBLIC_HOST]).get_problem_type(), "asleep");
    for target in ["/", "/a/b?width=10", "/system/functions", "/healthz"] {
        let received = gateway.send_request(&format!("GET {target}"), &[PUBLIC_HOST]).parse_json();
        assert_eq!(received["path"], target);
        assert_eq!(received["headers"]["x-forwarded-host"], "resize.example.com");
    }
}

#[test]
#[ignore = "needs nginx"]
fn knative_recipe_reaches_a_service_that_is_routed_by_host() {
    let servers = "server { listen LISTEN default_server; return 404; }
        server { listen LISTEN; server_name resize.default.example.com;
            location / { proxy_pass http://FUNCTION; } }";
    let (gateway, address, _nginx) =
        start_platform("# Knative", "kourier.kourier-system.svc:80", servers);
    assert_reaches_function(&gateway, address);
}

#[test]
#[ignore = "needs nginx"]
fn openfaas_recipe_reaches_a_function_that_is_routed_by_path() {
    let servers = "server { listen LISTEN;
        location / { return 404; }
        location /system/ { return 401; }
        location /function/resize/ { proxy_pass http://FUNCTION/; } }";
    let (gateway, address, _nginx) =
        start_platform("# OpenFaaS", "gateway.openfaas.svc:8080", servers);
    assert_reaches_function(&gateway, address);
    assert_eq!(gateway.send_request("GET /../../system/functions", &[PUBLIC_HOST]).status, 400);
}
