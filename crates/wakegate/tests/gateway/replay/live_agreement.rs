//! Replaying the gateway's own access log gives the refusals and wakes of the live gateway.
//!
//! No request is sent near a deadline, so that the outcomes do not depend on the machine's load:
//! rates refill in hours, and each step waits for the state that it causes.

use serde_json::json;

use super::*;

const SHORT_IDLE_TIMEOUT_MS: u64 = 100;
const MAX_BODY_BYTES: usize = 10;
/// Two tokens share a name, and one has none.
const TOKENS: &str = "secret-1 alice\nsecret-2 alice\nsecret-3\n";
const NAVIGATION: &str = "Accept: text/html";

/// A gateway that is sent one request at a time.
struct LiveRun {
    gateway: Gateway,
    request_count: usize,
}

impl LiveRun {
    /// `short` has a short idle timeout. `long` stays awake. `gated` has a waiting page, and starts
    /// only when the file `gate` is created. `down` is an upstream that closes each connection.
    /// `browser` and `click` have that `wake_on`, and a short idle timeout.
    fn start() -> Self {
        let gated_script = format!(
            "until rm gate 2>/dev/null; do sleep 0.02; done; exec {} -S function.py",
            *PYTHON
        );
        let closing_upstream = start_scripted_upstream(|_, connection| drop(connection));
        let short_timeout = format!("idle_timeout = '{SHORT_IDLE_TIMEOUT_MS}ms'\n");
        let config = format!(
            "access_log = 'access'
            [limits]\nrate_per_min = 0\nmax_body_bytes = {MAX_BODY_BYTES}
            [wakes]\nper_client = '3/day'
            {}{}{}{}
            [[function]]\nname = 'gated'\nwaiting_page = true\ncommand = ['sh', '-c', {gated_script:?}]
            [[function]]\nname = 'down'\nupstream = 'http://{closing_upstream}'
            [[rule]]\nname = 'key'\nmatch.path = '/key'\nrate = '2/day'\nkey = 'header:X-Api-Key'
            [[rule]]\nname = 'trial'\nmatch.path = '/key'\nrate = '1/day'\ndry_run = true
            [[rule]]\nname = 'probes'\nmatch.user_agent = 'probe'\nwake = false
            [[rule]]\nname = 'secrets'\nmatch.path = '/.env'\ndeny = true
            [[rule]]\nname = 'api'\nmatch.path = '/api'\nauth.tokens_file = 'tokens'\nrate = '1/day'\nkey = 'token'
            [[rule]]\nname = 'hook'\nmatch.headers.X-Hook = 'secret-hook'\nwake = true
            [[rule]]\nname = 'files'\nmatch = {{ path_glob = '**/*.php', headers.X-Hook = false }}\ndeny = true
            [[rule]]\nname = 'page'\nmatch.path = '/page'\nrate = '1/day'",
            build_function_config("short", "", &short_timeout),
            build_function_config("browser", "", &format!("{short_timeout}wake_on = 'browser'")),
            build_function_config("click", "", &format!("{short_timeout}wake_on = 'click'")),
            build_function_config("long", "", ""),
        );
        let directory = TestDirectory::new();
        directory.write("tokens", TOKENS);
        Self { gateway: Gateway::start_in(&directory, &config, |_| {}), request_count: 0 }
    }

    /// Sends a request from 127.0.0.`client`, waits for its log line, and returns its status.
    fn send_request(&mut self, client: u8, path: &str, headers: &[&str], body: &str) -> u16 {
        let method = if body.is_empty() { "GET" } else { "POST" };
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        let request =
            format!("{method} /function/{path} HTTP/1.1\r\nHost: app.test\r\n{headers}\r\n{body}");
        self.send_bytes(client, &request).status
    }

    /// Sends `request` unchanged from 127.0.0.`client`, and waits for its log line.
    fn send_bytes(&mut self, client: u8, request: &str) -> TestResponse {
        let mut connection = self.gateway.connect_as(client);
        // One write, because the gateway may close the connection as soon as it refuses.
        connection.write(request);
        let response = connection.read_response();
        self.request_count += 1;
        wait_until("the access log line", || {
            self.gateway.read("access").matches('\n').count() == self.request_count
        });
        response
    }

