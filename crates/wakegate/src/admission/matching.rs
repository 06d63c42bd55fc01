//! Finds the limits and the rules that apply to a request.

use http::Method;
use smallvec::SmallVec;
use wakegate_limit::{Refusal, RefusalKind};

use super::controller::AdmissionController;
use super::function_limits::EffectiveLimits;
use super::matched_rules::{MatchedRule, MatchedRules};
use super::request::{AdmissionMetadata, RequestAttributes};
use crate::config::Protocol;
use crate::http_util::path::has_dot_segment;
use crate::routing::{MatchInput, RuleIndex, RuleMatch};

impl AdmissionController {
    pub(super) fn get_limits(&self, request: &RequestAttributes<'_>) -> &EffectiveLimits {
        request.route.map_or(&self.unrouted_limits, |route| &self.function_limits[route.function])
    }

    /// Validates `request`, and finds its rules.
    pub(super) fn match_rules(
        &self,
        request: &RequestAttributes<'_>,
        metadata: &mut AdmissionMetadata,
    ) -> Result<MatchedRules<'_>, Refusal> {
        if request.is_malformed
            || !request.path.starts_with('/')
            || has_dot_segment(request.path.as_bytes())
        {
            return Err(RefusalKind::BadRequest.into());
        }
        let mut matched = MatchedRules::default();
        let Some(route) = request.route else { return Ok(matched) };
        let function_keys = self.function_keys[route.function];
        for rule_match in self.find_matches(request, request.method, request.is_upgrade) {
            let config = &self.config.rules[rule_match.rule];
            let state = &self.rules[rule_match.rule];
            match state.get_request_key(request.client.key, function_keys, request.headers) {
                Ok(key) => matched.rules.push(MatchedRule { rule_match, config, state, key }),
                Err(refusal) if config.dry_run => metadata.dry_run_refusals.push(refusal),
                Err(refusal) => return Err(refusal),
            }
        }
        Ok(matched)
    }

    /// Whether an `auth` rule would apply to `request` if it had `method`.
    pub(super) fn requires_auth(&self, request: &RequestAttributes<'_>, method: &Method) -> bool {
        self.find_matches(request, method, request.is_upgrade).iter().any(|rule_match| {
            let rule = &self.config.rules[rule_match.rule];
            rule.auth.is_some() && !rule.dry_run
        })
    }

    /// The `auth` or `deny` rule that `request` avoids only by being an upgrade.
    pub(super) fn find_non_upgrade_rule(
        &self,
        request: &RequestAttributes<'_>,
        matched: &MatchedRules<'_>,
    ) -> Option<RuleIndex> {
        if !request.is_upgrade {
            return None;
        }
        let matches = self.find_matches(request, request.method, false);
        matches.iter().map(|rule_match| rule_match.rule).find(|&index| {
            let rule = &self.config.rules[index];
            let is_applied = matched.rules.iter().any(|applied| applied.rule_match.rule == index);
            (rule.deny || rule.auth.is_some()) && !rule.dry_run && !is_applied
        })
    }

    /// The rules that `request` would match with `method` and `is_upgrade`.
    fn find_matches(
        &self,
        request: &RequestAttributes<'_>,
        method: &Method,
        is_upgrade: bool,
    ) -> SmallVec<[RuleMatch; 4]> {
        let Some(mut input) = request.to_match_input(method) else { return SmallVec::new() };
        input.is_upgrade = is_upgrade;
        input.is_handshake &=
            is_upgrade && self.config.functions[input.route.function].protocol == Protocol::Http1;
        let Some(recorded) = request.recorded_headers else {
            return self.rule_matcher.find_matches(&input);
        };
        let match_headers = |rule| recorded.match_headers(rule);
        self.rule_matcher.find_matches(&MatchInput { match_headers: Some(&match_headers), ..input })
    }
}
