//! The `[limits]` table, and the invariant that a refused request wakes no function.

use crate::fixture::*;

#[test]
fn refused_requests_do_not_start_the_function() {
    let limits = "[limits]\nrate_per_min = 1\nburst = 3\nmax_body_bytes = 10\nmax_in_flight = 1";
    let gateway = Gateway::start(
        &[
            limits,
            &build_function_config("shop", "", "routes = '/shop'"),
            &build_function_config("busy", "", "routes = '/hold'"),
        ]
        .concat(),
    );
    assert_eq!(gateway.get("/nowhere").get_problem_type(), "not-found");
    assert_eq!(
        gateway.connect().send_request("POST /shop", &[], &[0; 11]).get_problem_type(),
        "body-too-large"
    );
    let pending_request = gateway.open_pending_request(2, "/hold");
    let overloaded = gateway.get("/shop");
    assert_eq!(overloaded.get_problem_type(), "overloaded");
    assert_eq!(overloaded.status, 503);
    assert_eq!(overloaded.get_retry_after(), 1);
    drop(pending_request);
    gateway.wait_for_slots(0);

    let rate_limited = gateway.get("/shop");
    assert_eq!(rate_limited.get_problem_type(), "rate-limited");
    assert_eq!(rate_limited.status, 429);
    assert_eq!(rate_limited.get_header("cache-control"), Some("no-store"));
    assert!((50..=60).contains(&rate_limited.get_retry_after()));
    assert_eq!(find_by_name(&gateway.get_status()["functions"], "shop")["state"], "asleep");
    assert_eq!(gateway.get_event_pids("start shop").len(), 0);
}

#[test]
fn body_and_concurrency_limits_apply_before_not_found() {
    let gateway = Gateway::start(&format!(
        "[limits]\nmax_body_bytes = 1\nmax_in_flight = 1{}",
        build_function_config("a", "", "routes = '/hold'")
    ));
    assert_eq!(gateway.connect().send_request("POST /nowhere", &[], b"ab").status, 413);
    let _pending = gateway.open_pending_request(1, "/hold");
    assert_eq!(gateway.get("/nowhere").status, 503);
}

#[test]
fn function_key_has_one_bucket_for_all_routes_and_one_per_namespace() {
    let shop = build_function_config(
        "shop",
        "",
        "routes = ['shop.test', 'app.test/a', '/b']\ninvoke = true",
    );
    let staging = build_function_config("shop", "", "namespace = 'staging'");
    let gateway = Gateway::start(&format!(
        "[limits]\nkey = 'function'\nrate_per_min = 1\nburst = 5{shop}{staging}"
    ));
    for index in 0..50 {
        assert_eq!(gateway.get(&format!("/function/unknown-{index}")).status, 404);
    }
    assert_eq!(gateway.get_usage("buckets", "limits"), 0);

    let targets = [
        ("/", "shop.test"),
        ("/a", "app.test"),
        ("/b", "x"),
        ("/function/shop", "x"),
        ("/function/shop.default/y", "x"),
    ];
    for expected in [200, 429] {
        for (client, (path, host)) in (1..).zip(targets) {
            assert_eq!(
                gateway.collect_status_codes(
                    client,
                    &format!("GET {path}"),
                    &[&format!("Host: {host}")],
                    1
                ),
                [expected]
            );
        }
    }
    assert_eq!(gateway.get("/function/shop.staging").status, 200);
    assert_eq!(gateway.get_usage("buckets", "limits"), 2);
}

#[test]
fn new_keys_do_not_evict_an_empty_bucket() {
    let config =
        "[limits]\nrate_per_min = 1\nmax_keys = 0\n[clients]\ntrusted_proxies = '127.0.0.1'";
    let gateway = Gateway::start(&format!("{config}{}", build_function_config("app", "", "")));
    let mut connection = gateway.connect();
    let mut get_problem_type = |client: u32, path| {
        let forwarded_for =
            format!("X-Forwarded-For: {}", std::net::Ipv4Addr::from_bits(0x0a00_0000 + client));
        connection.send_request(&format!("GET {path}"), &[&forwarded_for], b"").get_problem_type()
    };
    assert_eq!(get_problem_type(0, "/"), "not-found");
    assert!((1..4096).all(|client| get_problem_type(client, "/") == "not-found"));
    assert_eq!(
        [get_problem_type(4096, "/function/app"), get_problem_type(0, "/function/app")],
        ["key-table-full", "rate-limited"]
    );
    assert_eq!(gateway.get_usage("buckets", "limits"), 4096);
    assert_eq!(gateway.get_start_count(), 0);
}

#[test]
fn full_table_refuses_a_new_key_until_a_bucket_has_refilled() {
    let gateway = Gateway::start(&format!(
        "[limits]\nrate_per_min = 30\nmax_keys = 2{}",
        build_function_config("app", "", "")
    ));
    let send_request = |client, line| gateway.connect_as(client).send_request(line, &[], b"");
    assert_eq!([send_request(1, "GET /").status, send_request(2, "GET /").status], [404, 404]);
    let refused = send_request(3, "GET /function/app");
    assert_eq!(refused.get_problem_type(), "key-table-full");
    assert_eq!(gateway.get_start_count(), 0);
    // The duration is under test: a client that obeys `Retry-After` is admitted.
    sleep_for_millis(refused.get_retry_after() * 1000);
    assert_eq!(send_request(3, "GET /function/app").status, 200);
}

#[test]
fn internal_requests_consume_no_token_and_have_a_separate_concurrency_limit() {
    let config =
        "internal_listen = '127.0.0.1:0'\n[limits]\nrate_per_min = 1\nburst = 2\nmax_in_flight = 1";
    let gateway = Gateway::start(&format!(
        "{config}{}",
        build_function_config("app", "", "routes = '/hold'")
    ));
    let _pending = gateway.open_pending_request(1, "/hold");
    let mut internal_connection =
        Connection::open(gateway.get_logged_address("internal calls on http://"), 1);
    for _ in 0..10 {
        assert_eq!(
            internal_connection.send_request("GET /function/app/x", &[], b"").parse_json()["path"],
            "/x"
        );
    }
    assert_eq!(gateway.collect_status_codes(1, "GET /hold", &[], 2), [503, 429]);
}

#[test]
fn client_max_in_flight_applies_per_client_unless_exempt() {
    let gateway = Gateway::start(&format!(
        "[clients]\nmax_in_flight = 2\nexempt = '127.0.0.9'{}",
        build_command_config("", "")
    ));
    let _pending = [1, 1, 9, 9, 9].map(|client| gateway.open_pending_request(client, "/hold"));
    let refused = gateway.get("/");
    assert_eq!(refused.get_problem_type(), "too-many-in-flight");
    assert_eq!(refused.status, 429);
    assert_eq!(refused.get_retry_after(), 1);
    assert_eq!(gateway.collect_status_codes(2, "GET /", &[], 1), [200]);
}

#[test]
fn last_quarter_of_the_slots_is_reserved_for_clients_with_few_requests() {
    let gateway = Gateway::start(&format!(
        "[limits]\nmax_in_flight = 48\n[clients]\nmax_in_flight = 48{}",
        build_command_config("", "")
    ));
    let _pending: Vec<_> = (0..36).map(|_| gateway.open_pending_request(1, "/hold")).collect();
    assert_eq!(gateway.get("/").get_problem_type(), "too-many-in-flight");
    assert_eq!(gateway.collect_status_codes(2, "GET /", &[], 1), [200]);
}
