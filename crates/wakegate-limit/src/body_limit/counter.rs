//! Compares the declared and the actual size of a body with a limit.

use std::io::IoSlice;

use bytes::Buf;
use http::{HeaderMap, header::CONTENT_LENGTH};
use http_body::Body;

use super::grpc::GrpcMessageParser;

const MAX_SLICES: usize = 16;

/// Returns the declared minimum length of a request body: the larger of `Content-Length` in
/// `headers` and the lower size hint of `body`.
#[inline]
pub fn get_content_length(headers: &HeaderMap, body: &impl Body) -> u64 {
    let header_length =
        headers.get(CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
    body.size_hint().lower().max(header_length.unwrap_or(0))
}

/// Counts body bytes against a limit, either for the whole body or per gRPC message.
#[derive(Clone, Debug)]
pub struct BodyLimitCounter {
    mode: CountingMode,
}

#[derive(Clone, Debug)]
enum CountingMode {
    WholeBody { remaining_bytes: u64 },
    GrpcMessages(GrpcMessageParser),
}

impl BodyLimitCounter {
    /// Allows `max_bytes` in total.
    pub fn for_whole_body(max_bytes: u64) -> Self {
        Self { mode: CountingMode::WholeBody { remaining_bytes: max_bytes } }
    }

    /// Allows any number of gRPC messages of at most `max_message_bytes` each.
    pub fn for_grpc_messages(max_message_bytes: u64) -> Self {
        Self { mode: CountingMode::GrpcMessages(GrpcMessageParser::new(max_message_bytes)) }
    }

    /// Counts `data`, the next chunk of the body. Returns `false` if it exceeds the limit.
    ///
    /// For gRPC messages, `data` must expose all of its bytes in at most 16 slices.
    #[must_use]
    pub fn try_consume(&mut self, data: &impl Buf) -> bool {
        match &mut self.mode {
            CountingMode::WholeBody { remaining_bytes } => {
                let byte_count = data.remaining() as u64;
                if byte_count > *remaining_bytes {
                    return false;
                }
                *remaining_bytes -= byte_count;
                true
            }
            CountingMode::GrpcMessages(parser) => {
                let mut slices = [IoSlice::new(&[]); MAX_SLICES];
                let slice_count = data.chunks_vectored(&mut slices);
                let slices = &slices[..slice_count];
                // Unparsed bytes could hide a length prefix.
                slices.iter().map(|slice| slice.len()).sum::<usize>() == data.remaining()
                    && slices.iter().all(|slice| parser.try_consume(slice))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_body_limit_is_inclusive_and_cumulative() {
        let mut counter = BodyLimitCounter::for_whole_body(4);
        assert!(counter.try_consume(&b"abc".as_slice()));
        assert!(counter.try_consume(&b"d".as_slice()));
        assert!(!counter.try_consume(&b"e".as_slice()));
    }

    #[test]
    fn content_length_is_the_larger_of_header_and_size_hint() {
        let body = String::from("12345");
        for (header_value, expected) in [("9", 9), ("2", 5), ("invalid", 5)] {
            let value = http::HeaderValue::from_static(header_value);
            let headers = HeaderMap::from_iter([(CONTENT_LENGTH, value)]);
            assert_eq!(get_content_length(&headers, &body), expected, "{header_value}");
        }
    }
}
