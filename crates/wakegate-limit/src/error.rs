//! The error for invalid settings.

use std::fmt;
use std::time::Duration;

/// The maximum number of quotas of one limiter.
pub const MAX_QUOTAS: usize = 8;
/// The upper bound of `max_keys`.
pub(crate) const MAX_KEYS: u32 = 1 << 31;

/// A setting that is invalid, or that would have no effect.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConfigError {
    /// The number of quotas is not in `1..=8`.
    InvalidQuotaCount(usize),
    /// A quota's `token_count` is 0.
    ZeroTokenCount,
    /// A quota's `burst` is 0.
    ZeroBurst,
    /// A quota's `period` is 0, or above 146 years.
    InvalidPeriod(Duration),
    /// A quota's name is empty, or has a character other than ASCII letters, digits and `-_.`.
    InvalidName(&'static str),
    /// Two quotas of one limiter have this name.
    DuplicateName(&'static str),
    /// `max_keys` is not in 1..=2<sup>31</sup>.
    InvalidMaxKeys(u32),
    /// The named option is set, but `rate_per_min` is 0.
    MissingRate(&'static str),
    /// A [`Chain`](crate::Chain) has a `client` closure, but its `key` is `Key::Function`.
    ClientWithFunctionKey,
    /// The named setting cannot change at run time.
    ImmutableSetting(&'static str),
}

impl fmt::Display for ConfigError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InvalidQuotaCount(count) => {
                write!(formatter, "the number of quotas must be in 1..={MAX_QUOTAS}, got {count}")
            }
            Self::ZeroTokenCount => write!(formatter, "token_count must be at least 1, got 0"),
            Self::ZeroBurst => write!(formatter, "burst must be at least 1, got 0"),
            Self::InvalidPeriod(period) => {
                write!(formatter, "period must be from 1 ns to 146 years, got {period:?}")
            }
            Self::InvalidName(name) => {
                write!(formatter, "a quota name must match [A-Za-z0-9._-]+, got {name:?}")
            }
            Self::DuplicateName(name) => write!(formatter, "two quotas are named {name:?}"),
            Self::InvalidMaxKeys(max_keys) => {
                write!(formatter, "max_keys must be in 1..={MAX_KEYS}, got {max_keys}")
            }
            Self::MissingRate(option) => {
                write!(formatter, "{option} has no effect, because rate_per_min is 0")
            }
            Self::ClientWithFunctionKey => {
                write!(formatter, "a client closure requires Key::ClientIp, got Key::Function")
            }
            Self::ImmutableSetting(name) => write!(formatter, "{name} cannot change at run time"),
        }
    }
}

impl std::error::Error for ConfigError {}
