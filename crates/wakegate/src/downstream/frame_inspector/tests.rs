use std::iter::once;

use h2::Reason;
use http::StatusCode;

use super::cursor::{DATA, END_HEADERS, END_STREAM, FrameCursor, GOAWAY, HEADERS, RST_STREAM};
use super::hpack::RetentionEstimator;
use super::inspector::FrameInspector;

/// `GET`, `http` and `/` from the static table.
const GET_BLOCK: [u8; 3] = [0x82, 0x86, 0x84];
/// Inserts `:path: /a` into the dynamic table.
const PATH_INSERTION: [u8; 4] = [0x44, 2, b'/', b'a'];

fn encode_frame(frame_type: u8, flags: u8, stream_id: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[frame_type, flags], &stream_id.to_be_bytes(), payload].concat()
}

fn encode_reset(stream_id: u32, reason: Reason) -> Vec<u8> {
    encode_frame(RST_STREAM, 0, stream_id, &u32::from(reason).to_be_bytes())
}

/// An inspector that has read the preface and a HEADERS frame with `flags` for stream 1.
fn build_inspector(flags: u8) -> FrameInspector {
    let mut inspector = FrameInspector::default();
    inspector.record_input(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
    inspector.record_input(&encode_frame(HEADERS, flags, 1, &GET_BLOCK));
    inspector
}

fn collect_rejections(inspector: &mut FrameInspector, output: &[u8]) -> Vec<StatusCode> {
    let mut statuses = Vec::new();
    inspector.find_rejections(once(output), |status| statuses.push(status));
    statuses
}

#[test]
fn cursor_yields_the_same_frames_for_every_read_size() {
    let payloads: [&[u8]; 3] = [b"first", b"", b"third payload"];
    let input = payloads.map(|payload| encode_frame(DATA, 0, 1, payload)).concat();
    for read_size in 1..=input.len() {
        let mut cursor = FrameCursor::default();
        let mut frames = Vec::new();
        for mut buffer in input.chunks(read_size) {
            while let Some(fragment) = cursor.next_fragment(&mut buffer) {
                let mut frame =
                    if fragment.is_first { Vec::new() } else { frames.pop().unwrap_or_default() };
                frame.extend_from_slice(fragment.payload);
                frames.push(frame);
            }
        }
        assert_eq!(frames, payloads, "read_size={read_size}");
    }
}

#[test]
fn reset_of_an_unaccepted_stream_is_reported_once() {
    let mut inspector = build_inspector(END_HEADERS | END_STREAM);
    let reset = encode_reset(1, Reason::PROTOCOL_ERROR);
    assert_eq!(collect_rejections(&mut inspector, &reset), [StatusCode::BAD_REQUEST]);
    assert!(collect_rejections(&mut inspector, &reset).is_empty());
}

#[test]
fn rejection_is_found_after_a_partial_write() {
    let mut inspector = build_inspector(END_HEADERS | END_STREAM);
    let output = [encode_frame(DATA, 0, 7, &[3; 20]), encode_frame(HEADERS, 5, 1, &[0])].concat();
    inspector.record_output(once(&output[..]), 12);
    let statuses = collect_rejections(&mut inspector, &output[12..]);
    assert_eq!(statuses, [StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE]);
}

#[test]
fn refused_stream_is_not_malformed() {
    let mut inspector = build_inspector(END_HEADERS | END_STREAM);
    assert!(
        collect_rejections(&mut inspector, &encode_reset(1, Reason::REFUSED_STREAM)).is_empty()
    );
}

#[test]
fn reset_of_an_accepted_stream_is_not_reported() {
    let mut inspector = build_inspector(END_HEADERS | END_STREAM);
    inspector.record_accepted_stream(1, 1);
    assert!(collect_rejections(&mut inspector, &encode_reset(1, Reason::CANCEL)).is_empty());
}

#[test]
fn only_a_goaway_with_an_error_is_reported() {
    let mut inspector = build_inspector(END_HEADERS | END_STREAM);
    assert!(collect_rejections(&mut inspector, &encode_frame(GOAWAY, 0, 0, &[0; 8])).is_empty());
    let goaway = encode_frame(GOAWAY, 0, 0, &[0, 0, 0, 0, 0, 0, 0, 1]);
    assert_eq!(collect_rejections(&mut inspector, &goaway), [StatusCode::BAD_REQUEST]);
}

#[test]
fn request_body_counts_until_it_is_consumed_or_dropped() {
    let mut inspector = build_inspector(END_HEADERS);
    let initial_bytes = inspector.estimate_memory();
    inspector.record_input(&encode_frame(DATA, 0, 1, &[0; 16_000]));
    assert!(inspector.estimate_memory() >= initial_bytes + 16_000);
    inspector.record_consumed_data(1, 12_000);
    assert!((4000..8000).contains(&(inspector.estimate_memory() - initial_bytes)));
    inspector.record_dropped_body(1);
    inspector.record_input(&encode_frame(DATA, 0, 1, &[0; 16_000]));
    assert!(inspector.estimate_memory() < initial_bytes + 1000);
}

#[test]
fn trailers_count_at_their_decoded_size() {
    let mut inspector = build_inspector(END_HEADERS);
    inspector.record_input(&encode_frame(HEADERS, END_HEADERS | END_STREAM, 1, &[0xbe; 1500]));
    assert!(inspector.estimate_memory() > 200_000);
}

#[test]
fn inserted_pseudo_header_retains_its_read_buffer_until_it_is_evicted() {
    let mut estimator = RetentionEstimator::default();
    estimator.record_input(16_000);
    estimator.record_block(&PATH_INSERTION);
    assert_eq!(estimator.get_retained_bytes(), 16_000);
    // Inserts `user-agent: a`, which h2 copies.
    estimator.record_input(16_000);
    estimator.record_block(&[0x7a, 1, b'a'].repeat(250));
    assert_eq!(estimator.get_retained_bytes(), 0);
}

#[test]
fn random_input_and_output_do_not_panic_or_grow_the_estimate_without_bound() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut inspector = build_inspector(END_HEADERS);
    for _ in 0..5000 {
        let payload: Vec<_> = (0..rng.usize(..40)).map(|_| rng.u8(..)).collect();
        let frame = encode_frame(rng.u8(..10), rng.u8(..), rng.u32(..200), &payload);
        for buffer in frame.chunks(rng.usize(1..50)) {
            inspector.record_input(buffer);
            collect_rejections(&mut inspector, buffer);
            inspector.record_output(once(buffer), buffer.len());
        }
    }
    assert!(inspector.estimate_memory() < 4 << 20);
}

#[test]
fn blocked_write_is_charged_only_for_unanswered_streams() {
    let mut inspector = build_inspector(END_STREAM);
    let unblocked_bytes = inspector.estimate_memory();
    inspector.record_blocked_write();
    assert!(inspector.estimate_memory() > unblocked_bytes);

    let response_head = encode_frame(HEADERS, END_HEADERS, 1, &[0x88]);
    inspector.record_output(once(&response_head[..]), response_head.len());
    inspector.record_blocked_write();
    assert_eq!(inspector.estimate_memory(), unblocked_bytes);
}
