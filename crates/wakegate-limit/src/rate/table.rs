//! The operations on a table of buckets, by [`BucketKey`].

use std::cmp::Reverse;
use std::fmt;
use std::time::Duration;

use super::allowance::Allowance;
use super::bucket::Bucket;
use super::gcra::{Decision, Rate};
use super::key::BucketKey;
use super::storage::{Fallback, Storage};
use crate::clock::TimeSource;
use crate::error::MAX_KEYS;
use crate::refusal::Refusal;

/// Stores at most `max_keys` buckets, and evicts only full ones.
pub struct BucketTable {
    storage: Storage,
    max_keys: usize,
}

impl BucketTable {
    /// Creates an empty table of at most `max_keys` buckets with `rate`. It grows on demand.
    pub fn new(rate: Rate, max_keys: u32) -> Self {
        Self::from_rates(vec![rate], max_keys)
    }

    /// Like [`Self::new`], for `rates` returned by [`Rate::from_quotas`].
    pub fn from_rates(rates: Vec<Rate>, max_keys: u32) -> Self {
        Self::with_hasher(rates, max_keys, Some(ahash::RandomState::new()))
    }

    /// Like [`Self::from_rates`], for keys that are randomly keyed digests and so need no hashing.
    pub(super) fn for_digests(rates: Vec<Rate>, max_keys: u32) -> Self {
        Self::with_hasher(rates, max_keys, None)
    }

    fn with_hasher(rates: Vec<Rate>, max_keys: u32, hasher: Option<ahash::RandomState>) -> Self {
        let max_keys = max_keys.clamp(1, MAX_KEYS) as usize;
        Self { storage: Storage::new(rates, max_keys, hasher), max_keys }
    }

    /// Acquires one token from the bucket of `key`.
    #[inline]
    pub fn try_acquire(&self, key: BucketKey, time: &TimeSource) -> Result<Allowance, Refusal> {
        self.try_acquire_tokens(key, 1, time)
    }

    /// Acquires `cost` tokens from every quota of `key`, or from none.
    #[inline(always)]
    pub fn try_acquire_tokens(
        &self,
        key: BucketKey,
        cost: u32,
        time: &TimeSource,
    ) -> Result<Allowance, Refusal> {
        self.decide_tokens(key, cost, time, true)
    }

    /// Returns what [`Self::try_acquire_tokens`] would return, without consuming a token.
    pub fn check_tokens(
        &self,
        key: BucketKey,
        cost: u32,
        time: &TimeSource,
    ) -> Result<Allowance, Refusal> {
        self.decide_tokens(key, cost, time, false)
    }

