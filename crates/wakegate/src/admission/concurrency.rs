//! Slots: the limits on concurrent requests and tunnels.

use std::sync::Arc;

use smallvec::SmallVec;
use wakegate_limit::internal::{
    BucketKey, ConcurrencyLimiter, FairConcurrencyLimiter, FairPermit, KeyedPermit, Permit,
    RESERVE_ELIGIBLE_BELOW,
};
use wakegate_limit::{Refusal, RefusalKind};

use super::preemption::{Preemptor, SlotOwner, SlotScope};
use crate::config::Config;
use crate::runtime::clock::MonotonicTime;

/// One function cannot use the last `1 / RESERVE_DIVISOR` of the slots that it shares with others.
const RESERVE_DIVISOR: u32 = 8;
/// In the last `1 / FINAL_RESERVE_DIVISOR` of the slots, a function must hold fewer slots than are
/// free. Two hung functions therefore cannot exclude a third.
const FINAL_RESERVE_DIVISOR: u32 = 32;
/// Another worker can take a slot between its preemption and its acquisition.
const MAX_PREEMPTIONS_PER_REQUEST: usize = 3;

// The names of derived limits in the `detail` of a refusal.
const FUNCTION_SHARE: &str = "share of max_in_flight for one function";
const TUNNEL_SHARE: &str = "share of max_tunnels for one client";

/// The slots that all functions share. They outlive reloads.
#[derive(Default)]
pub struct ConcurrencyLimits {
    pub public: FairConcurrencyLimiter,
    /// A separate pool, so that a function that calls another cannot be blocked by the requests
    /// that it is serving.
    pub internal: FairConcurrencyLimiter,
    pub tunnels: FairConcurrencyLimiter,
    pub preemptor: Preemptor,
    /// The number of tunnels that the descriptor limit allows. 0 means unlimited.
    tunnel_capacity: u32,
    /// The number of slots in one pool that the descriptor limit allows. 0 means unlimited.
    slot_capacity: u32,
}

/// How the requests for one function get their slots.
#[derive(Clone)]
pub enum SlotPolicy {
    /// From the public pool, which no other function uses.
    Exclusive,
    /// From the public pool, which `function_count` functions use. `usage` counts this function's.
    Shared { usage: Arc<ConcurrencyLimiter>, function_count: usize },
    /// From the function's own `pool`, which has `max_in_flight` slots.
    Dedicated { pool: Arc<FairConcurrencyLimiter>, max_in_flight: u32 },
}

/// The parameters of [`ConcurrencyLimits::acquire_permits`].
pub struct SlotRequest<'a> {
    /// `None` if the client is exempt.
    pub client_key: Option<BucketKey>,
    /// The stable key of the function, or `None` if no route matches.
    pub function_key: Option<BucketKey>,
    pub policy: &'a SlotPolicy,
    pub is_internal: bool,
    pub is_upgrade: bool,
}

/// The slots of one request. Dropping this releases them.
#[derive(Default)]
pub struct RequestPermits {
    request: Option<SlotPermit>,
    tunnel: Option<FairPermit>,
    pub rules: SmallVec<[KeyedPermit; 1]>,
    /// `None` if the request cannot be preempted.
    pub owner: Option<SlotOwner>,
}

struct SlotPermit {
    _pool: FairPermit,
    _function_usage: Option<Permit>,
}

impl ConcurrencyLimits {
    /// `tunnel_capacity` and `slot_capacity` are what the descriptor limit allows.
    pub fn new(tunnel_capacity: u32, slot_capacity: u32) -> Self {
        Self { tunnel_capacity, slot_capacity, ..Self::default() }
    }

    /// `max_in_flight`, lowered to what the descriptor limit allows. 0 stays unlimited.
    pub fn get_slot_limit(&self, max_in_flight: u32) -> u32 {
        if self.slot_capacity == 0 { max_in_flight } else { max_in_flight.min(self.slot_capacity) }
    }

    /// `max_tunnels`, lowered to what the descriptor limit allows. 0 means unlimited.
    pub fn get_tunnel_limit(&self, config: &Config) -> u32 {
        match (config.max_tunnels, self.tunnel_capacity) {
            (0, limit) | (limit, 0) => limit,
            (configured, capacity) => configured.min(capacity),
        }
    }

