//! `[[rule]]` tables: matching, keys and effects.

use proptest::prelude::*;
use wakegate::http_util::path;

use crate::fixture::*;

/// Starts a gateway with `rules` appended to `[limits]`. The `[limits]` rate is disabled unless
/// `rules` sets `rate_per_min`.
fn start_with_rules(rules: &str) -> Gateway {
    let address = start_echo_upstream();
    let functions = format!(
        "{}[[function]]\nname = 'shop'\nroutes = '/shop'\nstrip_prefix = true\ninvoke = true\nupstream = 'http://{address}'\n\
         [[function]]\nname = 'shop'\nnamespace = 'staging'\nupstream = 'http://{address}'",
        build_upstream_config(address, "")
    );
    let rate = if rules.contains("rate_per_min") { "" } else { "rate_per_min = 0" };
    Gateway::start(&format!("[limits]\n{rate}\n{rules}\n{functions}"))
}

#[test]
fn rule_applies_only_if_every_match_condition_is_true() {
    let conditions = "function = 'shop', path = ['/a', '/b/c'], methods = 'get', user_agent = ['Bot', 'spider'], \
                   clients = '127.0.0.0/30', not_clients = '127.0.0.2'";
    let gateway = start_with_rules(&format!(
        "[[rule]]\nname = 'all'\ndeny = true\nmatch = {{ {conditions} }}"
    ));
    for (client, request_line, user_agent, expected) in [
        (1, "GET /shop/a", "a BOT", 403),
        (3, "HEAD /function/shop/b/c/d", "Spider", 403),
        (1, "GET /a", "bot", 200),
        (1, "GET /function/shop.staging/a", "bot", 200),
        (1, "GET /shop/ab", "bot", 200),
        (1, "POST /shop/a", "bot", 200),
        (1, "GET /shop/a", "browser", 200),
        (2, "GET /shop/a", "bot", 200),
        (4, "GET /shop/a", "bot", 200),
    ] {
        assert_eq!(
            gateway.collect_status_codes(
                client,
                request_line,
                &[&format!("User-Agent: {user_agent}")],
                1
            ),
            [expected],
            "{client} {request_line} {user_agent}"
        );
    }
}

#[test]
fn equivalent_path_encodings_match_the_same_rule() {
    let gateway =
        start_with_rules("[[rule]]\nname = 'admin'\ndeny = true\nmatch.path = '/wp/Admin'");
    let paths = [
        "/wp/Admin",
        "/wp/admin/",
        "/WP/ADMIN/x",
        "//wp///admin",
        "/%77p/%41dmin",
        "/wp;a=b/admin;c",
        "/wp%2Fadmin",
        "/wp%2f%2fadmin",
        "/wp\\admin",
        "/wp%5Cadmin",
        "/;x/wp/admin",
        "/;x%2Fy/wp/admin",
        "/wp;x%2Fadmin",
        "/wp/admin?x",
    ];
    for prefix in ["", "/shop", "/function/shop", "/function/shop.staging", "http://app.test"] {
        for encoded_path in paths {
            let response = gateway.get(&format!("{prefix}{encoded_path}"));
            assert_eq!(response.get_problem_type(), "forbidden", "{prefix}{encoded_path}");
            assert_eq!(response.parse_json()["rule"], "admin", "{prefix}{encoded_path}");
        }
    }
    assert_eq!(
        [gateway.get("/wp/administer").status, gateway.get("/wp%252Fadmin").status],
        [200, 200]
    );
}

#[test]
fn raised_body_limit_requires_an_exact_path_and_the_last_rule_takes_precedence() {
    let gateway = start_with_rules(
        "max_body_bytes = 10\n[[rule]]\nname = 'up'\nmatch.path = '/up'\nmax_body_bytes = 100\n\
         [[rule]]\nname = 'down'\nmatch.path = ['/up/small', '/small']\nmax_body_bytes = 2",
    );
    let send_post = |path: &str, length| {
        gateway.connect().send_request(&format!("POST {path}"), &[], &vec![0; length])
    };
    let cases =
        [("/up", 100), ("/up", 101), ("/UP", 11), ("/up/small", 3), ("/SMALL", 3), ("/small", 2)];
    assert_eq!(
        cases.map(|(path, length)| send_post(path, length).status),
        [200, 413, 413, 413, 413, 200]
    );
    assert_eq!(
        gateway.connect().send_chunked_request("POST /small", &[3]).parse_json()["rule"],
        "down"
    );
}

