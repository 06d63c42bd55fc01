//! What the rules conclude from a request's headers. The values can be secrets, so the access log
//! has only these results, and `replay` uses them in place of the headers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use wakegate_limit::{Refusal, RefusalKind};

use super::auth::VerifiedToken;
use super::controller::AdmissionController;
use super::request::RequestAttributes;
use crate::routing::MatchStrength;
use crate::telemetry::access_log::TokenResult;

/// The results by rule name, for each rule whose other `match` fields hold.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HeaderResults {
    /// The result of `match.headers`.
    pub conditions: BTreeMap<String, MatchStrength>,
    /// The result of `auth`.
    pub tokens: BTreeMap<String, TokenResult>,
}

impl AdmissionController {
    /// Evaluates the headers of `request` for the access log. It charges nothing, and includes the
    /// rules that admission does not reach because of an earlier refusal.
    pub fn evaluate_headers(&self, request: &RequestAttributes<'_>) -> HeaderResults {
        let mut results = HeaderResults::default();
        if !self.has_header_rules {
            return results;
        }
        for method in std::iter::once(request.method).chain(request.preflight_method) {
            let Some(mut input) = request.to_match_input(method) else { break };
            input.match_headers = Some(&|_| MatchStrength::Exact);
            for rule_match in self.rule_matcher.find_matches(&input) {
                let index = rule_match.rule;
                let rule = &self.config.rules[index];
                if rule.matches.headers.is_some() {
                    let strength = self.rule_matcher.match_headers(index, request.headers);
                    results.conditions.insert(rule.name.as_str().into(), strength);
                }
                if let Some(verifier) = &self.rules[index].token_verifier {
                    let result = convert_token_result(verifier.verify_token(request.headers));
                    results.tokens.insert(rule.name.as_str().into(), result);
                }
            }
        }
        results
    }
}

fn convert_token_result(result: Result<VerifiedToken, Refusal>) -> TokenResult {
    match result {
        Ok(token) => TokenResult::Accepted(token.format_unique_name()),
        Err(refusal) if refusal.kind() == RefusalKind::BadRequest => TokenResult::Repeated,
        Err(_) => TokenResult::Rejected,
    }
}
