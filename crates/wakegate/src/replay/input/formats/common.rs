//! The common and combined log formats of nginx, Apache, lighttpd, Traefik and HAProxy:
//!
//! `[host] client ident user [time] "request" status bytes ["referrer" "agent" ["forwarded"]]`

use std::borrow::Cow;
use std::net::Ipv4Addr;
use std::time::Duration;

use jiff::Timestamp;

use super::LineError;
use super::fields::{
    RawFields, convert_seconds, is_host_name, parse_address, split_at_byte, split_request_line,
    unescape_field,
};
use super::time::TimeParser;
use crate::replay::input::entry::LogEntry;

#[derive(Default)]
pub struct CommonLogParser {
    /// Whether the host precedes the client in lines that could be read either way.
    is_host_first: Option<bool>,
    /// Positive if most lines that have both fields start with the host.
    host_first_votes: i64,
    /// The order that the last ambiguous line suggests, which is used if the votes are tied.
    fallback_is_host_first: Option<bool>,
}

/// The fields after the status.
#[derive(Default)]
struct TrailingFields<'a> {
    referrer: &'a str,
    user_agent: &'a str,
    forwarded_for: &'a str,
}

impl CommonLogParser {
    pub fn parse_line(
        &mut self,
        line: &str,
        time_parser: &mut TimeParser,
    ) -> Result<LogEntry, LineError> {
        let (leading, time, rest) = find_time(line, time_parser).ok_or(LineError::UnknownFormat)?;
        let (request_line, rest) = take_quoted_field(rest).ok_or(LineError::UnknownFormat)?;
        let status = parse_status(rest).ok_or(LineError::UnknownFormat)?;
        let trailing = parse_trailing_fields(rest).ok_or(LineError::UnknownFormat)?;
        let (host, client) = self.parse_leading_fields(leading)?;
        let (method, target) = split_request_line(request_line)?;
        // Few lines have an escape, so one search replaces one for each field.
        let has_escapes = memchr::memchr(b'\\', line.as_bytes()).is_some();
        let unescape =
            |field| if has_escapes { unescape_field(field) } else { Cow::Borrowed(field) };
        RawFields {
            time,
            duration: parse_trailing_duration(rest),
            request_bytes: None,
            status: Some(status),
            client,
            forwarded_for: trailing.forwarded_for,
            method,
            target: &unescape(target),
            host,
            user_agent: &unescape(trailing.user_agent),
            referrer: &unescape(trailing.referrer),
        }
        .build_entry()
    }

    /// Fixes the order of the host and client fields, if an ambiguous line has been parsed.
    pub fn infer_field_order(&mut self) {
        if let Some(fallback) = self.fallback_is_host_first.take() {
            let votes = self.host_first_votes;
            self.is_host_first = Some(if votes == 0 { fallback } else { votes > 0 });
        }
    }

    /// Returns the host and the client from `leading`, the text before the time.
    ///
    /// Text that could be an unknown prefix is rejected, so that it is never read as the client.
    fn parse_leading_fields<'a>(
        &mut self,
        leading: &'a str,
    ) -> Result<(&'a str, &'a str), LineError> {
        // The first hop of a list may be any text, so it could absorb a syslog priority or a colour.
        if leading.starts_with(['<', '\x1b']) {
            return Err(LineError::UnknownFormat);
        }
        let (first, after_first) = take_list_field(leading);
        let (second, rest) = take_list_field(after_first);
        let is_first_address = is_address_field(first);
        if is_first_address && (second == "-" || second.is_empty()) {
            return Ok(("", first));
        }
        // The user name is the last field, and is the only other one that may be an address.
        let before_user = rest.rsplit_once(' ').map_or("", |(before_user, _)| before_user);
        if before_user.split(' ').any(|field| field != "-" && is_address_field(field)) {
            return Err(LineError::UnknownFormat);
        }
        let has_ident_after_second = rest.starts_with("- ");
        if second == "-" {
            let is_client = is_host_name(first) || matches!(first, "-" | "unix:" | "@");
            return match (is_client, has_ident_after_second) {
                (true, false) => Ok(("", first)),
                (_, true) if is_host_field(first) => Ok((first, second)),
                _ => Err(LineError::UnknownFormat),
            };
        }
        let is_host_first = match (is_first_address, is_address_field(second)) {
            (true, true) if first.contains(',') => return Ok(("", first)),
            (true, true) => self.get_field_order(has_ident_after_second)?,
            (true, false) => {
                self.host_first_votes -= 1;
                has_ident_after_second && is_host_name(second) && self.get_field_order(false)?
            }
            (false, is_second_address) => {
                let is_client_name = has_ident_after_second && is_host_name(second);
                if !is_host_field(first) || !(is_second_address || is_client_name) {
                    return Err(LineError::UnknownFormat);
                }
                self.host_first_votes += 1;
                true
            }
        };
        if is_host_first {
            return Ok((first, second));
        }
        // lighttpd logs the host in the ident field. An ident has no dot.
        let is_host = second.contains('.') && is_host_field(second);
        Ok((if is_host { second } else { "" }, first))
    }

    /// Returns whether the host is first. `fallback` is the order to use if no line decides it.
    fn get_field_order(&mut self, fallback: bool) -> Result<bool, LineError> {
        if self.is_host_first.is_none() {
            self.fallback_is_host_first = Some(fallback);
        }
        self.is_host_first.ok_or(LineError::Ambiguous)
    }
}

