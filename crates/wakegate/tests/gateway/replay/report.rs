//! The content of the report, the suggestions and the HTML page.

use serde_json::json;

use super::*;

/// Builds a Traefik common line that lasts for `duration_ms`.
fn build_timed_line(client_index: u32, offset_secs: u32, duration_ms: u32) -> String {
    let suffix = format!(" 1 \"app@file\" \"http://127.0.0.1:1\" {duration_ms}ms\n");
    build_line(client_index, offset_secs, "-").replace('\n', &suffix)
}

#[test]
fn report_has_refusals_wakes_and_awake_time_and_no_function_starts() {
    let directory = write_inputs(&build_config(), build_sample_lines().concat());
    let report = run_replay(&directory, "log");
    assert_eq!(get_counts(&report), [5, 0, 4, 1, 2]);
    assert!((report["hours_awake"].as_f64().unwrap() - 0.1).abs() < 1e-6);
    assert_eq!(
        report["most_refused"],
        json!([{ "client": "10.0.0.1", "reason": "rate-limited", "count": 1 }])
    );
    assert_eq!(
        report["wake_causes"],
        json!([{ "user_agent": "<b>bot", "path": "/a", "count": 2 }])
    );
    assert_has_note(&report, "max_body_bytes was not evaluated");

    let (_, text, _) = directory.run_wakegate("replay -c w.toml log");
    assert!(text.contains("4 admitted, 1 refused; 2 wakes"), "{text}");
    assert!(!directory.get_path("started").exists());
}

#[test]
fn overlapping_requests_are_limited_by_max_in_flight() {
    let config = format!("{LIMITS}max_in_flight = 1\n{FUNCTION}");
    let report = replay_log(&config, build_timed_line(1, 0, 1500).repeat(2));
    assert_eq!(report["refusals"][0]["reason"], "overloaded");
}

#[test]
fn long_request_logged_at_its_end_is_replayed_at_its_arrival() {
    let log = [
        build_line(2, 2000, "-"),
        build_line(2, 2990, "-"),
        build_timed_line(1, 0, 3_000_000),
        build_line(3, 4000, "-"),
    ];
    let report = replay_log(&build_config(), log.concat());
    assert_eq!(report["wakes"], 2);
    assert_eq!(report["last_wakes"][1]["client"], "10.0.0.1");
    assert_eq!(report["last_wakes"][0]["client"], "10.0.0.3");
}

#[test]
fn suggested_burst_is_the_smallest_that_admits_all_but_one_client_in_a_thousand() {
    let mut log = String::new();
    for client_index in 0..2000 {
        log += &build_line(client_index, client_index, "-").repeat(client_index as usize % 10 + 1);
    }
    log += &build_line(9999, 2000, "flood").repeat(500);
    let report = run_replay(&write_inputs(&build_config(), &log), "log --suggest");
    let suggestion = &report["suggestion"];
    let limits = suggestion["limits"].as_str().unwrap();
    assert!(limits.contains("burst = 10\n"), "{limits}");
    assert_eq!(suggestion["never_refused"], 2000);
    assert_eq!(suggestion["idle_timeouts"][0]["wakes"], 1);

    let count_refused_clients = |limits: &str| {
        replay_log(&format!("{limits}{FUNCTION}"), &log)["most_refused"].as_array().unwrap().len()
    };
    assert_eq!(count_refused_clients(limits), 1);
    assert!(count_refused_clients(&limits.replace("burst = 10", "burst = 9")) > 2);
}

#[test]
fn suggested_max_in_flight_allows_for_the_client_and_function_shares() {
    let two_functions = format!("[[function]]\nname = 'b'\ncommand = ['true']\n{FUNCTION}");
    let one_client = build_timed_line(1, 0, 1000).repeat(40);
    let many_clients: String = (0..40).map(|index| build_timed_line(index, 0, 1000)).collect();
    for functions in [FUNCTION, &two_functions] {
        for log in [&one_client, &many_clients] {
            let log = log.replace("/a?b", "/function/b");
            let report = run_replay(&write_inputs(functions, &log), "log --suggest");
            let limits = report["suggestion"]["limits"].as_str().unwrap();
            assert!(limits.contains("max_in_flight"), "{limits}");
            assert_eq!(replay_log(&format!("{limits}{functions}"), &log)["refused"], 0, "{limits}");
        }
    }
}

#[test]
#[ignore = "needs chromium"]
fn html_report_renders_plots_and_escapes_user_agents() {
    let log = build_sample_lines().concat().replace("<b>bot", "</script><b>bot");
    let directory = write_inputs(&build_config(), log);
    run_replay(&directory, "log --suggest --html report.html");
    let url = format!("file://{}", directory.get_path("report.html").display());
    let page = crate::telemetry::render_page(&url);
    assert!(page.contains("<svg"), "{page}");
    assert!(page.contains("&lt;/script&gt;&lt;b&gt;bot"), "{page}");
    assert!(!page.contains("<b>bot"), "{page}");
}

#[test]
fn html_output_never_overwrites_a_log() {
    let log = build_sample_lines().concat();
    let directory = write_inputs(&build_config(), &log);
    let (exit_code, _, stderr) = directory.run_wakegate("replay -c w.toml --html log log");
    assert_eq!(exit_code, 2, "{stderr}");
    assert_eq!(directory.read("log"), log);
}
