//! Shutdown, systemd integration, and the state that survives a restart.

use std::os::unix::net::UnixDatagram;
use std::process::Command;

use rustix::process::Signal;

use crate::fixture::*;

/// A state file, a limit of 1/min with a burst of 2, and the top-level keys `extra_config`.
fn build_state_file_config(extra_config: &str) -> String {
    let function = build_command_config("", "");
    format!("state_file = 'state'\n{extra_config}\n[limits]\nrate_per_min = 1\nburst = 2{function}")
}

/// Encodes a version 1 state file that is `age_seconds` old. Each of `buckets` is the last octet
/// of a client's address and the seconds until its bucket is full.
fn encode_state_file_v1(age_seconds: u64, buckets: &[(u8, u64)]) -> Vec<u8> {
    let encode_time = |seconds: u64| [&seconds.to_be_bytes()[..], &[0; 4]].concat();
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let mut file = b"wakegate-state\n\0\0\0\x01".to_vec();
    file.extend(encode_time(now - age_seconds));
    file.extend(b"\0\x06limits");
    file.extend(encode_time(60));
    file.extend((buckets.len() as u32).to_be_bytes());
    for &(client, seconds_to_full) in buckets {
        file.extend([0; 10]);
        file.extend([0xff, 0xff, 127, 0, 0, client]);
        file.extend(encode_time(seconds_to_full));
    }
    file.extend(crc32fast::hash(&file).to_be_bytes());
    file
}

/// The bytes that the gateway has received on `connection` and not read, from `/proc/net/tcp`.
fn get_unread_byte_count(connection: &Connection) -> usize {
    let stream = connection.get_stream();
    let [server_port, client_port] = [stream.peer_addr(), stream.local_addr()]
        .map(|address| format!(":{:04X}", address.unwrap().port()));
    for line in std::fs::read_to_string("/proc/net/tcp").unwrap().lines() {
        let fields: Vec<_> = line.split_whitespace().collect();
        if fields[1].ends_with(&server_port) && fields[2].ends_with(&client_port) {
            let (_, receive_queue) = fields[4].split_once(':').unwrap();
            return usize::from_str_radix(receive_queue, 16).unwrap();
        }
    }
    0
}

#[test]
fn sigterm_drains_connections_stops_functions_and_exits_with_0() {
    let mut gateway =
        Gateway::start(&format!("timeouts.shutdown = '3s'{}", build_command_config("", "")));
    let mut endless_connection = gateway.open_pending_request(1, "/hold");
    let mut idle_connection = gateway.connect();
    idle_connection.send_request("GET /", &[], b"");
    let mut slow_connection = gateway.connect();
    slow_connection.send_head("GET /sleep/0.7", &[]);
    wait_until("the slow request", || !gateway.get_event_pids("sleep").is_empty());

    gateway.process.send_signal(Signal::TERM);
    assert_eq!(idle_connection.read_until_closed(), b"");
    assert!(std::net::TcpStream::connect(gateway.address).is_err());
    assert_eq!(slow_connection.read_response().status, 200);
    assert_eq!(endless_connection.read_until_closed(), b"");
    assert_eq!(gateway.process.wait_for_exit_code(), 0);
    assert_eq!(gateway.get_event_pids("exit").len(), 1);
    assert!(!is_alive(gateway.get_event_pids("start")[0]));
}

#[test]
fn drain_does_not_reset_a_response_with_pipelined_requests_behind_it() {
    let gateway = Gateway::start(&build_upstream_config(start_echo_upstream(), ""));
    let mut connection = gateway.connect();
    connection.send_head("GET /zeros/160", &[]);
    let mut response = connection.read_head();
    // Closing a socket that has unread data sends a reset.
    wait_until("a pipelined request to remain unread", || {
        let has_unread_data = get_unread_byte_count(&connection) > 0;
        connection.send_head("GET /", &[]);
        has_unread_data
    });
    gateway.process.send_signal(Signal::TERM);
    gateway.wait_for_log("shutting down");
    while let Some(chunk) = connection.read_chunk().unwrap() {
        response.body.extend(chunk);
        // A slow reader leaves data in the gateway's send buffer when that closes the socket.
        sleep_for_millis(1);
    }
    assert_eq!(response.body.len(), 160 << 16);
}

