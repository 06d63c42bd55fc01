//! What child processes inherit, how their output is logged, and programs that cannot be executed.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Instant;

use crate::fixture::*;

/// The function `app`, which runs the shell command `prologue` and then executes `function.py`.
fn build_shell_config(prologue: &str) -> String {
    let script = format!("{prologue}\nexec {} -S function.py", *PYTHON);
    format!("\n[[function]]\nname = 'app'\nroutes = '/'\ncommand = ['sh', '-c', {script:?}]\n")
}

/// Starts a gateway from a shell that first runs `shell_setup`. Its `command`, `start` and `stop`
/// each run `inspection`; returns the three outputs.
fn inspect_children(shell_setup: &str, inspection: &str) -> [String; 3] {
    let backend = StartStopBackend::new();
    let directory = &backend.directory;
    directory.write("broken", format!("({inspection}) > $0.output"));
    let env = "env.WAKEGATE_EXPLICIT = 'configured'";
    let config = format!(
        "listen = '127.0.0.1:0'\nadmin.listen = '127.0.0.1:0'{}{env}{}",
        build_shell_config(&format!("({inspection}) > command.output"))
            .replace("'app'\nroutes = '/'", "'shell'"),
        backend.build_config(&format!("idle_timeout = '100ms'\n{env}")),
    );
    directory.write("w.toml", config);
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{shell_setup}; exec \"$0\" serve -c w.toml"), PROGRAM]);
    command.current_dir(directory.get_root());
    let gateway = Gateway::launch(directory, "gateway".into(), command);

    assert_eq!(gateway.get("/function/shell").status, 200);
    assert_eq!(gateway.get("/").status, 200);
    wait_until("the stop", || !gateway.get_event_pids("stop").is_empty());
    ["command", "start", "stop"].map(|name| gateway.read(&format!("{name}.output")))
}

#[test]
fn children_inherit_no_gateway_variable_but_get_configured_ones() {
    let setup = "export WAKEGATE_ADMIN_TOKEN=0123456789abcdef0123456789abcdef WAKEGATE_OTHER=1 \
                 WAKEGATE_EXPLICIT=inherited UNRELATED=1";
    for output in inspect_children(setup, "env | grep -E '^(WAKEGATE_|UNRELATED)' | sort") {
        assert_eq!(output, "UNRELATED=1\nWAKEGATE_EXPLICIT=configured\n");
    }
}

#[test]
fn shim_inherits_no_gateway_variable() {
    let config = build_shell_config("cat /proc/$PPID/environ > shim.environ");
    let gateway = Gateway::start_in(&TestDirectory::new(), &config, |command| {
        command.env("WAKEGATE_OTHER", "1");
    });
    assert_eq!(gateway.get("/").status, 200);
    let environment = gateway.read("shim.environ");
    assert!(environment.contains("PORT="));
    assert!(!environment.contains("WAKEGATE_"));
}

#[test]
fn children_get_the_original_descriptor_limit() {
    assert_eq!(inspect_children("ulimit -S -n 300", "ulimit -S -n"), ["300\n"; 3]);
}

/// Wakes the function of `gateway`, which writes output continuously, and checks the log's growth
/// until the gateway has reported dropped output twice.
fn assert_output_is_rate_limited(gateway: &Gateway) {
    let started_at = Instant::now();
    assert_eq!(gateway.get("/").status, 200);
    wait_until("two reports of dropped output", || {
        let log = gateway.read_log();
        let elapsed_seconds = started_at.elapsed().as_secs() as usize;
        let max_bytes = (1 << 20) + elapsed_seconds * (200 << 10);
        assert!(log.len() < max_bytes, "{} bytes logged in {elapsed_seconds} s", log.len());
        log.matches("dropped_lines=").count() >= 2
    });
    assert_eq!(gateway.get("/").status, 200);
}

#[test]
fn flood_of_command_output_is_rate_limited() {
    for flood in ["yes", "yes ''", "cat /dev/zero", "yes $(printf %4000s x)"] {
        assert_output_is_rate_limited(&Gateway::start(&build_shell_config(&format!("{flood} &"))));
    }
}

#[test]
fn flood_of_start_output_is_rate_limited() {
    let backend = StartStopBackend::new();
    // The loop ends when the test's directory is removed.
    backend.directory.write("broken", "while [ -e broken ]; do seq 100000; sleep 0.05; done &");
    assert_output_is_rate_limited(&backend.start_gateway(""));
}

#[test]
fn verbose_boot_log_is_complete() {
    let gateway = Gateway::start(&build_shell_config("seq -f 'loading module %g of the app' 3000"));
    assert_eq!(gateway.get("/").status, 200);
    gateway.wait_for_log("booting");
    assert_eq!(gateway.read_log().matches("| loading module").count(), 3000);
}

#[test]
fn last_lines_of_a_failed_start_are_logged_after_a_flood() {
    let gateway =
        Gateway::start(&build_shell_config("seq 200000; echo first cause; echo exiting; exit 1"));
    assert_eq!(gateway.get("/").get_problem_type(), "wake-failed");
    gateway.wait_for_log("| exiting");
    let log = gateway.read_log();
    assert!(log.contains("| first cause"));
    assert!(log.contains("dropped_lines="));
}

#[test]
fn missing_program_or_directory_fails_only_its_own_function() {
    let directory = TestDirectory::new();
    directory.write("script", "#!/bin/sh\r\n");
    std::fs::set_permissions(directory.get_path("script"), PermissionsExt::from_mode(0o755))
        .unwrap();
    let start_stop = "upstream = 'unix:absent.sock'\nstart = ['no-such-start']\nstop = ['true']";
    let cases = [
        ("program", "command = ['no-such-program']", "no-such-program"),
        ("directory", "command = ['sh']\ndir = 'no-such-dir'", "is not a directory"),
        ("interpreter", "command = ['./script']", "do not end in CRLF"),
        ("start", start_stop, "no-such-start"),
    ];
    let mut config = build_command_config("", "");
    for (name, backend, _) in cases {
        config += &format!("[[function]]\nname = '{name}'\n{backend}\n");
    }
    let gateway = Gateway::start_in(&directory, &config, |_| {});

    for (name, _, expected_error) in cases {
        assert_eq!(gateway.get(&format!("/function/{name}")).get_problem_type(), "wake-failed");
        wait_until(expected_error, || {
            let log = gateway.read_log();
            log.lines().any(|line| line.contains("wake failed") && line.contains(expected_error))
        });
    }
    assert_eq!(gateway.get("/").status, 200);
}
