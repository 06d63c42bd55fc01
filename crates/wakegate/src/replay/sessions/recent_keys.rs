//! The last time at which each key was inserted, in bounded memory.

use std::time::Duration;

use ahash::AHashMap;

/// At least this many of the most recently inserted keys are retained, and at most twice as many.
const GENERATION_SIZE: usize = 200_000;

/// Two generations of keys. When `current` is full, it replaces `previous`.
#[derive(Default)]
pub struct RecentKeys {
    current: AHashMap<u64, Duration>,
    previous: AHashMap<u64, Duration>,
}

impl RecentKeys {
    pub fn insert_key(&mut self, key: u64, now: Duration) {
        if self.current.len() >= GENERATION_SIZE {
            std::mem::swap(&mut self.current, &mut self.previous);
            self.current.clear();
        }
        self.current.insert(key, now);
    }

    /// Whether `key` was last inserted at `earliest_time` or later.
    pub fn has_key_since(&self, key: u64, earliest_time: Duration) -> bool {
        let time = self.current.get(&key).or_else(|| self.previous.get(&key));
        time.is_some_and(|&time| time >= earliest_time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_two_generations_are_retained() {
        let mut keys = RecentKeys::default();
        for key in 0..=2 * GENERATION_SIZE as u64 {
            keys.insert_key(key, Duration::ZERO);
        }
        assert!(!keys.has_key_since(GENERATION_SIZE as u64 - 1, Duration::ZERO));
        assert!(keys.has_key_since(GENERATION_SIZE as u64, Duration::ZERO));
    }
}
