//! An open-addressed array of buckets, with linear probing and a lock in each slot.
//!
//! A slot is three words: a state and a 128-bit key. The state is the first quota's TAT, or one of
//! the reserved values. A key changes only under both the writer mutex and the slot's lock.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::platform::{AtomicU64, Words, allocate_words, back_off, release_pages};
use crate::error::MAX_QUOTAS;
use crate::rate::bucket::Tats;
use crate::rate::key::BucketKey;

const WORDS_PER_SLOT: usize = 3;

/// The first word of a slot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SlotState(u64);

impl SlotState {
    /// Ends a probe sequence.
    pub const VACANT: Self = Self(0);
    /// The bucket is now in the next array.
    pub const MOVED: Self = Self(1);
    pub const LOCKED: Self = Self(2);
    const TAT_OFFSET: u64 = 3;
    /// Marks the bucket that determines its group's bound in the eviction index.
    const MINIMUM_FLAG: u64 = 1 << 63;

    /// Returns the first quota's TAT, or `None` for a reserved value.
    #[inline(always)]
    pub fn get_tat(self) -> Option<u64> {
        (self.0 & !Self::MINIMUM_FLAG).checked_sub(Self::TAT_OFFSET)
    }

    #[inline(always)]
    pub fn is_minimum(self) -> bool {
        self.0 & Self::MINIMUM_FLAG != 0
    }

    #[inline(always)]
    fn with_tat(self, tat: u64) -> Self {
        Self(self.0 & Self::MINIMUM_FLAG | (tat + Self::TAT_OFFSET))
    }
}

/// A fixed number of slots, of which at least one is always vacant.
pub struct SlotArray {
    words: Words,
    slot_count: usize,
    /// One array per quota after the first, indexed as the slots are.
    extra_tats: Box<[OnceLock<Words>; MAX_QUOTAS - 1]>,
}

impl SlotArray {
    pub fn new(slot_count: usize, quota_count: usize) -> Self {
        let words = allocate_words(slot_count * WORDS_PER_SLOT);
        let slots = Self { words, slot_count, extra_tats: Box::default() };
        slots.reserve_quotas(quota_count);
        slots
    }

    /// Allocates the TATs of `quota_count` quotas.
    pub fn reserve_quotas(&self, quota_count: usize) {
        for tats in &self.extra_tats[..quota_count - 1] {
            tats.get_or_init(|| allocate_words(self.slot_count));
        }
    }

    pub fn get_slot_count(&self) -> usize {
        self.slot_count
    }

    /// Returns the start of the probe sequence for `hash`. It is monotonic in `hash`.
    #[inline(always)]
    pub fn get_home_index(&self, hash: u64) -> usize {
        ((u128::from(hash) * self.slot_count as u128) >> 64) as usize
    }

    #[inline(always)]
    pub fn get_next_index(&self, index: usize) -> usize {
        if index + 1 == self.slot_count { 0 } else { index + 1 }
    }

    #[inline(always)]
    pub fn get_slot(&self, index: usize) -> Slot<'_> {
        let (slots, _) = self.words.as_chunks();
        Slot { array: self, index, words: &slots[index] }
    }

    /// Returns the slot of `key` and its state or, if `key` is absent, the first vacant slot.
    /// Without the writer mutex the result is only a hint, because keys may be moving.
    #[inline(always)]
    pub fn probe_key(&self, key: BucketKey, hash: u64) -> (Slot<'_>, SlotState) {
        let mut index = self.get_home_index(hash);
        loop {
            let slot = self.get_slot(index);
            let state = slot.load_state();
            if slot.load_key() == key || state == SlotState::VACANT {
                return (slot, state);
            }
            index = self.get_next_index(index);
        }
    }

    /// Locks the slot of `key`. `None` is conclusive only under the writer mutex.
    pub fn lock_key(&self, key: BucketKey, hash: u64) -> Option<SlotGuard<'_>> {
        let (slot, _) = self.probe_key(key, hash);
        let guard = slot.lock_bucket()?;
        (slot.load_key() == key).then_some(guard)
    }

    /// Stores `key`, which must be absent, with `tats`. Requires the writer mutex.
    pub fn insert_bucket(&self, key: BucketKey, hash: u64, tats: &Tats) -> Slot<'_> {
        let (slot, _) = self.probe_key(key, hash);
        let mut guard = SlotGuard { slot, state: SlotState::VACANT };
        guard.store_key(key);
        guard.store_tats(tats);
        slot
    }

    /// Returns part `step_index` of a fully moved array to the kernel. Returns whether a further
    /// part exists.
    pub fn release_memory(&self, step_index: usize) -> bool {
        for tats in self.iter_extra_tats() {
            release_pages(tats, step_index);
        }
        release_pages(&self.words, step_index)
    }

    fn iter_extra_tats(&self) -> impl Iterator<Item = &Words> {
        self.extra_tats.iter().map_while(OnceLock::get)
    }
}

