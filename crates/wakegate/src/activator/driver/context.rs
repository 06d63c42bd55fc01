//! What a driver may access.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arc_swap::ArcSwap;
use tokio_util::sync::CancellationToken;

use super::backend_registry::BackendRegistry;
use crate::activator::process::{RecentOutput, SpawnOptions};
use crate::activator::readiness::{self, ProbeFailure};
use crate::config::{self, UpstreamAddress};
use crate::store::{Lease, Store};
use crate::upstream::Upstream;

/// The resources that the drivers of all functions share.
pub struct DriverResources {
    pub store: Option<Arc<Store>>,
    pub backends: BackendRegistry,
    /// Cancelled when the gateway begins to stop its instances.
    pub shutdown: CancellationToken,
}

/// A driver's view of its function. It gives no access to the scheduler.
pub struct DriverContext {
    pub function_name: Arc<str>,
    /// A reload replaces it, but never with a config that needs a different instance.
    pub config: ArcSwap<config::Function>,
    pub resources: Arc<DriverResources>,
    pub recent_output: Arc<RecentOutput>,
    /// Whether the address has responded with 502 or 503 while the function was not awake. An
    /// open connection then does not show that the backend is running.
    pub is_behind_proxy: AtomicBool,
}

impl DriverContext {
    /// The function's current config.
    pub fn load_config(&self) -> Arc<config::Function> {
        self.config.load_full()
    }

    pub fn build_spawn_options(&self) -> SpawnOptions {
        SpawnOptions {
            function_name: self.function_name.clone(),
            recent_output: self.recent_output.clone(),
            config: self.load_config(),
        }
    }

    /// Creates a client for probes of the backend at `address`.
    pub fn create_probe_upstream(&self, address: &UpstreamAddress) -> Arc<Upstream> {
        Upstream::new(address.clone(), &self.load_config(), 1)
    }

    /// Sends one readiness probe to the backend at `address`.
    pub async fn is_backend_ready(&self, address: &UpstreamAddress) -> bool {
        let upstream = self.create_probe_upstream(address);
        let result = readiness::probe_once(&upstream, &self.load_config()).await;
        if matches!(result, Err(ProbeFailure::Status(status)) if readiness::is_proxy_error(status))
        {
            self.record_proxy_response();
        }
        result.is_ok()
    }

    /// Records a 502 or 503 from the address of a backend that is not known to be running.
    pub fn record_proxy_response(&self) {
        self.is_behind_proxy.store(true, Relaxed);
    }

    /// Whether a backend runs at `address`. Sends a request only if `is_behind_proxy` is set.
    pub async fn detect_backend(&self, address: &UpstreamAddress) -> bool {
        if !readiness::is_listening(&self.create_probe_upstream(address)).await {
            self.is_behind_proxy.store(false, Relaxed);
            return false;
        }
        !self.is_behind_proxy.load(Relaxed) || self.is_backend_ready(address).await
    }

    /// Whether another function or node may be responsible for what listens at the function's
    /// address. If each adopted the other's backend, they would keep it running indefinitely.
    pub async fn is_backend_claimed(&self) -> bool {
        if self.resources.backends.is_backend_claimed(&self.load_config()) {
            return true;
        }
        match (&self.resources.store, self.create_lease()) {
            (Some(store), Some(lease)) => !store.is_healthy() || lease.has_other_holders().await,
            _ => false,
        }
    }

    /// Creates a lease on the function's backend, without acquiring it. `None` without `[store]`.
    pub fn create_lease(&self) -> Option<Lease> {
        let store = self.resources.store.clone()?;
        Some(Lease::new(store, self.resources.backends.identify_backend(&self.load_config())))
    }
}
