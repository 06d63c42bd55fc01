//! The buckets and slots of one rule, and the key under which a request uses them.

use std::sync::Arc;

use http::HeaderMap;
use wakegate_limit::internal::{
    BucketKey, KeyedConcurrencyLimiter, Rate, TimeSource, TokenRequest,
};
use wakegate_limit::{Refusal, RefusalKind};

use super::auth::TokenVerifier;
use super::function_limits::FunctionKeys;
use super::rate_limit::{BucketRef, NamedTable, hash_stable_key};
use super::rate_tables::RateTables;
use super::request::RequestAttributes;
use crate::config::{Rule, RuleKey};
use crate::http_util::headers::get_single_header;

/// The number of new header values that one client may use in one refill period of the rule.
const MAX_NEW_KEYS_PER_CLIENT: u32 = 64;

/// The mutable state of one rule.
pub struct RuleState {
    name: Arc<str>,
    key: RuleKey,
    tables: Option<RateTables>,
    /// For a rate keyed by a header: limits each client's rate of values that have no bucket yet.
    new_key_limiter: Option<Arc<NamedTable>>,
    pub token_verifier: Option<TokenVerifier>,
    pub slots: Arc<KeyedConcurrencyLimiter>,
}

/// The bucket of a rule that one request is charged to.
pub struct RuleBucket<'a> {
    pub bucket: BucketRef<'a>,
    /// The client's bucket in `new_key_limiter`, if charging `bucket` creates it.
    new_key_bucket: Option<BucketRef<'a>>,
}

impl RuleState {
    /// The slots in use carry over from the rule of the same name in `previous_rules`.
    /// `get_table` returns the table for a table name, a rule name and a rate.
    pub fn new(
        rule: &Rule,
        previous_rules: &[Self],
        get_table: &mut impl FnMut(String, Option<&Arc<str>>, Rate) -> Arc<NamedTable>,
    ) -> Self {
        let name = rule.name.as_arc().clone();
        let mut tables = None;
        let mut new_key_limiter = None;
        if let Some(rate_spec) = rule.rate {
            let rate = rate_spec.to_rate(rule.burst.unwrap_or(0));
            tables = Some(RateTables::new(format!("rule:{name}"), rate, |table_name, rate| {
                get_table(table_name, Some(&name), rate)
            }));
            if let RuleKey::Header(_) = rule.get_key() {
                let period_seconds = rate.get_refill_period().as_secs_f64().round() as u32;
                new_key_limiter = Rate::new(MAX_NEW_KEYS_PER_CLIENT, period_seconds.max(1), 0).map(
                    |new_key_rate| get_table(format!("new-values:{name}"), None, new_key_rate),
                );
            }
        }
        let previous = previous_rules.iter().find(|previous| previous.name == name);
        let slots = previous.map_or_else(Arc::default, |previous| previous.slots.clone());
        let token_verifier = rule.auth.as_ref().map(TokenVerifier::new);
        Self { name, key: rule.get_key().clone(), tables, token_verifier, new_key_limiter, slots }
    }

    /// The key of a request from `client_key` to the function with `function_keys`. Fails if the
    /// rule's key header is repeated in `headers`.
    pub fn get_request_key(
        &self,
        client_key: BucketKey,
        function_keys: FunctionKeys,
        headers: &HeaderMap,
    ) -> Result<BucketKey, Refusal> {
        match &self.key {
            // Authentication replaces this key with the token's.
            RuleKey::Client | RuleKey::Token => Ok(client_key),
            RuleKey::Function => Ok(function_keys.function),
            RuleKey::Namespace => Ok(function_keys.namespace),
            RuleKey::Header(name) => match get_single_header(headers, name) {
                Ok(Some(value)) => Ok(hash_stable_key("header", value)),
                Ok(None) => Ok(client_key),
                Err(_) => Err(self.attach_rule_name(RefusalKind::BadRequest.into())),
            },
        }
    }

    /// The bucket for `key` that `request` is charged to, or `None` if the rule has no rate.
    ///
    /// A client that has used too many new header values gets the bucket of its address instead,
    /// so that it cannot fill the table.
    pub fn select_bucket(
        &self,
        key: BucketKey,
        request: &RequestAttributes<'_>,
        time: &TimeSource,
    ) -> Option<RuleBucket<'_>> {
        let client_key = request.client.key;
        let table = self.tables.as_ref()?.select_table(request.preflight_method.is_some());
        let mut selected = RuleBucket { bucket: BucketRef { table, key }, new_key_bucket: None };
        if let Some(new_key_limiter) = self.new_key_limiter.as_deref()
            && key != client_key
            && !table.buckets.is_recently_used(key, time)
        {
            let new_key_bucket = BucketRef { table: new_key_limiter, key: client_key };
            match new_key_bucket.check_tokens(time) {
                Ok(_) => selected.new_key_bucket = Some(new_key_bucket),
                Err(_) => selected.bucket.key = client_key,
            }
        }
        Some(selected)
    }

    pub fn attach_rule_name(&self, refusal: Refusal) -> Refusal {
        refusal.with_rule(self.name.clone())
    }
}

impl RuleBucket<'_> {
    /// Counts the bucket against its client's new header values, if it is new. Call this after the
    /// bucket has been charged.
    pub fn record_new_key(&self, time: &TimeSource) {
        if let Some(BucketRef { table, key }) = self.new_key_bucket {
            // A concurrent request may have taken the last token. That admits one extra key.
            let _ = table.buckets.try_acquire(key, time);
        }
    }
}
