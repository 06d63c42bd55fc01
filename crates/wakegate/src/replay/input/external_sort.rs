//! A stable external merge sort of records by time, for logs whose lines are in any order.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::entry::LogRecord;
use super::merge::MergedRecords;

const RUN_BUFFER_BYTES: usize = 32 << 10;
/// A frame is this many bytes of little-endian length, then a serialized record.
const LENGTH_PREFIX_BYTES: usize = 4;

/// Collects records into sorted runs. Every run but the last is spilled to one temporary file.
pub struct ExternalSorter {
    max_run_bytes: usize,
    /// The frames of the current run, in input order.
    frames: Vec<u8>,
    /// The time and the range in `frames` of each record of the current run.
    frame_index: Vec<(u64, Range<usize>)>,
    spill_file: Option<File>,
    /// The range in `spill_file` of each spilled run.
    spilled_runs: Vec<Range<u64>>,
}

impl ExternalSorter {
    /// A run is spilled when its frames reach `max_run_bytes`.
    pub fn new(max_run_bytes: usize) -> Self {
        Self {
            max_run_bytes,
            frames: Vec::new(),
            frame_index: Vec::new(),
            spill_file: None,
            spilled_runs: Vec::new(),
        }
    }

    pub fn push(&mut self, record: &LogRecord) -> io::Result<()> {
        let start = self.frames.len();
        self.frames.extend([0; LENGTH_PREFIX_BYTES]);
        postcard::to_io(record, &mut self.frames).map_err(io::Error::other)?;
        let length = (self.frames.len() - start - LENGTH_PREFIX_BYTES) as u32;
        self.frames[start..][..LENGTH_PREFIX_BYTES].copy_from_slice(&length.to_le_bytes());
        self.frame_index.push((record.get_time_nanos(), start..self.frames.len()));
        if self.frames.len() >= self.max_run_bytes {
            self.spill_run()?;
        }
        Ok(())
    }

    /// Passes every pushed record to `consume`, in time order.
    pub fn drain_sorted(mut self, consume: &mut dyn FnMut(LogRecord)) -> io::Result<()> {
        let last_run = self.take_sorted_run();
        let mut runs = Vec::new();
        if let Some(file) = &self.spill_file {
            for range in self.spilled_runs {
                let reader = BufReader::with_capacity(RUN_BUFFER_BYTES, FileSlice { file, range });
                runs.push(RunReader::new(reader));
            }
        }
        runs.push(RunReader::new(Cursor::new(last_run)));
        MergedRecords::new(&mut runs, 0).for_each(consume);
        match runs.into_iter().find_map(|run| run.error) {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    fn spill_run(&mut self) -> io::Result<()> {
        let run = self.take_sorted_run();
        let file = match &mut self.spill_file {
            Some(file) => file,
            None => self.spill_file.insert(tempfile::tempfile()?),
        };
        file.write_all(&run)?;
        let start = self.spilled_runs.last().map_or(0, |range| range.end);
        self.spilled_runs.push(start..start + run.len() as u64);
        Ok(())
    }

    /// Returns the frames of the current run in time order, and starts a new run.
    fn take_sorted_run(&mut self) -> Vec<u8> {
        self.frame_index.sort_by_key(|(time_nanos, _)| *time_nanos);
        let mut run = Vec::with_capacity(self.frames.len());
        for (_, range) in self.frame_index.drain(..) {
            run.extend_from_slice(&self.frames[range]);
        }
        self.frames.clear();
        run
    }
}

/// Reads `range` of `file` with positioned reads, so that all runs share one descriptor.
struct FileSlice<'a> {
    file: &'a File,
    range: Range<u64>,
}

impl Read for FileSlice<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let max_length = (self.range.end - self.range.start).min(buffer.len() as u64) as usize;
        let length = self.file.read_at(&mut buffer[..max_length], self.range.start)?;
        self.range.start += length as u64;
        Ok(length)
    }
}

/// Iterates over the records of one run. An I/O error ends the iteration and is kept in `error`.
struct RunReader<'a> {
    reader: Box<dyn BufRead + 'a>,
    frame: Vec<u8>,
    error: Option<io::Error>,
}

impl<'a> RunReader<'a> {
    fn new(reader: impl BufRead + 'a) -> Self {
        Self { reader: Box::new(reader), frame: Vec::new(), error: None }
    }

    fn read_record(&mut self) -> io::Result<Option<LogRecord>> {
        if self.reader.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut length = [0; LENGTH_PREFIX_BYTES];
        self.reader.read_exact(&mut length)?;
        self.frame.resize(u32::from_le_bytes(length) as usize, 0);
        self.reader.read_exact(&mut self.frame)?;
        postcard::from_bytes(&self.frame).map(Some).map_err(io::Error::other)
    }
}

impl Iterator for RunReader<'_> {
    type Item = LogRecord;

    fn next(&mut self) -> Option<LogRecord> {
        self.read_record().unwrap_or_else(|error| {
            self.error = Some(error);
            None
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spilled_runs_merge_into_a_stable_sort() -> io::Result<()> {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut expected: Vec<_> =
            (0..2000).map(|index| (rng.u64(..50), format!("/{index}"))).collect();
        let mut sorter = ExternalSorter::new(1000);
        for (time_secs, path) in &expected {
            sorter.push(&LogRecord::build_for_test(*time_secs, path))?;
        }
        assert!(sorter.spilled_runs.len() > 10);

        let mut actual = Vec::new();
        sorter.drain_sorted(&mut |record| {
            actual.push((record.get_time_nanos() / 1_000_000_000, record.get_path_for_test()));
        })?;
        expected.sort_by_key(|(time_secs, _)| *time_secs);
        assert_eq!(actual, expected);
        Ok(())
    }
}
