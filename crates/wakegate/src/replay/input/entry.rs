//! The format-independent representation of one logged request.

use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::admission::HeaderResults;
use crate::telemetry::LifecycleEvent;
use crate::wake_pass::PassKind;

/// One item of the time-ordered input.
#[derive(Debug, Serialize, Deserialize)]
pub enum LogRecord {
    Request(LogEntry),
    /// A start or a crash at the live gateway, which its access log reports on a later line.
    Lifecycle {
        time_nanos: u64,
        event: Box<LifecycleEvent>,
    },
}

/// One request from an access log.
#[derive(Debug, Serialize, Deserialize)]
pub struct LogEntry {
    /// The arrival time, in Unix nanoseconds.
    pub time_nanos: u64,
    pub duration: Option<Duration>,
    /// The size of the request body.
    pub request_bytes: Option<u64>,
    /// The response status, if the server sent one.
    pub status: Option<u16>,
    /// `None` if the log has a host name for the client, or no client.
    pub client_ip: Option<IpAddr>,
    pub text: PackedFields,
    pub native: Option<Box<NativeFields>>,
}

/// The fields that only wakegate's own access log has.
#[derive(Debug, Serialize, Deserialize)]
pub struct NativeFields {
    /// The name and value digest of each header that a rule is keyed by.
    pub key_headers: Vec<(String, String)>,
    /// The name of the refusal kind that the live gateway recorded.
    pub refusal: Option<String>,
    /// How long the request waited for a wake.
    pub wake_wait: Option<Duration>,
    /// The request ended before the wake did: it got the waiting page, or its client disconnected.
    pub is_wake_abandoned: bool,
    /// The request found that its awake function had crashed.
    pub has_found_crash: bool,
    /// The request had no `Content-Length`.
    pub is_chunked: bool,
    pub is_internal: bool,
    pub is_upgrade: bool,
    pub is_grpc: bool,
    pub is_navigation: bool,
    /// The head failed validation.
    pub is_malformed: bool,
    pub stage: RequestStage,
    /// The response was the waiting page.
    pub has_waiting_page: bool,
    /// `None` if the live function required no pass.
    pub pass: Option<LoggedPass>,
    pub preflight_method: Option<String>,
    pub header_results: HeaderResults,
    /// Moved into separate [`LogRecord::Lifecycle`] records before the entries are ordered.
    pub lifecycle_events: Vec<LifecycleEvent>,
}

/// How far a request got in the live pipeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RequestStage {
    /// The HTTP parser rejected it, so it has no route.
    Unparsable,
    /// It was the waiting page's POST, which is answered before admission.
    PassAction,
    Admission,
}

/// The wake pass of a request whose live function required one.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LoggedPass {
    /// `None` if the request had no valid pass.
    pub kind: Option<PassKind>,
    pub was_click_required: bool,
}

/// The text fields of a request. A field that the log lacks is empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TextFields<'a> {
    pub method: &'a str,
    pub host: &'a str,
    /// The path, without the query.
    pub path: &'a str,
    pub user_agent: &'a str,
    pub referrer: &'a str,
    /// The `X-Forwarded-For` hops that precede the client.
    pub forwarded_for: &'a str,
    /// The client's host name, if the log has that instead of an address.
    pub client_name: &'a str,
}

/// [`TextFields`] stored in one allocation.
#[derive(Debug, Serialize, Deserialize)]
pub struct PackedFields {
    text: Box<str>,
    /// The end offset in `text` of each field.
    end_offsets: [u32; 7],
}

impl LogRecord {
    /// Returns the time of the record, in Unix nanoseconds.
    pub fn get_time_nanos(&self) -> u64 {
        match self {
            Self::Request(entry) => entry.time_nanos,
            Self::Lifecycle { time_nanos, .. } => *time_nanos,
        }
    }

    /// Returns the time of the record, since the Unix epoch.
    pub fn get_time(&self) -> Duration {
        Duration::from_nanos(self.get_time_nanos())
    }

    /// Returns the approximate number of bytes that the record occupies.
    pub fn get_memory_size(&self) -> usize {
        let heap_bytes = match self {
            Self::Request(LogEntry { text, native: None, .. }) => text.text.len(),
            Self::Request(entry) => entry.text.text.len() + size_of::<NativeFields>(),
            Self::Lifecycle { event, .. } => event.function.len(),
        };
        size_of::<Self>() + heap_bytes
    }
}

impl PackedFields {
    pub fn pack(fields: TextFields<'_>) -> Self {
        let TextFields { method, host, path, user_agent, referrer, forwarded_for, client_name } =
            fields;
        let values = [method, host, path, user_agent, referrer, forwarded_for, client_name];
        let mut text = String::with_capacity(values.iter().map(|value| value.len()).sum());
        let mut append_field = |value: &str| {
            text.push_str(value);
            text.len() as u32
        };
        let end_offsets = [
            append_field(method),
            append_field(host),
            append_field(path),
            append_field(user_agent),
            append_field(referrer),
            append_field(forwarded_for),
            append_field(client_name),
        ];
        Self { text: text.into(), end_offsets }
    }

    pub fn unpack(&self) -> TextFields<'_> {
        let get_field = |index: usize| {
            let start = if index == 0 { 0 } else { self.end_offsets[index - 1] };
            &self.text[start as usize..self.end_offsets[index] as usize]
        };
        TextFields {
            method: get_field(0),
            host: get_field(1),
            path: get_field(2),
            user_agent: get_field(3),
            referrer: get_field(4),
            forwarded_for: get_field(5),
            client_name: get_field(6),
        }
    }
}

#[cfg(test)]
impl LogRecord {
    /// Builds a request for `path` that arrives at `time_secs`.
    pub fn build_for_test(time_secs: u64, path: &str) -> Self {
        Self::Request(LogEntry {
            time_nanos: time_secs * 1_000_000_000,
            duration: None,
            request_bytes: None,
            status: None,
            client_ip: None,
            text: PackedFields::pack(TextFields { path, ..TextFields::default() }),
            native: None,
        })
    }

    pub fn get_path_for_test(&self) -> String {
        let Self::Request(entry) = self else { panic!("expected a request") };
        entry.text.unpack().path.into()
    }
}
