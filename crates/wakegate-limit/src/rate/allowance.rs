//! The balance of a bucket.

use std::time::Duration;

use super::gcra::Rate;
use super::quota::Quota;

/// The state of a bucket after an operation. Of several quotas, it describes the one with the
/// fewest remaining tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allowance {
    rate: Option<Rate>,
    /// Exceeds the burst window if the balance is negative.
    ticks_to_full: u64,
}

impl Allowance {
    /// The allowance of a request to which no limit applied.
    pub const UNLIMITED: Self = Self { rate: None, ticks_to_full: 0 };

    #[inline(always)]
    pub(crate) fn new(rate: Rate, ticks_to_full: u64) -> Self {
        Self { rate: Some(rate), ticks_to_full }
    }

    /// The number of tokens left in the bucket: 0 if the balance is negative, and `u32::MAX` if no
    /// limit applied.
    pub fn remaining(&self) -> u32 {
        self.get_balance().max(0) as u32
    }

    /// Like [`Self::remaining`], but negative after a charge or reservation that exceeded the
    /// balance. It is rounded down.
    pub fn get_balance(&self) -> i64 {
        let Some(rate) = &self.rate else { return u32::MAX.into() };
        i64::from(rate.get_burst()) - self.ticks_to_full.div_ceil(rate.emission_interval) as i64
    }

    /// The time until [`Self::remaining`] increases, or zero if the bucket is full.
    pub fn next_token_in(&self) -> Duration {
        let Some(rate) = &self.rate else { return Duration::ZERO };
        let ticks = match self.ticks_to_full {
            0 => 0,
            ticks if ticks > rate.burst_window => {
                ticks - rate.burst_window + rate.emission_interval
            }
            ticks => (ticks - 1) % rate.emission_interval + 1,
        };
        rate.ticks_to_duration(ticks)
    }

    /// The time until the bucket is full again.
    pub fn refilled_in(&self) -> Duration {
        self.rate.map_or(Duration::ZERO, |rate| rate.ticks_to_duration(self.ticks_to_full))
    }

    /// Returns the quota that this allowance describes, or `None` if no limit applied.
    pub fn get_quota(&self) -> Option<Quota> {
        self.rate.map(|rate| rate.get_quota())
    }

    /// Whether `self` has fewer tokens than `other`, or as many and a longer wait for the next.
    #[doc(hidden)]
    pub fn is_more_restrictive_than(&self, other: &Self) -> bool {
        let compare_delays = || other.next_token_in().cmp(&self.next_token_in());
        self.remaining().cmp(&other.remaining()).then_with(compare_delays).is_lt()
    }
}
