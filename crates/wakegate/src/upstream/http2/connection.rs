//! One HTTP/2 connection, and the task that drives it.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use h2::client::{Builder, ResponseFuture, SendRequest};
use h2::{Ping, PingPong, RecvStream, SendStream};
use http::Request;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::liveness::{Liveness, LivenessAction, TICK_INTERVAL};
use crate::http_util::h2_body::{DATA_FRAME_BUDGET, H2Body, ReadQuotaIo, ReceiveBuffers};
use crate::upstream::attempt::PoolScope;
use crate::upstream::buffer_size::BufferSize;
use crate::upstream::connect::{AddressWatch, CONNECT_TIMEOUT, ConnectError, Connector, Stream};

/// Above this, or the upstream's own limit, another connection is opened.
const MAX_STREAMS_PER_CONNECTION: usize = 96;
/// The stream windows for [`BufferSize`]. h2 has one window size per connection.
const LARGE_STREAM_WINDOW_BYTES: u32 = 512 << 10;
const SMALL_STREAM_WINDOW_BYTES: u32 = 64 << 10;
const MAX_RESPONSE_HEAD_BYTES: u32 = 256 << 10;
const MAX_SEND_BUFFER_BYTES: usize = 256 << 10;
/// See [`ReceiveBuffers::new`].
const READ_QUOTA_BYTES: usize = 128 << 10;
/// How long a connection without streams may take to flush its last frames.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

/// h2's connection future, which performs all I/O.
type Driver = h2::client::Connection<ReadQuotaIo<Box<dyn Stream>>>;

/// A connection that is shared by its pool and its streams. It closes when they all drop it.
pub struct Connection {
    scope: PoolScope,
    buffer_size: BufferSize,
    buffers: Arc<ReceiveBuffers>,
    state: Mutex<ConnectionState>,
}

struct ConnectionState {
    /// `None` once the connection is retired.
    sender: Option<SendRequest<Bytes>>,
    stream_count: usize,
    liveness: Liveness,
    address_watch: AddressWatch,
}

impl Connection {
    /// Opens a connection for a pool with `scope`, and waits for the upstream's SETTINGS.
    pub async fn open(
        connector: &Connector,
        scope: PoolScope,
        buffer_size: BufferSize,
    ) -> Result<Arc<Self>, ConnectError> {
        let (stream, address_watch) = connector.open_stream().await?;
        let window_bytes = match buffer_size {
            BufferSize::Large => LARGE_STREAM_WINDOW_BYTES,
            BufferSize::Small => SMALL_STREAM_WINDOW_BYTES,
        };
        let buffers = ReceiveBuffers::new(READ_QUOTA_BYTES);
        let (sender, mut driver) = Builder::new()
            .enable_push(false)
            .max_header_list_size(MAX_RESPONSE_HEAD_BYTES)
            .max_send_buffer_size(MAX_SEND_BUFFER_BYTES)
            .data_frame_budget(DATA_FRAME_BUDGET)
            // h2 answers late frames of a cancelled stream with a reset, and closes the connection
            // after 1024 of those. A client could cut the streams of others by cancelling its own.
            .max_local_error_reset_streams(None)
            .initial_window_size(window_bytes)
            // Every stream can fill its own window, so an unread stream blocks no other. The rest
            // covers capacity that h2 has not announced yet, which is below half of the window.
            .initial_connection_window_size(window_bytes * 2 * MAX_STREAMS_PER_CONNECTION as u32)
            .handshake(buffers.wrap_io(stream))
            .await
            .map_err(io::Error::other)?;
        let mut ping_pong = driver.ping_pong().expect("ping_pong is called once per connection");
        let state = ConnectionState {
            sender: Some(sender),
            stream_count: 0,
            liveness: Liveness::default(),
            address_watch,
        };
        let connection = Arc::new(Self { scope, buffer_size, buffers, state: Mutex::new(state) });

        // SETTINGS precede the PING's acknowledgement, so the stream limit is known after it.
        let handshake = async {
            tokio::select! {
                biased;
                pong = ping_pong.ping(Ping::opaque()) => pong.map(drop).map_err(io::Error::other),
                result = drive_connection(&mut driver, &connection.buffers, Weak::new()) => {
                    Err(result.map_or_else(io::Error::other, |()| io::ErrorKind::UnexpectedEof.into()))
                }
            }
        };
        timeout(CONNECT_TIMEOUT, handshake)
            .await
            .map_err(|_| ConnectError::Timeout(CONNECT_TIMEOUT))??;
        tokio::spawn(run_connection(
            driver,
            ping_pong,
            connection.buffers.clone(),
            Arc::downgrade(&connection),
        ));
        Ok(connection)
    }

    pub fn get_buffer_size(&self) -> BufferSize {
        self.buffer_size
    }

