//! The memory that clients can make the gateway use.

use std::io::Write;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use http::Request;

use super::load::*;
use super::raw_http2::*;
use crate::fixture::forwarding::*;
use crate::fixture::*;

pub const MAX_CLIENT_MEBIBYTES: u64 = 128;
/// The last byte of the address that sends the load.
const CLIENT: u8 = 2;

/// Serializes the loads. Together their socket buffers can exceed the kernel's `tcp_mem`, which
/// drops packets and stalls unrelated connections.
static LOAD_LOCK: Mutex<()> = Mutex::new(());

/// Runs `load`, which returns its open connections. Asserts that a visitor is then served, and that
/// the gateway's peak RSS has grown by at most `max_mebibytes`.
#[track_caller]
pub fn assert_memory_bound<T>(gateway: &Gateway, max_mebibytes: u64, load: impl FnOnce() -> T) {
    let _load_guard = LOAD_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
    assert_visitor_is_served(gateway);
    let initial_kilobytes = gateway.process.get_status_kilobytes("VmRSS");
    let _connections = load();
    assert_visitor_is_served(gateway);
    let mebibytes = (gateway.process.get_status_kilobytes("VmHWM") - initial_kilobytes) / 1024;
    println!("peak RSS grew by {mebibytes} MiB");
    assert!(mebibytes <= max_mebibytes, "peak RSS grew by {mebibytes} MiB");
}

/// Opens `count` zero-window connections from `client` that each send `frames`, and waits until the
/// gateway has processed or closed each.
fn send_http2_load(
    gateway: &Gateway,
    client: u8,
    count: usize,
    frames: &[u8],
) -> Vec<RawHttp2Client> {
    let mut clients: Vec<_> =
        (0..count).map(|_| RawHttp2Client::connect(gateway, client, 0)).collect();
    for client in &mut clients {
        client.send(frames);
    }
    clients.retain_mut(RawHttp2Client::synchronize);
    clients
}

/// Asserts the per-client bound for `count` connections that each send `frames`. Requests for
/// `/starting` are admitted, and wait for a function that never becomes ready.
#[track_caller]
fn assert_http2_load_is_bounded(count: usize, frames: &[u8]) {
    let gateway = start_gateway_with_starting_function("");
    assert_memory_bound(&gateway, MAX_CLIENT_MEBIBYTES, || {
        send_http2_load(&gateway, CLIENT, count, frames)
    });
}

fn start_gateway_with_starting_function(config: &str) -> Gateway {
    let routes = "routes = '/starting'\nprotocol = 'http2'";
    let function = build_function_config("starting", "BOOT_TAKES = '600'", routes);
    start_echo_gateway(&format!("{LONG_TIMEOUTS}{config}{function}"))
}

/// A head for `path` with 1,000 one-byte fields, all but the first of which are HPACK references.
fn encode_expanding_head(path: &str) -> Vec<u8> {
    [encode_head("GET", path), vec![0x40, 1, b'x', 1, b'y'], vec![0xbe; 999]].concat()
}

#[test]
fn refused_heads_with_many_fields_are_bounded() {
    let gateway = start_echo_gateway("[[rule]]\nname = 'r'\nmatch.path = '/denied'\ndeny = true");
    let frames = encode_requests(128, END_STREAM, &encode_expanding_head("/denied"));
    assert_memory_bound(&gateway, MAX_CLIENT_MEBIBYTES, || {
        send_http2_load(&gateway, CLIENT, 100, &frames)
    });
}

#[test]
fn unfinished_header_blocks_are_bounded() {
    let fields: Vec<_> = (0..1700).map(|index| encode_field(&format!("x{index}"), "")).collect();
    let block = [encode_head("GET", "/"), fields.concat()].concat();
    let mut frames = encode_frame(HEADERS, END_STREAM, 1, &block);
    // A value of 128 KiB, of which 80 KiB arrive.
    frames.extend(encode_frame(CONTINUATION, 0, 1, &[0, 1, b'x', 0x7f, 0x81, 0xff, 0x07]));
    frames.extend(encode_frame(CONTINUATION, 0, 1, &[b'a'; MAX_FRAME_BYTES]).repeat(4));
    frames.extend(&encode_frame(CONTINUATION, 0, 1, &[b'a'; MAX_FRAME_BYTES])[..16_000]);
    let gateway = start_echo_gateway(LONG_TIMEOUTS);
    assert_memory_bound(&gateway, MAX_CLIENT_MEBIBYTES, || {
        let mut clients: Vec<_> =
            (0..512).map(|_| RawHttp2Client::connect(&gateway, CLIENT, 0)).collect();
        for client in &mut clients {
            client.send(&frames);
        }
        wait_until_memory_is_stable(&gateway);
        clients
    });
}

