//! A log format that is defined by a regular expression with named groups.

use std::str::FromStr;
use std::time::Duration;

use jiff::Timestamp;
use regex::{Captures, Regex};

use super::LineError;
use super::fields::{
    RawFields, build_field_error, convert_seconds, split_request_line, unescape_field,
};
use super::time::TimeParser;
use crate::replay::input::entry::LogEntry;

const FIELD_GROUPS: [&str; 12] = [
    "time",
    "end_time",
    "client",
    "forwarded_for",
    "request",
    "method",
    "path",
    "host",
    "status",
    "user_agent",
    "referrer",
    "request_bytes",
];
/// The name of each duration group, and its units per second.
const DURATION_GROUPS: [(&str, f64); 4] =
    [("duration_s", 1.0), ("duration_ms", 1e3), ("duration_us", 1e6), ("duration_ns", 1e9)];
/// A pattern needs one group of each pair.
const REQUIRED_GROUPS: [[&str; 2]; 3] =
    [["time", "end_time"], ["client", "forwarded_for"], ["path", "request"]];

/// A regular expression that has the required groups and no unknown one.
#[derive(Clone, Debug)]
pub struct LinePattern {
    regex: Regex,
}

impl FromStr for LinePattern {
    type Err = String;

    fn from_str(pattern: &str) -> Result<Self, String> {
        let regex = Regex::new(pattern).map_err(|error| error.to_string())?;
        let names: Vec<_> = regex.capture_names().flatten().collect();
        let known_names = [&FIELD_GROUPS[..], &DURATION_GROUPS.map(|(name, _)| name)].concat();
        if let Some(name) = names.iter().find(|name| !known_names.contains(name)) {
            return Err(format!(
                "unknown group {name}, expected one of {}",
                known_names.join(", ")
            ));
        }
        for [name, alternative] in REQUIRED_GROUPS {
            if !names.contains(&name) && !names.contains(&alternative) {
                return Err(format!("missing group (?<{name}>...) or (?<{alternative}>...)"));
            }
        }
        Ok(Self { regex })
    }
}

impl LinePattern {
    pub(super) fn parse_line(
        &self,
        line: &str,
        time_parser: &mut TimeParser,
    ) -> Result<LogEntry, LineError> {
        let groups =
            Groups { captures: self.regex.captures(line).ok_or(LineError::UnknownFormat)? };
        let (time, duration) = groups.parse_timing(time_parser)?;
        let (method, target) = match (groups.get_text("path"), groups.get_text("request")) {
            (Some(path), _) => (groups.get_text("method").unwrap_or("GET"), path),
            (None, Some(request_line)) => split_request_line(request_line)?,
            (None, None) => return Err(LineError::NotRequest),
        };
        let get_unescaped = |name| unescape_field(groups.get_text(name).unwrap_or(""));
        RawFields {
            time,
            duration,
            request_bytes: groups.parse_number("request_bytes")?,
            status: groups.parse_number("status")?,
            client: groups.get_text("client").unwrap_or(""),
            forwarded_for: groups.get_text("forwarded_for").unwrap_or(""),
            method,
            target: &unescape_field(target),
            host: groups.get_text("host").unwrap_or(""),
            user_agent: &get_unescaped("user_agent"),
            referrer: &get_unescaped("referrer"),
        }
        .build_entry()
    }
}

/// The named groups of one line.
struct Groups<'a> {
    captures: Captures<'a>,
}

impl<'a> Groups<'a> {
    /// Returns the group `name`, unless it is absent or a placeholder for no value.
    fn get_text(&self, name: &str) -> Option<&'a str> {
        match self.captures.name(name)?.as_str() {
            "" | "-" | "-1" => None,
            text => Some(text),
        }
    }

    fn parse_number<T: FromStr>(&self, name: &str) -> Result<Option<T>, LineError> {
        let Some(text) = self.get_text(name) else { return Ok(None) };
        text.parse().map(Some).map_err(|_| build_field_error(name, text))
    }

    fn parse_time(
        &self,
        name: &str,
        time_parser: &mut TimeParser,
    ) -> Result<Option<Timestamp>, LineError> {
        let Some(text) = self.get_text(name) else { return Ok(None) };
        time_parser.parse_time(text).map(Some).ok_or_else(|| build_field_error(name, text))
    }

    /// Returns the arrival time and the duration. Any two of start, end and duration give both.
    fn parse_timing(
        &self,
        time_parser: &mut TimeParser,
    ) -> Result<(Timestamp, Option<Duration>), LineError> {
        let mut duration = None;
        for (name, units_per_second) in DURATION_GROUPS {
            if let Some(value) = self.parse_number::<f64>(name)? {
                duration = convert_seconds(value / units_per_second);
            }
        }
        match (self.parse_time("time", time_parser)?, self.parse_time("end_time", time_parser)?) {
            (Some(start), Some(end)) => Ok((start, end.duration_since(start).try_into().ok())),
            (Some(start), None) => Ok((start, duration)),
            (None, Some(end)) => {
                Ok((end.checked_sub(duration.unwrap_or_default()).unwrap_or(end), duration))
            }
            (None, None) => Err(build_field_error("time", "")),
        }
    }
}
