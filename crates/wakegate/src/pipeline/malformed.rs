//! Counts, logs and paces the requests that the HTTP parser rejects before the pipeline sees them.

use std::sync::Arc;

use http::{Method, Request, Uri};
use wakegate_limit::RefusalKind;
use wakegate_limit::internal::ResponseFormat;

use super::context::RequestContext;
use super::forwarded::resolve_client;
use super::local_reply::record_in_tarpit;
use crate::admission::RequestAttributes;
use crate::downstream::{MalformedRequest, Peer, ResponseDelay};
use crate::state::ConfigSnapshot;
use crate::telemetry::access_log::UNPARSABLE_PLACEHOLDER;
use crate::telemetry::get_or_create_request_id;

/// Records `request` from `peer` as a `bad-request` refusal, and returns the delay of its response.
pub fn record_malformed_request(
    snapshot: &Arc<ConfigSnapshot>,
    request: MalformedRequest,
    peer: &Peer,
) -> Option<ResponseDelay> {
    let (mut head, ()) = Request::new(()).into_parts();
    head.method =
        Method::from_bytes(UNPARSABLE_PLACEHOLDER.as_bytes()).expect("a hyphen is a token");
    head.uri = Uri::from_static(UNPARSABLE_PLACEHOLDER);
    head.version = request.version;
    let resolver = &snapshot.admission.client_ip_resolver;
    let attributes = RequestAttributes {
        client: resolve_client(peer, &head.headers, resolver),
        route: None,
        method: &head.method,
        path: head.uri.path(),
        host: None,
        is_navigation: false,
        preflight_method: None,
        pass: None,
        user_agent: b"",
        headers: &head.headers,
        recorded_headers: None,
        content_length: 0,
        is_upgrade: false,
        is_grpc: false,
        is_malformed: true,
    };
    let request_id = get_or_create_request_id(&head.headers, false);
    let format = ResponseFormat::from_request(&head.method, &head.headers);
    let mut context =
        RequestContext::new(snapshot, request_id, &head, &attributes, format, Some(0));
    context.record_response(request.status, Some(RefusalKind::BadRequest.into()), None);
    // The client behind a trusted proxy is unknown, and a delay would affect the proxy's others.
    if resolver.is_trusted_proxy(peer.ip) {
        return None;
    }
    let delay = record_in_tarpit(Some(RefusalKind::BadRequest), &context)?;
    Some(Box::pin(delay.wait_for_delay()))
}
