//! The default text formats of HAProxy, Envoy, AWS ALB and nginx-proxy-manager, as patterns.

use std::sync::LazyLock;

use super::LineError;
use super::pattern::LinePattern;
use super::time::TimeParser;
use crate::replay::input::entry::LogEntry;

/// `option httplog` and `option httpslog`. The fifth timer is the total duration. Captured headers
/// are unnamed, so they are skipped. HAProxy truncates a long line inside the request.
const HAPROXY: &str = concat!(
    r"^(?<client>[0-9a-fA-F:.]+|unix):[0-9]+ \[(?<time>[^\]]+)\] [^ ]+ [^ ]+ ",
    r"(?:-?[0-9]+/){4}\+?(?<duration_ms>-?[0-9]+) (?<status>-?[0-9]+) ",
    r#"[^"]*"(?<request>[^"]*)"#,
);

/// Envoy's default format, which has no peer address, and Istio's extension of it, which does.
const ENVOY: &str = concat!(
    r#"^\[(?<time>[^\]]+)\] "(?<request>.*?)" (?<status>[0-9]+) [^ ]+ "#,
    r#"(?:[^ ]+ [^ ]+ "[^"]*" )?"#,
    r"(?<request_bytes>[0-9]+) [0-9]+ (?<duration_ms>[0-9]+|-) [^ ]+ ",
    r#""(?<forwarded_for>.*?)" "(?<user_agent>.*)" "[^"]*" "(?<host>[^"]*)" "[^"]*""#,
    r"(?: [^ ]+ [^ ]+ [^ ]+ (?<client>[^ ]+):[0-9]+ [^ ]+ [^ ]+)?$",
);

/// The first time is that of the response, and `request_creation_time` is the arrival.
/// `received_bytes` includes the headers, so it is not the body size.
const AWS_ALB: &str = concat!(
    r"^(?:https?|h2|grpcs?|wss?) (?<end_time>[^ ]+) [^ ]+ (?<client>[^ ]+):[0-9]+ [^ ]+ ",
    r"(?:[-0-9.]+ ){3}(?<status>[0-9]+|-) [^ ]+ [0-9]+ [0-9]+ ",
    r#""(?<request>(?:[^"\\]|\\.)*)" "(?<user_agent>(?:[^"\\]|\\.)*)""#,
    r#"(?: [^ ]+ [^ ]+ [^ ]+ "[^"]*" "[^"]*" "[^"]*" [^ ]+ (?<time>[^ ]+))?"#,
);

/// The `proxy` and `standard` formats. The first has the upstream's statuses before the status.
const NGINX_PROXY_MANAGER: &str = concat!(
    r#"^\[(?<time>[^\]]+)\] (?:[^"]* )?(?<status>[0-9]{3}) - (?<method>[^ ]+) https? "#,
    r#"(?<host>[^ ]*) "(?<path>[^"]*)" \[Client (?<client>[^\]]+)\] "#,
    r#"[^"]*"(?<user_agent>[^"]*)" "(?<referrer>[^"]*)""#,
);

static PATTERNS: LazyLock<[LinePattern; 4]> = LazyLock::new(|| {
    [HAPROXY, ENVOY, AWS_ALB, NGINX_PROXY_MANAGER]
        .map(|pattern| pattern.parse().expect("a built-in format pattern is valid"))
});

pub fn parse_line(line: &str, time_parser: &mut TimeParser) -> Result<LogEntry, LineError> {
    if line.starts_with("Connect from ") {
        return Err(LineError::InvalidField("no request (HAProxy needs option httplog)".into()));
    }
    for pattern in PATTERNS.iter() {
        match pattern.parse_line(line, time_parser) {
            Err(LineError::UnknownFormat) => {}
            result => return result,
        }
    }
    Err(LineError::UnknownFormat)
}
