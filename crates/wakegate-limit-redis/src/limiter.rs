//! The rate limiter whose buckets are in the store.

use std::borrow::Borrow;
use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use wakegate_limit::internal::{BucketTable, DEFAULT_MAX_KEYS, Rate, TimeSource, TokenRequest};
use wakegate_limit::{
    Acquisition, Allowance, Clock, ConfigError, Quota, RateLimitBackend, Refusal,
};

use crate::buckets::{Operation, SharedTable, build_unavailable_refusal};
use crate::error::BuildError;
use crate::key::{StableKey, digest_key};
use crate::reservation::wait_for_tokens;
use crate::store::RedisStore;
use crate::table::{BucketRequest, LimiterTable};

const MAX_NAME_LENGTH: usize = 128;

/// A [`RateLimiter`](wakegate_limit::RateLimiter) whose buckets are shared by every limiter with
/// the same store, prefix and name. Clones share their cache.
///
/// ```no_run
/// use wakegate_limit::Quota;
/// use wakegate_limit_redis::{RedisRateLimiter, RedisStore};
///
/// # async fn run_example() -> Result<(), Box<dyn std::error::Error>> {
/// let store = RedisStore::connect("redis://127.0.0.1:6379").await?;
/// let limiter = RedisRateLimiter::<String>::new(&store, "login", &[Quota::per_hour(5)])?;
///
/// assert_eq!(limiter.try_acquire_tokens("alice", 1).await?.remaining(), 4);
/// limiter.refund_tokens("alice", 1).await?;
/// # Ok(())
/// # }
/// ```
///
/// Each operation is one atomic script call on the store's clock, unless this node's cache can
/// refuse it. While the store is unavailable, its [`FailureMode`](crate::FailureMode) applies.
pub struct RedisRateLimiter<K> {
    table: Arc<LimiterTable>,
    key_type: PhantomData<fn(&K)>,
}

impl<K: StableKey> RedisRateLimiter<K> {
    /// Creates the limiter `name` in `store`, with 1 to 8 `quotas`. If it had other quotas before,
    /// its keys are converted in the background, as by [`Self::set_quotas`].
    pub fn new(store: &RedisStore, name: &str, quotas: &[Quota]) -> Result<Self, BuildError> {
        Self::builder(store, name, quotas).build()
    }

    /// Like [`Self::new`], but returns a builder.
    pub fn builder(store: &RedisStore, name: &str, quotas: &[Quota]) -> RedisRateLimiterBuilder<K> {
        RedisRateLimiterBuilder {
            store: store.clone(),
            name: name.into(),
            quotas: quotas.to_vec(),
            max_keys: DEFAULT_MAX_KEYS,
            time: TimeSource::from_system_clock(),
            key_type: PhantomData,
        }
    }

    /// Acquires `cost` tokens from every quota of `key`, or from none. The refusals are those of
    /// [`RateLimiter`](wakegate_limit::RateLimiter::try_acquire_tokens), and `StoreUnavailable`.
    pub async fn try_acquire_tokens<Q>(&self, key: &Q, cost: u32) -> Result<Allowance, Refusal>
    where
        K: Borrow<Q>,
        Q: StableKey + ?Sized,
    {
        let request = self.build_request(key, cost);
        request.check_tokens(&self.table.time)?;
        Ok(request.run_operation(Operation::TRY_ACQUIRE).await?.allowance)
    }

    /// Reserves `cost` tokens from every quota of `key`, and sleeps until they are available. If
    /// that would take longer than `timeout`, it fails without sleeping.
    ///
    /// Dropping the future before it completes refunds the tokens in the background.
    pub async fn acquire_tokens<Q>(
        &self,
        key: &Q,
        cost: u32,
        timeout: Duration,
    ) -> Result<Allowance, Refusal>
    where
        K: Borrow<Q>,
        Q: StableKey + ?Sized,
    {
        wait_for_tokens(self.build_request(key, cost), timeout).await
    }

    /// Subtracts `cost` tokens from every quota of `key`, for work that is already done. The balance
    /// may become negative, and `cost` may exceed the burst.
    pub async fn charge_tokens<Q>(&self, key: &Q, cost: u32) -> Result<Allowance, Refusal>
    where
        K: Borrow<Q>,
        Q: StableKey + ?Sized,
    {
        Ok(self.build_request(key, cost).run_operation(Operation::Charge).await?.allowance)
    }

    /// Returns `cost` tokens to every quota of `key`, up to its burst. Other nodes admit them within
    /// 1 s.
    ///
    /// If the store is unavailable, it changes only this node's bucket and returns
    /// `StoreUnavailable`, whatever the failure mode.
    pub async fn refund_tokens<Q>(&self, key: &Q, cost: u32) -> Result<(), Refusal>
    where
        K: Borrow<Q>,
        Q: StableKey + ?Sized,
    {
        self.build_request(key, cost).run_operation(Operation::Refund).await?;
        Ok(())
    }

    /// Returns the current allowance of `key`. It changes nothing, and creates no bucket.
    pub async fn get_allowance<Q>(&self, key: &Q) -> Result<Allowance, Refusal>
    where
        K: Borrow<Q>,
        Q: StableKey + ?Sized,
    {
        Ok(self.build_request(key, 0).run_operation(Operation::Read).await?.allowance)
    }

