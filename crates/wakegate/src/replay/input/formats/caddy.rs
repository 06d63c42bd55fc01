//! Caddy's `json` and `console` encodings, in which access lines are mixed with other messages.

use std::borrow::Cow;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::LineError;
use super::caddy_duration::DurationParser;
use super::fields::{RawFields, build_field_error};
use super::time::TimeParser;
use crate::replay::input::entry::LogEntry;

const ACCESS_LOGGER: &str = "http.log.access";
pub struct CaddyParser {
    pub durations: DurationParser,
}

/// The fields that every message has.
#[derive(Deserialize)]
struct Message {
    #[serde(rename = "ts")]
    _time: IgnoredAny,
    #[serde(rename = "level")]
    _level: IgnoredAny,
    #[serde(rename = "msg")]
    _text: IgnoredAny,
    logger: Option<String>,
}

/// A message that has a request: an access line, an error or a debug message.
#[derive(Deserialize)]
struct RequestMessage<'a> {
    ts: Option<Value>,
    logger: Option<&'a str>,
    duration: Option<Value>,
    bytes_read: Option<u64>,
    status: Option<u16>,
    /// Only error messages have this.
    err_id: Option<IgnoredAny>,
    /// Without `logger`, this identifies the debug messages of `reverse_proxy`.
    upstream: Option<IgnoredAny>,
    #[serde(borrow)]
    request: Request<'a>,
}

#[derive(Deserialize)]
struct Request<'a> {
    client_ip: Option<&'a str>,
    #[serde(default, alias = "remote_addr")]
    remote_ip: &'a str,
    #[serde(borrow)]
    method: Cow<'a, str>,
    #[serde(default, borrow)]
    host: Cow<'a, str>,
    #[serde(borrow)]
    uri: Cow<'a, str>,
    #[serde(default)]
    headers: Headers,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Headers {
    #[serde(rename = "User-Agent")]
    user_agent: Vec<String>,
    #[serde(rename = "Referer")]
    referrer: Vec<String>,
    #[serde(rename = "X-Forwarded-For")]
    forwarded_for: Vec<String>,
    #[serde(rename = "Content-Length")]
    content_length: Vec<String>,
}

impl CaddyParser {
    pub fn parse_json_line(
        &mut self,
        line: &str,
        time_parser: &mut TimeParser,
    ) -> Result<LogEntry, LineError> {
        let Ok(message) = serde_json::from_str::<RequestMessage<'_>>(line) else {
            return match serde_json::from_str(line) {
                Ok(Message { logger, .. }) if !logger.as_deref().is_some_and(is_access_logger) => {
                    Err(LineError::NotRequest)
                }
                _ => Err(LineError::UnknownFormat),
            };
        };
        let is_access_line = match message.logger {
            Some(logger) => is_access_logger(logger),
            None => message.err_id.is_none() && message.upstream.is_none(),
        };
        if !is_access_line {
            return Err(LineError::NotRequest);
        }
        let end_time = match &message.ts {
            Some(Value::String(text)) => text.clone(),
            Some(number) => number.to_string(),
            None => return Err(LineError::InvalidField("no \"ts\" (Caddy's time_key)".into())),
        };
        self.build_entry(&message, &end_time, time_parser)
    }

    /// Parses the tab-separated time, level, logger, message and JSON fields.
    pub fn parse_console_line(
        &mut self,
        line: &str,
        time_parser: &mut TimeParser,
    ) -> Result<LogEntry, LineError> {
        let (end_time, rest) = line.split_once('\t').ok_or(LineError::UnknownFormat)?;
        let (level, rest) = rest.split_once('\t').ok_or(LineError::UnknownFormat)?;
        let is_level = ["DEBUG", "INFO", "WARN", "ERROR"]
            .iter()
            .any(|name| level.to_ascii_uppercase().contains(name));
        if !is_level || time_parser.parse_time(end_time).is_none() {
            return Err(LineError::UnknownFormat);
        }
        let logger = rest.split('\t').next().unwrap_or("");
        if !is_access_logger(logger) {
            return Err(LineError::NotRequest);
        }
        let (_, fields) = rest.rsplit_once('\t').ok_or(LineError::UnknownFormat)?;
        let message = serde_json::from_str(fields).map_err(|_| LineError::UnknownFormat)?;
        self.build_entry(&RequestMessage { logger: Some(logger), ..message }, end_time, time_parser)
    }

    /// `end_time` is the time of `message`, which Caddy writes when the request completes.
    fn build_entry(
        &mut self,
        message: &RequestMessage<'_>,
        end_time: &str,
        time_parser: &mut TimeParser,
    ) -> Result<LogEntry, LineError> {
        let build_time_error = || build_field_error("time (Caddy's time_format)", end_time);
        let end_time = time_parser.parse_time(end_time).ok_or_else(build_time_error)?;
        let duration = match &message.duration {
            Some(value) => {
                Some(self.durations.parse_duration(message.logger.unwrap_or(""), value)?)
            }
            None => None,
        };
        let request = &message.request;
        let headers = &request.headers;
        let content_length = headers.content_length.first().and_then(|text| text.parse().ok());
        RawFields {
            time: end_time
                .checked_sub(duration.unwrap_or_default())
                .map_err(|_| build_time_error())?,
            duration,
            request_bytes: content_length.or(message.bytes_read).or(Some(0)),
            status: message.status,
            client: request.client_ip.unwrap_or(request.remote_ip),
            forwarded_for: &headers.forwarded_for.join(","),
            method: &request.method,
            target: &request.uri,
            host: &request.host,
            user_agent: headers.user_agent.first().map_or("", String::as_str),
            referrer: headers.referrer.first().map_or("", String::as_str),
        }
        .build_entry()
    }
}

fn is_access_logger(name: &str) -> bool {
    name.starts_with(ACCESS_LOGGER)
}
