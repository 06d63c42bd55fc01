//! The access log: one JSON line per request, which `replay` also parses. The field names are a
//! public interface, documented in `docs/observability.md`.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{LifecycleEvent, NonBlockingWriter};

/// The status logged when the client disconnects before the response head, as in nginx.
pub const STATUS_CLIENT_CLOSED_REQUEST: u16 = 499;

/// The method of a request that the HTTP parser rejected, as in the Common Log Format. As a URI it
/// has an empty path.
pub const UNPARSABLE_PLACEHOLDER: &str = "-";
/// Replaces the digest in `keys` if the header occurs more than once.
pub const REPEATED_HEADER_MARKER: &str = "repeated";

/// A longer line has its client-controlled fields truncated. Includes the newline.
const MAX_LINE_BYTES: usize = 1024;
/// The client-controlled fields always get this much in total, so that `replay` can match routes
/// and rules even if long names from the config fill the rest of the line.
const MIN_CLIENT_FIELD_BYTES: usize = 512;
/// Ends a truncated field.
pub const TRUNCATION_MARKER: &str = "...";

/// One line of the access log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AccessLogEntry<'a> {
    /// When the request head was received.
    pub time: Timestamp,
    #[serde(borrow)]
    pub request_id: Cow<'a, str>,
    pub client: IpAddr,
    #[serde(borrow)]
    pub method: Cow<'a, str>,
    #[serde(borrow)]
    pub host: Cow<'a, str>,
    #[serde(borrow)]
    pub path: Cow<'a, str>,
    #[serde(borrow)]
    pub user_agent: Cow<'a, str>,
    #[serde(borrow)]
    pub function: Option<&'a str>,
    pub status: u16,
    #[serde(borrow)]
    pub refusal: Option<&'a str>,
    #[serde(borrow)]
    pub rule: Option<&'a str>,
    pub request_bytes: u64,
    pub response_bytes: u64,
    pub duration_ms: f64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wake_ms: Option<f64>,
    /// The request ended while it waited for a wake.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub wake_abandoned: bool,
    /// The request found that its awake function had crashed, and went back to the wake step.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub found_crash: bool,
    #[serde(default, borrow, skip_serializing_if = "Vec::is_empty")]
    pub dry_run: Vec<&'a str>,
    /// Digests of the header values that rules use as keys, by header name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub keys: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub chunked: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub internal: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub upgrade: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub grpc: bool,
    /// The starts and crashes of any function that no earlier line has reported.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lifecycle: Vec<LifecycleEvent>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub navigation: bool,
    /// Whether the request had a valid wake pass. Absent if its function requires none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pass: Option<bool>,
    /// The name of the verified token.
    #[serde(default, borrow, skip_serializing_if = "Option::is_none")]
    pub token: Option<Cow<'a, str>>,
    #[serde(default, borrow, skip_serializing_if = "Option::is_none")]
    pub pass_kind: Option<&'a str>,
    /// The function has `wake_on = "click"`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub click_required: bool,
    /// The request was the waiting page's POST, which precedes admission.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pass_action: bool,
    /// The method that a CORS preflight asks permission for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preflight: Option<String>,
    /// The path of a referrer on the same host.
    #[serde(default, borrow, skip_serializing_if = "str::is_empty")]
    pub referrer_path: Cow<'a, str>,
    /// The results of `match.headers`, by rule name.
    #[serde(default, borrow, skip_serializing_if = "BTreeMap::is_empty")]
    pub header_matches: BTreeMap<String, &'a str>,
    /// The results of `auth`, by rule name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub auth: BTreeMap<String, TokenResult>,
}

/// The result of one `auth` rule.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TokenResult {
    /// Holds the token's name, made unique within its file.
    Accepted(String),
    Rejected,
    /// The token's header occurs more than once.
    Repeated,
}

