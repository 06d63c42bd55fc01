//! The generic cell rate algorithm.
//!
//! The state of one quota is one integer, its theoretical arrival time (TAT): the time, in ticks, at
//! which the bucket is full. Acquiring a token adds one emission interval, and a refund subtracts
//! one. Any TAT in the past represents a full bucket.

use std::time::Duration;

use super::quota::Quota;
use crate::clock::MAX_NANOS;
use crate::error::{ConfigError, MAX_QUOTAS};

/// The coarse clock may admit a request if the burst window is at least this many times its
/// resolution. That bounds the error to 0.1%.
const MIN_COARSE_WINDOW_FACTOR: u64 = 1000;
/// The upper bound of the coarse clock's lag, as a multiple of its resolution.
const MAX_COARSE_LAG_FACTOR: u64 = 3;
/// The bound of a negative balance. It keeps every TAT below 2^63, with a margin for the reserved
/// slot states.
pub(super) const MAX_TICKS_TO_FULL: u64 = MAX_NANOS - 8;

/// A validated [`Quota`], with its GCRA parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    quota: Quota,
    /// The time to add one token, in ticks.
    pub(super) emission_interval: u64,
    /// The time to add `burst` tokens, in ticks.
    pub(super) burst_window: u64,
    /// One tick is 2^`tick_shift` ns. The shift is 0 unless the refill period exceeds a century.
    tick_shift: u8,
}

/// The result of acquiring tokens from one quota. It fits in two registers; passing the larger
/// public types would double the cost of a decision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    /// Contains the time until the bucket is full, in ticks.
    Allowed(u64),
    /// Contains the time until the bucket holds the cost, in nanoseconds.
    RateLimited(u64),
}

impl Rate {
    /// Creates a rate of `count` tokens per `period_secs`, with capacity `burst` (0 means `count`).
    /// Returns `None` if `count` or `period_secs` is 0.
    pub fn new(count: u32, period_secs: u32, burst: u32) -> Option<Self> {
        let quota = Quota::new(count, Duration::from_secs(period_secs.into()));
        Self::from_quota(if burst == 0 { quota } else { quota.with_burst(burst) }).ok()
    }

    /// Validates `quota`.
    pub fn from_quota(quota: Quota) -> Result<Self, ConfigError> {
        quota.validate_fields()?;
        let interval_nanos = (quota.get_period_nanos() / u64::from(quota.get_token_count())).max(1);
        let window_nanos = u128::from(interval_nanos) * u128::from(quota.get_burst());
        let mut tick_shift = 0;
        while window_nanos >> tick_shift > MAX_TICKS_TO_FULL.into() {
            tick_shift += 1;
        }
        let emission_interval = interval_nanos >> tick_shift;
        let burst_window = emission_interval * u64::from(quota.get_burst());
        Ok(Self { quota, emission_interval, burst_window, tick_shift })
    }

    /// Validates `quotas` as the quotas of one limiter.
    pub fn from_quotas(quotas: &[Quota]) -> Result<Vec<Self>, ConfigError> {
        if !(1..=MAX_QUOTAS).contains(&quotas.len()) {
            return Err(ConfigError::InvalidQuotaCount(quotas.len()));
        }
        for (index, quota) in quotas.iter().enumerate() {
            if let Some(name) = quota.get_name()
                && quotas[..index].iter().any(|other| other.get_name() == Some(name))
            {
                return Err(ConfigError::DuplicateName(name));
            }
        }
        quotas.iter().copied().map(Self::from_quota).collect()
    }

    /// Returns the rate as configured.
    #[inline]
    pub fn get_quota(&self) -> Quota {
        self.quota
    }

    /// Returns the capacity of a bucket, in tokens.
    #[inline]
    pub fn get_burst(&self) -> u32 {
        self.quota.get_burst()
    }

    /// Returns the time to add one token.
    pub fn get_emission_interval(&self) -> Duration {
        self.ticks_to_duration(self.emission_interval)
    }

    /// Returns the time for an empty bucket to become full.
    pub fn get_refill_period(&self) -> Duration {
        self.ticks_to_duration(self.burst_window)
    }

    /// Converts `time_to_full`, measured at a rate with `previous_interval` per token, to the time
    /// to full that represents the same number of consumed tokens at this rate, up to the burst.
    pub fn rescale_time_to_full(
        &self,
        time_to_full: Duration,
        previous_interval: Duration,
    ) -> Duration {
        let ticks = self.rescale_to_ticks(time_to_full.as_nanos(), previous_interval.as_nanos());
        self.ticks_to_duration(ticks.min(self.burst_window))
    }

