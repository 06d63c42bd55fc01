//! Validates the fields that every format extracts, and builds a [`LogEntry`] from them.

use std::borrow::Cow;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use http::Method;
use jiff::Timestamp;

use super::LineError;
use crate::replay::input::entry::{LogEntry, PackedFields, TextFields};
use crate::telemetry::truncate_for_log;

/// Longer durations are clamped, so that time arithmetic cannot overflow.
const MAX_DURATION: Duration = Duration::from_secs(365 * 86_400);
/// The exclusive upper bound of the limiters' clock, in the year 2116.
const MAX_TIME_NANOS: u64 = 1 << 62;
const MAX_HOST_NAME_BYTES: usize = 253;

/// The fields of a line, unescaped. A text field that the line lacks is empty or `-`.
#[derive(Default)]
pub struct RawFields<'a> {
    /// The arrival time.
    pub time: Timestamp,
    pub duration: Option<Duration>,
    pub request_bytes: Option<u64>,
    pub status: Option<u16>,
    /// An address, a host name, or an `X-Forwarded-For` list.
    pub client: &'a str,
    pub forwarded_for: &'a str,
    pub method: &'a str,
    /// The request target, in origin form or absolute form.
    pub target: &'a str,
    pub host: &'a str,
    pub user_agent: &'a str,
    pub referrer: &'a str,
}

impl RawFields<'_> {
    pub fn build_entry(self) -> Result<LogEntry, LineError> {
        // Servers log `-` for a connection that sent no request line.
        if self.method == "-" {
            return Err(LineError::NotRequest);
        }
        self.build_entry_with_any_method()
    }

    /// [`Self::build_entry`] for a log in which the method `-` is a request.
    pub fn build_entry_with_any_method(self) -> Result<LogEntry, LineError> {
        let Some(time_nanos) = convert_time(self.time) else {
            return Err(build_field_error("time", &self.time.to_string()));
        };
        let (forwarded_for, client) = split_client(self.client, self.forwarded_for);
        let client_ip = parse_address(client);
        let client_name = match client_ip {
            Some(_) => "",
            None if client.is_empty() || is_host_name(client) => client,
            None => return Err(build_field_error("client", client)),
        };
        if Method::from_bytes(self.method.as_bytes()).is_err() {
            return Err(LineError::NotRequest);
        }
        let (host, path) = split_target(self.target, strip_placeholder(self.host));
        Ok(LogEntry {
            time_nanos,
            duration: self.duration.map(|duration| duration.min(MAX_DURATION)),
            request_bytes: self.request_bytes,
            status: self.status.filter(|status| *status >= 100),
            client_ip,
            text: PackedFields::pack(TextFields {
                method: self.method,
                host,
                path,
                user_agent: strip_placeholder(self.user_agent),
                referrer: strip_placeholder(self.referrer),
                forwarded_for,
                client_name,
            }),
            native: None,
        })
    }
}

/// Returns the error for the field `name` with the invalid `value`.
pub fn build_field_error(name: &str, value: &str) -> LineError {
    LineError::InvalidField(format!("invalid {name} \"{}\"", truncate_for_log(value.as_bytes())))
}

/// Splits `request_line` into the method and the target.
pub fn split_request_line(request_line: &str) -> Result<(&str, &str), LineError> {
    let (method, rest) = split_at_byte(request_line, b' ').ok_or(LineError::NotRequest)?;
    let target = match rest.rsplit_once(' ') {
        Some((target, version)) if version.starts_with("HTTP/") => return Ok((method, target)),
        _ => rest,
    };
    // With no version, only a path distinguishes a request from another protocol's bytes.
    if target.starts_with('/') || target.starts_with("http") {
        Ok((method, target))
    } else {
        Err(LineError::NotRequest)
    }
}

