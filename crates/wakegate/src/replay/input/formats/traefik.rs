//! Traefik's JSON access log. `common` parses its other format.

use std::borrow::Cow;
use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;

use super::LineError;
use super::fields::RawFields;
use crate::replay::input::entry::LogEntry;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AccessLine<'a> {
    #[serde(rename = "StartUTC")]
    start_utc: Option<Timestamp>,
    start_local: Option<Timestamp>,
    #[serde(rename = "Duration")]
    duration_nanos: Option<u64>,
    /// Behind a trusted proxy, this is the whole `X-Forwarded-For` list.
    #[serde(borrow)]
    client_host: Option<Cow<'a, str>>,
    #[serde(default)]
    client_addr: &'a str,
    #[serde(borrow)]
    request_method: Cow<'a, str>,
    #[serde(default, borrow)]
    request_host: Cow<'a, str>,
    #[serde(borrow)]
    request_path: Cow<'a, str>,
    request_content_size: Option<u64>,
    downstream_status: Option<u16>,
    #[serde(default, borrow, rename = "request_User-Agent")]
    user_agent: Cow<'a, str>,
    #[serde(default, borrow, rename = "request_Referer")]
    referrer: Cow<'a, str>,
}

pub fn parse_line(line: &str) -> Result<LogEntry, LineError> {
    let line: AccessLine<'_> = serde_json::from_str(line).map_err(|_| LineError::UnknownFormat)?;
    let Some(time) = line.start_utc.or(line.start_local) else {
        return Err(LineError::InvalidField("no \"StartUTC\" or \"StartLocal\"".into()));
    };
    RawFields {
        time,
        duration: line.duration_nanos.map(Duration::from_nanos),
        request_bytes: line.request_content_size,
        status: line.downstream_status,
        client: line.client_host.as_deref().unwrap_or(line.client_addr),
        forwarded_for: "",
        method: &line.request_method,
        target: &line.request_path,
        host: &line.request_host,
        user_agent: &line.user_agent,
        referrer: &line.referrer,
    }
    .build_entry()
}
