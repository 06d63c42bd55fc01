//! `wake_on`, the wake pass, and the cost of the waiting page.

use crate::fixture::*;

const NAVIGATION: [&str; 2] = ["Accept: text/html", "Sec-Fetch-Mode: navigate"];
const FORM: &str = "Content-Type: application/x-www-form-urlencoded";
const SECRET_FILE: &str = "[wakes]\nsecret_file = 'secret'\n";

fn build_config(wake_on: &str, extra_config: &str) -> String {
    build_command_config("", &format!("wake_on = '{wake_on}'\n{extra_config}"))
}

/// The `Cookie` header line that returns the pass in `response`.
fn get_pass_cookie(response: &TestResponse) -> String {
    format!("Cookie: {}", response.get_header("set-cookie").unwrap().split(';').next().unwrap())
}

fn press_button(gateway: &Gateway, target: &str, headers: &[&str]) -> TestResponse {
    let headers = [&[FORM], headers].concat();
    gateway.connect().send_request(&format!("POST {target}"), &headers, b"wakegate_pass=request")
}

fn obtain_pass(gateway: &Gateway) -> String {
    get_pass_cookie(&press_button(gateway, "/", &[]))
}

fn get_status_with(gateway: &Gateway, header: &str) -> u16 {
    gateway.send_request("GET /", &[header]).status
}

#[test]
fn requests_without_a_pass_wake_nothing_and_get_no_cookie() {
    let gateway =
        Gateway::start(&format!("access_log = 'access'\n{}", build_config("browser", "")));
    let page = gateway.send_request("GET /", &NAVIGATION);
    assert_eq!((page.status, page.get_header("cache-control")), (503, Some("no-store")));
    assert!(page.get_text().contains("<button"));
    for name in ["set-cookie", "location", "refresh"] {
        assert_eq!(page.get_header(name), None);
    }
    let prefetch = [NAVIGATION[0], NAVIGATION[1], "Sec-Purpose: prefetch"];
    assert_eq!(gateway.send_request("GET /", &prefetch).get_problem_type(), "asleep");
    assert_eq!(
        gateway.connect().send_request("POST /", &[FORM], b"a=b").get_problem_type(),
        "asleep"
    );

    assert_eq!(gateway.get_start_count(), 0);
    assert_eq!(gateway.get_status()["functions"][0]["prevented_wakes"], 3);
    let metrics = gateway.send_admin_request("/metrics");
    assert!(metrics.get_text().contains("wakegate_prevented_wakes_total{function=\"app\"} 3"));
    wait_until("the access log", || gateway.read("access").matches("\"pass\":false").count() == 3);
}

#[test]
fn pass_wakes_the_function_and_is_not_forwarded() {
    let gateway = Gateway::start(&build_config("click", ""));
    let response = press_button(&gateway, "/a/b?c=d", &[]);
    assert_eq!((response.status, response.get_header("location")), (303, Some("?c=d")));
    let attributes = "; Max-Age=2592000; Path=/; HttpOnly; SameSite=Lax";
    assert!(response.get_header("set-cookie").unwrap().ends_with(attributes));
    assert_eq!(gateway.get_start_count(), 0);

    let cookie = format!("{}; session=1", get_pass_cookie(&response));
    assert_eq!(
        gateway.send_request("GET /", &[&cookie]).parse_json()["headers"]["cookie"],
        "session=1"
    );
}

#[test]
fn pass_is_secure_only_over_https() {
    let config = format!("clients.trusted_proxies = '127.0.0.1'\n{}", build_config("browser", ""));
    let response = press_button(&Gateway::start(&config), "/", &["X-Forwarded-Proto: https"]);
    assert!(response.get_header("set-cookie").unwrap().ends_with("; Secure"));
}

#[test]
fn form_on_another_site_gets_no_pass() {
    let gateway = Gateway::start(&build_config("click", ""));
    assert_eq!(
        press_button(&gateway, "/", &["Sec-Fetch-Site: cross-site"]).get_header("set-cookie"),
        None
    );
}

#[test]
fn form_of_the_same_length_as_the_marker_is_forwarded_intact() {
    let function =
        build_upstream_config(start_echo_upstream(), "idle_timeout = '1h'\nwake_on = 'browser'");
    let gateway = Gateway::start(&function);
    let content = b"username=twenty-one-b";
    let response =
        gateway.connect().send_request("POST /echo", &[FORM, &obtain_pass(&gateway)], content);
    assert_eq!(response.body, content);
}

/// Posts a form without a declared length, with one chunk for each of `chunks`.
fn post_chunked_form(gateway: &Gateway, headers: &[&str], chunks: &[&str]) -> TestResponse {
    let mut connection = gateway.connect();
    connection.send_head("POST /echo", &[&[FORM, "Transfer-Encoding: chunked"], headers].concat());
    for chunk in chunks {
        connection.write(format!("{:x}\r\n{chunk}\r\n", chunk.len()));
    }
    connection.write("0\r\n\r\n");
    connection.read_response()
}

