//! `wakegate reload`, and the control socket through which it reaches the gateway.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use crate::fixture::*;

const RELOAD_ARGUMENTS: &str = "reload --control-socket control";

fn start_gateway(directory: &TestDirectory) -> Gateway {
    let config = build_upstream_config(start_echo_upstream(), "");
    Gateway::start_in(directory, &config, |command| {
        command.args(["--control-socket", "control"]);
    })
}

#[test]
fn reload_returns_after_the_config_is_active_and_prints_restart_only_keys() {
    let gateway = start_gateway(&TestDirectory::new());
    let file_name = gateway.get_config_file_name();
    let config = gateway.read(&file_name).replace("routes = '/'", "routes = '/new'");
    gateway.write(&file_name, config.replace("workers = 2", "workers = 3"));
    let (exit_code, stdout, stderr) = gateway.run_wakegate(RELOAD_ARGUMENTS);
    assert_eq!((exit_code, &*stdout), (0, "reloaded\n"));
    assert_eq!(stderr, "warning: a change to workers needs a restart\n");
    assert_eq!([gateway.get("/").status, gateway.get("/new").status], [404, 200]);
}

#[test]
fn rejected_config_is_exit_code_2_with_the_error() {
    let gateway = start_gateway(&TestDirectory::new());
    for (config, expected_error) in [("workers = 0", "workers"), ("", "no [[function]]")] {
        gateway.write(&gateway.get_config_file_name(), config);
        let (exit_code, _, stderr) = gateway.run_wakegate(RELOAD_ARGUMENTS);
        assert_eq!(exit_code, 2, "{stderr}");
        assert!(stderr.contains(expected_error), "{stderr}");
        assert_eq!(gateway.get("/").status, 200);
    }
}

#[test]
fn socket_is_private_and_a_silent_client_does_not_block_it() {
    let gateway = start_gateway(&TestDirectory::new());
    let permissions = gateway.get_path("control").metadata().unwrap().permissions();
    assert_eq!(permissions.mode() & 0o777, 0o600);
    let _silent_client = UnixStream::connect(gateway.get_path("control")).unwrap();
    assert_eq!(gateway.run_wakegate(RELOAD_ARGUMENTS).0, 0);
}

#[test]
fn socket_of_a_killed_gateway_is_replaced_and_is_removed_at_shutdown() {
    let directory = TestDirectory::new();
    start_gateway(&directory).process.kill();
    assert_eq!(directory.run_wakegate(RELOAD_ARGUMENTS).0, 1);
    let mut gateway = start_gateway(&directory);
    assert_eq!(directory.run_wakegate(RELOAD_ARGUMENTS).0, 0);
    assert_eq!(gateway.terminate(), 0);
    assert!(!directory.get_path("control").exists());
}

#[test]
fn socket_in_use_and_regular_file_are_not_replaced() {
    let gateway = start_gateway(&TestDirectory::new());
    let file_name = gateway.get_config_file_name();
    for path in ["control", &file_name] {
        let arguments = format!("serve --config {file_name} --control-socket {path}");
        let (exit_code, _, stderr) = gateway.run_wakegate(&arguments);
        assert_eq!(exit_code, 1);
        assert!(stderr.contains("cannot listen on the control socket"), "{stderr}");
    }
    assert_eq!(gateway.run_wakegate(RELOAD_ARGUMENTS).0, 0);
}