#[test]
fn refused_requests_consume_no_tokens_from_a_shared_bucket() {
    for (limits, rule) in [
        ("key = 'function'\nrate_per_min = 1\nburst = 10", ""),
        ("", "[[rule]]\nname = 'all'\nkey = 'function'\nrate = '10/hour'"),
    ] {
        let gateway = start_with_rules(&format!(
            "{limits}\n[clients]\npace_floods = false\n{rule}\n[[rule]]\nname = 'each'\nrate = '2/hour'"
        ));
        let status_codes = gateway.collect_status_codes(1, "GET /", &[], 50);
        assert_eq!(status_codes.iter().filter(|&&status| status == 200).count(), 2);
        let other_status_codes: Vec<_> = (2..8)
            .flat_map(|client| gateway.collect_status_codes(client, "GET /", &[], 2))
            .collect();
        assert_eq!(
            other_status_codes,
            [200, 200, 200, 200, 200, 200, 200, 200, 429, 429, 429, 429]
        );
    }
}

#[test]
fn namespace_key_has_one_bucket_that_only_admitted_requests_consume() {
    let gateway = start_with_rules(
        "max_body_bytes = 1\n[[rule]]\nname = 'space'\nkey = 'namespace'\nrate = '2/day'",
    );
    assert_eq!(gateway.connect().send_request("POST /", &[], b"ab").status, 413);
    assert_eq!(
        ["/", "/shop", "/", "/function/shop.staging"].map(|path| gateway.get(path).status),
        [200, 200, 429, 200]
    );
}

#[test]
fn header_key_falls_back_to_the_client_address() {
    let gateway =
        start_with_rules("[[rule]]\nname = 'keys'\nkey = 'header:X-Api-Key'\nrate = '1/hour'");
    let get_status_code =
        |client, headers: &[&str]| gateway.collect_status_codes(client, "GET /", headers, 1)[0];
    assert_eq!(
        [
            get_status_code(1, &["X-Api-Key: secret-one"]),
            get_status_code(2, &["x-api-key: secret-one"]),
            get_status_code(2, &["X-Api-Key: 127.0.0.1"])
        ],
        [200, 429, 200]
    );
    assert_eq!(
        [get_status_code(1, &[]), get_status_code(2, &[]), get_status_code(1, &["X-Api-Key:"])],
        [200, 200, 429]
    );
    assert_eq!(get_status_code(3, &["X-Api-Key: a", "X-Api-Key: b"]), 400);
    gateway.wait_for_log("bad-request");
    assert!(!(gateway.read_log() + &gateway.get_status().to_string()).contains("secret-one"));
}

#[test]
fn one_client_cannot_fill_the_table_with_new_header_values() {
    let gateway = start_with_rules(
        "max_keys = 100\n[clients]\npace_floods = false\n[[rule]]\nname = 'keys'\nkey = 'header:K'\nrate = '2/hour'",
    );
    let mut connection = gateway.connect();
    let mut get_status_code =
        |value: u32| connection.send_request("GET /", &[&format!("K: {value}")], b"").status;
    // 64 new keys get a bucket each. The others share the bucket of the client's address.
    assert_eq!((0..500).filter(|&value| get_status_code(value) == 200).count(), 64 + 2);
    assert_eq!(get_status_code(0), 200);
    assert_eq!(gateway.get_usage("buckets", "rule:keys"), 65);
    assert_eq!(gateway.collect_status_codes(2, "GET /", &["K: new"], 1), [200]);
}

#[test]
fn rule_max_in_flight_applies_per_key() {
    let gateway = Gateway::start(
        &(build_command_config("", "") + "[[rule]]\nname = 'slow'\nmax_in_flight = 1"),
    );
    let pending_request = gateway.open_pending_request(1, "/hold");
    let refused = gateway.get("/");
    assert_eq!(refused.get_problem_type(), "too-many-in-flight");
    assert_eq!(refused.parse_json()["rule"], "slow");
    assert_eq!(gateway.collect_status_codes(2, "GET /", &[], 1), [200]);
    drop(pending_request);
    gateway.wait_for_slots(0);
    assert_eq!(gateway.get("/").status, 200);
}

#[test]
fn dry_run_rules_count_refusals_without_enforcing_them() {
    let effects = ["rate = '1/hour'", "deny = true", "max_body_bytes = 1", "wake = false"];
    let rules: String = (0..)
        .zip(effects)
        .map(|(index, effect)| format!("[[rule]]\nname = 'r{index}'\ndry_run = true\n{effect}\n"))
        .collect();
    let gateway = Gateway::start(&(build_command_config("", "") + &rules));
    for _ in 0..3 {
        assert_eq!(gateway.connect().send_request("POST /", &[], b"ab").status, 200);
    }
    let status = gateway.get_status();
    let counts = status["refusals"].as_array().unwrap().iter().map(|refusal| {
        format!("{} {} {}", refusal["reason"], refusal["dry_run"], refusal["count"])
    });
    assert_eq!(
        counts.collect::<Vec<_>>(),
        [
            r#""rate-limited" true 2"#,
            r#""forbidden" true 3"#,
            r#""body-too-large" true 3"#,
            r#""asleep" true 1"#
        ]
    );
    gateway.wait_for_log("would refuse");
}

