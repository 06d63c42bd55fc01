//! `auth` rules and `key = "token"`.

use crate::fixture::*;

const ALICE: &str = "Authorization: Bearer alice-secret";
const BOB: &str = "Authorization: bearer  bob-secret";
const AUTH_RULE: &str = "[[rule]]\nname = 'keys'\nauth = { tokens_file = 'tokens' }\n";
const PREFLIGHT: [&str; 3] = [
    "Origin: https://page.test",
    "Access-Control-Request-Method: POST",
    "Access-Control-Request-Headers: authorization",
];

fn start_gateway(top_level_config: &str, function_config: &str) -> Gateway {
    let directory = TestDirectory::new();
    directory.write("tokens", "\u{feff}# keys\r\nalice-secret alice\r\n\r\nbob-secret\r\n");
    let config = format!("{top_level_config}\n{}", build_command_config("", function_config));
    Gateway::start_in(&directory, &config, |_| {})
}

#[test]
fn request_without_a_known_token_gets_a_401_and_wakes_nothing() {
    let gateway = start_gateway("clients.exempt = '127.0.0.1'", AUTH_RULE);
    for header in [
        "X-Other: 1",
        "Authorization: Bearer alice",
        "Authorization: Basic alice-secret",
        "Authorization: Bearer #",
    ] {
        let response = gateway.send_request("POST /", &[header]);
        assert_eq!(response.get_problem_type(), "unauthorized", "{header}");
        assert_eq!(response.get_header("www-authenticate"), Some("Bearer"));
    }
    assert_eq!(gateway.send_request("GET /", &[ALICE, ALICE]).status, 400);
    assert_eq!(gateway.get_start_count(), 0);
}

#[test]
fn token_wakes_without_a_pass_and_is_forwarded_but_never_logged() {
    let gateway =
        start_gateway("access_log = 'access'", &format!("wake_on = 'click'\n{AUTH_RULE}"));
    let received = gateway.send_request("GET /", &[ALICE]).parse_json();
    assert_eq!(received["headers"]["authorization"], "Bearer alice-secret");
    assert_eq!(gateway.get_status()["wakes"][0]["token"], "alice");
    wait_until("the access log", || gateway.read("access").contains("\"token\":\"alice\""));
    let outputs = [gateway.read_log(), gateway.read("access"), gateway.get_status().to_string()];
    assert!(!outputs.concat().contains("alice-secret"));
}

#[test]
fn authentication_follows_the_clients_rate_and_precedes_the_size() {
    let gateway = start_gateway("[limits]\nrate_per_min = 1\nmax_body_bytes = 1", AUTH_RULE);
    let post = || gateway.connect().send_request("POST /", &[], b"too large").status;
    assert_eq!([post(), post()], [401, 429]);
}

#[test]
fn each_token_has_its_own_bucket_on_every_address() {
    let gateway = start_gateway("", &format!("{AUTH_RULE}rate = '2/hour'\nkey = 'token'"));
    assert_eq!(gateway.collect_status_codes(2, "GET /", &[ALICE], 1), [200]);
    assert_eq!(gateway.collect_status_codes(3, "GET /", &[ALICE], 2), [200, 429]);
    assert_eq!(gateway.collect_status_codes(3, "GET /", &[BOB], 3), [200, 200, 429]);
    assert_eq!(gateway.get_status()["most_refused"][0]["token"], "line 4");
}

#[test]
fn rule_without_auth_is_keyed_by_the_token_of_another_rule() {
    let rules = format!("[[rule]]\nname = 'slots'\nmax_in_flight = 1\nkey = 'token'\n{AUTH_RULE}");
    let gateway = start_gateway("", &rules);
    let mut pending = gateway.connect();
    pending.send_head("GET /hold", &[ALICE]);
    gateway.wait_for_slots(1);
    assert_eq!(gateway.send_request("GET /", &[ALICE]).status, 429);
    assert_eq!(gateway.send_request("GET /", &[BOB]).status, 200);
}

#[test]
fn every_matching_auth_rule_must_pass() {
    let admin_rule = "[[rule]]\nname = 'admin'\nmatch = { path = '/admin' }\n\
                      auth = { tokens_file = 'tokens', header = 'X-Api-Key' }";
    let gateway = start_gateway("", &format!("{AUTH_RULE}{admin_rule}"));
    for path in ["/admin", "/ADMIN;x/", "//host/admin", "/%61dmin"] {
        assert_eq!(
            gateway.send_request(&format!("GET {path}"), &[ALICE]).parse_json()["rule"],
            "admin"
        );
    }
    assert_eq!(gateway.send_request("GET /admin", &[ALICE, "X-Api-Key: bob-secret"]).status, 200);
    let repeated = [ALICE, "X-Api-Key: bob-secret", "X_Api_Key: other"];
    assert_eq!(gateway.send_request("GET /admin", &repeated).status, 400);
}

