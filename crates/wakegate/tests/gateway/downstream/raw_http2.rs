//! An HTTP/2 client that writes frames exactly as given.

use std::io::{self, Read, Write};

use crate::fixture::*;

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

pub const DATA: u8 = 0x0;
pub const HEADERS: u8 = 0x1;
pub const RST_STREAM: u8 = 0x3;
pub const SETTINGS: u8 = 0x4;
pub const PING: u8 = 0x6;
pub const GOAWAY: u8 = 0x7;
pub const WINDOW_UPDATE: u8 = 0x8;
pub const CONTINUATION: u8 = 0x9;
/// Receivers ignore frames of this type.
pub const UNKNOWN: u8 = 0xf0;

pub const ACK: u8 = 0x1;
pub const END_STREAM: u8 = 0x1;
pub const END_HEADERS: u8 = 0x4;

pub const MAX_FRAME_BYTES: usize = 16_384;

pub fn encode_frame(frame_type: u8, flags: u8, stream_id: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[frame_type, flags], &stream_id.to_be_bytes(), payload].concat()
}

/// Encodes a field that is not indexed. `name` and `value` must be shorter than 127 bytes.
pub fn encode_field(name: &str, value: &str) -> Vec<u8> {
    [&[0, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
}

/// Encodes the pseudo-headers of a request.
pub fn encode_head(method: &str, path: &str) -> Vec<u8> {
    let fields = [(":method", method), (":scheme", "http"), (":authority", "a"), (":path", path)];
    fields.map(|(name, value)| encode_field(name, value)).concat()
}

/// Encodes a HEADERS frame with `flags` and `block` for each of the first `count` streams.
pub fn encode_requests(count: u32, flags: u8, block: &[u8]) -> Vec<u8> {
    let encode_request = |index| encode_frame(HEADERS, END_HEADERS | flags, 2 * index + 1, block);
    (0..count).map(encode_request).collect::<Vec<_>>().concat()
}

/// A frame from the gateway.
pub struct Frame {
    pub frame_type: u8,
    pub flags: u8,
    pub stream_id: u32,
}

pub struct RawHttp2Client {
    pub connection: Connection,
}

impl RawHttp2Client {
    /// Connects from 127.0.0.`client`, with a stream window of `window_bytes`.
    pub fn connect(gateway: &Gateway, client: u8, window_bytes: u32) -> Self {
        let connection = gateway.connect_as(client);
        connection.get_stream().set_write_timeout(Some(TEST_TIMEOUT)).unwrap();
        let mut client = Self { connection };
        let window_setting = [&[0, 4], &window_bytes.to_be_bytes()[..]].concat();
        let settings = encode_frame(SETTINGS, 0, 0, &window_setting);
        client.send(&[PREFACE, &settings, &encode_frame(SETTINGS, ACK, 0, &[])].concat());
        client
    }

    /// Writes `bytes`. An error is ignored, because the gateway may close the connection.
    pub fn send(&mut self, bytes: &[u8]) {
        let _ = self.connection.get_stream().write_all(bytes);
    }

    pub fn read_frame(&mut self) -> io::Result<Frame> {
        let reader = self.connection.get_reader();
        let mut header = [0; 9];
        reader.read_exact(&mut header)?;
        let length = u32::from_be_bytes([0, header[0], header[1], header[2]]);
        reader.read_exact(&mut vec![0; length as usize])?;
        let stream_id = u32::from_be_bytes([header[5], header[6], header[7], header[8]]);
        Ok(Frame { frame_type: header[3], flags: header[4], stream_id })
    }

    /// Returns the next frame that has one of `frame_types`.
    pub fn read_frame_of_type(&mut self, frame_types: &[u8]) -> io::Result<Frame> {
        loop {
            let frame = self.read_frame()?;
            if frame_types.contains(&frame.frame_type) {
                return Ok(frame);
            }
        }
    }

    /// Waits until the gateway has processed all frames sent so far. Returns `false` if it closes
    /// the connection instead.
    pub fn synchronize(&mut self) -> bool {
        self.send(&encode_frame(PING, 0, 0, &[0; 8]));
        self.read_frame_of_type(&[PING]).is_ok_and(|frame| frame.flags == ACK)
    }
}
