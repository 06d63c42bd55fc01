//! The subcommands, their exit codes and their diagnostics. The validation rules have unit tests.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use crate::fixture::*;

const FUNCTION: &str =
    "[[function]]\nname = 'shop'\nroutes = '/shop'\nupstream = 'http://127.0.0.1:1'\n";

/// Runs `wakegate check` on `config`. Returns the exit code, stdout and stderr.
fn run_check(config: impl AsRef<[u8]>) -> (i32, String, String) {
    let directory = TestDirectory::new();
    directory.write("w.toml", config);
    directory.run_wakegate("check --config w.toml")
}

#[track_caller]
fn assert_config_errors(config: &str, expected_messages: &[&str]) {
    let (exit_code, _, stderr) = run_check(config);
    assert_eq!(exit_code, 2, "{config}");
    for expected in expected_messages {
        assert!(stderr.contains(expected), "expected {expected:?} in: {stderr}");
    }
}

fn has_status_warning(gateway: &Gateway, text: &str) -> bool {
    let status = gateway.get_status();
    let warnings = status["warnings"].as_array().unwrap();
    warnings.iter().any(|warning| warning.as_str().unwrap().contains(text))
}

#[test]
fn check_reports_all_errors_with_file_line_key_and_suggestion() {
    let config = format!(
        "workers = 0\n[limits]\nrate_per_mim = 1\nkey = 'ip'\n[timeouts]\nheader = 10\n{FUNCTION}"
    );
    let expected_messages = [
        "w.toml:1: workers must be in 1..=1024, got 0",
        "w.toml:3: limits.rate_per_mim: unknown key. Did you mean `rate_per_min`?",
        "max_body_bytes, max_in_flight",
        r#"w.toml:4: limits.key: expected "clientIP" or "function", got "ip""#,
        "w.toml:6: timeouts.header: expected a duration",
    ];
    assert_config_errors(&config, &expected_messages);
}

#[test]
fn check_reports_line_of_syntax_error() {
    assert_config_errors("listen = '127.0.0.1:1'\n[limits", &["w.toml:2:"]);
}

#[test]
fn check_prints_limits_routes_and_rules() {
    let (exit_code, stdout, stderr) = run_check(format!(
        "{FUNCTION}limits.rate_per_min = 60
        [[rule]]\nname = 'login'\nmatch.path = '/shop/login'\nrate = '5/min'"
    ));
    assert_eq!((exit_code, stderr.as_str()), (0, ""));
    for expected in [
        "rate: 3000/min per client, burst 10000",
        "function shop rate: 60/min per client, burst 60",
        "route /shop",
        "rule login: path /shop/login -> 5/min per client",
    ] {
        assert!(stdout.contains(expected), "expected {expected:?} in: {stdout}");
    }
}

#[test]
fn check_warns_about_function_key_without_per_client_rule() {
    let config = format!("[limits]\nkey = 'function'\n{FUNCTION}");
    assert!(run_check(&config).2.contains("one client can drain"));
    let (exit_code, _, stderr) = run_check(config + "[[rule]]\nname = 'client'\nrate = '60/min'");
    assert_eq!((exit_code, stderr.as_str()), (0, ""));
}

#[test]
fn check_warns_about_probable_mistakes() {
    let build_rule_config = |condition: &str| {
        format!(
            "{FUNCTION}strip_prefix = true\n[[rule]]\nname = 'r'\ndeny = true\nmatch.{condition}"
        )
    };
    for (config, expected) in [
        (build_rule_config("path = '/shop/admin'"), "after the route `/shop` is stripped"),
        (build_rule_config("methods = 'PSOT'"), "Did you mean `POST`?"),
        (build_rule_config("user_agent = 'bot|spider'"), "literal substring"),
        (format!("listen = '0.0.0.0:1'\n{FUNCTION}"), "the gateway itself"),
        (
            format!("{FUNCTION}limits = {{ rate_per_min = 0, burst = 5 }}"),
            "`limits.burst` has no effect",
        ),
        ("[[function]]\nname = 'a'\ncommand = ['true', '$PORT']".into(), "write {port}"),
        ("[[function]]\nname = 'a'\ncommand = ['no-such-program']".into(), "was not found"),
    ] {
        let (exit_code, _, stderr) = run_check(config);
        assert!(exit_code == 0 && stderr.contains(expected), "expected {expected:?} in: {stderr}");
    }
    assert_eq!(run_check(build_rule_config("methods = ['PURGE', 'PROPFIND']")).2, "");
}

#[test]
fn config_accepts_crlf_bom_blank_lines_and_mixed_case_values() {
    let config = format!(
        "[limits]\nkey = 'clientIP'\nmax_body_bytes = '1MiB'\n{FUNCTION}idle_timeout = '1m'\n"
    );
    let expected = run_check(&config);
    assert_eq!(expected.0, 0);
    for variant in [
        config.replace('\n', "\r\n"),
        format!("\u{feff}{config}"),
        config.replace('\n', "\n\n  \n"),
        config.replace("clientIP", "CLIENTip").replace("MiB", "mib").replace("'1m'", "'1M'"),
    ] {
        assert_eq!(run_check(variant), expected);
    }
}

