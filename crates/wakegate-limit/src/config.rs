//! The settings shared by the layer and the limiters.

use crate::error::{ConfigError, MAX_KEYS};
use crate::rate::gcra::Rate;

const DEFAULT_MAX_KEYS: u32 = 4096;

/// The limits to apply. The default is all zeros, which admits every request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
pub struct Config {
    /// Tokens added to each bucket per minute. 0 disables the rate limit.
    pub rate_per_min: u32,
    /// The capacity of a bucket, in tokens. 0 means `rate_per_min`.
    pub burst: u32,
    /// The request attribute that selects a bucket.
    pub key: Key,
    /// The maximum request body size; a larger body gets a 413. 0 disables the limit.
    pub max_body_bytes: u64,
    /// The maximum number of concurrent requests; the excess gets a 503. 0 disables the limit.
    pub max_in_flight: u32,
    /// The maximum number of stored buckets, up to 2<sup>31</sup>. 0 means 4096.
    ///
    /// A new client is refused while this many buckets are refilling, so set it above the number of
    /// distinct clients in `burst / rate_per_min` minutes. See
    /// [Sizing `max_keys`](crate#sizing-max_keys).
    pub max_keys: u32,
}

impl Config {
    /// Returns an error for a field that is out of range or has no effect.
    pub(crate) fn validate_fields(&self) -> Result<(), ConfigError> {
        if self.burst > 0 && self.rate_per_min == 0 {
            return Err(ConfigError::MissingRate("burst"));
        }
        if self.max_keys > MAX_KEYS {
            return Err(ConfigError::InvalidMaxKeys(self.max_keys));
        }
        Ok(())
    }

    /// Returns the rate defined by `rate_per_min` and `burst`, or `None` if `rate_per_min` is 0.
    #[doc(hidden)]
    pub fn get_rate(&self) -> Option<Rate> {
        Rate::new(self.rate_per_min, 60, self.burst)
    }

    /// Returns `max_keys`, or its default if it is 0.
    #[doc(hidden)]
    pub fn get_max_keys(&self) -> u32 {
        if self.max_keys == 0 { DEFAULT_MAX_KEYS } else { self.max_keys }
    }
}

/// The request attribute that selects a bucket.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Key {
    /// One bucket per IPv4 address or IPv6 /64.
    #[default]
    #[cfg_attr(feature = "serde", serde(rename = "clientIP"))]
    ClientIp,
    /// One bucket per function. The caller resolves the function, then calls a
    /// [`TargetLimiter`](crate::TargetLimiter).
    #[cfg_attr(feature = "serde", serde(rename = "function"))]
    Function,
}

/// Which responses carry `RateLimit` and `RateLimit-Policy`.
///
/// The fields follow revision 10 of the IETF draft, which is still changing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RateHeaders {
    /// Rate refusals only.
    #[default]
    Refusals,
    /// Every response to which a bucket applied.
    All,
    /// No response.
    Off,
}
