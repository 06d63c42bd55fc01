//! The metrics and log entries of one request.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::header::{REFERER, USER_AGENT};
use http::{HeaderValue, Method, StatusCode, Uri, request::Parts};
use jiff::Timestamp;
use wakegate_limit::internal::ResponseFormat;
use wakegate_limit::{Refusal, RefusalKind};

use super::progress::RequestProgress;
use crate::admission::rate_limit::hash_stable_key;
use crate::admission::{AdmissionMetadata, Client, HeaderResults, RequestAttributes};
use crate::config::WakeOn;
use crate::http_util::browser::split_referrer;
use crate::http_util::headers::{RepeatedHeader, get_single_header};
use crate::http_util::path::normalize_host;
use crate::routing::FunctionIndex;
use crate::runtime::clock::MonotonicTime;
use crate::state::ConfigSnapshot;
use crate::telemetry::access_log::{
    AccessLogEntry, REPEATED_HEADER_MARKER, STATUS_CLIENT_CLOSED_REQUEST,
};
use crate::telemetry::{FunctionStats, truncate_for_log};
use crate::upstream::ProxyError;
use crate::wake_pass::PassKind;

/// The client chooses the method of a preflight, so its length in the log needs a limit.
const MAX_LOGGED_PREFLIGHT_BYTES: usize = 32;

/// The per-request state that outlives the request head. Dropping it writes the access log entry,
/// so a request is recorded however it ends.
pub struct RequestContext {
    pub snapshot: Arc<ConfigSnapshot>,
    pub request_id: HeaderValue,
    pub client: Client,
    pub response_format: ResponseFormat,
    pub metadata: AdmissionMetadata,
    /// Set once a request with a body is admitted.
    pub progress: Option<Arc<RequestProgress>>,
    /// How long the request waited for a wake.
    pub wake_wait: Option<Duration>,
    /// Stays set if the request ends before the wake does.
    pub is_waiting_for_wake: bool,
    /// Whether the request found that its awake function had crashed.
    pub has_found_crash: bool,
    /// Whether the response is a proxied gRPC stream, whose status is in its trailers. Such a
    /// request is counted when it ends.
    pub has_status_trailers: bool,
    /// Whether the request is the waiting page's POST, or may be while its body is read.
    pub is_pass_action: bool,
    pub response_bytes: u64,
    function: Option<FunctionIndex>,
    method: Method,
    uri: Uri,
    started_at: MonotonicTime,
    status: Option<StatusCode>,
    refusal: Option<Refusal>,
    access_log_fields: Option<Box<AccessLogFields>>,
}

/// The fields that only the access log needs.
struct AccessLogFields {
    time: Timestamp,
    host: String,
    user_agent: Option<HeaderValue>,
    content_length: Option<u64>,
    key_digests: BTreeMap<String, String>,
    is_upgrade: bool,
    is_navigation: bool,
    wake_on: WakeOn,
    pass_kind: Option<PassKind>,
    preflight_method: Option<String>,
    referrer_path: String,
    header_results: HeaderResults,
}

impl RequestContext {
    /// `content_length` is `None` for a body of undeclared length.
    pub fn new(
        snapshot: &Arc<ConfigSnapshot>,
        request_id: HeaderValue,
        head: &Parts,
        attributes: &RequestAttributes<'_>,
        response_format: ResponseFormat,
        content_length: Option<u64>,
    ) -> Box<Self> {
        let access_log_fields = snapshot.access_log.is_some().then(|| {
            Box::new(AccessLogFields {
                time: Timestamp::now(),
                host: attributes.host.unwrap_or_default().into(),
                user_agent: head.headers.get(USER_AGENT).cloned(),
                content_length,
                key_digests: hash_key_headers(snapshot, head),
                is_upgrade: attributes.is_upgrade,
                is_navigation: attributes.is_navigation,
                wake_on: snapshot.get_wake_on(attributes.route),
                pass_kind: attributes.pass,
                preflight_method: attributes.preflight_method.map(|method| {
                    method.as_str().chars().take(MAX_LOGGED_PREFLIGHT_BYTES).collect()
                }),
                referrer_path: get_own_referrer_path(attributes).unwrap_or_default().into(),
                header_results: snapshot.admission.evaluate_headers(attributes),
            })
        });
        Box::new(Self {
            snapshot: snapshot.clone(),
            request_id,
            client: attributes.client,
            response_format,
            metadata: AdmissionMetadata::default(),
            progress: None,
            wake_wait: None,
            is_waiting_for_wake: false,
            has_found_crash: false,
            has_status_trailers: false,
            is_pass_action: false,
            response_bytes: 0,
            function: attributes.route.map(|route| route.function),
            method: head.method.clone(),
            uri: head.uri.clone(),
            started_at: MonotonicTime::now_precise(),
            status: None,
            refusal: None,
            access_log_fields,
        })
    }

