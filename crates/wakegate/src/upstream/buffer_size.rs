//! Chooses the size of a response's receive buffer, which bounds the memory of a client that
//! stops reading.
//!
//! A large buffer makes a download faster. A client gets one for each of its first
//! [`MAX_LARGE_BUFFERS_PER_CLIENT`] concurrent responses, across all workers and functions.

use std::net::IpAddr;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ahash::RandomState;

const MAX_LARGE_BUFFERS_PER_CLIENT: u32 = 64;
const COUNTER_COUNT: usize = 4096;

/// The number of responses in flight, by hash of the client. A collision only reduces a buffer.
static RESPONSE_COUNTS: [AtomicU32; COUNTER_COUNT] = [const { AtomicU32::new(0) }; COUNTER_COUNT];
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// The size class of a receive buffer. Each protocol defines the sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BufferSize {
    Large,
    Small,
}

/// Counts one response against its client until it is dropped.
pub struct BufferPermit {
    response_count: &'static AtomicU32,
    size: BufferSize,
}

impl BufferPermit {
    /// Counts a response of `client`. The addresses of an IPv6 /64 are one client.
    pub fn acquire(client: IpAddr) -> Self {
        let key = match client.to_canonical() {
            IpAddr::V4(address) => u64::from(address.to_bits()),
            IpAddr::V6(address) => (address.to_bits() >> 64) as u64,
        };
        let response_count = &RESPONSE_COUNTS[HASHER.hash_one(key) as usize % COUNTER_COUNT];
        let size = if response_count.fetch_add(1, Relaxed) < MAX_LARGE_BUFFERS_PER_CLIENT {
            BufferSize::Large
        } else {
            BufferSize::Small
        };
        Self { response_count, size }
    }

    pub fn get_size(&self) -> BufferSize {
        self.size
    }
}

impl Drop for BufferPermit {
    fn drop(&mut self) {
        self.response_count.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_buffers_are_limited_per_prefix_and_returned_on_drop() {
        let acquire =
            |host: u16| BufferPermit::acquire([0x2001, 0xdb8, 0, 0, 0, 0, 0, host].into());
        let permits: Vec<_> = (0..MAX_LARGE_BUFFERS_PER_CLIENT as u16).map(acquire).collect();
        assert!(permits.iter().all(|permit| permit.get_size() == BufferSize::Large));
        assert_eq!(acquire(1000).get_size(), BufferSize::Small);
        drop(permits);
        assert_eq!(acquire(1000).get_size(), BufferSize::Large);
    }
}
