//! Name resolution, and detection of DNS changes while connections stay open.

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::error::ConnectError;

/// `getaddrinfo` reports no TTL, so a name is resolved again at this interval.
const REFRESH_INTERVAL: Duration = Duration::from_secs(5);

/// A blocking function from a host and a port to addresses.
type LookupFunction = Arc<dyn Fn(&str, u16) -> io::Result<Vec<SocketAddr>> + Send + Sync>;
/// A task that finishes when its address is removed from DNS.
type WatchTask = AbortOnDropHandle<()>;

/// Resolves the host of one upstream.
pub struct Resolver {
    lookup: LookupFunction,
    /// The connections to one address share a task.
    watch_tasks: Mutex<HashMap<SocketAddr, Weak<WatchTask>>>,
}

/// Reports whether a host still resolves to a connection's peer. The default is never stale.
#[derive(Default)]
pub struct AddressWatch {
    task: Option<Arc<WatchTask>>,
}

impl AddressWatch {
    /// Whether the connection must take no further request.
    pub fn is_stale(&self) -> bool {
        self.task.as_ref().is_some_and(|task| task.is_finished())
    }
}

impl Resolver {
    /// A resolver that uses `getaddrinfo`.
    pub fn from_system() -> Self {
        Self::new(Arc::new(|host, port| Ok((host, port).to_socket_addrs()?.collect())))
    }

    fn new(lookup: LookupFunction) -> Self {
        Self { lookup, watch_tasks: Mutex::default() }
    }

    /// Returns the addresses of `host`, most preferred first.
    pub async fn resolve_host(
        &self,
        host: &str,
        port: u16,
    ) -> Result<Vec<SocketAddr>, ConnectError> {
        run_lookup(self.lookup.clone(), host.into(), port)
            .await
            .map_err(|error| ConnectError::Resolve { host: host.into(), source: error.into() })
    }

    /// Returns a watch that becomes stale when `host` resolves to a list without `address`.
    pub fn watch_address(&self, host: &str, address: SocketAddr) -> AddressWatch {
        let mut tasks = self.watch_tasks.lock();
        tasks.retain(|_, task| task.upgrade().is_some_and(|task| !task.is_finished()));
        let task = tasks.get(&address).and_then(Weak::upgrade).unwrap_or_else(|| {
            let future = wait_until_removed(self.lookup.clone(), host.into(), address);
            Arc::new(AbortOnDropHandle::new(tokio::spawn(future)))
        });
        tasks.insert(address, Arc::downgrade(&task));
        AddressWatch { task: Some(task) }
    }
}

async fn run_lookup(
    lookup: LookupFunction,
    host: String,
    port: u16,
) -> io::Result<Vec<SocketAddr>> {
    tokio::task::spawn_blocking(move || lookup(&host, port)).await?
}

async fn wait_until_removed(lookup: LookupFunction, host: String, address: SocketAddr) {
    loop {
        tokio::time::sleep(REFRESH_INTERVAL).await;
        // A failed lookup changes nothing, so that open connections outlast a DNS outage.
        if let Ok(addresses) = run_lookup(lookup.clone(), host.clone(), address.port()).await
            && addresses.iter().all(|listed| listed.ip() != address.ip())
        {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: ([u8; 4], u16) = ([127, 0, 0, 1], 80);
    const SECOND: ([u8; 4], u16) = ([127, 0, 0, 2], 80);

    /// A resolver whose lookups return `records`, or fail if that is `None`.
    fn build_resolver(records: Option<Vec<SocketAddr>>) -> Resolver {
        Resolver::new(Arc::new(move |_, _| records.clone().ok_or(io::Error::other("no such host"))))
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_removed_address_becomes_stale() {
        let resolver = build_resolver(Some(vec![SECOND.into()]));
        let removed = resolver.watch_address("app.test", FIRST.into());
        let listed = resolver.watch_address("app.test", SECOND.into());
        assert!(!removed.is_stale());
        tokio::time::sleep(2 * REFRESH_INTERVAL).await;
        assert!(removed.is_stale());
        assert!(!listed.is_stale());
        assert!(!resolver.watch_address("app.test", FIRST.into()).is_stale());
    }

    #[tokio::test(start_paused = true)]
    async fn lookup_failure_keeps_connections_and_reports_no_listener() {
        let resolver = build_resolver(None);
        let watch = resolver.watch_address("app.test", FIRST.into());
        tokio::time::sleep(2 * REFRESH_INTERVAL).await;
        assert!(!watch.is_stale());
        let error = resolver.resolve_host("app.test", 80).await.expect_err("lookup fails");
        assert!(error.is_not_listening());
    }
}