    /// The target as received. Valid until [`Self::record_response`].
    pub fn get_uri(&self) -> &Uri {
        &self.uri
    }

    /// Counts the request when its response starts with `status`. `error` is the cause of `refusal`.
    pub fn record_response(
        &mut self,
        status: StatusCode,
        refusal: Option<Refusal>,
        error: Option<&ProxyError>,
    ) {
        if !self.has_status_trailers {
            self.get_stats().record_request(Some(status), refusal.is_some());
        }
        if let Some(refusal) = &refusal {
            self.report_refusal(refusal, false, error);
        }
        for refusal in &self.metadata.dry_run_refusals {
            self.report_refusal(refusal, true, None);
        }
        self.status = Some(status);
        self.refusal = refusal;
        if self.access_log_fields.is_none() && self.progress.is_none() {
            // The URI shares the connection's read buffer, which a long response would retain.
            self.uri = Uri::default();
        }
    }

    /// Counts the request as refused with `refusal`, although its response head has been sent.
    pub fn record_late_refusal(&mut self, refusal: Refusal) {
        if self.has_status_trailers {
            self.status = Some(refusal.status());
        } else {
            self.get_stats().record_late_refusal();
        }
        self.report_refusal(&refusal, false, None);
        self.refusal = Some(refusal);
    }

    /// Logs that the response body ended with `error`, if the upstream caused it.
    pub fn record_body_error(&mut self, error: &ProxyError) {
        if self.has_status_trailers && error.is_upstream_failure() {
            self.status = Some(error.to_refusal().status());
        }
        if error.is_upstream_failure() && self.snapshot.shared.metrics.try_acquire_log_permit() {
            tracing::warn!(
                reason = error.to_refusal().kind().name(),
                function = self.get_function_name(),
                request_id = self.request_id.to_str().ok(),
                %error,
                "response body aborted"
            );
        }
    }

    fn report_refusal(&self, refusal: &Refusal, is_dry_run: bool, error: Option<&ProxyError>) {
        let metrics = &self.snapshot.shared.metrics;
        let counts = self.snapshot.get_refusal_counts(refusal.rule());
        metrics.record_refusal(
            counts,
            refusal,
            self.client.key,
            self.metadata.token_name.as_ref(),
            is_dry_run,
        );
        if !metrics.try_acquire_log_permit() {
            return;
        }
        macro_rules! log_refusal {
            ($level:ident, $message:literal) => {
                tracing::$level!(
                    reason = refusal.kind().name(),
                    rule = refusal.rule(),
                    client = %self.client.address,
                    token = self.metadata.token_name.as_deref(),
                    function = self.get_function_name(),
                    method = truncate_for_log(self.method.as_str().as_bytes()),
                    path = truncate_for_log(self.uri.path().as_bytes()),
                    request_id = self.request_id.to_str().ok(),
                    error = error.map(ProxyError::to_string),
                    $message
                )
            };
        }
        match refusal.kind() {
            _ if is_dry_run => log_refusal!(info, "would refuse (dry run)"),
            RefusalKind::BadGateway | RefusalKind::GatewayTimeout => {
                log_refusal!(warn, "the function failed")
            }
            _ => log_refusal!(info, "refused"),
        }
    }

    fn get_function_name(&self) -> Option<&str> {
        Some(&self.snapshot.functions[self.function?].stats.name)
    }

    fn get_stats(&self) -> &FunctionStats {
        match self.function {
            Some(function) => &self.snapshot.functions[function].stats,
            None => &self.snapshot.shared.metrics.unrouted,
        }
    }

