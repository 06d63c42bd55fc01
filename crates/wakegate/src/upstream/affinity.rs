//! Private connection pools for connection-bound authentication, such as NTLM.
//!
//! An upstream that uses such a scheme serves every later request on a connection as the user who
//! authenticated it. A private pool therefore belongs to one client on one downstream connection.
//! It closes when the downstream connection or the upstream is dropped, or when it is evicted.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use http::Extensions;
use parking_lot::Mutex;

use super::attempt::PoolScope;
use super::pool::Pool;
use crate::config::Protocol;

/// The limit on the idle connections in the private pools of one upstream. An empty pool counts
/// as one connection. It is enforced when a pool is acquired.
const MAX_PRIVATE_CONNECTIONS: usize = 256;

/// Identifies the downstream connection and the client that a request came from.
#[derive(Clone, Copy)]
pub struct ConnectionAffinity<'a> {
    /// Owned by the downstream connection, and dropped with it.
    pub storage: &'a Mutex<Extensions>,
    /// The resolved client address. A trusted proxy sends many clients over one connection.
    pub client: IpAddr,
    /// Whether the downstream connection can have concurrent requests, as HTTP/2 can.
    pub is_multiplexed: bool,
}

/// The private pools of one upstream.
pub(super) struct PrivatePools {
    protocol: Protocol,
    /// Least recently used first.
    entries: Mutex<Vec<PoolEntry>>,
    /// Lets requests skip both locks until the upstream first uses a connection-bound scheme.
    has_had_entries: AtomicBool,
}

struct PoolEntry {
    downstream_id: u64,
    client: IpAddr,
    pool: Pool,
}

impl PrivatePools {
    pub fn new(protocol: Protocol) -> Arc<Self> {
        Arc::new(Self { protocol, entries: Mutex::default(), has_had_entries: false.into() })
    }

    /// Returns the pool that belongs to `affinity`, if there is one.
    pub fn find_pool(&self, affinity: ConnectionAffinity<'_>) -> Option<Pool> {
        if !self.has_had_entries.load(Relaxed) {
            return None;
        }
        let downstream_id = affinity.storage.lock().get::<DownstreamGuard>()?.state.id;
        let mut entries = self.entries.lock();
        let entry = remove_entry(&mut entries, downstream_id, affinity.client)?;
        Some(push_entry(&mut entries, entry))
    }

    /// Returns the pool that belongs to `affinity`, and creates it if there is none.
    pub fn get_or_create_pool(self: &Arc<Self>, affinity: ConnectionAffinity<'_>) -> Pool {
        self.has_had_entries.store(true, Relaxed);
        let downstream_id =
            affinity.storage.lock().get_or_insert_with(DownstreamGuard::new).register_pools(self);
        let client = affinity.client;
        let mut entries = self.entries.lock();
        let entry = remove_entry(&mut entries, downstream_id, client).unwrap_or_else(|| {
            PoolEntry { downstream_id, client, pool: Pool::new(self.protocol, PoolScope::Private) }
        });
        push_entry(&mut entries, entry)
    }
}

impl PoolEntry {
    fn get_weight(&self) -> usize {
        self.pool.get_connection_count().max(1)
    }
}

fn remove_entry(
    entries: &mut Vec<PoolEntry>,
    downstream_id: u64,
    client: IpAddr,
) -> Option<PoolEntry> {
    let index = entries
        .iter()
        .position(|entry| entry.downstream_id == downstream_id && entry.client == client)?;
    Some(entries.remove(index))
}

/// Makes `entry` the most recently used one, evicts others as needed, and returns its pool.
fn push_entry(entries: &mut Vec<PoolEntry>, entry: PoolEntry) -> Pool {
    let mut total_weight = entries.iter().chain([&entry]).map(PoolEntry::get_weight).sum::<usize>();
    while total_weight > MAX_PRIVATE_CONNECTIONS
        && let Some(index) = find_eviction_candidate(entries)
    {
        total_weight = total_weight.saturating_sub(entries.remove(index).get_weight());
    }
    let pool = entry.pool.clone();
    entries.push(entry);
    pool
}