/// A reference to one slot.
#[derive(Clone, Copy)]
pub struct Slot<'a> {
    array: &'a SlotArray,
    index: usize,
    words: &'a [AtomicU64; WORDS_PER_SLOT],
}

impl<'a> Slot<'a> {
    pub fn get_index(self) -> usize {
        self.index
    }

    #[inline(always)]
    pub fn load_state(self) -> SlotState {
        SlotState(self.words[0].load(Acquire))
    }

    #[inline(always)]
    pub fn load_key(self) -> BucketKey {
        let low = u128::from(self.words[1].load(Acquire));
        let high = u128::from(self.words[2].load(Acquire));
        BucketKey::from_bits(high << 64 | low)
    }

    /// Returns the TATs without taking the lock, or `None` if the slot has no bucket. Each TAT is
    /// from before or after a concurrent update.
    #[inline]
    pub fn peek_tats(self) -> Option<Tats> {
        Some(self.collect_tats(self.wait_until_unlocked().get_tat()?))
    }

    /// Locks the slot if its state is still `state`, which must not be a reserved value.
    #[inline(always)]
    pub fn try_lock(self, state: SlotState) -> Option<SlotGuard<'a>> {
        self.words[0].compare_exchange(state.0, SlotState::LOCKED.0, Acquire, Relaxed).ok()?;
        Some(SlotGuard { slot: self, state })
    }

    /// Locks the slot, or returns `None` if it has no bucket.
    pub fn lock_bucket(self) -> Option<SlotGuard<'a>> {
        loop {
            let state = self.wait_until_unlocked();
            state.get_tat()?;
            if let Some(guard) = self.try_lock(state) {
                return Some(guard);
            }
            back_off(0);
        }
    }

    #[inline]
    fn wait_until_unlocked(self) -> SlotState {
        let mut attempt_count = 0_u32;
        loop {
            let state = self.load_state();
            if state != SlotState::LOCKED {
                return state;
            }
            back_off(attempt_count);
            attempt_count = attempt_count.saturating_add(1);
        }
    }

    #[inline]
    fn collect_tats(self, first_tat: u64) -> Tats {
        let mut tats = Tats::default();
        tats[0] = first_tat;
        for (tat, column) in tats[1..].iter_mut().zip(self.array.iter_extra_tats()) {
            *tat = column[self.index].load(Relaxed);
        }
        tats
    }
}

/// Exclusive access to a slot. Dropping it stores `state`, which unlocks the slot.
pub struct SlotGuard<'a> {
    slot: Slot<'a>,
    state: SlotState,
}

impl<'a> SlotGuard<'a> {
    pub fn get_slot(&self) -> Slot<'a> {
        self.slot
    }

    pub fn get_state(&self) -> SlotState {
        self.state
    }

    pub fn set_state(&mut self, state: SlotState) {
        self.state = state;
    }

    pub fn set_minimum_flag(&mut self, is_minimum: bool) {
        self.state.0 &= !SlotState::MINIMUM_FLAG;
        if is_minimum {
            self.state.0 |= SlotState::MINIMUM_FLAG;
        }
    }

    #[inline]
    pub fn load_tats(&self) -> Tats {
        self.slot.collect_tats(self.state.get_tat().unwrap_or(0))
    }

    #[inline(always)]
    pub fn store_first_tat(&mut self, tat: u64) {
        self.state = self.state.with_tat(tat);
    }

    #[inline]
    pub fn store_tats(&mut self, tats: &Tats) {
        self.store_first_tat(tats[0]);
        for (&tat, column) in tats[1..].iter().zip(self.slot.array.iter_extra_tats()) {
            column[self.slot.index].store(tat, Relaxed);
        }
    }

    /// Requires the writer mutex.
    pub fn store_key(&mut self, key: BucketKey) {
        self.slot.words[1].store(key.to_bits() as u64, Release);
        self.slot.words[2].store((key.to_bits() >> 64) as u64, Release);
    }
}

impl Drop for SlotGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.slot.words[0].store(self.state.0, Release);
    }
}
