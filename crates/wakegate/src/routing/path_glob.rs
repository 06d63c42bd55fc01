//! Matches a path against the `path_glob` patterns of one rule.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use globset::{GlobSet, GlobSetBuilder};

use crate::config::PathGlob;

/// The compiled patterns of one `path_glob`.
pub struct PathGlobMatcher {
    exact: GlobSet,
    /// In lowercase, and extended to everything below a match.
    lenient: GlobSet,
}

impl PathGlobMatcher {
    pub fn new(patterns: &[PathGlob]) -> Self {
        let mut exact = Vec::new();
        let mut lenient = Vec::new();
        for pattern in patterns.iter().map(PathGlob::as_str) {
            exact.push(pattern.to_owned());
            let lowercase = pattern.to_lowercase();
            // A server runs `/a.php` for `/a.php/x`. The root is not a prefix in that sense.
            if !lowercase.ends_with('/') && !lowercase.ends_with("/**") {
                lenient.push(format!("{lowercase}/**"));
            }
            lenient.push(lowercase);
        }
        Self { exact: build_glob_set(&exact), lenient: build_glob_set(&lenient) }
    }

    /// Whether a pattern matches the whole of `normalized_path`, in its case.
    pub fn matches_exactly(&self, normalized_path: &[u8]) -> bool {
        is_match(&self.exact, if normalized_path.is_empty() { b"/" } else { normalized_path })
    }

    /// Whether a pattern matches `lenient_path`, with or without a trailing slash, or one of its
    /// prefixes other than the root.
    pub fn matches_leniently(&self, lenient_path: &[u8]) -> bool {
        let path = lenient_path.strip_suffix(b"/").unwrap_or(lenient_path);
        is_match(&self.lenient, &[path, b"/"].concat())
            || (!path.is_empty() && is_match(&self.lenient, path))
    }
}

fn is_match(set: &GlobSet, path: &[u8]) -> bool {
    set.is_match(OsStr::from_bytes(path))
}

fn build_glob_set(patterns: &[String]) -> GlobSet {
    let mut builder = GlobSetBuilder::new();
    for pattern in patterns {
        // Lowercasing can reverse a character range, and the exact pattern still applies then.
        if let Ok(glob) = PathGlob::compile_pattern(pattern) {
            builder.add(glob);
        }
    }
    builder.build().expect("validation bounds the size of the patterns")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_matcher(pattern: &str) -> PathGlobMatcher {
        PathGlobMatcher::new(&[pattern.parse().unwrap()])
    }

    #[test]
    fn lenient_match_covers_prefixes_and_odd_bytes() {
        let matcher = build_matcher("**/*.PHP");
        for path in [&b"/a.php"[..], b"/x/a.php/", b"/a.php/x/y", b"/\n\xff/a.php/\n"] {
            assert!(matcher.matches_leniently(path), "{}", path.escape_ascii());
        }
        assert!(!matcher.matches_leniently(b"/a.phpx"));
    }

    #[test]
    fn exact_match_needs_the_whole_path_in_its_case() {
        let matcher = build_matcher("/feeds/*.xml");
        assert!(matcher.matches_exactly(b"/feeds/a.xml"));
        for path in ["/feeds/a.XML", "/feeds/a.xml/x", "/feeds/x/a.xml"] {
            assert!(!matcher.matches_exactly(path.as_bytes()), "{path}");
        }
    }

    #[test]
    fn root_pattern_matches_only_the_root() {
        let matcher = build_matcher("/");
        assert!(matcher.matches_exactly(b"") && matcher.matches_leniently(b""));
        assert!(!matcher.matches_leniently(b"/a"));
    }

    #[test]
    fn directory_pattern_matches_without_the_trailing_slash() {
        assert!(build_matcher("/admin/**").matches_leniently(b"/admin"));
    }
}
