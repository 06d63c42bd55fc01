//! Many slow transfers from one address, as from an office, must fit in its memory budget.

use std::future::poll_fn;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use socket2::SockRef;

use super::load::*;
use super::memory::{MAX_CLIENT_MEBIBYTES, assert_memory_bound, wait_until_memory_is_stable};
use super::raw_http2::*;
use crate::fixture::forwarding::*;
use crate::fixture::*;

/// The default `clients.max_in_flight`.
const REQUEST_COUNT: usize = 256;
const BODY_BYTES: usize = 2 << 20;
static BODY: [u8; BODY_BYTES] = [0; BODY_BYTES];

/// Starts a gateway whose upstream runs [`serve_transfers`] on a Unix socket in the returned
/// directory. Over TCP, the kernel would buffer megabytes per request and exceed `tcp_mem`.
fn start_transfer_gateway() -> (Gateway, TestDirectory) {
    raise_descriptor_limit();
    let directory = TestDirectory::new();
    let socket_path = directory.get_path("upstream.sock");
    let listener = UnixListener::bind(&socket_path).unwrap();
    std::thread::spawn(move || {
        for stream in listener.incoming().map_while(Result::ok) {
            std::thread::spawn(move || serve_transfers(&stream));
        }
    });
    let function = format!(
        "[[function]]\nname = 'app'\nroutes = '/'\nupstream = 'unix:{}'",
        socket_path.display()
    );
    (Gateway::start(&format!("{LONG_TIMEOUTS}{function}")), directory)
}

/// Answers `GET /download` on `stream` with `BODY`, and any other `GET` with a short response. It
/// neither reads nor answers an upload.
fn serve_transfers(mut stream: &UnixStream) -> io::Result<()> {
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
    while let Some(request_line) = lines.next() {
        lines.find(String::is_empty);
        if request_line.starts_with("GET /download") {
            write!(
                stream,
                "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n{BODY_BYTES:x}\r\n"
            )?;
            stream.write_all(&BODY)?;
            stream.write_all(b"\r\n0\r\n\r\n")?;
        } else if request_line.starts_with("GET") {
            stream.write_all(OK_RESPONSE.as_bytes())?;
        } else {
            std::thread::sleep(2 * TEST_TIMEOUT);
            break;
        }
    }
    Ok(())
}

/// Asserts that `gateway` still has every request, and has closed no connection for its memory.
#[track_caller]
fn assert_no_request_is_shed(gateway: &Gateway) {
    wait_until_memory_is_stable(gateway);
    assert!(!gateway.read_log().contains("memory budget"), "{}", gateway.read_log());
    gateway.wait_for_slots(REQUEST_COUNT as u64);
}

#[test]
fn slow_http1_downloads_are_completed() {
    let (gateway, _directory) = start_transfer_gateway();
    assert_memory_bound(&gateway, MAX_CLIENT_MEBIBYTES, || {
        let mut downloads: Vec<_> = (0..REQUEST_COUNT).map(|_| gateway.connect_as(2)).collect();
        for download in &mut downloads {
            SockRef::from(download.get_stream()).set_recv_buffer_size(128 << 10).unwrap();
            download.send_head("GET /download", &[]);
        }
        let responses: Vec<_> = downloads.iter_mut().map(Connection::read_head).collect();
        assert_no_request_is_shed(&gateway);
        for (download, mut response) in downloads.iter_mut().zip(responses) {
            assert_eq!(response.status, 200);
            download.read_body(&mut response).unwrap();
            assert_eq!(response.body.len(), BODY_BYTES);
        }
    });
}

#[test]
fn http2_downloads_that_block_their_sockets_are_not_shed() {
    const WINDOW_BYTES: u32 = 1 << 30;
    let (gateway, _directory) = start_transfer_gateway();
    let window_update = encode_frame(WINDOW_UPDATE, 0, 0, &WINDOW_BYTES.to_be_bytes());
    let request = encode_requests(1, END_STREAM, &encode_head("GET", "/download"));
    assert_memory_bound(&gateway, MAX_CLIENT_MEBIBYTES, || {
        let mut clients: Vec<_> = (0..REQUEST_COUNT)
            .map(|_| RawHttp2Client::connect(&gateway, 2, WINDOW_BYTES))
            .collect();
        for client in &mut clients {
            SockRef::from(client.connection.get_stream()).set_recv_buffer_size(128 << 10).unwrap();
            client.send(&[&window_update[..], &request].concat());
            // Lets the upstream's read buffer grow to its maximum before the socket blocks.
            for _ in 0..40 {
                client.read_frame_of_type(&[DATA]).unwrap();
            }
        }
        assert_no_request_is_shed(&gateway);
        clients
    });
}

