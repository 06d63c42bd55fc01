//! One HTTP/1.1 connection.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::client::conn::TrySendError;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;

use super::io::{IoState, UpstreamIo};
use crate::upstream::attempt::AttemptOptions;
use crate::upstream::auth_scheme::{Challenge, Credentials};
use crate::upstream::buffer_size::BufferSize;
use crate::upstream::connect::{AddressWatch, ConnectError, Connector};
use crate::upstream::request_body::{BodyDropTracker, RequestBody, RequestBodyTask};

/// The limit on hyper's read and write buffers, and therefore on a response head.
const MAX_BUFFER_BYTES: usize = 256 << 10;
/// The read size for [`BufferSize::Small`]. hyper doubles its buffer when a read fills it, so this
/// is below a power of two.
const SMALL_READ_BYTES: usize = 60 << 10;
const MAX_RESPONSE_HEADER_COUNT: usize = 256;
/// How long a challenge is delayed so that the request body can be sent in full.
const HANDSHAKE_BODY_TIMEOUT: Duration = Duration::from_secs(5);

/// hyper's connection future, which performs all I/O.
type Driver = Pin<Box<dyn Future<Output = hyper::Result<()>> + Send>>;

pub struct Connection {
    sender: SendRequest<RequestBody>,
    /// `None` once the connection is closed or upgraded.
    driver: Option<Driver>,
    io_state: Arc<IoState>,
    body_tracker: BodyDropTracker,
    address_watch: AddressWatch,
    auth_state: AuthState,
}

/// The state of connection-bound authentication, as inferred from the responses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AuthState {
    Anonymous,
    /// The upstream expects the answer to its challenge as the next request.
    InHandshake,
    Authenticated,
}

impl Connection {
    pub async fn open(connector: &Connector) -> Result<Box<Self>, ConnectError> {
        let (stream, address_watch) = connector.open_stream().await?;
        let io_state = Arc::<IoState>::default();
        let (sender, driver) = Builder::new()
            .max_buf_size(MAX_BUFFER_BYTES)
            .max_headers(MAX_RESPONSE_HEADER_COUNT)
            // A proxy must remove this whitespace (RFC 9112, section 5.1).
            .allow_spaces_after_header_name_in_responses(true)
            .handshake(TokioIo::new(UpstreamIo::new(stream, io_state.clone())))
            .await
            .map_err(io::Error::other)?;
        Ok(Box::new(Self {
            sender,
            driver: Some(Box::pin(driver.with_upgrades())),
            io_state,
            body_tracker: BodyDropTracker::default(),
            address_watch,
            auth_state: AuthState::Anonymous,
        }))
    }

    /// Sends `request`, and drives the connection until the response head arrives.
    pub async fn send_request(
        &mut self,
        mut request: Box<Request<RequestBody>>,
        options: AttemptOptions,
    ) -> Result<Response<Incoming>, TrySendError<Request<RequestBody>>> {
        self.io_state.set_max_read_bytes(match options.buffer_size {
            BufferSize::Large => MAX_BUFFER_BYTES,
            BufferSize::Small => SMALL_READ_BYTES,
        });
        self.body_tracker.track_body(request.body_mut());
        let mut response = std::pin::pin!(self.sender.try_send_request(*request));
        poll_fn(|cx| {
            self.poll_driver(cx);
            response.as_mut().poll(cx)
        })
        .await
    }

    /// Performs pending I/O. An error is ignored here: hyper also reports it through the response
    /// future or the response body.
    pub fn poll_driver(&mut self, cx: &mut Context<'_>) {
        if let Some(driver) = &mut self.driver
            && driver.as_mut().poll(cx).is_ready()
        {
            self.driver = None;
        }
    }

    /// Whether a part of the request has not been written to the socket yet.
    pub fn is_sending(&self) -> bool {
        self.body_tracker.has_live_body() || self.io_state.has_pending_write()
    }

    /// If a handshake is in progress, sends the remainder of the request, because the next step
    /// needs this connection. Returns whether the request has been sent in full.
    pub async fn finish_handshake_request(&mut self) -> bool {
        if self.auth_state != AuthState::InHandshake {
            return false;
        }
        let sent = poll_fn(|cx| {
            self.poll_driver(cx);
            if self.driver.is_some() && self.is_sending() { Poll::Pending } else { Poll::Ready(()) }
        });
        tokio::time::timeout(HANDSHAKE_BODY_TIMEOUT, sent).await.is_ok()
    }

    /// Moves the connection to a task, unless it is already closed.
    pub fn into_request_body_task(self) -> Option<RequestBodyTask> {
        RequestBodyTask::spawn_if_pending(self.driver?)
    }

    /// Whether the last exchange is complete and the connection can take another request.
    pub fn is_reusable(&mut self) -> bool {
        if !self.sender.is_ready() {
            self.poll_driver(&mut Context::from_waker(Waker::noop()));
        }
        self.driver.is_some() && self.sender.is_ready()
    }

    /// Whether the upstream's host no longer resolves to this connection's peer.
    pub fn is_address_stale(&self) -> bool {
        self.address_watch.is_stale()
    }

    pub fn get_auth_state(&self) -> AuthState {
        self.auth_state
    }

    /// Records that a request with `credentials` received `response`.
    pub fn update_auth_state(&mut self, credentials: Credentials, response: &Response<Incoming>) {
        let has_credentials = credentials != Credentials::Absent;
        if response.status() == StatusCode::UNAUTHORIZED {
            let has_token = Challenge::from_headers(response.headers()) == Challenge::WithToken;
            self.auth_state = if has_credentials && has_token {
                AuthState::InHandshake
            } else {
                AuthState::Anonymous
            };
        } else if has_credentials {
            self.auth_state = AuthState::Authenticated;
        }
    }
}
