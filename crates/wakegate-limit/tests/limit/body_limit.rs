//! The body size counter.

use bytes::Bytes;
use proptest::prelude::*;
use wakegate_limit::internal::BodyLimitCounter;

use crate::fixture::build_proptest_config;

proptest! {
    #![proptest_config(build_proptest_config(300))]
    #[test]
    fn grpc_limit_applies_per_message_for_any_chunk_size(
        lengths in prop::collection::vec(0..22_u32, 0..8),
        chunk_size in 1..40_usize,
    ) {
        let encode_message = |&length: &u32| [&[0][..], &length.to_be_bytes(), &vec![0xff; length as usize]].concat();
        let stream: Vec<u8> = lengths.iter().flat_map(encode_message).collect();
        let mut counter = BodyLimitCounter::for_grpc_messages(20);
        let is_admitted = stream.chunks(chunk_size).all(|chunk| counter.try_consume(&Bytes::copy_from_slice(chunk)));
        assert_eq!(is_admitted, lengths.iter().all(|&length| length <= 20));
    }
}
