//! Caches whether another node uses a function, so that a flood of `wake-budget` refusals does
//! not become a flood of store queries.

use std::time::{Duration, Instant};

use tokio::sync::Mutex;

use super::driver::DriverContext;
use crate::config::Backend;

const CACHE_TTL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct LeaseCache {
    /// Locked during a query, so that concurrent callers share it.
    entry: Mutex<Option<CacheEntry>>,
}

#[derive(Clone, Copy)]
struct CacheEntry {
    is_leased: bool,
    expires_at: Instant,
}

impl LeaseCache {
    /// Whether a node holds a lease on the backend of `context`. False if the store is down or
    /// not configured. Sends nothing to the backend.
    pub async fn is_backend_leased(&self, context: &DriverContext) -> bool {
        if context.resources.store.is_none()
            || !matches!(context.config.load().get_backend(), Backend::StartStop { .. })
        {
            return false;
        }
        let mut entry = self.entry.lock().await;
        if let Some(cached) = *entry
            && Instant::now() < cached.expires_at
        {
            return cached.is_leased;
        }
        // Set before the query, so that cancelled callers cannot bypass the TTL.
        *entry = Some(CacheEntry::new(false));
        let Some(lease) = context.create_lease() else { return false };
        let is_leased = lease.has_other_holders().await;
        *entry = Some(CacheEntry::new(is_leased));
        is_leased
    }

    /// Records that the backend could not be adopted, whatever its leases say.
    pub async fn record_not_running(&self) {
        *self.entry.lock().await = Some(CacheEntry::new(false));
    }
}

impl CacheEntry {
    fn new(is_leased: bool) -> Self {
        Self { is_leased, expires_at: Instant::now() + CACHE_TTL }
    }
}
