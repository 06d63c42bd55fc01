//! `wake = false` rules, wake budgets and `max_awake`.

use crate::fixture::*;

/// Requests from [`send_monitor_request`] match this rule.
const NO_WAKE_RULE: &str =
    "\n[[rule]]\nname = 'monitors'\nmatch.user_agent = 'Uptime'\nwake = false\n";

fn send_monitor_request(gateway: &Gateway) -> TestResponse {
    gateway.send_request("GET /", &["User-Agent: my-UPTIME/1"])
}

#[test]
fn no_wake_request_neither_wakes_a_function_nor_keeps_it_awake() {
    let gateway = Gateway::start(&(build_command_config("", "idle_timeout = '1s'") + NO_WAKE_RULE));
    let response = send_monitor_request(&gateway);
    assert_eq!(response.get_problem_type(), "asleep");
    assert_eq!(response.parse_json()["rule"], "monitors");
    assert_eq!(gateway.get_start_count(), 0);

    gateway.get("/");
    assert_eq!(send_monitor_request(&gateway).status, 200);
    wait_until("the idle stop", || send_monitor_request(&gateway).status == 503);
    assert_eq!(gateway.get_start_count(), 1);
}

#[test]
fn no_wake_rule_returns_its_static_response_while_the_function_is_asleep() {
    let gateway = Gateway::start(&format!(
        "{}{NO_WAKE_RULE}asleep = {{ body = 'static', headers = {{ X-State = 'asleep' }} }}",
        build_command_config("", "")
    ));
    let response = send_monitor_request(&gateway);
    assert_eq!(response.status, 200);
    assert_eq!(response.get_text(), "static");
    assert_eq!(response.get_header("x-state"), Some("asleep"));
    assert_eq!(gateway.get_start_count(), 0);
}

#[test]
fn wake_budgets_are_charged_atomically_and_only_to_the_trigger() {
    let budgets =
        "[clients]\nexempt = '127.0.0.9'\n[wakes]\nper_client = '1/hour'\nper_function = '2/hour'";
    let gateway =
        Gateway::start(&format!("{budgets}{}", build_command_config("", "idle_timeout = '1s'")));
    let send_request_as = |client| gateway.connect_as(client).send_request("GET /", &[], b"");
    assert_eq!([1, 2, 1].map(|client| send_request_as(client).status), [200; 3]);

    gateway.wait_for_state("app", "asleep");
    for _ in 0..3 {
        let response = send_request_as(1);
        assert_eq!(response.get_problem_type(), "wake-budget");
        assert_eq!(response.status, 429);
        assert!((3500..=3600).contains(&response.get_retry_after()));
    }
    assert_eq!(send_request_as(2).status, 200);
    assert_eq!(gateway.get_start_count(), 2);

    gateway.wait_for_state("app", "asleep");
    assert_eq!(send_request_as(3).get_problem_type(), "wake-budget");
    assert_eq!(send_request_as(9).status, 200);
    assert_eq!(gateway.get_start_count(), 3);
}

#[test]
fn least_recently_used_function_is_evicted_at_max_awake() {
    let functions =
        ["a", "b", "c"].map(|name| build_function_config(name, "EXIT_TAKES = '0.3'", "")).concat();
    let gateway = Gateway::start(&format!("[wakes]\nmax_awake = 2\nmin_idle = '300ms'{functions}"));
    for name in ["a", "b", "a", "c"] {
        assert_eq!(gateway.get(&format!("/function/{name}")).parse_json()["name"], name);
        gateway.wait_for_slots(0);
    }
    let events = gateway.read("events");
    assert!(events.find("exit b").unwrap() < events.find("start c").unwrap());
    assert_eq!(gateway.get_event_pids("term").len(), 1);
    assert_eq!(gateway.get_start_count(), 3);
}

#[test]
fn busy_function_is_not_evicted_and_the_refusal_names_max_awake() {
    let functions = build_function_config("a", "", "")
        + &build_function_config("b", "", "wake_timeout = '500ms'");
    let gateway = Gateway::start(&format!("[wakes]\nmax_awake = 1\nmin_idle = '0s'{functions}"));
    let _pending_request = gateway.open_pending_request(1, "/function/a/hold");
    let response = gateway.get("/function/b");
    assert_eq!(response.get_problem_type(), "overloaded");
    assert!(gateway.get_event_pids("term").is_empty());
    assert_eq!(gateway.get_start_count(), 1);
    assert!(response.get_text().contains("wakes.max_awake"), "{}", response.get_text());
}

#[test]
fn request_with_an_exhausted_budget_evicts_nothing() {
    let functions = build_function_config("a", "", "") + &build_function_config("b", "", "");
    let gateway = Gateway::start(&format!(
        "[wakes]\nmax_awake = 1\nmin_idle = '0s'\nper_client = '1/hour'{functions}"
    ));
    assert_eq!(gateway.get("/function/a").status, 200);
    assert_eq!(gateway.get("/function/b").get_problem_type(), "wake-budget");
    assert_eq!(find_by_name(&gateway.get_status()["functions"], "a")["state"], "awake");
}

#[test]
fn rules_and_budgets_apply_to_an_external_upstream_with_an_idle_timeout() {
    let function = build_upstream_config(start_echo_upstream(), "idle_timeout = '1s'");
    let gateway =
        Gateway::start(&format!("[wakes]\nper_function = '1/hour'{function}{NO_WAKE_RULE}"));
    assert_eq!(send_monitor_request(&gateway).status, 503);
    assert_eq!(gateway.get("/").status, 200);
    assert_eq!(send_monitor_request(&gateway).status, 200);
    gateway.wait_for_state("app", "asleep");
    assert_eq!(gateway.get("/").get_problem_type(), "wake-budget");
}
