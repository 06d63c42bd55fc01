//! A k-way merge of nearly sorted record streams, with a bounded reorder buffer.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BinaryHeap, VecDeque};

use slab::Slab;

use super::entry::LogRecord;

/// A full reorder buffer shortens the window.
const MAX_BUFFERED_BYTES: usize = 128 << 20;

/// Orders records by time. Equal times keep the order of the sources and of their lines.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SortKey {
    time_nanos: u64,
    source_index: usize,
    sequence_number: u64,
}

/// Reads from the source that is furthest behind, and yields a record once every source is more
/// than the window past it.
pub struct MergedRecords<'a, S> {
    sources: &'a mut [S],
    window_nanos: u64,
    /// The time of the last record read and the index of each source that has not ended.
    source_positions: BinaryHeap<Reverse<(u64, usize)>>,
    /// Most records arrive in order, and bypass the heap.
    ordered_records: VecDeque<(SortKey, LogRecord)>,
    /// The sort key and the index in `unordered_records` of each other record.
    unordered_keys: BinaryHeap<Reverse<(SortKey, usize)>>,
    unordered_records: Slab<LogRecord>,
    read_count: u64,
    buffered_bytes: usize,
}

impl<'a, S: Iterator<Item = LogRecord>> MergedRecords<'a, S> {
    /// The output is sorted if no record in `sources` is more than `window_nanos` out of order.
    pub fn new(sources: &'a mut [S], window_nanos: u64) -> Self {
        Self {
            source_positions: (0..sources.len()).map(|index| Reverse((0, index))).collect(),
            sources,
            window_nanos,
            ordered_records: VecDeque::new(),
            unordered_keys: BinaryHeap::new(),
            unordered_records: Slab::new(),
            read_count: 0,
            buffered_bytes: 0,
        }
    }

    /// Buffers the next record of the source that is furthest behind.
    fn buffer_next_record(&mut self) {
        let Some(mut position) = self.source_positions.peek_mut() else { return };
        let Reverse((_, source_index)) = *position;
        let Some(record) = self.sources[source_index].next() else {
            PeekMut::pop(position);
            return;
        };
        *position = Reverse((record.get_time_nanos(), source_index));
        self.read_count += 1;
        self.buffered_bytes += record.get_memory_size();
        let key = SortKey {
            time_nanos: record.get_time_nanos(),
            source_index,
            sequence_number: self.read_count,
        };
        if self.ordered_records.back().is_none_or(|(last_key, _)| *last_key <= key) {
            self.ordered_records.push_back((key, record));
        } else {
            self.unordered_keys.push(Reverse((key, self.unordered_records.insert(record))));
        }
    }

    /// Returns the time of the earliest buffered record, and whether `ordered_records` holds it.
    fn peek_earliest(&self) -> Option<(u64, bool)> {
        match (self.ordered_records.front(), self.unordered_keys.peek()) {
            (Some((ordered, _)), Some(Reverse((unordered, _)))) if ordered < unordered => {
                Some((ordered.time_nanos, true))
            }
            (_, Some(Reverse((unordered, _)))) => Some((unordered.time_nanos, false)),
            (Some((ordered, _)), None) => Some((ordered.time_nanos, true)),
            (None, None) => None,
        }
    }

    /// Returns whether a source may still yield a record that precedes the earliest buffered one.
    fn needs_more_input(&self) -> bool {
        let Some(&Reverse((position_nanos, _))) = self.source_positions.peek() else {
            return false;
        };
        let Some((earliest_nanos, _)) = self.peek_earliest() else { return true };
        self.buffered_bytes < MAX_BUFFERED_BYTES
            && earliest_nanos + self.window_nanos >= position_nanos
    }
}

impl<S: Iterator<Item = LogRecord>> Iterator for MergedRecords<'_, S> {
    type Item = LogRecord;

    fn next(&mut self) -> Option<LogRecord> {
        while self.needs_more_input() {
            self.buffer_next_record();
        }
        let (_, is_ordered) = self.peek_earliest()?;
        let record = if is_ordered {
            let (_, record) = self.ordered_records.pop_front()?;
            record
        } else {
            let Reverse((_, index)) = self.unordered_keys.pop()?;
            self.unordered_records.remove(index)
        };
        self.buffered_bytes -= record.get_memory_size();
        Some(record)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Merges `sources`, given as (time in seconds, path), and concatenates the paths.
    fn merge_paths(sources: &[&[(u64, &str)]], window_secs: u64) -> String {
        let mut sources: Vec<_> = sources
            .iter()
            .map(|source| source.iter().map(|&(time, path)| LogRecord::build_for_test(time, path)))
            .collect();
        MergedRecords::new(&mut sources, window_secs * 1_000_000_000)
            .map(|record| record.get_path_for_test())
            .collect()
    }

    #[test]
    fn records_within_the_window_are_reordered_across_sources() {
        assert_eq!(
            merge_paths(&[&[(4, "c"), (1, "a"), (9, "e")], &[(2, "b"), (5, "d")]], 3),
            "abcde"
        );
    }

    #[test]
    fn equal_times_keep_source_and_line_order() {
        assert_eq!(merge_paths(&[&[(1, "a"), (1, "b")], &[(1, "c"), (1, "d")]], 0), "abcd");
    }

    #[test]
    fn record_outside_the_window_is_yielded_late() {
        assert_eq!(merge_paths(&[&[(10, "a"), (20, "c"), (1, "b")]], 3), "abc");
    }
}