    /// Returns the ticks in which this rate adds `amount / amount_per_token` tokens.
    pub(super) fn rescale_to_ticks(&self, amount: u128, amount_per_token: u128) -> u64 {
        let ticks = amount.saturating_mul(self.emission_interval.into()) / amount_per_token.max(1);
        ticks.min(MAX_TICKS_TO_FULL.into()) as u64
    }

    #[inline]
    pub(super) fn nanos_to_ticks(&self, nanos: u64) -> u64 {
        nanos >> self.tick_shift
    }

    /// Converts `ticks` to nanoseconds, saturating.
    #[inline]
    pub(super) fn ticks_to_nanos(&self, ticks: u64) -> u64 {
        ticks.saturating_mul(1 << self.tick_shift)
    }

    /// Converts `duration` to ticks, saturating at [`MAX_TICKS_TO_FULL`].
    pub(super) fn duration_to_ticks(&self, duration: Duration) -> u64 {
        (duration.as_nanos() >> self.tick_shift).min(MAX_TICKS_TO_FULL.into()) as u64
    }

    pub(super) fn ticks_to_duration(&self, ticks: u64) -> Duration {
        if self.tick_shift == 0 {
            return Duration::from_nanos(ticks);
        }
        let nanos = u128::from(ticks) << self.tick_shift;
        Duration::new((nanos / 1_000_000_000) as u64, (nanos % 1_000_000_000) as u32)
    }

    /// Tries to acquire `cost` tokens, at most the burst, from the bucket with `tat`. Returns its
    /// next TAT and the decision, or `None` if the time `coarse_nanos`, with its `resolution` in
    /// nanoseconds, is too imprecise for it.
    #[inline(always)]
    pub(super) fn decide_coarsely(
        &self,
        tat: u64,
        cost: u32,
        coarse_nanos: u64,
        resolution: u64,
    ) -> Option<(u64, Decision)> {
        let (next_tat, decision) = self.decide_at(tat, cost, coarse_nanos);
        let is_reliable = match decision {
            Decision::Allowed(_) => self.burst_window >= resolution * MIN_COARSE_WINDOW_FACTOR,
            Decision::RateLimited(delay_nanos) => {
                // Within `max_lag` above 0, the lag could change the decision. Within `max_lag`
                // above the refill time of `cost`, it could turn 1 s into `Retry-After: 2`.
                let max_lag = resolution * MAX_COARSE_LAG_FACTOR;
                let refill_time = self.emission_interval * u64::from(cost);
                delay_nanos > max_lag && delay_nanos.wrapping_sub(refill_time + 1) >= max_lag
            }
        };
        is_reliable.then_some((next_tat, decision))
    }

    /// Like [`Self::decide_coarsely`], at the time `now_nanos`.
    #[inline(always)]
    pub(super) fn decide_at(&self, tat: u64, cost: u32, now_nanos: u64) -> (u64, Decision) {
        let now = self.nanos_to_ticks(now_nanos);
        let ticks_to_full = tat.saturating_sub(now) + self.emission_interval * u64::from(cost);
        if ticks_to_full > self.burst_window {
            let delay_nanos = self.ticks_to_nanos(ticks_to_full - self.burst_window);
            return (tat, Decision::RateLimited(delay_nanos));
        }
        (now + ticks_to_full, Decision::Allowed(ticks_to_full))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const SECOND: u64 = 1_000_000_000;

    /// One token per second, with a burst of 3.
    fn build_rate() -> Rate {
        Rate::new(60, 60, 3).expect("count and period are not 0")
    }

    #[test]
    fn past_tat_is_a_full_bucket() {
        let expected = (11 * SECOND, Decision::Allowed(SECOND));
        assert_eq!(build_rate().decide_at(0, 1, 10 * SECOND), expected);
    }

    #[test]
    fn last_token_of_the_burst_is_allowed() {
        let expected = (3 * SECOND, Decision::Allowed(3 * SECOND));
        assert_eq!(build_rate().decide_at(2 * SECOND, 1, 0), expected);
    }

    #[test]
    fn refusal_leaves_tat_unchanged_and_reports_the_exact_delay() {
        let expected = (3 * SECOND, Decision::RateLimited(1));
        assert_eq!(build_rate().decide_at(3 * SECOND, 1, SECOND - 1), expected);
    }

    #[test]
    fn retry_delay_covers_the_cost_and_a_negative_balance() {
        let (_, decision) = build_rate().decide_at(5 * SECOND, 2, 0);
        assert_eq!(decision, Decision::RateLimited(4 * SECOND));
    }

    #[test]
    fn rescaling_preserves_consumed_tokens_up_to_the_burst() {
        let rescale = |seconds| {
            build_rate().rescale_time_to_full(Duration::from_secs(seconds), Duration::from_secs(10))
        };
        assert_eq!(rescale(20), Duration::from_secs(2));
        assert_eq!(rescale(100), Duration::from_secs(3));
    }
}
