//! The last lines of a function's output, for the report of a failed start.

use std::collections::VecDeque;

use parking_lot::Mutex;

const MAX_LINE_COUNT: usize = 10;
/// Leaves room for the cause in a wake's `error`, which is limited to 1,024 bytes.
const MAX_SUMMARY_BYTES: usize = 700;
const LINE_SEPARATOR: &str = " | ";

/// Shared by all children of one function.
#[derive(Default)]
pub struct RecentOutput {
    lines: Mutex<VecDeque<String>>,
}

impl RecentOutput {
    /// Appends a prefix of `line`, and discards the oldest lines that exceed the limits.
    pub(super) fn push_line(&self, line: &str) {
        let mut ends = (0..=line.len().min(MAX_SUMMARY_BYTES / 2)).rev();
        let prefix = ends.find_map(|end| line.get(..end)).unwrap_or_default();
        let mut lines = self.lines.lock();
        lines.push_back(prefix.into());
        let get_size = |line: &String| line.len() + LINE_SEPARATOR.len();
        while lines.len() > MAX_LINE_COUNT
            || lines.iter().map(get_size).sum::<usize>() > MAX_SUMMARY_BYTES
        {
            lines.pop_front();
        }
    }

    /// Removes the lines, and returns them joined into one.
    pub fn take_summary(&self) -> String {
        Vec::from(std::mem::take(&mut *self.lines.lock())).join(LINE_SEPARATOR)
    }
}