    /// Presses the button on the waiting page of `function`, and returns the `Cookie` header line.
    fn obtain_pass(&mut self, client: u8, function: &str) -> String {
        let request = format!(
            "POST /function/{function}/page HTTP/1.1\r\nHost: app.test\r\nContent-Length: 21\r\n\
             Content-Type: application/x-www-form-urlencoded\r\n\r\nwakegate_pass=request"
        );
        let response = self.send_bytes(client, &request);
        format!("Cookie: {}", response.get_header("set-cookie").unwrap().split(';').next().unwrap())
    }

    /// Sends a request whose outcome depends on a pass, a token or a header condition.
    fn send_random_policy_request(&mut self, rng: &mut fastrand::Rng) {
        let client = rng.u8(10..16);
        let function = rng.choice(["browser", "click"]).unwrap();
        let path =
            rng.choice(["", "/page", "/page", "/api", "/api", "/api", "/a.php", "/key"]).unwrap();
        let mut headers = match rng.u8(..8) {
            0 | 1 => vec![self.obtain_pass(client, rng.choice(["browser", "click"]).unwrap())],
            2 => vec![format!(
                "X-Hook: {}",
                rng.choice(["secret-hook", "a, secret-hook", "b"]).unwrap()
            )],
            3 => ["Authorization: a", "Authorization: b", "X-Api-Key: a", "X-Api-Key: b"]
                .map(String::from)
                .into(),
            4 => Vec::new(),
            _ => vec![format!("Authorization: Bearer secret-{}", rng.u8(..4))],
        };
        if rng.bool() {
            headers.push(NAVIGATION.into());
        }
        let mut method = rng.choice(["GET", "GET", "GET", "GET", "OPTIONS", "-", "G@T"]).unwrap();
        if method == "OPTIONS" {
            headers.push("Origin: https://a.test\r\nAccess-Control-Request-Method: PUT".into());
        } else if method == "-" && path != "/api" {
            method = "GET";
        }
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        let request = format!(
            "{method} /function/{function}{path} HTTP/1.1\r\nHost: app.test\r\n{headers}\r\n"
        );
        if !matches!(self.send_bytes(client, &request).status, 400..=403 | 429 | 503) {
            self.wait_until_asleep(function);
        }
    }

    /// Waits until `function` is asleep, both live and on the log's clock.
    fn wait_until_asleep(&self, function: &str) {
        self.gateway.wait_for_state(function, "asleep");
        // The log's times are taken slightly after the scheduler's, so its deadlines are later.
        sleep_for_millis(SHORT_IDLE_TIMEOUT_MS);
    }

    /// Makes `function` exit during a request, if the request is admitted.
    fn crash_function(&mut self, client: u8, function: &str) {
        let headers = ["Content-Length: 1"];
        if self.send_request(client, &format!("{function}/crash"), &headers, "x") == 502 {
            self.wait_until_asleep(function);
        }
    }

    /// Starts `gated` with a navigation that gets the waiting page, probes it during and after the
    /// start, and crashes it.
    fn wake_through_waiting_page(&mut self, client: u8) {
        if self.send_request(client, "gated", &[NAVIGATION], "") == 429 {
            return;
        }
        assert_eq!(self.send_request(client, "gated", &["User-Agent: probe"], ""), 503);
        self.gateway.write("gate", "");
        self.gateway.wait_for_state("gated", "awake");
        assert_eq!(self.send_request(client, "gated", &["User-Agent: probe"], ""), 200);
        self.crash_function(client, "gated");
    }

    fn send_random_request(&mut self, rng: &mut fastrand::Rng) {
        let client = rng.u8(2..5);
        let function = rng.choice(["short", "long", "long", "long", "down", "missing"]).unwrap();
        let path = rng.choice(["", "", "/key", "/key", "/.env", "/../a"]).unwrap();
        let key_name = rng.choice(["X-Api-Key", "X_Api_Key"]).unwrap();
        let key = format!("{key_name}: {}", rng.u8(..3));
        let user_agent =
            rng.choice(["User-Agent: probe", "User-Agent: a", "User-Agent: b"]).unwrap();
        let size = rng.usize(1..MAX_BODY_BYTES + 5);
        let data = "x".repeat(size);
        let (framing, body) = if rng.bool() {
            (format!("Content-Length: {size}"), data)
        } else {
            ("Transfer-Encoding: chunked".into(), format!("{size:x}\r\n{data}\r\n0\r\n\r\n"))
        };
        self.send_request(
            client,
            &format!("{function}{path}"),
            &[&key, user_agent, &framing],
            &body,
        );
        if function == "short" {
            self.wait_until_asleep("short");
        }
    }

