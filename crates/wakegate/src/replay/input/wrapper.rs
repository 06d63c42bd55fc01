//! Removes the framing that container runtimes, the journal and syslog add to a log line.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;
use serde::Deserialize;

/// Docker splits a line into records of this size, of which only the last ends in a newline.
const DOCKER_FRAGMENT_BYTES: usize = 16 << 10;

const ISO_TIME: &str = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)";
const CLOCK_TIME: &str = r"\d\d:\d\d:\d\d(?:\.\d+)?";

/// One text prefix. The first alternative that matches is used, so longer forms come first.
static PREFIX: LazyLock<Regex> = LazyLock::new(|| {
    // Syslog's two time formats, then journalctl's short-full, short-unix and short-monotonic.
    let syslog_time = format!(
        r"{ISO_TIME}|[^ ]+ +\d\d? {CLOCK_TIME}|\w+ \d{{4}}-\d\d-\d\d {CLOCK_TIME} [^ ]+|\d{{9,10}}\.\d+|\[ *\d+\.\d+\]"
    );
    let alternatives = [
        // RFC 5424: priority, version, time, host, application, process, message id and data.
        r#"<\d+>1 (?:[^ ]+ ){5}(?:-|(?:\[(?:[^\]\\]|\\.)*\])+) \x{feff}?"#.into(),
        // A syslog priority.
        r"<\d+>".into(),
        // Syslog and journalctl: time, optional host, and tag.
        format!(r"(?:{syslog_time}) (?:[^ ]+ )?[\w./@()-]+(?:\[[^ \]]+\])?: "),
        // docker, podman and kubectl with --timestamps.
        format!("{ISO_TIME} "),
        // Docker Compose and Swarm.
        r"[\w.@-]+ +\| ?".into(),
        // kubectl --prefix and podman-compose.
        r"\[[A-Za-z][\w./-]*\] +(?:\| )?".into(),
        // podman pod logs: a short container id.
        "[0-9a-f]{12} ".into(),
        // stern: a generated pod name and a container name.
        "[a-z0-9-]+-(?:[a-z0-9]{5}|[0-9]+) [a-z][a-z0-9-]* ".into(),
    ];
    compile_regex(&format!("^(?:{})", alternatives.join("|")))
});

/// The CRI log format of containerd, CRI-O and Podman. The tag `P` marks a partial line.
static CRI_PREFIX: LazyLock<Regex> =
    LazyLock::new(|| compile_regex(&format!("^{ISO_TIME} std(?:out|err) [FP](?: |$)")));

static ANSI_ESCAPE: LazyLock<Regex> = LazyLock::new(|| compile_regex(r"\x1b\[[0-9;]*[mK]"));

/// The content of one wrapper.
#[derive(Debug, PartialEq, Eq)]
pub struct Payload<'a> {
    pub text: Cow<'a, str>,
    /// Set by the wrappers that split long lines.
    pub fragment: Option<Fragment>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fragment {
    /// The two output streams are split independently, and their fragments may interleave.
    pub is_stderr: bool,
    /// The line continues in the next fragment of the same stream.
    pub is_partial: bool,
}

/// A record of Docker's `json-file` driver or of `journalctl --output json`.
#[derive(Deserialize)]
struct JsonRecord {
    log: Option<String>,
    stream: Option<String>,
    #[serde(rename = "MESSAGE")]
    message: Option<JournalValue>,
    #[serde(rename = "CONTAINER_PARTIAL_MESSAGE")]
    partial_marker: Option<String>,
}

/// The journal writes a value that has control characters as an array of bytes.
#[derive(Deserialize)]
#[serde(untagged)]
enum JournalValue {
    Text(String),
    Bytes(Vec<u8>),
}

/// Removes the outermost wrapper from `line`. Returns `None` if it has none.
pub fn strip_wrapper(line: &str) -> Option<Payload<'_>> {
    if line.starts_with('{') {
        return parse_json_record(line);
    }
    if let Cow::Owned(text) = ANSI_ESCAPE.replace_all(line, "") {
        return Some(Payload { text: text.into(), fragment: None });
    }
    if let Some(prefix) = CRI_PREFIX.find(line) {
        let fragment = Fragment {
            is_stderr: prefix.as_str().contains("stderr"),
            is_partial: prefix.as_str().trim_end().ends_with('P'),
        };
        return Some(Payload { text: line[prefix.end()..].into(), fragment: Some(fragment) });
    }
    let prefix = PREFIX.find(line)?;
    Some(Payload { text: line[prefix.end()..].into(), fragment: None })
}

/// Returns whether `line` is a marker that journalctl or Compose prints between log lines.
pub fn is_marker_line(line: &str) -> bool {
    (line.starts_with("-- ") && line.ends_with(" --")) || line.starts_with("Attaching to ")
}

fn parse_json_record(line: &str) -> Option<Payload<'static>> {
    let record: JsonRecord = serde_json::from_str(line).ok()?;
    let is_partial = match &record.log {
        Some(text) => text.len() >= DOCKER_FRAGMENT_BYTES && !text.ends_with('\n'),
        None => record.partial_marker.is_some(),
    };
    let text = match record.message {
        Some(JournalValue::Text(text)) => text,
        Some(JournalValue::Bytes(bytes)) => String::from_utf8_lossy(&bytes).into_owned(),
        None => record.log?,
    };
    let is_stderr = record.stream.as_deref() == Some("stderr");
    Some(Payload { text: text.into(), fragment: Some(Fragment { is_stderr, is_partial }) })
}

fn compile_regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("a built-in wrapper pattern is valid")
}