#[test]
fn exempt_clients_bypass_rate_limits_but_not_body_limits_or_deny() {
    let gateway = start_with_rules(
        "rate_per_min = 1\nmax_body_bytes = 1\n[clients]\nexempt = '127.0.0.1'\n\
         [[rule]]\nname = 'slow'\nrate = '1/day'\n[[rule]]\nname = 'no'\ndeny = true\nmatch.path = '/no'",
    );
    assert_eq!(gateway.collect_status_codes(1, "GET /", &[], 3), [200; 3]);
    assert_eq!(
        [gateway.get("/no").status, gateway.connect().send_request("POST /", &[], b"ab").status],
        [403, 413]
    );
}

#[test]
fn rate_headers_describe_the_most_restrictive_bucket() {
    let gateway = start_with_rules(
        "rate_per_min = 6\n[clients]\nrate_headers = 'all'\n[[rule]]\nname = 'login'\nmatch.path = '/login'\nrate = '1/hour'",
    );
    let parse_rate_headers = |response: &TestResponse| {
        ["ratelimit", "ratelimit-policy"].map(|name| {
            let list: sfv::List =
                sfv::Parser::new(response.get_header(name).unwrap()).parse().unwrap();
            sfv::FieldType::serialize(&list).unwrap()
        })
    };
    assert_eq!(
        parse_rate_headers(&gateway.get("/")),
        [r#""default";r=5;t=10"#, r#""default";q=6;w=60"#]
    );
    assert_eq!(
        parse_rate_headers(&gateway.get("/login")),
        [r#""login";r=0;t=3600"#, r#""login";q=1;w=3600"#]
    );
    let refused = gateway.send_request("GET /login", &["Origin: https://app.test"]);
    assert_eq!(
        parse_rate_headers(&refused)[0],
        format!(r#""login";r=0;t={}"#, refused.get_retry_after())
    );
    assert_eq!(refused.get_header("access-control-allow-origin"), Some("*"));
}

#[test]
fn retry_after_of_a_client_refusal_covers_a_slower_rule() {
    let gateway =
        start_with_rules("rate_per_min = 30\nburst = 1\n[[rule]]\nname = 'slow'\nrate = '1/hour'");
    gateway.get("/");
    assert!(gateway.get("/").get_retry_after() > 3500);
}

#[test]
fn retry_after_of_a_rule_refusal_covers_a_slower_client_limit() {
    let gateway = start_with_rules(
        "rate_per_min = 1\nburst = 2\n[[rule]]\nname = 'quick'\nrate = '6/min'\nburst = 1",
    );
    gateway.get("/");
    let refused = gateway.get("/");
    assert_eq!(refused.parse_json()["rule"], "quick");
    assert!(refused.get_retry_after() > 50);
}

proptest! {
    #![proptest_config(build_proptest_config(2000))]
    #[test]
    fn normalization_is_idempotent_and_stripping_removes_whole_segments(text in r"(/([aB.;\\]|%2[Ff5e]|%41|%ff|%){0,3}){1,5}", count in 0..4_usize) {
        let normalized = path::normalize_path(text.as_bytes());
        assert_eq!(path::normalize_path(&normalized), normalized);
        let stripped = path::normalize_path(path::strip_segments(&text, count).as_bytes());
        assert!(path::iter_segments(&stripped).eq(path::iter_segments(&normalized).skip(count)));
        assert!(path::iter_prefixes(&normalized, 9).all(|prefix| path::has_path_prefix(&normalized, prefix)));
        assert_eq!(path::iter_prefixes(&normalized, 9).count(), path::iter_segments(&normalized).count() + 1);
    }
}

#[test]
fn method_match_ignores_case() {
    let gateway = start_with_rules("[[rule]]\nname = 'no'\nmatch.methods = 'POST'\ndeny = true");
    assert_eq!(gateway.send_request("pOsT /", &[]).get_problem_type(), "forbidden");
}

#[test]
fn underscores_in_a_key_header_name_are_equivalent_to_hyphens() {
    let gateway =
        start_with_rules("[[rule]]\nname = 'key'\nrate = '1/min'\nkey = 'header:X-Api-Key'");
    let duplicate_response = gateway.send_request("GET /", &["X-Api-Key: a", "X_Api_Key: b"]);
    assert_eq!(duplicate_response.get_problem_type(), "bad-request");
    assert_eq!(gateway.send_request("GET /", &["X-Api-Key: a"]).status, 200);
    assert_eq!(gateway.send_request("GET /", &["X_Api_Key: a"]).status, 429);
}
