//! Clients that stop reading the responses of an HTTP/2 upstream.

use std::future::poll_fn;
use std::io::Read;

use bytes::Bytes;
use h2::SendStream;
use http::{Request, Response};
use tokio::sync::mpsc;

use crate::fixture::forwarding::*;
use crate::fixture::*;

/// Starts a gateway whose upstream responds with a head, and passes each response's stream to the
/// returned channel. `send_buffer_bytes` limits the capacity that a stream can get.
async fn start_streaming_upstream(
    send_buffer_bytes: usize,
) -> (Gateway, mpsc::UnboundedReceiver<SendStream<Bytes>>) {
    let (stream_sender, stream_receiver) = mpsc::unbounded_channel();
    let mut builder = h2::server::Builder::new();
    builder.max_send_buffer_size(send_buffer_bytes);
    let upstream = start_http2_upstream(builder, move |_, mut responder| {
        stream_sender.send(responder.send_response(Response::new(()), false).unwrap()).unwrap();
        std::future::ready(())
    });
    (start_http2_gateway(upstream.await, ""), stream_receiver)
}

async fn send_get(client: &mut h2::client::SendRequest<Bytes>) -> Response<h2::RecvStream> {
    let request = Request::get("http://app.test/").body(()).unwrap();
    await_with_timeout(client.send_request(request, true).unwrap().0).await.unwrap()
}

/// Sends `data` in frames of 4 bytes, no faster than the connection writes them.
async fn send_small_frames(stream: &mut SendStream<Bytes>, data: &Bytes) {
    stream.reserve_capacity(data.len());
    for frame in data.chunks(4) {
        while stream.capacity() < frame.len() {
            await_with_timeout(poll_fn(|cx| stream.poll_capacity(cx))).await.unwrap().unwrap();
        }
        stream.send_data(data.slice_ref(frame), false).unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn unread_small_frames_use_little_memory_and_do_not_affect_other_streams() {
    let (gateway, mut streams) = start_streaming_upstream(4096).await;
    let mut other_response = send_get(&mut connect_h2c(&gateway).await).await;
    let mut other_stream = streams.recv().await.unwrap();
    let mut unread_response = send_get(&mut connect_h2c_with_window(&gateway, 1024).await).await;
    let mut unread_stream = streams.recv().await.unwrap();
    let initial_kilobytes = gateway.process.get_status_kilobytes("VmRSS");

    // This fits in the stream window. As frames in h2's queue, it would take 30 MiB.
    let expected: Bytes = (0..120_000_u32).flat_map(u32::to_be_bytes).collect();
    send_small_frames(&mut unread_stream, &expected).await;
    other_stream.send_data("done".into(), true).unwrap();
    assert_eq!(read_http2_body(other_response.body_mut()).await.unwrap(), b"done");
    let added_kilobytes =
        gateway.process.get_status_kilobytes("VmRSS").saturating_sub(initial_kilobytes);
    assert!(added_kilobytes < 20 << 10, "RSS grew by {added_kilobytes} kB");

    unread_stream.send_data(Bytes::new(), true).unwrap();
    let received = read_http2_body(unread_response.body_mut()).await.unwrap();
    assert!(received == expected, "the {} received bytes differ", received.len());
}

#[tokio::test(flavor = "multi_thread")]
async fn windows_of_one_client_total_under_64_mib_and_the_first_is_large() {
    const MAX_WINDOW_BYTES: usize = 1 << 20;
    let (gateway, mut streams) = start_streaming_upstream(MAX_WINDOW_BYTES).await;
    let mut open_streams = Vec::new();
    let mut window_sizes = Vec::new();
    for _ in 0..4 {
        let mut client = connect_h2c_with_window(&gateway, 0).await;
        for _ in 0..64 {
            let response = send_get(&mut client).await;
            assert_eq!(response.status(), 200);
            let mut stream = streams.recv().await.unwrap();
            stream.reserve_capacity(MAX_WINDOW_BYTES);
            window_sizes.push(stream.capacity());
            open_streams.push((response, stream));
        }
    }
    assert_eq!(window_sizes[0], 512 << 10);
    assert_eq!(window_sizes.iter().min(), Some(&(64 << 10)));
    assert_eq!(window_sizes.iter().sum::<usize>(), 44 << 20);
}

const FRAME_DATA: u8 = 0;
const FRAME_HEADERS: u8 = 1;
const FRAME_RST_STREAM: u8 = 3;
const FRAME_SETTINGS: u8 = 4;
const FRAME_PING: u8 = 6;

fn encode_frame(frame_type: u8, flags: u8, stream_id: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[frame_type, flags], &stream_id.to_be_bytes(), payload].concat()
}

/// Responds to each request with a head. At the first reset, sends small frames on that stream as
/// if they had been in flight, and then ends stream 1. h2's server would discard those frames.
fn serve_frames_after_reset(mut connection: Connection) -> std::io::Result<()> {
    const FLAG_ACK: u8 = 1;
    const FLAG_END_STREAM: u8 = 1;
    const FLAG_END_HEADERS: u8 = 4;
    const HPACK_STATUS_200: u8 = 0x88;
    let mut preface = [0; 24];
    connection.get_reader().read_exact(&mut preface)?;
    connection.write(encode_frame(FRAME_SETTINGS, 0, 0, &[]));
    let mut has_sent_frames = false;
    loop {
        let mut header = [0; 9];
        connection.get_reader().read_exact(&mut header)?;
        let mut payload =
            vec![0; u32::from_be_bytes([0, header[0], header[1], header[2]]) as usize];
        connection.get_reader().read_exact(&mut payload)?;
        let stream_id = u32::from_be_bytes([header[5], header[6], header[7], header[8]]);
        match header[3] {
            FRAME_PING => connection.write(encode_frame(FRAME_PING, FLAG_ACK, 0, &payload)),
            FRAME_SETTINGS if header[4] != FLAG_ACK => {
                connection.write(encode_frame(FRAME_SETTINGS, FLAG_ACK, 0, &[]))
            }
            FRAME_HEADERS => {
                connection.write(encode_frame(
                    FRAME_HEADERS,
                    FLAG_END_HEADERS,
                    stream_id,
                    &[HPACK_STATUS_200],
                ));
            }
            FRAME_RST_STREAM if !has_sent_frames => {
                has_sent_frames = true;
                connection.write(encode_frame(FRAME_DATA, 0, stream_id, b"x").repeat(250_000));
                connection.write(encode_frame(FRAME_DATA, FLAG_END_STREAM, 1, b"done"));
            }
            _ => {}
        }
    }
}

#[test]
fn small_frames_of_a_cancelled_stream_do_not_affect_other_streams() {
    let upstream =
        start_scripted_upstream(|_, connection| drop(serve_frames_after_reset(connection)));
    let gateway = start_http2_gateway(upstream, "");
    let mut other = gateway.connect();
    other.send_head("GET /", &[]);
    let mut response = other.read_head();
    let mut cancelled = gateway.connect();
    cancelled.send_head("GET /", &[]);
    assert_eq!(cancelled.read_head().status, 200);
    drop(cancelled);
    other.read_body(&mut response).unwrap();
    assert_eq!(response.get_text(), "done");
}