/// Returns the index of the least recently used pool of the client with the most connections, so
/// that one client cannot evict the sessions of the others.
fn find_eviction_candidate(entries: &[PoolEntry]) -> Option<usize> {
    let mut weight_by_client = HashMap::<IpAddr, usize>::new();
    for entry in entries {
        *weight_by_client.entry(entry.client).or_default() += entry.get_weight();
    }
    let max_weight = weight_by_client.values().max()?;
    entries.iter().position(|entry| weight_by_client[&entry.client] == *max_weight)
}

/// Stored in a downstream connection. Dropping it closes the connection's private pools.
#[derive(Clone)]
struct DownstreamGuard {
    /// Shared only because `Extensions` requires `Clone`.
    state: Arc<DownstreamState>,
}

struct DownstreamState {
    id: u64,
    /// One for each upstream at which the connection may have pools.
    registries: Mutex<Vec<Weak<PrivatePools>>>,
}

impl DownstreamGuard {
    fn new() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        Self { state: Arc::new(DownstreamState { id, registries: Mutex::default() }) }
    }

    /// Arranges for the connection's entries in `pools` to be removed on drop. Returns its id.
    fn register_pools(&self, pools: &Arc<PrivatePools>) -> u64 {
        let pools = Arc::downgrade(pools);
        let mut registries = self.state.registries.lock();
        registries.retain(|registry| registry.strong_count() > 0 && !registry.ptr_eq(&pools));
        registries.push(pools);
        self.state.id
    }
}

impl Drop for DownstreamState {
    fn drop(&mut self) {
        for pools in self.registries.get_mut().iter().filter_map(Weak::upgrade) {
            pools.entries.lock().retain(|entry| entry.downstream_id != self.id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_affinity(storage: &Mutex<Extensions>, client_index: u16) -> ConnectionAffinity<'_> {
        let client = [0x2001, 0xdb8, client_index, 0, 0, 0, 0, 1].into();
        ConnectionAffinity { storage, client, is_multiplexed: false }
    }

    #[test]
    fn pool_belongs_to_one_client_on_one_downstream_connection() {
        let pools = PrivatePools::new(Protocol::Http1);
        let [first, second] = [Mutex::default(), Mutex::default()];
        pools.get_or_create_pool(build_affinity(&first, 1));
        pools.get_or_create_pool(build_affinity(&second, 2));
        assert!(pools.find_pool(build_affinity(&first, 1)).is_some());
        assert!(pools.find_pool(build_affinity(&first, 2)).is_none());
        assert!(pools.find_pool(build_affinity(&second, 1)).is_none());
    }

    #[test]
    fn dropping_the_storage_removes_its_pools_from_every_upstream() {
        let upstreams = [Protocol::Http1, Protocol::Http2].map(PrivatePools::new);
        let storage = Mutex::default();
        for pools in &upstreams {
            pools.get_or_create_pool(build_affinity(&storage, 1));
        }
        drop(storage);
        assert!(upstreams.iter().all(|pools| pools.entries.lock().is_empty()));
    }

    #[test]
    fn client_with_the_most_pools_is_evicted_first() {
        let pools = PrivatePools::new(Protocol::Http1);
        let storages: Vec<Mutex<Extensions>> =
            (0..2 * MAX_PRIVATE_CONNECTIONS).map(|_| Mutex::default()).collect();
        pools.get_or_create_pool(build_affinity(&storages[0], 1));
        for storage in &storages[1..] {
            pools.get_or_create_pool(build_affinity(storage, 2));
        }
        assert_eq!(pools.entries.lock().len(), MAX_PRIVATE_CONNECTIONS);
        assert!(pools.find_pool(build_affinity(&storages[0], 1)).is_some());
        assert!(pools.find_pool(build_affinity(&storages[1], 2)).is_none());
    }
}
