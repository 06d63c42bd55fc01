//! The request path, from a parsed head to a response. [`handle_request`] shows it whole.

mod context;
mod forward;
mod forwarded;
mod grpc;
mod guards;
mod headers;
mod local_reply;
mod malformed;
mod pass;
mod preflight;
mod progress;
mod request_body;
mod request_buffer;
mod response_body;
mod tunnel;
mod waiting_page;

use std::sync::Arc;

use bytes::Bytes;
use http::{
    Request, Response, StatusCode, Version,
    header::{AUTHORIZATION, CACHE_CONTROL, CONTENT_LENGTH, EXPECT},
};
use http_body::Body;
use hyper::upgrade::OnUpgrade;
use wakegate_limit::internal::{ResponseFormat, X_REQUEST_ID};

use crate::admission::RequestAttributes;
use crate::config::{Protocol, WakeOn};
use crate::downstream::{
    ConnectionConfig, DownstreamRequestBody, Handler, MalformedRequest, Peer, ResponseDelay,
};
use crate::http_util::browser::{get_preflight_method, is_navigation};
use crate::http_util::cache::make_response_private;
use crate::http_util::request_head::{get_host, get_upgrade_protocol, is_valid_request_head};
use crate::runtime::DeadlineTimer;
use crate::state::{ConfigSnapshot, Gateway};
use crate::telemetry::get_or_create_request_id;
use crate::wake_pass::cookie::remove_pass_cookies;
use context::RequestContext;
use forward::Forwarder;
use guards::RequestGuards;
use local_reply::{LocalReply, send_local_reply};
use pass::{PassAction, PassIssuer};
use progress::SlotGuard;
use response_body::ResponseBody;

impl Handler for Gateway {
    type Body = ResponseBody;

    fn get_connection_config(&self) -> Arc<ConnectionConfig> {
        self.load_snapshot().connection_config.clone()
    }

    fn handle_request(
        &self,
        request: Request<DownstreamRequestBody>,
        peer: &Arc<Peer>,
    ) -> impl Future<Output = Response<Self::Body>> + Send + use<> {
        handle_request(self.load_snapshot(), request, peer.clone())
    }

    fn handle_malformed_request(
        &self,
        request: MalformedRequest,
        peer: &Peer,
    ) -> Option<ResponseDelay> {
        malformed::record_malformed_request(&self.load_snapshot(), request, peer)
    }
}

