//! A rate limit as the user states it.

use std::time::Duration;

use crate::clock::MAX_NANOS;
use crate::error::ConfigError;

/// A token bucket's refill rate and capacity. The limiter that receives it validates it.
///
/// ```
/// use std::time::Duration;
/// use wakegate_limit::Quota;
///
/// const DAILY: Quota = Quota::per_day(1000).with_name("daily");
/// let login = Quota::new(5, Duration::from_secs(900)).with_burst(3);
/// assert_eq!((DAILY.get_burst(), login.get_burst()), (1000, 3));
/// ```
///
/// Tokens are added continuously, not at the start of a calendar period. A key with a full bucket
/// can therefore spend up to `burst + token_count` tokens in its first period.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quota {
    token_count: u32,
    burst: u32,
    period_nanos: u64,
    name: Option<&'static str>,
}

impl Quota {
    /// Adds `token_count` tokens per `period`. The burst is `token_count`.
    pub const fn new(token_count: u32, period: Duration) -> Self {
        let nanos = period.as_nanos();
        let period_nanos = if nanos > u64::MAX as u128 { u64::MAX } else { nanos as u64 };
        Self { token_count, burst: token_count, period_nanos, name: None }
    }

    /// Adds `token_count` tokens per second.
    pub const fn per_second(token_count: u32) -> Self {
        Self::new(token_count, Duration::from_secs(1))
    }

    /// Adds `token_count` tokens per minute.
    pub const fn per_minute(token_count: u32) -> Self {
        Self::new(token_count, Duration::from_secs(60))
    }

    /// Adds `token_count` tokens per hour.
    pub const fn per_hour(token_count: u32) -> Self {
        Self::new(token_count, Duration::from_secs(3600))
    }

    /// Adds `token_count` tokens per 24 hours.
    pub const fn per_day(token_count: u32) -> Self {
        Self::new(token_count, Duration::from_secs(86_400))
    }

    /// Sets the bucket's capacity to `burst` tokens, which is also the highest admissible cost.
    #[must_use]
    pub const fn with_burst(mut self, burst: u32) -> Self {
        self.burst = burst;
        self
    }

    /// Sets the `name` that appears in `RateLimit` headers and as the
    /// [`rule`](crate::Refusal::rule) of a refusal. It may contain ASCII letters, digits and `-_.`.
    #[must_use]
    pub const fn with_name(mut self, name: &'static str) -> Self {
        self.name = Some(name);
        self
    }

    /// Returns the number of tokens added per period.
    pub const fn get_token_count(&self) -> u32 {
        self.token_count
    }

    /// Returns the time in which [`Self::get_token_count`] tokens are added.
    pub const fn get_period(&self) -> Duration {
        Duration::from_nanos(self.period_nanos)
    }

    /// Returns the bucket's capacity, in tokens.
    pub const fn get_burst(&self) -> u32 {
        self.burst
    }

    /// Returns the name set by [`Self::with_name`].
    pub const fn get_name(&self) -> Option<&'static str> {
        self.name
    }

    pub(crate) const fn get_period_nanos(&self) -> u64 {
        self.period_nanos
    }

    /// Returns an error for the first invalid field.
    pub(super) fn validate_fields(&self) -> Result<(), ConfigError> {
        if self.token_count == 0 {
            return Err(ConfigError::ZeroTokenCount);
        }
        if self.burst == 0 {
            return Err(ConfigError::ZeroBurst);
        }
        if !(1..=MAX_NANOS).contains(&self.period_nanos) {
            return Err(ConfigError::InvalidPeriod(self.get_period()));
        }
        let is_valid_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        if let Some(name) = self.name
            && (name.is_empty() || !name.bytes().all(is_valid_byte))
        {
            return Err(ConfigError::InvalidName(name));
        }
        Ok(())
    }
}
