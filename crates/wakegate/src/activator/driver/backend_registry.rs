//! Reference counts for `start`/`stop` backends.
//!
//! Several functions of one node can use the same backend, by design or because a reload has
//! renamed a function. Only the last one to release it runs `stop`.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

use crate::admission::rate_limit::hash_stable_key;
use crate::config::{self, Backend, LaunchSpec, UpstreamAddress};
use crate::store::BackendIdentity;

#[derive(Default)]
pub struct BackendRegistry {
    /// Each reference is a read lock, and `stop` runs under the write lock.
    locks: Mutex<BTreeMap<Option<LaunchSpec>, Weak<RwLock<()>>>>,
    /// The backend of each `start`/`stop` function in the latest config.
    backends_by_function: Arc<Mutex<BTreeMap<String, BackendSpec>>>,
}

/// How a backend is started, and where it listens.
#[derive(Clone)]
struct BackendSpec {
    launch: Option<LaunchSpec>,
    address: Option<UpstreamAddress>,
}

/// One instance's reference to a backend. While it exists, this node does not run `stop`.
pub struct BackendRef {
    guard: OwnedRwLockReadGuard<()>,
}

impl BackendRegistry {
    /// Records the backends of `functions`, the functions of a new config.
    pub fn update_functions(&self, functions: &[config::Function]) {
        *self.backends_by_function.lock() = functions
            .iter()
            .filter(|function| matches!(function.get_backend(), Backend::StartStop { .. }))
            .map(|function| (function.get_id(), BackendSpec::from(function)))
            .collect();
    }

    /// The identity in the store of the backend of `function`. A shared backend has the
    /// alphabetically first name of its functions.
    pub(super) fn identify_backend(&self, function: &config::Function) -> BackendIdentity {
        let own_spec = BackendSpec::from(function);
        let backends_by_function = self.backends_by_function.clone();
        let first_entry = backends_by_function
            .lock()
            .iter()
            .find(|(_, spec)| spec.launch == own_spec.launch)
            .map(|(name, spec)| (name.clone(), spec.clone()));
        let (name, spec) = first_entry.unwrap_or((function.get_id(), own_spec));
        // These hashes are part of the Redis keys, so their input must not change.
        let launch_json = serde_json::json!([
            function.get_backend().get_start_argv(),
            function.env.expose(),
            function.dir.to_string_lossy()
        ]);
        let address = spec.address.as_ref().map(UpstreamAddress::to_string).unwrap_or_default();
        BackendIdentity {
            launch_hash: hash_stable_key("launch", launch_json.to_string().as_bytes()).to_bits(),
            upstream_hash: hash_stable_key("upstream", address.as_bytes()).to_bits(),
            function_name: name.clone(),
            is_name_reassigned: Box::new(move || {
                backends_by_function.lock().get(&name).is_some_and(|current| {
                    current.launch != spec.launch && current.address != spec.address
                })
            }),
        }
    }

    /// Whether an instance references the backend of `function`, or a function with a different
    /// backend has the same address.
    pub(super) fn is_backend_claimed(&self, function: &config::Function) -> bool {
        let own_spec = BackendSpec::from(function);
        if self.locks.lock().get(&own_spec.launch).is_some_and(|lock| lock.strong_count() > 0) {
            return true;
        }
        let backends_by_function = self.backends_by_function.lock();
        let mut specs = backends_by_function.values();
        specs.any(|spec| spec.address == own_spec.address && spec.launch != own_spec.launch)
    }

    /// References the backend of `function`, after any `stop` in progress has finished.
    pub(super) async fn acquire_backend(&self, function: &config::Function) -> BackendRef {
        let lock = {
            let mut locks = self.locks.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let entry = locks.entry(function.get_launch_spec()).or_default();
            let lock = entry.upgrade().unwrap_or_default();
            *entry = Arc::downgrade(&lock);
            lock
        };
        BackendRef { guard: lock.read_owned().await }
    }
}

impl From<&config::Function> for BackendSpec {
    fn from(function: &config::Function) -> Self {
        let address = function.get_backend().get_upstream().cloned();
        Self { launch: function.get_launch_spec(), address }
    }
}

impl BackendRef {
    /// Releases the reference. If it was the last, returns a guard that blocks new references.
    pub fn try_into_exclusive(self) -> Option<OwnedRwLockWriteGuard<()>> {
        let lock = OwnedRwLockReadGuard::rwlock(&self.guard).clone();
        drop(self);
        lock.try_write_owned().ok()
    }
}
