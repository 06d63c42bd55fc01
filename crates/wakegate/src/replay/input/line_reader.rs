//! Splits a plain or gzipped stream into lines of bounded length, with lookahead.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;

pub const MAX_LINE_BYTES: usize = 1 << 20;
const MAX_LOOKAHEAD_LINES: usize = 1000;
const MAX_LOOKAHEAD_BYTES: usize = 2 << 20;
const READ_BUFFER_BYTES: usize = 256 << 10;
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];

pub struct LineReader {
    reader: Box<dyn BufRead>,
    lookahead: VecDeque<Vec<u8>>,
    /// An error from reading ahead, which is returned after the lines that precede it.
    deferred_error: Option<io::Error>,
}

impl LineReader {
    /// Decompresses `stream` if it starts with the gzip magic number.
    pub fn new(stream: impl Read + 'static) -> io::Result<Self> {
        let mut buffered = BufReader::with_capacity(READ_BUFFER_BYTES, stream);
        let reader: Box<dyn BufRead> = if buffered.fill_buf()?.starts_with(GZIP_MAGIC) {
            Box::new(BufReader::with_capacity(READ_BUFFER_BYTES, MultiGzDecoder::new(buffered)))
        } else {
            Box::new(buffered)
        };
        Ok(Self { reader, lookahead: VecDeque::new(), deferred_error: None })
    }

    /// Replaces `line` with the next line. Returns `false` at the end of the stream.
    ///
    /// A line longer than [`MAX_LINE_BYTES`] is truncated to one byte more than that.
    pub fn read_line(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        if let Some(next_line) = self.lookahead.pop_front() {
            *line = next_line;
            return Ok(true);
        }
        match self.deferred_error.take() {
            Some(error) => Err(error),
            None => self.read_from_stream(line),
        }
    }

    /// Returns the next lines, up to the lookahead limits, without consuming them.
    pub fn peek_lines(&mut self) -> impl Iterator<Item = Cow<'_, str>> {
        let mut byte_count: usize = self.lookahead.iter().map(Vec::len).sum();
        while self.deferred_error.is_none()
            && self.lookahead.len() < MAX_LOOKAHEAD_LINES
            && byte_count < MAX_LOOKAHEAD_BYTES
        {
            let mut line = Vec::new();
            match self.read_from_stream(&mut line) {
                Ok(true) => {
                    byte_count += line.len();
                    self.lookahead.push_back(line);
                }
                Ok(false) => break,
                Err(error) => self.deferred_error = Some(error),
            }
        }
        self.lookahead.iter().map(|line| decode_line(line))
    }

    fn read_from_stream(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        line.clear();
        self.reader.by_ref().take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', line)?;
        if line.len() > MAX_LINE_BYTES && !line.ends_with(b"\n") {
            self.reader.skip_until(b'\n')?;
        }
        Ok(!line.is_empty())
    }
}

/// Decodes `line` as lossy UTF-8, without a byte order mark or line terminator.
pub fn decode_line(line: &[u8]) -> Cow<'_, str> {
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let line = line.strip_suffix(b"\r").unwrap_or(line);
    // Strict validation is much faster than lossy decoding, and nearly all lines are valid.
    match str::from_utf8(line) {
        Ok(text) => text.into(),
        Err(_) => String::from_utf8_lossy(line),
    }
}
