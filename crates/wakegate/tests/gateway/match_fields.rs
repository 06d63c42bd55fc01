//! The `match` fields `host`, `path_glob`, `not_path`, `headers` and `upgrade`. No spelling of a
//! request may escape a restriction or gain a grant.

use crate::fixture::*;

/// A gateway that denies the requests that `conditions` match.
fn start_with_deny_rule(conditions: &str) -> Gateway {
    let rule = format!("[[rule]]\nname = 'rule'\nmatch = {{ {conditions} }}\ndeny = true");
    Gateway::start(&build_upstream_config(start_echo_upstream(), &rule))
}

/// A sleeping function that only the requests that `conditions` match can wake.
fn start_with_wake_rule(conditions: &str) -> Gateway {
    let rule = format!("[[rule]]\nname = 'rule'\nmatch = {{ {conditions} }}\nwake = true");
    let function_config = format!("idle_timeout = '1h'\nwake_on = 'browser'\n{rule}");
    Gateway::start(&build_upstream_config(start_echo_upstream(), &function_config))
}

#[track_caller]
fn assert_path_statuses(gateway: &Gateway, paths: &[&str], expected: u16) {
    for path in paths {
        assert_eq!(gateway.get(path).status, expected, "{path}");
    }
}

#[track_caller]
fn assert_header_statuses(gateway: &Gateway, header_sets: &[&[&str]], expected: u16) {
    for headers in header_sets {
        assert_eq!(gateway.send_request("GET /", headers).status, expected, "{headers:?}");
    }
}

fn check_config(config: &str) -> String {
    let directory = TestDirectory::new();
    directory.write("w.toml", config);
    let (_, _, errors) = directory.run_wakegate("check -c w.toml");
    errors
}

#[test]
fn restricting_glob_matches_every_spelling() {
    let gateway = start_with_deny_rule("path_glob = ['**/*.php', '**/.env*', '/']");
    let denied =
        ["/", "//", "/a.php", "/x/A.PHP/y", "/a%2ephp;x", "/x%2F.env.production", "/%0a/.env."];
    assert_path_statuses(&gateway, &denied, 403);
    assert_path_statuses(&gateway, &["/a;b.php/x", "/a;b.PHP"], 403);
    assert_path_statuses(&gateway, &["/a", "/a.phpx", "/php/a.env"], 200);
}

#[test]
fn not_path_exempts_only_an_unambiguous_path() {
    let gateway = start_with_deny_rule("not_path = '/health'");
    assert_path_statuses(&gateway, &["/health", "/health/", "/health/live", "/%68ealth"], 200);
    assert_path_statuses(&gateway, &["/health/100%25.txt"], 200);
    assert_path_statuses(&gateway, &["/health/%252e%252e/a", "/health/%%32%65%%32%65/a"], 403);
    let denied =
        ["/", "/healthy", "/HEALTH", "//health/admin", "/health;x", "/health/%2Fx", "/health/a\\b"];
    assert_path_statuses(&gateway, &denied, 403);
}

#[test]
fn wake_rule_grants_only_an_unambiguous_path() {
    for conditions in ["path = '/hooks'", "path_glob = '/hooks/*'"] {
        let gateway = start_with_wake_rule(conditions);
        assert_path_statuses(
            &gateway,
            &["/HOOKS/a", "//hooks/a", "/hooks/a;b", "/hooks/a%2fb", "//x/hooks/a"],
            503,
        );
        assert_path_statuses(&gateway, &["/hooks/a"], 200);
    }
}

#[test]
fn wake_rule_with_not_path_excludes_every_spelling() {
    let gateway = start_with_wake_rule("not_path = '/admin'");
    assert_path_statuses(&gateway, &["/admin", "/ADMIN", "/admin;x", "//x/admin"], 503);
    assert_path_statuses(&gateway, &["/page"], 200);
}

#[test]
fn restricting_header_value_matches_any_line_or_spelling() {
    let gateway = start_with_deny_rule("headers = { X-Mode = ['debug', 'trace'] }");
    let denied: [&[&str]; 4] = [
        &["x-mode: debug"],
        &["X_Mode: trace"],
        &["X-Mode: a", "X-Mode: debug"],
        &["X-Mode: a, debug"],
    ];
    assert_header_statuses(&gateway, &denied, 403);
    assert_header_statuses(&gateway, &[&[], &["X-Mode: debugger"]], 200);
}

#[test]
fn header_that_the_function_may_not_see_counts_as_absent_in_a_restriction() {
    let gateway = start_with_deny_rule("headers = { X-Signature = false }");
    assert_header_statuses(
        &gateway,
        &[&[], &["X_Signature: 1"], &["X-Signature: 1", "Connection: x-signature"]],
        403,
    );
    assert_header_statuses(&gateway, &[&["X-Signature: 1"]], 200);
}

