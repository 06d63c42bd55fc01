//! Splits a child's output into lines and logs them, with a rate limit on lines and bytes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::recent_output::RecentOutput;
use crate::telemetry::escape_control_chars;

/// A longer line is logged as several.
const MAX_LINE_BYTES: usize = 8 << 10;
/// The burst is sized for a verbose boot log.
const BURST: Budget = Budget { line_count: 5000, byte_count: 512 << 10 };
/// What each [`REFILL_INTERVAL`] adds to the budget.
const REFILL: Budget = Budget { line_count: 500, byte_count: 64 << 10 };
const REFILL_INTERVAL: Duration = Duration::from_secs(1);
/// The end of the dropped output is retained, up to this size and [`MAX_TAIL_LINES`], and is
/// logged with the count. It usually says why a process failed.
const MAX_TAIL_BYTES: usize = 4 << 10;
const MAX_TAIL_LINES: usize = 50;

/// How much can be logged. The last line may exceed `byte_count`.
#[derive(Clone, Copy)]
struct Budget {
    line_count: usize,
    byte_count: usize,
}

/// The output that has been received since the budget was exhausted.
#[derive(Default)]
struct DroppedOutput {
    line_count: u64,
    byte_count: u64,
    tail: Vec<u8>,
}

/// The destination of a [`LineLogger`].
pub(super) trait LineSink {
    fn log_line(&mut self, line: &str);
    fn log_dropped_output(&mut self, line_count: u64, byte_count: u64);
}

/// The gateway's log, with `function_name` as the `function` field.
pub(super) struct FunctionLog {
    pub function_name: Arc<str>,
    /// Also receives each line, whatever the log level.
    pub recent_output: Arc<RecentOutput>,
}

impl LineSink for FunctionLog {
    fn log_line(&mut self, line: &str) {
        tracing::info!(function = &*self.function_name, "| {line}");
        self.recent_output.push_line(line);
    }

    fn log_dropped_output(&mut self, dropped_lines: u64, dropped_bytes: u64) {
        tracing::warn!(
            function = &*self.function_name,
            dropped_lines,
            dropped_bytes,
            "output dropped"
        );
    }
}

/// Logs the output of one child to `sink`. Dropping it logs what is still buffered.
pub(super) struct LineLogger<S: LineSink = FunctionLog> {
    sink: S,
    budget: Budget,
    refilled_at: Instant,
    /// An unterminated line, shorter than [`MAX_LINE_BYTES`].
    partial_line: Vec<u8>,
    dropped: DroppedOutput,
    last_line: String,
}

impl<S: LineSink> LineLogger<S> {
    pub fn new(sink: S, now: Instant) -> Self {
        Self {
            sink,
            budget: BURST,
            refilled_at: now,
            partial_line: Vec::new(),
            dropped: DroppedOutput::default(),
            last_line: String::new(),
        }
    }

    /// Logs the complete lines of `output`, which was read at `now`, and drops what exceeds the
    /// budget. An empty `output` only refills the budget and reports earlier drops.
    pub fn write_output(&mut self, mut output: &[u8], now: Instant) {
        self.refill_budget(now);
        while !output.is_empty() {
            if self.budget.line_count == 0 || self.budget.byte_count == 0 {
                self.drop_output(output);
                return;
            }
            let window = &output[..output.len().min(MAX_LINE_BYTES - self.partial_line.len())];
            let newline_index = memchr::memchr(b'\n', window);
            let length = newline_index.map_or(window.len(), |index| index + 1);
            self.partial_line.extend_from_slice(&output[..length]);
            output = &output[length..];
            if newline_index.is_some() || self.partial_line.len() == MAX_LINE_BYTES {
                self.flush_partial_line();
            }
        }
    }

    /// Counts `byte_count` bytes that the reader skipped as dropped. Their lines are not counted.
    pub fn record_skipped_bytes(&mut self, byte_count: u64) {
        self.dropped.byte_count += byte_count;
    }

    /// Whether there is dropped output that has not been reported yet.
    pub fn has_dropped_output(&self) -> bool {
        self.dropped.byte_count > 0
    }

    /// Logs what is buffered regardless of the budget, and returns the last non-empty line.
    pub fn finish(&mut self) -> String {
        self.report_dropped_output();
        self.flush_partial_line();
        std::mem::take(&mut self.last_line)
    }

    fn refill_budget(&mut self, now: Instant) {
        let interval_count = (now - self.refilled_at).div_duration_f64(REFILL_INTERVAL) as usize;
        if interval_count == 0 {
            return;
        }
        self.refilled_at = now;
        let line_count = self.budget.line_count + interval_count * REFILL.line_count;
        let byte_count = self.budget.byte_count + interval_count * REFILL.byte_count;
        self.budget.line_count = line_count.min(BURST.line_count);
        self.budget.byte_count = byte_count.min(BURST.byte_count);
        self.report_dropped_output();
    }

