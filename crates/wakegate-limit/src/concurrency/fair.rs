//! A global limit combined with a per-client limit.

use super::global::{ConcurrencyLimiter, Permit};
use super::keyed::{KeyedConcurrencyLimiter, KeyedPermit};
use super::limit::{build_concurrency_refusal, is_below_limit};
use crate::rate::key::BucketKey;
use crate::refusal::{Refusal, RefusalKind};

/// The last quarter of the global limit is reserved for clients that hold fewer slots than this.
pub const RESERVE_ELIGIBLE_BELOW: u32 = 32;
/// The reserve and the default per-client limit are each the global limit divided by this.
const SHARE_DIVISOR: u32 = 4;

/// A concurrency limiter whose slots a small number of clients cannot exhaust.
#[derive(Debug, Default)]
pub struct FairConcurrencyLimiter {
    global: ConcurrencyLimiter,
    per_client: KeyedConcurrencyLimiter,
}

/// One slot of a [`FairConcurrencyLimiter`], released on drop.
#[derive(Debug)]
pub struct FairPermit {
    _global_permit: Permit,
    _client_permit: Option<KeyedPermit>,
}

impl FairConcurrencyLimiter {
    /// Acquires one of `global_limit` slots, of which `client_key` may hold `client_limit`. A
    /// limit of 0 means unlimited. If `client_key` is `None`, only `global_limit` applies.
    pub fn try_acquire(
        &self,
        client_key: Option<BucketKey>,
        global_limit: u32,
        mut client_limit: u32,
    ) -> Result<FairPermit, Refusal> {
        let in_flight_count = self.get_in_flight_count();
        if !is_below_limit(in_flight_count, global_limit) {
            return Err(build_concurrency_refusal(RefusalKind::Overloaded, global_limit));
        }
        let is_in_reserve =
            !is_below_limit(in_flight_count, global_limit - global_limit / SHARE_DIVISOR);
        if is_in_reserve && is_below_limit(RESERVE_ELIGIBLE_BELOW, client_limit) {
            client_limit = RESERVE_ELIGIBLE_BELOW;
        }
        // The client permit is acquired first, so that a refused client never holds a global slot.
        let client_permit = match client_key {
            Some(key) => Some(self.per_client.try_acquire(key, client_limit)?),
            None => None,
        };
        let global_permit = self.global.try_acquire(global_limit)?;
        Ok(FairPermit { _global_permit: global_permit, _client_permit: client_permit })
    }

    /// Returns the default per-client limit: a quarter of `global_limit` and at least 32, or 0
    /// (unlimited) if `global_limit` is 0.
    pub fn get_default_client_limit(global_limit: u32) -> u32 {
        if global_limit == 0 { 0 } else { RESERVE_ELIGIBLE_BELOW.max(global_limit / SHARE_DIVISOR) }
    }

    /// Returns a global limit that, with the default per-client limit, admits `total_count`
    /// concurrent requests of which one client has up to `client_count`.
    pub fn get_required_global_limit(total_count: u32, client_count: u32) -> u32 {
        if client_count <= RESERVE_ELIGIBLE_BELOW {
            return total_count;
        }
        // Such a client needs a large enough share, and cannot use the reserve.
        let total_with_reserve = total_count.saturating_add(total_count / (SHARE_DIVISOR - 1) + 1);
        total_with_reserve.max(client_count.saturating_mul(SHARE_DIVISOR))
    }

    /// Returns the number of slots in use.
    pub fn get_in_flight_count(&self) -> u32 {
        self.global.get_in_flight_count()
    }

    /// Returns the number of slots that the client with `key` holds.
    pub fn get_client_in_flight_count(&self, key: BucketKey) -> u32 {
        self.per_client.get_in_flight_count(key)
    }
}