#[test]
fn utf16_config_is_rejected_with_encoding_error() {
    let utf16: Vec<_> =
        format!("\u{feff}{FUNCTION}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let (exit_code, _, stderr) = run_check(utf16);
    assert!(exit_code == 2 && stderr.contains("UTF-8"), "{stderr}");
}

#[test]
fn flags_override_variables_and_variables_override_file() {
    let directory = TestDirectory::new();
    directory.write(
        "w.toml",
        format!("[limits]\nrate_per_min = 1\nburst = 1\nmax_keys = 1\n{FUNCTION}"),
    );
    let mut command = directory.build_command("check -c w.toml --rate-per-min 3");
    command.envs([("WAKEGATE_LIMITS_RATE_PER_MIN", "2"), ("WAKEGATE_LIMITS_BURST", "2")]);
    let (_, stdout, _) = decode_output(command.output().unwrap());
    assert!(stdout.contains("3/min per client, burst 2, up to 1 keys"), "{stdout}");
}

#[test]
fn rate_or_burst_flag_replaces_both_defaults() {
    let directory = TestDirectory::new();
    directory.write("w.toml", FUNCTION);
    for (flag, expected) in [
        ("--rate-per-min 60", "rate: 60/min per client, burst 60,"),
        ("--burst 5", "rate: 1200/min per client, burst 5,"),
    ] {
        let (_, stdout, _) = directory.run_wakegate(&format!("check -c w.toml {flag}"));
        assert!(stdout.starts_with(expected), "{stdout}");
    }
}

#[test]
fn misspelled_limit_variable_is_rejected() {
    let directory = TestDirectory::new();
    let output = directory.build_command("schema").env("WAKEGATE_LIMITS_MAXKEYS", "1").output();
    let (exit_code, _, stderr) = decode_output(output.unwrap());
    assert_eq!(exit_code, 2);
    assert!(stderr.contains("Did you mean `WAKEGATE_LIMITS_MAX_KEYS`?"), "{stderr}");
}

#[test]
fn startup_errors_print_one_line_and_set_exit_code() {
    let directory = TestDirectory::new();
    let bound_address = start_echo_upstream();
    for (arguments, expected_exit_code, expected_message) in [
        (
            format!("run --listen {bound_address} -- true"),
            1,
            format!("cannot listen on {bound_address}"),
        ),
        (
            "run --listen 127.0.0.1:0 -- no-such-program".into(),
            2,
            "\"no-such-program\" was not found".into(),
        ),
        ("serve --config absent.toml".into(), 2, "absent.toml".into()),
        (
            format!("status --admin 127.0.0.1:{}", find_free_port()),
            1,
            "cannot get the status".into(),
        ),
    ] {
        let (exit_code, _, stderr) = directory.run_wakegate(&arguments);
        assert_eq!((exit_code, stderr.lines().count()), (expected_exit_code, 1), "{stderr}");
        assert!(stderr.contains(&expected_message), "{stderr}");
    }
}

#[test]
fn missing_program_fails_only_its_function_until_it_is_installed() {
    let gateway = Gateway::start(&format!(
        "{}[[function]]\nname = 'pending'\nroutes = '/pending'\ncommand = ['./server']",
        build_command_config("", "")
    ));
    let warning = "function `pending`: program \"./server\" was not found";
    gateway.wait_for_log(warning);
    assert!(has_status_warning(&gateway, warning));
    assert_eq!(gateway.get("/pending").get_problem_type(), "wake-failed");
    assert_eq!(gateway.get("/").status, 200);

    gateway.write("server", format!("#!/bin/sh\nNAME=pending exec {:?} -S function.py\n", *PYTHON));
    std::fs::set_permissions(gateway.get_path("server"), Permissions::from_mode(0o755)).unwrap();
    assert!(!has_status_warning(&gateway, warning));
    wait_until("a successful wake", || gateway.get("/pending").status == 200);
}

#[test]
fn reload_with_missing_directory_fails_only_its_function_until_it_is_created() {
    let gateway = Gateway::start(&build_function_config("old", "", "routes = '/old'"));
    let pending_function =
        build_function_config("pending", "", "routes = '/pending'\ndir = 'site'");
    gateway.reload(&(build_command_config("", "") + &pending_function));
    let warning = "function `pending`: directory";
    gateway.wait_for_log(warning);
    assert!(has_status_warning(&gateway, warning));
    assert_eq!(gateway.get("/pending").get_problem_type(), "wake-failed");
    assert_eq!(gateway.get("/").status, 200);

    std::fs::create_dir(gateway.get_path("site")).unwrap();
    gateway.write("site/function.py", gateway.read("function.py"));
    assert!(!has_status_warning(&gateway, warning));
    wait_until("a successful wake", || gateway.get("/pending").status == 200);
}

#[test]
fn relative_paths_are_resolved_against_config_directory() {
    let config_directory = TestDirectory::new();
    let working_directory = TestDirectory::new();
    let settings =
        "listen = '127.0.0.1:0'\naccess_log = 'access.jsonl'\nadmin.listen = '127.0.0.1:0'";
    config_directory.write("w.toml", format!("{settings}{}", build_command_config("", "")));
    let arguments = format!("serve -c {}", config_directory.get_path("w.toml").display());
    let command = working_directory.build_command(&arguments);
    let gateway = Gateway::launch(&config_directory, "serve".into(), command);
    assert_eq!(gateway.get("/").status, 200);
    assert_eq!(config_directory.get_start_count(), 1);
    assert_eq!(working_directory.get_start_count(), 0);
    assert!(config_directory.get_path("access.jsonl").exists());
}

#[test]
fn run_applies_rate_limit_and_exemption_to_upstream() {
    let directory = TestDirectory::new();
    let upstream = start_echo_upstream();
    let command = directory.build_command(&format!(
        "run --listen 127.0.0.1:0 --admin 127.0.0.1:0 --rate-per-min 1 --exempt 127.0.0.3 \
         --upstream http://{upstream}"
    ));
    let gateway = Gateway::launch(&directory, "run".into(), command);
    assert_eq!(gateway.collect_status_codes(2, "GET /a", &[], 2), [200, 429]);
    assert_eq!(gateway.collect_status_codes(3, "GET /a", &[], 2), [200, 200]);
}