impl AccessLogEntry<'_> {
    /// Enqueues this entry on `writer`, truncated to [`MAX_LINE_BYTES`].
    pub fn write_to(&self, writer: &NonBlockingWriter) {
        thread_local!(static LINE_BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        LINE_BUFFER.with_borrow_mut(|line| {
            if self.encode_bounded_line(line).is_ok() {
                writer.push_line(line);
            }
        });
    }

    /// Measures the encoded line instead of the fields, so a normal request needs no extra pass.
    fn encode_bounded_line(&self, line: &mut Vec<u8>) -> serde_json::Result<()> {
        self.encode_line(line)?;
        if line.len() <= MAX_LINE_BYTES {
            return Ok(());
        }
        let mut entry = self.clone();
        // The referrer is dropped first, because no route or rule depends on it.
        if !entry.referrer_path.is_empty() {
            entry.referrer_path = Cow::default();
            return entry.encode_bounded_line(line);
        }
        entry.truncate_client_fields(line.len() - MAX_LINE_BYTES);
        entry.encode_line(line)
    }

    fn encode_line(&self, line: &mut Vec<u8>) -> serde_json::Result<()> {
        line.clear();
        serde_json::to_writer(&mut *line, self)?;
        line.push(b'\n');
        Ok(())
    }

    /// Removes `excess_bytes` of JSON from the client-controlled fields. The allocation is max-min
    /// fair, so that one oversized field does not truncate the others.
    fn truncate_client_fields(&mut self, excess_bytes: usize) {
        let fields = [&mut self.method, &mut self.host, &mut self.path, &mut self.user_agent];
        let mut fields =
            fields.map(|field| (field.bytes().map(get_json_size).sum::<usize>(), field));
        fields.sort_by_key(|(size, _)| *size);
        let total_size: usize = fields.iter().map(|(size, _)| size).sum();
        let mut budget = total_size.saturating_sub(excess_bytes).max(MIN_CLIENT_FIELD_BYTES);
        let field_count = fields.len();
        for (index, (size, field)) in fields.into_iter().enumerate() {
            let share = budget / (field_count - index);
            if size > share {
                *field = truncate_json_string(field, share).into();
            }
            budget -= size.min(share);
        }
    }
}

/// Returns a prefix of `text` plus [`TRUNCATION_MARKER`], at most `max_bytes` after JSON escaping.
fn truncate_json_string(text: &str, max_bytes: usize) -> String {
    let mut size = TRUNCATION_MARKER.len();
    let is_within_limit = |byte: &u8| {
        size += get_json_size(*byte);
        size <= max_bytes
    };
    let mut end = text.bytes().take_while(is_within_limit).count();
    while !text.is_char_boundary(end) {
        end -= 1;
    }
    format!("{}{TRUNCATION_MARKER}", &text[..end])
}

/// The size of `byte` in a JSON string, as `serde_json` escapes it.
fn get_json_size(byte: u8) -> usize {
    match byte {
        b'"' | b'\\' | b'\x08' | b'\t' | b'\n' | b'\x0c' | b'\r' => 2,
        ..b' ' => 6,
        _ => 1,
    }
}

/// Opens `path` for appending, and creates it with mode 0640 if absent. `-` is standard output.
pub fn open_log_file(path: &Path) -> io::Result<Box<dyn Write + Send>> {
    if path.as_os_str() == "-" {
        return Ok(Box::new(io::stdout()));
    }
    Ok(Box::new(std::fs::OpenOptions::new().mode(0o640).append(true).create(true).open(path)?))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Returns the size and the JSON of the line that is written for these field values.
    fn encode_entry([method, host, path, user_agent]: [&str; 4]) -> (usize, Value) {
        let input = json!({
            "time": "2024-01-01T00:00:00Z", "request_id": "1", "client": "192.0.2.1",
            "method": method, "host": host, "path": path, "user_agent": user_agent,
            "status": 429, "request_bytes": 0, "response_bytes": 0, "duration_ms": 1.0,
        });
        let entry = AccessLogEntry::deserialize(&input).expect("valid entry");
        let mut line = Vec::new();
        entry.encode_bounded_line(&mut line).expect("serializable entry");
        (line.len(), serde_json::from_slice(&line).expect("valid JSON"))
    }

    #[test]
    fn fields_are_unchanged_if_line_is_within_limit() {
        let path = "/a".repeat(350);
        assert_eq!(encode_entry(["GET", "app.test", &path, "curl"]).1["path"], path);
    }

    #[test]
    fn oversized_field_does_not_truncate_other_fields() {
        let user_agent = "u".repeat(300);
        let (size, line) = encode_entry(["GET", "app.test", &"/a".repeat(30_000), &user_agent]);
        assert_eq!(size, MAX_LINE_BYTES);
        assert_eq!(line["user_agent"], user_agent);
        let path = line["path"].as_str().expect("string");
        assert!(path.starts_with(&"/a".repeat(200)) && path.ends_with("..."), "{path}");
    }

    #[test]
    fn line_limit_includes_json_escapes_and_multibyte_characters() {
        for character in ["a", "\"", "\\", "\t", "\u{1}", "\u{7f}", "é", "\u{fffd}", "\u{1f600}"] {
            let text = character.repeat(10_000);
            let (size, _) = encode_entry([text.as_str(); 4]);
            assert!((1000..=MAX_LINE_BYTES).contains(&size), "{character:?}: {size}");
        }
    }
}
