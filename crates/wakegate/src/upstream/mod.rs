//! The HTTP client for a function's upstream.
//!
//! Each worker has a pool that its clients share. A client that uses connection-bound
//! authentication has a private pool instead.

mod affinity;
mod attempt;
mod auth_scheme;
mod body;
mod buffer_size;
mod connect;
mod content_length;
mod error;
mod http1;
mod http2;
mod pool;
mod request_body;
mod target;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::header::TRANSFER_ENCODING;
use http::{HeaderValue, Request, Response};
use http_body::Body;
use tokio::io::AsyncReadExt;

pub use affinity::ConnectionAffinity;
pub use body::UpstreamBody;
pub use error::ProxyError;
pub use request_body::{RequestBody, RequestBodyTask};

use crate::config::{Function, Protocol, UpstreamAddress};
use crate::runtime::clock::MonotonicTime;
use crate::runtime::workers::PerWorker;
use affinity::PrivatePools;
use attempt::{AttemptOptions, PoolScope};
use auth_scheme::{Challenge, Credentials};
use body::{ProtocolBody, ResponseTimestamp};
use buffer_size::{BufferPermit, BufferSize};
use connect::Connector;
use content_length::normalize_content_length;
use pool::Pool;
use target::TargetRewriter;

/// The address of one running instance of a function, and the connections to it. Dropping it
/// closes each connection as soon as its requests have ended.
pub struct Upstream {
    connector: Arc<Connector>,
    target: TargetRewriter,
    workers: PerWorker<WorkerState>,
    private_pools: Arc<PrivatePools>,
}

/// The part of an [`Upstream`] that only one worker writes.
struct WorkerState {
    shared_pool: Pool,
    last_response_at: Arc<ResponseTimestamp>,
}

impl Upstream {
    /// Creates an empty pool for each of `worker_count` workers. Opens no connection. `function`
    /// supplies `protocol` and `upstream_host`.
    pub fn new(address: UpstreamAddress, function: &Function, worker_count: usize) -> Arc<Self> {
        let protocol = function.protocol;
        let workers = PerWorker::new(worker_count, || WorkerState {
            shared_pool: Pool::new(protocol, PoolScope::Shared),
            last_response_at: Arc::default(),
        });
        let target = TargetRewriter::new(&address, function.upstream_host.as_ref());
        let connector = Connector::new(address, protocol, function.upstream_host.clone());
        Arc::new(Self { connector, target, workers, private_pools: PrivatePools::new(protocol) })
    }

    /// `upstream_host`, or else the upstream's own host and port, as a `Host` header value.
    pub fn get_authority(&self) -> HeaderValue {
        self.target.get_authority().clone()
    }

    /// When a response head or body frame last arrived on any pooled connection, or the clock's
    /// origin if none has.
    pub fn get_last_response_at(&self) -> MonotonicTime {
        let times = self.workers.iter().map(|worker| worker.last_response_at.get_time());
        times.max().unwrap_or_default()
    }

    /// Whether the upstream accepts a connection.
    pub async fn probe_tcp(&self) -> bool {
        self.connector.open_stream().await.is_ok()
    }

    /// Whether the upstream accepts a connection, and does not close it within `hold_time`.
    pub async fn probe_connection(&self, hold_time: Duration) -> bool {
        let Ok((mut stream, _)) = self.connector.open_stream().await else { return false };
        !matches!(tokio::time::timeout(hold_time, stream.read_u8()).await, Ok(Err(_)))
    }

    pub fn get_address(&self) -> &UpstreamAddress {
        self.connector.get_address()
    }

    /// Whether [`Self::get_authority`] replaces the `Host` of every request.
    pub fn is_host_replaced(&self) -> bool {
        self.target.is_host_replaced()
    }