    fn write_access_log_entry(&self, fields: AccessLogFields, duration: Duration) {
        let Some(writer) = &self.snapshot.access_log else { return };
        let user_agent = fields.user_agent.as_ref().map_or(&b""[..], HeaderValue::as_bytes);
        let received_bytes =
            self.progress.as_deref().map_or(0, RequestProgress::get_received_bytes);
        let conditions = fields.header_results.conditions.into_iter();
        let entry = AccessLogEntry {
            time: fields.time,
            request_id: self.request_id.to_str().unwrap_or_default().into(),
            client: self.client.address,
            method: self.method.as_str().into(),
            host: fields.host.into(),
            path: self.uri.path().into(),
            user_agent: String::from_utf8_lossy(user_agent),
            function: self.get_function_name(),
            status: self.status.map_or(STATUS_CLIENT_CLOSED_REQUEST, |status| status.as_u16()),
            refusal: self.refusal.as_ref().map(|refusal| refusal.kind().name()),
            rule: self.refusal.as_ref().and_then(Refusal::rule),
            request_bytes: fields.content_length.unwrap_or(received_bytes),
            response_bytes: self.response_bytes,
            duration_ms: to_millis(duration),
            wake_ms: self.wake_wait.map(to_millis),
            wake_abandoned: self.is_waiting_for_wake,
            found_crash: self.has_found_crash,
            dry_run: self.metadata.dry_run_refusals.iter().filter_map(Refusal::rule).collect(),
            keys: fields.key_digests,
            chunked: fields.content_length.is_none(),
            internal: self.client.is_internal,
            upgrade: fields.is_upgrade,
            grpc: self.response_format.has_grpc_status(),
            lifecycle: self.snapshot.shared.metrics.lifecycle_events.take_events(),
            navigation: fields.is_navigation,
            pass: (fields.wake_on != WakeOn::Request).then_some(fields.pass_kind.is_some()),
            pass_kind: fields.pass_kind.map(PassKind::get_name),
            click_required: fields.wake_on == WakeOn::Click,
            pass_action: self.is_pass_action,
            preflight: fields.preflight_method,
            referrer_path: fields.referrer_path.into(),
            header_matches: conditions
                .map(|(rule, strength)| (rule, strength.get_name()))
                .collect(),
            auth: fields.header_results.tokens,
            token: self.metadata.token_name.as_deref().map(Into::into),
        };
        entry.write_to(writer);
    }
}

impl Drop for RequestContext {
    fn drop(&mut self) {
        if self.status.is_none() || self.has_status_trailers {
            self.get_stats().record_request(self.status, self.refusal.is_some());
        }
        let was_served = self.status.is_some() && self.refusal.is_none();
        if !was_served && self.access_log_fields.is_none() {
            return;
        }
        let duration = MonotonicTime::now_precise().duration_since(self.started_at);
        if was_served {
            self.get_stats().request_seconds.observe(duration.as_secs_f64());
        }
        if let Some(fields) = self.access_log_fields.take() {
            self.write_access_log_entry(*fields, duration);
        }
    }
}

/// A 64-bit digest of each header in `head` by which a rule of `snapshot` is keyed.
fn hash_key_headers(snapshot: &ConfigSnapshot, head: &Parts) -> BTreeMap<String, String> {
    let mut digests = BTreeMap::new();
    for name in &snapshot.key_headers {
        let digest = match get_single_header(&head.headers, name) {
            Ok(Some(value)) => format!("{:016x}", hash_stable_key("log", value).to_bits() >> 64),
            Ok(None) => continue,
            Err(RepeatedHeader) => REPEATED_HEADER_MARKER.into(),
        };
        digests.insert(name.to_string(), digest);
    }
    digests
}

/// The path of the referrer of `request`, unless it is on another host. The log has no queries, and
/// no URLs of other sites.
fn get_own_referrer_path<'a>(request: &RequestAttributes<'a>) -> Option<&'a str> {
    let (authority, path) = split_referrer(request.headers.get(REFERER)?.to_str().ok()?)?;
    // A proxy in front of the gateway may have rewritten `Host`.
    let is_own = request.headers.get("sec-fetch-site").is_some_and(|site| site == "same-origin")
        || normalize_host(authority) == normalize_host(request.host?);
    is_own.then_some(path)
}

fn to_millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}
