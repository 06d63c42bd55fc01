//! The waiting page, the wake pass and CORS in a real browser.

use std::io::{BufRead, Read};

use crate::fixture::*;

/// Part of every response of `function.py`.
const FUNCTION_TEXT: &str = "\"pid\"";
const TARGET: &str = "/wiki/page?query=a%20b#section";

fn build_url(gateway: &Gateway, target: &str) -> String {
    format!("http://app.test:{}{target}", gateway.address.port())
}

/// A function under a stripped path route, which takes `boot_seconds` to start.
fn start_gateway(boot_seconds: u32, function_config: &str) -> Gateway {
    let config = format!("routes = '/wiki'\nstrip_prefix = true\n{function_config}");
    Gateway::start(&build_function_config(
        "app",
        &format!("BOOT_TAKES = '{boot_seconds}'"),
        &config,
    ))
}

#[track_caller]
fn assert_reaches_function(browser: &Browser, url: &str) {
    let page = browser.wait_for_text(FUNCTION_TEXT);
    assert_eq!(browser.get_url(), url);
    assert!(!page.contains("wakegate_pass"), "{page}");
}

#[test]
#[ignore = "needs chromedriver"]
fn browser_reaches_the_exact_url_without_a_click() {
    let browser = Browser::start();
    // Only the second host gets `Sec-Fetch-*` headers.
    for host in ["app.test", "127.0.0.1"] {
        let gateway = start_gateway(0, "wake_on = 'browser'");
        let url = build_url(&gateway, TARGET).replace("app.test", host);
        browser.navigate_to(&url);
        assert_reaches_function(&browser, &url);
        assert_eq!(gateway.get_start_count(), 1);
    }
}

#[test]
#[ignore = "needs chromedriver"]
fn click_policy_wakes_only_after_the_button_is_pressed() {
    let gateway = start_gateway(0, "wake_on = 'click'");
    let browser = Browser::start();
    let url = build_url(&gateway, TARGET);
    browser.navigate_to(&url);
    browser.wait_for_text("Wake it up");
    assert_eq!(gateway.get_status()["requests"], 1);
    browser.click_element("button");
    assert_reaches_function(&browser, &url);
}

#[test]
#[ignore = "needs chromedriver"]
fn without_javascript_the_button_leads_to_the_exact_url() {
    let browser = Browser::start_without_javascript();
    for target in [TARGET, "/wiki#top", "//other.test/"] {
        let function =
            build_command_config("BOOT_TAKES = '2'", "wake_on = 'browser'\nwaiting_page = true");
        let gateway = Gateway::start(&function);
        let url = build_url(&gateway, target);
        browser.navigate_to(&url);
        browser.wait_for_text("Wake it up");
        browser.click_element("button");
        assert_reaches_function(&browser, &url);
    }
}

#[test]
#[ignore = "needs chromedriver"]
fn without_cookies_the_page_says_so_and_does_not_loop() {
    let gateway = start_gateway(0, "wake_on = 'browser'");
    let browser = Browser::start_without_cookies();
    browser.navigate_to(&build_url(&gateway, TARGET));
    browser.wait_for_text("Cookies are disabled");
    sleep_for_millis(1500);
    assert_eq!(gateway.get_status()["requests"], 3);
    assert_eq!(gateway.get_start_count(), 0);
}

#[test]
#[ignore = "needs chromedriver"]
fn pass_from_before_a_restart_needs_no_second_click() {
    let directory = TestDirectory::new();
    let config = format!("state_file = 'state'\n{}", build_command_config("", "wake_on = 'click'"));
    let browser = Browser::start();
    let mut first = Gateway::start_in(&directory, &config, |_| {});
    browser.navigate_to(&build_url(&first, "/first"));
    browser.wait_for_text("Wake it up");
    browser.click_element("button");
    browser.wait_for_text(FUNCTION_TEXT);
    assert_eq!(first.terminate(), 0);

    let second = Gateway::start_in(&directory, &config, |_| {});
    browser.navigate_to(&build_url(&second, "/second"));
    browser.wait_for_text("/second");
}

#[test]
#[ignore = "needs chromedriver"]
fn waiting_page_keeps_the_fragment_and_costs_one_token() {
    let rule = "[[rule]]\nname = 'pages'\nmatch = { path = '/page' }\nrate = '1/hour'";
    let gateway = start_gateway(4, &format!("waiting_page = true\n{rule}"));
    let browser = Browser::start();
    let url = build_url(&gateway, TARGET);
    browser.navigate_to(&url);
    assert_reaches_function(&browser, &url);
    assert_eq!(gateway.get("/wiki/page").status, 429);
}

#[test]
#[ignore = "needs chromedriver"]
fn waiting_page_reloads_without_javascript_despite_a_fragment() {
    let gateway = start_gateway(3, "waiting_page = true");
    let browser = Browser::start_without_javascript();
    browser.navigate_to(&build_url(&gateway, TARGET));
    browser.wait_for_text("/page?query=a%20b");
}