#[test]
fn reload_revokes_tokens_and_a_missing_file_admits_nobody() {
    let gateway = start_gateway("", AUTH_RULE);
    let config = build_command_config("", AUTH_RULE);
    gateway.write("tokens", "bob-secret");
    gateway.reload(&config);
    assert_eq!(
        [ALICE, BOB].map(|header| gateway.send_request("GET /", &[header]).status),
        [401, 200]
    );

    std::fs::remove_file(gateway.get_path("tokens")).unwrap();
    gateway.reload(&config);
    assert_eq!(gateway.send_request("GET /", &[BOB]).status, 401);
    assert!(gateway.get_status()["warnings"].to_string().contains("cannot be read"));
}

#[test]
fn dry_run_auth_rule_neither_refuses_nor_grants_a_wake() {
    let gateway = start_gateway("", &format!("wake_on = 'browser'\n{AUTH_RULE}dry_run = true"));
    assert_eq!(gateway.get("/").get_problem_type(), "asleep");
    assert_eq!(gateway.send_request("GET /", &[ALICE]).get_problem_type(), "asleep");
}

#[test]
fn gateway_answers_a_preflight_while_the_function_sleeps() {
    // The rule does not match `OPTIONS` itself, but the request that the preflight announces.
    let gateway = start_gateway("", &format!("{AUTH_RULE}match = {{ methods = 'POST' }}"));
    let response = gateway.send_request("OPTIONS /", &PREFLIGHT);
    assert_eq!(response.status, 204);
    assert_eq!(response.get_header("access-control-allow-headers"), Some("authorization"));
    assert_eq!(response.get_header("access-control-max-age"), Some("0"));
    assert_eq!(response.get_header("access-control-allow-credentials"), None);
    assert_eq!(gateway.get_start_count(), 0);
}

#[test]
fn forwarded_preflight_returns_no_content() {
    let gateway = Gateway::start(&build_upstream_config(start_echo_upstream(), AUTH_RULE));
    let mut connection = gateway.connect();
    let response = connection.send_request("OPTIONS /private", &PREFLIGHT, b"");
    assert_eq!((response.status, response.get_text()), (200, ""));
    assert_eq!(connection.send_request("OPTIONS /private", &PREFLIGHT, b"body").status, 401);
}

#[test]
fn preflights_are_limited_by_their_own_buckets() {
    let function =
        build_upstream_config(start_echo_upstream(), "[[rule]]\nname = 'all'\nrate = '1/hour'");
    let gateway = Gateway::start(&function);
    let statuses = gateway.collect_status_codes(1, "OPTIONS /", &PREFLIGHT, 11);
    assert_eq!(statuses, [[200; 10].as_slice(), &[429]].concat());
    assert_eq!(gateway.collect_status_codes(1, "POST /", &[], 2), [200, 429]);
}

#[test]
fn response_to_a_token_is_not_cacheable_by_shared_caches() {
    let cases = [
        ("X-Api-Key", "", Some("private")),
        ("Authorization", "Cache-Control: public, max-age=60\r\n", Some("private, max-age=60")),
        ("Authorization", "", None),
    ];
    for (header, response_headers, expected) in cases {
        let directory = TestDirectory::new();
        directory.write("tokens", "secret");
        let rule = AUTH_RULE.replace(" }", &format!(", header = '{header}' }}"));
        let config = build_upstream_config(start_fixed_upstream(response_headers), &rule);
        let gateway = Gateway::start_in(&directory, &config, |_| {});
        let response = gateway.send_request("GET /", &[&format!("{header}: secret")]);
        assert_eq!((response.status, response.get_header("cache-control")), (200, expected));
    }
}

#[test]
fn token_without_a_scheme_needs_an_explicit_header() {
    const WITHOUT_SCHEME: &str = "Authorization: alice-secret";
    assert_eq!(start_gateway("", AUTH_RULE).send_request("GET /", &[WITHOUT_SCHEME]).status, 401);
    let gateway = start_gateway("", &AUTH_RULE.replace(" }", ", header = 'Authorization' }"));
    for header in [WITHOUT_SCHEME, ALICE] {
        assert_eq!(gateway.send_request("GET /", &[header]).status, 200, "{header}");
    }
}
