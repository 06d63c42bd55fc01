//! Readiness probes: whether an instance can serve requests yet.

use std::time::{Duration, Instant};

use http::header::{CONNECTION, HOST, USER_AGENT};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use tokio::time::{sleep, timeout};

use super::grpc_health;
use crate::config::{self, Backend, Protocol};
use crate::upstream::{ProxyError, RequestBody, Upstream, UpstreamBody};

/// The limit on a probe that is not repeated, and on the first of those that are.
pub const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// tokio rounds this up to the next millisecond.
const MIN_PROBE_DELAY: Duration = Duration::from_micros(500);
const MAX_PROBE_DELAY: Duration = Duration::from_millis(500);
/// A port proxy without a backend closes an accepted connection within this time.
const CONNECTION_HOLD_TIME: Duration = Duration::from_millis(250);

/// Why a probe did not pass. `Display` is a predicate, to follow the probe's description.
#[derive(Debug, thiserror::Error)]
pub enum ProbeFailure {
    #[error("returned status {}", .0.as_u16())]
    Status(StatusCode),
    #[error("returned {0}")]
    Grpc(String),
    #[error("failed: {0}")]
    Request(#[from] ProxyError),
    #[error("was not accepted")]
    NotAccepted,
    #[error("got no response")]
    NoResponse,
}

/// Probes `upstream` until it is ready. Returns at most 2 ms or 1% of the boot time late. Each
/// failure is stored in `last_failure`.
pub async fn wait_until_ready(
    upstream: &Upstream,
    config: &config::Function,
    last_failure: &mut ProbeFailure,
) {
    let started_at = Instant::now();
    let mut probe_timeout = PROBE_TIMEOUT;
    loop {
        match timeout(probe_timeout, check_readiness(upstream, config)).await {
            Ok(Ok(())) => return,
            Ok(Err(failure)) => {
                *last_failure = failure;
                sleep((started_at.elapsed() / 100).clamp(MIN_PROBE_DELAY, MAX_PROBE_DELAY)).await;
            }
            // Either the probe was lost during the boot or the response is slow. A new probe with
            // a longer timeout handles both.
            Err(_) => {
                *last_failure = ProbeFailure::NoResponse;
                probe_timeout *= 2;
            }
        }
    }
}

/// Probes `upstream` once, for at most [`PROBE_TIMEOUT`].
pub async fn probe_once(
    upstream: &Upstream,
    config: &config::Function,
) -> Result<(), ProbeFailure> {
    let result = timeout(PROBE_TIMEOUT, check_readiness(upstream, config)).await;
    result.unwrap_or(Err(ProbeFailure::NoResponse))
}

/// Whether `upstream` accepts a connection and keeps it open. Sends no request.
pub async fn is_listening(upstream: &Upstream) -> bool {
    timeout(PROBE_TIMEOUT, upstream.probe_connection(CONNECTION_HOLD_TIME)).await.unwrap_or(false)
}

/// Whether `status` is that with which a reverse proxy reports a missing backend.
pub fn is_proxy_error(status: StatusCode) -> bool {
    matches!(status, StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE)
}

/// Describes the readiness probe of `config` to `upstream`, for an error message.
pub fn describe_probe(upstream: &Upstream, config: &config::Function) -> String {
    if !is_http_probe(config) {
        return "a connection".into();
    }
    let request = build_probe_request(upstream, config);
    let host = String::from_utf8_lossy(request.headers()[HOST].as_bytes());
    // The query is omitted because it can contain a token.
    format!("{} {} (Host: {host})", request.method(), request.uri().path())
}

/// Sends the HTTP probe of `config` on a new connection.
pub async fn send_probe(
    upstream: &Upstream,
    config: &config::Function,
) -> Result<Response<UpstreamBody>, ProxyError> {
    upstream.send_unpooled(build_probe_request(upstream, config)).await
}

async fn check_readiness(
    upstream: &Upstream,
    config: &config::Function,
) -> Result<(), ProbeFailure> {
    if !is_http_probe(config) {
        return if upstream.probe_tcp().await { Ok(()) } else { Err(ProbeFailure::NotAccepted) };
    }
    let response = send_probe(upstream, config).await?;
    let status = response.status();
    match &config.ready_path {
        Some(path) if path.is_grpc_health_check() && status == StatusCode::OK => {
            grpc_health::check_response(response).await.map_err(ProbeFailure::Grpc)
        }
        Some(_) if status.is_success() || status.is_redirection() => Ok(()),
        None if !is_proxy_error(status) => Ok(()),
        _ => Err(ProbeFailure::Status(status)),
    }
}

/// A `start` backend always gets a request, because a container's port proxy accepts connections
/// before the application does.
fn is_http_probe(config: &config::Function) -> bool {
    config.ready_path.is_some() || matches!(config.get_backend(), Backend::StartStop { .. })
}

/// Builds `GET ready_path`, a gRPC health check, or `HEAD /` if `config` has no `ready_path`.
fn build_probe_request(upstream: &Upstream, config: &config::Function) -> Request<RequestBody> {
    let mut request = Request::new(RequestBody::default());
    match &config.ready_path {
        Some(path) if path.is_grpc_health_check() => request = grpc_health::build_request(path),
        Some(path) => *request.uri_mut() = path.as_path_and_query().clone().into(),
        None => *request.method_mut() = Method::HEAD,
    }
    let headers = request.headers_mut();
    headers.insert(HOST, select_probe_host(upstream, config));
    headers.insert(USER_AGENT, HeaderValue::from_static("wakegate-ready"));
    if config.protocol == Protocol::Http1 {
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
    request
}

/// The `Host` that the function's requests have, which may be the only one that it accepts.
fn select_probe_host(upstream: &Upstream, config: &config::Function) -> HeaderValue {
    let route_host = config.routes.iter().find_map(|route| route.host.as_deref());
    match route_host.map(HeaderValue::from_str) {
        Some(Ok(host)) if !upstream.is_host_replaced() => host,
        _ => upstream.get_authority(),
    }
}
