//! The accept loops, and the shutdown of their connections.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use super::descriptors::get_admin_connection_limit;
use super::handler::Handler;
use super::listener::Listener;
use super::registry::Registry;
use super::serve::{AcceptedSocket, serve_connection};
use crate::config::ListenerKind;
use crate::runtime::workers::Workers;

/// The delay after an `accept` error, such as `EMFILE`.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(20);
/// How long to wait for the tasks of aborted connections to end.
const ABORT_TIMEOUT: Duration = Duration::from_secs(1);
/// The index of the worker that runs the accept loops.
const ACCEPTING_WORKER: usize = 0;

/// The listeners, and the connections that they have accepted.
pub struct Acceptor {
    workers: Vec<Handle>,
    public_registry: Arc<Registry>,
    /// Separate, so that public connections can neither evict nor exclude admin connections.
    admin_registry: Arc<Registry>,
    accept_tasks: JoinSet<()>,
}

impl Acceptor {
    pub fn new(workers: &Workers) -> Self {
        let workers = workers.get_handles();
        Self {
            public_registry: Arc::new(Registry::new(workers.len())),
            admin_registry: Arc::new(Registry::new(workers.len())),
            workers,
            accept_tasks: JoinSet::new(),
        }
    }

    /// Starts accepting connections on `listener`, whose requests go to `handler`.
    pub fn serve(&mut self, listener: Listener, handler: impl Handler) -> io::Result<()> {
        let worker = &self.workers[ACCEPTING_WORKER];
        let _runtime_guard = worker.enter();
        let registry = match listener.kind {
            ListenerKind::Admin => self.admin_registry.clone(),
            _ => self.public_registry.clone(),
        };
        let socket = TcpListener::from_std(listener.socket.into())?;
        let workers = self.workers.clone();
        let accept_loop = run_accept_loop(socket, listener.kind, registry, workers, handler);
        self.accept_tasks.spawn_on(accept_loop, worker);
        Ok(())
    }

    /// Closes the listeners, and waits for the active requests and tunnels to end.
    pub async fn drain(&mut self) {
        self.accept_tasks.shutdown().await;
        self.public_registry.drain_connections();
        self.admin_registry.drain_connections();
        self.wait_until_closed().await;
    }

    /// Closes the remaining connections, and waits until their requests are logged and cancelled.
    pub async fn abort_connections(&self) {
        self.public_registry.abort_connections();
        self.admin_registry.abort_connections();
        let _ = tokio::time::timeout(ABORT_TIMEOUT, self.wait_until_closed()).await;
    }

    async fn wait_until_closed(&self) {
        self.public_registry.wait_until_empty().await;
        self.admin_registry.wait_until_empty().await;
    }
}

/// Accepts connections on `socket`, and runs each on the one of `workers` that has the fewest.
async fn run_accept_loop(
    socket: TcpListener,
    listener_kind: ListenerKind,
    registry: Arc<Registry>,
    workers: Vec<Handle>,
    handler: impl Handler,
) {
    let mut is_failing = false;
    loop {
        let (stream, address) = match socket.accept().await {
            Ok(accepted) => accepted,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
            Err(error) => {
                if !is_failing {
                    tracing::warn!("cannot accept connections, retrying: {error}");
                }
                is_failing = true;
                registry.evict_connections();
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            }
        };
        is_failing = false;
        let config = handler.get_connection_config();
        let max_connections = match listener_kind {
            ListenerKind::Admin => get_admin_connection_limit(),
            _ => config.max_connections,
        };
        let guard = registry.reserve_entry(max_connections, config.max_memory_bytes).await;
        let worker_index = guard.get_worker_index();
        let socket = match worker_index {
            ACCEPTING_WORKER => AcceptedSocket::Local(stream),
            _ => AcceptedSocket::Transferred(stream.into_std()),
        };
        let ip = address.ip().to_canonical();
        let connection = serve_connection(socket, ip, listener_kind, guard, handler.clone());
        workers[worker_index].spawn(connection);
    }
}
