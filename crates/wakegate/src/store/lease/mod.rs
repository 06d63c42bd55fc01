//! Distributed leases on `start`/`stop` backends, so that no node stops one that another is using.
//!
//! Any number of nodes can hold a lease on a backend. One at a time holds its lock, which
//! serializes the `start` and `stop` commands. `lease.lua` implements each operation atomically.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::Script;
use tokio::time::sleep;
use wakegate_limit::Refusal;

use super::client::Store;

static LEASE_SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lease.lua")));

/// The time after its last renewal at which a lease or a lock expires.
const LEASE_TTL: Duration = Duration::from_secs(10);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
/// No backend is stopped for this long after an outage, so that every live node can renew first.
const RECOVERY_GRACE_PERIOD: Duration = Duration::from_secs(3);
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(25);
/// The timeout of a lease operation, unless `store.timeout` is longer.
const LEASE_SCRIPT_TIMEOUT: Duration = Duration::from_secs(1);

/// This node's lease on one backend, from one wake to the following stop.
pub struct Lease {
    store: Arc<Store>,
    backend: BackendIdentity,
    /// A random id: the member in the lease sets, and the value of the lock keys.
    holder_id: String,
}

/// The values from which every node derives the Redis keys of a backend.
pub struct BackendIdentity {
    /// The hash of `start`, `env` and `dir`.
    pub launch_hash: u128,
    /// The hash of the upstream URL.
    pub upstream_hash: u128,
    pub function_name: String,
    /// Returns whether a reload has assigned `function_name` to another backend. The leases under
    /// that name then do not count.
    pub is_name_reassigned: Box<dyn Fn() -> bool + Send + Sync>,
}

/// The result of [`Lease::release_lease`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReleaseOutcome {
    /// No lease remains, and this node has acquired the lock. The caller must run `stop`.
    MustStop,
    /// Another node holds a lease or the lock.
    InUse,
    /// Another node has stopped the backend.
    AlreadyStopped,
    /// The store is unavailable or may have lost leases, so `stop` must not run.
    Unknown,
}

impl Lease {
    /// Creates a lease on `backend` that is not yet acquired.
    pub fn new(store: Arc<Store>, backend: BackendIdentity) -> Self {
        Self { store, backend, holder_id: format!("{:016x}", RandomState::new().hash_one(0)) }
    }

    /// Waits until no other node holds the lock, then acquires the lease and the lock.
    /// If the store is unavailable, returns the result of `on_failure`.
    pub async fn acquire_lease(&self) -> Result<(), Refusal> {
        loop {
            match self.run_script("acquire-lease").await.as_deref() {
                Some("busy") => sleep(LOCK_RETRY_INTERVAL).await,
                Some(_) => return Ok(()),
                None => return self.store.redis.get_buckets().apply_failure_mode(),
            }
        }
    }

    /// Renews the lease, and the lock if this node holds it, until the future is dropped.
    pub async fn renew_lease(&self) -> Infallible {
        self.run_periodically("renew-lease").await
    }

    /// Renews only the lock, until the future is dropped.
    pub async fn renew_lock(&self) -> Infallible {
        self.run_periodically("renew-lock").await
    }

    /// Releases the lock if this node holds it.
    pub async fn release_lock(&self) {
        self.run_script("release-lock").await;
    }

    /// Releases the lease and the lock of a backend that this node did not start.
    pub async fn cancel_lease(&self) {
        self.run_script("cancel-lease").await;
    }

    /// Returns whether another holder has a lease on the backend, or `false` if the store is
    /// unavailable.
    pub async fn has_other_holders(&self) -> bool {
        self.run_script("query-holders").await.as_deref() == Some("busy")
    }

    /// Releases the lease, unless the result is [`ReleaseOutcome::Unknown`].
    pub async fn release_lease(&self) -> ReleaseOutcome {
        self.try_begin_stop("release-lease").await
    }

    /// After [`ReleaseOutcome::InUse`], polls until another node stops the backend or all other
    /// leases expire. Returns `true` in the second case: this node has the lock and must run `stop`.
    pub async fn wait_for_other_holders(&self) -> bool {
        loop {
            sleep(RENEWAL_INTERVAL).await;
            match self.try_begin_stop("try-begin-stop").await {
                ReleaseOutcome::MustStop => return true,
                ReleaseOutcome::AlreadyStopped => return false,
                ReleaseOutcome::InUse | ReleaseOutcome::Unknown => {}
            }
        }
    }

    /// Runs `operation`, which acquires the lock if no lease remains.
    async fn try_begin_stop(&self, operation: &str) -> ReleaseOutcome {
        let healthy_duration = self.store.redis.get_client().get_healthy_duration();
        if healthy_duration.is_none_or(|duration| duration < RECOVERY_GRACE_PERIOD) {
            return ReleaseOutcome::Unknown;
        }
        match self.run_script(operation).await.as_deref() {
            Some("ok") => ReleaseOutcome::MustStop,
            Some("busy") => ReleaseOutcome::InUse,
            Some("stopped") => ReleaseOutcome::AlreadyStopped,
            _ => ReleaseOutcome::Unknown,
        }
    }

    async fn run_periodically(&self, operation: &str) -> Infallible {
        loop {
            self.run_script(operation).await;
            sleep(RENEWAL_INTERVAL).await;
        }
    }

    /// Runs `operation` of `lease.lua`. Returns its reply, or `None` if the store is unavailable.
    async fn run_script(&self, operation: &str) -> Option<String> {
        let mut invocation = LEASE_SCRIPT.prepare_invoke();
        invocation
            .key(&self.backend.build_keys(self.store.get_key_prefix()))
            .arg(operation)
            .arg(&self.holder_id)
            .arg(LEASE_TTL.as_millis() as u64)
            .arg((self.backend.is_name_reassigned)());
        self.store.invoke_script(&invocation, LEASE_SCRIPT_TIMEOUT).await
    }
}

impl BackendIdentity {
    /// Builds the `KEYS` of `lease.lua`. Format `v1` calls the lock `turn`.
    fn build_keys(&self, key_prefix: &str) -> [String; 5] {
        let Self { launch_hash, upstream_hash, function_name, .. } = self;
        [
            format!("{key_prefix}:leases:@{launch_hash:032x}"),
            format!("{key_prefix}:turn:@{launch_hash:032x}"),
            format!("{key_prefix}:leases:{function_name}"),
            format!("{key_prefix}:turn:{function_name}"),
            format!("{key_prefix}:running:{function_name}:{upstream_hash:032x}"),
        ]
    }
}
