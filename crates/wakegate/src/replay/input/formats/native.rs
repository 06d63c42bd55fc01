//! wakegate's own access log.

use std::collections::BTreeMap;
use std::time::Duration;

use wakegate_limit::RefusalKind;

use super::LineError;
use super::fields::{RawFields, convert_seconds};
use crate::admission::HeaderResults;
use crate::replay::input::entry::{LogEntry, LoggedPass, NativeFields, RequestStage};
use crate::routing::MatchStrength;
use crate::telemetry::access_log::{
    AccessLogEntry, REPEATED_HEADER_MARKER, TokenResult, UNPARSABLE_PLACEHOLDER,
};
use crate::wake_pass::PassKind;

pub fn parse_line(line: &str) -> Result<LogEntry, LineError> {
    let line: AccessLogEntry<'_> =
        serde_json::from_str(line).map_err(|_| LineError::UnknownFormat)?;
    let mut entry = RawFields {
        time: line.time,
        duration: convert_millis(line.duration_ms),
        request_bytes: Some(line.request_bytes),
        status: Some(line.status),
        method: &line.method,
        target: &line.path,
        host: &line.host,
        user_agent: &line.user_agent,
        referrer: &line.referrer_path,
        ..RawFields::default()
    }
    .build_entry_with_any_method()?;
    entry.client_ip = Some(line.client.to_canonical());
    entry.native = Some(Box::new(NativeFields {
        is_navigation: line.navigation,
        is_malformed: is_malformed(&line),
        stage: get_stage(&line),
        has_waiting_page: has_waiting_page(&line),
        pass: line.pass.map(|_| LoggedPass {
            kind: line.pass_kind.and_then(PassKind::from_name),
            was_click_required: line.click_required,
        }),
        preflight_method: line.preflight,
        header_results: HeaderResults {
            conditions: parse_header_matches(line.header_matches),
            tokens: line.auth,
        },
        key_headers: line.keys.into_iter().collect(),
        refusal: line.refusal.map(String::from),
        wake_wait: line.wake_ms.and_then(convert_millis),
        is_wake_abandoned: line.wake_abandoned,
        has_found_crash: line.found_crash,
        is_chunked: line.chunked,
        is_internal: line.internal,
        is_upgrade: line.upgrade,
        is_grpc: line.grpc,
        lifecycle_events: line.lifecycle,
    }));
    Ok(entry)
}

fn parse_header_matches(matches: BTreeMap<String, &str>) -> BTreeMap<String, MatchStrength> {
    let matches = matches.into_iter();
    matches.filter_map(|(rule, name)| Some((rule, MatchStrength::from_name(name)?))).collect()
}

fn get_stage(line: &AccessLogEntry<'_>) -> RequestStage {
    // `-` is also a valid method, but a request that the parser accepted has a host or a path.
    if line.method == UNPARSABLE_PLACEHOLDER && line.host.is_empty() && line.path.is_empty() {
        RequestStage::Unparsable
    } else if line.pass_action {
        RequestStage::PassAction
    } else {
        RequestStage::Admission
    }
}

/// A `bad-request` has two other causes: an invalid chunked body, which follows admission, and a
/// repeated header, which only a rule refuses.
fn is_malformed(line: &AccessLogEntry<'_>) -> bool {
    if line.refusal != Some(RefusalKind::BadRequest.name()) {
        return false;
    }
    let has_repeated_header = line.auth.values().any(|result| *result == TokenResult::Repeated)
        || line.keys.values().any(|digest| digest == REPEATED_HEADER_MARKER);
    if line.rule.is_some() { !has_repeated_header } else { !line.chunked }
}

fn has_waiting_page(line: &AccessLogEntry<'_>) -> bool {
    let needed_pass = line.refusal == Some(RefusalKind::Asleep.name()) && line.rule.is_none();
    line.navigation && line.status == 503 && (line.wake_abandoned || needed_pass)
}

fn convert_millis(millis: f64) -> Option<Duration> {
    convert_seconds(millis / 1000.0)
}
