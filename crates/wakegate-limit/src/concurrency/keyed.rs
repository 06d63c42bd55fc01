//! A limit on the number of slots per key.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::limit::{build_concurrency_refusal, is_below_limit};
use crate::rate::key::BucketKey;
use crate::refusal::{Refusal, RefusalKind};

const SHARD_COUNT: usize = 16;

type CountsByKey = HashMap<BucketKey, u32, ahash::RandomState>;

/// A non-blocking semaphore per key. A key without slots is not stored.
#[derive(Debug, Default)]
pub struct KeyedConcurrencyLimiter {
    hasher: ahash::RandomState,
    shards: [Arc<Shard>; SHARD_COUNT],
}

/// One slot of a [`KeyedConcurrencyLimiter`], released on drop.
#[derive(Debug)]
pub struct KeyedPermit {
    shard: Arc<Shard>,
    key: BucketKey,
}

impl KeyedConcurrencyLimiter {
    /// Acquires a slot unless `key` holds `max_in_flight`. 0 means unlimited.
    pub fn try_acquire(&self, key: BucketKey, max_in_flight: u32) -> Result<KeyedPermit, Refusal> {
        let shard = self.get_shard(key);
        let mut counts = shard.lock_counts();
        let in_flight_count = counts.entry(key).or_default();
        if !is_below_limit(*in_flight_count, max_in_flight) {
            return Err(build_concurrency_refusal(RefusalKind::TooManyInFlight, max_in_flight));
        }
        *in_flight_count += 1;
        Ok(KeyedPermit { shard: shard.clone(), key })
    }

    /// Returns the number of slots that `key` holds.
    pub fn get_in_flight_count(&self, key: BucketKey) -> u32 {
        self.get_shard(key).lock_counts().get(&key).copied().unwrap_or(0)
    }

    fn get_shard(&self, key: BucketKey) -> &Arc<Shard> {
        &self.shards[self.hasher.hash_one(key) as usize % SHARD_COUNT]
    }
}

impl Drop for KeyedPermit {
    fn drop(&mut self) {
        if let Entry::Occupied(mut entry) = self.shard.lock_counts().entry(self.key) {
            *entry.get_mut() -= 1;
            if *entry.get() == 0 {
                entry.remove();
            }
        }
    }
}

#[derive(Debug, Default)]
struct Shard {
    counts: Mutex<CountsByKey>,
}

impl Shard {
    fn lock_counts(&self) -> MutexGuard<'_, CountsByKey> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
