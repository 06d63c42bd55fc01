//! The error types that parsing and validation share.

use std::fmt;
use std::ops::RangeInclusive;

/// Minimum Jaro-Winkler similarity for a name to be suggested.
const MIN_SIMILARITY: f64 = 0.8;

/// All errors in a config, as one message per line.
#[derive(Debug)]
pub struct ConfigErrors(pub Vec<String>);

impl ConfigErrors {
    pub fn from_message(message: impl Into<String>) -> Self {
        Self(vec![message.into()])
    }

    /// Returns `messages` as an error, unless it is empty.
    pub fn ensure_empty(messages: Vec<String>) -> Result<(), Self> {
        if messages.is_empty() { Ok(()) } else { Err(Self(messages)) }
    }

    pub fn get_messages(&self) -> &[String] {
        &self.0
    }
}

impl fmt::Display for ConfigErrors {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.get_messages().join("\n"))
    }
}

impl std::error::Error for ConfigErrors {}

/// One element of the path from the root of a TOML document to a value.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum PathSegment {
    Key(String),
    Index(usize),
}

/// Formats `path` as a dotted key, without its array indices.
pub(super) fn format_key_path(path: &[PathSegment]) -> String {
    let keys = path.iter().filter_map(|segment| match segment {
        PathSegment::Key(key) => Some(key.escape_debug().to_string()),
        PathSegment::Index(_) => None,
    });
    keys.collect::<Vec<_>>().join(".")
}

/// A validation error. It is displayed as a sentence whose subject is the key at `path`.
pub(super) struct Diagnostic {
    pub path: Vec<PathSegment>,
    /// The rest of the sentence, such as `must not be empty`.
    pub message: String,
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", format_key_path(&self.path), self.message)
    }
}

/// Collects diagnostics. Keys are relative to the current table, which is initially the root.
#[derive(Default)]
pub(super) struct Diagnostics {
    table_path: Vec<PathSegment>,
    entries: Vec<Diagnostic>,
}

impl Diagnostics {
    /// Makes element `index` of the top-level array `array_key` the current table.
    pub fn enter_table(&mut self, array_key: &str, index: usize) {
        self.table_path = vec![PathSegment::Key(array_key.into()), PathSegment::Index(index)];
    }

    /// Records `message` for the dotted `key`. An empty `key` selects the current table itself.
    pub fn add_error(&mut self, key: &str, message: impl Into<String>) {
        let mut path = self.table_path.clone();
        path.extend(key.split_terminator('.').map(|key| PathSegment::Key(key.into())));
        self.entries.push(Diagnostic { path, message: message.into() });
    }

    /// Records an error for `key` if `value` is outside `range`.
    pub fn check_range<T: PartialOrd + fmt::Debug>(
        &mut self,
        key: &str,
        value: T,
        range: RangeInclusive<T>,
    ) {
        if !range.contains(&value) {
            self.add_error(key, format!("must be in {range:?}, got {value:?}"));
        }
    }

    /// Records an error for `key` if `duration` is zero.
    pub fn check_nonzero(&mut self, key: &str, duration: std::time::Duration) {
        if duration.is_zero() {
            self.add_error(key, "must be greater than 0s, got 0s");
        }
    }

    pub fn into_vec(self) -> Vec<Diagnostic> {
        self.entries
    }
}

/// Returns `` Did you mean `x`?`` with a leading space, where `x` is the candidate most similar
/// to `name`. Returns an empty string if none of `candidates` is similar.
pub fn suggest_similar_name(name: &str, candidates: &[impl AsRef<str>]) -> String {
    let name = name.to_lowercase();
    let best_match = candidates
        .iter()
        .map(AsRef::as_ref)
        .map(|candidate| (strsim::jaro_winkler(&name, &candidate.to_lowercase()), candidate))
        .max_by(|(left, _), (right, _)| left.total_cmp(right));
    match best_match {
        Some((score, candidate)) if score > MIN_SIMILARITY => {
            format!(" Did you mean `{candidate}`?")
        }
        _ => String::new(),
    }
}
