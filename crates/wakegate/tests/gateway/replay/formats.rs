//! Log formats and client identities, including the output of real servers.

use serde_json::json;

use super::*;

/// Builds a Caddy access line from 192.0.2.1 that ends `offset_secs` after 10:00:00 UTC.
fn build_caddy_line(offset_secs: f64, duration: Value) -> String {
    let line = json!({
        "level": "info", "ts": 1_431_856_800.0 + offset_secs, "logger": "http.log.access",
        "msg": "handled request", "duration": duration, "status": 200,
        "request": { "remote_ip": "192.0.2.1", "method": "GET", "host": "app.test", "uri": "/" },
    });
    format!("{line}\n")
}

#[test]
fn formats_may_be_mixed_in_one_log() {
    let common = r#"192.0.2.1 - jo [17/May/2015:12:00:00 +0200] "GET / HTTP/1.0" 200 -"#;
    let caddy =
        build_caddy_line(1.5, json!(0.5)).replace("\"status", "\"bytes_read\":99999999,\"status");
    let traefik = json!({
        "StartUTC": "2015-05-17T10:00:02Z", "Duration": 1000, "ClientHost": "192.0.2.1",
        "RequestMethod": "GET", "RequestHost": "app.test", "RequestPath": "/",
    });
    let report = replay_log(&build_config(), format!("{common}\n{caddy}{traefik}\n"));
    assert_eq!(get_counts(&report), [3, 0, 1, 2, 1]);
    assert_eq!(report["from"], "2015-05-17T10:00:00Z");
    assert_eq!(report["to"], "2015-05-17T10:00:02Z");
    assert_eq!(report["refusals"][0]["reason"], "rate-limited");
    assert_eq!(report["refusals"][1]["reason"], "body-too-large");
}

#[test]
fn caddy_error_and_debug_lines_are_not_requests() {
    let access = build_caddy_line(1.0, json!(0.5));
    let error = access.replace("http.log.access", "http.log.error");
    let debug = access.replace("http.log.access", "http.handlers.reverse_proxy");
    let report = replay_log(&build_config(), [debug, error, access].concat());
    assert_eq!(get_counts(&report), [1, 2, 1, 0, 1]);
    assert_eq!(report["unreadable"], json!([]));
}

#[test]
fn caddy_nanosecond_durations_are_inferred_with_a_note() {
    let log: String =
        (1..=30).map(|second| build_caddy_line(second.into(), json!(50_000))).collect();
    let report = replay_log(&build_config(), log);
    assert_eq!(report["requests"], 30);
    assert_eq!(report["from"], "2015-05-17T10:00:00.99995Z");
    assert_has_note(&report, "read as nanoseconds");
}

#[test]
fn ambiguous_caddy_duration_needs_a_unit() {
    let log = build_caddy_line(60.0, json!(50_000));
    let error = get_replay_error(&log);
    assert!(error.contains("log:1:") && error.contains("duration_format"), "{error}");
    let report = run_replay(&write_inputs(&build_config(), log), "log --caddy-duration-unit ms");
    assert_eq!(report["from"], "2015-05-17T10:00:10Z");
}

#[test]
fn client_list_is_resolved_through_trusted_proxies() {
    for hops in ["198.51.100.1, 10.0.0.1", "203.0.113.9, 198.51.100.1, 10.0.0.2, 10.0.0.1"] {
        let log = build_line(1, 0, "-").replace("10.0.0.1", hops).repeat(3);
        for header in ["X-Forwarded-For", "Forwarded"] {
            let clients =
                format!("[clients]\ntrusted_proxies = '10.0.0.0/8'\nheader = '{header}'\n");
            let report = replay_log(&(clients + &build_config()), &log);
            assert_eq!(report["most_refused"][0]["client"], "198.51.100.1");
        }
        assert_has_note(&replay_log(&build_config(), &log), "add it to clients.trusted_proxies");
    }
}

#[test]
fn leading_host_address_is_not_the_client() {
    let lines = build_sample_lines();
    let log: String = lines.iter().map(|line| format!("203.0.113.5 {line}")).collect();
    assert_eq!(replay_log(&build_config(), log), replay_log(&build_config(), lines.concat()));
}

