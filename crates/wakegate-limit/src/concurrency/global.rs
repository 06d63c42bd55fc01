//! A limit on the total number of slots.

use std::sync::Arc;

use super::limit::{build_concurrency_refusal, is_below_limit};
use crate::refusal::{Refusal, RefusalKind};

/// A non-blocking semaphore.
#[derive(Debug, Default)]
pub struct ConcurrencyLimiter {
    /// Each permit holds a clone, so acquiring or releasing a slot is one atomic operation.
    reference_count: Arc<()>,
}

/// One slot of a [`ConcurrencyLimiter`], released on drop.
#[derive(Debug)]
pub struct Permit {
    _reference: Arc<()>,
}

impl ConcurrencyLimiter {
    /// Acquires a slot unless `max_in_flight` are in use. 0 means unlimited.
    #[inline]
    pub fn try_acquire(&self, max_in_flight: u32) -> Result<Permit, Refusal> {
        // Threads that race for the last slot may all roll back. The last one to do so retries and
        // succeeds.
        while is_below_limit(self.get_in_flight_count(), max_in_flight) {
            let permit = Permit { _reference: self.reference_count.clone() };
            if is_below_limit(self.get_in_flight_count() - 1, max_in_flight) {
                return Ok(permit);
            }
        }
        Err(build_concurrency_refusal(RefusalKind::Overloaded, max_in_flight))
    }

    /// Returns the number of slots in use.
    #[inline]
    pub fn get_in_flight_count(&self) -> u32 {
        Arc::strong_count(&self.reference_count) as u32 - 1
    }
}
