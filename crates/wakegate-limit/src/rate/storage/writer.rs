//! The operations that need the writer mutex: insertion, eviction and visiting every bucket.

use std::sync::Arc;

use super::eviction::{EvictionIndex, GetExpiry};
use super::growth::Growth;
use super::shared::SharedSlots;
use super::slots::{Slot, SlotGuard, SlotState};
use crate::clock::TimeSource;
use crate::rate::bucket::{Bucket, TableFull, Tats};
use crate::rate::gcra::Rate;
use crate::rate::key::BucketKey;

/// The number of home slots that one batch visits.
const SLOTS_PER_BATCH: usize = 512;

/// The rates of each bucket. A rate change converts the buckets in the order of their hashes.
pub struct RateSchedule {
    pub rates: Arc<Vec<Rate>>,
    /// During a rate change: the new rates, and the hash below which they apply.
    pub conversion: Option<(Arc<Vec<Rate>>, u64)>,
}

impl RateSchedule {
    /// Returns the rates of the bucket whose hash `get_hash` returns.
    #[inline]
    fn select_rates(&self, get_hash: impl FnOnce() -> u64) -> &[Rate] {
        match &self.conversion {
            Some((new_rates, end_hash)) if get_hash() < *end_hash => new_rates,
            _ => &self.rates,
        }
    }

    fn build_expiry_getter(&self, shared: &SharedSlots) -> impl GetExpiry {
        |slot: Slot<'_>, tats: Tats| {
            let rates = self.select_rates(|| shared.hash_key(slot.load_key()));
            Bucket::from_tats(rates, tats).get_expiry_nanos()
        }
    }
}

/// The slots that one call of [`Writer::visit_batch`] covered.
pub struct Batch {
    pub first_index: usize,
    pub slot_count: usize,
    /// The `start_hash` of the next batch, or `None` after the last.
    pub next_hash: Option<u64>,
}

/// The state that the writer mutex protects.
pub struct Writer {
    pub key_count: usize,
    pub schedule: RateSchedule,
    max_keys: usize,
    /// The highest number of quotas that the table has had.
    max_quota_count: usize,
    growth: Growth,
    eviction_index: Option<EvictionIndex>,
}

impl Writer {
    pub fn new(rates: Vec<Rate>, max_keys: usize, growth: Growth) -> Self {
        Self {
            key_count: 0,
            max_keys,
            max_quota_count: rates.len(),
            schedule: RateSchedule { rates: Arc::new(rates), conversion: None },
            growth,
            eviction_index: None,
        }
    }

