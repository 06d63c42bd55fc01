//! Tracks the open connections, to limit their number and memory and to close them at shutdown.

mod table;
#[cfg(test)]
mod tests;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use wakegate_limit::internal::BucketKey;

use super::limits::MAX_CLIENT_MEMORY_BYTES;
use crate::runtime::clock::MonotonicTime;
use table::{ConnectionTable, select_eviction_victims};

/// How often to search for an evictable connection while there is none.
const EVICTION_RETRY_INTERVAL: Duration = Duration::from_millis(25);
/// One search evicts this fraction of the connections, which amortizes its cost in a flood.
const EVICTION_BATCH_DIVISOR: usize = 64;
/// Above this usage, a client's connections stop growing their buffers.
const MEMORY_PRESSURE_BYTES: usize = MAX_CLIENT_MEMORY_BYTES / 4;

/// The operations that the registry performs on a connection. It never holds its lock meanwhile.
pub trait RegisteredConnection: Send + Sync {
    /// Returns the time of the last activity, or `None` if the connection holds a slot, is a tunnel
    /// or is already aborted.
    fn get_evictable_since(&self) -> Option<MonotonicTime>;

    /// Closes the connection after its active requests.
    fn drain(&self);

    /// Closes the connection immediately.
    fn abort(&self);
}

/// `None` until the connection's task has started.
type ConnectionRef = Option<Weak<dyn RegisteredConnection>>;

/// A set of connections with common limits.
pub struct Registry {
    state: Mutex<RegistryState>,
    entry_released: Notify,
    /// Shed connections may still hold memory. While `false`, a read need not take the lock.
    has_shed_memory: AtomicBool,
}

struct RegistryState {
    table: ConnectionTable<ConnectionRef>,
    worker_connection_counts: Vec<usize>,
    max_memory_bytes: usize,
    is_draining: bool,
}

impl Registry {
    pub fn new(worker_count: usize) -> Self {
        let state = RegistryState {
            table: ConnectionTable::default(),
            worker_connection_counts: vec![0; worker_count],
            max_memory_bytes: usize::MAX,
            is_draining: false,
        };
        Self {
            state: Mutex::new(state),
            entry_released: Notify::new(),
            has_shed_memory: false.into(),
        }
    }

    /// Adds an entry for a new connection, evicting others while there are `max_connections`.
    /// `max_memory_bytes` becomes the budget of all connections.
    pub async fn reserve_entry(
        self: &Arc<Self>,
        max_connections: usize,
        max_memory_bytes: usize,
    ) -> ConnectionGuard {
        loop {
            let entry_released = self.entry_released.notified();
            if let Some(guard) = self.try_reserve_entry(max_connections, max_memory_bytes) {
                return guard;
            }
            self.evict_connections();
            let _ = tokio::time::timeout(EVICTION_RETRY_INTERVAL, entry_released).await;
        }
    }

    fn try_reserve_entry(
        self: &Arc<Self>,
        max_connections: usize,
        max_memory_bytes: usize,
    ) -> Option<ConnectionGuard> {
        let state = &mut *self.state.lock();
        if state.table.get_connection_count() >= max_connections {
            return None;
        }
        state.max_memory_bytes = max_memory_bytes;
        let counts = &mut state.worker_connection_counts;
        let worker_index = (0..counts.len()).min_by_key(|&index| counts[index]).unwrap_or(0);
        counts[worker_index] += 1;
        let key = state.table.insert(None, MonotonicTime::now_precise());
        Some(ConnectionGuard { registry: self.clone(), key, worker_index })
    }

    /// Aborts a batch of connections that hold no slot.
    pub fn evict_connections(&self) {
        let candidates = self.state.lock().table.list_eviction_candidates();
        let batch_size = candidates.len() / EVICTION_BATCH_DIVISOR + 1;
        let get_evictable_since =
            |connection: &ConnectionRef| connection.as_ref()?.upgrade()?.get_evictable_since();
        let now = MonotonicTime::now_precise();
        let victims = select_eviction_victims(candidates, batch_size, now, get_evictable_since);
        abort_all(victims);
    }

