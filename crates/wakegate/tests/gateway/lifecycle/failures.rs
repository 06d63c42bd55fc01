//! Crashes, failed starts and a full disk.

use super::*;

#[test]
fn function_that_crashes_after_each_start_backs_off() {
    let gateway = Gateway::start(&build_command_config("", ""));
    let send_crash_request = || gateway.connect().send_request("POST /crash", &[], b"x");
    assert_eq!(send_crash_request().status, 502);
    for expected_backoff in [1, 2] {
        gateway.wait_for_state("app", "asleep");
        assert_eq!(send_crash_request().status, 502);
        gateway.wait_for_state("app", "backing-off");
        assert!(gateway.get("/").get_retry_after() <= expected_backoff);
    }
    assert_eq!(gateway.get_start_count(), 3);
}

#[test]
#[ignore = "needs libnss-wrapper"]
fn backend_is_restarted_if_all_its_addresses_fail_or_its_name_stops_resolving() {
    // The backend listens only on IPv4, so ::1 refuses the connection or is unreachable.
    let hosts_files = [
        ("127.0.0.1 backend.test\n::1 backend.test\n", None),
        ("127.0.0.1 backend.test\n", Some("127.0.0.1 other.test\n")),
    ];
    for (running_hosts, stopped_hosts) in hosts_files {
        let backend = StartStopBackend::new();
        let directory = &backend.directory;
        directory.write("running-hosts", running_hosts);
        directory.write("hosts", running_hosts);
        // libnss-wrapper reloads the file when its modification time, in seconds, changes.
        directory
            .write("broken", "[ $0 = stop ] || { cp running-hosts hosts; touch -d @$$ hosts; }");
        let config = backend.build_config("").replace("127.0.0.1", "backend.test");
        let gateway = Gateway::start_in(directory, &config, |command| {
            command.env("LD_PRELOAD", "libnss_wrapper.so");
            command.env("NSS_WRAPPER_HOSTS", directory.get_path("hosts"));
        });
        assert_eq!(gateway.get("/").status, 200);
        backend.kill_processes();
        if let Some(stopped_hosts) = stopped_hosts {
            directory.write("hosts", stopped_hosts);
        }
        assert_eq!(gateway.get("/").status, 200);
        assert_eq!(gateway.get_start_count(), 2);
    }
}

#[test]
fn warning_of_a_failed_start_has_the_last_lines_at_log_level_warn() {
    let output = "seq 2000; echo missing DATABASE_URL >&2; echo exiting";
    let start_config = |script: String| {
        let settings =
            format!("start = ['sh', '-c', '{script}']\nstop = ['true']\nwake_timeout = '3s'");
        build_upstream_config(([127, 0, 0, 1], find_free_port()).into(), &settings)
    };
    for function_config in [
        build_shell_config(&format!("{output}; exit 1"), ""),
        start_config(format!("{output}; exit 1")),
        start_config(format!("({output}) &")),
    ] {
        let directory = TestDirectory::new();
        let port = find_free_port();
        directory.write("w.toml", format!("listen = '127.0.0.1:{port}'{function_config}"));
        let mut command = directory.build_command("serve -c w.toml --log-level warn");
        let _process = Process::start(
            command.stderr(std::fs::File::create(directory.get_path("log")).unwrap()),
        );
        wait_until("the listener", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
        let response =
            Connection::open(([127, 0, 0, 1], port).into(), 1).send_request("GET /", &[], b"");
        assert_eq!(response.get_problem_type(), "wake-failed");
        wait_until("the warning", || directory.read("log").contains("wake failed"));
        let log = directory.read("log");
        assert!(log.contains("2000 | missing DATABASE_URL | exiting"), "{log}");
    }
}

#[test]
fn gateway_serves_and_warns_while_the_disk_of_the_state_file_is_full() {
    let directory = TestDirectory::new();
    // Every write to this device fails with ENOSPC.
    std::os::unix::fs::symlink("/dev/full", directory.get_path("state.new")).unwrap();
    let config =
        format!("state_file = 'state'{}", build_upstream_config(start_echo_upstream(), ""));
    let gateway = Gateway::start_in(&directory, &config, |_| {});
    assert_eq!(gateway.get("/").status, 200);
    let has_warning = || gateway.get_status()["warnings"].to_string().contains("No space left");
    assert!(has_warning());

    std::fs::remove_file(directory.get_path("state.new")).unwrap();
    wait_until("a successful save", || !has_warning());
    assert!(directory.get_path("state").exists());
}
