//! The accounting of connections per client, and the selection of connections to close. It performs
//! no I/O. `C` is the caller's reference to a connection.

use std::cmp::Reverse;
use std::time::Duration;

use ahash::HashMap;
use slab::Slab;
use smallvec::SmallVec;
use wakegate_limit::internal::BucketKey;

use crate::runtime::clock::MonotonicTime;

/// A connection younger than this is evicted after the older ones of clients that rank equally.
const NEW_CONNECTION_AGE: Duration = Duration::from_secs(1);
/// A light client's connection younger than this is never evicted, so that its request is read. A
/// longer period would let a flood from many addresses fill the listen backlog.
const EVICTION_GRACE_PERIOD: Duration = Duration::from_millis(100);
/// Clients with up to this many connections, such as browsers, rank equally for eviction.
const LIGHT_CLIENT_CONNECTION_COUNT: usize = 8;
/// A client with more memory than this is not light either.
const LIGHT_CLIENT_MEMORY_BYTES: usize = 1 << 20;
/// Shedding frees this fraction of the total budget, which amortizes the cost of its search.
const SHEDDING_BATCH_DIVISOR: usize = 32;

/// The open connections, with their clients and memory usage.
#[derive(Default)]
pub struct ConnectionTable<C> {
    entries: Slab<ConnectionEntry<C>>,
    clients: HashMap<BucketKey, ClientEntry>,
    total_memory_bytes: usize,
    /// The memory of shed connections that have not yet closed.
    total_shed_bytes: usize,
}

struct ConnectionEntry<C> {
    connection: C,
    accepted_at: MonotonicTime,
    /// `None` if no per-client limit applies. The connection then ranks as a client of its own.
    client_key: Option<BucketKey>,
    memory_bytes: usize,
    /// Once the connection is shed, its remaining usage, which does not count in `memory_bytes`.
    shed_bytes: Option<usize>,
}

#[derive(Default)]
struct ClientEntry {
    entry_keys: SmallVec<[usize; 2]>,
    memory_bytes: usize,
    shed_bytes: usize,
}

/// A connection, with the attributes that rank it for eviction.
pub struct EvictionCandidate<C> {
    connection: C,
    accepted_at: MonotonicTime,
    client_connection_count: usize,
}

impl<C: Clone> ConnectionTable<C> {
    /// Adds `connection`, and returns the key of its entry.
    pub fn insert(&mut self, connection: C, accepted_at: MonotonicTime) -> usize {
        self.entries.insert(ConnectionEntry {
            connection,
            accepted_at,
            client_key: None,
            memory_bytes: 0,
            shed_bytes: None,
        })
    }

    /// Removes the entry `key`, and its client if that has no other connection.
    pub fn remove(&mut self, key: usize) {
        self.replace_memory(key, 0);
        self.replace_shed_bytes(key, 0);
        if let Some(client_key) = self.entries.remove(key).client_key
            && let Some(client) = self.clients.get_mut(&client_key)
        {
            if let Some(index) = client.entry_keys.iter().position(|&other| other == key) {
                client.entry_keys.swap_remove(index);
            }
            if client.entry_keys.is_empty() {
                self.clients.remove(&client_key);
            }
        }
    }

    pub fn set_connection(&mut self, key: usize, connection: C) {
        self.entries[key].connection = connection;
    }

    /// Attributes the entry `key` to `client_key`. Returns `false` if that client already has
    /// `max_connections`, where 0 means no limit.
    pub fn try_assign_client(
        &mut self,
        key: usize,
        client_key: BucketKey,
        max_connections: usize,
    ) -> bool {
        let client = self.clients.entry(client_key).or_default();
        if max_connections != 0 && client.entry_keys.len() >= max_connections {
            return false;
        }
        let entry = &mut self.entries[key];
        entry.client_key = Some(client_key);
        client.entry_keys.push(key);
        client.memory_bytes += entry.memory_bytes;
        client.shed_bytes += entry.shed_bytes.unwrap_or(0);
        true
    }

    /// Sets the memory usage of the entry `key`, and returns the connections that must be closed
    /// to keep its client within `max_client_bytes` and all within `max_total_bytes`.
    pub fn set_memory(
        &mut self,
        key: usize,
        byte_count: usize,
        max_client_bytes: usize,
        max_total_bytes: usize,
    ) -> Vec<C> {
        let mut victims = Vec::new();
        if self.entries[key].shed_bytes.is_some() {
            self.replace_shed_bytes(key, byte_count);
            return victims;
        }
        self.replace_memory(key, byte_count);
        while let Some(client) = self.get_client(key)
            && client.memory_bytes > max_client_bytes
            && let Some(&largest) =
                client.entry_keys.iter().max_by_key(|&&other| self.entries[other].memory_bytes)
        {
            victims.push(self.shed_entry(largest));
        }
        if self.total_memory_bytes > max_total_bytes {
            let target_bytes = max_total_bytes - max_total_bytes / SHEDDING_BATCH_DIVISOR;
            self.shed_heaviest_clients(target_bytes, &mut victims);
        }
        victims
    }

