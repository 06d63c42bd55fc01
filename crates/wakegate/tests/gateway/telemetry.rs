//! Metrics, the admin listener, the process log and the access log.

use std::process::Command;

use serde_json::{Value, json};

use crate::fixture::*;

/// Contains HTML markup and a terminal control sequence.
const USER_AGENT: &str = "<img src=x onerror=document.title='injected'>\u{9b}31m";

/// Starts a gateway, and sends requests that cause one wake and get 200, 200, 429, 403, 413 and 404.
fn start_gateway_with_traffic() -> (Gateway, Vec<TestResponse>) {
    let config = format!(
        "access_log = 'access'\nlimits.max_body_bytes = 10{}
        [[rule]]\nname = 'two'\nmatch.path = '/app/a'\nrate = '2/day'\nkey = 'header:Key'
        [[rule]]\nname = 'one'\nmatch.path = '/app/a'\nrate = '1/day'\ndry_run = true
        [[rule]]\nname = 'secrets'\nmatch.path = '/app/.env'\ndeny = true",
        build_function_config("app", "", "routes = '/app'")
    );
    let gateway = Gateway::start(&config);
    let headers =
        ["Key: hunter2", &format!("User-Agent: {USER_AGENT}"), "traceparent: 00-0a-0b-01"];
    let mut responses: Vec<_> =
        (0..3).map(|_| gateway.send_request("GET /app/a?token=hunter2", &headers)).collect();
    responses.push(gateway.get("/app/.env"));
    responses.push(gateway.connect_as(2).send_request("POST /app", &[], &[0; 11]));
    responses.push(gateway.get("/unrouted"));
    let status_codes: Vec<_> = responses.iter().map(|response| response.status).collect();
    assert_eq!(status_codes, [200, 200, 429, 403, 413, 404]);
    wait_for_access_log(&gateway, 6);
    (gateway, responses)
}

/// Waits until the file `access` has `line_count` complete lines, and returns its content.
fn wait_for_access_log(gateway: &Gateway, line_count: usize) -> String {
    wait_until("the access log", || gateway.read("access").matches('\n').count() == line_count);
    gateway.read("access")
}

fn parse_json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn get_admin_status_code(gateway: &Gateway, request_line: &str, headers: &[&str]) -> u16 {
    Connection::open(gateway.get_admin_address(), 1).send_request(request_line, headers, b"").status
}

#[test]
fn metrics_match_responses() {
    let (gateway, _) = start_gateway_with_traffic();
    gateway.wait_for_slots(0);
    let response = gateway.send_admin_request("/metrics");
    let metrics = response.get_text();
    for expected in [
        r#"wakegate_requests_total{function="app",code="2xx"} 2"#,
        r#"wakegate_requests_total{function="app",code="4xx"} 3"#,
        r#"wakegate_requests_total{function="",code="4xx"} 1"#,
        r#"wakegate_refusals_total{reason="rate-limited",rule="two"} 1"#,
        r#"wakegate_refusals_total{reason="forbidden",rule="secrets"} 1"#,
        r#"wakegate_refusals_total{reason="body-too-large",rule=""} 1"#,
        r#"wakegate_refusals_total{reason="not-found",rule=""} 1"#,
        r#"wakegate_dry_run_refusals_total{reason="rate-limited",rule="one"} 1"#,
        r#"wakegate_wakes_total{function="app",result="ready"} 1"#,
        r#"wakegate_request_duration_seconds_count{function="app"} 2"#,
        r#"wakegate_wake_duration_seconds_count{function="app"} 1"#,
        r#"wakegate_function_awake{function="app"} 1"#,
        r#"wakegate_slots_in_use{kind="requests"} 0"#,
        r#"wakegate_buckets_in_use{table="rule:two"} 1"#,
        r#"wakegate_buckets_limit{table="rule:two"} 1000000"#,
    ] {
        assert!(metrics.lines().any(|line| line == expected), "expected {expected} in\n{metrics}");
    }
    assert!(!metrics.contains("unrouted") && !metrics.contains("127.0"), "{metrics}");
}

