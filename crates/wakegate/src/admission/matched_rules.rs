//! The rules that match one request, and the decisions that need no bucket or slot.

use smallvec::SmallVec;
use wakegate_limit::internal::BucketKey;
use wakegate_limit::{Refusal, RefusalKind};

use super::request::{AdmissionMetadata, RequestAttributes};
use super::rule::RuleState;
use crate::config::{Rule, RuleKey};
use crate::routing::{RuleIndex, RuleMatch};

/// In config order.
#[derive(Default)]
pub struct MatchedRules<'a> {
    pub rules: SmallVec<[MatchedRule<'a>; 2]>,
}

/// A rule that matches a request, and the request's key under it.
pub struct MatchedRule<'a> {
    pub rule_match: RuleMatch,
    pub config: &'a Rule,
    pub state: &'a RuleState,
    pub key: BucketKey,
}

impl MatchedRules<'_> {
    /// Calls `check` for each rule until one refuses. The refusals of dry-run rules only go to
    /// `metadata`.
    pub fn enforce_rules(
        &mut self,
        metadata: &mut AdmissionMetadata,
        mut check: impl FnMut(&mut MatchedRule<'_>) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        for rule in &mut self.rules {
            match check(rule).map_err(|refusal| rule.state.attach_rule_name(refusal)) {
                Err(refusal) if rule.config.dry_run => metadata.dry_run_refusals.push(refusal),
                result => result?,
            }
        }
        Ok(())
    }

    pub fn enforce_deny_rules(&mut self, metadata: &mut AdmissionMetadata) -> Result<(), Refusal> {
        self.enforce_rules(metadata, |rule| {
            if rule.config.deny { Err(RefusalKind::Forbidden.into()) } else { Ok(()) }
        })
    }

    /// Verifies the token of `request` for every `auth` rule, and sets the keys of the rules with
    /// `key = "token"`. Returns whether a rule that is not a dry run accepted a token.
    pub fn authenticate_request(
        &mut self,
        request: &RequestAttributes<'_>,
        metadata: &mut AdmissionMetadata,
    ) -> Result<bool, Refusal> {
        let mut first_token = None;
        let mut is_authenticated = false;
        self.enforce_rules(metadata, |rule| {
            let Some(verifier) = &rule.state.token_verifier else { return Ok(()) };
            let token = match request.recorded_headers {
                Some(recorded) => recorded.verify_token(rule.rule_match.rule)?,
                None => verifier.verify_token(request.headers)?,
            };
            if *rule.config.get_key() == RuleKey::Token {
                rule.key = token.key;
            }
            first_token.get_or_insert(token);
            is_authenticated |= !rule.config.dry_run;
            Ok(())
        })?;
        let Some(token) = first_token else { return Ok(false) };
        for rule in &mut self.rules {
            if *rule.config.get_key() == RuleKey::Token && rule.config.auth.is_none() {
                rule.key = token.key;
            }
        }
        metadata.token_name = Some(token.name);
        Ok(is_authenticated)
    }

    /// Whether a `wake = true` rule lets the request wake its function without a pass.
    pub fn has_wake_grant(&self) -> bool {
        let mut rules = self.rules.iter();
        rules.any(|rule| {
            rule.config.wake == Some(true) && !rule.config.dry_run && rule.rule_match.can_grant
        })
    }

    /// The `wake = false` rule with this `dry_run` value. One with an `asleep` response is preferred.
    pub fn find_no_wake_rule(&self, dry_run: bool) -> Option<RuleIndex> {
        self.rules
            .iter()
            .filter(|rule| rule.config.is_no_wake() && rule.config.dry_run == dry_run)
            .max_by_key(|rule| rule.config.asleep.is_some())
            .map(|rule| rule.rule_match.rule)
    }
}
