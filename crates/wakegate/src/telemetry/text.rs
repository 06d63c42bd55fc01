//! Escaping and truncation of untrusted text for logs, status and terminals.

/// Maximum size of one request field in the process log and in status, after escaping.
const MAX_FIELD_BYTES: usize = 256;

/// Decodes `bytes` as lossy UTF-8, and escapes line breaks, terminal control characters and
/// bidirectional overrides.
pub fn escape_control_chars(bytes: &[u8]) -> String {
    escape_with_limit(bytes, usize::MAX)
}

/// Like [`escape_control_chars`], but returns at most [`MAX_FIELD_BYTES`] bytes.
pub fn truncate_for_log(bytes: &[u8]) -> String {
    escape_with_limit(bytes, MAX_FIELD_BYTES)
}

/// Escapes a prefix of `bytes`. `max_bytes` bounds the output, since escaping can multiply the
/// size by six. An escape sequence is never split.
pub(super) fn escape_with_limit(bytes: &[u8], max_bytes: usize) -> String {
    let prefix = &bytes[..bytes.len().min(max_bytes)];
    let mut escaped = String::with_capacity(prefix.len());
    for character in String::from_utf8_lossy(prefix).chars() {
        let previous_length = escaped.len();
        if needs_escape(character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
        if escaped.len() > max_bytes {
            escaped.truncate(previous_length);
            break;
        }
    }
    escaped
}

fn needs_escape(character: char) -> bool {
    let is_separator_or_bidi =
        matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    is_separator_or_bidi || (character.is_control() && character != '\t')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_and_bidi_characters_are_escaped() {
        let escaped = escape_control_chars("é\t\n\u{1b}\u{9b}\u{202e}".as_bytes());
        assert_eq!(escaped, "é\t\\n\\u{1b}\\u{9b}\\u{202e}");
    }

    #[test]
    fn truncation_limit_applies_after_escaping() {
        assert_eq!(truncate_for_log(&[b'a'; 1000]), "a".repeat(256));
        assert_eq!(truncate_for_log(&[0x1b; 1000]), "\\u{1b}".repeat(42));
        assert_eq!(truncate_for_log(&[0xff; 1000]), "\u{fffd}".repeat(85));
    }
}
