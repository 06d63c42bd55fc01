//! Parses the time formats that access logs use.

use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};

/// The length of `17/May/2015:10:05:`.
const MINUTE_PREFIX_BYTES: usize = 18;

#[derive(Default)]
pub struct TimeParser {
    /// The last common log time, without its seconds. Consecutive lines mostly share it.
    cached_minute: String,
    cached_minute_start: Timestamp,
    has_assumed_utc: bool,
}

impl TimeParser {
    /// Parses a common log, ISO 8601, RFC 2822 or Unix time, or `2015/05/17 10:05:03`.
    /// A time with no offset is read as UTC.
    pub fn parse_time(&mut self, text: &str) -> Option<Timestamp> {
        match text.as_bytes() {
            [_, _, b'/', _, _, _, b'/', ..] => self.parse_common_log_time(text),
            [_, _, _, _, b'/', ..] => self.parse_iso_time(&text.replacen('/', "-", 2)),
            [_, _, _, _, b'-', ..] => self.parse_iso_time(text),
            _ => parse_unix_time(text)
                .or_else(|| jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok()),
        }
    }

    /// Returns whether any parsed time had no offset.
    pub fn has_assumed_utc(&self) -> bool {
        self.has_assumed_utc
    }

    /// Parses `17/May/2015:10:05:03`, with an optional fraction and offset.
    fn parse_common_log_time(&mut self, text: &str) -> Option<Timestamp> {
        let (minute, rest) = text.split_at_checked(MINUTE_PREFIX_BYTES)?;
        let (seconds, offset) = match *rest.as_bytes() {
            // Whole seconds are the usual case, and need no search and no float parsing.
            [tens @ b'0'..=b'9', units @ b'0'..=b'9', b' ', ..] => {
                (f64::from((tens - b'0') * 10 + (units - b'0')), &rest[3..])
            }
            _ => {
                let (seconds, offset) = rest.split_once(' ').unwrap_or((rest, ""));
                (seconds.parse().ok()?, offset)
            }
        };
        if !(0.0..61.0).contains(&seconds) {
            return None;
        }
        if self.cached_minute.strip_prefix(minute) != Some(offset) {
            let with_offset = [minute, if offset.is_empty() { "+0000" } else { offset }].concat();
            self.cached_minute_start =
                Timestamp::strptime("%d/%b/%Y:%H:%M:%z", with_offset).ok()?;
            self.cached_minute = [minute, offset].concat();
            self.has_assumed_utc |= offset.is_empty();
        }
        let elapsed = SignedDuration::from_nanos((seconds * 1e9).round() as i64);
        self.cached_minute_start.checked_add(elapsed).ok()
    }

    fn parse_iso_time(&mut self, text: &str) -> Option<Timestamp> {
        if let Ok(time) = text.parse() {
            return Some(time);
        }
        if let Ok(time) = Timestamp::strptime("%Y-%m-%d %H:%M:%S%.f %z", text) {
            return Some(time);
        }
        // A date alone would parse as midnight.
        if !text.contains(':') {
            return None;
        }
        let time = Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok()?;
        self.has_assumed_utc = true;
        Some(time)
    }
}

/// Parses a Unix time in seconds, milliseconds, microseconds or nanoseconds.
///
/// The digit count gives the unit: the ranges do not overlap between the years 2001 and 2286.
fn parse_unix_time(text: &str) -> Option<Timestamp> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    if !whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit())
        || !matches!(whole.len(), 10 | 13 | 16 | 19)
    {
        return None;
    }
    let digits = whole.bytes().chain(fraction.bytes()).chain(std::iter::repeat(b'0')).take(19);
    let nanos = digits.fold(0, |nanos, digit| nanos * 10 + i128::from(digit - b'0'));
    Timestamp::from_nanosecond(nanos).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_supported_format_gives_the_same_instant() {
        let mut parser = TimeParser::default();
        for text in [
            "17/May/2015:10:05:03.25 +0000",
            "17/May/2015:12:05:03.250 +0200",
            "17/May/2015:10:05:03.250",
            "2015-05-17T19:05:03.250+0900",
            "2015-05-17T10:05:03.25Z",
            "2015-05-17 12:05:03.25 +0200",
            "2015-05-17 10:05:03.25",
            "2015/05/17 10:05:03.250000000",
            "1431857103.25",
            "1431857103250.0",
            "1431857103250000",
            "1431857103250000000",
        ] {
            assert_eq!(parser.parse_time(text), "2015-05-17T10:05:03.25Z".parse().ok(), "{text}");
        }
    }

    #[test]
    fn ambiguous_or_incomplete_time_is_rejected() {
        for text in ["01/02/2015 10:05:03", "2015-05-17", "10:05:03", "20150517100503", "12", ""] {
            assert_eq!(TimeParser::default().parse_time(text), None, "{text}");
        }
    }

    #[test]
    fn missing_offset_is_recorded() {
        let mut parser = TimeParser::default();
        parser.parse_time("17/May/2015:10:05:03 +0000");
        assert!(!parser.has_assumed_utc());
        parser.parse_time("17/May/2015:10:05:03");
        assert!(parser.has_assumed_utc());
    }
}