#[test]
fn chunked_marker_obtains_a_pass_and_other_chunked_forms_are_forwarded_intact() {
    let function =
        build_upstream_config(start_echo_upstream(), "idle_timeout = '1h'\nwake_on = 'browser'");
    let gateway = Gateway::start(&function);
    let cookie = get_pass_cookie(&post_chunked_form(&gateway, &[], &["wakegate_", "pass=install"]));
    let long_value = "x".repeat(50_000);
    let forms: [&[&str]; 4] =
        [&[], &["a=b"], &["wakegate_pass=install", "ed"], &["a=", &long_value, "&b=c"]];
    for chunks in forms {
        let response = post_chunked_form(&gateway, &[&cookie], chunks);
        assert_eq!((response.status, response.get_text()), (200, chunks.concat().as_str()));
    }
}

#[test]
fn invalid_passes_are_the_same_as_none() {
    let gateway = Gateway::start(&build_config("browser", ""));
    let cookie = obtain_pass(&gateway);
    let foreign_cookie = obtain_pass(&Gateway::start(&build_config("browser", "")));
    let fifth = cookie.replace("Cookie: ", &format!("Cookie: {}", "wakegate_pass=x; ".repeat(4)));
    let oversized = format!("{cookie}{}", "A".repeat(30_000));
    for invalid in [
        &foreign_cookie,
        &fifth,
        &oversized,
        &cookie[..cookie.len() - 1],
        "Cookie: wakegate_pass=é",
    ] {
        assert_eq!(get_status_with(&gateway, invalid), 503);
    }
    assert_eq!(gateway.send_request("GET /", &[&cookie, "Host: other.test"]).status, 503);
    assert_eq!(gateway.get_start_count(), 0);

    let fourth = fifth.replacen("wakegate_pass=x; ", "", 1);
    assert_eq!(gateway.send_request("GET /", &[&fourth, "Host: APP.test:81"]).status, 200);
}

#[test]
fn traffic_without_a_pass_is_served_but_does_not_keep_the_function_awake() {
    let gateway = Gateway::start(&build_config("browser", "idle_timeout = '1s'"));
    assert_eq!(get_status_with(&gateway, &obtain_pass(&gateway)), 200);
    wait_until("the function to sleep", || {
        gateway.send_request("GET /", &NAVIGATION).status == 503
    });
    assert_eq!(gateway.get_start_count(), 1);
}

#[test]
fn provisional_pass_wakes_under_browser_but_not_under_click() {
    for (wake_on, expected_status) in [("browser", 200), ("click", 503)] {
        let gateway = Gateway::start(&build_config(wake_on, "idle_timeout = '2s'"));
        assert_eq!(get_status_with(&gateway, &obtain_pass(&gateway)), 200);
        assert_eq!(gateway.get("/").get_header("set-cookie"), None);
        let response = gateway.send_request("GET /", &NAVIGATION);
        assert_eq!(response.get_header("cache-control"), Some("private"));
        assert!(response.get_header("set-cookie").unwrap().contains("Max-Age=86400;"));

        // Longer than the idle timeout.
        let cookie = get_pass_cookie(&response);
        for _ in 0..12 {
            sleep_for_millis(250);
            assert_eq!(get_status_with(&gateway, &cookie), 200);
        }
        assert_eq!(gateway.get_start_count(), 1);
        gateway.wait_for_state("app", "asleep");
        assert_eq!(get_status_with(&gateway, &cookie), expected_status, "{wake_on}");
    }
}

#[test]
fn pass_obtained_without_a_click_does_not_wake_a_click_function() {
    let click_function = build_function_config("model", "", "routes = '/model'\nwake_on = 'click'");
    let gateway = Gateway::start(&(build_config("browser", "") + &click_function));
    assert_eq!(gateway.send_request("GET /model", &[&obtain_pass(&gateway)]).status, 503);
}

#[test]
fn no_wake_rule_overrides_a_pass_and_a_grant() {
    let rules = "[[rule]]\nname = 'grant'\nwake = true\n[[rule]]\nname = 'never'\nwake = false";
    let gateway = Gateway::start(&build_config("browser", rules));
    assert_eq!(
        gateway.send_request("GET /", &[&obtain_pass(&gateway)]).parse_json()["rule"],
        "never"
    );
}

#[test]
fn internal_call_needs_no_pass() {
    let gateway =
        Gateway::start(&format!("internal_listen = '127.0.0.1:0'\n{}", build_config("click", "")));
    let mut connection =
        Connection::open(gateway.get_logged_address("internal calls on http://"), 1);
    assert_eq!(connection.send_request("GET /function/app", &[], b"").status, 200);
}

#[test]
fn nodes_with_one_secret_file_accept_each_others_passes() {
    let config = format!("{SECRET_FILE}{}", build_config("browser", ""));
    let first = Gateway::start(&config);
    let directory = TestDirectory::new();
    directory.write("secret", format!("\u{feff}{}\r\n", first.read("secret").trim()));
    let second = Gateway::start_in(&directory, &config, |_| {});
    assert_eq!(get_status_with(&second, &obtain_pass(&first)), 200);
    assert!(!first.read_log().contains(first.read("secret").trim()));
}

