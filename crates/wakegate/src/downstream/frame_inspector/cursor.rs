//! Splits an HTTP/2 byte stream into frames (RFC 9113, section 4.1) without buffering payloads.

const FRAME_HEADER_BYTES: usize = 9;

pub const DATA: u8 = 0x0;
pub const HEADERS: u8 = 0x1;
pub const RST_STREAM: u8 = 0x3;
pub const GOAWAY: u8 = 0x7;
pub const CONTINUATION: u8 = 0x9;

pub const END_STREAM: u8 = 0x1;
pub const END_HEADERS: u8 = 0x4;
pub const PADDED: u8 = 0x8;
pub const PRIORITY: u8 = 0x20;

/// The fixed fields of a frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FrameHeader {
    pub payload_length: usize,
    pub frame_type: u8,
    pub flags: u8,
    pub stream_id: u32,
}

impl FrameHeader {
    fn parse(bytes: &[u8; FRAME_HEADER_BYTES]) -> Self {
        Self {
            payload_length: u32::from_be_bytes([0, bytes[0], bytes[1], bytes[2]]) as usize,
            frame_type: bytes[3],
            flags: bytes[4],
            stream_id: u32::from_be_bytes([bytes[5] & 0x7f, bytes[6], bytes[7], bytes[8]]),
        }
    }

    pub fn has_flag(self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

/// A contiguous part of one frame's payload. It is empty only if the payload is.
pub struct FrameFragment<'a> {
    pub header: FrameHeader,
    pub payload: &'a [u8],
    pub is_first: bool,
    pub is_last: bool,
}

/// A position in a sequence of frames.
#[derive(Clone, Default)]
pub struct FrameCursor {
    header_buffer: [u8; FRAME_HEADER_BYTES],
    header_length: usize,
    payload_offset: usize,
}

impl FrameCursor {
    /// Consumes bytes from `input`, and returns the next fragment unless `input` ends before it.
    pub fn next_fragment<'a>(&mut self, input: &mut &'a [u8]) -> Option<FrameFragment<'a>> {
        let header_bytes = take_prefix(input, FRAME_HEADER_BYTES - self.header_length);
        self.header_buffer[self.header_length..][..header_bytes.len()]
            .copy_from_slice(header_bytes);
        self.header_length += header_bytes.len();
        if self.header_length < FRAME_HEADER_BYTES {
            return None;
        }
        let header = FrameHeader::parse(&self.header_buffer);
        let payload = take_prefix(input, header.payload_length - self.payload_offset);
        let is_first = self.payload_offset == 0;
        self.payload_offset += payload.len();
        let is_last = self.payload_offset == header.payload_length;
        if is_last {
            *self = Self::default();
        } else if payload.is_empty() {
            return None;
        }
        Some(FrameFragment { header, payload, is_first, is_last })
    }
}

/// Removes and returns up to `max_length` bytes from the start of `input`.
pub fn take_prefix<'a>(input: &mut &'a [u8], max_length: usize) -> &'a [u8] {
    let (prefix, rest) = input.split_at(max_length.min(input.len()));
    *input = rest;
    prefix
}
