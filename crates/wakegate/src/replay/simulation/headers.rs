//! Supplies admission control with the results of `match.headers` and `auth`, since no log has the
//! header values.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use wakegate_limit::internal::BucketKey;
use wakegate_limit::{Refusal, RefusalKind};

use crate::admission::rate_limit::hash_stable_key;
use crate::admission::{HeaderResults, RecordedHeaders, VerifiedToken};
use crate::config::Config;
use crate::replay::input::LogEntry;
use crate::routing::{MatchStrength, RuleIndex};
use crate::telemetry::access_log::TokenResult;

/// The header results of one entry. A result that the entry lacks is assumed in favour of admitting
/// the request, so that the report does not overstate a saving.
pub struct LoggedHeaders<'a> {
    config: &'a Config,
    entry: &'a LogEntry,
    client_key: BucketKey,
    // Atomic because `RecordedHeaders` must be `Sync`.
    has_assumed_condition: AtomicBool,
    has_assumed_token: AtomicBool,
}

impl<'a> LoggedHeaders<'a> {
    /// `client_key` is the key of the client of `entry`. It also stands for an unknown token.
    pub fn new(config: &'a Config, entry: &'a LogEntry, client_key: BucketKey) -> Self {
        Self {
            config,
            entry,
            client_key,
            has_assumed_condition: AtomicBool::new(false),
            has_assumed_token: AtomicBool::new(false),
        }
    }

    pub fn has_assumed_condition(&self) -> bool {
        self.has_assumed_condition.load(Relaxed)
    }

    pub fn has_assumed_token(&self) -> bool {
        self.has_assumed_token.load(Relaxed)
    }

    fn get_results(&self) -> Option<&HeaderResults> {
        Some(&self.entry.native.as_ref()?.header_results)
    }

    /// The result for an `auth` rule that the entry does not name: the status decides.
    fn assume_token(&self) -> Result<VerifiedToken, Refusal> {
        self.has_assumed_token.store(true, Relaxed);
        if self.entry.status == Some(401) {
            return Err(RefusalKind::Unauthorized.into());
        }
        Ok(VerifiedToken::from_unique_name(self.client_key, ""))
    }
}

impl RecordedHeaders for LoggedHeaders<'_> {
    fn match_headers(&self, rule: RuleIndex) -> MatchStrength {
        let rule = &self.config.rules[rule];
        if let Some(results) = self.get_results()
            && let Some(&strength) = results.conditions.get(rule.name.as_str())
        {
            return strength;
        }
        self.has_assumed_condition.store(true, Relaxed);
        if rule.wake == Some(true) { MatchStrength::Exact } else { MatchStrength::None }
    }

    fn verify_token(&self, rule: RuleIndex) -> Result<VerifiedToken, Refusal> {
        let rule = &self.config.rules[rule];
        let result = self.get_results().and_then(|results| results.tokens.get(rule.name.as_str()));
        match (result, &rule.auth) {
            (Some(TokenResult::Accepted(unique_name)), Some(auth)) => {
                // Names such as `line 1` are unique only within one file.
                let identity = format!("{}\n{unique_name}", auth.tokens_file.display());
                let key = hash_stable_key("token", identity.as_bytes());
                Ok(VerifiedToken::from_unique_name(key, unique_name))
            }
            (Some(TokenResult::Rejected), _) => Err(RefusalKind::Unauthorized.into()),
            (Some(TokenResult::Repeated), _) => Err(RefusalKind::BadRequest.into()),
            _ => self.assume_token(),
        }
    }
}
