//! `wake_on`, `auth` and `match.headers` for logs that do not show passes or headers.

use serde_json::json;

use super::live_agreement::build_native_line;
use super::*;

const FIREFOX: &str = "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0";
const CRAWLER: &str = "Mozilla/5.0 (compatible; Examplebot/2.1)";
const PAGE_URL: &str = "https://app.test/page?a=b";

fn build_policy_config(wake_on: &str) -> String {
    format!("{FUNCTION}wake_on = '{wake_on}'\n")
}

/// Builds a combined line for `path`. An empty `referrer` is absent.
fn build_visit_line(
    client_index: u32,
    offset_secs: u32,
    user_agent: &str,
    path: &str,
    referrer: &str,
) -> String {
    let line = build_line(client_index, offset_secs, user_agent).replace("/a?b", path);
    line.replacen("\"-\"", &format!("\"{referrer}\""), 1)
}

/// A page from client 1, and its stylesheet from client 2 one second later, as through a CDN.
fn build_page_load(offset_secs: u32, user_agent: &str) -> String {
    build_visit_line(1, offset_secs, user_agent, "/page?a=b", "")
        + &build_visit_line(2, offset_secs + 1, user_agent, "/site.CSS?v=1", PAGE_URL)
}

/// A page load, and then a robot's request every 200 s for an hour.
fn build_mixed_log() -> String {
    let robot_lines = (1..=18).map(|index| build_line(9, index * 200, "robot"));
    build_page_load(0, FIREFOX) + &robot_lines.collect::<String>()
}

fn get_wake_paths(report: &Value) -> Vec<&str> {
    let wakes = report["last_wakes"].as_array().unwrap();
    wakes.iter().rev().map(|wake| wake["path"].as_str().unwrap()).collect()
}

#[test]
fn page_load_wakes_and_robots_neither_wake_nor_count_as_activity() {
    let directory = write_inputs(&build_policy_config("browser"), build_mixed_log());
    let report = run_replay(&directory, "log");
    assert_eq!(get_counts(&report), [20, 0, 3, 17, 1]);
    assert_eq!(get_wake_paths(&report), ["/page"]);
    assert_eq!(report["prevented_wakes"], 17);
    assert_eq!(report["hours_awake"], 301.0 / 3600.0);
    assert_eq!(report["is_estimate"], true);
    assert_has_note(&report, "2 of 20 requests were attributed to browser sessions");
    let (_, text, _) = directory.run_wakegate("replay -c w.toml log");
    assert!(text.contains("0.1 hours awake (estimate)"), "{text}");
}

#[test]
fn incomplete_imitation_of_a_page_load_is_no_session() {
    let cases = [
        ("other user agent", 1001, CRAWLER, "/site.css", PAGE_URL),
        ("late asset", 1031, FIREFOX, "/site.css", PAGE_URL),
        ("earlier asset", 999, FIREFOX, "/site.css", PAGE_URL),
        ("followed link", 1001, FIREFOX, "/next", PAGE_URL),
        ("self-referrer", 1001, FIREFOX, "/site.css", "https://app.test/site.css"),
    ];
    for (name, offset_secs, user_agent, path, referrer) in cases {
        let log = build_page_load(0, "Mozilla/5.0 Other")
            + &build_visit_line(3, 1000, FIREFOX, "/page", "")
            + &build_visit_line(3, offset_secs, user_agent, path, referrer);
        assert_eq!(replay_log(&build_policy_config("browser"), log)["wakes"], 1, "{name}");
    }
}

#[test]
fn session_continues_by_address_and_by_recent_referrer() {
    let log = [
        build_page_load(0, FIREFOX),
        build_visit_line(3, 1000, FIREFOX, "/referred", PAGE_URL),
        build_visit_line(4, 2000, FIREFOX, "/expired-referrer", PAGE_URL),
        build_visit_line(1, 3000, "curl", "/other-user-agent", ""),
        build_visit_line(1, 40_000, FIREFOX, "/same-address", ""),
    ];
    let report = replay_log(&build_policy_config("browser"), log.concat());
    assert_eq!(get_wake_paths(&report), ["/page", "/referred", "/same-address"]);
}

#[test]
fn crawler_that_loads_assets_wakes_under_browser_but_not_under_click() {
    let log = build_page_load(0, CRAWLER)
        + &build_visit_line(1, 1000, CRAWLER, "/without-assets", "")
        + &build_page_load(2000, FIREFOX);
    assert_eq!(replay_log(&build_policy_config("browser"), &log)["wakes"], 2);
    let report = replay_log(&build_policy_config("click"), &log);
    assert_eq!(report["wakes"], 1);
    assert_eq!(report["last_wakes"][0]["user_agent"], FIREFOX);
}

