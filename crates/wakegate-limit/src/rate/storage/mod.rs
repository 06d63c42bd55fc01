//! The concurrent hash table of buckets.
//!
//! A key and its TAT share a slot, so a lookup has one cache miss. An existing key is updated under
//! its slot's lock, which costs one compare-and-swap, and a refusal only reads. Any other key takes
//! the writer mutex, which makes `max_keys` and eviction exact.
//!
//! A thread never waits for a table's mutex while it holds one of that table's slots.

mod eviction;
mod growth;
mod min_tree;
mod shared;
mod slots;
mod writer;

use std::sync::Arc;

use arc_swap::ArcSwapOption;

use super::platform::{self, Mutex, back_off, unlock_fairly};
use crate::clock::TimeSource;
use crate::rate::bucket::Bucket;
use crate::rate::gcra::{Decision, Rate};
use crate::rate::key::BucketKey;
use crate::rate::migration::RateMigration;
use growth::Growth;
use shared::{SharedSlots, Version};
use slots::SlotState;
use writer::{RateSchedule, Writer, update_locked_slot};

/// A bucket that is full again within this many ticks (1 ms) keeps its eviction bound. The bound is
/// then wrong for so short a time that few can be wrong at once.
const MAX_UNINDEXED_TICKS: u64 = 1_000_000;
/// After this many failed attempts, a contended acquisition waits for the slot's lock.
const MAX_OPTIMISTIC_ATTEMPTS: u32 = 16;

/// Stores at most `max_keys` buckets.
pub struct Storage {
    shared: SharedSlots,
    /// A copy of `initial_rates[0]`, which saves the fast path an indirection.
    first_rate: Rate,
    initial_rates: Vec<Rate>,
    /// The rates after a change. `None` before the first change, and during one.
    changed_rates: ArcSwapOption<Vec<Rate>>,
    /// Serializes rate changes.
    rate_change_mutex: Mutex<()>,
    writer: CachePadded<Mutex<Writer>>,
}

/// Keeps `value` off the cache lines that every lookup reads.
#[repr(align(128))]
struct CachePadded<T> {
    value: T,
}

/// Why [`Storage::try_acquire_optimistically`] made no decision.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fallback {
    /// Another thread changed the slot.
    Contended,
    /// The operation needs [`Storage::update_bucket`].
    Unsupported,
}

impl Storage {
    /// Creates an empty table that places keys with `hasher` or, if it is `None`, by mixing their
    /// halves. `rates` must not be empty.
    pub fn new(rates: Vec<Rate>, max_keys: usize, hasher: Option<ahash::RandomState>) -> Self {
        let growth = Growth::new(max_keys);
        Self {
            shared: SharedSlots::new(growth.get_slot_count(), rates.len(), hasher),
            first_rate: rates[0],
            initial_rates: rates.clone(),
            changed_rates: ArcSwapOption::empty(),
            rate_change_mutex: Mutex::new(()),
            writer: CachePadded { value: Mutex::new(Writer::new(rates, max_keys, growth)) },
        }
    }

    /// Returns the first of the rates that the table was created with.
    #[inline(always)]
    pub fn get_first_rate(&self) -> &Rate {
        &self.first_rate
    }

    pub fn get_key_count(&self) -> usize {
        self.writer.value.lock().key_count
    }

    /// Returns the rates of the last completed rate change, or else the initial rates.
    pub fn get_rates(&self) -> Arc<Vec<Rate>> {
        self.writer.value.lock().schedule.rates.clone()
    }

    /// The fast path: decides on `cost` tokens for an existing `key` under [`Self::get_first_rate`].
    /// The tokens are consumed only if `should_consume` is set.
    #[inline(always)]
    pub fn try_acquire_optimistically(
        &self,
        key: BucketKey,
        cost: u32,
        time: &TimeSource,
        should_consume: bool,
    ) -> Result<Decision, Fallback> {
        let version = self.shared.load_version();
        if !version.has_single_initial_rate() {
            return Err(Fallback::Unsupported);
        }
        self.try_acquire_at_version(version, &self.first_rate, key, cost, time, should_consume)
    }

    /// Like [`Self::try_acquire_optimistically`], for the table's only `rate` as of `version`.
    #[inline(always)]
    fn try_acquire_at_version(
        &self,
        version: Version,
        rate: &Rate,
        key: BucketKey,
        cost: u32,
        time: &TimeSource,
        should_consume: bool,
    ) -> Result<Decision, Fallback> {
        if cost == 0 || cost > rate.get_burst() {
            return Err(Fallback::Unsupported);
        }
        let slots = self.shared.get_array(version.get_generation());
        let (slot, state) = slots.probe_key(key, self.shared.hash_key(key));
        let Some(tat) = state.get_tat() else {
            let is_locked = state == SlotState::LOCKED;
            return Err(if is_locked { Fallback::Contended } else { Fallback::Unsupported });
        };
        // The clock is read after the TAT, so that a preempted thread never refuses on an old time.
        let coarse_nanos = time.now_coarse_nanos();
        let resolution = time.get_coarse_resolution();
        let (next_tat, decision) = match rate.decide_coarsely(tat, cost, coarse_nanos, resolution) {
            Some(result) => result,
            None => rate.decide_at(tat, cost, time.now_precise_nanos()),
        };
        let mut guard = None;
        if should_consume && let Decision::Allowed(ticks_to_full) = decision {
            if ticks_to_full > MAX_UNINDEXED_TICKS && state.is_minimum() {
                return Err(Fallback::Unsupported);
            }
            guard = Some(slot.try_lock(state).ok_or(Fallback::Contended)?);
        }
        // Two keys can have the same TAT, so only the version proves that the slot is still ours.
        if self.shared.load_version() != version {
            return Err(Fallback::Contended);
        }
        if let Some(guard) = &mut guard {
            guard.store_first_tat(next_tat);
        }
        Ok(decision)
    }