    /// Asserts that the replay of the access log matches the live status, and returns the report.
    fn assert_replay_matches(mut self) -> Value {
        let live = self.gateway.get_status();
        self.gateway.terminate();
        let log = self.gateway.read("access");
        assert!(!log.contains("secret-"), "{log}");
        // The replay has no tokens file.
        let report = replay_log(&self.gateway.read(&self.gateway.get_config_file_name()), &log);
        assert_eq!(report["is_estimate"], false);
        assert!(!report["notes"].to_string().contains("assumed"), "{}", report["notes"]);
        for key in ["refusals", "most_refused", "requests", "admitted", "refused"] {
            assert_eq!(report[key], live[key], "{key}\n{log}");
        }
        for function in report["functions"].as_array().unwrap() {
            let name = function["name"].as_str().unwrap();
            let live_function = find_by_name(&live["functions"], name);
            for key in ["requests", "wakes", "prevented_wakes"] {
                assert_eq!(function[key], live_function[key], "{key} of {name}\n{log}");
            }
        }
        report
    }
}

#[test]
fn replay_of_random_traffic_matches_the_live_gateway() {
    let reports = run_in_parallel(3, |seed| {
        let mut rng = fastrand::Rng::with_seed(seed as u64);
        let mut run = LiveRun::start();
        for _ in 0..2 {
            for _ in 0..30 {
                run.send_random_request(&mut rng);
                run.send_random_policy_request(&mut rng);
            }
            run.crash_function(rng.u8(2..7), "long");
            run.wake_through_waiting_page(rng.u8(2..7));
        }
        run.assert_replay_matches()
    });
    let refusals: String = reports.iter().map(|report| report["refusals"].to_string()).collect();
    for reason in [
        "rate-limited",
        "wake-budget",
        "asleep",
        "forbidden",
        "body-too-large",
        "bad-gateway",
        "bad-request",
        "not-found",
        "unauthorized",
    ] {
        assert!(refusals.contains(reason), "the traffic caused no {reason}: {refusals}");
    }
}

#[test]
fn both_spellings_of_a_key_header_share_a_bucket() {
    let mut run = LiveRun::start();
    let statuses = [(2, "X-Api-Key: a"), (3, "X_Api_Key: a"), (4, "X_Api_Key: a")]
        .map(|(client, header)| run.send_request(client, "long/key", &[header], ""));
    assert_eq!(statuses, [200, 200, 429]);
    run.assert_replay_matches();
}

#[test]
fn tokens_with_one_name_have_separate_buckets() {
    let mut run = LiveRun::start();
    let statuses = [1, 2, 2, 4].map(|index| {
        run.send_request(2, "long/api", &[&format!("Authorization: Bearer secret-{index}")], "")
    });
    assert_eq!(statuses, [200, 200, 429, 401]);
    let (_, status_text, _) = TestDirectory::new()
        .run_wakegate(&format!("status --admin {}", run.gateway.get_admin_address()));
    assert_eq!(status_text.matches("[alice] 127.0.0.2").count(), 2, "{status_text}");
    assert!(status_text.contains("PREVENTED"), "{status_text}");
    assert_eq!(run.assert_replay_matches()["last_wakes"][0]["token"], "alice");
}

#[test]
fn obtaining_a_pass_and_reloading_costs_one_token() {
    let mut run = LiveRun::start();
    assert_eq!(run.send_request(2, "click/page", &[NAVIGATION], ""), 503);
    let cookie = run.obtain_pass(2, "click");
    assert_eq!(run.send_request(2, "click/page", &[NAVIGATION, &cookie], ""), 200);
    assert_eq!(run.send_request(2, "click/page", &[NAVIGATION, &cookie], ""), 429);
    assert_eq!(run.assert_replay_matches()["prevented_wakes"], 1);
}