    /// Acquires the slot for `request`. An upgrade also reserves a tunnel, so that it cannot wake a
    /// function and then be refused.
    pub fn acquire_permits(
        &self,
        request: &SlotRequest<'_>,
        config: &Config,
    ) -> Result<RequestPermits, Refusal> {
        let mut permits = RequestPermits::default();
        if request.is_internal {
            let pool = self.internal.try_acquire(None, config.limits.max_in_flight, 0)?;
            permits.request = Some(SlotPermit { _pool: pool, _function_usage: None });
        } else {
            permits.request = Some(self.acquire_or_preempt(request, config)?);
            permits.owner = request.get_owner();
        }
        if request.is_upgrade {
            let limit = self.get_tunnel_limit(config);
            let client_limit =
                FairConcurrencyLimiter::get_default_client_limit(match config.max_tunnels {
                    0 => limit,
                    configured => configured,
                });
            let tunnel = self.tunnels.try_acquire(request.client_key, limit, client_limit);
            permits.tunnel =
                Some(tunnel.map_err(|refusal| name_limit(refusal, "max_tunnels", TUNNEL_SHARE))?);
        }
        Ok(permits)
    }

    /// Acquires a slot. If none is free, cancels a request that is stalled on its client.
    fn acquire_or_preempt(
        &self,
        request: &SlotRequest<'_>,
        config: &Config,
    ) -> Result<SlotPermit, Refusal> {
        let mut result = self.try_acquire_slot(request, config);
        for _ in 0..MAX_PREEMPTIONS_PER_REQUEST {
            let is_overloaded =
                result.as_ref().is_err_and(|refusal| refusal.kind() == RefusalKind::Overloaded);
            if !is_overloaded || !self.preempt_for(request, config) {
                break;
            }
            result = self.try_acquire_slot(request, config);
        }
        result
    }

    fn try_acquire_slot(
        &self,
        request: &SlotRequest<'_>,
        config: &Config,
    ) -> Result<SlotPermit, Refusal> {
        let (pool, max_in_flight) = self.select_pool(request.policy, config);
        let in_flight_count = pool.get_in_flight_count();
        let pool_permit = pool
            .try_acquire(request.client_key, max_in_flight, request.policy.get_client_limit(config))
            .map_err(|refusal| name_limit(refusal, "max_in_flight", "clients.max_in_flight"))?;
        let mut function_usage = None;
        if let SlotPolicy::Shared { usage, function_count } = request.policy {
            let limit = get_function_slot_limit(max_in_flight, in_flight_count, *function_count);
            let permit = usage.try_acquire(limit);
            function_usage =
                Some(permit.map_err(|refusal| refusal.with_limit_name(FUNCTION_SHARE))?);
        }
        Ok(SlotPermit { _pool: pool_permit, _function_usage: function_usage })
    }

    /// Cancels a stalled request whose slot `request` can use, and returns whether there was one.
    fn preempt_for(&self, request: &SlotRequest<'_>, config: &Config) -> bool {
        let Some(function_key) = request.function_key else { return false };
        let (pool, max_in_flight) = self.select_pool(request.policy, config);
        let scope = match request.policy {
            SlotPolicy::Exclusive => SlotScope::PublicPool,
            SlotPolicy::Dedicated { .. } => SlotScope::Function(function_key),
            SlotPolicy::Shared { usage, function_count } => {
                let count_after_preemption = pool.get_in_flight_count().saturating_sub(1);
                let limit =
                    get_function_slot_limit(max_in_flight, count_after_preemption, *function_count);
                if usage.get_in_flight_count() < limit {
                    SlotScope::PublicPool
                } else {
                    SlotScope::Function(function_key)
                }
            }
        };
        let slot_count = request.client_key.map_or(0, |key| pool.get_client_in_flight_count(key));
        let client_limit = request.policy.get_client_limit(config);
        // Such a client would be refused even if a slot were free.
        if client_limit != 0 && slot_count >= client_limit.min(RESERVE_ELIGIBLE_BELOW) {
            return false;
        }
        self.preemptor.preempt_request(scope, request.client_key, slot_count, MonotonicTime::now())
    }

    /// The pool of `policy`, and its size.
    fn select_pool<'a>(
        &'a self,
        policy: &'a SlotPolicy,
        config: &Config,
    ) -> (&'a FairConcurrencyLimiter, u32) {
        match policy {
            SlotPolicy::Dedicated { pool, max_in_flight } => {
                (pool, self.get_slot_limit(*max_in_flight))
            }
            _ => (&self.public, self.get_slot_limit(config.limits.max_in_flight)),
        }
    }
}

