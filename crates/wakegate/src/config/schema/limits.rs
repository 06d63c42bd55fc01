//! `[limits]`, a function's `limits`, and `[wakes]`.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::values::{ConfigDuration, LimitKey, RateSpec, Size};

const DEFAULT_RATE_PER_MIN: u32 = 3000;
/// Large enough for repeated loads of a page with hundreds of subresources.
const DEFAULT_BURST: u32 = 10_000;
/// The rate if `burst` is set and `rate_per_min` is not.
const DEFAULT_RATE_PER_MIN_WITH_BURST: u32 = 1200;

/// Limits on all requests. A function's `limits` table overrides them.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Bucket refill rate in tokens per minute. 0 disables the rate limit. The default is 3000, or
    /// 1200 if `burst` is set.
    pub rate_per_min: Option<u32>,
    /// Bucket capacity in tokens. 0 means `rate_per_min`. The default is 10000, or `rate_per_min`
    /// if that is set.
    pub burst: Option<u32>,
    /// The request attribute that selects a bucket.
    pub key: LimitKey,
    /// Maximum request body size; a larger body gets a 413. 0 disables the limit.
    pub max_body_bytes: Size,
    /// Maximum concurrent requests; further requests get a 503. 0 disables the limit.
    pub max_in_flight: u32,
    /// Maximum buckets per table. 0 means 4096.
    pub max_keys: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            rate_per_min: None,
            burst: None,
            key: LimitKey(wakegate_limit::Key::ClientIp),
            max_body_bytes: Size(10 << 20),
            max_in_flight: 1024,
            max_keys: 1_000_000,
        }
    }
}

impl Limits {
    /// The effective limits, with the defaults of `rate_per_min` and `burst` applied.
    pub fn to_limit_config(&self) -> wakegate_limit::Config {
        let (rate_per_min, burst) = match (self.rate_per_min, self.burst) {
            (None, None) => (DEFAULT_RATE_PER_MIN, DEFAULT_BURST),
            (None, Some(burst)) => (DEFAULT_RATE_PER_MIN_WITH_BURST, burst),
            (Some(rate_per_min), burst) => (rate_per_min, burst.unwrap_or(0)),
        };
        wakegate_limit::Config {
            rate_per_min,
            burst,
            key: self.key.as_key(),
            max_body_bytes: self.max_body_bytes.as_bytes(),
            max_in_flight: self.max_in_flight,
            max_keys: self.max_keys,
        }
    }
}

/// Overrides of `[limits]` for one function. An unset key is inherited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FunctionLimits {
    /// Refill rate of this function's own buckets, in tokens per minute. 0 disables the rate limit.
    pub rate_per_min: Option<u32>,
    /// Capacity of this function's own buckets. 0, or unset with `rate_per_min` set, means the rate.
    pub burst: Option<u32>,
    /// Maximum request body size. 0 disables the limit.
    pub max_body_bytes: Option<Size>,
    /// Maximum concurrent requests, in a separate slot pool. 0 disables the limit.
    pub max_in_flight: Option<u32>,
}

impl FunctionLimits {
    /// Whether `rate_per_min` or `burst` is set, so that the function has its own buckets.
    pub fn has_rate(&self) -> bool {
        self.rate_per_min.is_some() || self.burst.is_some()
    }

    /// Returns `limits` with the keys that are set in `self` replaced.
    pub(super) fn apply_overrides(
        &self,
        mut limits: wakegate_limit::Config,
    ) -> wakegate_limit::Config {
        if self.has_rate() {
            limits.rate_per_min = self.rate_per_min.unwrap_or(limits.rate_per_min);
            limits.burst = self.burst.unwrap_or(0);
        }
        limits.max_body_bytes = self.max_body_bytes.map_or(limits.max_body_bytes, Size::as_bytes);
        limits.max_in_flight = self.max_in_flight.unwrap_or(limits.max_in_flight);
        limits
    }
}

/// Limits on cold starts and on running functions.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Wakes {
    /// Maximum rate of cold starts triggered by one client.
    pub per_client: Option<RateSpec>,
    /// Maximum rate of cold starts of one function.
    pub per_function: Option<RateSpec>,
    /// Maximum functions running concurrently. 0 disables the limit.
    pub max_awake: u32,
    /// Minimum idle time before a function can be evicted to satisfy `max_awake`.
    pub min_idle: ConfigDuration,
    /// File with the key that signs wake passes. It is created if it does not exist.
    pub secret_file: Option<std::path::PathBuf>,
}

impl Default for Wakes {
    fn default() -> Self {
        Self {
            per_client: None,
            per_function: None,
            max_awake: 0,
            secret_file: None,
            min_idle: ConfigDuration::from_secs(5),
        }
    }
}