#[test]
fn reloads_during_a_start_cost_one_token() {
    let mut run = LiveRun::start();
    for _ in 0..2 {
        assert_eq!(run.send_request(2, "gated/page", &[NAVIGATION], ""), 503);
    }
    run.gateway.write("gate", "");
    run.gateway.wait_for_state("gated", "awake");
    assert_eq!(run.send_request(2, "gated/page", &[NAVIGATION], ""), 200);
    assert_eq!(run.send_request(2, "gated/page", &[NAVIGATION], ""), 429);
    run.assert_replay_matches();
}

#[test]
fn unparsable_request_is_a_bad_request() {
    let mut run = LiveRun::start();
    assert_eq!(run.send_bytes(2, "G@T / HTTP/1.1\r\n\r\n").status, 400);
    assert_eq!(run.assert_replay_matches()["refusals"][0]["reason"], "bad-request");
}

#[test]
fn request_after_a_crash_wakes_the_function_again() {
    let mut run = LiveRun::start();
    run.crash_function(2, "long");
    assert_eq!(run.send_request(2, "long", &["User-Agent: probe"], ""), 503);
    assert_eq!(run.send_request(2, "long", &[], ""), 200);
    assert_eq!(run.assert_replay_matches()["wakes"], 2);
}

#[test]
fn start_that_outlasts_the_waiting_page_keeps_its_duration() {
    let mut run = LiveRun::start();
    run.wake_through_waiting_page(2);
    assert_eq!(run.assert_replay_matches()["wakes"], 1);
}

#[test]
fn failed_start_is_not_a_wake() {
    let mut run = LiveRun::start();
    run.gateway.write("fail", "");
    assert_eq!(run.send_request(2, "long", &[], ""), 503);
    assert_eq!(run.assert_replay_matches()["wakes"], 0);
}

/// Builds an access log line `offset_secs` after 10:00:00 UTC, with only the fields of version
/// 0.1.0 and `extra_fields`.
pub(super) fn build_native_line(offset_secs: i64, extra_fields: Value) -> String {
    let mut line = json!({
        "time": jiff::Timestamp::from_second(1_431_856_800 + offset_secs).unwrap(),
        "request_id": "1", "client": "192.0.2.1", "method": "GET", "host": "app.test", "path": "/",
        "user_agent": "", "function": "app", "status": 200, "refusal": null, "rule": null,
        "request_bytes": 0, "response_bytes": 0, "duration_ms": 1.0,
    });
    line.as_object_mut().unwrap().extend(extra_fields.as_object().unwrap().clone());
    format!("{line}\n")
}

#[test]
fn only_requests_that_count_as_activity_restart_the_idle_timeout() {
    let oversized = |status| json!({ "status": status, "refusal": "body-too-large", "chunked": true, "request_bytes": 1 << 30 });
    for (fields, expected_wakes) in [
        (json!({}), 1),
        (json!({ "status": 504, "refusal": "gateway-timeout" }), 1),
        (json!({ "status": 502, "refusal": "bad-gateway" }), 2),
        (oversized(413), 2),
        (oversized(200), 1),
    ] {
        let log = [(0, json!({})), (200, fields.clone()), (400, json!({}))]
            .map(|(offset_secs, fields)| build_native_line(offset_secs, fields));
        assert_eq!(replay_log(FUNCTION, log.concat())["wakes"], expected_wakes, "{fields}");
    }
}

#[test]
fn request_that_finds_a_crash_triggers_the_restart() {
    let crash = json!({
        "time": "2015-05-17T10:01:40.001Z", "function": "app", "event": "crashed", "duration_ms": 0,
    });
    let restart =
        json!({ "found_crash": true, "wake_ms": 500, "duration_ms": 502, "lifecycle": [crash] });
    let log = [(0, json!({})), (100, restart), (200, json!({}))]
        .map(|(offset_secs, fields)| build_native_line(offset_secs, fields));
    let report = replay_log(FUNCTION, log.concat());
    assert_eq!(report["wakes"], 2);
    assert_eq!(report["last_wakes"][0]["time"], "2015-05-17T10:01:40Z");
}
