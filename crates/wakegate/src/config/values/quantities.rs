//! Durations, sizes and rates.

use std::fmt;
use std::num::NonZeroU32;
use std::time::Duration;

use wakegate_limit::Quota;
use wakegate_limit::internal::Rate;

use super::text_value::impl_text_value;

const MAX_DURATION: Duration = Duration::from_secs(365 * 86_400);
/// Each period in seconds, with its unit names. The first name is the canonical one.
const RATE_UNITS: [(u32, &[&str]); 4] = [
    (1, &["s", "sec", "second"]),
    (60, &["min", "m", "minute"]),
    (3600, &["hour", "h"]),
    (86_400, &["day", "d"]),
];

/// A duration of at most 365 days.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConfigDuration(pub Duration);

impl_text_value!(
    ConfigDuration,
    r#"a duration of at most 365 days, such as "500ms", "10s", "5m" or "1h""#,
    { "type": "string", "pattern": "[0-9].*[A-Za-z:]" }
);

impl ConfigDuration {
    pub const fn from_secs(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    pub fn as_duration(self) -> Duration {
        self.0
    }

    pub fn as_nanos(self) -> u64 {
        self.as_duration().as_nanos() as u64
    }

    fn parse_text(text: &str) -> Option<Self> {
        let span: jiff::Span = text.trim().to_lowercase().parse().ok()?;
        let signed_duration = span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?;
        let duration = Duration::try_from(signed_duration).ok()?;
        (duration <= MAX_DURATION).then_some(Self(duration))
    }
}

impl fmt::Display for ConfigDuration {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let duration =
            jiff::SignedDuration::try_from(self.as_duration()).map_err(|_| fmt::Error)?;
        write!(formatter, "{duration:#}")
    }
}

/// A CPU usage in cores: finite, and not negative.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize, schemars::JsonSchema)]
#[serde(try_from = "f64")]
#[schemars(inline, extend("minimum" = 0))]
pub struct CpuUsage(pub(in crate::config) f64);

impl CpuUsage {
    pub fn as_cores(self) -> f64 {
        self.0
    }
}

impl TryFrom<f64> for CpuUsage {
    type Error = String;

    fn try_from(cores: f64) -> Result<Self, String> {
        if !cores.is_finite() || cores < 0.0 {
            return Err(format!("expected a number of cores that is at least 0, got {cores}"));
        }
        Ok(Self(cores))
    }
}

/// A number of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

impl_text_value!(
    Size,
    r#"a size, such as 4096, "64KiB" or "10MiB""#,
    { "type": ["string", "integer"], "minimum": 0, "pattern": r"^\s*[0-9.].*[bBiI]\s*$|^\s*[0-9.]+\s*$" }
);

impl Size {
    pub fn as_bytes(self) -> u64 {
        self.0
    }

    fn parse_text(text: &str) -> Option<Self> {
        let text = text.trim();
        // A bare prefix is ambiguous: "1m" is 1 MiB in nginx, and 1 MB elsewhere.
        if !text.ends_with(|last: char| last.is_ascii_digit() || "bBiI".contains(last)) {
            return None;
        }
        Some(Self(text.parse::<bytesize::ByteSize>().ok()?.as_u64()))
    }
}

/// Uses the largest binary unit that divides the size exactly.
impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = self.as_bytes();
        for (shift, unit) in [(30, "GiB"), (20, "MiB"), (10, "KiB")] {
            if bytes > 0 && bytes.trailing_zeros() >= shift {
                return write!(formatter, "{}{unit}", bytes >> shift);
            }
        }
        write!(formatter, "{bytes}B")
    }
}

/// A positive count per second, minute, hour or day.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RateSpec {
    pub count: u32,
    pub period_secs: u32,
}

impl_text_value!(
    RateSpec,
    r#"a positive rate per s, min, hour or day, such as "5/min""#,
    { "type": "string", "pattern": r"^\s*0*[1-9][0-9]*\s*/\s*(s|sec|second|m|min|minute|h|hour|d|day)\s*$" }
);

impl RateSpec {
    /// The bucket parameters for this rate and the capacity `burst`. A `burst` of 0 means `count`.
    pub fn to_rate(self, burst: u32) -> Rate {
        let quota = Quota::new(self.count, Duration::from_secs(self.period_secs.into()));
        Rate::from_quota(if burst == 0 { quota } else { quota.with_burst(burst) })
            .expect("count and period_secs are non-zero")
    }

    fn parse_text(text: &str) -> Option<Self> {
        let (count, unit) = text.split_once('/')?;
        let count: NonZeroU32 = count.trim().parse().ok()?;
        let unit = unit.trim().to_lowercase();
        let (period_secs, _) =
            RATE_UNITS.iter().find(|(_, names)| names.contains(&unit.as_str()))?;
        Some(Self { count: count.get(), period_secs: *period_secs })
    }
}

impl fmt::Display for RateSpec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = RATE_UNITS.iter().find(|(period_secs, _)| *period_secs == self.period_secs);
        let (_, names) = unit.ok_or(fmt::Error)?;
        write!(formatter, "{}/{}", self.count, names[0])
    }
}
