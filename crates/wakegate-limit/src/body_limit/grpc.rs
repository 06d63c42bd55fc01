//! Parses gRPC's length-prefixed message framing.

/// One compression flag byte, then a big-endian `u32` length.
const PREFIX_BYTES: usize = 5;

/// An incremental parser that checks each message's length prefix and skips its payload.
#[derive(Clone, Debug)]
pub(super) struct GrpcMessageParser {
    max_message_bytes: u64,
    prefix: [u8; PREFIX_BYTES],
    /// The number of bytes of `prefix` received so far.
    prefix_length: usize,
    remaining_payload_bytes: u64,
}

impl GrpcMessageParser {
    pub fn new(max_message_bytes: u64) -> Self {
        Self {
            max_message_bytes,
            prefix: [0; PREFIX_BYTES],
            prefix_length: 0,
            remaining_payload_bytes: 0,
        }
    }

    /// Parses `data`, the next chunk of the stream. Returns `false` if a prefix declares more than
    /// `max_message_bytes`.
    pub fn try_consume(&mut self, mut data: &[u8]) -> bool {
        loop {
            let skipped_bytes = self.remaining_payload_bytes.min(data.len() as u64);
            self.remaining_payload_bytes -= skipped_bytes;
            let Some((&byte, remainder)) = data[skipped_bytes as usize..].split_first() else {
                return true;
            };
            data = remainder;
            self.prefix[self.prefix_length] = byte;
            self.prefix_length += 1;
            if self.prefix_length == PREFIX_BYTES {
                let [_compression_flag, length @ ..] = self.prefix;
                self.prefix_length = 0;
                self.remaining_payload_bytes = u32::from_be_bytes(length).into();
                if self.remaining_payload_bytes > self.max_message_bytes {
                    return false;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn oversized_message_is_rejected_at_the_last_prefix_byte() {
        let mut parser = GrpcMessageParser::new(2);
        assert!(parser.try_consume(&[0, 0, 0, 0]));
        assert!(!parser.try_consume(&[3]));
    }

    #[test]
    fn payload_is_not_parsed_as_a_prefix() {
        let mut parser = GrpcMessageParser::new(5);
        assert!(parser.try_consume(&[0, 0, 0, 0, 5, 0xff, 0xff]));
        assert!(parser.try_consume(&[0xff, 0xff, 0xff]));
    }

    #[test]
    fn prefix_after_an_empty_message_is_checked() {
        assert!(!GrpcMessageParser::new(2).try_consume(&[0, 0, 0, 0, 0, 1, 0, 0, 0, 3]));
    }
}
