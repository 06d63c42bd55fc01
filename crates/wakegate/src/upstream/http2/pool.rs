//! The HTTP/2 connections of one worker, or of one authenticated client.

use std::io;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::connection::{Connection, StreamPermit};
use crate::upstream::attempt::{AttemptOptions, PoolScope};
use crate::upstream::buffer_size::BufferSize;
use crate::upstream::connect::{ConnectError, Connector};

/// `None` while a connection attempt is in progress.
type ConnectOutcome = Option<Result<Arc<Connection>, ConnectError>>;

pub struct Pool {
    scope: PoolScope,
    state: Mutex<PoolState>,
}

#[derive(Default)]
struct PoolState {
    /// Oldest first. Requests fill them in this order, so surplus connections become idle.
    connections: Vec<Arc<Connection>>,
    /// The attempts in progress: at most one for each buffer size.
    pending_connects: Vec<(BufferSize, watch::Sender<ConnectOutcome>)>,
}

impl Pool {
    pub fn new(scope: PoolScope) -> Arc<Self> {
        Arc::new(Self { scope, state: Mutex::default() })
    }

    pub fn get_connection_count(&self) -> usize {
        self.state.lock().connections.len()
    }

    /// Reserves a stream, and returns whether its connection was open before this call. Callers
    /// that need a new connection at the same time share one attempt and its error.
    pub(super) async fn acquire_stream(
        self: &Arc<Self>,
        connector: &Arc<Connector>,
        options: AttemptOptions,
    ) -> Result<(StreamPermit, bool), ConnectError> {
        // Authentication state is in the connection, so a private pool uses a single size.
        let buffer_size = match self.scope {
            PoolScope::Shared => options.buffer_size,
            PoolScope::Private => BufferSize::Small,
        };
        loop {
            if options.may_reuse
                && let Some(permit) = self.try_acquire_stream(buffer_size)
            {
                return Ok((permit, true));
            }
            let mut receiver = self.subscribe_to_connect(connector, buffer_size);
            let outcome =
                receiver.wait_for(Option::is_some).await.ok().and_then(|outcome| outcome.clone());
            let connection =
                outcome.ok_or_else(|| io::Error::other("connect task was cancelled"))??;
            // Otherwise, other callers have taken all of its streams.
            if let Some(permit) = connection.try_acquire_stream() {
                return Ok((permit, false));
            }
        }
    }

    fn try_acquire_stream(&self, buffer_size: BufferSize) -> Option<StreamPermit> {
        let connections = &mut self.state.lock().connections;
        connections.retain(|connection| connection.is_open());
        connections
            .iter()
            .filter(|connection| connection.get_buffer_size() == buffer_size)
            .find_map(Connection::try_acquire_stream)
    }

    /// Subscribes to the attempt for `buffer_size`, and starts one if none is in progress.
    fn subscribe_to_connect(
        self: &Arc<Self>,
        connector: &Arc<Connector>,
        buffer_size: BufferSize,
    ) -> watch::Receiver<ConnectOutcome> {
        let pending_connects = &mut self.state.lock().pending_connects;
        // An attempt without subscribers is being cancelled.
        pending_connects.retain(|(_, sender)| !sender.is_closed());
        if let Some((_, sender)) = pending_connects.iter().find(|(size, _)| *size == buffer_size) {
            return sender.subscribe();
        }
        let (sender, receiver) = watch::channel(None);
        pending_connects.push((buffer_size, sender.clone()));
        let pool = Arc::downgrade(self);
        tokio::spawn(run_connect(pool, connector.clone(), self.scope, buffer_size, sender));
        receiver
    }
}

/// Opens a connection, adds it to `pool` and publishes the outcome to `sender`. It is a task so
/// that it outlives the request that started it, and it is cancelled when no request waits for it.
async fn run_connect(
    pool: Weak<Pool>,
    connector: Arc<Connector>,
    scope: PoolScope,
    buffer_size: BufferSize,
    sender: watch::Sender<ConnectOutcome>,
) {
    let result = tokio::select! {
        result = Connection::open(&connector, scope, buffer_size) => result,
        () = sender.closed() => return,
    };
    if let Some(pool) = pool.upgrade() {
        let mut state = pool.state.lock();
        state.pending_connects.retain(|(_, pending)| !pending.same_channel(&sender));
        if let Ok(connection) = &result {
            state.connections.push(connection.clone());
        }
    }
    sender.send_replace(Some(result));
}