/// Returns the text before the first bracketed time in `line`, that time, and the text after it.
fn find_time<'a>(
    line: &'a str,
    time_parser: &mut TimeParser,
) -> Option<(&'a str, Timestamp, &'a str)> {
    let mut search_start = 0;
    // An IPv6 address or a user name may also have brackets.
    for end in memchr::memchr_iter(b']', line.as_bytes()) {
        if let Some(offset) = memchr::memrchr(b'[', &line.as_bytes()[search_start..end]) {
            let start = search_start + offset;
            if let Some(time) = time_parser.parse_time(&line[start + 1..end]) {
                return Some((line[..start].trim_ascii_end(), time, &line[end + 1..]));
            }
        }
        search_start = end;
    }
    None
}

/// Splits off the first space-separated field of `text`. A field continues after a comma.
fn take_list_field(text: &str) -> (&str, &str) {
    let bytes = text.as_bytes();
    for (index, &byte) in bytes.iter().enumerate() {
        if byte == b' ' && !bytes[..index].ends_with(b",") {
            return (&text[..index], text[index..].trim_ascii_start());
        }
    }
    (text, "")
}

/// Returns whether `field` is an address, or a list that ends in one.
fn is_address_field(field: &str) -> bool {
    if field.parse::<Ipv4Addr>().is_ok() {
        return true;
    }
    let last_hop_start = memchr::memrchr(b',', field.as_bytes()).map_or(0, |index| index + 1);
    parse_address(field[last_hop_start..].trim_ascii_start()).is_some()
}

/// Returns whether `field` is a virtual host, with an optional port.
fn is_host_field(field: &str) -> bool {
    let name = match field.rsplit_once(':') {
        Some((name, port)) if port.parse::<u16>().is_ok() => name,
        _ => field,
    };
    let is_container_id = name.len() == 12 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
    let is_name = is_host_name(name.strip_prefix("*.").unwrap_or(name)) && !is_container_id;
    // `_` is the conventional name of nginx's default server.
    is_name || matches!(name, "-" | "_") || parse_address(field).is_some()
}

/// Returns the next quoted field of `text`, still escaped, and the text after it.
fn take_quoted_field(text: &str) -> Option<(&str, &str)> {
    let text = match text.as_bytes() {
        // The most common absent field, and the usual start of any other, need no search.
        [b' ', b'"', b'-', b'"', ..] => return Some(("-", &text[4..])),
        [b' ', b'"', ..] => &text[2..],
        _ => split_at_byte(text, b'"').map(|(_, after_quote)| after_quote)?,
    };
    let bytes = text.as_bytes();
    let mut end = 0;
    loop {
        end += memchr::memchr(b'"', &bytes[end..])?;
        let backslash_count = bytes[..end].iter().rev().take_while(|&&byte| byte == b'\\').count();
        if backslash_count % 2 == 0 {
            return Some((&text[..end], &text[end + 1..]));
        }
        end += 1;
    }
}

/// Parses the first field of `text` as a status. Traefik logs `-` if it has none, which gives 0.
fn parse_status(text: &str) -> Option<u16> {
    let (field, _) = take_list_field(text.trim_ascii_start());
    match field {
        "-" | "-1" => Some(0),
        _ if field.len() == 3 => field.parse().ok(),
        _ => None,
    }
}

/// Parses `text`, which follows the request line. Returns `None` if a field is truncated.
fn parse_trailing_fields(text: &str) -> Option<TrailingFields<'_>> {
    if let Some(fields) = parse_traefik_fields(text) {
        return Some(fields);
    }
    let Some((referrer, rest)) = take_quoted_field(text) else {
        return Some(TrailingFields::default());
    };
    let (user_agent, rest) = take_quoted_field(rest)?;
    // A later quoted field could be an upstream's address, which must not become the client.
    let forwarded_for = if rest.starts_with(" \"") { take_quoted_field(rest) } else { None };
    let forwarded_for = forwarded_for.map_or("", |(field, _)| field);
    Some(TrailingFields { referrer, user_agent, forwarded_for })
}

/// Parses `"referrer" "agent" count "router" "server" 12ms` from the right, because Traefik does
/// not escape quotes.
fn parse_traefik_fields(text: &str) -> Option<TrailingFields<'_>> {
    let mut fields = text.strip_suffix("ms")?.rsplitn(5, ' ');
    fields.nth(3)?.parse::<u64>().ok()?;
    let (_, quoted) = split_at_byte(fields.next()?.strip_suffix('"')?, b'"')?;
    let (referrer, user_agent) = quoted.split_once("\" \"")?;
    Some(TrailingFields { referrer, user_agent, forwarded_for: "" })
}

/// Parses a last field such as Traefik's `12ms`.
fn parse_trailing_duration(text: &str) -> Option<Duration> {
    let (_, millis) = text.strip_suffix("ms")?.rsplit_once(' ')?;
    convert_seconds(millis.parse::<f64>().ok()? / 1000.0)
}
