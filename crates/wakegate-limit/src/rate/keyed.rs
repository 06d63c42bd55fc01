//! The rate limiter for any key type.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

use super::allowance::Allowance;
use super::gcra::Rate;
use super::key::{BucketKey, KeyDigester};
use super::quota::Quota;
use super::table::BucketTable;
use crate::clock::{Clock, TimeSource};
use crate::error::{ConfigError, MAX_KEYS};
use crate::refusal::Refusal;

/// The default `max_keys` of a [`RateLimiter`].
pub const DEFAULT_MAX_KEYS: u32 = 1_000_000;

/// A rate limiter with one bucket per key, under 1 to 8 quotas. Clones share their buckets.
///
/// ```
/// use wakegate_limit::{Quota, RateLimiter};
///
/// let quotas = [Quota::per_second(10), Quota::per_day(12).with_name("daily")];
/// let limiter = RateLimiter::<String>::new(&quotas)?;
///
/// assert_eq!(limiter.try_acquire_tokens("alice", 8)?.remaining(), 2);
/// assert_eq!(limiter.try_acquire_tokens("alice", 8).unwrap_err().rule(), Some("daily"));
/// limiter.refund_tokens("alice", 8);
/// assert_eq!(limiter.get_allowance("alice").remaining(), 10);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// The limiter stores a randomly keyed 128-bit digest of each key, never the key, so memory use does
/// not depend on its length. The `Hash` implementation of `K` must therefore write everything that
/// `Eq` compares, as a derived one does.
pub struct RateLimiter<K> {
    state: Arc<LimiterState>,
    key_type: PhantomData<fn(&K)>,
}

struct LimiterState {
    table: BucketTable,
    time: TimeSource,
    digester: KeyDigester,
}

impl<K: Hash + Eq> RateLimiter<K> {
    /// Creates a limiter for `quotas` that stores at most 1,000,000 keys. It grows on demand.
    pub fn new(quotas: &[Quota]) -> Result<Self, ConfigError> {
        Self::builder(quotas).build()
    }

    /// Returns a builder for `quotas`, to set `max_keys` or the clock.
    pub fn builder(quotas: &[Quota]) -> RateLimiterBuilder<K> {
        RateLimiterBuilder {
            quotas: quotas.to_vec(),
            max_keys: DEFAULT_MAX_KEYS,
            time: TimeSource::from_system_clock(),
            key_type: PhantomData,
        }
    }

    /// Acquires `cost` tokens from every quota of `key`, or from none. A `cost` of 0 succeeds unless
    /// the balance is negative.
    ///
    /// # Errors
    ///
    /// | [`RefusalKind`](crate::RefusalKind) | when | retry delay |
    /// |---|---|---|
    /// | `RateLimited` | a quota has fewer than `cost` tokens | until every quota has them |
    /// | `CostExceedsBurst` | `cost` is above a quota's burst | none |
    /// | `KeyTableFull` | `key` is new, and `max_keys` buckets are refilling | until one is full |
    #[inline(always)]
    pub fn try_acquire_tokens<Q>(&self, key: &Q, cost: u32) -> Result<Allowance, Refusal>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.get_table().try_acquire_tokens(self.digest_key(key), cost, self.get_time())
    }

    /// Subtracts `cost` tokens from every quota of `key`, for work that is already done. The balance
    /// may become negative, and `cost` may exceed the burst. The only refusal is `KeyTableFull`.
    pub fn charge_tokens<Q>(&self, key: &Q, cost: u32) -> Result<Allowance, Refusal>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.get_table().update_bucket(self.digest_key(key), self.get_time(), |bucket| {
            let now_nanos = self.get_time().now_precise_nanos();
            bucket.charge_tokens(cost, now_nanos)?;
            Ok(bucket.get_allowance(now_nanos))
        })
    }

    /// Returns `cost` tokens to every quota of `key`, up to its burst.
    pub fn refund_tokens<Q>(&self, key: &Q, cost: u32)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let key = self.digest_key(key);
        self.get_table().update_existing_bucket(key, |bucket| bucket.refund_tokens(cost));
    }

    /// Returns the current allowance of `key`. It changes nothing, and creates no bucket.
    pub fn get_allowance<Q>(&self, key: &Q) -> Allowance
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.get_table().update_existing_bucket(self.digest_key(key), |bucket| {
            bucket.get_allowance(self.get_time().now_precise_nanos())
        })
    }

    /// Refills every quota of `key`. Its bucket stays stored until it is evicted.
    pub fn reset_key<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let key = self.digest_key(key);
        self.get_table().update_existing_bucket(key, |bucket| bucket.reset_tokens());
    }
}

impl<K> RateLimiter<K> {
    /// Replaces the quotas with `quotas`. Every key keeps its consumed tokens, up to the new burst,
    /// and any negative balance.
    ///
    /// A new quota continues the old one with its name, else one with its period, else the next one
    /// in order; any further quota starts full. The call visits every stored key in small batches,
    /// between which other operations proceed.
    pub fn set_quotas(&self, quotas: &[Quota]) -> Result<(), ConfigError> {
        self.get_table().set_rates(Rate::from_quotas(quotas)?, self.get_time());
        Ok(())
    }

    /// Returns the number of stored buckets, including full ones. It never exceeds `max_keys`.
    pub fn get_key_count(&self) -> usize {
        self.get_table().get_bucket_count()
    }

    #[inline(always)]
    pub(super) fn digest_key<Q: Hash + ?Sized>(&self, key: &Q) -> BucketKey {
        self.state.digester.digest_key(key)
    }

    #[inline(always)]
    pub(super) fn get_table(&self) -> &BucketTable {
        &self.state.table
    }

    #[inline(always)]
    pub(super) fn get_time(&self) -> &TimeSource {
        &self.state.time
    }
}

impl<K> Clone for RateLimiter<K> {
    fn clone(&self) -> Self {
        Self { state: self.state.clone(), key_type: PhantomData }
    }
}

impl<K> fmt::Debug for RateLimiter<K> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("RateLimiter").field(self.get_table()).finish()
    }
}

/// The options of a [`RateLimiter`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RateLimiterBuilder<K> {
    quotas: Vec<Quota>,
    max_keys: u32,
    time: TimeSource,
    key_type: PhantomData<fn(&K)>,
}

impl<K> RateLimiterBuilder<K> {
    /// Stores at most `max_keys` buckets, from 1 to 2<sup>31</sup>. See
    /// [Sizing `max_keys`](crate#sizing-max_keys).
    pub fn max_keys(mut self, max_keys: u32) -> Self {
        self.max_keys = max_keys;
        self
    }

    /// Reads the time from `clock`, such as a [`ManualClock`](crate::ManualClock).
    pub fn clock(mut self, clock: impl Clock) -> Self {
        self.time = TimeSource::from_clock(clock);
        self
    }

    /// Builds the limiter, or returns an error for an invalid quota or `max_keys`.
    pub fn build(self) -> Result<RateLimiter<K>, ConfigError> {
        if !(1..=MAX_KEYS).contains(&self.max_keys) {
            return Err(ConfigError::InvalidMaxKeys(self.max_keys));
        }
        let table = BucketTable::for_digests(Rate::from_quotas(&self.quotas)?, self.max_keys);
        let state = LimiterState { table, time: self.time, digester: KeyDigester::new() };
        Ok(RateLimiter { state: Arc::new(state), key_type: PhantomData })
    }
}
