use std::future::poll_fn;

use h2::SendStream;
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;

use super::*;

const WINDOW_BYTES: usize = 60_000;
const READ_QUOTA: usize = 4096;

/// Opens a connection with one stream. Returns both ends of its response body.
async fn open_response_stream() -> (SendStream<Bytes>, H2Body) {
    let (client_io, server_io) = tokio::io::duplex(1 << 20);
    let buffers = ReceiveBuffers::new(READ_QUOTA);
    let (mut sender, mut connection) = h2::client::Builder::new()
        .initial_window_size(WINDOW_BYTES as u32)
        // Far below the overhead of a window of small frames, so h2 fails unless they are drained.
        .data_frame_budget(READ_QUOTA * 128)
        .handshake::<_, Bytes>(buffers.wrap_io(client_io))
        .await
        .expect("client handshake");
    let connection_buffers = buffers.clone();
    tokio::spawn(poll_fn(move |cx| {
        connection_buffers.begin_poll();
        Pin::new(&mut connection).poll(cx)
    }));
    let request = Request::get("http://localhost/").body(()).expect("request");
    let (response, _) = sender.send_request(request, true).expect("send request");

    let mut server = h2::server::handshake(server_io).await.expect("server handshake");
    let (_, mut responder) = server.accept().await.expect("open connection").expect("request");
    tokio::spawn(async move { server.accept().await });
    let send_stream = responder.send_response(Response::new(()), false).expect("send response");
    (send_stream, buffers.wrap_stream(response.await.expect("response").into_body()))
}

/// Sends `frame_count` frames that each hold their 4-byte index. Returns their concatenation.
fn send_small_frames(stream: &mut SendStream<Bytes>, frame_count: u32) -> Vec<u8> {
    let data: Vec<u8> = (0..frame_count).flat_map(u32::to_be_bytes).collect();
    for frame in data.chunks(4) {
        stream.send_data(Bytes::copy_from_slice(frame), false).expect("send data");
    }
    data
}

/// With a paused clock, a sleep ends only when no task can make progress.
async fn run_until_idle() {
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
}

#[tokio::test(start_paused = true)]
async fn unread_small_frames_are_compacted_and_limited_to_the_window() {
    let (mut send_stream, body) = open_response_stream().await;
    let expected = send_small_frames(&mut send_stream, 40_000);
    let trailers = HeaderMap::from_iter([(http::header::ETAG, 1.into())]);
    send_stream.send_trailers(trailers.clone()).expect("send trailers");
    run_until_idle().await;
    {
        let buffered = &mut body.buffers.streams.lock()[body.key];
        assert_eq!(buffered.get_unreleased_byte_count(), WINDOW_BYTES);
        assert!(buffered.buffered_byte_count >= WINDOW_BYTES - READ_QUOTA);
        assert_eq!(buffered.blocks.len(), WINDOW_BYTES.div_ceil(MAX_BLOCK_BYTES));
    }
    let collected = body.collect().await.expect("body");
    assert_eq!(collected.trailers(), Some(&trailers));
    assert_eq!(collected.to_bytes(), expected);
}

#[tokio::test(start_paused = true)]
async fn body_does_not_end_before_its_drained_data_is_read() {
    let (mut send_stream, mut body) = open_response_stream().await;
    send_stream.send_data(vec![7; 1000].into(), true).expect("send data");
    run_until_idle().await;
    body.buffers.streams.lock()[body.key].drain_frames();
    assert!(body.buffers.streams.lock()[body.key].stream.is_end_stream());
    assert!(!body.is_end_stream());
    body.frame().await.expect("frame").expect("data");
    assert!(body.is_end_stream());
}

#[tokio::test(start_paused = true)]
async fn reset_is_reported_after_the_data_that_preceded_it() {
    let (mut send_stream, mut body) = open_response_stream().await;
    let expected = send_small_frames(&mut send_stream, 2000);
    run_until_idle().await;
    send_stream.send_reset(h2::Reason::INTERNAL_ERROR);
    run_until_idle().await;
    let mut received = Vec::new();
    let error = loop {
        match body.frame().await.expect("error before end of stream") {
            Ok(frame) => received.extend_from_slice(frame.data_ref().expect("data")),
            Err(error) => break error,
        }
    };
    assert_eq!(received, expected);
    assert_eq!(error.reason(), Some(h2::Reason::INTERNAL_ERROR));
}