    /// Whether the entry `key` must stop reading, because a budget is exceeded until shed
    /// connections have released their memory. The total budget does not suspend a light client.
    pub fn must_suspend_reads(
        &self,
        key: usize,
        max_client_bytes: usize,
        max_total_bytes: usize,
    ) -> bool {
        let (client_bytes, connection_count) = match self.get_client(key) {
            Some(client) if client.memory_bytes + client.shed_bytes > max_client_bytes => {
                return true;
            }
            Some(client) => (client.memory_bytes + client.shed_bytes, client.entry_keys.len()),
            None => (self.entries[key].memory_bytes, 1),
        };
        let is_light_client = connection_count <= LIGHT_CLIENT_CONNECTION_COUNT
            && client_bytes <= LIGHT_CLIENT_MEMORY_BYTES;
        !is_light_client && self.total_memory_bytes + self.total_shed_bytes > max_total_bytes
    }

    pub fn has_shed_memory(&self) -> bool {
        self.total_shed_bytes > 0
    }

    /// Returns the memory usage of the client of the entry `key`.
    pub fn get_client_memory(&self, key: usize) -> usize {
        self.get_client(key).map_or(self.entries[key].memory_bytes, |client| client.memory_bytes)
    }

    pub fn get_total_memory(&self) -> usize {
        self.total_memory_bytes
    }

    pub fn get_connection_count(&self) -> usize {
        self.entries.len()
    }

    pub fn list_connections(&self) -> Vec<C> {
        self.entries.iter().map(|(_, entry)| entry.connection.clone()).collect()
    }

    /// Returns the input of [`select_eviction_victims`].
    pub fn list_eviction_candidates(&self) -> Vec<EvictionCandidate<C>> {
        let build_candidate = |(key, entry): (usize, &ConnectionEntry<C>)| EvictionCandidate {
            connection: entry.connection.clone(),
            accepted_at: entry.accepted_at,
            client_connection_count: self
                .get_client(key)
                .map_or(1, |client| client.entry_keys.len()),
        };
        self.entries.iter().map(build_candidate).collect()
    }

    fn get_client(&self, key: usize) -> Option<&ClientEntry> {
        self.clients.get(&self.entries[key].client_key?)
    }

    /// Appends connections to `victims`, by descending usage of their client and then their own,
    /// until the total is at most `target_bytes`.
    fn shed_heaviest_clients(&mut self, target_bytes: usize, victims: &mut Vec<C>) {
        let mut ranking: Vec<_> = (self.entries.iter())
            .filter(|(_, entry)| entry.memory_bytes > 0)
            .map(|(key, entry)| (self.get_client_memory(key), entry.memory_bytes, key))
            .collect();
        ranking.sort_unstable_by_key(|&(client_bytes, own_bytes, key)| {
            (client_bytes, own_bytes, Reverse(self.entries[key].accepted_at))
        });
        while self.total_memory_bytes > target_bytes
            && let Some((_, _, key)) = ranking.pop()
        {
            victims.push(self.shed_entry(key));
        }
    }

    fn shed_entry(&mut self, key: usize) -> C {
        self.replace_shed_bytes(key, self.entries[key].memory_bytes);
        self.replace_memory(key, 0);
        self.entries[key].connection.clone()
    }

    fn replace_shed_bytes(&mut self, key: usize, byte_count: usize) {
        let entry = &mut self.entries[key];
        let previous = entry.shed_bytes.replace(byte_count).unwrap_or(0);
        self.total_shed_bytes = self.total_shed_bytes - previous + byte_count;
        if let Some(client_key) = entry.client_key
            && let Some(client) = self.clients.get_mut(&client_key)
        {
            client.shed_bytes = client.shed_bytes - previous + byte_count;
        }
    }

    fn replace_memory(&mut self, key: usize, byte_count: usize) {
        let entry = &mut self.entries[key];
        let previous = std::mem::replace(&mut entry.memory_bytes, byte_count);
        self.total_memory_bytes = self.total_memory_bytes - previous + byte_count;
        if let Some(client_key) = entry.client_key
            && let Some(client) = self.clients.get_mut(&client_key)
        {
            client.memory_bytes = client.memory_bytes - previous + byte_count;
        }
    }
}

/// Returns up to `batch_size` of `candidates`: first those of the client with the most connections,
/// then the least recently active. A light client's new connection comes last.
/// `get_evictable_since` returns a connection's last activity, or `None` if it must stay open.
pub fn select_eviction_victims<C>(
    candidates: Vec<EvictionCandidate<C>>,
    batch_size: usize,
    now: MonotonicTime,
    get_evictable_since: impl Fn(&C) -> Option<MonotonicTime>,
) -> Vec<C> {
    let mut ranking = Vec::new();
    for EvictionCandidate { connection, accepted_at, client_connection_count } in candidates {
        let age = now.duration_since(accepted_at);
        let is_light_client = client_connection_count <= LIGHT_CLIENT_CONNECTION_COUNT;
        if is_light_client && age < EVICTION_GRACE_PERIOD {
            continue;
        }
        if let Some(last_activity_at) = get_evictable_since(&connection) {
            let weight = if is_light_client { 0 } else { client_connection_count };
            let is_new = age < NEW_CONNECTION_AGE;
            ranking.push(((Reverse(weight), is_new, last_activity_at, accepted_at), connection));
        }
    }
    ranking.sort_unstable_by_key(|(rank, _)| *rank);
    ranking.into_iter().take(batch_size).map(|(_, connection)| connection).collect()
}
