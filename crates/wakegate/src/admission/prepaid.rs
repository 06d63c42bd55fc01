//! Carries a navigation's tokens over to its reload.
//!
//! A navigation that is answered with the waiting page has consumed tokens without reaching the
//! function. It leaves one credit, which exempts one later navigation from the same buckets. A wait
//! of any length therefore costs one token, and every forwarded request has still been paid for.

use std::time::Duration;

use ahash::AHashMap;
use parking_lot::Mutex;

/// Credits expire, so that they cannot be saved up for a burst.
const CREDIT_LIFETIME: Duration = Duration::from_secs(30);
/// One for each waiting tab.
const MAX_CREDITS_PER_KEY: u32 = 16;
const MAX_KEYS: usize = 16_384;
/// Bounds the cost of removing expired keys while the table is full.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Identifies the buckets that a navigation is charged to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CreditKey {
    /// A keyed hash of the client, the function, and each matching rule with its key.
    pub bucket_hash: u64,
    /// A navigation without a pass leaves a credit that only one with a pass can redeem. Otherwise
    /// it could fetch the waiting page without limit.
    pub has_pass: bool,
}

/// The unredeemed credits on this node. They outlive reloads.
#[derive(Default)]
pub struct PrepaidCredits {
    pub hasher: ahash::RandomState,
    table: Mutex<CreditTable>,
}

#[derive(Default)]
struct CreditTable {
    credits: AHashMap<CreditKey, Credits>,
    next_sweep_at: Duration,
}

struct Credits {
    count: u32,
    expires_at: Duration,
}

impl PrepaidCredits {
    /// Adds a credit for `key` at `now`, unless the table is full.
    pub fn add_credit(&self, key: CreditKey, now: Duration) {
        let mut table = self.table.lock();
        if table.credits.len() >= MAX_KEYS && now >= table.next_sweep_at {
            table.credits.retain(|_, credits| credits.expires_at > now);
            table.next_sweep_at = now + SWEEP_INTERVAL;
        }
        let previous = table.credits.remove(&key).filter(|credits| credits.expires_at > now);
        if table.credits.len() < MAX_KEYS {
            let count = previous.map_or(1, |credits| MAX_CREDITS_PER_KEY.min(credits.count + 1));
            table.credits.insert(key, Credits { count, expires_at: now + CREDIT_LIFETIME });
        }
    }

    /// Removes a credit for `key`, and returns whether there was one at `now`.
    pub fn redeem_credit(&self, key: CreditKey, now: Duration) -> bool {
        let mut table = self.table.lock();
        let Some(mut credits) = table.credits.remove(&key) else { return false };
        if credits.expires_at <= now {
            return false;
        }
        credits.count -= 1;
        if credits.count > 0 {
            table.credits.insert(key, credits);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_key(bucket_hash: u64) -> CreditKey {
        CreditKey { bucket_hash, has_pass: false }
    }

    #[test]
    fn each_credit_is_redeemed_once() {
        let credits = PrepaidCredits::default();
        credits.add_credit(build_key(1), Duration::ZERO);
        credits.add_credit(build_key(1), Duration::ZERO);
        let results =
            [2, 1, 1, 1].map(|hash| credits.redeem_credit(build_key(hash), Duration::ZERO));
        assert_eq!(results, [false, true, true, false]);
    }

    #[test]
    fn credit_expires() {
        let credits = PrepaidCredits::default();
        credits.add_credit(build_key(1), Duration::ZERO);
        assert!(!credits.redeem_credit(build_key(1), CREDIT_LIFETIME));
    }

    #[test]
    fn full_table_accepts_new_keys_once_old_ones_expire() {
        let credits = PrepaidCredits::default();
        for hash in 0..=MAX_KEYS as u64 {
            credits.add_credit(build_key(hash), Duration::ZERO);
        }
        let last_key = build_key(MAX_KEYS as u64);
        assert!(!credits.redeem_credit(last_key, Duration::ZERO));
        credits.add_credit(last_key, CREDIT_LIFETIME);
        assert!(credits.redeem_credit(last_key, CREDIT_LIFETIME));
    }
}