/// Routes, admits, wakes and proxies `request` from `peer` under the config of `snapshot`.
async fn handle_request(
    snapshot: Arc<ConfigSnapshot>,
    request: Request<DownstreamRequestBody>,
    peer: Arc<Peer>,
) -> Response<ResponseBody> {
    let (mut head, mut body) = request.into_parts();
    let config = &snapshot.config;
    let resolver = &snapshot.admission.client_ip_resolver;
    body.set_timeouts(&config.timeouts);

    // Routing.
    let client = forwarded::resolve_client(&peer, &head.headers, resolver);
    let host = get_host(&head);
    let content_length = body.size_hint().exact();
    let upgrade_protocol = get_upgrade_protocol(&head).cloned();
    let mut response_format = ResponseFormat::from_request(&head.method, &head.headers);
    response_format.rate_headers = config.clients.rate_headers.as_mode();
    let route = snapshot.router.find_route(host, head.uri.path(), client.is_internal);
    let wake_on = snapshot.get_wake_on(route);
    let pass = match wake_on {
        WakeOn::Request => None,
        _ => pass::read_wake_pass(&head.headers, host, &snapshot.pass_signer),
    };
    let mut preflight_method = None;
    if content_length == Some(0) && upgrade_protocol.is_none() {
        preflight_method = get_preflight_method(&head.method, &head.headers);
    }
    let attributes = RequestAttributes {
        client,
        route,
        host,
        is_navigation: is_navigation(&head.method, &head.headers),
        preflight_method: preflight_method.as_ref(),
        pass: pass.map(|pass| pass.kind),
        method: &head.method,
        path: head.uri.path(),
        user_agent: headers::get_user_agent(&head.headers),
        headers: &head.headers,
        recorded_headers: None,
        content_length: content_length.unwrap_or(0),
        is_upgrade: upgrade_protocol.is_some(),
        is_grpc: response_format.is_grpc,
        is_malformed: !is_valid_request_head(&head, host),
    };
    let is_trusted_peer = client.is_internal || resolver.is_trusted_proxy(peer.ip);
    let request_id = get_or_create_request_id(&head.headers, is_trusted_peer);
    let mut context = RequestContext::new(
        &snapshot,
        request_id,
        &head,
        &attributes,
        response_format,
        content_length,
    );

    let create_pass_issuer =
        || PassIssuer::new(host, forwarded::is_https_request(&peer, &head.headers, resolver));

    // The waiting page's own requests, which are never proxied.
    let mut body_prefix = Bytes::new();
    if wake_on != WakeOn::Request
        && !attributes.is_malformed
        && pass::may_be_pass_action(&head, &body)
    {
        context.is_pass_action = true;
        match Box::pin(pass::read_pass_action_body(&mut body, config.timeouts.header.as_duration()))
            .await
        {
            Ok(content) => body_prefix = content,
            Err(refusal) => return send_local_reply(LocalReply::Refusal(refusal), context).await,
        }
        if let Some(action) = PassAction::from_body(&body_prefix) {
            let response = action.build_response(
                &head,
                pass,
                wake_on,
                &create_pass_issuer(),
                &snapshot.pass_signer,
            );
            drop((head, body));
            return send_local_reply(LocalReply::Response(Box::new(response)), context).await;
        }
        context.is_pass_action = false;
    }

    // Admission. Nothing has been woken.
    let mut admitted =
        match snapshot.admission.admit_request(&attributes, &mut context.metadata).await {
            Ok(admitted) => admitted,
            Err(refusal) => {
                // A read would send `100 Continue` to a client that expects it.
                if !body.is_end_stream() && !head.headers.contains_key(EXPECT) {
                    body.discard_buffered();
                }
                drop((head, body, upgrade_protocol));
                return send_local_reply(LocalReply::Refusal(refusal), context).await;
            }
        };
    body.mark_admitted();
    let mut slot = SlotGuard::new(
        std::mem::take(&mut admitted.permits),
        &snapshot.shared.concurrency,
        body.get_abort_handle(),
        admitted.body_limit.is_per_message,
    );

    let new_pass = pass::select_pass_to_issue(&admitted, pass, wake_on)
        .map(|kind| (kind, create_pass_issuer()));

    // The upstream request.
    remove_pass_cookies(&mut head.headers);
    let has_authorization = admitted.is_authenticated && head.headers.contains_key(AUTHORIZATION);
    if admitted.is_auth_preflight || admitted.non_upgrade_rule.is_some() {
        preflight::remove_method_overrides(&mut head.headers);
    }
    let mut downstream_upgrade = None;
    if upgrade_protocol.is_some()
        && config.functions[admitted.route.function].protocol == Protocol::Http1
    {
        let on_upgrade = head.extensions.remove::<OnUpgrade>();
        downstream_upgrade =
            on_upgrade.map(|on_upgrade| (on_upgrade, body.get_connection().clone()));
    }
    let is_upgrade = downstream_upgrade.is_some();
    let is_multiplexed = head.version == Version::HTTP_2;
    if head.version == Version::HTTP_10 {
        body.get_connection().enable_reset_on_close();
    }
    let target = headers::prepare_request_head(
        &mut head,
        admitted.route.stripped_segment_count,
        if is_upgrade { upgrade_protocol } else { None },
        config.via,
    );
    forwarded::set_forwarded_headers(&mut head.headers, target, &peer, client.address, resolver);
    head.headers.insert(&X_REQUEST_ID, context.request_id.clone());
    let body = request_body::limit_request_body(
        body_prefix,
        body,
        &admitted.body_limit,
        &snapshot,
        slot.get_progress(),
    );
    if body.is_present() {
        context.progress = Some(slot.get_progress().clone());
    }

    // Activation and proxying.
    let mut timer = DeadlineTimer::default();
    let forwarder = Forwarder {
        snapshot: &snapshot,
        peer: &peer,
        admitted: &admitted,
        context: &mut context,
        timer: &mut timer,
        is_upgrade,
        is_multiplexed,
        pass,
    };
    let (response, activity) =
        match forwarder.forward_request(Box::new(Request::from_parts(head, body))).await {
            Ok(forwarded) => forwarded,
            Err(reply) => {
                drop(slot);
                return send_local_reply(reply, context).await;
            }
        };

    // The downstream response.
    let (mut head, upstream_body) = response.into_parts();
    let is_upgraded = head.status == StatusCode::SWITCHING_PROTOCOLS;
    slot.record_response_head(is_upgraded);
    if response_format.is_grpc && is_multiplexed && grpc::expects_status_trailers(&head) {
        // With a declared length, trailers after a partial body would be a protocol error.
        head.headers.remove(CONTENT_LENGTH);
        context.has_status_trailers = true;
    }
    context.record_response(head.status, None, None);
    headers::append_rate_limit_status(&mut head.headers, &context);
    // The function does not know that a token is required. Without `Cache-Control`, a request with
    // `Authorization` is already excluded from shared caches (RFC 9111, section 3.5).
    if admitted.is_authenticated && (!has_authorization || head.headers.contains_key(CACHE_CONTROL))
    {
        make_response_private(&mut head.headers);
    }
    if let Some((kind, issuer)) = new_pass {
        issuer.issue_pass(&mut head.headers, kind, &snapshot.pass_signer);
    }
    if admitted.is_auth_preflight {
        preflight::remove_body_headers(&mut head.headers);
        return Response::from_parts(head, ResponseBody::Local(Bytes::new()));
    }
    let mut guards = RequestGuards { slot, activity, context };
    if is_upgraded && let Some((downstream, connection)) = downstream_upgrade {
        let upstream = head.extensions.remove::<OnUpgrade>();
        guards.activity.end_serving_time();
        tokio::spawn(async move {
            guards.context.response_bytes =
                tunnel::run_tunnel(&connection, downstream, upstream).await;
            drop(guards);
        });
        return Response::from_parts(head, ResponseBody::Local(Bytes::new()));
    }
    let body = ResponseBody::from_upstream(upstream_body, guards, head.status.is_success(), timer);
    Response::from_parts(head, body)
}
