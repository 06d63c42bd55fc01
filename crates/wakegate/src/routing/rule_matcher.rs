//! Matches a request against all rules at once.
//!
//! Each field of the request selects the set of rules that it satisfies, and the sets are
//! intersected, so the cost barely depends on the number of rules.

use std::net::IpAddr;

use ahash::AHashMap;
use aho_corasick::AhoCorasick;
use http::{HeaderMap, Method};
use smallvec::SmallVec;
use wakegate_limit::internal::ip_to_u128;

use super::conditions::{ConditionInput, Conditions, MatchStrength};
use super::index::RuleIndex;
use super::router::RouteMatch;
use super::rule_set::RuleSet;
use crate::config::{Config, Match, OneOrMany, PathPrefix};
use crate::http_util::path::{
    get_lenient_readings, is_ambiguous_path, iter_prefixes, iter_segments, normalize_path,
    strip_segments,
};

/// The `match` tables of one config, indexed by field.
pub struct RuleMatcher {
    by_function: Vec<RuleSet>,
    by_method: MethodIndex,
    by_address: AddressIndex,
    by_normalized_path: PathIndex,
    by_lenient_path: PathIndex,
    by_user_agent: UserAgentIndex,
    /// The remaining fields of each rule, in config order.
    conditions: Vec<Conditions>,
}

/// The fields of a request that rules can match.
pub struct MatchInput<'a> {
    pub route: RouteMatch,
    pub method: &'a Method,
    pub host: Option<&'a str>,
    /// The path as received. Rules match it without the segments that `route` strips.
    pub path: &'a str,
    pub user_agent: &'a [u8],
    pub headers: &'a HeaderMap,
    /// If set, gives the result of a rule's `match.headers` in place of `headers`.
    pub match_headers: Option<&'a dyn Fn(RuleIndex) -> MatchStrength>,
    pub address: IpAddr,
    pub is_upgrade: bool,
    /// Whether the request is an upgrade that changes nothing if the function ignores `Upgrade`: a
    /// `GET` without a body, to a function that can switch protocols.
    pub is_handshake: bool,
}

/// A rule that matches some reading of a request, and may therefore restrict it.
#[derive(Clone, Copy, Debug)]
pub struct RuleMatch {
    pub rule: RuleIndex,
    /// Whether the normalized form of the request matches. Only then may the rule raise a limit.
    pub is_exact: bool,
    /// Whether the match is exact and, if it depends on the path, the raw path is unambiguous. Only
    /// then may the rule permit a wake.
    pub can_grant: bool,
}

impl RuleMatcher {
    pub fn new(config: &Config) -> Self {
        let conditions: Vec<_> = config.rules.iter().map(|rule| &rule.matches).collect();
        let by_function = config.functions.iter().map(|function| {
            let function_id = function.get_id();
            select_rules(&conditions, |condition| condition.matches_function(&function_id))
        });
        Self {
            by_function: by_function.collect(),
            by_method: MethodIndex::new(&conditions),
            by_address: AddressIndex::new(&conditions),
            by_normalized_path: PathIndex::new(&conditions, |prefix| &prefix.normalized),
            by_lenient_path: PathIndex::new(&conditions, |prefix| &prefix.lenient),
            by_user_agent: UserAgentIndex::new(&conditions),
            conditions: conditions.iter().map(|condition| Conditions::new(condition)).collect(),
        }
    }

    /// The rules that match `input`, in config order.
    pub fn find_matches(&self, input: &MatchInput<'_>) -> SmallVec<[RuleMatch; 4]> {
        let mut matches = SmallVec::new();
        if self.by_function[input.route.function].is_empty() {
            return matches;
        }
        let mut rules = self.by_function[input.route.function].clone();
        rules.intersect_with(self.by_method.find_rules(input.method));
        rules.intersect_with(self.by_address.find_rules(input.address));

        let path = strip_segments(input.path, input.route.stripped_segment_count).as_bytes();
        let normalized_path = normalize_path(path);
        let lenient_paths = get_lenient_readings(path);
        let exact_rules = self.by_normalized_path.find_rules(&normalized_path);
        let mut path_rules = exact_rules.clone();
        for lenient_path in &lenient_paths {
            path_rules.union_with(&self.by_lenient_path.find_rules(lenient_path));
        }
        rules.intersect_with(&path_rules);

        if !rules.is_subset_of(&self.by_user_agent.unconditional) {
            rules.intersect_with(&self.by_user_agent.find_rules(input.user_agent));
        }
        if rules.is_empty() {
            return matches;
        }

        let condition_input = ConditionInput {
            host: input.host,
            normalized_path: &normalized_path,
            lenient_paths: &lenient_paths,
            is_path_ambiguous: is_ambiguous_path(input.path.as_bytes()),
            is_upgrade: input.is_upgrade,
            is_handshake: input.is_handshake,
        };
        for rule in rules.iter() {
            let mut strength = self.conditions[rule].evaluate(&condition_input);
            if strength != MatchStrength::None && self.conditions[rule].has_header_conditions() {
                strength = strength.min(match input.match_headers {
                    Some(match_headers) => match_headers(rule),
                    None => self.match_headers(rule, input.headers),
                });
            }
            if strength == MatchStrength::None {
                continue;
            }
            let is_exact = strength == MatchStrength::Exact && exact_rules.contains(rule);
            let ignores_path = self.by_normalized_path.unconditional.contains(rule);
            let can_grant = is_exact && (ignores_path || !condition_input.is_path_ambiguous);
            matches.push(RuleMatch { rule, is_exact, can_grant });
        }
        matches
    }