    /// Reserves a stream, if the connection is open, responsive and below its stream limit.
    pub fn try_acquire_stream(self: &Arc<Self>) -> Option<StreamPermit> {
        let mut state = self.state.lock();
        let sender = state.sender.as_ref()?;
        // With an upstream limit of 0, one request waits in h2 until the limit is raised.
        let max_stream_count =
            sender.current_max_send_streams().clamp(1, MAX_STREAMS_PER_CONNECTION);
        if state.stream_count >= max_stream_count || !state.liveness.is_responsive() {
            return None;
        }
        state.stream_count += 1;
        Some(StreamPermit { connection: self.clone() })
    }

    /// Whether the connection may still take a request, now or later.
    pub fn is_open(&self) -> bool {
        let mut state = self.state.lock();
        if self.scope == PoolScope::Shared && state.address_watch.is_stale() {
            return false;
        }
        let Some(sender) = &mut state.sender else { return false };
        matches!(sender.poll_ready(&mut Context::from_waker(Waker::noop())), Poll::Ready(Ok(())))
    }

    /// Makes the connection take no further request, and close when its streams have ended.
    pub fn retire(&self) {
        self.state.lock().sender = None;
    }

    /// Converts `stream`, whose response head has just arrived, to a body.
    pub fn wrap_stream(&self, stream: RecvStream) -> H2Body {
        self.state.lock().liveness.on_response();
        self.buffers.wrap_stream(stream)
    }
}

/// Counts one stream against the limit of a connection until it is dropped.
pub struct StreamPermit {
    connection: Arc<Connection>,
}

impl StreamPermit {
    pub fn get_connection(&self) -> &Connection {
        &self.connection
    }

    /// Opens the stream with `head`. `is_end_stream` is set if the request has no body.
    pub fn send_head(
        &self,
        head: Request<()>,
        is_end_stream: bool,
    ) -> Result<(ResponseFuture, SendStream<Bytes>), h2::Error> {
        let mut state = self.connection.state.lock();
        state.liveness.on_request();
        // A handle rejects a request while its previous stream is queued, so each gets a clone.
        let mut sender = state.sender.clone().ok_or(h2::Reason::CANCEL)?;
        sender.send_request(head, is_end_stream)
    }
}

/// A clone keeps the connection from being idle, and counts as another stream.
impl Clone for StreamPermit {
    fn clone(&self) -> Self {
        self.connection.state.lock().stream_count += 1;
        Self { connection: self.connection.clone() }
    }
}

impl Drop for StreamPermit {
    fn drop(&mut self) {
        self.connection.state.lock().stream_count -= 1;
    }
}

/// The task of `connection`. It ends when the socket is closed.
async fn run_connection(
    mut driver: Driver,
    ping_pong: PingPong,
    buffers: Arc<ReceiveBuffers>,
    connection: Weak<Connection>,
) {
    let mut closed = pin!(drive_connection(&mut driver, &buffers, connection.clone()));
    tokio::select! {
        biased;
        _ = &mut closed => {}
        // h2 sends GOAWAY and closes once the sender and all streams are dropped.
        () = monitor_liveness(ping_pong, &connection) => drop(timeout(CLOSE_TIMEOUT, closed).await),
    }
    // The pool keeps a closed connection until its next request, which must not prolong DNS lookups.
    if let Some(connection) = connection.upgrade() {
        connection.state.lock().address_watch = AddressWatch::default();
    }
}

/// Polls `driver` until it closes, and reports its reads to `connection`.
async fn drive_connection(
    driver: &mut Driver,
    buffers: &ReceiveBuffers,
    connection: Weak<Connection>,
) -> Result<(), h2::Error> {
    poll_fn(|cx| {
        buffers.begin_poll();
        let initial_used_quota = buffers.get_used_quota();
        let result = Pin::new(&mut *driver).poll(cx);
        if buffers.get_used_quota() != initial_used_quota
            && let Some(connection) = connection.upgrade()
        {
            connection.state.lock().liveness.on_read();
        }
        result
    })
    .await
}

/// Runs the [`Liveness`] state machine, until `connection` has no stream and can get no other.
async fn monitor_liveness(mut ping_pong: PingPong, connection: &Weak<Connection>) {
    loop {
        sleep(TICK_INTERVAL).await;
        let Some(connection) = connection.upgrade() else { return };
        let mut state = connection.state.lock();
        let stream_count = state.stream_count;
        match state.liveness.on_tick(stream_count) {
            LivenessAction::None => {}
            LivenessAction::SendPing => {
                // h2 allows one PING at a time, so the previous acknowledgement is consumed first.
                // If it is still outstanding, `send_ping` fails and that PING serves instead.
                let _ = ping_pong.poll_pong(&mut Context::from_waker(Waker::noop()));
                let _ = ping_pong.send_ping(Ping::opaque());
            }
            LivenessAction::CloseIdle => {
                let keeps_auth_state = connection.scope == PoolScope::Private
                    && state.sender.is_some()
                    && state.liveness.is_responsive();
                if !keeps_auth_state {
                    state.sender = None;
                    return;
                }
            }
        }
    }
}