#[test]
fn read_buffers_retained_by_the_hpack_table_are_bounded() {
    let mut frames = Vec::new();
    for stream_id in (1..200).step_by(2) {
        // `:path` is inserted into the table, and shares its read buffer with the ignored frame.
        let block = [0x82, 0x86, 0x01, 1, b'a', 0x44, 1, b'/'];
        frames.extend(encode_frame(HEADERS, END_HEADERS | END_STREAM, stream_id, &block));
        frames.extend(encode_frame(UNKNOWN, 0, 0, &[0; 8000]));
    }
    let gateway = start_echo_gateway("limits = { rate_per_min = 1, burst = 10 }");
    assert_memory_bound(&gateway, MAX_CLIENT_MEBIBYTES, || {
        send_http2_load(&gateway, CLIENT, 250, &frames)
    });
}

#[test]
fn request_bodies_in_flow_control_windows_are_bounded() {
    let mut frames = encode_requests(2, 0, &encode_head("POST", "/starting"));
    for stream_id in [1, 3] {
        // Each frame would otherwise retain a read buffer of its own.
        let data = encode_frame(DATA, 0, stream_id, &[0; 4000]);
        frames.extend([data, encode_frame(UNKNOWN, 0, 0, &[0; 8000])].concat().repeat(16));
    }
    assert_http2_load_is_bounded(128, &frames);
}

#[test]
fn tiny_data_frames_are_bounded() {
    let mut frames = encode_requests(1, 0, &encode_head("POST", "/starting"));
    frames.extend(encode_frame(DATA, 0, 1, &[0]).repeat(8000));
    assert_http2_load_is_bounded(150, &frames);
}

#[test]
fn admitted_heads_and_trailers_with_many_fields_are_bounded() {
    let fields: Vec<_> = (0..1700).map(|index| encode_field(&format!("x{index}"), "")).collect();
    let head = [encode_head("POST", "/starting"), fields.concat()].concat();
    let frames = [encode_requests(1, 0, &head), encode_requests(1, END_STREAM, &fields.concat())];
    assert_http2_load_is_bounded(256, &frames.concat());
}

#[test]
fn unread_http2_responses_are_bounded() {
    let gateway = start_echo_gateway(LONG_TIMEOUTS);
    let frames = encode_requests(2, END_STREAM, &encode_head("GET", "/zeros/1000"));
    let window_update = encode_frame(WINDOW_UPDATE, 0, 0, &(1_u32 << 30).to_be_bytes());
    assert_memory_bound(&gateway, MAX_CLIENT_MEBIBYTES, || {
        // The window lets the upstream's read buffer grow to its maximum before the stream blocks.
        let mut clients: Vec<_> =
            (0..128).map(|_| RawHttp2Client::connect(&gateway, CLIENT, 1 << 20)).collect();
        for client in &mut clients {
            client.send(&[&window_update[..], &frames].concat());
            let _ = (0..120).try_for_each(|_| client.read_frame_of_type(&[DATA]).map(drop));
        }
        clients
    });
}

#[test]
fn unread_http2_refusals_are_bounded() {
    let gateway = start_echo_gateway("limits = { rate_per_min = 1, burst = 10 }");
    let frames = encode_requests(128, END_STREAM, &encode_head("GET", "/"));
    assert_memory_bound(&gateway, MAX_CLIENT_MEBIBYTES, || {
        send_http2_load(&gateway, CLIENT, 400, &frames)
    });
}