#[test]
fn short_secret_file_is_an_error() {
    let directory = TestDirectory::new();
    directory.write("secret", "short\n");
    directory.write(
        "w.toml",
        format!("listen = '127.0.0.1:0'\n{SECRET_FILE}{}", build_config("browser", "")),
    );
    for command in ["check -c w.toml", "serve -c w.toml"] {
        let (exit_code, _, errors) = directory.run_wakegate(command);
        assert_ne!(exit_code, 0);
        assert!(errors.contains("expected at least 16 bytes, got 5"), "{command}: {errors}");
    }
}

#[test]
fn generated_key_survives_a_reload() {
    let gateway = Gateway::start(&build_config("browser", ""));
    let cookie = obtain_pass(&gateway);
    gateway.reload(&format!("state_file = 'state'\n{}", build_config("browser", "")));
    assert_eq!(get_status_with(&gateway, &cookie), 200);
}

#[test]
#[ignore = "needs redis-server"]
fn nodes_share_a_generated_key_through_a_store_that_starts_late() {
    let port = find_free_port();
    let config = format!("store.url = 'redis://127.0.0.1:{port}'\n{}", build_config("browser", ""));
    let nodes = [Gateway::start(&config), Gateway::start(&config)];
    let _redis = Redis::start_on(port, "");
    for (issuer, verifier) in [(&nodes[0], &nodes[1]), (&nodes[1], &nodes[0])] {
        wait_until("the keys to converge", || {
            get_status_with(verifier, &obtain_pass(issuer)) == 200
        });
    }
    assert_eq!(get_status_with(&Gateway::start(&config), &obtain_pass(&nodes[0])), 200);
}

#[test]
fn pass_is_renewed_after_15_days_and_rejected_after_30() {
    use wakegate::wake_pass::{PassKind, PassSigner, SigningKey};
    let directory = TestDirectory::new();
    let secret = "a key of sufficient length";
    directory.write("secret", secret);
    let gateway = Gateway::start_in(
        &directory,
        &format!("{SECRET_FILE}{}", build_config("click", "")),
        |_| {},
    );
    let signer = PassSigner::new(SigningKey::new(secret.to_owned().into()));
    let send_with_age = |days: u64| {
        let issued_at = std::time::UNIX_EPOCH.elapsed().unwrap()
            - std::time::Duration::from_secs(days * 86_400);
        let pass = signer.sign_pass(PassKind::Click, "app.test", issued_at);
        let response = gateway.send_request("GET /", &[&format!("Cookie: wakegate_pass={pass}")]);
        (response.status, response.get_header("set-cookie").is_some())
    };
    assert_eq!([31, 14, 16].map(send_with_age), [(503, false), (200, false), (200, true)]);
}

#[test]
fn whole_wait_costs_one_token_of_each_bucket() {
    let function =
        build_command_config("BOOT_TAKES = '3'", "wake_on = 'browser'\nwaiting_page = true");
    let gateway = Gateway::start(&format!(
        "[limits]\nrate_per_min = 1\n{function}[[rule]]\nname = 'pages'\nrate = '1/hour'"
    ));
    assert_eq!(gateway.send_request("GET /", &NAVIGATION).status, 503);
    let cookie = obtain_pass(&gateway);
    let reload = || gateway.send_request("GET /", &[NAVIGATION[0], NAVIGATION[1], &cookie]).status;
    assert_eq!([reload(), reload()], [200, 429]);
}

#[test]
fn reloading_the_pass_page_is_rate_limited() {
    let gateway =
        Gateway::start(&format!("[limits]\nrate_per_min = 2\n{}", build_config("browser", "")));
    assert_eq!(gateway.collect_status_codes(1, "GET /", &NAVIGATION, 3), [503, 503, 429]);
}

#[test]
fn flood_of_reloads_during_a_start_gets_no_more_than_the_burst() {
    let function = build_command_config("BOOT_TAKES = '3'", "waiting_page = true");
    let gateway = Gateway::start(&format!("{function}[[rule]]\nname = 'pages'\nrate = '5/hour'"));
    let served_counts = run_in_parallel(12, |_| {
        let mut served_count = 0;
        loop {
            match gateway.send_request("GET /", &NAVIGATION).status {
                200 => served_count += 1,
                429 => return served_count,
                status => assert_eq!(status, 503),
            }
        }
    });
    assert_eq!(served_counts.iter().sum::<u32>(), 5);
}

#[test]
fn page_that_a_wake_rule_grants_sets_a_pass_for_its_later_requests() {
    let rule = "[[rule]]\nname = 'shares'\nmatch = { path = '/share' }\nwake = true";
    let gateway = Gateway::start(&build_config("browser", rule));
    let response = gateway.send_request("GET /share", &NAVIGATION);
    assert!(response.get_header("set-cookie").unwrap().contains("Max-Age=86400;"));
    assert_eq!(gateway.get("/share").get_header("set-cookie"), None);
}
