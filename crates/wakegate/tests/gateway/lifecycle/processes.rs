//! Processes that leave their group, outlive the gateway, or become orphans of PID 1.

use std::fs;

use rustix::process::Signal;

use super::*;

/// The ids of the children of the process `pid`, including zombies.
fn find_children(pid: i32) -> Vec<i32> {
    let parent_line = format!("\nPPid:\t{pid}\n");
    let entries = fs::read_dir("/proc").unwrap().flatten();
    entries
        .filter(|entry| {
            fs::read_to_string(entry.path().join("status"))
                .is_ok_and(|status| status.contains(&parent_line))
        })
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

#[test]
fn process_in_a_new_session_survives_neither_a_stop_nor_a_killed_gateway() {
    for (handler, is_gateway_killed) in [("", false), ("trap '' TERM", false), ("", true)] {
        let directory = TestDirectory::new();
        directory
            .write("helper", format!("{handler}\necho helper app $$ >> events; exec sleep 60"));
        let config =
            build_shell_config("(setsid sh helper &)", "idle_timeout = '100ms'\nstop_grace = '1s'");
        let mut gateway = Gateway::start_in(&directory, &config, |_| {});
        let pending_request = gateway.open_pending_request(1, "/hold");
        wait_until("the helper", || !gateway.get_event_pids("helper").is_empty());
        let helper_pid = gateway.get_event_pids("helper")[0];
        if is_gateway_killed {
            gateway.process.kill();
            wait_until("the helper to exit", || !is_alive(helper_pid));
        } else {
            drop(pending_request);
            gateway.wait_for_state("app", "asleep");
            assert!(!is_alive(helper_pid), "{handler}");
        }
    }
}

#[test]
fn output_of_a_daemon_stays_bounded_after_the_gateway_exits() {
    for signal in [Signal::TERM, Signal::KILL] {
        let backend = StartStopBackend::new();
        let writer =
            "while [ -e broken ] && seq 20000; do echo write app $$ >> events; sleep 0.02; done";
        backend.directory.write(
            "broken",
            format!("sh -c 'while [ -e broken -a ! -e exited ]; do sleep 0.1; done; {writer}' &"),
        );
        let mut gateway = backend.start_gateway("");
        assert_eq!(gateway.get("/").status, 200);
        let shim_pids = find_children(gateway.process.get_pid() as i32);
        gateway.process.send_signal(signal);
        gateway.process.wait_for_exit_code();

        // Each write is 109 kB.
        gateway.write("exited", "");
        wait_until("40 writes", || gateway.get_event_pids("write").len() > 40);
        let output_path = format!("/proc/{}/fd/1", gateway.get_event_pids("start")[0]);
        wait_until("a small file", || fs::metadata(&output_path).unwrap().len() < 1 << 20);

        fs::remove_file(gateway.get_path("broken")).unwrap();
        backend.kill_processes();
        wait_until("the shims to exit", || !shim_pids.iter().copied().any(is_alive));
    }
}

#[test]
#[ignore = "needs unprivileged user and PID namespaces"]
fn pid_1_reaps_orphans_and_the_gateway_still_gets_exit_statuses() {
    let backend = StartStopBackend::new();
    let directory = &backend.directory;
    // The script's process ids are those of the namespace, so they must not reach `events`.
    directory.write("start", "for index in 1 2 3 4 5; do sleep 0.1 & done; exit 7");
    let config = backend.build_config("").replace("['sh', 'stop']", "['true']");
    directory
        .write("w.toml", format!("listen = '127.0.0.1:0'\nadmin.listen = '127.0.0.1:0'{config}"));
    let mut command = Command::new("unshare");
    command.args(["-Urpf", "--mount-proc", "--kill-child", PROGRAM, "serve", "-c", "w.toml"]);
    command.current_dir(directory.get_root());
    let mut gateway = Gateway::launch(directory, "gateway".into(), command);
    let init_pid = find_children(gateway.process.get_pid() as i32)[0];

    assert_eq!(gateway.get("/").get_problem_type(), "wake-failed");
    assert!(wait_for_wake_error(&gateway).contains("`start` failed with exit status: 7"));
    wait_until("the orphans to be reaped", || find_children(init_pid).len() <= 1);
    send_signal_to(init_pid, Signal::HUP);
    gateway.wait_for_log("reloaded");
    send_signal_to(init_pid, Signal::TERM);
    assert_eq!(gateway.process.wait_for_exit_code(), 0);
}
