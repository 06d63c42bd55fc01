//! The cost of received bytes against a connection's read quota.

const FRAME_HEADER_BYTES: usize = 9;
const CLIENT_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// From this payload size on, h2's per-frame overhead is negligible.
const LARGE_FRAME_BYTES: usize = 4 << 10;
/// The payload of a large frame costs one unit per this many bytes. Suspending a bulk transfer as
/// often as a stream of small frames would multiply its system calls.
const LARGE_FRAME_BYTES_PER_UNIT: usize = 8;

/// Tracks the frame boundaries of one direction of a connection. It does not validate frames.
#[derive(Default)]
pub struct ReadCostMeter {
    header: [u8; FRAME_HEADER_BYTES],
    /// The number of bytes of the next `header` that have been received.
    header_length: usize,
    remaining_payload_bytes: usize,
    is_large_frame: bool,
}

impl ReadCostMeter {
    /// Returns the cost of `data`, the next bytes of the connection: one unit per byte, or less in
    /// a large frame. It is zero only if `data` is empty.
    pub fn measure_cost(&mut self, mut data: &[u8]) -> usize {
        let mut cost = 0;
        while !data.is_empty() {
            if self.remaining_payload_bytes > 0 {
                let length = self.remaining_payload_bytes.min(data.len());
                let bytes_per_unit =
                    if self.is_large_frame { LARGE_FRAME_BYTES_PER_UNIT } else { 1 };
                cost += length.div_ceil(bytes_per_unit);
                self.remaining_payload_bytes -= length;
                data = &data[length..];
                continue;
            }
            let length = (FRAME_HEADER_BYTES - self.header_length).min(data.len());
            self.header[self.header_length..][..length].copy_from_slice(&data[..length]);
            self.header_length += length;
            cost += length;
            data = &data[length..];
            if self.header_length == FRAME_HEADER_BYTES {
                self.begin_payload();
            }
        }
        cost
    }

    fn begin_payload(&mut self) {
        self.header_length = 0;
        // As a frame header, the preface declares 5 MB, which h2 rejects as too large.
        self.remaining_payload_bytes = if CLIENT_PREFACE.starts_with(&self.header) {
            CLIENT_PREFACE.len() - FRAME_HEADER_BYTES
        } else {
            u32::from_be_bytes([0, self.header[0], self.header[1], self.header[2]]) as usize
        };
        self.is_large_frame = self.remaining_payload_bytes >= LARGE_FRAME_BYTES;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode_data_frame(payload_length: usize) -> Vec<u8> {
        let length = (payload_length as u32).to_be_bytes();
        [&length[1..], &[0, 0, 0, 0, 0, 1], &vec![0xff; payload_length]].concat()
    }

    #[test]
    fn small_frames_cost_their_size_however_the_reads_are_split() {
        let frames = [0, 1, 4, LARGE_FRAME_BYTES - 1, 4].map(encode_data_frame).concat();
        for data in [[CLIENT_PREFACE, &frames].concat(), frames] {
            for read_length in [1, 7, 10, 8192] {
                let mut meter = ReadCostMeter::default();
                let cost: usize =
                    data.chunks(read_length).map(|read| meter.measure_cost(read)).sum();
                assert_eq!(cost, data.len(), "read_length={read_length}");
            }
        }
    }

    #[test]
    fn only_the_payload_of_a_large_frame_is_discounted() {
        let data = [16_384, 4].map(encode_data_frame).concat();
        assert_eq!(ReadCostMeter::default().measure_cost(&data), 9 + 2048 + 9 + 4);
    }
}