    fn drop_output(&mut self, output: &[u8]) {
        let dropped = &mut self.dropped;
        dropped.line_count += memchr::memchr_iter(b'\n', output).count() as u64;
        dropped.byte_count += output.len() as u64;
        dropped.tail.extend_from_slice(&output[output.len().saturating_sub(MAX_TAIL_BYTES)..]);
        dropped.tail.drain(..dropped.tail.len().saturating_sub(MAX_TAIL_BYTES));
    }

    /// Logs the counts of the dropped output, and then its retained tail.
    fn report_dropped_output(&mut self) {
        let DroppedOutput { line_count, byte_count, tail } = std::mem::take(&mut self.dropped);
        let first_line_index = memchr::memrchr_iter(b'\n', &tail).nth(MAX_TAIL_LINES);
        let tail = &tail[first_line_index.map_or(0, |index| index + 1)..];
        let tail_line_count = memchr::memchr_iter(b'\n', tail).count() as u64;
        if byte_count > tail.len() as u64 {
            self.sink
                .log_dropped_output(line_count - tail_line_count, byte_count - tail.len() as u64);
        }
        for line in tail.split_inclusive(|&byte| byte == b'\n') {
            self.partial_line.extend_from_slice(line);
            if line.ends_with(b"\n") {
                self.flush_partial_line();
            }
        }
    }

    /// Logs `partial_line` unless it is blank. Blank lines consume budget too, since they cost CPU.
    fn flush_partial_line(&mut self) {
        let line = escape_control_chars(self.partial_line.trim_ascii_end());
        let byte_count = line.len().max(self.partial_line.len());
        self.budget.line_count = self.budget.line_count.saturating_sub(1);
        self.budget.byte_count = self.budget.byte_count.saturating_sub(byte_count);
        self.partial_line.clear();
        if !line.is_empty() {
            self.sink.log_line(&line);
            self.last_line = line;
        }
    }
}

impl<S: LineSink> Drop for LineLogger<S> {
    fn drop(&mut self) {
        self.finish();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct RecordingSink {
        lines: Vec<String>,
        dropped_line_count: u64,
    }

    impl LineSink for RecordingSink {
        fn log_line(&mut self, line: &str) {
            self.lines.push(line.into());
        }

        fn log_dropped_output(&mut self, line_count: u64, _byte_count: u64) {
            self.dropped_line_count += line_count;
        }
    }

    /// Writes each of `chunks` at the same instant.
    fn write_chunks(chunks: &[&[u8]]) -> (LineLogger<RecordingSink>, Instant) {
        let now = Instant::now();
        let mut logger = LineLogger::new(RecordingSink::default(), now);
        for chunk in chunks {
            logger.write_output(chunk, now);
        }
        (logger, now)
    }

    #[test]
    fn lines_are_reassembled_trimmed_and_escaped() {
        let (mut logger, _) = write_chunks(&[b"fir", b"st\r\n\n\x1b[m\nlast"]);
        assert_eq!(logger.finish(), "last");
        assert_eq!(logger.sink.lines, ["first", "\\u{1b}[m", "last"]);
    }

    #[test]
    fn long_line_is_split_at_max_line_bytes() {
        let (mut logger, _) = write_chunks(&[&[b'a'; MAX_LINE_BYTES + 1]]);
        logger.finish();
        assert_eq!(logger.sink.lines, ["a".repeat(MAX_LINE_BYTES), "a".into()]);
    }

    #[test]
    fn every_line_is_logged_or_counted_and_the_last_is_logged() {
        let output: String = (1..=20_000).map(|number| format!("{number}\n")).collect();
        let (mut logger, _) = write_chunks(&[output.as_bytes()]);
        assert_eq!(logger.finish(), "20000");
        assert_eq!(logger.sink.lines.len(), BURST.line_count + MAX_TAIL_LINES);
        assert_eq!(logger.sink.lines.len() as u64 + logger.sink.dropped_line_count, 20_000);
    }

    #[test]
    fn byte_budget_counts_escaped_bytes() {
        let (logger, _) = write_chunks(&[&vec![0; 1 << 20]]);
        let byte_count: usize = logger.sink.lines.iter().map(String::len).sum();
        assert!(byte_count <= BURST.byte_count + "\\u{0}".len() * MAX_LINE_BYTES);
    }

    #[test]
    fn sustained_output_is_logged_at_the_refill_rate() {
        let output = "y\n".repeat(10_000);
        let (mut logger, start_time) = write_chunks(&[output.as_bytes()]);
        for interval_count in 1..=3 {
            logger.write_output(output.as_bytes(), start_time + interval_count * REFILL_INTERVAL);
        }
        assert_eq!(logger.sink.lines.len(), BURST.line_count + 3 * REFILL.line_count);
    }
}
