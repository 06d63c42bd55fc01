//! The synchronization primitives, memory management and sizes that [`super::storage`] uses. Its
//! model checks replace this module.

pub use std::sync::atomic::AtomicU64;
use std::time::Duration;

pub use parking_lot::{Mutex, MutexGuard};

/// The first slot array has at least this many slots, unless the last one is smaller.
pub const MIN_SLOT_COUNT: usize = 64;
/// The number of slots that one operation copies during a resize.
pub const SLOTS_PER_RESIZE_STEP: usize = 64;
/// The number of slots that share a lower bound in the eviction index.
pub const GROUP_SIZE: usize = 32;
/// An array of up to this many slots has a low load factor, and can be scanned in one operation.
pub const MAX_SMALL_SLOT_COUNT: usize = 1 << 16;

const SPINS_PER_ATTEMPT: u32 = 16;
const MAX_SPIN_ATTEMPTS: u32 = 32;
const MAX_YIELD_ATTEMPTS: u32 = 64;

/// Waits after `attempt_count` failed attempts to lock a slot. A slot is locked for nanoseconds, so
/// repeated failures mean that its holder is not running.
#[cold]
pub fn back_off(attempt_count: u32) {
    if attempt_count < MAX_SPIN_ATTEMPTS {
        for _ in 0..SPINS_PER_ATTEMPT {
            std::hint::spin_loop();
        }
    } else if attempt_count < MAX_YIELD_ATTEMPTS {
        std::thread::yield_now();
    } else {
        // A yield never runs a thread of lower priority.
        std::thread::sleep(Duration::from_micros(20));
    }
}

/// Hands the mutex of `guard` to a waiting thread, so that a loop of batches starves no request.
pub fn unlock_fairly<T>(guard: MutexGuard<'_, T>) {
    MutexGuard::unlock_fair(guard);
}

pub use pages::{Words, allocate_words, release_pages};

/// `calloc` clears recycled memory eagerly, which takes milliseconds for a large array. The kernel
/// zeroes each page of a new mapping on first use instead.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
mod pages {
    use std::alloc::{Layout, handle_alloc_error};
    use std::ops::Deref;

    use memmap2::{Advice, MmapMut, MmapRaw, UncheckedAdvice};

    use super::AtomicU64;

    const HUGE_PAGE_BYTES: usize = 2 << 20;

    /// An array of atomics in its own anonymous mapping.
    pub struct Words {
        mapping: MmapRaw,
    }

    impl Deref for Words {
        type Target = [AtomicU64];

        #[inline(always)]
        fn deref(&self) -> &[AtomicU64] {
            let word_count = self.mapping.len() / size_of::<AtomicU64>();
            // SAFETY: the mapping is writable, page-aligned and zero-initialized, lives as long as
            // `self`, and is accessed only as atomics.
            unsafe { std::slice::from_raw_parts(self.mapping.as_mut_ptr().cast(), word_count) }
        }
    }

    /// Allocates `count` zeroed words.
    pub fn allocate_words(count: usize) -> Words {
        let layout = Layout::array::<AtomicU64>(count).expect("the array fits the address space");
        let Ok(mapping) = MmapMut::map_anon(layout.size()) else { handle_alloc_error(layout) };
        // A large table otherwise misses the TLB on nearly every lookup. A failure is harmless.
        if layout.size() >= 2 * HUGE_PAGE_BYTES {
            let _ = mapping.advise(Advice::HugePage);
        }
        Words { mapping: mapping.into() }
    }

    /// Returns part `step_index` of `words` to the kernel, after which it reads as zeros. Returns
    /// whether a further part exists.
    pub fn release_pages(words: &Words, step_index: usize) -> bool {
        let offset = step_index * HUGE_PAGE_BYTES;
        let remaining_bytes = words.mapping.len().saturating_sub(offset);
        let length = remaining_bytes.min(HUGE_PAGE_BYTES);
        if length > 0 {
            let advice = UncheckedAdvice::DontNeed;
            // SAFETY: the range lies within the mapping. The advice zeroes it, and atomics may be
            // zeroed through a shared reference.
            let _ = unsafe { words.mapping.unchecked_advise_range(advice, offset, length) };
        }
        remaining_bytes > length
    }
}

#[cfg(not(target_os = "linux"))]
mod pages {
    use super::AtomicU64;

    pub type Words = Box<[AtomicU64]>;

    pub fn allocate_words(count: usize) -> Words {
        bytemuck::zeroed_slice_box(count)
    }

    pub fn release_pages(_words: &Words, _step_index: usize) -> bool {
        false
    }
}
