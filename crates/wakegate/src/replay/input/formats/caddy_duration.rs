//! Parses Caddy's durations, and infers the unit of the integer ones, which the line does not state.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::SignedDuration;
use serde_json::Value;

use super::LineError;
use super::fields::{build_field_error, convert_seconds};

/// The unit is inferred separately for this many loggers. Any others share one.
const MAX_TRACKED_LOGGERS: usize = 1000;
/// No request completes in fewer nanoseconds, so a smaller nonzero duration is in milliseconds.
const MIN_REQUEST_NANOS: u64 = 1000;
/// As milliseconds this is 10 s, which is implausible as the median of many requests.
const MIN_NANOS_MEDIAN_OF_MANY: u64 = 10_000;
const MIN_SAMPLE_SIZE: usize = 20;
/// As milliseconds this is an hour, which is implausible as the median of any log.
const MIN_NANOS_MEDIAN_OF_FEW: u64 = 3_600_000;

/// The unit that Caddy's `duration_format` selects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DurationUnit {
    #[value(name = "s", alias = "seconds")]
    Seconds,
    #[value(name = "ms", alias = "millis")]
    Milliseconds,
    #[value(name = "ns", alias = "nano")]
    Nanoseconds,
}

pub struct DurationParser {
    /// The unit of integer durations from the command line, which disables inference.
    configured_unit: Option<DurationUnit>,
    /// Each logger has its own `duration_format`, and several may write to one stream.
    samples_by_logger: BTreeMap<String, UnitSample>,
}

/// The evidence for the unit of one logger's integer durations.
#[derive(Default)]
struct UnitSample {
    inferred_unit: Option<DurationUnit>,
    /// The integer durations parsed while `inferred_unit` was `None`.
    integers: Vec<u64>,
    has_fraction: bool,
}

impl DurationParser {
    /// A `configured_unit` of `None` is inferred from the log.
    pub fn new(configured_unit: Option<DurationUnit>) -> Self {
        Self { configured_unit, samples_by_logger: BTreeMap::new() }
    }

    /// Parses the duration `value` from `logger`. A fractional number is always in seconds.
    pub fn parse_duration(&mut self, logger: &str, value: &Value) -> Result<Duration, LineError> {
        let seconds = if let Some(integer) = value.as_u64() {
            let units_per_second = match self.get_integer_unit(logger, integer)? {
                DurationUnit::Seconds => 1.0,
                DurationUnit::Milliseconds => 1e3,
                DurationUnit::Nanoseconds => 1e9,
            };
            Some(integer as f64 / units_per_second)
        } else if let Some(text) = value.as_str() {
            text.parse::<SignedDuration>().ok().map(|duration| duration.as_secs_f64())
        } else {
            self.get_sample(logger).has_fraction = true;
            value.as_f64()
        };
        seconds.and_then(convert_seconds).ok_or_else(|| {
            build_field_error("duration (Caddy's duration_format)", &value.to_string())
        })
    }

    /// Fixes the unit of each logger that has had an integer duration. Fails if one is ambiguous.
    pub fn infer_units(&mut self) -> Result<(), String> {
        self.samples_by_logger.values_mut().try_for_each(UnitSample::infer_unit)
    }

    /// Returns a note for each inferred unit other than Caddy's default.
    pub fn describe_inferred_units(&self) -> Vec<String> {
        let mut notes = Vec::new();
        for (unit, name) in [
            (DurationUnit::Milliseconds, "milliseconds"),
            (DurationUnit::Nanoseconds, "nanoseconds"),
        ] {
            if self.samples_by_logger.values().any(|sample| sample.inferred_unit == Some(unit)) {
                notes.push(format!(
                    "Caddy's integer durations were read as {name}; if its duration_format \
                     differs, pass --caddy-duration-unit"
                ));
            }
        }
        notes
    }

    /// Returns the unit of `logger`. If it is not yet known, adds `integer` to the sample.
    fn get_integer_unit(&mut self, logger: &str, integer: u64) -> Result<DurationUnit, LineError> {
        if let Some(unit) = self.configured_unit {
            return Ok(unit);
        }
        let sample = self.get_sample(logger);
        if sample.inferred_unit.is_none() {
            sample.integers.push(integer);
        }
        sample.inferred_unit.ok_or(LineError::Ambiguous)
    }

    fn get_sample(&mut self, logger: &str) -> &mut UnitSample {
        let samples = &mut self.samples_by_logger;
        let is_tracked = samples.len() < MAX_TRACKED_LOGGERS || samples.contains_key(logger);
        samples.entry(if is_tracked { logger.into() } else { String::new() }).or_default()
    }
}

impl UnitSample {
    fn infer_unit(&mut self) -> Result<(), String> {
        let mut integers = std::mem::take(&mut self.integers);
        integers.sort_unstable();
        let Some(&median) = integers.get(integers.len() / 2) else { return Ok(()) };
        let has_small_integer = integers.iter().any(|value| (1..MIN_REQUEST_NANOS).contains(value));
        let min_nanos_median = if integers.len() >= MIN_SAMPLE_SIZE {
            MIN_NANOS_MEDIAN_OF_MANY
        } else {
            MIN_NANOS_MEDIAN_OF_FEW
        };
        let unit = if self.has_fraction && median < MIN_REQUEST_NANOS {
            DurationUnit::Seconds
        } else if median == 0 || has_small_integer {
            DurationUnit::Milliseconds
        } else if median >= min_nanos_median {
            DurationUnit::Nanoseconds
        } else {
            return Err(format!(
                "Caddy's duration {median} could be milliseconds or nanoseconds; \
                 pass --caddy-duration-unit ms or ns to match its duration_format"
            ));
        };
        self.inferred_unit = Some(unit);
        Ok(())
    }
}