#[test]
fn http1_connections_with_full_buffers_are_bounded() {
    let gateway = start_echo_gateway(LONG_TIMEOUTS);
    let cookie = format!("Cookie: {}", "a".repeat(60_000));
    let request = format!("GET /zeros/1000 HTTP/1.1\r\nHost: a\r\n{cookie}\r\n\r\n");
    assert_memory_bound(&gateway, MAX_CLIENT_MEBIBYTES, || {
        let connections: Vec<_> = (0..512).map(|_| gateway.connect_as(CLIENT)).collect();
        for connection in &connections {
            // A small receive buffer blocks the response before the kernel has taken megabytes.
            socket2::SockRef::from(connection.get_stream()).set_recv_buffer_size(4096).unwrap();
            connection.get_stream().set_write_timeout(Some(Duration::from_millis(10))).unwrap();
            let _ = connection.get_stream().write_all(request.repeat(4).as_bytes());
        }
        wait_until_memory_is_stable(&gateway);
        connections
    });
}

#[test]
fn total_budget_sheds_heavy_clients_and_keeps_a_light_one() {
    let gateway = start_gateway_with_starting_function("max_buffer_bytes = '32MiB'");
    let mut light_client = RawHttp2Client::connect(&gateway, 100, 0);
    assert!(light_client.synchronize());
    let frames = encode_requests(32, END_STREAM, &encode_expanding_head("/starting"));
    assert_memory_bound(&gateway, 64, || {
        (2..26).map(|client| send_http2_load(&gateway, client, 1, &frames)).collect::<Vec<_>>()
    });
    assert!(light_client.synchronize());
}

#[test]
fn trusted_proxy_is_not_subject_to_the_client_budget() {
    let gateway = start_gateway_with_starting_function("clients.trusted_proxies = '127.0.0.2'");
    let frames = encode_requests(50, END_STREAM, &encode_expanding_head("/starting"));
    let mut clients = send_http2_load(&gateway, CLIENT, 10, &frames);
    clients.retain_mut(RawHttp2Client::synchronize);
    assert_eq!(clients.len(), 10);
}

#[tokio::test(flavor = "multi_thread")]
async fn client_with_100_blocked_bidirectional_streams_is_not_shed() {
    const BODY_BYTES: usize = 1 << 20;
    let gateway = start_http2_gateway(start_http2_echo_upstream(), "");
    let stream = tokio::net::TcpStream::connect(gateway.address).await.unwrap();
    let mut builder = h2::client::Builder::new();
    let mut client =
        start_http2_client(builder.initial_connection_window_size(1 << 30), stream).await;
    let mut responses = Vec::new();
    for _ in 0..100 {
        let request = Request::post("http://a/echo").body(()).unwrap();
        let (response, mut body) = client.send_request(request, false).unwrap();
        body.send_data(Bytes::from_static(&[0; BODY_BYTES]), true).unwrap();
        responses.push(await_with_timeout(response).await.unwrap().into_body());
    }
    wait_until_memory_is_stable(&gateway);
    let readers = responses.into_iter().map(|mut body| {
        tokio::spawn(async move { read_http2_body(&mut body).await.unwrap().len() })
    });
    for reader in readers.collect::<Vec<_>>() {
        assert_eq!(reader.await.unwrap(), BODY_BYTES);
    }
}

#[test]
fn idle_connection_uses_at_most_16_kb() {
    const CONNECTION_COUNT: u64 = 2000;
    let gateway =
        start_echo_gateway(&format!("{LONG_TIMEOUTS}workers = 1\nclients.exempt = '127.0.0.1'"));
    let open_connections = |count| {
        let mut connections: Vec<_> = (0..count).map(|_| gateway.connect()).collect();
        for connection in &mut connections {
            assert_eq!(connection.send_request("GET /", &[], b"").status, 200);
        }
        (connections, gateway.process.get_status_kilobytes("RssAnon"))
    };
    let (_warm_up, initial_kilobytes) = open_connections(200);
    let (_measured, final_kilobytes) = open_connections(CONNECTION_COUNT);
    let byte_count = final_kilobytes.saturating_sub(initial_kilobytes) * 1024 / CONNECTION_COUNT;
    println!("{byte_count} bytes per connection");
    assert!(byte_count <= 16_000, "{byte_count} bytes per connection");
}

/// Waits until the gateway's peak RSS is unchanged for 30 polls. It is for loads whose progress the
/// protocol does not let a client observe.
pub fn wait_until_memory_is_stable(gateway: &Gateway) {
    let mut samples = Vec::new();
    wait_until("the peak RSS to be stable", || {
        samples.push(gateway.process.get_status_kilobytes("VmHWM"));
        samples.iter().rev().nth(30) == samples.last()
    });
}
