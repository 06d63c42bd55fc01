//! Finds a full bucket to evict.
//!
//! The index holds a lower bound of the expiry times in each group of slots. A search rescans
//! groups whose bound has passed until it finds a full bucket, or the lowest bound is exact.
//!
//! In a large table, rescanning every group
//! would stall a request, so the bucket that determines a bound is flagged, and the thread that
//! charges it rescans its group. The index exists only once the table is nearly full.

use super::min_tree::MinTree;
use super::platform::{GROUP_SIZE, MAX_SMALL_SLOT_COUNT};
use super::slots::{Slot, SlotArray, SlotGuard};
use crate::rate::bucket::Tats;

/// Returns the time at which the bucket in a slot, with the given TATs, is full.
pub trait GetExpiry: Fn(Slot<'_>, Tats) -> u64 {}
impl<F: Fn(Slot<'_>, Tats) -> u64> GetExpiry for F {}

/// The lower bounds for the last slot array. The writer mutex protects it.
pub struct EvictionIndex {
    bounds: MinTree,
}

impl EvictionIndex {
    pub fn new(slots: &SlotArray) -> Self {
        Self { bounds: MinTree::new(Self::get_group_count(slots)) }
    }

    pub fn get_group_count(slots: &SlotArray) -> usize {
        slots.get_slot_count().div_ceil(GROUP_SIZE)
    }

    /// Locks a bucket that is full at `now_nanos`. If there is none, returns the time until one is.
    ///
    /// It prefers a bucket near `home_index`, where the new key goes. Evicting in any fixed order
    /// would empty one part of the array and overfill the rest.
    pub fn lock_full_bucket<'a>(
        &mut self,
        slots: &'a SlotArray,
        home_index: usize,
        now_nanos: u64,
        get_expiry: &impl GetExpiry,
    ) -> Result<SlotGuard<'a>, u64> {
        loop {
            let group_index = self.bounds.find_leaf(home_index / GROUP_SIZE, now_nanos);
            let Some((slot, expiry)) = self.rescan_group(slots, group_index, get_expiry) else {
                continue;
            };
            if expiry > now_nanos {
                if expiry == self.bounds.get_minimum() {
                    return Err(expiry - now_nanos);
                }
            } else if let Some(guard) = slot.lock_bucket()
                && get_expiry(slot, guard.load_tats()) <= now_nanos
            {
                return Ok(guard);
            }
        }
    }

    /// Whether the bound for the slot at `index` is above `expiry`, and so must be recomputed.
    pub fn is_bound_above(&self, index: usize, expiry: u64) -> bool {
        self.bounds.get_value(index / GROUP_SIZE) > expiry
    }

    /// Recomputes the bounds for `slot_count` slots from `first_index`, wrapping around.
    pub fn rescan_slots(
        &mut self,
        slots: &SlotArray,
        first_index: usize,
        slot_count: usize,
        get_expiry: &impl GetExpiry,
    ) {
        let mut previous_group = None;
        for index in first_index..first_index + slot_count {
            let group_index = index % slots.get_slot_count() / GROUP_SIZE;
            if previous_group.replace(group_index) != Some(group_index) {
                self.rescan_group(slots, group_index, get_expiry);
            }
        }
    }

    /// Recomputes the bound of `group_index`. Returns its earliest bucket and that bucket's expiry.
    pub fn rescan_group<'a>(
        &mut self,
        slots: &'a SlotArray,
        group_index: usize,
        get_expiry: &impl GetExpiry,
    ) -> Option<(Slot<'a>, u64)> {
        let first_index = group_index * GROUP_SIZE;
        let earliest = (first_index..slots.get_slot_count().min(first_index + GROUP_SIZE))
            .map(|index| slots.get_slot(index))
            .filter_map(|slot| Some((slot, get_expiry(slot, slot.peek_tats()?))))
            // `u64::MAX` is the bound of an empty group.
            .map(|(slot, expiry)| (slot, expiry.min(u64::MAX - 1)))
            .min_by_key(|&(_, expiry)| expiry);
        self.bounds.set_value(group_index, earliest.map_or(u64::MAX, |(_, expiry)| expiry));
        if slots.get_slot_count() > MAX_SMALL_SLOT_COUNT
            && let Some((slot, _)) = earliest
            && !slot.load_state().is_minimum()
            && let Some(mut guard) = slot.lock_bucket()
        {
            guard.set_minimum_flag(true);
        }
        earliest
    }
}
