//! The idle HTTP/1.1 connections of one worker, or of one authenticated client.

use std::sync::{Arc, Weak};
use std::task::{Context, Waker};
use std::time::Duration;

use parking_lot::Mutex;

use super::connection::{AuthState, Connection};
use crate::runtime::clock::MonotonicTime;
use crate::upstream::attempt::{AttemptOptions, PoolScope};
use crate::upstream::auth_scheme::Credentials;

/// Below the 5 s keep-alive timeout of Node.js and uvicorn, so that the gateway closes first and
/// no request races with the upstream's close.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(3);
const REAP_INTERVAL: Duration = Duration::from_secs(1);
/// The limit on the idle connections of a private pool, which have no idle timeout.
const MAX_PRIVATE_IDLE_CONNECTIONS: usize = 32;

pub struct Pool {
    scope: PoolScope,
    state: Mutex<PoolState>,
}

#[derive(Default)]
struct PoolState {
    /// Most recently released last.
    idle: Vec<IdleConnection>,
    is_reaper_running: bool,
}

struct IdleConnection {
    connection: Box<Connection>,
    released_at: MonotonicTime,
}

impl Pool {
    pub fn new(scope: PoolScope) -> Arc<Self> {
        Arc::new(Self { scope, state: Mutex::default() })
    }

    pub fn get_idle_count(&self) -> usize {
        self.state.lock().idle.len()
    }

    /// Removes and returns the idle connection that suits a request with `options` best.
    pub(super) fn take_connection(&self, options: AttemptOptions) -> Option<Box<Connection>> {
        let idle = &mut self.state.lock().idle;
        if self.scope == PoolScope::Shared || !options.is_multiplexed {
            return Some(idle.pop()?.connection);
        }
        let states: Vec<_> = idle.iter().map(|entry| entry.connection.get_auth_state()).collect();
        let index = select_private_connection(&states, options.credentials)?;
        Some(idle.remove(index).connection)
    }

    /// Returns a guard that releases `connection` to this pool.
    pub(super) fn wrap_connection(
        self: &Arc<Self>,
        connection: Box<Connection>,
    ) -> PooledConnection {
        PooledConnection { connection: Some(connection), pool: Arc::downgrade(self) }
    }

    fn release_connection(self: Arc<Self>, connection: Box<Connection>) {
        if self.scope == PoolScope::Shared && connection.is_address_stale() {
            return;
        }
        let mut state = self.state.lock();
        if self.scope == PoolScope::Private && state.idle.len() >= MAX_PRIVATE_IDLE_CONNECTIONS {
            state.idle.remove(0);
        }
        state.idle.push(IdleConnection { connection, released_at: MonotonicTime::now() });
        if !state.is_reaper_running {
            state.is_reaper_running = true;
            tokio::spawn(reap_idle_connections(Arc::downgrade(&self)));
        }
    }
}

/// Returns the index in `states` of the connection for a request with `credentials`. Concurrent
/// streams of an HTTP/2 client each need a connection, and one must not interrupt the handshake of
/// another. Challenges are assumed to be answered in the order in which they were issued.
fn select_private_connection(states: &[AuthState], credentials: Credentials) -> Option<usize> {
    let find_newest = |expected| states.iter().rposition(|&state| state == expected);
    let anonymous = find_newest(AuthState::Anonymous);
    let authenticated = find_newest(AuthState::Authenticated);
    match credentials {
        Credentials::Absent => authenticated.or(anonymous),
        Credentials::Initial => anonymous.or(authenticated),
        Credentials::Continuation => {
            let in_handshake = states.iter().position(|&state| state == AuthState::InHandshake);
            in_handshake.or(anonymous).or(authenticated)
        }
    }
}

/// Removes connections that have expired or that the upstream has closed, until `pool` is empty.
async fn reap_idle_connections(pool: Weak<Pool>) {
    loop {
        tokio::time::sleep(REAP_INTERVAL).await;
        let Some(pool) = pool.upgrade() else { return };
        let now = MonotonicTime::now();
        let mut state = pool.state.lock();
        state.idle.retain_mut(|IdleConnection { connection, released_at }| {
            if pool.scope == PoolScope::Shared && now >= *released_at + POOL_IDLE_TIMEOUT {
                return false;
            }
            connection.poll_driver(&mut Context::from_waker(Waker::noop()));
            connection.is_reusable()
        });
        if state.idle.is_empty() {
            state.is_reaper_running = false;
            return;
        }
    }
}

/// A checked-out connection. On drop it returns to its pool, if its exchange is complete.
pub struct PooledConnection {
    /// `None` only during drop.
    connection: Option<Box<Connection>>,
    pool: Weak<Pool>,
}

impl PooledConnection {
    /// See [`Connection::poll_driver`].
    pub fn poll_driver(&mut self, cx: &mut Context<'_>) {
        if let Some(connection) = &mut self.connection {
            connection.poll_driver(cx);
        }
    }

    pub fn set_pool(&mut self, pool: &Arc<Pool>) {
        self.pool = Arc::downgrade(pool);
    }
}

impl Drop for PooledConnection {
    fn drop(&mut self) {
        if let Some(mut connection) = self.connection.take()
            && connection.is_reusable()
            && let Some(pool) = self.pool.upgrade()
        {
            pool.release_connection(connection);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::AuthState::{Anonymous, Authenticated, InHandshake};
    use super::*;

    #[test]
    fn only_a_continuation_takes_a_connection_that_is_in_a_handshake() {
        let states = [InHandshake, InHandshake];
        assert_eq!(select_private_connection(&states, Credentials::Absent), None);
        assert_eq!(select_private_connection(&states, Credentials::Initial), None);
        assert_eq!(select_private_connection(&states, Credentials::Continuation), Some(0));
    }

    #[test]
    fn authenticated_connection_is_preferred_only_without_credentials() {
        let states = [Authenticated, Anonymous, InHandshake];
        assert_eq!(select_private_connection(&states, Credentials::Absent), Some(0));
        assert_eq!(select_private_connection(&states, Credentials::Initial), Some(1));
        assert_eq!(select_private_connection(&states, Credentials::Continuation), Some(2));
    }
}
