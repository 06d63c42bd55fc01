//! The `match` fields that are not indexed. They are evaluated only for the rules that pass the
//! indexed ones.
//!
//! Servers differ in how they read a path or a header. A condition therefore has three results: it
//! fails under every reading, holds under some, or holds under all.

use http::header::CONNECTION;
use http::{HeaderMap, HeaderName};
use serde::{Deserialize, Serialize};

use super::path_glob::PathGlobMatcher;
use crate::config::{HeaderCondition, Match, PathPrefix};
use crate::http_util::headers::{has_header_token, iter_header_values};
use crate::http_util::path::{NormalizedPath, has_path_prefix, normalize_host};

/// How certainly a request satisfies a condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum MatchStrength {
    None,
    /// Enough to restrict the request, but not to grant it anything.
    Lenient,
    Exact,
}

/// The request, as [`Conditions::evaluate`] needs it.
pub struct ConditionInput<'a> {
    pub host: Option<&'a str>,
    pub normalized_path: &'a [u8],
    pub lenient_paths: &'a [NormalizedPath<'a>],
    /// Whether the raw path has a spelling that servers split into segments differently.
    pub is_path_ambiguous: bool,
    pub is_upgrade: bool,
    /// See [`super::MatchInput::is_handshake`].
    pub is_handshake: bool,
}

/// The unindexed fields of one `match` table.
pub struct Conditions {
    hosts: Option<Vec<String>>,
    path_glob: Option<PathGlobMatcher>,
    not_paths: Vec<PathPrefix>,
    headers: Vec<(HeaderName, HeaderCondition)>,
    is_upgrade: Option<bool>,
}

impl MatchStrength {
    /// The name in the access log.
    pub fn get_name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Lenient => "lenient",
            Self::Exact => "exact",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        [Self::None, Self::Lenient, Self::Exact]
            .into_iter()
            .find(|strength| strength.get_name() == name)
    }

    fn new(holds_under_some_reading: bool, holds_under_all_readings: bool) -> Self {
        match (holds_under_some_reading, holds_under_all_readings) {
            (_, true) => Self::Exact,
            (true, false) => Self::Lenient,
            (false, false) => Self::None,
        }
    }
}

impl Conditions {
    pub fn new(config: &Match) -> Self {
        let headers = config.headers.iter().flatten();
        Self {
            hosts: config
                .host
                .as_ref()
                .map(|hosts| hosts.iter().map(|host| host.as_str().into()).collect()),
            path_glob: config.path_glob.as_deref().map(PathGlobMatcher::new),
            not_paths: config.not_path.as_deref().unwrap_or_default().to_vec(),
            headers: headers
                .map(|(name, condition)| (name.as_header_name().clone(), condition.clone()))
                .collect(),
            is_upgrade: config.upgrade,
        }
    }

    /// The strength of the weakest condition for `input`, other than those on headers.
    pub fn evaluate(&self, input: &ConditionInput<'_>) -> MatchStrength {
        let upgrade_strength = match self.is_upgrade {
            None => MatchStrength::Exact,
            Some(true) => MatchStrength::new(input.is_upgrade, input.is_upgrade),
            // A server may ignore `Upgrade`, and run the request as an ordinary one.
            Some(false) => MatchStrength::new(!input.is_handshake, !input.is_upgrade),
        };
        if upgrade_strength == MatchStrength::None {
            return MatchStrength::None;
        }
        if let Some(hosts) = &self.hosts {
            let host = normalize_host(input.host.unwrap_or_default());
            if !hosts.iter().any(|expected| *expected == host) {
                return MatchStrength::None;
            }
        }
        let mut strength = self.evaluate_not_path(input).min(upgrade_strength);
        if let Some(glob) = &self.path_glob {
            let is_exact = glob.matches_exactly(input.normalized_path);
            let is_lenient = is_exact
                || input.lenient_paths.iter().any(|path| glob.matches_leniently(path))
                // Most servers read `;` and `\` as part of the segment.
                || (input.is_path_ambiguous
                    && glob.matches_leniently(&input.normalized_path.to_ascii_lowercase()));
            strength =
                strength.min(MatchStrength::new(is_lenient, is_exact && !input.is_path_ambiguous));
        }
        strength
    }

    pub fn has_header_conditions(&self) -> bool {
        !self.headers.is_empty()
    }

    /// The strength of the weakest condition on `headers`.
    pub fn evaluate_headers(&self, headers: &HeaderMap) -> MatchStrength {
        let conditions = self.headers.iter();
        let strengths =
            conditions.map(|(name, condition)| evaluate_header(name, condition, headers));
        strengths.min().unwrap_or(MatchStrength::Exact)
    }

    fn evaluate_not_path(&self, input: &ConditionInput<'_>) -> MatchStrength {
        if self.not_paths.is_empty() {
            return MatchStrength::Exact;
        }
        if input.is_path_ambiguous {
            return MatchStrength::Lenient;
        }
        let mut strength = MatchStrength::Exact;
        for prefix in &self.not_paths {
            if has_path_prefix(input.normalized_path, &prefix.normalized) {
                return MatchStrength::None;
            }
            if input.lenient_paths.iter().any(|path| has_path_prefix(path, &prefix.lenient)) {
                strength = MatchStrength::Lenient;
            }
        }
        strength
    }
}

/// Whether the function sees a header depends on whether its server reads `_` as `-`, and on which
/// of several lines it reads. A header that `Connection` names is not forwarded at all.
fn evaluate_header(
    name: &HeaderName,
    condition: &HeaderCondition,
    headers: &HeaderMap,
) -> MatchStrength {
    let line_count = iter_header_values(headers, name).count();
    let is_hop_by_hop =
        headers.get_all(CONNECTION).iter().any(|value| has_header_token(value, name.as_str()));
    let is_certainly_present = headers.contains_key(name) && !is_hop_by_hop;
    match condition {
        HeaderCondition::Present => MatchStrength::new(line_count > 0, is_certainly_present),
        HeaderCondition::Absent => MatchStrength::new(!is_certainly_present, line_count == 0),
        HeaderCondition::OneOf(expected_values) => {
            let is_expected =
                |value: &[u8]| expected_values.iter().any(|expected| expected.matches(value));
            let has_line = iter_header_values(headers, name).any(is_expected);
            // A proxy may have joined several lines into one list.
            let has_item = iter_header_values(headers, name)
                .flat_map(|line| line.split(|&byte| byte == b','))
                .any(|item| is_expected(item.trim_ascii()));
            MatchStrength::new(
                has_line || has_item,
                has_line && line_count == 1 && is_certainly_present,
            )
        }
    }
}
