//! Divides the process's file descriptor limit.
//!
//! A tunnel and a proxied HTTP/1 request each need an upstream socket in addition to the downstream
//! connection. Connections, slots and tunnels are limited so that this socket can always be opened.

use std::sync::LazyLock;

use crate::runtime::descriptor_limit::raise_descriptor_limit;

/// For the standard streams, listeners, log files and signal handling.
const PROCESS_DESCRIPTOR_COUNT: u32 = 24;
/// For a worker's poller, waker and store connection.
const WORKER_DESCRIPTOR_COUNT: u32 = 4;
const MIN_ADMIN_CONNECTIONS: u32 = 8;
/// Keeps each derived limit above 0, which would mean no limit.
const MIN_SOCKET_COUNT: u32 = 12;

static BUDGET: LazyLock<DescriptorBudget> = LazyLock::new(|| {
    let core_count = std::thread::available_parallelism().map_or(1, usize::from);
    DescriptorBudget::new(raise_descriptor_limit(), core_count as u32)
});

/// Returns the effective `max_tunnels`: `configured`, capped by the descriptor limit.
pub fn get_tunnel_limit(configured: u32) -> u32 {
    BUDGET.get_tunnel_limit(configured)
}

/// Returns the effective `limits.max_in_flight`: `configured`, capped by the descriptor limit.
pub fn get_slot_limit(configured: u32) -> u32 {
    BUDGET.get_slot_limit(configured)
}

/// Returns the connection limit that leaves an upstream socket for each slot and tunnel.
pub fn get_connection_limit(max_in_flight: u32, max_tunnels: u32) -> usize {
    BUDGET.get_connection_limit(max_in_flight, max_tunnels) as usize
}

/// Returns the number of connections that are reserved for the admin listener.
pub fn get_admin_connection_limit() -> usize {
    BUDGET.admin_connection_count as usize
}

struct DescriptorBudget {
    admin_connection_count: u32,
    /// The descriptors that downstream connections and their upstream sockets share.
    socket_count: u32,
}

impl DescriptorBudget {
    fn new(descriptor_limit: u32, worker_count: u32) -> Self {
        let admin_connection_count = MIN_ADMIN_CONNECTIONS.max(descriptor_limit / 64);
        // Child processes, probes, internal calls and idle upstream connections.
        let auxiliary_count = descriptor_limit / 16;
        let reserved_count = PROCESS_DESCRIPTOR_COUNT
            + (worker_count * WORKER_DESCRIPTOR_COUNT).min(descriptor_limit / 16)
            + admin_connection_count
            + auxiliary_count;
        let socket_count = descriptor_limit.saturating_sub(reserved_count).max(MIN_SOCKET_COUNT);
        Self { admin_connection_count, socket_count }
    }

    // At two descriptors each, tunnels take a third and slots three fifths of `socket_count`. The
    // remaining connections hold neither, so one can always be evicted for a new visitor.
    fn get_tunnel_limit(&self, configured: u32) -> u32 {
        cap_limit(configured, self.socket_count / 6)
    }

    fn get_slot_limit(&self, configured: u32) -> u32 {
        cap_limit(configured, self.socket_count * 3 / 10)
    }

    fn get_connection_limit(&self, max_in_flight: u32, max_tunnels: u32) -> u32 {
        self.socket_count - self.get_slot_limit(max_in_flight) - self.get_tunnel_limit(max_tunnels)
    }
}

/// Returns the lower of `configured`, where 0 means no limit, and `maximum`.
fn cap_limit(configured: u32, maximum: u32) -> u32 {
    if configured == 0 { maximum } else { configured.min(maximum) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_slots_fit_in_4096_descriptors_with_any_worker_count() {
        for worker_count in [1, 2, 64, 1024] {
            assert_eq!(DescriptorBudget::new(4096, worker_count).get_slot_limit(1024), 1024);
        }
    }

    #[test]
    fn full_slots_and_tunnels_leave_a_connection_and_stay_within_the_limit() {
        for descriptor_limit in [64, 128, 256, 1024, 4096, 65_536, 1 << 20] {
            let budget = DescriptorBudget::new(descriptor_limit, 2);
            for (max_in_flight, max_tunnels) in [(1024, 10_000), (0, 0), (1, 1), (u32::MAX, 5)] {
                let upstream_count =
                    budget.get_slot_limit(max_in_flight) + budget.get_tunnel_limit(max_tunnels);
                let connection_count = budget.get_connection_limit(max_in_flight, max_tunnels);
                assert!(connection_count > upstream_count);
                let total = connection_count + upstream_count + budget.admin_connection_count;
                assert!(total + PROCESS_DESCRIPTOR_COUNT <= descriptor_limit);
            }
        }
    }
}
