//! Normalization of paths and hosts for comparison. The upstream always receives the original.

use std::borrow::Cow;

use percent_encoding::percent_decode;
use smallvec::{SmallVec, smallvec};

/// A path in which each segment follows exactly one slash. The root is empty or `/`, and a
/// trailing slash may remain.
pub type NormalizedPath<'a> = Cow<'a, [u8]>;

/// Merges the slashes of `path` and percent-decodes each segment once. Case is preserved.
pub fn normalize_path(path: &[u8]) -> NormalizedPath<'_> {
    if is_normalized(path, |byte| byte == b'%') {
        return Cow::Borrowed(path);
    }
    let mut normalized = Vec::with_capacity(path.len());
    for segment in iter_segments(path) {
        normalized.push(b'/');
        for byte in percent_decode(segment) {
            // These two stay encoded, so that a decoded slash does not split its segment.
            match byte {
                b'/' => normalized.extend(b"%2F"),
                b'%' => normalized.extend(b"%25"),
                _ => normalized.push(byte),
            }
        }
    }
    Cow::Owned(normalized)
}

/// Normalizes `path` as lenient frameworks do: lowercase, without `;parameters`, and with `%2F`
/// and `\` as separators.
///
/// Frameworks differ in whether a parameter ends at a decoded slash, so a path with a `;` has two
/// results.
pub fn normalize_path_lenient(path: &[u8]) -> SmallVec<[NormalizedPath<'_>; 2]> {
    if is_normalized(path, |byte| matches!(byte, b'%' | b';' | b'\\' | b'A'..=b'Z' | 0x80..)) {
        return smallvec![Cow::Borrowed(path)];
    }
    let mut results = smallvec![decode_and_lowercase(iter_segments(path))];
    if path.contains(&b';') {
        results.push(decode_and_lowercase(iter_segments(path).map(strip_parameters)));
    }
    results
}

/// Every path that a lenient framework could read `path` as. Besides the results of
/// [`normalize_path_lenient`], a URL parser reads `//x/admin` as the host `x` and the path `/admin`.
pub fn get_lenient_readings(path: &[u8]) -> SmallVec<[NormalizedPath<'_>; 2]> {
    let is_separator = |byte: &u8| matches!(byte, b'/' | b'\\');
    let mut readings = normalize_path_lenient(path);
    let separator_count = path.iter().take_while(|byte| is_separator(byte)).count();
    if separator_count >= 2 {
        let after_separators = &path[separator_count..];
        let host_length = after_separators.iter().take_while(|byte| !is_separator(byte)).count();
        readings.extend(normalize_path_lenient(&after_separators[host_length..]));
    }
    readings
}

/// Whether servers could split `path` into segments differently: it has `//`, `;` or `\`, or an
/// encoded separator, or an escape that is itself encoded.
pub fn is_ambiguous_path(path: &[u8]) -> bool {
    let is_encoded_separator = |window: &[u8]| {
        [b"%2f", b"%5c", b"%3b"].iter().any(|escape| window.eq_ignore_ascii_case(*escape))
    };
    !is_normalized(path, |byte| byte == b';' || byte == b'\\')
        || path.windows(3).any(is_encoded_separator)
        || has_percent_escape(&Cow::from(percent_decode(path)))
}

/// Whether `text` has a `%` followed by two hexadecimal digits.
pub fn has_percent_escape(text: &[u8]) -> bool {
    text.windows(3).any(|window| window[0] == b'%' && window[1..].iter().all(u8::is_ascii_hexdigit))
}

/// Whether `path` has a `.` or `..` segment in any encoding.
pub fn has_dot_segment(path: &[u8]) -> bool {
    // Most dots precede a file extension, and such a path needs no normalization.
    let may_start_segment =
        |index: usize| path[index] == b'%' || index == 0 || matches!(path[index - 1], b'/' | b'\\');
    if !memchr::memchr2_iter(b'.', b'%', path).any(may_start_segment) {
        return false;
    }
    normalize_path_lenient(path)
        .iter()
        .flat_map(|normalized| iter_segments(normalized))
        .any(|segment| matches!(segment, b"." | b".."))
}

/// The prefixes of the normalized `path` that end on a segment boundary and have at most
/// `max_depth` segments, starting with the empty root.
pub fn iter_prefixes(path: &[u8], max_depth: usize) -> impl Iterator<Item = &[u8]> {
    let slash_indexes = (0..path.len()).filter(|&index| path[index] == b'/');
    let path_end = (!path.ends_with(b"/")).then_some(path.len());
    slash_indexes.chain(path_end).take(max_depth.saturating_add(1)).map(|end| &path[..end])
}

/// Whether `prefix` is a prefix of `path` that ends on a segment boundary. Both are normalized.
pub fn has_path_prefix(path: &[u8], prefix: &[u8]) -> bool {
    matches!(path.strip_prefix(prefix), Some([] | [b'/', ..]))
}

/// The non-empty segments of `path`.
pub fn iter_segments(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|segment| !segment.is_empty())
}