#[test]
fn status_json_matches_responses() {
    let (gateway, _) = start_gateway_with_traffic();
    let status = gateway.get_status();
    assert_eq!(status["admitted"], 2);
    assert_eq!(status["refused"], 4);
    assert_eq!(status["wakes"][0]["path"], "/app/a");
    assert_eq!(status["wakes"][0]["client"], "127.0.0.1");
    let expected = json!({ "client": "127.0.0.2", "reason": "body-too-large", "count": 1 });
    assert!(status["most_refused"].as_array().unwrap().contains(&expected));
}

#[test]
fn access_log_matches_responses() {
    let (gateway, responses) = start_gateway_with_traffic();
    let entries = parse_json_lines(&gateway.read("access"));
    for response in &responses {
        let body = response.parse_json();
        let (request_id, expected_refusal) = match response.status {
            200 => (&body["headers"]["x-request-id"], None),
            _ => (&body["request_id"], Some(response.get_problem_type())),
        };
        let entry = entries.iter().find(|entry| &entry["request_id"] == request_id).unwrap();
        assert_eq!(entry["status"], response.status);
        assert_eq!(entry["response_bytes"], response.body.len());
        assert_eq!(entry["refusal"], json!(expected_refusal));
        assert_eq!(entry["rule"], body["rule"]);
    }
}

#[test]
fn traceparent_is_forwarded_unchanged() {
    let (_gateway, responses) = start_gateway_with_traffic();
    assert_eq!(responses[0].parse_json()["headers"]["traceparent"], "00-0a-0b-01");
}

#[test]
fn logs_and_status_omit_query_strings_and_key_header_values() {
    let (gateway, _) = start_gateway_with_traffic();
    gateway.wait_for_log("not-found");
    for output in [gateway.read("access"), gateway.read_log(), gateway.get_status().to_string()] {
        assert!(!output.contains("hunter2"), "{output}");
    }
}

#[test]
fn oversized_request_fields_are_truncated_in_both_logs() {
    let gateway = Gateway::start(&format!(
        "access_log = 'access'{}[[rule]]\nname = 'private'\nmatch.path = '/private'\ndeny = true",
        build_command_config("", "")
    ));
    let long_text = "A".repeat(60_000);
    let requests = [
        (format!("GET /private/{long_text}"), "Accept: */*".to_owned()),
        (format!("{long_text} /private"), "Accept: */*".to_owned()),
        ("GET /private".to_owned(), format!("Host: {long_text}")),
        ("GET /private".to_owned(), format!("User-Agent: {}", "\"".repeat(60_000))),
    ];
    for (request_line, header) in &requests {
        assert!((400..500).contains(&gateway.send_request(request_line, &[header]).status));
    }
    let access_log = wait_for_access_log(&gateway, requests.len());
    wait_until("the refusals", || gateway.read_log().matches("refused").count() == requests.len());
    for line in access_log.lines().chain(gateway.read_log().lines()) {
        assert!(line.len() <= 1024, "line has {} bytes", line.len());
    }

    let (_, report, stderr) = gateway
        .run_wakegate(&format!("replay --json -c {} access", gateway.get_config_file_name()));
    let report: Value = serde_json::from_str(&report).expect(&stderr);
    assert_eq!(report["refusals"], gateway.get_status()["refusals"]);
}

#[test]
fn status_command_prints_tables_with_control_characters_escaped() {
    let (gateway, _) = start_gateway_with_traffic();
    let (exit_code, stdout, _) =
        gateway.run_wakegate(&format!("status --admin {}", gateway.get_admin_address()));
    assert_eq!(exit_code, 0);
    for expected in
        ["2 admitted, 4 refused", "awake", "GET /app/a", r"\u{9b}31m", "secrets", "127.0.0.2"]
    {
        assert!(stdout.contains(expected), "expected {expected} in\n{stdout}");
    }
    assert!(!(stdout + &gateway.read_log()).contains(['\u{9b}', '\u{1b}']));
}

#[test]
fn status_command_prints_json() {
    let (gateway, _) = start_gateway_with_traffic();
    let (_, stdout, _) =
        gateway.run_wakegate(&format!("status --json --admin {}", gateway.get_admin_address()));
    assert_eq!(serde_json::from_str::<Value>(&stdout).unwrap()["requests"], 6);
}