impl SlotRequest<'_> {
    fn get_owner(&self) -> Option<SlotOwner> {
        Some(SlotOwner {
            client_key: self.client_key?,
            function_key: self.function_key?,
            has_dedicated_pool: matches!(self.policy, SlotPolicy::Dedicated { .. }),
        })
    }
}

impl SlotPolicy {
    /// One client's share of the pool. It follows the configured size, because a quarter of what a
    /// low descriptor limit allows is less than one browser's concurrent requests.
    fn get_client_limit(&self, config: &Config) -> u32 {
        config.get_client_slot_limit(match self {
            Self::Dedicated { max_in_flight, .. } => *max_in_flight,
            Self::Exclusive | Self::Shared { .. } => config.limits.max_in_flight,
        })
    }

    /// The policy of a function that sets `max_in_flight` itself, or else uses the public pool as
    /// one of `function_count` functions. The counts of its `previous` policy carry over.
    pub fn new(max_in_flight: Option<u32>, function_count: usize, previous: Option<&Self>) -> Self {
        match (max_in_flight, previous) {
            (Some(max_in_flight), Some(Self::Dedicated { pool, .. })) => {
                Self::Dedicated { pool: pool.clone(), max_in_flight }
            }
            (Some(max_in_flight), _) => Self::Dedicated { pool: Arc::default(), max_in_flight },
            (None, _) if function_count < 2 => Self::Exclusive,
            (None, Some(Self::Shared { usage, .. })) => {
                Self::Shared { usage: usage.clone(), function_count }
            }
            (None, _) => Self::Shared { usage: Arc::default(), function_count },
        }
    }
}

impl RequestPermits {
    /// Releases the request slot if the connection `is_upgraded`, and the tunnel otherwise.
    pub fn release_unused_permit(&mut self, is_upgraded: bool) {
        if is_upgraded {
            self.request = None;
        } else {
            self.tunnel = None;
        }
    }
}

/// The number of slots that one of `function_count` functions may hold while `in_flight_count` of
/// the `max_in_flight` shared slots are in use. 0 means unlimited.
fn get_function_slot_limit(max_in_flight: u32, in_flight_count: u32, function_count: usize) -> u32 {
    let free_count = max_in_flight.saturating_sub(in_flight_count);
    if function_count > 2 && (1..=max_in_flight / FINAL_RESERVE_DIVISOR).contains(&free_count) {
        return free_count;
    }
    max_in_flight - max_in_flight / RESERVE_DIVISOR
}

/// The `max_in_flight` at which the reserves for other functions leave `slot_count` slots for one.
pub fn add_function_reserve(slot_count: u32) -> u32 {
    slot_count.saturating_add(slot_count.div_ceil(RESERVE_DIVISOR - 1))
}

/// Names the setting behind a `refusal` from a [`FairConcurrencyLimiter`].
fn name_limit(refusal: Refusal, total_limit: &'static str, client_limit: &'static str) -> Refusal {
    let is_total = refusal.kind() == RefusalKind::Overloaded;
    refusal.with_limit_name(if is_total { total_limit } else { client_limit })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The slots that each of `function_count` functions gets if they hang one after another.
    fn fill_slots(max_in_flight: u32, function_count: usize) -> Vec<u32> {
        let mut in_flight_count = 0;
        let mut slot_counts = vec![0; function_count];
        for slot_count in &mut slot_counts {
            while in_flight_count < max_in_flight
                && *slot_count
                    < get_function_slot_limit(max_in_flight, in_flight_count, function_count)
            {
                *slot_count += 1;
                in_flight_count += 1;
            }
        }
        slot_counts
    }

    #[test]
    fn an_eighth_rounded_down_is_reserved_for_other_functions() {
        assert_eq!(fill_slots(1024, 2), [896, 128]);
        assert_eq!(fill_slots(15, 2), [14, 1]);
        assert_eq!(fill_slots(7, 2), [7, 0]);
    }

    #[test]
    fn several_hung_functions_leave_slots_for_the_next() {
        assert_eq!(fill_slots(1024, 6), [896, 96, 16, 8, 4, 2]);
    }

    #[test]
    fn unlimited_pool_has_no_function_limit() {
        assert_eq!(get_function_slot_limit(0, 5000, 3), 0);
    }
}
