//! The read-only admin listener: the status page, `/status.json`, `/metrics` and `/healthz`.

mod auth;
mod metrics;
pub mod status;

use std::sync::Arc;

use bytes::Bytes;
use http::header::{self, HeaderValue};
use http::{Method, Request, Response, StatusCode, request::Parts};
use http_body_util::Full;
use wakegate_limit::{Refusal, RefusalKind};

use crate::downstream::{ConnectionConfig, DownstreamRequestBody, Handler, Peer};
use crate::state::{ConfigSnapshot, Gateway};
use crate::ui;

/// Permits the page's inline script and style, and connections to this listener only.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'; frame-ancestors 'none'";

/// The request handler of the admin listener.
#[derive(Clone)]
pub struct AdminHandler {
    gateway: Gateway,
}

impl AdminHandler {
    pub fn new(gateway: Gateway) -> Self {
        Self { gateway }
    }
}

impl Handler for AdminHandler {
    type Body = Full<Bytes>;

    fn get_connection_config(&self) -> Arc<ConnectionConfig> {
        self.gateway.get_connection_config()
    }

    fn handle_request(
        &self,
        request: Request<DownstreamRequestBody>,
        _: &Arc<Peer>,
    ) -> impl Future<Output = Response<Self::Body>> + Send + use<> {
        let snapshot = self.gateway.load_snapshot();
        let (head, _) = request.into_parts();
        async move {
            // Scanning a large bucket table takes milliseconds, which would stall the worker.
            let task = tokio::task::spawn_blocking(move || build_admin_response(snapshot, &head));
            let response = task.await;
            response.unwrap_or_else(|_| Refusal::new(RefusalKind::Overloaded).into()).map(Full::new)
        }
    }
}

fn build_admin_response(snapshot: Arc<ConfigSnapshot>, head: &Parts) -> Response<Bytes> {
    let mut response =
        reject_request(&snapshot, head).unwrap_or_else(|| dispatch_path(snapshot, head.uri.path()));
    if head.method == Method::HEAD {
        response.body_mut().clear();
    }
    response
}

/// Returns the error response if the host, credentials or method in `head` are not permitted.
fn reject_request(snapshot: &ConfigSnapshot, head: &Parts) -> Option<Response<Bytes>> {
    let token = snapshot.config.admin.as_ref().and_then(|admin| admin.token.as_ref());
    if token.is_none() && !auth::has_loopback_host(head) {
        let message = "Host must be a loopback name or address when admin.token is not set\n";
        return Some(build_text_response(StatusCode::FORBIDDEN, message));
    }
    // Health checkers have no credentials, and `/healthz` discloses no state.
    if let Some(token) = token
        && head.uri.path() != "/healthz"
        && !auth::has_valid_token(&head.headers, token)
    {
        let message = "Authorization must carry admin.token as a Bearer token or Basic password\n";
        let mut response = build_text_response(StatusCode::UNAUTHORIZED, message);
        for challenge in ["Basic realm=\"wakegate\"", "Bearer"] {
            let challenge = HeaderValue::from_static(challenge);
            response.headers_mut().append(header::WWW_AUTHENTICATE, challenge);
        }
        return Some(response);
    }
    if head.method != Method::GET && head.method != Method::HEAD {
        let message = "method must be GET or HEAD: the admin listener is read-only\n";
        let mut response = build_text_response(StatusCode::METHOD_NOT_ALLOWED, message);
        response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
        return Some(response);
    }
    None
}

fn dispatch_path(snapshot: Arc<ConfigSnapshot>, path: &str) -> Response<Bytes> {
    match path {
        "/" => build_response(StatusCode::OK, "text/html; charset=utf-8", ui::STATUS_PAGE.into()),
        "/status.json" => {
            let status = status::Status::from_snapshot(&snapshot);
            let json = serde_json::to_vec(&status).expect("Status has no fallible serializer");
            build_response(StatusCode::OK, "application/json", json.into())
        }
        "/metrics" => {
            let text = metrics::render_metrics(snapshot);
            build_response(StatusCode::OK, metrics::CONTENT_TYPE, text.into())
        }
        "/healthz" => build_text_response(StatusCode::OK, "ok\n"),
        _ => {
            let message = "path must be /, /status.json, /metrics or /healthz\n";
            build_text_response(StatusCode::NOT_FOUND, message)
        }
    }
}

fn build_text_response(status: StatusCode, text: &'static str) -> Response<Bytes> {
    build_response(status, "text/plain; charset=utf-8", text.into())
}

fn build_response(status: StatusCode, content_type: &'static str, body: Bytes) -> Response<Bytes> {
    Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, content_type)
        .header(header::CACHE_CONTROL, "no-store")
        .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY)
        .header(header::CONTENT_LENGTH, body.len())
        .body(body)
        .expect("the header values are constants and an integer")
}
