//! Refused requests must neither wake a function nor keep it awake.

use std::io::Write;

use crate::fixture::*;

const MEBIBYTE: usize = 1 << 20;

/// Wakes a function with a short idle timeout, and calls `send_refused_request` until it sleeps.
fn assert_function_sleeps_despite(send_refused_request: impl Fn(&mut Connection) -> TestResponse) {
    let function = build_command_config("", "idle_timeout = '1s'");
    let gateway = Gateway::start(&format!("[limits]\nmax_body_bytes = 100\n{function}"));
    assert_eq!(gateway.get("/").status, 200);
    wait_until("the function to stop", || {
        assert!(send_refused_request(&mut gateway.connect()).status >= 400);
        sleep_for_millis(100);
        !gateway.get_event_pids("exit").is_empty()
    });
    assert!(send_refused_request(&mut gateway.connect()).status >= 400);
    assert_eq!(gateway.get_start_count(), 1);
}

/// Sends `mebibyte_count` chunks of a mebibyte each, without the terminating chunk. The byte value
/// is the chunk's index. Write errors are ignored, since the gateway may have refused the body.
fn send_chunks(connection: &Connection, mebibyte_count: u8) {
    for index in 0..mebibyte_count {
        let chunk = [b"100000\r\n", &*vec![index; MEBIBYTE], b"\r\n"].concat();
        let _ = connection.get_stream().write_all(&chunk);
    }
}

fn open_chunked_upload(gateway: &Gateway, path: &str) -> Connection {
    let mut connection = gateway.connect();
    connection.send_head(&format!("POST {path}"), &["Transfer-Encoding: chunked"]);
    connection
}

#[test]
fn oversized_chunked_body_is_not_activity() {
    assert_function_sleeps_despite(|connection| connection.send_chunked_request("POST /", &[200]));
}

#[test]
fn malformed_chunk_is_not_activity() {
    assert_function_sleeps_despite(|connection| {
        connection.send_head("POST /", &["Transfer-Encoding: chunked"]);
        connection.write("1\r\na\r\nnot a size\r\n");
        connection.read_response()
    });
}

#[test]
fn refused_connection_is_not_activity() {
    let address = ([127, 0, 0, 1], find_free_port()).into();
    let gateway = Gateway::start(&build_upstream_config(address, "idle_timeout = '1s'"));
    wait_until("the idle timeout to cause a second wake", || {
        assert_eq!(gateway.get("/").status, 502);
        sleep_for_millis(100);
        find_by_name(&gateway.get_status()["functions"], "app")["wakes"].as_u64() > Some(1)
    });
}

#[test]
fn oversized_uploads_that_exhaust_the_buffer_wake_nothing() {
    let gateway = Gateway::start(&build_command_config("", ""));
    let statuses = run_in_parallel(16, |_| {
        let mut connection = open_chunked_upload(&gateway, "/");
        send_chunks(&connection, 9);
        // Holding the data makes the uploads overlap.
        sleep_for_millis(500);
        send_chunks(&connection, 2);
        connection.read_response().status
    });
    assert_eq!(statuses, [413; 16]);
    assert_eq!(gateway.get_start_count(), 0);
}

#[test]
fn upload_larger_than_the_memory_buffer_arrives_intact() {
    let function = build_upstream_config(start_echo_upstream(), "idle_timeout = '1h'");
    let gateway = Gateway::start(&format!("[limits]\nmax_body_bytes = '100MiB'\n{function}"));
    let mut connection = open_chunked_upload(&gateway, "/echo");
    send_chunks(&connection, 20);
    assert_eq!(find_by_name(&gateway.get_status()["functions"], "app")["wakes"], 0);
    connection.write("0\r\n\r\n");

    let expected: Vec<u8> = (0..20).flat_map(|index| vec![index; MEBIBYTE]).collect();
    assert!(connection.read_response().body == expected);
}

#[test]
fn upload_that_cannot_be_spilled_is_refused_and_wakes_nothing() {
    let config = format!("[limits]\nmax_body_bytes = '100MiB'\n{}", build_command_config("", ""));
    let gateway = Gateway::start_in(&TestDirectory::new(), &config, |command| {
        command.env("TMPDIR", "/nonexistent");
    });
    let mut connection = open_chunked_upload(&gateway, "/");
    send_chunks(&connection, 17);
    assert_eq!(connection.read_response().get_problem_type(), "overloaded");
    assert_eq!(gateway.get_start_count(), 0);
}

#[test]
fn upload_cut_after_the_response_head_is_logged_and_counted_as_a_refusal() {
    let function = build_upstream_config(start_echo_upstream(), "");
    let gateway = Gateway::start(&format!(
        "access_log = 'access'\n[limits]\nmax_body_bytes = 10\n{function}"
    ));
    let mut connection = open_chunked_upload(&gateway, "/echo");
    connection.write("5\r\nfirst\r\n");
    let mut response = connection.read_head();
    assert_eq!(response.status, 200);
    connection.write("6\r\nsecond\r\n");
    assert!(connection.read_body(&mut response).is_err());

    wait_until("the access log entry", || gateway.read("access").ends_with('\n'));
    let entry: serde_json::Value = serde_json::from_str(&gateway.read("access")).unwrap();
    assert_eq!(entry["refusal"], "body-too-large");
    let status = gateway.get_status();
    assert_eq!(status["refusals"][0]["reason"], "body-too-large");
    assert_eq!([&status["admitted"], &status["refused"]], [0, 1]);
}
