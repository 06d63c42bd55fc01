//! The wake policy recipes in the manual, with `function.py` in place of each program.

use crate::docs::find_doc_example;
use crate::fixture::*;

/// Starts the recipe whose first line is `# title`. Loopback is a trusted proxy.
fn start_recipe(title: &str) -> Gateway {
    let directory = TestDirectory::new();
    directory.write("tokens.txt", "secret build-server\n");
    let command = format!("command = [{:?}, '-S', 'function.py']", *PYTHON);
    let recipe = find_doc_example("recipes.md", &format!("# {title}"));
    let lines = recipe.lines().filter(|line| !line.starts_with("dir ="));
    let lines: Vec<_> =
        lines.map(|line| if line.starts_with("command =") { &command } else { line }).collect();
    let config = format!("clients.trusted_proxies = '127.0.0.1'\n{}", lines.join("\n"));
    Gateway::start_in(&directory, &config, |_| {})
}

#[test]
fn private_app_wakes_for_sign_on_callbacks_and_sync_clients() {
    const HOST: &str = "Host: app.example.com";
    for (request_line, header) in [
        ("POST /auth/callback", "Accept: */*"),
        ("GET /sync/a", "Authorization: x"),
        ("OPTIONS /sync/a", "Access-Control-Request-Method: PUT"),
    ] {
        let gateway = start_recipe("A private web app");
        for path in ["/", "/sync/a", "/.env"] {
            assert_eq!(gateway.send_request(&format!("GET {path}"), &[HOST]).status, 503);
        }
        assert_eq!(gateway.get_start_count(), 0);
        // `function.py` does not implement `OPTIONS`.
        let expected = if request_line.starts_with("OPTIONS") { 501 } else { 200 };
        assert_eq!(gateway.send_request(request_line, &[HOST, header]).status, expected);
    }
}

#[test]
fn public_site_wakes_for_the_search_engine_within_its_budget() {
    let gateway = start_recipe("A public site");
    assert_eq!(gateway.send_request("GET /", &["User-Agent: Googlebot"]).status, 503);
    for path in ["/.env.production", "/wp-login.php", "/a/.git/config"] {
        assert_eq!(gateway.get(path).status, 403, "{path}");
    }
    assert!(gateway.get("/robots.txt").get_text().contains("Allow: /"));
    assert_eq!(gateway.get_start_count(), 0);

    let crawler = ["User-Agent: Googlebot/2.1", "X-Forwarded-For: 192.0.2.7"];
    let statuses = gateway.collect_status_codes(1, "GET /", &crawler, 101);
    assert_eq!(statuses, [[200; 100].as_slice(), &[429]].concat());
}

#[test]
fn model_wakes_only_for_a_valid_key() {
    let gateway = start_recipe("A model behind API keys");
    assert_eq!(gateway.send_request("POST /v1/completions", &[]).status, 401);
    assert_eq!(gateway.get("/health").get_text(), "asleep");
    assert_eq!(gateway.get_start_count(), 0);
    assert_eq!(
        gateway.send_request("POST /v1/completions", &["Authorization: Bearer secret"]).status,
        200
    );
}
