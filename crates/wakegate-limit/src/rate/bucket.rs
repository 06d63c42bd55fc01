//! The state of one key under every quota of a limiter.

use std::time::Duration;

use super::allowance::Allowance;
use super::gcra::{Decision, MAX_TICKS_TO_FULL, Rate};
use crate::error::MAX_QUOTAS;
use crate::refusal::Refusal;

/// One TAT per quota. Unused elements are 0.
pub(super) type Tats = [u64; MAX_QUOTAS];

/// Why a new key cannot be stored.
#[derive(Clone, Copy, Debug)]
pub(super) struct TableFull {
    pub max_keys: usize,
    /// The time until a bucket can be evicted.
    pub retry_after_nanos: u64,
}

/// A copy of one key's state. Each operation applies to every quota, at the time `now_nanos`.
#[derive(Clone, Debug)]
pub struct Bucket<'a> {
    pub(super) rates: &'a [Rate],
    pub(super) tats: Tats,
    /// Set if the key is new and cannot be stored.
    pub(super) table_full: Option<TableFull>,
}

impl<'a> Bucket<'a> {
    /// Creates a full bucket. `rates` must be a result of [`Rate::from_quotas`].
    pub fn new(rates: &'a [Rate]) -> Self {
        Self::from_tats(rates, Tats::default())
    }

    pub(super) fn from_tats(rates: &'a [Rate], tats: Tats) -> Self {
        Self { rates, tats, table_full: None }
    }

    /// Returns the rate of each quota.
    pub fn get_rates(&self) -> &'a [Rate] {
        self.rates
    }

    /// Returns the time until the quota at `index` is full.
    pub fn get_time_to_full(&self, index: usize, now_nanos: u64) -> Duration {
        self.rates[index].ticks_to_duration(self.get_ticks_to_full(index, now_nanos))
    }

    /// Makes the quota at `index` `time_to_full` from full. A time above the refill period is a
    /// negative balance.
    pub fn set_time_to_full(&mut self, index: usize, time_to_full: Duration, now_nanos: u64) {
        self.set_ticks_to_full(index, self.rates[index].duration_to_ticks(time_to_full), now_nanos);
    }

    /// Returns the allowance of the most restrictive quota.
    #[inline]
    pub fn get_allowance(&self, now_nanos: u64) -> Allowance {
        let get_allowance =
            |index| Allowance::new(self.rates[index], self.get_ticks_to_full(index, now_nanos));
        let mut selected = get_allowance(0);
        for allowance in (1..self.rates.len()).map(get_allowance) {
            if allowance.is_more_restrictive_than(&selected) {
                selected = allowance;
            }
        }
        selected
    }

    /// Acquires `cost` tokens from every quota or from none. A refusal has the longest delay.
    #[inline]
    pub fn try_acquire_tokens(&mut self, cost: u32, now_nanos: u64) -> Result<Allowance, Refusal> {
        self.reserve_tokens(cost, Duration::ZERO, now_nanos)?;
        Ok(self.get_allowance(now_nanos))
    }

    /// Charges `cost` tokens if every quota holds them within `timeout`, and returns that delay.
    #[inline]
    pub fn reserve_tokens(
        &mut self,
        cost: u32,
        timeout: Duration,
        now_nanos: u64,
    ) -> Result<Duration, Refusal> {
        let mut max_delay_nanos = 0;
        let mut limiting_rate = &self.rates[0];
        for (rate, &tat) in self.rates.iter().zip(&self.tats) {
            if cost > rate.get_burst() {
                return Err(Refusal::from_excessive_cost(rate.get_quota()));
            }
            if let (_, Decision::RateLimited(delay_nanos)) = rate.decide_at(tat, cost, now_nanos)
                && delay_nanos > max_delay_nanos
            {
                max_delay_nanos = delay_nanos;
                limiting_rate = rate;
            }
        }
        if u128::from(max_delay_nanos) > timeout.as_nanos() {
            return Err(Refusal::from_empty_bucket(limiting_rate.get_quota(), max_delay_nanos));
        }
        self.charge_tokens(cost, now_nanos)?;
        Ok(Duration::from_nanos(max_delay_nanos))
    }

    /// Subtracts `cost` tokens whatever the balance. It fails only if the key cannot be stored.
    #[inline]
    pub fn charge_tokens(&mut self, cost: u32, now_nanos: u64) -> Result<(), Refusal> {
        if let Some(TableFull { max_keys, retry_after_nanos }) = self.table_full {
            return Err(Refusal::from_full_table(max_keys, retry_after_nanos));
        }
        for (index, rate) in self.rates.iter().enumerate() {
            let cost_ticks = rate.emission_interval.saturating_mul(cost.into());
            let ticks_to_full = self.get_ticks_to_full(index, now_nanos).saturating_add(cost_ticks);
            self.set_ticks_to_full(index, ticks_to_full, now_nanos);
        }
        Ok(())
    }

    /// Adds `cost` tokens, up to the burst.
    pub fn refund_tokens(&mut self, cost: u32) {
        for (rate, tat) in self.rates.iter().zip(&mut self.tats) {
            *tat = tat.saturating_sub(rate.emission_interval.saturating_mul(cost.into()));
        }
    }

    /// Makes every quota full.
    pub fn reset_tokens(&mut self) {
        self.tats = Tats::default();
    }

    /// Returns the time at which every quota is full, after which the bucket may be evicted.
    pub(super) fn get_expiry_nanos(&self) -> u64 {
        let expiries =
            self.rates.iter().zip(&self.tats).map(|(rate, &tat)| rate.ticks_to_nanos(tat));
        expiries.max().unwrap_or(0)
    }

    pub(super) fn get_ticks_to_full(&self, index: usize, now_nanos: u64) -> u64 {
        self.tats[index].saturating_sub(self.rates[index].nanos_to_ticks(now_nanos))
    }

    /// A full quota stays unchanged if `ticks_to_full` is 0, so that a new key is not stored.
    pub(super) fn set_ticks_to_full(&mut self, index: usize, ticks_to_full: u64, now_nanos: u64) {
        let now = self.rates[index].nanos_to_ticks(now_nanos);
        self.tats[index] = match ticks_to_full {
            0 => self.tats[index].min(now),
            ticks => now + ticks.min(MAX_TICKS_TO_FULL),
        };
    }
}
