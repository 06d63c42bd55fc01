//! A bounded history.

use std::collections::VecDeque;

/// The last `CAPACITY` items that were pushed.
pub(super) struct RingBuffer<T, const CAPACITY: usize> {
    items: VecDeque<T>,
}

impl<T, const CAPACITY: usize> Default for RingBuffer<T, CAPACITY> {
    fn default() -> Self {
        Self { items: VecDeque::new() }
    }
}

impl<T: Clone, const CAPACITY: usize> RingBuffer<T, CAPACITY> {
    /// Appends `item`, and evicts the oldest item if the buffer is full.
    pub fn push(&mut self, item: T) {
        if self.items.len() == CAPACITY {
            self.items.pop_front();
        }
        self.items.push_back(item);
    }

    pub fn get_newest_mut(&mut self) -> Option<&mut T> {
        self.items.back_mut()
    }

    /// Copies the items, oldest first.
    pub fn to_vec(&self) -> Vec<T> {
        self.items.iter().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn push_evicts_oldest_item_at_capacity() {
        let mut buffer = RingBuffer::<u8, 2>::default();
        for item in 1..=3 {
            buffer.push(item);
        }
        assert_eq!(buffer.to_vec(), [2, 3]);
    }
}