    /// Repeats [`Self::try_acquire_optimistically`] after it returned `fallback`: while the slot is
    /// contended, and with the table's rate if that has changed. Also returns the rate.
    pub fn retry_optimistically(
        &self,
        key: BucketKey,
        cost: u32,
        time: &TimeSource,
        should_consume: bool,
        mut fallback: Fallback,
    ) -> Option<(Decision, Rate)> {
        for attempt_count in 0..MAX_OPTIMISTIC_ATTEMPTS {
            if fallback == Fallback::Contended {
                // The delay lets the other thread keep the cache line briefly.
                back_off(attempt_count);
            }
            let version = self.shared.load_version();
            let rate = if version.has_changed_rates() {
                let &[rate] = self.changed_rates.load().as_deref()?.as_slice() else { return None };
                rate
            } else if fallback == Fallback::Contended {
                self.first_rate
            } else {
                return None;
            };
            match self.try_acquire_at_version(version, &rate, key, cost, time, should_consume) {
                Ok(decision) => return Some((decision, rate)),
                Err(Fallback::Contended) => fallback = Fallback::Contended,
                Err(Fallback::Unsupported) => return None,
            }
        }
        None
    }

    /// Calls `update` with exclusive access to the bucket of `key`. A missing bucket is full. If
    /// `update` changes it, it is stored only if `insertion_time`, the clock for eviction, is set.
    ///
    /// `update` must not access this table. It may access a table at a higher address.
    pub fn update_bucket<R>(
        &self,
        key: BucketKey,
        insertion_time: Option<&TimeSource>,
        update: impl FnOnce(&mut Bucket<'_>) -> R,
    ) -> R {
        let hash = self.shared.hash_key(key);
        if let Some(guard) = self.shared.get_current_array().lock_key(key, hash) {
            // A rate change must lock this slot, so it cannot complete before `guard` is dropped.
            let changed_rates;
            let mut rates = Some(&self.initial_rates);
            if self.shared.load_version().has_changed_rates() {
                changed_rates = self.changed_rates.load();
                rates = changed_rates.as_deref();
            }
            if let Some(rates) = rates {
                let (result, stale_index) = update_locked_slot(guard, rates, update);
                if let Some(index) = stale_index {
                    self.writer.value.lock().rescan_slots(&self.shared, index, 1);
                }
                return result;
            }
        }
        self.writer.value.lock().update_bucket(&self.shared, key, insertion_time, update)
    }

    /// Calls `visit` for the buckets of one batch, from `start_hash` (initially 0). Returns the
    /// `start_hash` of the next batch, or `None` after the last.
    pub fn visit_batch(
        &self,
        start_hash: u64,
        mut visit: impl FnMut(BucketKey, &Bucket<'_>),
    ) -> Option<u64> {
        let mut writer = self.writer.value.lock();
        let batch = writer.visit_batch(&self.shared, start_hash, |key, bucket| visit(key, bucket));
        unlock_fairly(writer);
        batch.next_hash
    }

    /// Converts every bucket to `new_rates`, in batches. Other operations run between the batches,
    /// and use the old rates for a bucket that is not converted yet.
    pub fn set_rates(&self, new_rates: Vec<Rate>, time: &TimeSource) {
        let _rate_change_guard = self.rate_change_mutex.lock();
        let old_rates = self.get_rates();
        if *old_rates == new_rates {
            return;
        }
        let new_rates = Arc::new(new_rates);
        let migration = RateMigration::new(&old_rates, &new_rates);
        let mut start_hash = 0;
        loop {
            let mut writer = self.writer.value.lock();
            let now_nanos = time.now_precise_nanos();
            if writer.schedule.conversion.is_none() {
                writer.reserve_quotas(&self.shared, new_rates.len());
                self.changed_rates.store(None);
                self.shared.mark_rates_changed();
            }
            let batch = writer.visit_batch(&self.shared, start_hash, |_, bucket| {
                bucket.tats = migration.convert_bucket(bucket, now_nanos).tats;
            });
            match batch.next_hash {
                Some(end_hash) => writer.schedule.conversion = Some((new_rates.clone(), end_hash)),
                None => {
                    writer.schedule = RateSchedule { rates: new_rates.clone(), conversion: None };
                    self.changed_rates.store(Some(new_rates.clone()));
                }
            }
            writer.rescan_slots(&self.shared, batch.first_index, batch.slot_count);
            unlock_fairly(writer);
            let Some(next_hash) = batch.next_hash else { return };
            start_hash = next_hash;
        }
    }
}