/// Parses an IP address that may have a port, brackets or an IPv6 zone.
pub fn parse_address(text: &str) -> Option<IpAddr> {
    if let Ok(address) = text.parse::<IpAddr>() {
        return Some(address.to_canonical());
    }
    if let Ok(address) = text.parse::<SocketAddr>() {
        return Some(address.ip().to_canonical());
    }
    let unbracketed = text.strip_prefix('[').and_then(|text| text.strip_suffix(']'));
    let address = unbracketed.unwrap_or(text).split('%').next()?;
    address.parse().ok().map(|address| IpAddr::V6(address).to_canonical())
}

/// Returns whether `text` is a DNS name. A malformed IPv4 address is not one: it has no letter.
pub fn is_host_name(text: &str) -> bool {
    text.len() <= MAX_HOST_NAME_BYTES
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        && text.bytes().any(|byte| byte.is_ascii_alphabetic())
}

/// Converts `time` to Unix nanoseconds. Returns `None` if the limiters' clock cannot represent it.
pub fn convert_time(time: Timestamp) -> Option<u64> {
    let nanos = u64::try_from(time.as_nanosecond()).ok()?;
    (nanos < MAX_TIME_NANOS).then_some(nanos)
}

/// Converts `seconds` to a duration. Returns `None` if it is negative or not finite.
pub fn convert_seconds(seconds: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(seconds).ok().map(|duration| duration.min(MAX_DURATION))
}

/// Returns the text before and after the first ASCII `separator`.
pub fn split_at_byte(text: &str, separator: u8) -> Option<(&str, &str)> {
    let index = memchr::memchr(separator, text.as_bytes())?;
    Some((&text[..index], &text[index + 1..]))
}

/// Decodes nginx's `\x22` and Apache's `\"` escapes.
pub fn unescape_field(text: &str) -> Cow<'_, str> {
    if memchr::memchr(b'\\', text.as_bytes()).is_none() {
        return text.into();
    }
    let mut decoded = Vec::with_capacity(text.len());
    let mut rest = text.as_bytes();
    loop {
        let (byte, length) = match (parse_hex_escape(rest), rest) {
            (Some(byte), _) => (byte, 4),
            (None, [b'\\', byte @ (b'"' | b'\\'), ..]) => (*byte, 2),
            (None, [byte, ..]) => (*byte, 1),
            (None, []) => return String::from_utf8_lossy(&decoded).into_owned().into(),
        };
        decoded.push(byte);
        rest = &rest[length..];
    }
}

fn parse_hex_escape(text: &[u8]) -> Option<u8> {
    let digits = text.strip_prefix(b"\\x")?.get(..2)?;
    u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

fn strip_placeholder(text: &str) -> &str {
    if text == "-" { "" } else { text }
}

/// Returns the preceding hops and the last hop, which has the role of the gateway's peer.
///
/// If the server logged no peer address, the last hop of `forwarded_for` replaces it.
fn split_client<'a>(client: &'a str, forwarded_for: &'a str) -> (&'a str, &'a str) {
    let forwarded_for = strip_placeholder(forwarded_for);
    let has_peer = !matches!(client, "" | "-" | "unix" | "unix:" | "@");
    let hops = if has_peer { client } else { forwarded_for };
    match memchr::memrchr(b',', hops.as_bytes()) {
        Some(index) => (&hops[..index], hops[index + 1..].trim_ascii()),
        None if has_peer => (forwarded_for, client),
        None => ("", forwarded_for),
    }
}

/// Returns the host and the path of `target`. An absolute target overrides `host`.
fn split_target<'a>(target: &'a str, host: &'a str) -> (&'a str, &'a str) {
    let target = split_at_byte(target, b'?').map_or(target, |(path, _)| path);
    if target.starts_with('/') {
        return (host, target);
    }
    let Some((_, rest)) = target.split_once("://") else { return (host, target) };
    match rest.find('/') {
        Some(index) => rest.split_at(index),
        None => (rest, "/"),
    }
}
