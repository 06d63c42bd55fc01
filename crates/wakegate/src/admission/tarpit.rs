//! Delays the refusals of a client that keeps sending despite them, so that a flood cannot consume
//! CPU time at the rate that its sender chooses.

use std::time::Duration;

use parking_lot::Mutex;
use wakegate_limit::internal::{BucketKey, ConcurrencyLimiter, Permit};

use crate::runtime::clock::MonotonicTime;

/// A client's refusals in excess of this many in one window are delayed.
const TARPIT_THRESHOLD_PER_SECOND: u32 = 20;
const WINDOW: Duration = Duration::from_secs(1);
const TARPIT_DELAY: Duration = Duration::from_millis(250);
const MAX_DELAYED_REFUSALS: u32 = 8192;
const COUNTER_COUNT: usize = 16_384;

/// Per-client refusal counters in a fixed-size table.
pub struct Tarpit {
    hasher: ahash::RandomState,
    /// Colliding clients overwrite each other, which can only omit a delay.
    counters: Box<[Mutex<RefusalCounter>]>,
    delayed_refusals: ConcurrencyLimiter,
}

#[derive(Default)]
struct RefusalCounter {
    client_hash: u64,
    window_start: MonotonicTime,
    refusal_count: u32,
    was_previous_window_over_threshold: bool,
}

/// The delay for one refusal. It counts against [`MAX_DELAYED_REFUSALS`] until it is dropped.
pub struct TarpitDelay {
    _permit: Permit,
}

impl Default for Tarpit {
    fn default() -> Self {
        Self {
            hasher: ahash::RandomState::new(),
            counters: std::iter::repeat_with(Mutex::default).take(COUNTER_COUNT).collect(),
            delayed_refusals: ConcurrencyLimiter::default(),
        }
    }
}

impl Tarpit {
    /// Counts a refusal of `client_key` at `now`, and returns the delay to apply to it, if any.
    pub fn record_refusal(&self, client_key: BucketKey, now: MonotonicTime) -> Option<TarpitDelay> {
        let client_hash = self.hasher.hash_one(client_key);
        let mut counter = self.counters[client_hash as usize % COUNTER_COUNT].lock();
        let is_same_client = counter.client_hash == client_hash;
        let window_age = now.duration_since(counter.window_start);
        if !is_same_client || window_age >= WINDOW {
            *counter = RefusalCounter {
                client_hash,
                window_start: now,
                refusal_count: 0,
                was_previous_window_over_threshold: is_same_client
                    && window_age < 2 * WINDOW
                    && counter.is_over_threshold(),
            };
        }
        counter.refusal_count += 1;
        if !counter.was_previous_window_over_threshold && !counter.is_over_threshold() {
            return None;
        }
        let permit = self.delayed_refusals.try_acquire(MAX_DELAYED_REFUSALS).ok()?;
        Some(TarpitDelay { _permit: permit })
    }
}

impl RefusalCounter {
    fn is_over_threshold(&self) -> bool {
        self.refusal_count > TARPIT_THRESHOLD_PER_SECOND
    }
}

impl TarpitDelay {
    pub async fn wait_for_delay(self) {
        tokio::time::sleep(TARPIT_DELAY).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Records `refusal_count` refusals at `seconds`, and returns how many were delayed.
    fn count_delays(tarpit: &Tarpit, seconds: u64, refusal_count: usize) -> usize {
        let now = MonotonicTime::default() + Duration::from_secs(seconds);
        (0..refusal_count)
            .filter_map(|_| tarpit.record_refusal(BucketKey::from_bits(1), now))
            .count()
    }

    #[test]
    fn only_refusals_over_the_threshold_are_delayed() {
        assert_eq!(count_delays(&Tarpit::default(), 10, 25), 5);
    }

    #[test]
    fn continued_flood_is_delayed_from_the_start_of_the_next_window() {
        let tarpit = Tarpit::default();
        count_delays(&tarpit, 10, 25);
        assert_eq!(count_delays(&tarpit, 11, 3), 3);
    }

    #[test]
    fn delay_ends_after_a_quiet_window() {
        let tarpit = Tarpit::default();
        count_delays(&tarpit, 10, 25);
        assert_eq!(count_delays(&tarpit, 12, 3), 0);
    }
}