    /// Closes every connection, including those that start later, after its active requests.
    pub fn drain_connections(&self) {
        let connections = {
            let mut state = self.state.lock();
            state.is_draining = true;
            state.table.list_connections()
        };
        for connection in connections.iter().flatten().filter_map(Weak::upgrade) {
            connection.drain();
        }
    }

    /// Closes every connection immediately.
    pub fn abort_connections(&self) {
        let connections = self.state.lock().table.list_connections();
        abort_all(connections);
    }

    /// Waits until every connection has closed.
    pub async fn wait_until_empty(&self) {
        loop {
            let entry_released = self.entry_released.notified();
            if self.state.lock().table.get_connection_count() == 0 {
                return;
            }
            entry_released.await;
        }
    }
}

fn abort_all(connections: Vec<ConnectionRef>) {
    for connection in connections.iter().flatten().filter_map(Weak::upgrade) {
        connection.abort();
    }
}

/// A connection's entry in the registry, which is removed on drop.
pub struct ConnectionGuard {
    registry: Arc<Registry>,
    key: usize,
    worker_index: usize,
}

impl ConnectionGuard {
    /// Returns the index of the worker that is to run the connection.
    pub fn get_worker_index(&self) -> usize {
        self.worker_index
    }

    /// Stores `connection` in the entry, so that it can be evicted and drained.
    pub fn register_connection(&self, connection: &Arc<impl RegisteredConnection + 'static>) {
        let mut state = self.registry.state.lock();
        let weak: Weak<dyn RegisteredConnection> = Arc::<_>::downgrade(connection) as _;
        state.table.set_connection(self.key, Some(weak));
        let is_draining = state.is_draining;
        drop(state);
        if is_draining {
            connection.drain();
        }
    }

    /// Attributes the connection to `client_key`. Returns `false` if that client already has
    /// `max_connections`, where 0 means no limit.
    pub fn try_assign_client(&self, client_key: BucketKey, max_connections: usize) -> bool {
        self.registry.state.lock().table.try_assign_client(self.key, client_key, max_connections)
    }

    /// Records that the connection uses `byte_count` bytes, and aborts connections, possibly this
    /// one, until the budgets hold.
    pub fn report_memory(&self, byte_count: usize) {
        let mut state = self.registry.state.lock();
        let max_total_bytes = state.max_memory_bytes;
        let victims =
            state.table.set_memory(self.key, byte_count, MAX_CLIENT_MEMORY_BYTES, max_total_bytes);
        if !victims.is_empty() {
            self.registry.has_shed_memory.store(true, Relaxed);
            drop(state);
            crate::telemetry::warn_once(
                "closing connections: a client's memory budget or max_buffer_bytes is exceeded",
            );
            abort_all(victims);
        }
    }

    /// Whether the connection must stop reading until shed connections have released their memory.
    /// That takes a scheduler pass, in which other connections could otherwise allocate as much.
    pub fn must_suspend_reads(&self) -> bool {
        if !self.registry.has_shed_memory.load(Relaxed) {
            return false;
        }
        let state = self.registry.state.lock();
        self.registry.has_shed_memory.store(state.table.has_shed_memory(), Relaxed);
        state.table.must_suspend_reads(self.key, MAX_CLIENT_MEMORY_BYTES, state.max_memory_bytes)
    }

    /// Whether the connection's client, or all clients together, use a large part of their budget.
    pub fn is_under_memory_pressure(&self) -> bool {
        let state = self.registry.state.lock();
        state.table.get_client_memory(self.key) > MEMORY_PRESSURE_BYTES
            || state.table.get_total_memory() > state.max_memory_bytes / 2
    }
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        let mut state = self.registry.state.lock();
        state.table.remove(self.key);
        state.worker_connection_counts[self.worker_index] -= 1;
        drop(state);
        self.registry.entry_released.notify_waiters();
    }
}