#[test]
fn client_host_name_is_limited_and_reported_by_name() {
    let log = build_sample_lines().concat().replace("10.0.0.", "crawler.test-");
    for ipv6_prefix in [32, 128] {
        let config = format!("clients.ipv6_prefix = {ipv6_prefix}\n{}", build_config());
        let report = replay_log(&config, &log);
        assert_eq!(get_counts(&report), [5, 0, 4, 1, 2]);
        assert_eq!(report["most_refused"][0]["client"], "crawler.test-1");
        assert_eq!(report["last_wakes"][0]["client"], "crawler.test-2");
    }
}

#[test]
fn lines_with_no_client_do_not_share_a_bucket() {
    let report =
        replay_log(&build_config(), build_line(1, 0, "-").replace("10.0.0.1", "unix:").repeat(5));
    assert_eq!(get_counts(&report), [5, 0, 5, 0, 1]);
    assert_eq!(report["last_wakes"][0]["client"], "-");
    assert_has_note(&report, "5 of 5 lines have no client");
}

#[test]
fn pattern_reads_a_custom_format() {
    let directory = write_inputs(&build_config(), "1431856802,192.0.2.1,/x,2000\n".repeat(3));
    let pattern = "^(?<end_time>.*),(?<client>.*),(?<path>.*),(?<duration_ms>.*)";
    let report = run_replay(&directory, &format!("log --pattern {pattern}"));
    assert_eq!(get_counts(&report), [3, 0, 2, 1, 1]);
    assert_eq!(report["from"], "2015-05-17T10:00:00Z");

    let (exit_code, _, stderr) = directory.run_wakegate("replay -c w.toml log --pattern (?<ip>.*)");
    assert_eq!(exit_code, 2);
    assert!(stderr.contains("unknown group ip"), "{stderr}");
}

/// Runs `command_line` in `directory`, sends three requests from 127.0.0.2 to `port`, and asserts
/// that replaying the server's file `log` refuses the third.
fn assert_server_log_is_replayed(directory: &TestDirectory, command_line: &str, port: u16) {
    let mut command = std::process::Command::new("sh");
    command.args(["-c", &format!("exec {command_line}")]).current_dir(directory.get_root());
    let _server = Process::start(&mut command);
    let address = ([127, 0, 0, 1], port).into();
    wait_until("the server to listen", || std::net::TcpStream::connect(address).is_ok());
    for _ in 0..3 {
        assert_eq!(Connection::open(address, 2).send_request("GET /a?b", &[], b"").status, 200);
    }
    wait_until("three log lines", || directory.read("log").matches("/a?b").count() == 3);
    let report = run_replay(directory, "log");
    assert_eq!(report["requests"], 3);
    assert_eq!(report["most_refused"][0]["client"], "127.0.0.2");
    assert_eq!(report["last_wakes"][0]["path"], "/a");
}

#[test]
#[ignore = "needs nginx"]
fn nginx_logs_are_replayed() {
    let temporary_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"))
        .concat();
    for format in [
        r#"$remote_addr - $remote_user [$time_local] "$request" $status $body_bytes_sent "$http_referer" "$http_user_agent""#,
        r#"$server_addr $remote_addr - $remote_user [$time_iso8601] "$request" $status $body_bytes_sent"#,
        r#"[$time_local] $upstream_cache_status $upstream_status $status - $request_method $scheme $host "$request_uri" [Client $remote_addr] [Length $body_bytes_sent] [Gzip $gzip_ratio] [Sent-to app] "$http_user_agent" "$http_referer""#,
    ] {
        let directory = write_inputs(&build_config(), "");
        let port = find_free_port();
        let config = format!(
            "daemon off; master_process off; pid pid; events {{}}
            http {{ {temporary_paths} log_format tested '{format}'; access_log log tested;
            server {{ listen 127.0.0.1:{port}; return 200; }} }}"
        );
        directory.write("nginx.conf", config);
        assert_server_log_is_replayed(&directory, "nginx -p . -e stderr -c nginx.conf", port);
    }
}

#[test]
#[ignore = "needs haproxy"]
fn haproxy_logs_are_replayed() {
    for (framing, format) in
        [("rfc3164", "httplog"), ("rfc5424", "httpslog"), ("raw", "httplog clf")]
    {
        let directory = write_inputs(&build_config(), "");
        let port = find_free_port();
        let config = format!(
            "frontend web\n mode http\n timeout client 20s\n log stdout format {framing} local0\n \
             option {format}\n bind 127.0.0.1:{port}\n http-request return status 200\n"
        );
        directory.write("haproxy.cfg", config);
        assert_server_log_is_replayed(&directory, "haproxy -db -f haproxy.cfg >log", port);
    }
}
