//! Responses that the upstream sends before it has read the request body.

use std::io::{Read, Write};
use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::Duration;

use crate::fixture::forwarding::*;
use crate::fixture::*;

/// More than the socket buffers between the gateway and the upstream hold.
const LARGE_BODY_BYTES: usize = 9_000_000;

#[test]
fn early_response_is_forwarded_although_the_upstream_closes() {
    let gateway = start_gateway_with_response("HTTP/1.1 401 No\r\nContent-Length: 2\r\n\r\nno");
    for _ in 0..20 {
        let response = gateway.connect().send_request("POST /", &[], &vec![0; 3_000_000]);
        assert_eq!(response.get_text(), "no");
    }
}

#[test]
fn request_body_continues_after_an_early_success_while_the_response_is_unread() {
    for response_length in [0, LARGE_BODY_BYTES] {
        let (result_sender, result_receiver) = mpsc::channel();
        let upstream = start_scripted_upstream(move |_, mut connection| {
            read_request_head(&mut connection);
            connection
                .write(format!("HTTP/1.1 202 OK\r\nContent-Length: {response_length}\r\n\r\n"));
            let mut writer = connection.get_stream().try_clone().unwrap();
            thread::spawn(move || writer.write_all(&vec![0; response_length]));
            let result = connection.get_reader().read_exact(&mut vec![0; LARGE_BODY_BYTES]);
            result_sender.send(result).unwrap();
        });
        let gateway = Gateway::start(&build_upstream_config(upstream, ""));
        let response = gateway.connect().send_request("POST /", &[], &vec![0; LARGE_BODY_BYTES]);
        assert_eq!(response.status, 202);
        assert_eq!(response.body.len(), response_length);
        result_receiver.recv_timeout(TEST_TIMEOUT).unwrap().expect("complete request body");
        gateway.wait_for_slots(0);
    }
}

#[test]
fn reset_during_the_request_body_truncates_a_close_delimited_response() {
    let barrier = Arc::new(Barrier::new(2));
    let upstream_barrier = barrier.clone();
    let upstream = start_scripted_upstream(move |_, mut connection| {
        read_request_head(&mut connection);
        connection.write("HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n");
        connection.write(vec![0; 1_000_000]);
        upstream_barrier.wait();
        socket2::SockRef::from(connection.get_stream()).set_linger(Some(Duration::ZERO)).unwrap();
        drop(connection);
        upstream_barrier.wait();
    });
    let gateway = Gateway::start(&build_upstream_config(upstream, ""));
    let mut connection = gateway.connect();
    connection.send_head("POST /", &[&format!("Content-Length: {LARGE_BODY_BYTES}")]);
    let mut writer = connection.get_stream().try_clone().unwrap();
    thread::spawn(move || writer.write_all(&vec![0; LARGE_BODY_BYTES]));
    let mut response = connection.read_head();
    // The upstream resets the connection between these two waits.
    barrier.wait();
    barrier.wait();
    assert!(connection.read_body(&mut response).is_err());
}

#[test]
fn request_body_is_complete_although_the_client_closes_after_an_early_response() {
    const READ_BYTES: usize = 30_000;
    const READ_COUNT: usize = 230;
    let (result_sender, result_receiver) = mpsc::channel();
    let upstream = start_scripted_upstream(move |_, mut connection| {
        read_request_head(&mut connection);
        connection.write(OK_RESPONSE);
        // The read rate is limited, so that the gateway still has data when the client closes.
        let result = (0..READ_COUNT).try_for_each(|_| {
            sleep_for_millis(10);
            connection.get_reader().read_exact(&mut [0; READ_BYTES])
        });
        result_sender.send(result).unwrap();
    });
    let gateway = Gateway::start(&build_upstream_config(upstream, ""));
    let body = vec![0; READ_COUNT * READ_BYTES];
    assert_eq!(gateway.connect().send_request("POST /", &[], &body).status, 200);
    result_receiver.recv_timeout(TEST_TIMEOUT).unwrap().expect("complete request body");
}
