//! `limits` in a `[[function]]` replaces `[limits]` for that function.

use crate::fixture::*;

/// The functions `custom`, which has `function_limits`, and `app`, which has `global_limits`.
fn build_config(global_limits: &str, function_limits: &str) -> String {
    let custom =
        format!("routes = '/custom'\nstrip_prefix = true\nlimits = {{ {function_limits} }}");
    let functions = build_function_config("custom", "", &custom) + &build_command_config("", "");
    format!("[limits]\n{global_limits}\n{functions}")
}

#[test]
fn looser_function_rate_has_its_own_buckets() {
    let gateway = Gateway::start(&build_config("rate_per_min = 1", "rate_per_min = 1, burst = 3"));
    assert_eq!(gateway.collect_status_codes(1, "GET /", &[], 2), [200, 429]);
    assert_eq!(gateway.collect_status_codes(1, "GET /custom", &[], 4), [200, 200, 200, 429]);
    assert_eq!(gateway.get_usage("buckets", "limits:custom"), 1);
}

#[test]
fn tighter_function_rate_leaves_the_global_bucket_untouched() {
    let gateway = Gateway::start(&build_config("rate_per_min = 2", "rate_per_min = 1"));
    assert_eq!(gateway.collect_status_codes(1, "GET /custom", &[], 3), [200, 429, 429]);
    assert_eq!(gateway.collect_status_codes(1, "GET /", &[], 3), [200, 200, 429]);
}

#[test]
fn zero_function_rate_disables_the_rate_limit() {
    let gateway = Gateway::start(&build_config("rate_per_min = 1", "rate_per_min = 0"));
    assert_eq!(gateway.collect_status_codes(1, "GET /custom", &[], 3), [200; 3]);
}

#[test]
fn function_buckets_survive_a_reload_that_changes_the_rate() {
    let gateway = Gateway::start(&build_config("", "rate_per_min = 1"));
    assert_eq!(gateway.get("/custom").status, 200);
    gateway.reload(&build_config("", "rate_per_min = 1, burst = 2"));
    assert_eq!(gateway.collect_status_codes(1, "GET /custom", &[], 2), [200, 429]);
}

#[test]
fn function_body_limit_replaces_the_global_one() {
    let gateway = Gateway::start(&build_config("max_body_bytes = 10", "max_body_bytes = 20"));
    let post = |path, length| gateway.connect().send_request(path, &[], &vec![b'a'; length]);
    assert_eq!(post("POST /", 11).status, 413);
    assert_eq!(post("POST /custom", 20).status, 200);
    let response = post("POST /custom", 21);
    assert!(response.get_text().contains("max_body_bytes = 20 bytes"), "{}", response.get_text());
}

#[test]
fn function_slots_are_separate_from_the_global_ones() {
    let gateway = Gateway::start(&build_config("max_in_flight = 1", "max_in_flight = 2"));
    let _pending = [2, 3].map(|client| gateway.open_pending_request(client, "/custom/hold"));
    assert_eq!(gateway.get("/custom").get_problem_type(), "overloaded");
    assert_eq!(gateway.get_usage("slots", "requests:custom"), 2);
    assert_eq!(gateway.get("/").status, 200);
}

#[test]
fn refusal_by_the_clients_rate_is_attributed_to_the_function() {
    let gateway = Gateway::start(&build_config("rate_per_min = 1", ""));
    assert_eq!(gateway.collect_status_codes(1, "GET /", &[], 3), [200, 429, 429]);
    assert_eq!(find_by_name(&gateway.get_status()["functions"], "app")["refused"], 2);
    let metrics = gateway.send_admin_request("/metrics");
    assert!(
        metrics.get_text().contains("wakegate_requests_total{function=\"app\",code=\"4xx\"} 2")
    );
}
