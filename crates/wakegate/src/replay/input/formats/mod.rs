//! The access log formats. The format is detected for each line, so a log may mix them.

mod caddy;
mod caddy_duration;
mod common;
mod fields;
mod native;
mod pattern;
mod proxies;
mod time;
mod traefik;

pub use caddy_duration::DurationUnit;
pub use fields::{convert_seconds, convert_time};
pub use pattern::LinePattern;

use super::entry::LogEntry;
use caddy::CaddyParser;
use caddy_duration::DurationParser;
use common::CommonLogParser;
use time::TimeParser;

pub const KNOWN_FORMATS: &str = "common and combined (nginx, Apache), Caddy, Traefik, HAProxy's \
    httplog, Envoy, AWS ALB, nginx-proxy-manager and wakegate's own";

/// The command-line options that affect parsing.
#[derive(Clone, Debug, Default)]
pub struct ParseOptions {
    /// Replaces the built-in formats.
    pub pattern: Option<LinePattern>,
    /// The unit of Caddy's integer durations. `None` infers it from each log.
    pub caddy_duration_unit: Option<DurationUnit>,
}

/// Why a line gives no entry.
#[derive(Debug, PartialEq, Eq)]
pub enum LineError {
    UnknownFormat,
    /// The format is known, but a field is invalid. The message names it.
    InvalidField(String),
    /// The format is known, but the line describes no request: a diagnostic message, or a
    /// connection that sent no valid request line.
    NotRequest,
    /// The line is blank, or is a fragment that a later line completes.
    Incomplete,
    /// The line has several interpretations, and other lines of the log must decide.
    Ambiguous,
}

#[derive(Clone, Copy)]
enum Format {
    Common,
    Native,
    Caddy,
    Traefik,
    Proxy,
}

/// Parses unwrapped lines, and holds what has been inferred about their log.
pub struct FormatParser {
    pattern: Option<LinePattern>,
    /// The formats, most recently matched first. No line is valid in two of them.
    formats: [Format; 5],
    common: CommonLogParser,
    caddy: CaddyParser,
    time_parser: TimeParser,
}

impl FormatParser {
    pub fn new(options: &ParseOptions) -> Self {
        Self {
            pattern: options.pattern.clone(),
            formats: [
                Format::Common,
                Format::Native,
                Format::Caddy,
                Format::Traefik,
                Format::Proxy,
            ],
            common: CommonLogParser::default(),
            caddy: CaddyParser { durations: DurationParser::new(options.caddy_duration_unit) },
            time_parser: TimeParser::default(),
        }
    }

    pub fn parse_line(&mut self, line: &str) -> Result<LogEntry, LineError> {
        if let Some(pattern) = &self.pattern {
            return pattern.parse_line(line, &mut self.time_parser);
        }
        for index in 0..self.formats.len() {
            let result = self.parse_as(self.formats[index], line);
            if !matches!(result, Err(LineError::UnknownFormat)) {
                self.formats.swap(0, index);
                return result;
            }
        }
        Err(LineError::UnknownFormat)
    }

    /// Decides each pending ambiguity from the lines parsed so far. The error names one that
    /// cannot be decided.
    pub fn resolve_ambiguities(&mut self) -> Result<(), String> {
        self.common.infer_field_order();
        self.caddy.durations.infer_units()
    }

    /// Returns a note for each assumption that was made about the lines parsed so far.
    pub fn describe_assumptions(&self) -> Vec<String> {
        let mut notes = self.caddy.durations.describe_inferred_units();
        if self.time_parser.has_assumed_utc() {
            notes.push("times with no UTC offset were read as UTC".into());
        }
        notes
    }

    fn parse_as(&mut self, format: Format, line: &str) -> Result<LogEntry, LineError> {
        match (format, line.starts_with('{')) {
            (Format::Common, false) => self.common.parse_line(line, &mut self.time_parser),
            (Format::Proxy, false) => proxies::parse_line(line, &mut self.time_parser),
            (Format::Native, true) => native::parse_line(line),
            (Format::Traefik, true) => traefik::parse_line(line),
            (Format::Caddy, true) => self.caddy.parse_json_line(line, &mut self.time_parser),
            (Format::Caddy, false) => self.caddy.parse_console_line(line, &mut self.time_parser),
            _ => Err(LineError::UnknownFormat),
        }
    }
}

#[cfg(test)]
mod tests;
