//! Classifies paths and user agents by their text.

use std::sync::LazyLock;

use aho_corasick::AhoCorasick;

use crate::wake_pass::PassKind;

/// The extensions of stylesheets, scripts, images and fonts.
const ASSET_EXTENSIONS: [&str; 15] = [
    "css", "js", "mjs", "png", "jpg", "jpeg", "gif", "svg", "webp", "avif", "ico", "woff", "woff2",
    "ttf", "otf",
];
/// No current browser has these in its user agent. `http` is the start of a contact URL.
const CRAWLER_MARKERS: [&str; 6] = ["bot/", "crawl", "spider", "headless", "http", "compatible"];

/// Whether `path` names a file that a page embeds.
pub fn is_asset_path(path: &str) -> bool {
    let Some(dot_index) = memchr::memrchr(b'.', path.as_bytes()) else { return false };
    let extension = &path[dot_index + 1..];
    ASSET_EXTENSIONS.iter().any(|expected| extension.eq_ignore_ascii_case(expected))
}

/// The best pass that a browser with `user_agent` obtains: a self-declared crawler runs the waiting
/// page's script, and a person also presses its button.
pub fn select_pass_kind(user_agent: &str) -> PassKind {
    static MARKER_MATCHER: LazyLock<AhoCorasick> = LazyLock::new(|| {
        let matcher = AhoCorasick::builder().ascii_case_insensitive(true).build(CRAWLER_MARKERS);
        matcher.expect("the markers are within the automaton's size limits")
    });
    if user_agent.starts_with("Mozilla/") && !MARKER_MATCHER.is_match(user_agent) {
        PassKind::Click
    } else {
        PassKind::Browser
    }
}