/// An upstream that allows any origin, and answers every request with an empty 200.
fn start_cors_upstream() -> std::net::SocketAddr {
    start_fixed_upstream(
        "Access-Control-Allow-Origin: *\r\nAccess-Control-Max-Age: 0\r\n\
         Access-Control-Allow-Headers: authorization, content-type\r\n",
    )
}

/// Sends `request_count` JSON POSTs with a token from another origin, and returns their statuses.
fn post_from_another_origin(gateway: &Gateway, request_count: usize) -> serde_json::Value {
    let browser = Browser::start();
    browser.navigate_to(&format!("http://page.test:{}/", start_echo_upstream().port()));
    browser.wait_for_text("headers");
    browser.run_script(&format!(
        "const headers = {{ 'Content-Type': 'application/json', Authorization: 'Bearer secret' }};
         const statuses = [];
         while (statuses.length < {request_count}) statuses.push((await fetch('{}', {{ method: 'POST', headers }})).status);
         return statuses;",
        build_url(gateway, "/api")
    ))
}

#[test]
#[ignore = "needs chromedriver"]
fn cross_origin_page_can_read_its_429() {
    let function = build_upstream_config(start_cors_upstream(), "");
    let gateway = Gateway::start(&format!("[limits]\nrate_per_min = 2\n{function}"));
    assert_eq!(post_from_another_origin(&gateway, 4), serde_json::json!([200, 200, 429, 429]));
}

#[test]
#[ignore = "needs chromedriver"]
fn cross_origin_request_with_a_token_wakes_a_sleeping_function() {
    let directory = TestDirectory::new();
    directory.write("tokens", "secret");
    let function = build_upstream_config(start_cors_upstream(), "idle_timeout = '1h'");
    let config = format!("{function}[[rule]]\nname = 'keys'\nauth = {{ tokens_file = 'tokens' }}");
    let gateway = Gateway::start_in(&directory, &config, |_| {});
    assert_eq!(post_from_another_origin(&gateway, 2), serde_json::json!([200, 200]));
    assert_eq!(gateway.get_status()["wakes"][0]["method"], "POST");
}

/// Starts a proxy in front of `gateway`, and returns the URL of [`TARGET`] on it. The two functions
/// rewrite each request and each response.
fn start_rewriting_proxy(
    gateway: &Gateway,
    rewrite_request: fn(String) -> String,
    rewrite_response: fn(String) -> String,
) -> String {
    let gateway_address = gateway.address;
    let proxy_address = start_scripted_upstream(move |_, mut downstream| {
        let mut request = String::new();
        while !request.ends_with("\r\n\r\n") {
            if downstream.get_reader().read_line(&mut request).unwrap_or(0) == 0 {
                return;
            }
        }
        if request.starts_with("POST") {
            let body_length = "wakegate_pass=request".len() as u64;
            downstream.get_reader().take(body_length).read_to_string(&mut request).unwrap();
        }
        let mut upstream = Connection::open(gateway_address, 1);
        upstream.write(rewrite_request(request.replace("keep-alive", "close")));
        let mut response = String::new();
        upstream.get_reader().read_to_string(&mut response).unwrap();
        downstream.write(rewrite_response(response));
    });
    format!("http://app.test:{}{TARGET}", proxy_address.port())
}

#[test]
#[ignore = "needs chromedriver"]
fn page_works_if_a_content_security_policy_blocks_its_script() {
    let add_policy = |response: String| {
        response.replacen("\r\n", "\r\nContent-Security-Policy: script-src 'self'\r\n", 1)
    };
    let browser = Browser::start();
    let gateway = start_gateway(0, "wake_on = 'browser'");
    let url = start_rewriting_proxy(&gateway, |request| request, add_policy);
    browser.navigate_to(&url);
    browser.wait_for_text("Wake it up");
    browser.click_element("button");
    assert_reaches_function(&browser, &url);

    let gateway = start_gateway(2, "waiting_page = true");
    browser.navigate_to(&start_rewriting_proxy(&gateway, |request| request, add_policy));
    browser.wait_for_text("Waking up");
    browser.wait_for_text(FUNCTION_TEXT);
}

#[test]
#[ignore = "needs chromedriver"]
fn page_stops_reloading_if_a_cache_removes_the_cookie_from_navigations() {
    let remove_cookie = |request: String| {
        if request.starts_with("GET") { request.replace("Cookie:", "X-Removed:") } else { request }
    };
    let gateway = start_gateway(0, "wake_on = 'browser'");
    let browser = Browser::start();
    browser.navigate_to(&start_rewriting_proxy(&gateway, remove_cookie, |response| response));
    wait_until("four page loads", || gateway.get_status()["functions"][0]["prevented_wakes"] == 4);
    browser.wait_for_text("Wake it up");
    sleep_for_millis(1000);
    assert_eq!(gateway.get_status()["functions"][0]["prevented_wakes"], 4);
}