#[test]
fn log_without_page_loads_gives_no_estimate_and_refuses_nothing() {
    let log = build_mixed_log().replace(PAGE_URL, "-");
    for wake_on in ["request", "browser", "click"] {
        let directory = write_inputs(&build_policy_config(wake_on), &log);
        let report = run_replay(&directory, "log --suggest");
        assert_eq!(get_counts(&report), [20, 0, 20, 0, 1], "{wake_on}");
        assert_eq!(report["is_estimate"], false);
        assert_has_note(&report, "there is no estimate for wake_on");
        let policies = report["suggestion"]["wake_policies"].as_array().unwrap();
        assert_eq!(policies.len(), 1, "{wake_on}");
        assert_eq!(policies[0]["wake_on"], "request");
    }
}

#[test]
fn suggestion_compares_request_and_browser_whichever_is_configured() {
    let expected = json!([
        { "wake_on": "request", "wakes": 1, "prevented_wakes": 0, "hours_awake": 1.0, "is_estimate": false },
        { "wake_on": "browser", "wakes": 1, "prevented_wakes": 17, "hours_awake": 301.0 / 3600.0, "is_estimate": true },
    ]);
    for wake_on in ["request", "browser", "click"] {
        let directory = write_inputs(&build_policy_config(wake_on), build_mixed_log());
        let report = run_replay(&directory, "log --suggest");
        assert_eq!(report["suggestion"]["wake_policies"], expected, "{wake_on}");
        assert_eq!(report["is_estimate"], wake_on != "request");
        assert_has_note(&report, "are an estimate");
        let (_, text, _) = directory.run_wakegate("replay -c w.toml log --suggest");
        assert!(text.contains("\"browser\" (estimate)"), "{text}");
    }
}

#[test]
#[ignore = "needs chromium"]
fn html_report_labels_the_estimate() {
    let directory = write_inputs(&build_policy_config("browser"), build_mixed_log());
    run_replay(&directory, "log --suggest --html report.html");
    let url = format!("file://{}", directory.get_path("report.html").display());
    let page = crate::telemetry::render_page(&url);
    for text in [">Hours awake (estimate)<", ">browser (estimate)<"] {
        assert!(page.contains(text), "{text}: {page}");
    }
}

#[test]
fn unknown_token_is_assumed_valid_unless_the_status_was_401() {
    let rule =
        "[[rule]]\nname = 'keys'\nauth.tokens_file = 'missing'\nrate = '1/day'\nkey = 'token'";
    let log = [
        build_line(1, 0, "a").replace(" 200 ", " 401 "),
        build_line(1, 1, "a"),
        build_line(2, 2, "a"),
        build_line(2, 3, "a"),
    ];
    let report = replay_log(&format!("{FUNCTION}{rule}"), log.concat());
    assert_eq!(get_counts(&report), [4, 0, 2, 2, 1]);
    assert_eq!(report["last_wakes"][0]["token"], Value::Null);
    assert_has_note(&report, "4 of 4 lines do not show a rule's token");
}

#[test]
fn unknown_header_condition_holds_only_for_a_wake_grant() {
    let rules =
        "[[rule]]\nname = 'hook'\nmatch = { path = '/a', headers.X-Hook = true }\nwake = true
        [[rule]]\nname = 'block'\nmatch.headers.X-Key = false\ndeny = true";
    let log = build_page_load(0, FIREFOX) + &build_line(3, 1000, "hook");
    let report = replay_log(&(build_policy_config("browser") + rules), log);
    assert_eq!(get_counts(&report), [3, 0, 3, 0, 2]);
    assert_has_note(&report, "3 of 3 lines do not show a rule's match.headers");
}

#[test]
fn own_log_under_request_gives_an_estimate_and_has_no_query_or_foreign_referrer() {
    let mut gateway =
        Gateway::start(&format!("access_log = 'access'\n{}", build_command_config("", "")));
    let user_agent = format!("User-Agent: {FIREFOX}");
    for (path, referrer) in [
        ("/robots.txt", "https://other.test/private"),
        ("/page?private", "https://other.test/"),
        ("/site.css", "https://APP.test:8443/page?private"),
    ] {
        let mut connection = gateway.connect();
        connection.write(format!(
            "GET {path} HTTP/1.1\r\nHost: app.test\r\n{user_agent}\r\nReferer: {referrer}\r\n\r\n"
        ));
        assert_eq!(connection.read_response().status, 200);
    }
    gateway.terminate();
    let log = gateway.read("access");
    assert!(!log.contains("private"), "{log}");
    let report = replay_log(&build_policy_config("browser"), log);
    assert_eq!(get_wake_paths(&report), ["/page"]);
    assert_eq!(report["prevented_wakes"], 1);
    assert_eq!(report["is_estimate"], true);
}

#[test]
fn own_log_under_browser_gives_an_estimate_for_click() {
    let log = [(0, CRAWLER), (1000, FIREFOX)].map(|(offset_secs, user_agent)| {
        let fields = json!({ "pass": true, "pass_kind": "browser", "user_agent": user_agent });
        build_native_line(offset_secs, fields)
    });
    let report = replay_log(&build_policy_config("click"), log.concat());
    assert_eq!(get_counts(&report), [2, 0, 1, 1, 1]);
    assert_eq!(report["is_estimate"], true);
}