#[test]
fn admin_listener_without_token_requires_loopback_host() {
    let gateway = Gateway::start("");
    for (host, expected) in [("Host: localhost.other.test", 403), ("Host: [::1]:9180", 200)] {
        assert_eq!(get_admin_status_code(&gateway, "GET /status.json", &[host]), expected);
    }
}

#[test]
fn admin_listener_accepts_only_get_and_head() {
    let gateway = Gateway::start("");
    for (request_line, expected) in [("POST /status.json", 405), ("HEAD /status.json", 200)] {
        assert_eq!(get_admin_status_code(&gateway, request_line, &["Host: localhost"]), expected);
    }
}

#[test]
fn admin_token_is_required_except_for_healthz() {
    let port = find_free_port();
    let gateway =
        Gateway::start(&format!("[admin]\nlisten = '127.0.0.1:{port}'\ntoken = 'secret'"));
    for (request_line, header, expected) in [
        ("GET /metrics", "Authorization: Bearer secre", 401),
        ("GET /metrics", "Authorization: bearer secret ", 200),
        ("GET /metrics", "Authorization: Basic OnNlY3JldA==", 200),
        ("GET /", "Host: localhost", 401),
        ("GET /healthz", "Host: app.test", 200),
    ] {
        assert_eq!(get_admin_status_code(&gateway, request_line, &[header]), expected, "{header}");
    }
    let (exit_code, _, stderr) =
        gateway.run_wakegate(&format!("status -c {}", gateway.get_config_file_name()));
    assert_eq!(exit_code, 0, "{stderr}");
}

#[test]
fn json_log_format_has_structured_wake_fields() {
    let gateway =
        Gateway::start_in(&TestDirectory::new(), &build_command_config("", ""), |command| {
            command.args(["--log-format", "json"]);
        });
    gateway.get("/first");
    gateway.wait_for_log("woke");
    let events = parse_json_lines(&gateway.read_log());
    let wake = events.iter().find(|event| event["message"] == "woke").unwrap();
    assert!(wake["path"] == "/first" && wake["ready_seconds"].is_number(), "{wake}");
}

#[test]
#[ignore = "needs prometheus"]
fn prometheus_scrapes_metrics_and_loads_alert_rules() {
    let (gateway, _) = start_gateway_with_traffic();
    let port = find_free_port();
    let rules_path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/alerts.yml");
    let scrape_config = format!(
        "{{ job_name: w, scrape_interval: 1s, static_configs: [{{ targets: ['{}'] }}] }}",
        gateway.get_admin_address()
    );
    let config = format!("{{ rule_files: ['{rules_path}'], scrape_configs: [{scrape_config}] }}");
    gateway.write("prometheus.yml", config);
    let flags = format!(
        "--config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address=127.0.0.1:{port}"
    );
    let _prometheus =
        Process::start_server(&gateway, &format!("prometheus {flags} --log.level=error"), port);
    let query_api = |path: &str| {
        let mut connection = Connection::open(([127, 0, 0, 1], port).into(), 1);
        connection.send_request(&format!("GET /api/v1/{path}"), &[], b"")
    };
    wait_until("a scrape", || {
        query_api("query?query=sum(wakegate_refusals_total)").get_text().contains(r#","4"]"#)
    });
    assert!(query_api("rules").get_text().contains("WakegateStoreDown"));
}

/// Loads `url` in headless Chromium, and returns the DOM after its scripts have run.
pub fn render_page(url: &str) -> String {
    let profile_directory = TestDirectory::new();
    let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                 --disable-component-update --disable-sync --virtual-time-budget=1500 --dump-dom";
    let mut command = Command::new("chromium");
    command.args(flags.split_whitespace());
    if rustix::process::geteuid().is_root() {
        command.arg("--no-sandbox");
    }
    command.arg(format!("--user-data-dir={}", profile_directory.get_root().display())).arg(url);
    let (_, dom, _) = decode_output(command.output().expect("scripts/test installs chromium"));
    dom
}

#[test]
#[ignore = "needs chromium"]
fn status_page_renders_charts_and_escapes_user_agent() {
    let (gateway, _) = start_gateway_with_traffic();
    let dom = render_page(&format!("http://{}/", gateway.get_admin_address()));
    assert!(dom.contains("&lt;img src=x") && !dom.contains("<img"), "{dom}");
    assert!(dom.contains("<svg") && dom.contains(">secrets<"), "{dom}");
}