#[test]
fn systemd_socket_and_notifications_work_and_are_not_inherited() {
    let directory = TestDirectory::new();
    let notify_socket = UnixDatagram::bind(directory.get_path("notify")).unwrap();
    notify_socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let function = build_command_config("", "");
    directory.write("w.toml", format!("admin.listen = '127.0.0.1:0'{function}"));

    let script = "LISTEN_FDS=1 LISTEN_PID=$$ exec \"$0\" serve -c w.toml 3<&0 </dev/null";
    let mut command = Command::new("sh");
    command
        .args(["-c", script, PROGRAM])
        .stdin(std::os::fd::OwnedFd::from(listener))
        .env("NOTIFY_SOCKET", directory.get_path("notify"))
        .current_dir(directory.get_root());
    let mut gateway = Gateway::launch(&directory, "activated".into(), command);
    let receive_notification = || {
        let mut buffer = [0; 100];
        let length = notify_socket.recv(&mut buffer).unwrap();
        String::from_utf8_lossy(&buffer[..length]).trim().to_owned()
    };
    assert_eq!(receive_notification(), "READY=1");
    assert_eq!(gateway.address, address);

    let echo = gateway.get("/").parse_json();
    assert!(echo["notify"].is_null());
    let read_descriptor =
        |pid: &dyn std::fmt::Display| std::fs::read_link(format!("/proc/{pid}/fd/3")).unwrap();
    assert_ne!(read_descriptor(&echo["pid"]), read_descriptor(&gateway.process.get_pid()));

    gateway.process.send_signal(Signal::HUP);
    assert!(receive_notification().starts_with("RELOADING=1\nMONOTONIC_USEC="));
    assert_eq!(receive_notification(), "READY=1");
    assert_eq!(gateway.terminate(), 0);
    assert_eq!(receive_notification(), "STOPPING=1");
}

#[test]
fn buckets_and_wake_budgets_survive_a_restart_and_a_crash() {
    let config = build_state_file_config("wakes.per_client = '1/day'");
    let mut gateway = Gateway::start(&config);
    assert_eq!(gateway.collect_status_codes(1, "GET /", &[], 1), [200]);
    assert_eq!(gateway.collect_status_codes(2, "GET /", &[], 2), [200; 2]);
    assert_eq!(gateway.terminate(), 0);

    let mut gateway = Gateway::start_in(&gateway, &config, |_| {});
    assert_eq!(gateway.get("/").get_problem_type(), "wake-budget");
    assert_eq!(gateway.collect_status_codes(2, "GET /", &[], 1), [429]);
    assert_eq!(gateway.collect_status_codes(3, "GET /", &[], 2), [200; 2]);
    let client_key = [0xff, 0xff, 127, 0, 0, 3];
    wait_until("a periodic save", || {
        std::fs::read(gateway.get_path("state")).unwrap().windows(6).any(|key| key == client_key)
    });
    gateway.process.kill();

    let gateway = Gateway::start_in(&gateway, &config, |_| {});
    assert_eq!(gateway.collect_status_codes(3, "GET /", &[], 1), [429]);
}

#[test]
fn state_file_v1_is_loaded_and_downtime_refills_buckets() {
    let directory = TestDirectory::new();
    directory.write("state", encode_state_file_v1(70, &[(2, 120), (3, 60)]));
    let gateway = Gateway::start_in(&directory, &build_state_file_config(""), |_| {});
    assert_eq!(gateway.collect_status_codes(2, "GET /", &[], 2), [200, 429]);
    assert_eq!(gateway.collect_status_codes(3, "GET /", &[], 3), [200, 200, 429]);
}

#[test]
fn corrupt_state_file_is_quarantined_and_never_overwritten() {
    let directory = TestDirectory::new();
    let valid_file = encode_state_file_v1(0, &[(1, 120)]);
    let mut bit_flipped_file = valid_file.clone();
    bit_flipped_file[60] ^= 1;
    let corrupt_files = [bit_flipped_file, valid_file[..40].to_vec(), b"text".to_vec(), Vec::new()];
    for content in &corrupt_files {
        directory.write("state", content);
        let mut gateway = Gateway::start_in(&directory, &build_state_file_config(""), |_| {});
        assert!(gateway.get_status()["warnings"][0].as_str().unwrap().contains("state.damaged-"));
        assert_eq!(gateway.get("/..").status, 400);
        assert_eq!(gateway.terminate(), 0);
    }
    for (index, content) in corrupt_files.iter().enumerate() {
        let quarantine_path = directory.get_path(&format!("state.damaged-{}", index + 1));
        assert_eq!(&std::fs::read(quarantine_path).unwrap(), content);
    }
}