    /// Like [`super::Storage::update_bucket`], for a key that may be missing or moving.
    pub fn update_bucket<R>(
        &mut self,
        shared: &SharedSlots,
        key: BucketKey,
        insertion_time: Option<&TimeSource>,
        update: impl FnOnce(&mut Bucket<'_>) -> R,
    ) -> R {
        let hash = shared.hash_key(key);
        self.growth.advance_resize(shared);
        self.growth.move_key(shared, key, hash);
        if let Some(guard) = shared.get_current_array().lock_key(key, hash) {
            let rates = self.schedule.select_rates(|| hash);
            let (result, stale_index) = update_locked_slot(guard, rates, update);
            if let Some(index) = stale_index {
                self.rescan_slots(shared, index, 1);
            }
            return result;
        }

        // The victim stays locked during `update`, so that a change can always be stored.
        let mut victim = None;
        let mut table_full = None;
        if let Some(time) = insertion_time
            && self.key_count == self.max_keys
        {
            match self.lock_victim(shared, hash, time) {
                Ok(guard) => victim = Some(guard),
                Err(retry_after_nanos) => {
                    table_full = Some(TableFull { max_keys: self.max_keys, retry_after_nanos });
                }
            }
        }
        let mut bucket = Bucket { table_full, ..Bucket::new(self.schedule.select_rates(|| hash)) };
        let result = update(&mut bucket);
        let expiry = bucket.get_expiry_nanos();
        let tats = bucket.tats;
        if expiry == 0 || insertion_time.is_none() || table_full.is_some() {
            return result;
        }

        let is_replacement = victim.is_some();
        if let Some(victim) = victim {
            self.remove_bucket(shared, victim);
        }
        let index = shared.get_current_array().insert_bucket(key, hash, &tats).get_index();
        if self.eviction_index.as_ref().is_some_and(|bounds| bounds.is_bound_above(index, expiry)) {
            self.rescan_slots(shared, index, 1);
        }
        if !is_replacement {
            self.key_count += 1;
            self.growth.grow_if_needed(shared, self.key_count, self.max_quota_count);
            self.prepare_eviction_index(shared);
        }
        result
    }

    /// Recomputes the eviction bounds, if any, for `slot_count` slots from `first_index`.
    pub fn rescan_slots(&mut self, shared: &SharedSlots, first_index: usize, slot_count: usize) {
        if let Some(eviction_index) = &mut self.eviction_index {
            let get_expiry = self.schedule.build_expiry_getter(shared);
            let slots = shared.get_current_array();
            eviction_index.rescan_slots(slots, first_index, slot_count, &get_expiry);
        }
    }

    /// Allocates the TATs of `quota_count` quotas, now and after each resize.
    pub fn reserve_quotas(&mut self, shared: &SharedSlots, quota_count: usize) {
        self.max_quota_count = self.max_quota_count.max(quota_count);
        shared.get_current_array().reserve_quotas(quota_count);
    }

    /// Calls `visit` for each bucket in a range of hashes from `start_hash`. A key's hash is the
    /// same wherever it moves, so consecutive batches visit each key exactly once.
    pub fn visit_batch(
        &mut self,
        shared: &SharedSlots,
        start_hash: u64,
        mut visit: impl FnMut(BucketKey, &mut Bucket<'_>),
    ) -> Batch {
        if self.growth.is_copying() {
            self.growth.advance_resize(shared);
            return Batch { first_index: 0, slot_count: 0, next_hash: Some(start_hash) };
        }
        let slots = shared.get_current_array();
        let first_index = slots.get_home_index(start_hash);
        let end_index = slots.get_slot_count().min(first_index + SLOTS_PER_BATCH);
        let end_hash = ((end_index as u128) << 64).div_ceil(slots.get_slot_count() as u128);
        let mut slot_count = 0;
        let mut index = first_index;
        while slot_count < slots.get_slot_count() {
            if let Some(mut guard) = slots.get_slot(index).lock_bucket() {
                let key = guard.get_slot().load_key();
                let hash = shared.hash_key(key);
                if hash >= start_hash && u128::from(hash) < end_hash {
                    let rates = self.schedule.select_rates(|| hash);
                    let mut bucket = Bucket::from_tats(rates, guard.load_tats());
                    visit(key, &mut bucket);
                    guard.store_tats(&bucket.tats);
                }
            } else if first_index + slot_count >= end_index {
                break;
            }
            slot_count += 1;
            index = slots.get_next_index(index);
        }
        Batch { first_index, slot_count, next_hash: end_hash.try_into().ok() }
    }

    /// Scans one group for each of the last insertions before the table is full, so that the first
    /// eviction need not scan them all.
    fn prepare_eviction_index(&mut self, shared: &SharedSlots) {
        let slots = shared.get_current_array();
        let group_index = self.max_keys - self.key_count;
        if group_index < EvictionIndex::get_group_count(slots) && self.growth.is_complete() {
            let get_expiry = self.schedule.build_expiry_getter(shared);
            let eviction_index =
                self.eviction_index.get_or_insert_with(|| EvictionIndex::new(slots));
            eviction_index.rescan_group(slots, group_index, &get_expiry);
        }
    }

    /// Locks a bucket that can be evicted for the key with `hash`, or returns the nanoseconds until
    /// there is one.
    fn lock_victim<'a>(
        &mut self,
        shared: &'a SharedSlots,
        hash: u64,
        time: &TimeSource,
    ) -> Result<SlotGuard<'a>, u64> {
        while self.growth.is_copying() {
            self.growth.advance_resize(shared);
        }
        let slots = shared.get_current_array();
        let get_expiry = self.schedule.build_expiry_getter(shared);
        let eviction_index = self.eviction_index.get_or_insert_with(|| EvictionIndex::new(slots));
        eviction_index.lock_full_bucket(
            slots,
            slots.get_home_index(hash),
            time.now_precise_nanos(),
            &get_expiry,
        )
    }

    /// Removes the bucket in `gap` by backward-shift deletion, which leaves no tombstone.
    fn remove_bucket<'a>(&mut self, shared: &'a SharedSlots, mut gap: SlotGuard<'a>) {
        let slots = shared.get_current_array();
        let get_distance = |from_index: usize, to_index: usize| {
            to_index + if to_index < from_index { slots.get_slot_count() } else { 0 } - from_index
        };
        let first_index = gap.get_slot().get_index();
        shared.invalidate_readers();
        let mut slot = slots.get_slot(slots.get_next_index(first_index));
        while slot.load_state() != SlotState::VACANT {
            let key = slot.load_key();
            let home_index = slots.get_home_index(shared.hash_key(key));
            let gap_distance = get_distance(gap.get_slot().get_index(), slot.get_index());
            if get_distance(home_index, slot.get_index()) >= gap_distance
                && let Some(source) = slot.lock_bucket()
            {
                shared.invalidate_readers();
                gap.store_key(key);
                gap.set_state(source.get_state());
                gap.store_tats(&source.load_tats());
                gap = source;
            }
            slot = slots.get_slot(slots.get_next_index(slot.get_index()));
        }
        let slot_count = get_distance(first_index, gap.get_slot().get_index()) + 1;
        gap.set_state(SlotState::VACANT);
        drop(gap);
        self.rescan_slots(shared, first_index, slot_count);
    }
}

/// Applies `update` to the bucket in `guard`, and unlocks it. Also returns the slot's index if the
/// change invalidated its eviction bound.
#[inline]
pub fn update_locked_slot<R>(
    mut guard: SlotGuard<'_>,
    rates: &[Rate],
    update: impl FnOnce(&mut Bucket<'_>) -> R,
) -> (R, Option<usize>) {
    let mut bucket = Bucket::from_tats(rates, guard.load_tats());
    let previous_expiry = bucket.get_expiry_nanos();
    let result = update(&mut bucket);
    guard.store_tats(&bucket.tats);
    let expiry = bucket.get_expiry_nanos();
    if expiry < previous_expiry || (expiry > previous_expiry && guard.get_state().is_minimum()) {
        guard.set_minimum_flag(false);
        return (result, Some(guard.get_slot().get_index()));
    }
    (result, None)
}
