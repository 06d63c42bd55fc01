//! For any chunk size, a gRPC stream is accepted if and only if every message is within the limit.
#![no_main]

use wakegate_limit::internal::BodyLimitCounter;

libfuzzer_sys::fuzz_target!(|input: (u16, u8, &[u8])| {
    let (max_message_bytes, extra_chunk_bytes, stream) = input;
    let chunk_size = usize::from(extra_chunk_bytes) + 1;
    let mut remainder = stream;
    let mut is_within_limit = true;
    while let Some(([_, length @ ..], message)) = remainder.split_first_chunk::<5>() {
        let length = u32::from_be_bytes(*length);
        is_within_limit &= length <= max_message_bytes.into();
        remainder = message.get(length as usize..).unwrap_or_default();
    }
    let mut counter = BodyLimitCounter::for_grpc_messages(max_message_bytes.into());
    assert_eq!(stream.chunks(chunk_size).all(|data| counter.try_consume(&data)), is_within_limit);
});
