//! Doubles the slot array in small steps, so that no operation stalls on a resize.

use super::platform::{MAX_SMALL_SLOT_COUNT, MIN_SLOT_COUNT, SLOTS_PER_RESIZE_STEP};
use super::shared::SharedSlots;
use super::slots::{SlotArray, SlotGuard, SlotState};
use crate::rate::key::BucketKey;

/// The progress of the latest resize.
#[derive(Clone, Copy)]
enum Phase {
    /// The previous array has buckets at `next_index` and above.
    Copying {
        next_index: usize,
    },
    /// The previous array is empty, and its memory is being returned.
    Releasing {
        step_index: usize,
    },
    Idle,
}

/// The resize state of a table. The writer mutex protects it.
pub struct Growth {
    final_slot_count: usize,
    remaining_doublings: u32,
    phase: Phase,
}

impl Growth {
    /// Plans the arrays for `max_keys`. The last has a load factor of 0.25 if it is small, so that
    /// the first probe usually hits, and of 0.56 otherwise.
    pub fn new(max_keys: usize) -> Self {
        let sparse_slot_count = max_keys.saturating_mul(4).min(MAX_SMALL_SLOT_COUNT);
        let final_slot_count = sparse_slot_count.max(max_keys.div_ceil(5).saturating_mul(9));
        let remaining_doublings = (final_slot_count / MIN_SLOT_COUNT).max(1).ilog2();
        Self { final_slot_count, remaining_doublings, phase: Phase::Idle }
    }

    /// Returns the size of the current array.
    pub fn get_slot_count(&self) -> usize {
        self.final_slot_count >> self.remaining_doublings
    }

    pub fn is_copying(&self) -> bool {
        matches!(self.phase, Phase::Copying { .. })
    }

    /// Whether every bucket is in the last array.
    pub fn is_complete(&self) -> bool {
        self.remaining_doublings == 0 && !self.is_copying()
    }

    /// Starts a resize if `key_count` has reached the current array's maximum load.
    pub fn grow_if_needed(&mut self, shared: &SharedSlots, key_count: usize, quota_count: usize) {
        let slot_count = self.get_slot_count();
        let is_small = slot_count <= MAX_SMALL_SLOT_COUNT;
        let max_load = if is_small { slot_count / 4 } else { slot_count / 10 * 7 };
        if self.remaining_doublings == 0 || key_count < max_load || self.is_copying() {
            return;
        }
        let next_slot_count = self.final_slot_count >> (self.remaining_doublings - 1);
        shared.push_array(SlotArray::new(next_slot_count, quota_count));
        self.remaining_doublings -= 1;
        self.phase = Phase::Copying { next_index: 0 };
    }

    /// Performs one step of the resize in progress, if any.
    pub fn advance_resize(&mut self, shared: &SharedSlots) {
        self.phase = match self.phase {
            Phase::Idle => return,
            Phase::Copying { next_index } => copy_slots(shared, next_index),
            Phase::Releasing { step_index } => {
                let has_more = get_previous_array(shared).release_memory(step_index);
                if has_more { Phase::Releasing { step_index: step_index + 1 } } else { Phase::Idle }
            }
        };
    }

    /// Moves the bucket of `key` to the current array, if it is still in the previous one.
    pub fn move_key(&self, shared: &SharedSlots, key: BucketKey, hash: u64) {
        if self.is_copying()
            && let Some(guard) = get_previous_array(shared).lock_key(key, hash)
        {
            move_bucket(shared, guard);
        }
    }
}

/// Moves the buckets of one step, from `first_index`, and returns the next phase.
fn copy_slots(shared: &SharedSlots, first_index: usize) -> Phase {
    let previous = get_previous_array(shared);
    let next_index = previous.get_slot_count().min(first_index + SLOTS_PER_RESIZE_STEP);
    for index in first_index..next_index {
        if let Some(guard) = previous.get_slot(index).lock_bucket() {
            move_bucket(shared, guard);
        }
    }
    if next_index < previous.get_slot_count() {
        return Phase::Copying { next_index };
    }
    Phase::Releasing { step_index: 0 }
}

fn move_bucket(shared: &SharedSlots, mut source: SlotGuard<'_>) {
    let key = source.get_slot().load_key();
    shared.get_current_array().insert_bucket(key, shared.hash_key(key), &source.load_tats());
    source.set_state(SlotState::MOVED);
}

fn get_previous_array(shared: &SharedSlots) -> &SlotArray {
    shared.get_array(shared.load_version().get_generation() - 1)
}