    /// Sends `request`, whose target must be in origin form, on a pooled connection. `affinity`
    /// identifies the downstream connection and the client that sent it.
    ///
    /// The request is retried if the upstream is known not to have processed it. It is also
    /// retried once if a reused connection fails, and it has an idempotent method and no body. It
    /// is boxed because each nested future would otherwise hold its own copy.
    pub async fn send(
        &self,
        mut request: Box<Request<RequestBody>>,
        affinity: ConnectionAffinity<'_>,
    ) -> Result<Response<UpstreamBody>, ProxyError> {
        self.rewrite_request(&mut request)?;
        let credentials = Credentials::from_headers(request.headers());
        let private_pool = if credentials == Credentials::Absent {
            self.private_pools.find_pool(affinity)
        } else {
            Some(self.private_pools.get_or_create_pool(affinity))
        };
        let worker = self.workers.get_local();
        let pool = private_pool.as_ref().unwrap_or(&worker.shared_pool);
        let permit = BufferPermit::acquire(affinity.client);
        let options = AttemptOptions {
            may_reuse: true,
            buffer_size: permit.get_size(),
            credentials,
            is_multiplexed: affinity.is_multiplexed,
        };

        let result = pool.send_with_retries(&self.connector, request, options).await;
        let (mut response, task) = result.map_err(|error| self.restore_unsent_request(error))?;
        if private_pool.is_none()
            && Challenge::from_headers(response.headers()) != Challenge::Absent
        {
            self.remove_from_shared_pool(response.body_mut(), affinity);
        }
        normalize_content_length(response.headers_mut())?;
        let timestamp = worker.last_response_at.clone();
        Ok(response.map(|body| UpstreamBody::new(body, task, timestamp, Some(permit))))
    }

    /// Sends `request` on a new connection, which closes when the response body is dropped. It
    /// can be called on any runtime.
    pub async fn send_unpooled(
        &self,
        mut request: Request<RequestBody>,
    ) -> Result<Response<UpstreamBody>, ProxyError> {
        self.rewrite_request(&mut request)?;
        let pool = Pool::new(self.connector.get_protocol(), PoolScope::Shared);
        let options = AttemptOptions {
            may_reuse: false,
            buffer_size: BufferSize::Large,
            credentials: Credentials::Absent,
            is_multiplexed: false,
        };
        let (response, task) =
            pool.send_with_retries(&self.connector, Box::new(request), options).await?;
        Ok(response.map(|body| UpstreamBody::new(body, task, Arc::default(), None)))
    }

    /// Sets the parts of `request` that depend on the upstream's address and protocol.
    fn rewrite_request(&self, request: &mut Request<RequestBody>) -> Result<(), ProxyError> {
        self.target.rewrite_target(request).map_err(ProxyError::from_request_body)?;
        let has_unknown_length = request.body().size_hint().exact().is_none();
        // Without this header, hyper omits the body of a GET of unknown length.
        if has_unknown_length && self.connector.get_protocol() == Protocol::Http1 {
            request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        Ok(())
    }

    /// Removes the path prefix from the unsent request of `error`, which may be sent again.
    fn restore_unsent_request(&self, mut error: ProxyError) -> ProxyError {
        if let Some(request) = error.get_unsent_request_mut() {
            self.target.remove_path_prefix(request.uri_mut());
        }
        error
    }

    /// Handles a connection-bound challenge on the shared connection of `body`: later requests of
    /// `affinity` use a private pool, and no other client gets this connection.
    fn remove_from_shared_pool(&self, body: &mut ProtocolBody, affinity: ConnectionAffinity<'_>) {
        let private_pool = self.private_pools.get_or_create_pool(affinity);
        match (body, private_pool) {
            (ProtocolBody::Http1(body), Pool::Http1(pool)) => body.set_pool(&pool),
            // It may have streams of other clients, so it cannot become private.
            (ProtocolBody::Http2(body), _) => body.retire_connection(),
            (ProtocolBody::Http1(_), Pool::Http2(_)) => {
                unreachable!("all pools of an upstream have the same protocol")
            }
        }
    }
}

impl fmt::Display for Upstream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.connector.get_address().fmt(formatter)
    }
}
