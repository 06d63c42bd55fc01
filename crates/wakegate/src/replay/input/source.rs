//! One log, as records in line order, and the count of its lines that hold no entry.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Context, bail};
use indicatif::ProgressBar;

use super::entry::{LogEntry, LogRecord};
use super::formats::{KNOWN_FORMATS, LineError, ParseOptions, convert_time};
use super::line_reader::{LineReader, MAX_LINE_BYTES, decode_line};
use super::parser::LineParser;
use crate::telemetry::truncate_for_log;

const MAX_UNREADABLE_SAMPLES: usize = 5;
/// A log with no recognized line and more unreadable bytes than this is in an unknown format. A
/// smaller one may be a rotated file that holds only a truncated line.
const MAX_UNRECOGNIZED_LOG_BYTES: usize = 4096;

/// What was skipped or assumed while the logs were read.
#[derive(Debug, Default)]
pub struct InputSummary {
    pub unreadable_count: u64,
    /// The lines in a known format that describe no request.
    pub non_request_count: u64,
    /// The first unreadable lines, as `file:line: text`.
    pub unreadable_samples: Vec<String>,
    pub notes: Vec<String>,
}

impl InputSummary {
    /// Returns the error message for logs that hold no entry.
    pub fn describe_missing_entries(&self) -> String {
        match self.unreadable_samples.first() {
            Some(sample) => describe_unknown_format("the log", sample),
            None => "there is no request in the log".into(),
        }
    }
}

/// Iterates over the records of one log. An error ends the iteration; [`Self::finish`] reports it.
pub struct LogSource {
    name: String,
    reader: LineReader,
    parser: LineParser,
    line: Vec<u8>,
    line_number: u64,
    /// The remaining records of the current line.
    pending_records: VecDeque<LogRecord>,
    entry_count: u64,
    unreadable_bytes: usize,
    summary: InputSummary,
    error: Option<SourceError>,
}

enum SourceError {
    Io(io::Error),
    /// A field has several interpretations, which the message names.
    Ambiguous(String),
}

impl LogSource {
    /// Opens `path`, or standard input for `-`. `progress` counts the bytes read.
    pub fn open(
        path: &Path,
        options: &ParseOptions,
        progress: &ProgressBar,
    ) -> anyhow::Result<Self> {
        let (name, reader) = if path.as_os_str() == "-" {
            ("standard input".into(), LineReader::new(progress.wrap_read(io::stdin())))
        } else {
            let reader =
                File::open(path).and_then(|file| LineReader::new(progress.wrap_read(file)));
            (path.display().to_string(), reader)
        };
        Ok(Self {
            reader: reader.with_context(|| format!("cannot read {name}"))?,
            name,
            parser: LineParser::new(options),
            line: Vec::new(),
            line_number: 0,
            pending_records: VecDeque::new(),
            entry_count: 0,
            unreadable_bytes: 0,
            summary: InputSummary::default(),
            error: None,
        })
    }

    /// Adds this log's skipped lines and notes to `total`. Fails if the log is unusable.
    pub fn finish(self, total: &mut InputSummary) -> anyhow::Result<()> {
        let Self { name, line_number, summary, .. } = self;
        match self.error {
            Some(SourceError::Ambiguous(message)) => bail!("{name}:{line_number}: {message}"),
            Some(SourceError::Io(error)) if self.entry_count == 0 => {
                bail!("cannot read {name}: {error}")
            }
            Some(SourceError::Io(error)) => {
                total
                    .notes
                    .push(format!("{name} could not be read past line {line_number}: {error}"));
            }
            None => {}
        }
        if self.entry_count == 0
            && self.unreadable_bytes > MAX_UNRECOGNIZED_LOG_BYTES
            && summary.unreadable_count > summary.non_request_count
            && let Some(sample) = summary.unreadable_samples.first()
        {
            bail!(describe_unknown_format(&name, sample));
        }
        total.unreadable_count += summary.unreadable_count;
        total.non_request_count += summary.non_request_count;
        total.unreadable_samples.extend(summary.unreadable_samples);
        total.unreadable_samples.truncate(MAX_UNREADABLE_SAMPLES);
        for note in self.parser.describe_assumptions() {
            if !total.notes.contains(&note) {
                total.notes.push(note);
            }
        }
        Ok(())
    }

