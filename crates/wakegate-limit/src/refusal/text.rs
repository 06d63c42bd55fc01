//! Value formatting shared by the response body and the header fields.

/// Appends `text` to `output` as a quoted string that is valid both in JSON and in a structured
/// field. Every byte other than an ASCII letter, a digit, `-` or `.` becomes `_`.
pub(super) fn push_quoted(output: &mut Vec<u8>, text: &[u8]) {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() | (byte == b'-') | (byte == b'.');
    output.push(b'"');
    output.extend(text.iter().map(|&byte| if is_allowed(byte) { byte } else { b'_' }));
    output.push(b'"');
}

/// Converts `nanos` to seconds. It rounds up, so that a client never retries too early.
pub(super) fn round_up_to_seconds(nanos: u64) -> u64 {
    nanos.div_ceil(1_000_000_000)
}
