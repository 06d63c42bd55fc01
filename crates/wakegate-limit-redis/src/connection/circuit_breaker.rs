//! A circuit breaker, so that a failed or unresponsive store does not delay every request.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use tokio::sync::Notify;
use tokio::time::Instant;

/// The number of consecutive timeouts that opens the circuit. Any other error opens it immediately.
const TIMEOUT_THRESHOLD: u32 = 3;

/// Provides connections of type `C` while the circuit is closed, and none while it is open.
pub struct CircuitBreaker<C> {
    address: String,
    /// `None` while the circuit is open.
    pool: ArcSwapOption<ConnectionPool<C>>,
    opened: Notify,
}

/// The connections of one period in which the circuit is closed. Failures are recorded against a
/// pool, so that a late one cannot open the circuit after a reconnection.
pub struct ConnectionPool<C> {
    /// One per worker, and never empty.
    pub connections: Vec<C>,
    consecutive_timeouts: AtomicU32,
    /// The end of the last outage, or `None` if there has been none.
    recovered_at: Option<Instant>,
}

impl<C> ConnectionPool<C> {
    /// Resets the count of consecutive timeouts.
    pub fn record_success(&self) {
        // Loading first keeps the cache line shared between the workers.
        if self.consecutive_timeouts.load(Relaxed) > 0 {
            self.consecutive_timeouts.store(0, Relaxed);
        }
    }
}

impl<C> CircuitBreaker<C> {
    /// Creates an open circuit for the store at `address`, which is logged.
    pub fn new(address: String) -> Self {
        Self { address, pool: ArcSwapOption::empty(), opened: Notify::new() }
    }

    pub fn get_address(&self) -> &str {
        &self.address
    }

    /// Returns the current pool, or `None` if the circuit is open.
    pub fn get_pool(&self) -> Option<Arc<ConnectionPool<C>>> {
        self.pool.load_full()
    }

    pub fn is_closed(&self) -> bool {
        self.pool.load().is_some()
    }

    /// Returns the time since the last outage ended, `Duration::MAX` if there has been none, or
    /// `None` if the circuit is open.
    pub fn get_closed_duration(&self) -> Option<Duration> {
        let recovered_at = self.pool.load().as_ref()?.recovered_at;
        Some(recovered_at.map_or(Duration::MAX, |instant| instant.elapsed()))
    }

    /// Counts an operation on `pool` that exceeded `timeout`, and opens the circuit at the threshold.
    pub fn record_timeout(&self, pool: &Arc<ConnectionPool<C>>, timeout: Duration) {
        let timeout_count = pool.consecutive_timeouts.fetch_add(1, Relaxed) + 1;
        if timeout_count >= TIMEOUT_THRESHOLD {
            let reason =
                format!("{timeout_count} consecutive operations exceeded timeout={timeout:?}");
            self.open_circuit(pool, reason);
        }
    }

    /// Drops `pool` and logs `reason`, unless `pool` is no longer the current one.
    pub fn open_circuit(&self, pool: &Arc<ConnectionPool<C>>, reason: impl Display) {
        let previous = self.pool.compare_and_swap(pool, None);
        if previous.as_ref().is_some_and(|previous| Arc::ptr_eq(previous, pool)) {
            self.log_outage(reason);
            self.opened.notify_one();
        }
    }

    /// Logs that the store is unavailable because of `reason`.
    pub fn log_outage(&self, reason: impl Display) {
        tracing::warn!(store = self.address, "the store is down: {reason}");
    }

    /// Publishes `connections` as the current pool. `is_recovery` is set if they replace others.
    pub fn close_circuit(&self, connections: Vec<C>, is_recovery: bool) {
        let recovered_at = is_recovery.then(Instant::now);
        let pool =
            ConnectionPool { connections, consecutive_timeouts: AtomicU32::new(0), recovered_at };
        self.pool.store(Some(Arc::new(pool)));
    }

    /// Waits until the circuit is open. Only one task may wait.
    pub async fn wait_until_open(&self) {
        while self.is_closed() {
            self.opened.notified().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn build_closed_breaker(is_recovery: bool) -> CircuitBreaker<()> {
        let breaker = CircuitBreaker::new("store.test".into());
        breaker.close_circuit(vec![()], is_recovery);
        breaker
    }

    fn record_timeouts(breaker: &CircuitBreaker<()>, count: u32) {
        for _ in 0..count {
            breaker.record_timeout(&breaker.get_pool().unwrap(), Duration::from_millis(50));
        }
    }

    #[test]
    fn third_consecutive_timeout_opens_the_circuit() {
        let breaker = build_closed_breaker(false);
        record_timeouts(&breaker, 2);
        assert!(breaker.is_closed());
        record_timeouts(&breaker, 1);
        assert!(!breaker.is_closed());
    }

    #[test]
    fn success_resets_the_timeout_count() {
        let breaker = build_closed_breaker(false);
        record_timeouts(&breaker, 2);
        breaker.get_pool().unwrap().record_success();
        record_timeouts(&breaker, 2);
        assert!(breaker.is_closed());
    }

    #[test]
    fn recovery_resets_the_timeout_count() {
        let breaker = build_closed_breaker(false);
        record_timeouts(&breaker, 3);
        breaker.close_circuit(vec![()], true);
        record_timeouts(&breaker, 2);
        assert!(breaker.is_closed());
    }

    #[test]
    fn open_circuit_has_no_connection() {
        let breaker = build_closed_breaker(false);
        breaker.open_circuit(&breaker.get_pool().unwrap(), "connection reset");
        assert!(breaker.get_pool().is_none());
    }

    #[test]
    fn failure_of_a_replaced_pool_leaves_the_circuit_closed() {
        let breaker = build_closed_breaker(false);
        let replaced_pool = breaker.get_pool().unwrap();
        breaker.close_circuit(vec![()], true);
        breaker.open_circuit(&replaced_pool, "connection reset");
        assert!(breaker.is_closed());
    }

    #[test]
    fn waiter_completes_when_the_circuit_opens() {
        let breaker = build_closed_breaker(false);
        let mut waiter = std::pin::pin!(breaker.wait_until_open());
        assert!(waiter.as_mut().now_or_never().is_none());
        breaker.open_circuit(&breaker.get_pool().unwrap(), "connection reset");
        assert!(waiter.now_or_never().is_some());
    }

    #[test]
    fn closed_duration_is_unbounded_before_the_first_outage() {
        assert_eq!(build_closed_breaker(false).get_closed_duration(), Some(Duration::MAX));
    }

    #[tokio::test(start_paused = true)]
    async fn closed_duration_starts_at_the_recovery() {
        let breaker = build_closed_breaker(true);
        tokio::time::advance(Duration::from_secs(2)).await;
        assert_eq!(breaker.get_closed_duration(), Some(Duration::from_secs(2)));
    }
}