    fn read_record(&mut self) -> Result<Option<LogRecord>, SourceError> {
        if let Some(record) = self.pending_records.pop_front() {
            return Ok(Some(record));
        }
        while self.reader.read_line(&mut self.line).map_err(SourceError::Io)? {
            self.line_number += 1;
            match self.parse_current_line()? {
                Ok(entry) => {
                    self.entry_count += 1;
                    return Ok(Some(self.split_lifecycle_events(entry)));
                }
                Err(LineError::Incomplete) => {}
                Err(LineError::NotRequest) => self.summary.non_request_count += 1,
                Err(LineError::InvalidField(reason)) => self.record_unreadable_line(Some(&reason)),
                Err(LineError::UnknownFormat | LineError::Ambiguous) => {
                    self.record_unreadable_line(None);
                }
            }
        }
        Ok(None)
    }

    /// Returns the request of `entry`, and queues a record for each of its lifecycle events.
    fn split_lifecycle_events(&mut self, mut entry: LogEntry) -> LogRecord {
        if let Some(native) = &mut entry.native {
            for event in std::mem::take(&mut native.lifecycle_events) {
                if let Some(time_nanos) = convert_time(event.time) {
                    let event = Box::new(event);
                    self.pending_records.push_back(LogRecord::Lifecycle { time_nanos, event });
                }
            }
        }
        LogRecord::Request(entry)
    }

    /// Parses `self.line`. If it is ambiguous, the lines that follow it decide how it is read.
    fn parse_current_line(&mut self) -> Result<Result<LogEntry, LineError>, SourceError> {
        if self.line.len() > MAX_LINE_BYTES {
            let reason = format!("line exceeds {MAX_LINE_BYTES} bytes");
            return Ok(Err(LineError::InvalidField(reason)));
        }
        let line = decode_line(&self.line);
        let result = self.parser.parse_line(&line);
        if !matches!(result, Err(LineError::Ambiguous)) {
            return Ok(result);
        }
        let sample = std::iter::once(line.clone()).chain(self.reader.peek_lines());
        self.parser.resolve_ambiguities(sample).map_err(SourceError::Ambiguous)?;
        Ok(self.parser.parse_line(&line))
    }

    fn record_unreadable_line(&mut self, reason: Option<&str>) {
        self.summary.unreadable_count += 1;
        self.unreadable_bytes += self.line.len();
        if self.summary.unreadable_samples.len() == MAX_UNREADABLE_SAMPLES {
            return;
        }
        let text = truncate_for_log(decode_line(&self.line).trim_ascii().as_bytes());
        let reason = reason.map(|reason| format!("{reason}: ")).unwrap_or_default();
        let sample = format!("{}:{}: {reason}{text}", self.name, self.line_number);
        self.summary.unreadable_samples.push(sample);
    }
}

impl Iterator for LogSource {
    type Item = LogRecord;

    fn next(&mut self) -> Option<LogRecord> {
        self.read_record().unwrap_or_else(|error| {
            self.error = Some(error);
            None
        })
    }
}

/// Returns the error message for the log `name`, whose first unreadable line is `sample`.
fn describe_unknown_format(name: &str, sample: &str) -> String {
    format!(
        "no line of {name} is a request in a known format. The first unreadable line is:\n  \
         {sample}\n\
         the known formats are {KNOWN_FORMATS}; describe any other with --pattern\n\
         a log must be UTF-8, plain or gzipped, with lines that end in LF or CRLF"
    )
}
