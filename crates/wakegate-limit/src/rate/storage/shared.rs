//! The part of a table that threads read without the writer mutex.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::platform::AtomicU64;
use super::slots::SlotArray;
use crate::rate::key::BucketKey;

const MAX_GENERATIONS: usize = 32;

/// Changes whenever a slot's key, the current array or the rates may have changed. A thread that
/// reads the same version before and after a slot has read a consistent key and TAT.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Version(u64);

impl Version {
    const GENERATION_MASK: u64 = MAX_GENERATIONS as u64 - 1;
    const SEVERAL_RATES_FLAG: u64 = 1 << 5;
    const CHANGED_RATES_FLAG: u64 = 1 << 6;
    const COUNTER_UNIT: u64 = 1 << 7;

    /// Returns the index of the current array.
    #[inline(always)]
    pub fn get_generation(self) -> usize {
        (self.0 & Self::GENERATION_MASK) as usize
    }

    /// Whether the table was created with one rate, and still has that rate.
    #[inline(always)]
    pub fn has_single_initial_rate(self) -> bool {
        self.0 & (Self::SEVERAL_RATES_FLAG | Self::CHANGED_RATES_FLAG) == 0
    }

    pub fn has_changed_rates(self) -> bool {
        self.0 & Self::CHANGED_RATES_FLAG != 0
    }
}

/// The slot arrays of a table. Only the holder of the writer mutex may call a modifying method.
pub struct SharedSlots {
    version: AtomicU64,
    /// `None` if the keys are keyed digests already.
    hasher: Option<ahash::RandomState>,
    /// Each array is twice the size of the previous one. An old array stays mapped, because a
    /// thread may still be probing it.
    generations: [OnceLock<SlotArray>; MAX_GENERATIONS],
}

impl SharedSlots {
    pub fn new(slot_count: usize, quota_count: usize, hasher: Option<ahash::RandomState>) -> Self {
        let version = if quota_count > 1 { Version::SEVERAL_RATES_FLAG } else { 0 };
        let mut generations: [_; MAX_GENERATIONS] = Default::default();
        generations[0] = OnceLock::from(SlotArray::new(slot_count, quota_count));
        Self { version: AtomicU64::new(version), hasher, generations }
    }

    #[inline(always)]
    pub fn hash_key(&self, key: BucketKey) -> u64 {
        match &self.hasher {
            Some(hasher) => hasher.hash_one(key),
            None => {
                // One half alone makes consecutive integers cluster under some random keys.
                let product = (key.to_bits() >> 64) * u128::from(key.to_bits() as u64);
                (product >> 64) as u64 ^ product as u64
            }
        }
    }

    #[inline(always)]
    pub fn load_version(&self) -> Version {
        Version(self.version.load(Acquire))
    }

    #[inline(always)]
    pub fn get_array(&self, generation: usize) -> &SlotArray {
        self.generations[generation].get().expect("an array is stored before its generation")
    }

    #[inline(always)]
    pub fn get_current_array(&self) -> &SlotArray {
        self.get_array(self.load_version().get_generation())
    }

    /// Makes `slots` the current array.
    pub fn push_array(&self, slots: SlotArray) {
        self.generations[self.load_version().get_generation() + 1].get_or_init(|| slots);
        self.version.store(self.version.load(Relaxed) + 1, Release);
    }

    /// Must be called after locking a slot and before replacing or removing its key.
    pub fn invalidate_readers(&self) {
        self.version.store(self.version.load(Relaxed).wrapping_add(Version::COUNTER_UNIT), Release);
    }

    /// Must be called before converting any bucket to other rates.
    pub fn mark_rates_changed(&self) {
        self.version.store(self.version.load(Relaxed) | Version::CHANGED_RATES_FLAG, Release);
        self.invalidate_readers();
    }
}
