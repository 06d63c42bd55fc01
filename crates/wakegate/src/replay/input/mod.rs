//! Reads access logs into one sequence of records, ordered by time.
//!
//! A line goes `line_reader -> parser -> (wrapper) -> formats`. `source` drives these for one
//! log. `merge` orders nearly sorted logs while streaming, and `external_sort` orders any others.

mod entry;
mod external_sort;
mod formats;
mod line_reader;
mod merge;
mod parser;
mod source;
mod wrapper;

use std::path::PathBuf;

use anyhow::Context;
use indicatif::ProgressBar;

pub use entry::{LogEntry, LogRecord, RequestStage, TextFields};
pub use formats::{DurationUnit, LinePattern, ParseOptions, convert_seconds};
pub use source::InputSummary;

use external_sort::ExternalSorter;
use merge::MergedRecords;
use source::LogSource;

/// More logs than this are read one at a time and sorted, to bound descriptors and buffers.
const MAX_OPEN_LOGS: usize = 64;
/// How far out of order a line may be for [`LogSet::read_streaming`].
const REORDER_WINDOW_NANOS: u64 = 300_000_000_000;
/// The serialized records that [`LogSet::read_sorted`] sorts in memory at a time.
const MAX_SORT_RUN_BYTES: usize = 32 << 20;
const TEMPORARY_FILE_ERROR: &str = "cannot sort the logs in a temporary file; check TMPDIR";

/// The logs of one replay.
pub struct LogSet<'a> {
    /// The path `-` is standard input.
    pub paths: &'a [PathBuf],
    pub options: &'a ParseOptions,
    /// Counts the bytes read.
    pub progress: &'a ProgressBar,
}

impl LogSet<'_> {
    /// Passes every record to `consume` in time order, with no temporary file.
    ///
    /// Returns `None` if that is not possible. The caller must then discard the records that it
    /// has received and call [`Self::read_sorted`].
    pub fn read_streaming(
        &self,
        consume: &mut dyn FnMut(LogRecord),
    ) -> anyhow::Result<Option<InputSummary>> {
        // A pipe cannot be read again if its lines turn out to be unordered.
        let can_reopen = self.paths.iter().all(|path| path.as_os_str() != "-" && path.is_file());
        if !can_reopen || self.paths.len() > MAX_OPEN_LOGS {
            return Ok(None);
        }
        let mut sources = Vec::new();
        for path in self.paths {
            sources.push(LogSource::open(path, self.options, self.progress)?);
        }
        let mut last_time_nanos = 0;
        for record in MergedRecords::new(&mut sources, REORDER_WINDOW_NANOS) {
            if record.get_time_nanos() < last_time_nanos {
                return Ok(None);
            }
            last_time_nanos = record.get_time_nanos();
            consume(record);
        }
        let mut summary = InputSummary::default();
        for source in sources {
            source.finish(&mut summary)?;
        }
        Ok(Some(summary))
    }

    /// Passes every record to `consume` in time order, whatever the order of the lines.
    pub fn read_sorted(&self, consume: &mut dyn FnMut(LogRecord)) -> anyhow::Result<InputSummary> {
        self.progress.reset();
        let mut summary = InputSummary::default();
        let mut sorter = ExternalSorter::new(MAX_SORT_RUN_BYTES);
        for path in self.paths {
            let mut source = LogSource::open(path, self.options, self.progress)?;
            for record in &mut source {
                sorter.push(&record).context(TEMPORARY_FILE_ERROR)?;
            }
            source.finish(&mut summary)?;
        }
        sorter.drain_sorted(consume).context(TEMPORARY_FILE_ERROR)?;
        Ok(summary)
    }
}