/// The original `path` without its first `segment_count` segments, or `/` if nothing remains.
pub fn strip_segments(path: &str, segment_count: usize) -> &str {
    let mut remainder = path;
    for _ in 0..segment_count {
        remainder = remainder.trim_start_matches('/');
        remainder = &remainder[remainder.find('/').unwrap_or(remainder.len())..];
    }
    if remainder.is_empty() { "/" } else { remainder }
}

/// The host of `authority` in lowercase, without port and trailing dot.
pub fn normalize_host(authority: &str) -> Cow<'_, str> {
    let host = strip_port(authority);
    let host = host.strip_suffix('.').unwrap_or(host);
    if host.bytes().any(|byte| byte.is_ascii_uppercase()) {
        return Cow::Owned(host.to_ascii_lowercase());
    }
    Cow::Borrowed(host)
}

/// `authority` without its `:port` suffix, if it has one.
pub fn strip_port(authority: &str) -> &str {
    let digit_count = authority.bytes().rev().take_while(u8::is_ascii_digit).count();
    authority[..authority.len() - digit_count].strip_suffix(':').unwrap_or(authority)
}

/// Percent-decodes `segments`, splits them again at `/` and `\`, and joins the lowercase results.
fn decode_and_lowercase<'a>(segments: impl Iterator<Item = &'a [u8]>) -> NormalizedPath<'static> {
    let mut decoded = Vec::new();
    for segment in segments {
        decoded.push(b'/');
        decoded.extend(percent_decode(segment));
    }
    let mut normalized = Vec::with_capacity(decoded.len());
    for segment in decoded.split(|&byte| byte == b'/' || byte == b'\\').map(strip_parameters) {
        if segment.is_empty() {
            continue;
        }
        normalized.push(b'/');
        match str::from_utf8(segment) {
            Ok(text) if !text.is_ascii() => normalized.extend(text.to_lowercase().bytes()),
            _ => normalized.extend(segment.iter().map(u8::to_ascii_lowercase)),
        }
    }
    Cow::Owned(normalized)
}

fn strip_parameters(segment: &[u8]) -> &[u8] {
    &segment[..segment.iter().position(|&byte| byte == b';').unwrap_or(segment.len())]
}

/// Whether `path` has neither repeated slashes nor a byte for which `needs_rewrite` holds.
fn is_normalized(path: &[u8], needs_rewrite: impl Fn(u8) -> bool) -> bool {
    !path.iter().any(|&byte| needs_rewrite(byte)) && !path.windows(2).any(|pair| pair == b"//")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn to_strings(paths: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<String> {
        paths.into_iter().map(|path| String::from_utf8(path.as_ref().to_vec()).unwrap()).collect()
    }

    #[test]
    fn normalization_merges_slashes_and_decodes_once() {
        assert_eq!(&*normalize_path(b"//a/%42%2Fc/%2541"), b"/a/B%2Fc/%2541");
    }

    #[test]
    fn lenient_normalization_lowercases_and_splits_at_encoded_separators() {
        assert_eq!(to_strings(normalize_path_lenient(b"/A%2Fb\\C")), ["/a/b/c"]);
    }

    #[test]
    fn parameter_with_encoded_slash_has_two_lenient_forms() {
        assert_eq!(to_strings(normalize_path_lenient(b"/a;x%2Fb/c")), ["/a/b/c", "/a/c"]);
    }

    #[test]
    fn leading_double_slash_can_be_read_as_a_host() {
        assert_eq!(to_strings(get_lenient_readings(b"//x%2Fy/Admin")), ["/x/y/admin", "/admin"]);
        assert_eq!(to_strings(get_lenient_readings(b"/\\/x/admin")), ["/x/admin", "/admin"]);
    }

    #[test]
    fn path_with_an_uncertain_separator_is_ambiguous() {
        for path in ["/a//b", "/a;b", "/a\\b", "/a%2Fb", "/a%5cb", "/a%3Bb", "/a%252Fb", "/%%32%65"]
        {
            assert!(is_ambiguous_path(path.as_bytes()), "{path}");
        }
        assert!(!is_ambiguous_path(b"/a%20b/100%25.txt"));
    }

    #[test]
    fn dot_segment_is_found_in_any_encoding() {
        for path in ["/a/../b", "/%2e", "/a/..;x/b", "/a%2F.%2Fb", "/a\\..\\b", "/a.b/.", "../a"] {
            assert!(has_dot_segment(path.as_bytes()), "{path}");
        }
        assert!(!has_dot_segment(b"/.env/a..b"));
    }

    #[test]
    fn prefixes_end_on_segment_boundaries() {
        assert_eq!(to_strings(iter_prefixes(b"/a/b", 9)), ["", "/a", "/a/b"]);
        assert_eq!(to_strings(iter_prefixes(b"/a/b/", 1)), ["", "/a"]);
        assert_eq!(to_strings(iter_prefixes(b"", 9)), [""]);
    }

    #[test]
    fn stripping_keeps_the_original_spelling_of_the_remainder() {
        assert_eq!(strip_segments("//a//B%20/", 1), "//B%20/");
        assert_eq!(strip_segments("/a", 2), "/");
    }

    #[test]
    fn host_normalization_removes_case_port_and_trailing_dot() {
        assert_eq!(normalize_host("Shop.Test.:8080"), "shop.test");
        assert_eq!(normalize_host("[::1]"), "[::1]");
    }
}
