//! The `tokens_file` of an `auth` rule.

use std::io;
use std::sync::Arc;

use super::secret::Secret;
use crate::telemetry::truncate_for_log;

/// One line of a `tokens_file`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenEntry {
    pub token: Secret,
    /// Shown in logs and status. The default is `line N`.
    pub name: Arc<str>,
}

/// Parses `content`, which is UTF-8 or has a UTF-16 byte order mark. Names and comments may be in
/// another encoding.
///
/// Fails for a binary file, whose short fragments would be guessable tokens.
pub(super) fn parse_tokens_file(content: Vec<u8>) -> io::Result<Vec<TokenEntry>> {
    let text = match content.as_slice() {
        [0xff, 0xfe, units @ ..] => decode_utf16(units, u16::from_le_bytes),
        [0xfe, 0xff, units @ ..] => decode_utf16(units, u16::from_be_bytes),
        bytes => String::from_utf8_lossy(bytes).into_owned(),
    };
    let entries = parse_tokens(&text);
    let is_control = |character: char| character.is_ascii_control() && !character.is_whitespace();
    let is_undecodable =
        |entry: &TokenEntry| entry.token.expose().contains(char::REPLACEMENT_CHARACTER);
    if text.contains(is_control) || entries.iter().any(is_undecodable) {
        return Err(io::Error::other("expected UTF-8 text, or UTF-16 with a byte order mark"));
    }
    Ok(entries)
}

fn decode_utf16(bytes: &[u8], read_unit: fn([u8; 2]) -> u16) -> String {
    let units: Vec<_> = bytes.chunks_exact(2).map(|pair| read_unit([pair[0], pair[1]])).collect();
    String::from_utf16_lossy(&units)
}

/// Parses `text`, which has one token a line, optionally followed by whitespace and a name. A `#`
/// at the start of a line or after whitespace starts a comment.
pub fn parse_tokens(text: &str) -> Vec<TokenEntry> {
    let mut entries = Vec::new();
    let text = text.replace("\r\n", "\n");
    for (index, line) in text.split(['\n', '\r']).enumerate() {
        // Concatenating files can put a BOM at the start of any line.
        let words = line.trim_start_matches('\u{feff}').split_whitespace();
        let mut words = words.take_while(|word| !word.starts_with('#'));
        // These words, and punctuation such as `//`, would be guessable tokens with a secret as
        // their name.
        let is_header_prefix = |word: &str| {
            word.eq_ignore_ascii_case("authorization:") || word.eq_ignore_ascii_case("bearer")
        };
        let Some(token) = words.find(|word| !is_header_prefix(word)) else { continue };
        if token.bytes().all(|byte| byte.is_ascii_punctuation()) {
            continue;
        }
        let mut name = truncate_for_log(words.collect::<Vec<_>>().join(" ").as_bytes());
        if name.is_empty() {
            name = format!("line {}", index + 1);
        }
        entries.push(TokenEntry { token: token.to_owned().into(), name: name.into() });
    }
    entries
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_blank_lines_bom_and_line_endings_are_ignored() {
        let entries = parse_tokens("\u{feff}# keys\r\n\r\n a#1\tbuild  server # old\r\nb\rc d\n");
        let pairs: Vec<_> =
            entries.iter().map(|entry| (&**entry.token.expose(), &*entry.name)).collect();
        assert_eq!(pairs, [("a#1", "build server"), ("b", "line 4"), ("c", "d")]);
    }

    fn parse_token_values(content: &[u8]) -> io::Result<Vec<String>> {
        let entries = parse_tokens_file(content.to_vec())?;
        Ok(entries.iter().map(|entry| entry.token.expose().to_string()).collect())
    }

    #[test]
    fn header_prefix_and_punctuation_are_not_tokens() {
        let content = b"Bearer a\nAuthorization: bearer b name\n// c\n; d\n---\nBearer";
        assert_eq!(parse_token_values(content).unwrap(), ["a", "b"]);
    }

    #[test]
    fn utf16_and_a_latin1_name_are_read() {
        for content in [&b"\xff\xfea\0\r\0\n\0"[..], b"\xfe\xff\0a", b"a J\xfcrgen # \xe9"] {
            assert_eq!(parse_token_values(content).unwrap(), ["a"]);
        }
    }

    #[test]
    fn binary_file_has_no_tokens() {
        for content in [&b"a\n\xff\x80"[..], b"a \x01", b"a\0b\0"] {
            assert!(parse_token_values(content).is_err(), "{}", content.escape_ascii());
        }
    }
}