    /// Calls `update` with exclusive access to the bucket of `key`. A missing bucket is full, and is
    /// stored if `update` changes it and the table has or can evict a slot.
    ///
    /// `update` must be brief, and must not access any table.
    pub fn update_bucket<R>(
        &self,
        key: BucketKey,
        time: &TimeSource,
        update: impl FnOnce(&mut Bucket<'_>) -> R,
    ) -> R {
        self.storage.update_bucket(key, Some(time), update)
    }

    /// Like [`Self::update_bucket`], but never stores a missing bucket.
    pub fn update_existing_bucket<R>(
        &self,
        key: BucketKey,
        update: impl FnOnce(&mut Bucket<'_>) -> R,
    ) -> R {
        self.storage.update_bucket(key, None, update)
    }

    /// Changes the rates to `rates`, a result of [`Rate::from_quotas`]. Each key keeps its consumed
    /// tokens.
    pub fn set_rates(&self, rates: Vec<Rate>, time: &TimeSource) {
        self.storage.set_rates(rates, time);
    }

    /// Refills every stored bucket, in batches between which other operations proceed.
    pub fn reset_all_buckets(&self) {
        let mut next_hash = Some(0);
        while let Some(start_hash) = next_hash {
            let mut keys = Vec::new();
            next_hash = self.storage.visit_batch(start_hash, |key, _| keys.push(key));
            for key in keys {
                self.update_existing_bucket(key, |bucket| bucket.reset_tokens());
            }
        }
    }

    /// Returns the current rates.
    pub fn get_rates(&self) -> Vec<Rate> {
        self.storage.get_rates().to_vec()
    }

    /// Returns the number of stored buckets, including full ones.
    pub fn get_bucket_count(&self) -> usize {
        self.storage.get_key_count()
    }

    /// Returns the maximum number of stored buckets.
    pub fn get_max_keys(&self) -> usize {
        self.max_keys
    }

    #[inline(always)]
    fn decide_tokens(
        &self,
        key: BucketKey,
        cost: u32,
        time: &TimeSource,
        should_consume: bool,
    ) -> Result<Allowance, Refusal> {
        match self.storage.try_acquire_optimistically(key, cost, time, should_consume) {
            Ok(decision) => Self::decision_to_result(decision, self.get_rate()),
            Err(fallback) => {
                // If the slow path wrote the return value directly, the fast path would have to
                // build its own in memory too, even for a caller that reads only one field.
                let mut result = None;
                let output = &mut result;
                run_out_of_line(move || {
                    *output =
                        Some(self.decide_slow_path(key, cost, time, should_consume, fallback));
                });
                result.expect("the closure has run")
            }
        }
    }

    /// Handles contention, new keys and several quotas.
    #[inline(never)]
    fn decide_slow_path(
        &self,
        key: BucketKey,
        cost: u32,
        time: &TimeSource,
        should_consume: bool,
        fallback: Fallback,
    ) -> Result<Allowance, Refusal> {
        if let Some((decision, rate)) =
            self.storage.retry_optimistically(key, cost, time, should_consume, fallback)
        {
            return Self::decision_to_result(decision, &rate);
        }
        self.update_bucket(key, time, |bucket| {
            let now_nanos = time.now_precise_nanos();
            if should_consume {
                bucket.try_acquire_tokens(cost, now_nanos)
            } else {
                bucket.clone().try_acquire_tokens(cost, now_nanos)
            }
        })
    }

    #[inline(always)]
    fn decision_to_result(decision: Decision, rate: &Rate) -> Result<Allowance, Refusal> {
        match decision {
            Decision::Allowed(ticks_to_full) => Ok(Allowance::new(*rate, ticks_to_full)),
            Decision::RateLimited(retry_after_nanos) => {
                Err(Refusal::from_empty_bucket(rate.get_quota(), retry_after_nanos))
            }
        }
    }
}

/// The operations for a table that has one rate and never changes it.
impl BucketTable {
    /// Returns the rate that the table was created with.
    #[inline(always)]
    pub fn get_rate(&self) -> &Rate {
        self.storage.get_first_rate()
    }

    /// Makes the bucket of `key` at least `time_to_full` from full, and at most empty. It has no
    /// effect if `key` is new and no bucket can be evicted.
    pub fn raise_time_to_full(&self, key: BucketKey, time_to_full: Duration, time: &TimeSource) {
        let time_to_full = time_to_full.min(self.get_rate().get_refill_period());
        let now_nanos = time.now_precise_nanos();
        self.update_bucket(key, time, |bucket| {
            if time_to_full > bucket.get_time_to_full(0, now_nanos) {
                bucket.set_time_to_full(0, time_to_full, now_nanos);
            }
        });
    }

    /// Whether the bucket of `key` was below capacity at any time in the last refill period.
    pub fn is_recently_used(&self, key: BucketKey, time: &TimeSource) -> bool {
        let rate = self.get_rate();
        let min_tat =
            rate.nanos_to_ticks(time.now_coarse_nanos()).saturating_sub(rate.burst_window);
        self.update_existing_bucket(key, |bucket| bucket.tats[0] > min_tat)
    }

    /// Iterates over the key and the time to full of each bucket that is below capacity. No key is
    /// repeated or missed, even while other threads insert.
    pub fn iter_active_buckets(
        &self,
        time: &TimeSource,
    ) -> impl Iterator<Item = (BucketKey, Duration)> + use<'_> {
        let now_nanos = time.now_precise_nanos();
        let mut next_hash = Some(0);
        let read_batch = move || {
            let mut buckets = Vec::new();
            next_hash = self.storage.visit_batch(next_hash?, |key, bucket| {
                if bucket.get_ticks_to_full(0, now_nanos) > 0 {
                    buckets.push((key, bucket.get_time_to_full(0, now_nanos)));
                }
            });
            Some(buckets)
        };
        std::iter::from_fn(read_batch).flatten()
    }

    /// Copies the consumed tokens of every key from `previous`, which may have another rate or
    /// `max_keys`. If not all keys fit, the most drained ones are kept. Idempotent.
    pub fn migrate_from(&self, previous: &Self, time: &TimeSource) {
        let time = time.snapshot_time();
        let mut buckets: Vec<_> = previous.iter_active_buckets(&time).collect();
        if buckets.len() > self.max_keys {
            buckets.sort_unstable_by_key(|&(_, time_to_full)| Reverse(time_to_full));
        }
        let previous_interval = previous.get_rate().get_emission_interval();
        for (key, time_to_full) in buckets {
            let rescaled = self.get_rate().rescale_time_to_full(time_to_full, previous_interval);
            self.raise_time_to_full(key, rescaled, &time);
        }
    }
}

#[cold]
#[inline(never)]
fn run_out_of_line(run: impl FnOnce()) {
    run();
}

impl fmt::Debug for BucketTable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quotas: Vec<_> = self.get_rates().iter().map(Rate::get_quota).collect();
        formatter
            .debug_struct("BucketTable")
            .field("quotas", &quotas)
            .field("max_keys", &self.max_keys)
            .finish_non_exhaustive()
    }
}
