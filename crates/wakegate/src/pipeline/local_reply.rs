//! The responses that the gateway generates instead of the function.

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderName, HeaderValue, Response, StatusCode};
use wakegate_limit::{Refusal, RefusalKind};

use super::context::RequestContext;
use super::headers::append_rate_limit_status;
use super::response_body::ResponseBody;
use super::waiting_page::{WaitingPageMode, build_waiting_page};
use crate::admission::TarpitDelay;
use crate::config::StaticResponse;
use crate::routing::RuleIndex;
use crate::runtime::clock::MonotonicTime;
use crate::upstream::ProxyError;

/// Why the gateway answers a request itself.
pub enum LocalReply {
    Refusal(Refusal),
    /// The client gets the corresponding refusal, and only the log gets the cause.
    ProxyError(Box<ProxyError>),
    /// The function is asleep, and this `wake = false` rule matches.
    Asleep(RuleIndex),
    /// A navigation whose function is still starting, or which needs a wake pass.
    WaitingPage(WaitingPageMode),
    /// The answer to a pass action or a preflight. It is not a refusal, but is paced like one.
    Response(Box<Response<Bytes>>),
}

/// Builds the response for `reply`, completes `context`, and applies the tarpit. The caller must
/// have dropped the request, so that a delayed refusal holds no slot and almost no memory.
pub async fn send_local_reply(
    reply: LocalReply,
    mut context: Box<RequestContext>,
) -> Response<ResponseBody> {
    let snapshot = &context.snapshot;
    let format = context.response_format;
    let render_refusal =
        |refusal: &Refusal| format.render_refusal(refusal, Some(context.request_id.clone()));
    let mut error = None;
    let (mut response, refusal) = match reply {
        LocalReply::Refusal(refusal) => (render_refusal(&refusal), Some(refusal)),
        LocalReply::ProxyError(cause) => {
            let refusal = error.insert(cause).to_refusal();
            (render_refusal(&refusal), Some(refusal))
        }
        LocalReply::Asleep(rule) => {
            let refusal = snapshot.admission.build_asleep_refusal(rule);
            match &snapshot.config.rules[rule].asleep {
                Some(config) => (build_static_response(config, format.is_head), Some(refusal)),
                None => (render_refusal(&refusal), Some(refusal)),
            }
        }
        LocalReply::WaitingPage(mode @ WaitingPageMode::Waking) => {
            (build_waiting_page(mode, context.get_uri()), None)
        }
        LocalReply::WaitingPage(mode) => {
            (build_waiting_page(mode, context.get_uri()), Some(RefusalKind::Asleep.into()))
        }
        LocalReply::Response(response) => (*response, None),
    };
    let refusal_kind = refusal.as_ref().map(Refusal::kind);
    // A `rate-limited` refusal already describes its own bucket.
    if refusal_kind != Some(RefusalKind::RateLimited) {
        append_rate_limit_status(response.headers_mut(), &context);
    }
    let delay = record_in_tarpit(refusal_kind, &context);
    let error = error.filter(|error| error.is_upstream_failure());
    context.response_bytes = response.body().len() as u64;
    let status = match &refusal {
        // A gRPC refusal is sent as a 200, but must not be counted as a success.
        Some(refusal) if response.headers().contains_key("grpc-status") => refusal.status(),
        _ => response.status(),
    };
    context.record_response(status, refusal, error.as_deref());
    drop((context, error));
    if let Some(delay) = delay {
        Box::pin(delay.wait_for_delay()).await;
    }
    response.map(ResponseBody::Local)
}

/// Counts a reply with `refusal_kind` against the client of `context`, and returns its delay, if any.
pub fn record_in_tarpit(
    refusal_kind: Option<RefusalKind>,
    context: &RequestContext,
) -> Option<TarpitDelay> {
    // These were admitted, so the rate limit has already bounded them.
    let is_function_failure = matches!(
        refusal_kind,
        Some(
            RefusalKind::BadGateway
                | RefusalKind::GatewayTimeout
                | RefusalKind::WakeFailed
                | RefusalKind::DeadlineExceeded
        )
    );
    if is_function_failure || !context.snapshot.config.clients.pace_floods {
        return None;
    }
    let client_key = context.client.get_limit_key()?;
    context.snapshot.shared.tarpit.record_refusal(client_key, MonotonicTime::now())
}

/// The response that a rule's `asleep` table `config` describes.
fn build_static_response(config: &StaticResponse, is_head: bool) -> Response<Bytes> {
    let status = StatusCode::from_u16(config.status).unwrap_or_default();
    let allows_body = !matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
    let body = if allows_body && !is_head { config.body.clone().into() } else { Bytes::new() };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    if allows_body {
        headers.insert(CONTENT_LENGTH, config.body.len().into());
    }
    // Validation has rejected any name or value that does not parse.
    headers.extend(
        config.headers.iter().filter_map(|(name, value)| {
            Some((name.parse::<HeaderName>().ok()?, value.parse().ok()?))
        }),
    );
    response
}
