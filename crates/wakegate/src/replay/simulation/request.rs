//! Derives from a log entry the outcomes that do not depend on the config, such as upstream errors.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use wakegate_limit::{Refusal, RefusalKind};

use crate::activator::wake_policy::counts_as_activity;
use crate::admission::{Admitted, Client, RequestPermits};
use crate::replay::input::LogEntry;
use crate::replay::report_builder::RequestSummary;
use crate::telemetry::access_log::REPEATED_HEADER_MARKER;

/// A request that has passed admission control.
pub struct AdmittedRequest {
    pub summary: RequestSummary,
    pub client: Client,
    pub permits: RequestPermits,
    pub behavior: RecordedBehavior,
}

/// How an admitted request proceeds, according to its log entry.
pub struct RecordedBehavior {
    /// The logged duration, less the wait for a wake.
    pub service_duration: Duration,
    /// How long the request waited for a wake, if it did.
    pub wake_wait: Option<Duration>,
    /// The request ended after `wake_wait`, before the function was ready.
    pub is_wake_abandoned: bool,
    /// The function had crashed unnoticed when the request arrived.
    pub has_found_crash: bool,
    pub is_upgraded: bool,
    /// The refusal that ends the request after admission.
    pub failure: Option<Refusal>,
    /// `failure` occurs while the body is buffered, which precedes a wake.
    pub fails_during_buffering: bool,
    pub counts_as_activity: bool,
}

impl RecordedBehavior {
    pub fn new(entry: &LogEntry, admitted: &Admitted) -> Self {
        let native = entry.native.as_deref();
        let duration = entry.duration.unwrap_or_default();
        let is_wake_abandoned = native.is_some_and(|native| native.is_wake_abandoned);
        let wake_wait = match native {
            Some(_) if is_wake_abandoned => Some(duration),
            Some(native) => native.wake_wait,
            None => None,
        };
        let failure = select_failure(entry, admitted);
        let failure_kind = failure.as_ref().map(Refusal::kind);
        let is_body_failure = matches!(
            failure_kind,
            Some(RefusalKind::BodyTooLarge | RefusalKind::RequestTimeout | RefusalKind::BadRequest)
        );
        let is_chunked = native.is_some_and(|native| native.is_chunked);
        // A body can fail after the function's response head, which has then counted as activity.
        // A gRPC status is 200 either way.
        let is_late_failure = match (get_live_refusal(entry), native) {
            (Some(kind), Some(native)) => {
                !native.is_grpc && entry.status != Some(kind.status().as_u16())
            }
            _ => false,
        };
        Self {
            service_duration: duration.saturating_sub(wake_wait.unwrap_or_default()),
            wake_wait,
            is_wake_abandoned,
            has_found_crash: native.is_some_and(|native| native.has_found_crash),
            is_upgraded: entry.status == Some(101),
            failure,
            // A live wake shows that the body outlasted the buffer.
            fails_during_buffering: is_body_failure && is_chunked && wake_wait.is_none(),
            counts_as_activity: is_late_failure || counts_as_activity(failure_kind),
        }
    }

    pub fn has_failure(&self, kind: RefusalKind) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.kind() == kind)
    }
}

/// Returns the kind of refusal that the live gateway logged for `entry`.
pub fn get_live_refusal(entry: &LogEntry) -> Option<RefusalKind> {
    let name = entry.native.as_ref()?.refusal.as_deref()?;
    RefusalKind::ALL.iter().copied().find(|kind| kind.name() == name)
}

/// Returns the key headers of `entry`, with digests as their values.
pub fn build_key_headers(entry: &LogEntry) -> HeaderMap {
    let mut headers = HeaderMap::new();
    let Some(native) = &entry.native else { return headers };
    for (name, digest) in &native.key_headers {
        let (Ok(name), Ok(value)) = (name.parse::<HeaderName>(), digest.parse::<HeaderValue>())
        else {
            continue;
        };
        let line_count = if digest == REPEATED_HEADER_MARKER { 2 } else { 1 };
        for _ in 0..line_count {
            if headers.try_append(&name, value.clone()).is_err() {
                return headers;
            }
        }
    }
    headers
}

/// Returns the refusal for a body that exceeds the limit of `admitted` as it streams, or else the
/// live refusal of `entry` if the config cannot have caused it.
fn select_failure(entry: &LogEntry, admitted: &Admitted) -> Option<Refusal> {
    let body_limit = &admitted.body_limit;
    if let Err(refusal) = body_limit.check_length(entry.request_bytes.unwrap_or(0)) {
        return Some(refusal);
    }
    let kind = get_live_refusal(entry)?;
    let is_external = match kind {
        RefusalKind::BadGateway
        | RefusalKind::GatewayTimeout
        | RefusalKind::RequestTimeout
        | RefusalKind::BadRequest
        | RefusalKind::WakeFailed
        | RefusalKind::StoreUnavailable => true,
        // The log does not have the sizes of gRPC messages.
        RefusalKind::BodyTooLarge => body_limit.is_per_message && body_limit.max_bytes > 0,
        _ => false,
    };
    is_external.then(|| kind.into())
}