#[test]
fn http1_uploads_to_a_blocked_function_are_not_shed() {
    let (gateway, _directory) = start_transfer_gateway();
    assert_memory_bound(&gateway, MAX_CLIENT_MEBIBYTES, || {
        let uploads = run_in_parallel(REQUEST_COUNT, |_| {
            let mut upload = gateway.connect_as(2);
            upload.send_head("POST /", &[&format!("Content-Length: {}", 4 * BODY_BYTES)]);
            let mut stream = upload.get_stream();
            SockRef::from(stream).set_send_buffer_size(64 << 10).unwrap();
            stream.set_write_timeout(Some(Duration::from_secs(2))).unwrap();
            // The write times out when all buffers are full.
            let _ = (0..3).try_for_each(|_| stream.write_all(&BODY));
            upload
        });
        assert_no_request_is_shed(&gateway);
        uploads
    });
}

/// Asserts that uploads on `connection_count` HTTP/2 connections can all wait for a wake.
async fn assert_http2_uploads_wait_for_a_wake(connection_count: usize) {
    let function = build_command_config("BOOT_TAKES = '600'", "");
    let gateway = Gateway::start(&format!("{LONG_TIMEOUTS}{function}"));
    let mut uploads = Vec::new();
    for _ in 0..connection_count {
        let mut client = connect_h2c(&gateway).await;
        for _ in 0..REQUEST_COUNT / connection_count {
            poll_fn(|cx| client.poll_ready(cx)).await.unwrap();
            let request = Request::post("http://a/").header("content-length", BODY_BYTES);
            let (response, mut body) =
                client.send_request(request.body(()).unwrap(), false).unwrap();
            body.send_data(Bytes::from_static(&BODY), true).unwrap();
            uploads.push((response, body));
        }
    }
    gateway.wait_for_slots(REQUEST_COUNT as u64);
    assert_no_request_is_shed(&gateway);
}

#[tokio::test(flavor = "multi_thread")]
async fn http2_uploads_on_separate_connections_wait_for_a_wake() {
    assert_http2_uploads_wait_for_a_wake(REQUEST_COUNT).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn multiplexed_http2_uploads_wait_for_a_wake() {
    assert_http2_uploads_wait_for_a_wake(16).await;
}

/// Starts a gateway with one slot. Its upstream sends an unending body in large writes for `/large`.
fn start_single_slot_gateway() -> Gateway {
    let upstream = start_scripted_upstream(|_, mut connection| {
        while read_request_head(&mut connection).is_some_and(|line| !line.contains("/large")) {
            connection.write(OK_RESPONSE);
        }
        let mut stream = connection.get_stream();
        let _ = stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000000\r\n\r\n");
        while stream.write_all(&BODY).is_ok() {}
    });
    Gateway::start(&format!("limits.max_in_flight = 1\n{}", build_upstream_config(upstream, "")))
}

/// The reads of a slow download: 2 KiB every 100 ms, for 3 s.
const SLOW_READ_BYTES: usize = 2 << 10;
const SLOW_READ_INTERVAL_MILLIS: u64 = 100;
const SLOW_READ_COUNT: usize = 30;

fn get_visitor_status(gateway: &Gateway) -> u16 {
    gateway.connect_as(3).send_request("GET /", &[], b"").status
}

#[test]
#[cfg(target_os = "linux")]
fn slow_http1_download_is_preempted_only_after_it_stops() {
    let gateway = start_single_slot_gateway();
    // A small receive buffer makes each read open the TCP window, as a slow link would.
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.set_recv_buffer_size(SLOW_READ_BYTES).unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    socket.connect(&gateway.address.into()).unwrap();
    (&socket).write_all(b"GET /large HTTP/1.1\r\nHost: a\r\n\r\n").unwrap();
    for _ in 0..SLOW_READ_COUNT {
        sleep_for_millis(SLOW_READ_INTERVAL_MILLIS);
        (&socket).read_exact(&mut [0; SLOW_READ_BYTES]).unwrap();
    }
    assert_eq!(get_visitor_status(&gateway), 503);
    wait_until("a visitor to be served", || get_visitor_status(&gateway) == 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn slow_http2_download_is_preempted_only_after_it_stops() {
    let gateway = start_single_slot_gateway();
    let mut client = connect_h2c_with_window(&gateway, SLOW_READ_BYTES as u32).await;
    let request = Request::get("http://a/large").body(()).unwrap();
    let (response, _) = client.send_request(request, true).unwrap();
    let mut body = await_with_timeout(response).await.unwrap().into_body();
    for _ in 0..SLOW_READ_COUNT {
        tokio::time::sleep(Duration::from_millis(SLOW_READ_INTERVAL_MILLIS)).await;
        let data = await_with_timeout(body.data()).await.unwrap().unwrap();
        body.flow_control().release_capacity(data.len()).unwrap();
    }
    assert_eq!(get_visitor_status(&gateway), 503);
    wait_until("a visitor to be served", || get_visitor_status(&gateway) == 200);
}
