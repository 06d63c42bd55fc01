//! Replaces [`crate::rate::platform`] with loom's primitives, and with sizes so small that two keys
//! cause a resize.

pub use loom::sync::MutexGuard;
pub use loom::sync::atomic::AtomicU64;

pub const MIN_SLOT_COUNT: usize = 4;
pub const SLOTS_PER_RESIZE_STEP: usize = 2;
pub const GROUP_SIZE: usize = 4;
pub const MAX_SMALL_SLOT_COUNT: usize = 8;

pub struct Mutex<T> {
    inner: loom::sync::Mutex<T>,
}

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self { inner: loom::sync::Mutex::new(value) }
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.inner.lock().expect("no thread has panicked")
    }
}

pub fn back_off(_attempt_count: u32) {
    loom::thread::yield_now();
}

pub fn unlock_fairly<T>(_guard: MutexGuard<'_, T>) {}

pub type Words = Box<[AtomicU64]>;

pub fn allocate_words(count: usize) -> Words {
    (0..count).map(|_| AtomicU64::new(0)).collect()
}

/// Zeroes `words`, as the kernel does.
pub fn release_pages(words: &[AtomicU64], _step_index: usize) -> bool {
    for word in words {
        word.store(0, loom::sync::atomic::Ordering::Relaxed);
    }
    false
}
