//! Parses one physical line: removes its wrappers, joins fragments, and applies the formats.

use std::borrow::Cow;

use super::entry::LogEntry;
use super::formats::{FormatParser, LineError, ParseOptions};
use super::line_reader::MAX_LINE_BYTES;
use super::wrapper::{Fragment, is_marker_line, strip_wrapper};

const MAX_WRAPPER_DEPTH: usize = 6;

/// The parser of one log.
pub struct LineParser {
    formats: FormatParser,
    has_pattern: bool,
    /// The partial line of standard output and of standard error.
    partial_lines: [String; 2],
}

impl LineParser {
    pub fn new(options: &ParseOptions) -> Self {
        Self {
            formats: FormatParser::new(options),
            has_pattern: options.pattern.is_some(),
            partial_lines: Default::default(),
        }
    }

    /// After [`LineError::Ambiguous`], call [`Self::resolve_ambiguities`] and pass `line` again.
    pub fn parse_line(&mut self, line: &str) -> Result<LogEntry, LineError> {
        self.parse_at_depth(line, 0)
    }

    /// Decides how ambiguous fields are read from `sample`: the ambiguous line and those after it.
    /// The error names the field that `sample` leaves ambiguous.
    pub fn resolve_ambiguities<'a>(
        &mut self,
        sample: impl Iterator<Item = Cow<'a, str>>,
    ) -> Result<(), String> {
        let partial_lines = self.partial_lines.clone();
        for line in sample {
            // Parsing records the evidence. The entry is built again when the line is consumed.
            let _ = self.parse_line(&line);
        }
        self.partial_lines = partial_lines;
        self.formats.resolve_ambiguities()
    }

    /// Returns a note for each assumption that was made about the lines parsed so far.
    pub fn describe_assumptions(&self) -> Vec<String> {
        let mut notes = self.formats.describe_assumptions();
        if self.partial_lines.iter().any(|line| !line.is_empty()) {
            notes.push("a container log ends with a partial line, which was skipped".into());
        }
        notes
    }

    /// `depth` is the number of wrappers that were removed to get `line`.
    fn parse_at_depth(&mut self, line: &str, depth: usize) -> Result<LogEntry, LineError> {
        let text = line.trim_ascii();
        if text.is_empty() {
            return Err(LineError::Incomplete);
        }
        // Servers escape a carriage return, so a raw one separates several lines.
        if memchr::memchr(b'\r', text.as_bytes()).is_some() {
            return Err(LineError::UnknownFormat);
        }
        // A user's pattern could match part of a wrapper, so it gets the innermost text first.
        if self.has_pattern {
            return match self.parse_wrapped_line(line, depth) {
                Err(LineError::UnknownFormat | LineError::InvalidField(_)) => {
                    self.formats.parse_line(text)
                }
                result => result,
            };
        }
        // The built-in formats reject wrapped lines, so an unwrapped log needs no regex search.
        match self.formats.parse_line(text) {
            Err(LineError::UnknownFormat) => self.parse_wrapped_line(line, depth),
            result => result,
        }
    }

    fn parse_wrapped_line(&mut self, line: &str, depth: usize) -> Result<LogEntry, LineError> {
        if is_marker_line(line) {
            return Err(LineError::NotRequest);
        }
        if depth == MAX_WRAPPER_DEPTH {
            return Err(LineError::UnknownFormat);
        }
        // Trailing whitespace is kept, because a fragment may end in it.
        let payload = strip_wrapper(line.trim_ascii_start()).ok_or(LineError::UnknownFormat)?;
        match payload.fragment {
            Some(fragment) => self.parse_fragment(&payload.text, fragment, depth + 1),
            None => self.parse_at_depth(&payload.text, depth + 1),
        }
    }

    /// Appends `text` to the partial line of its stream, and parses that line if it is complete.
    fn parse_fragment(
        &mut self,
        text: &str,
        fragment: Fragment,
        depth: usize,
    ) -> Result<LogEntry, LineError> {
        let stream_index = usize::from(fragment.is_stderr);
        let mut line = std::mem::take(&mut self.partial_lines[stream_index]);
        let previous_length = line.len();
        if previous_length <= MAX_LINE_BYTES {
            line.push_str(text);
        }
        if fragment.is_partial {
            self.partial_lines[stream_index] = line;
            return Err(LineError::Incomplete);
        }
        if line.len() > MAX_LINE_BYTES {
            return Err(LineError::InvalidField(format!("line exceeds {MAX_LINE_BYTES} bytes")));
        }
        let result = self.parse_at_depth(&line, depth);
        if matches!(result, Err(LineError::Ambiguous)) {
            // The caller passes the last fragment again.
            line.truncate(previous_length);
            self.partial_lines[stream_index] = line;
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const COMBINED: &str =
        r#"192.0.2.1 - - [17/May/2015:10:00:00 +0000] "GET /a HTTP/1.1" 200 5 "-" "a | b: c""#;
    const CADDY: &str = r#"{"ts":1431856800.5,"status":200,"request":{"remote_ip":"192.0.2.1","method":"GET","uri":"/a"}}"#;
    const HAPROXY: &str = r#"192.0.2.1:5 [17/May/2015:10:00:00.1] a b/c 0/0/0/0/1 200 4 - - ---- 1/1/0/0/0 0/0 "GET /a HTTP/1.1""#;
    const ENVOY: &str =
        r#"[2015-05-17T10:00:00.000Z] "GET /a HTTP/2" 200 - 0 5 3 2 "192.0.2.1" "b" "c" "d" "e""#;
    const TIME: &str = "2027-01-08T10:13:36.171733123Z";

    /// Parses `lines`, and returns the debug representation of the last one's result.
    fn parse_lines(options: &ParseOptions, lines: &[&str]) -> String {
        let mut parser = LineParser::new(options);
        let mut result = Err(LineError::Incomplete);
        for line in lines {
            result = parser.parse_line(line);
        }
        format!("{result:?}")
    }

    fn wrap_in_every_format(line: &str) -> Vec<String> {
        let prefixes = [
            "web-1  | ",
            "proxy_web_1 | ",
            "\x1b[36mweb-1  | \x1b[0m",
            &format!("web-1  | {TIME} "),
            "site_web.1.x7k2m9@node-1    | ",
            "[web] | ",
            "3f2a9c81d0be ",
            &format!("{TIME} "),
            &format!("{TIME} stdout F "),
            &format!("[pod/web-5d4f-x2x9z/nginx] {TIME} "),
            "web-5d4f-x2x9z nginx ",
            "Jan 08 10:13:36 host nginx[12]: ",
            "Jan  8 10:13:36 10.0.0.5 nginx: ",
            "Jan 08 10:13:36.171733 host docker/3f2a[12]: web-1  | ",
            "<134>Jan  8 10:13:36 haproxy[17]: ",
            "<6>",
            "2027-01-08T10:13:36+0000 10.0.0.5 nginx[12]: ",
            "Fri 2027-01-08 10:13:36 UTC host nginx.service[12]: ",
            "1799403212.677636 host nginx[12]: ",
            "[  12.345678] host nginx[12]: ",
            &format!("{TIME} app[web.1]: "),
            &format!("<134>1 {TIME} 10.0.0.5 nginx 17 - - "),
            &format!(r#"<134>1 {TIME} host nginx 17 - [meta id="a\]"][b] "#),
        ];
        let mut lines: Vec<_> = prefixes.iter().map(|prefix| format!("{prefix}{line}")).collect();
        let records = [
            json!({ "log": format!("{line}\r\n"), "stream": "stdout", "time": TIME }),
            json!({ "MESSAGE": line, "_PID": "12" }),
            json!({ "MESSAGE": line.as_bytes() }),
        ];
        lines.extend(records.map(|record| record.to_string()));
        lines
    }

    #[test]
    fn wrapped_line_gives_the_entry_of_the_bare_line() {
        let options = ParseOptions::default();
        let named = COMBINED.replace("192.0.2.1", "a.test");
        let listed = COMBINED.replace("192.0.2.1", "192.0.2.1, 10.0.0.1");
        for line in [COMBINED, &named, &listed, CADDY, HAPROXY, ENVOY] {
            let expected = parse_lines(&options, &[line]);
            assert!(expected.starts_with("Ok"), "{line}: {expected}");
            for wrapped in wrap_in_every_format(line) {
                assert_eq!(parse_lines(&options, &[&wrapped]), expected, "{wrapped}");
            }
        }
    }

    #[test]
    fn pattern_is_applied_inside_the_wrapper() {
        let pattern = r"^(?<client>\S+) .*at=(?<time>\d+) (?<path>\S+)".parse().ok();
        let options = ParseOptions { pattern, ..ParseOptions::default() };
        let line = "192.0.2.1 at=1431856800 /a";
        let expected = parse_lines(&options, &[line]);
        assert!(expected.contains("192.0.2.1"), "{expected}");
        for wrapped in wrap_in_every_format(line) {
            assert_eq!(parse_lines(&options, &[&wrapped]), expected, "{wrapped}");
        }
    }

    #[test]
    fn unknown_prefix_is_not_read_as_the_client() {
        for prefix in ["web > ", "a b c ", "10.0.0.5 > ", "web - ", "10.0.0.5 10.0.0.6 "] {
            let result = parse_lines(&ParseOptions::default(), &[&format!("{prefix}{COMBINED}")]);
            assert_eq!(result, "Err(UnknownFormat)", "{prefix}");
        }
    }

    #[test]
    fn fragments_are_joined_for_each_stream() {
        let options = ParseOptions::default();
        let line = COMBINED.replace("/a", &format!("/{}", "a".repeat(20_000)));
        let expected = parse_lines(&options, &[&line]);

        let (head, tail) = line.split_at("192.0.2.1 ".len());
        let cri = [
            format!("{TIME} stdout P {head}"),
            format!("{TIME} stderr F unrelated"),
            format!("{TIME} stdout F {tail}"),
        ];
        assert_eq!(parse_lines(&options, &cri.each_ref().map(String::as_str)), expected);

        let (head, tail) = line.split_at(16 << 10);
        let docker = [head, &format!("{tail}\n")].map(|text| json!({ "log": text }).to_string());
        assert_eq!(parse_lines(&options, &docker.each_ref().map(String::as_str)), expected);
    }
}
