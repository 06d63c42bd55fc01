//! Frees a slot for a new request by cancelling one that is stalled on its client.
//!
//! Without this, clients that stop sending or reading would hold every slot until `timeouts.stall`.

#[cfg(test)]
mod tests;

use std::net::Ipv6Addr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use ahash::AHashMap;
use parking_lot::Mutex;
use slab::Slab;
use wakegate_limit::internal::BucketKey;

use crate::runtime::clock::MonotonicTime;

/// A request can be cancelled once it has been stalled for longer than this.
pub const STALL_THRESHOLD: Duration = Duration::from_secs(1);
/// A shorter stall is ordinary network or scheduling latency, and is ignored.
const MIN_STALL_TIME: Duration = Duration::from_millis(50);
/// The upper bound on a network's penalty. See [`Preemptor::penalties`].
const MAX_PENALTY: Duration = Duration::from_secs(5);
/// A network with this many stalled requests yields to any network that has none.
const MIN_ABUSIVE_STALL_COUNT: u32 = 4;
/// Scanning locks every request, so a flood of refused requests shares one scan for this long.
const SCAN_INTERVAL: Duration = Duration::from_millis(20);
/// The prefix length that is commonly assigned to one IPv6 site.
const IPV6_NETWORK_PREFIX_BITS: u32 = 48;
const SHARD_COUNT: usize = 16;
const PENALTY_TABLE_SIZE: usize = 4096;

/// A request that holds a slot.
pub trait Preemptible: Send + Sync {
    /// How long the request has been stalled at `now`, or `None` if it is not waiting for its client.
    fn get_stall_time(&self, now: MonotonicTime) -> Option<Duration>;

    /// Releases the request's slots before it returns, and makes the request fail with a 408.
    fn cancel_request(&self);
}

/// Whose slot a request holds.
#[derive(Clone, Copy, Debug)]
pub struct SlotOwner {
    pub client_key: BucketKey,
    pub function_key: BucketKey,
    /// Whether the slot is from the function's own pool instead of the public one.
    pub has_dedicated_pool: bool,
}

/// The requests whose cancellation would free a usable slot.
#[derive(Clone, Copy, Debug)]
pub enum SlotScope {
    PublicPool,
    /// The requests for the function with this key.
    Function(BucketKey),
}

/// The registry of the requests that can be preempted.
pub struct Preemptor {
    hasher: ahash::RandomState,
    shards: [Mutex<Slab<RegisteredRequest>>; SHARD_COUNT],
    /// For each network, by hash, the time at which its penalty has decayed to zero. The stall time
    /// of an ended request is added to the penalty, and the penalty to the stall time of the
    /// network's other requests. So replacing each request just before [`STALL_THRESHOLD`] gains
    /// nothing.
    penalties: Box<[AtomicU64]>,
    last_scan: Mutex<Option<Scan>>,
}

/// Identifies a request in [`Preemptor::unregister_request`].
#[derive(Clone, Copy)]
pub struct RegistrationId {
    shard_index: usize,
    slab_key: usize,
}

struct RegisteredRequest {
    owner: SlotOwner,
    request: Arc<dyn Preemptible>,
}

/// The stalled requests at one time.
struct Scan {
    time: MonotonicTime,
    /// In ascending order of preference.
    candidates: Vec<Candidate>,
    stall_count_by_network: AHashMap<BucketKey, u32>,
}

struct Candidate {
    owner: SlotOwner,
    request: Weak<dyn Preemptible>,
    network_stall_count: u32,
    client_slot_count: u32,
}

impl Default for Preemptor {
    fn default() -> Self {
        Self {
            hasher: ahash::RandomState::new(),
            shards: Default::default(),
            penalties: std::iter::repeat_with(AtomicU64::default)
                .take(PENALTY_TABLE_SIZE)
                .collect(),
            last_scan: Mutex::default(),
        }
    }
}

impl Preemptor {
    /// Makes `request` preemptible until it is unregistered.
    pub fn register_request(
        &self,
        owner: SlotOwner,
        request: Arc<dyn Preemptible>,
    ) -> RegistrationId {
        let shard_index = self.hasher.hash_one(owner.client_key) as usize % SHARD_COUNT;
        let slab_key = self.shards[shard_index].lock().insert(RegisteredRequest { owner, request });
        RegistrationId { shard_index, slab_key }
    }