    /// How certainly `headers` satisfy the `match.headers` of `rule`.
    pub fn match_headers(&self, rule: RuleIndex, headers: &HeaderMap) -> MatchStrength {
        self.conditions[rule].evaluate_headers(headers)
    }
}

struct MethodIndex {
    by_method: Vec<(Method, RuleSet)>,
    /// The rules without `methods`.
    unconditional: RuleSet,
}

impl MethodIndex {
    fn new(conditions: &[&Match]) -> Self {
        // `GET` also matches `HEAD`.
        let mut methods = vec![Method::HEAD];
        for name in conditions.iter().flat_map(|condition| iter_values(&condition.methods)) {
            if !methods.contains(name.as_method()) {
                methods.push(name.as_method().clone());
            }
        }
        let by_method = methods.into_iter().map(|method| {
            let rules = select_rules(conditions, |condition| condition.matches_method(&method));
            (method, rules)
        });
        Self {
            by_method: by_method.collect(),
            unconditional: select_rules(conditions, |condition| condition.methods.is_none()),
        }
    }

    /// Ignores the case of `method`, as some frameworks do.
    fn find_rules(&self, method: &Method) -> &RuleSet {
        self.by_method
            .iter()
            .find(|(candidate, _)| candidate.as_str().eq_ignore_ascii_case(method.as_str()))
            .map_or(&self.unconditional, |(_, rules)| rules)
    }
}

struct AddressIndex {
    /// Sorted by start address. Each range ends where the next starts, and the first starts at 0.
    ranges: Vec<(u128, RuleSet)>,
}

impl AddressIndex {
    fn new(conditions: &[&Match]) -> Self {
        let range_sets: Vec<_> = conditions
            .iter()
            .map(|condition| [&condition.clients, &condition.not_clients])
            .map(|lists| lists.map(|list| list.as_ref().map(OneOrMany::to_ip_range_set)))
            .collect();
        let mut boundaries = vec![0];
        for range_set in range_sets.iter().flatten().flatten() {
            boundaries.extend(range_set.iter_boundaries());
        }
        boundaries.sort_unstable();
        boundaries.dedup();
        let ranges = boundaries.into_iter().map(|start| {
            let membership = range_sets.iter().map(|[included, excluded]| {
                included.as_ref().is_none_or(|set| set.contains_bits(start))
                    && !excluded.as_ref().is_some_and(|set| set.contains_bits(start))
            });
            (start, RuleSet::from_membership(membership))
        });
        Self { ranges: ranges.collect() }
    }

    fn find_rules(&self, address: IpAddr) -> &RuleSet {
        let address = ip_to_u128(address);
        let next_index = self.ranges.partition_point(|(start, _)| *start <= address);
        let (_, rules) = &self.ranges[next_index - 1];
        rules
    }
}

struct PathIndex {
    by_prefix: AHashMap<Vec<u8>, Vec<RuleIndex>>,
    /// The largest segment count among the keys of `by_prefix`.
    max_depth: usize,
    /// The rules without `path`.
    unconditional: RuleSet,
}

impl PathIndex {
    /// `select_form` chooses the normalization of each prefix to index.
    fn new(conditions: &[&Match], select_form: fn(&PathPrefix) -> &Vec<u8>) -> Self {
        let mut by_prefix = AHashMap::<_, Vec<_>>::new();
        for (index, condition) in conditions.iter().enumerate() {
            for prefix in iter_values(&condition.path) {
                let rules = by_prefix.entry(select_form(prefix).clone()).or_default();
                rules.push(RuleIndex::new(index));
            }
        }
        let depths = by_prefix.keys().map(|prefix| iter_segments(prefix).count());
        Self {
            max_depth: depths.max().unwrap_or(0),
            by_prefix,
            unconditional: select_rules(conditions, |condition| condition.path.is_none()),
        }
    }

    fn find_rules(&self, normalized_path: &[u8]) -> RuleSet {
        let mut rules = self.unconditional.clone();
        for prefix in iter_prefixes(normalized_path, self.max_depth) {
            for &rule in self.by_prefix.get(prefix).into_iter().flatten() {
                rules.insert(rule);
            }
        }
        rules
    }
}

struct UserAgentIndex {
    automaton: AhoCorasick,
    rule_by_pattern: Vec<RuleIndex>,
    /// The rules without `user_agent`.
    unconditional: RuleSet,
}

impl UserAgentIndex {
    fn new(conditions: &[&Match]) -> Self {
        let mut patterns = Vec::new();
        let mut rule_by_pattern = Vec::new();
        for (index, condition) in conditions.iter().enumerate() {
            for pattern in iter_values(&condition.user_agent) {
                patterns.push(pattern);
                rule_by_pattern.push(RuleIndex::new(index));
            }
        }
        let automaton = AhoCorasick::builder().ascii_case_insensitive(true).build(patterns);
        Self {
            automaton: automaton.expect("a 16 MiB config cannot overflow the automaton"),
            rule_by_pattern,
            unconditional: select_rules(conditions, |condition| condition.user_agent.is_none()),
        }
    }

    fn find_rules(&self, user_agent: &[u8]) -> RuleSet {
        let mut rules = self.unconditional.clone();
        for occurrence in self.automaton.find_overlapping_iter(user_agent) {
            rules.insert(self.rule_by_pattern[occurrence.pattern().as_usize()]);
        }
        rules
    }
}

/// The rules whose entry in `conditions` satisfies `predicate`.
fn select_rules(conditions: &[&Match], predicate: impl Fn(&Match) -> bool) -> RuleSet {
    RuleSet::from_membership(conditions.iter().map(|condition| predicate(condition)))
}

fn iter_values<T>(list: &Option<OneOrMany<T>>) -> impl Iterator<Item = &T> {
    list.iter().flat_map(|list| list.iter())
}