#[test]
fn wake_rule_grants_only_one_exact_header_line() {
    let gateway = start_with_wake_rule("headers = { X-Event = 'push', X-Id = true }");
    let refused: [&[&str]; 4] = [
        &["X-Event: push"],
        &["X_Event: push", "X-Id: 1"],
        &["X-Event: push", "X-Event: other", "X-Id: 1"],
        &["X-Event: push", "X_Id: 1"],
    ];
    assert_header_statuses(&gateway, &refused, 503);
    assert_header_statuses(&gateway, &[&["X-Event: push", "X-Id: 1"]], 200);
}

#[test]
fn host_is_normalized_as_in_routes() {
    let gateway = start_with_wake_rule("host = 'Hooks.Test'");
    assert_header_statuses(&gateway, &[&["Host: other.test"]], 503);
    assert_header_statuses(&gateway, &[&["Host: HOOKS.test.:8080"]], 200);
}

#[test]
fn deny_rule_that_another_host_bypasses_is_an_error() {
    let rule = "[[rule]]\nname = 'rule'\nmatch = { host = 'a.test', path = '/admin' }\ndeny = true";
    for routes in
        ["routes = ['a.test', 'b.test']", "routes = '/'", "routes = 'a.test'\ninvoke = true"]
    {
        let errors = check_config(&(build_function_config("app", "", routes) + rule));
        assert!(
            errors.contains("match.host") && errors.contains("also reachable"),
            "{routes}: {errors}"
        );
    }
    let functions =
        build_function_config("a", "", "routes = 'a.test'") + &build_command_config("", "");
    assert_eq!(check_config(&(functions + rule)), "");
}

#[test]
fn unanchored_glob_is_an_error() {
    let rule = "[[rule]]\nname = 'rule'\nmatch = { path_glob = '*.php' }\ndeny = true";
    assert!(check_config(&build_command_config("", rule)).contains("starts with / or **/"));
}

#[test]
fn idle_websocket_under_a_no_wake_rule_does_not_keep_the_function_awake() {
    let rule = "[[rule]]\nname = 'sockets'\nmatch = { upgrade = true }\nwake = false";
    let gateway = Gateway::start(&build_command_config(
        "",
        &format!("idle_timeout = '2s'\nstop_grace = '1s'\n{rule}"),
    ));
    assert_eq!(gateway.connect().request_upgrade().status, 503);
    assert_eq!(gateway.get("/").status, 200);
    let mut tunnel = gateway.connect();
    assert_eq!(tunnel.request_upgrade().status, 101);
    gateway.wait_for_state("app", "asleep");
}

#[test]
fn upgrade_header_does_not_bypass_a_rule_for_other_requests() {
    const UPGRADE: [&str; 2] = ["Connection: upgrade", "Upgrade: echo"];
    let rule = "[[rule]]\nname = 'rule'\nmatch = { upgrade = false }\ndeny = true";
    let gateway = Gateway::start(&build_command_config("", rule));
    assert_eq!(gateway.send_request("DELETE /", &UPGRADE).status, 403);
    assert_eq!(gateway.connect().send_request("GET /", &UPGRADE, b"body").status, 403);
    assert_eq!(gateway.get_start_count(), 0);
    assert_eq!(gateway.connect().request_upgrade().status, 101);

    let http2_config = format!("protocol = 'http2'\n{rule}");
    let gateway =
        Gateway::start(&build_upstream_config(start_http2_echo_upstream(), &http2_config));
    assert_eq!(gateway.connect().request_upgrade().status, 403);
}

#[test]
fn declined_upgrade_does_not_return_content_that_a_rule_protects() {
    let upstream = start_fixed_upstream("");
    for action in ["deny = true", "auth = { tokens_file = 'tokens' }"] {
        let rule = format!("[[rule]]\nname = 'rule'\nmatch = {{ upgrade = false }}\n{action}");
        let gateway = Gateway::start(&build_upstream_config(upstream, &rule));
        let response = gateway.connect().request_upgrade();
        assert_eq!(response.status, 403, "{action}");
        assert_eq!(response.parse_json()["rule"], "rule");
    }
}

#[test]
fn glob_with_an_empty_alternative_matches_without_it() {
    let gateway = start_with_deny_rule("path_glob = '/admin{,.php}'");
    assert_path_statuses(&gateway, &["/admin", "/admin.php"], 403);
}

#[test]
fn glob_that_no_decoded_path_matches_is_an_error() {
    for glob in ["/my%20files/**", "/a//b"] {
        let rule = format!("[[rule]]\nname = 'r'\nmatch = {{ path_glob = '{glob}' }}\ndeny = true");
        assert!(check_config(&build_command_config("", &rule)).contains("decoded path"), "{glob}");
    }
}

#[test]
fn path_field_that_repeats_a_stripped_prefix_gets_a_warning() {
    let function = build_function_config("app", "", "routes = '/wiki'\nstrip_prefix = true");
    for field in ["path_glob = '/wiki/admin/**'", "not_path = '/wiki/public'"] {
        let config = format!("{function}[[rule]]\nname = 'r'\nmatch = {{ {field} }}\ndeny = true");
        assert!(check_config(&config).contains("omit that prefix"), "{field}");
    }
}