    /// Removes the request `id`, which ends at `now` with an uncompensated `stall_time`.
    pub fn unregister_request(&self, id: RegistrationId, stall_time: Duration, now: MonotonicTime) {
        let registered = self.shards[id.shard_index].lock().remove(id.slab_key);
        if stall_time < MIN_STALL_TIME {
            return;
        }
        let client_key = registered.owner.client_key;
        let penalty = (self.get_penalty(client_key, now) + stall_time).min(MAX_PENALTY);
        self.get_penalty_cell(client_key).store((now + penalty).as_nanos(), Relaxed);
    }

    /// Cancels a stalled request in `scope` for the client `client_key`, which holds `slot_count`
    /// slots, and returns whether there was one.
    ///
    /// The victim's client must hold more slots than that, or its network must have
    /// [`MIN_ABUSIVE_STALL_COUNT`] stalled requests while the network of `client_key` has none.
    pub fn preempt_request(
        &self,
        scope: SlotScope,
        client_key: Option<BucketKey>,
        slot_count: u32,
        now: MonotonicTime,
    ) -> bool {
        let mut last_scan = self.last_scan.lock();
        last_scan.take_if(|scan| now.duration_since(scan.time) >= SCAN_INTERVAL);
        let scan = last_scan.get_or_insert_with(|| self.scan_requests(now));
        let has_stalled_requests = client_key
            .is_some_and(|key| scan.stall_count_by_network.contains_key(&get_network_key(key)));
        let is_eligible = |candidate: &Candidate| {
            let is_heavier = candidate.client_slot_count > slot_count
                && Some(candidate.owner.client_key) != client_key;
            let is_abusive = candidate.network_stall_count >= MIN_ABUSIVE_STALL_COUNT;
            scope.contains(&candidate.owner)
                && (is_heavier || (is_abusive && !has_stalled_requests))
        };
        while let Some(index) = scan.candidates.iter().rposition(is_eligible) {
            let victim = scan.candidates.remove(index);
            let Some(request) = victim.request.upgrade() else { continue };
            if self.is_stalled(&*request, victim.owner.client_key, now) {
                request.cancel_request();
                return true;
            }
        }
        false
    }

    fn scan_requests(&self, now: MonotonicTime) -> Scan {
        let mut slot_count_by_client = AHashMap::<BucketKey, u32>::new();
        let mut stall_count_by_network = AHashMap::<BucketKey, u32>::new();
        let mut stalled_requests = Vec::new();
        for shard in &self.shards {
            for (_, RegisteredRequest { owner, request }) in shard.lock().iter() {
                *slot_count_by_client.entry(owner.client_key).or_default() += 1;
                if self.is_stalled(&**request, owner.client_key, now) {
                    *stall_count_by_network
                        .entry(get_network_key(owner.client_key))
                        .or_default() += 1;
                    stalled_requests.push((*owner, Arc::downgrade(request)));
                }
            }
        }
        let candidates = stalled_requests.into_iter().map(|(owner, request)| Candidate {
            owner,
            request,
            network_stall_count: stall_count_by_network[&get_network_key(owner.client_key)],
            client_slot_count: slot_count_by_client[&owner.client_key],
        });
        let mut candidates: Vec<_> = candidates.collect();
        candidates
            .sort_by_key(|candidate| (candidate.network_stall_count, candidate.client_slot_count));
        Scan { time: now, candidates, stall_count_by_network }
    }

    fn is_stalled(
        &self,
        request: &dyn Preemptible,
        client_key: BucketKey,
        now: MonotonicTime,
    ) -> bool {
        request.get_stall_time(now).is_some_and(|stall_time| {
            stall_time >= MIN_STALL_TIME
                && stall_time + self.get_penalty(client_key, now) > STALL_THRESHOLD
        })
    }

    fn get_penalty(&self, client_key: BucketKey, now: MonotonicTime) -> Duration {
        MonotonicTime::from_nanos(self.get_penalty_cell(client_key).load(Relaxed))
            .duration_since(now)
    }

    fn get_penalty_cell(&self, client_key: BucketKey) -> &AtomicU64 {
        let hash = self.hasher.hash_one(get_network_key(client_key));
        &self.penalties[hash as usize % PENALTY_TABLE_SIZE]
    }
}

impl SlotScope {
    fn contains(self, owner: &SlotOwner) -> bool {
        match self {
            Self::PublicPool => !owner.has_dedicated_pool,
            Self::Function(function_key) => owner.function_key == function_key,
        }
    }
}

/// The IPv4 address of `client_key`, or its IPv6 site prefix.
fn get_network_key(client_key: BucketKey) -> BucketKey {
    if Ipv6Addr::from_bits(client_key.to_bits()).to_ipv4_mapped().is_some() {
        return client_key;
    }
    BucketKey::from_bits(client_key.to_bits() & !(u128::MAX >> IPV6_NETWORK_PREFIX_BITS))
}