    /// Refills every quota of `key`. It reaches other nodes, and fails, as [`Self::refund_tokens`].
    pub async fn reset_key<Q>(&self, key: &Q) -> Result<(), Refusal>
    where
        K: Borrow<Q>,
        Q: StableKey + ?Sized,
    {
        self.build_request(key, 0).run_operation(Operation::Reset).await?;
        Ok(())
    }

    fn build_request(&self, key: &(impl StableKey + ?Sized), cost: u32) -> BucketRequest {
        BucketRequest { table: self.table.clone(), key: digest_key(key), cost }
    }
}

impl<K> RedisRateLimiter<K> {
    /// Replaces this node's quotas with `quotas`. Every key keeps its consumed tokens, by the rules
    /// of [`RateLimiter::set_quotas`](wakegate_limit::RateLimiter::set_quotas). Call it on each node.
    ///
    /// The first node to make a change scans the store and rewrites the limiter's keys, so that
    /// none expires at the old rate. If the store is unavailable, that is done after it recovers.
    pub async fn set_quotas(&self, quotas: &[Quota]) -> Result<(), ConfigError> {
        let rates = Rate::from_quotas(quotas)?;
        let table = self.table.clone();
        // The conversion of the cache visits every key, which would stall the caller's runtime.
        let task = self.table.store.get_runtime().spawn_blocking(move || {
            table.buckets.set_rates(rates, &table.time);
            let store = table.store.clone();
            store.get_converter().schedule_conversions(&[table]);
        });
        let _ = task.await;
        self.table.store.get_converter().convert_pending_tables().await;
        Ok(())
    }

    /// Counts the keys that have a bucket in the store, which deletes a bucket once it is full. It
    /// scans the store, and returns `StoreUnavailable` if it cannot.
    pub async fn get_key_count(&self) -> Result<usize, Refusal> {
        let key_count = self.table.store.get_converter().count_buckets(&self.table.name).await;
        key_count.ok_or_else(build_unavailable_refusal)
    }
}

impl<K: StableKey> RateLimitBackend for RedisRateLimiter<K> {
    type Key = K;
    type Future = Pin<Box<dyn Future<Output = Result<Allowance, Refusal>> + Send>>;

    fn begin_acquisition(&self, key: &K, cost: u32) -> Acquisition<Self::Future> {
        let request = self.build_request(key, cost);
        if let Err(refusal) = request.check_tokens(&self.table.time) {
            return Acquisition::Ready(Err(refusal));
        }
        Acquisition::Pending(Box::pin(async move {
            Ok(request.run_operation(Operation::TRY_ACQUIRE).await?.allowance)
        }))
    }
}

impl<K> Clone for RedisRateLimiter<K> {
    fn clone(&self) -> Self {
        Self { table: self.table.clone(), key_type: PhantomData }
    }
}

impl<K> fmt::Debug for RedisRateLimiter<K> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("RedisRateLimiter")
            .field("store", &self.table.store)
            .field("name", &self.table.name)
            .field("cache", &self.table.buckets)
            .finish()
    }
}

/// The options of a [`RedisRateLimiter`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RedisRateLimiterBuilder<K> {
    store: RedisStore,
    name: String,
    quotas: Vec<Quota>,
    max_keys: u32,
    time: TimeSource,
    key_type: PhantomData<fn(&K)>,
}

impl<K> RedisRateLimiterBuilder<K> {
    /// Caches at most `max_keys` buckets on this node, from 1 to 2<sup>31</sup>. The default is
    /// 1,000,000. While that many are refilling, a new key is refused with `KeyTableFull`, which
    /// also bounds the keys that a node adds to the store.
    pub fn max_keys(mut self, max_keys: u32) -> Self {
        self.max_keys = max_keys;
        self
    }

    /// Reads the time of this node's cache from `clock`. The store always uses its own clock.
    pub fn clock(mut self, clock: impl Clock) -> Self {
        self.time = TimeSource::from_clock(clock);
        self
    }

    /// Builds the limiter, or returns an error for an invalid name, quota or `max_keys`.
    pub fn build(self) -> Result<RedisRateLimiter<K>, BuildError> {
        let is_valid_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        if !(1..=MAX_NAME_LENGTH).contains(&self.name.len())
            || !self.name.bytes().all(is_valid_byte)
        {
            return Err(BuildError::InvalidName(self.name));
        }
        let buckets = BucketTable::from_rates(Rate::from_quotas(&self.quotas)?, self.max_keys);
        // The table clamps `max_keys` to the valid range.
        if buckets.get_max_keys() != self.max_keys as usize {
            return Err(ConfigError::InvalidMaxKeys(self.max_keys).into());
        }
        let name = format!("limiter:{}", self.name);
        let table = Arc::new(LimiterTable { store: self.store, name, buckets, time: self.time });
        table.store.register_tables([table.clone() as Arc<dyn SharedTable>]);
        Ok(RedisRateLimiter { table, key_type: PhantomData })
    }
}
