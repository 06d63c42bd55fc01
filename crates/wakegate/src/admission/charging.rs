//! Charges a request to its buckets.

use std::hash::{BuildHasher, Hash, Hasher};

use smallvec::SmallVec;
use wakegate_limit::internal::{TokenRequest, check_all};
use wakegate_limit::{Refusal, RefusalKind};

use super::controller::AdmissionController;
use super::matched_rules::MatchedRules;
use super::prepaid::CreditKey;
use super::rate_limit::{BucketRef, RateLimitStatus};
use super::request::{AdmissionMetadata, Admitted, RequestAttributes, WakePermission};
use super::rule::RuleBucket;
use crate::config::WakeOn;

/// The buckets that a request is charged to in one transaction.
#[derive(Default)]
struct TransactionBuckets<'a> {
    all: SmallVec<[BucketRef<'a>; 2]>,
    /// The subset that belongs to rules.
    of_rules: SmallVec<[RuleBucket<'a>; 2]>,
}

impl AdmissionController {
    /// Lets the reload of `admitted`, which was answered with the waiting page, skip its buckets.
    pub fn record_waiting_page(&self, admitted: &Admitted) {
        let Some(mut key) = admitted.credit_key else { return };
        key.has_pass |= admitted.wake_permission != WakePermission::Wake;
        self.prepaid_credits.add_credit(key, self.rate_limiter.time.now());
    }

    /// The key of the credits that `request` can leave or redeem, if it can get the waiting page.
    pub(super) fn get_credit_key(&self, request: &RequestAttributes<'_>) -> Option<CreditKey> {
        let function_index = request.route?.function;
        let function = &self.config.functions[function_index];
        let wake_on = function.get_wake_on();
        if !request.is_navigation || (!function.waiting_page && wake_on == WakeOn::Request) {
            return None;
        }
        let metadata = &mut AdmissionMetadata::default();
        let mut rules = self.match_rules(request, metadata).ok()?;
        rules.authenticate_request(request, metadata).ok()?;
        let mut hasher = self.prepaid_credits.hasher.build_hasher();
        (request.client.key, self.function_keys[function_index].function).hash(&mut hasher);
        for rule in rules.rules.iter().filter(|rule| rule.config.rate.is_some()) {
            (rule.config.name.as_str(), rule.key).hash(&mut hasher);
        }
        let has_pass = WakePermission::from_pass(wake_on, request.pass) == WakePermission::Wake;
        Some(CreditKey { bucket_hash: hasher.finish(), has_pass })
    }

    pub(super) fn redeem_credit(&self, key: CreditKey) -> bool {
        self.prepaid_credits.redeem_credit(key, self.rate_limiter.time.now())
    }

    /// Charges the client's own bucket, if it has one.
    pub(super) async fn acquire_client_token(
        &self,
        request: &RequestAttributes<'_>,
    ) -> Result<Option<RateLimitStatus>, Refusal> {
        let Some(bucket) = self.select_client_bucket(request) else { return Ok(None) };
        let result = self.rate_limiter.acquire_one(bucket).await;
        result.map_err(|refusal| self.select_longest_retry_after(refusal, request))
    }

    /// Charges the function's bucket and the buckets of `rules` in one transaction, and then each
    /// dry-run rule separately.
    pub(super) async fn acquire_rule_tokens(
        &self,
        request: &RequestAttributes<'_>,
        rules: &MatchedRules<'_>,
        metadata: &mut AdmissionMetadata,
    ) -> Result<(), Refusal> {
        let time = &self.rate_limiter.time;
        let buckets = self.select_buckets(request, rules);
        let result = self.rate_limiter.acquire_all(&buckets.all).await;
        let status = result.map_err(|refusal| self.extend_retry_after(refusal, request))?;
        for bucket in &buckets.of_rules {
            bucket.record_new_key(time);
        }
        let statuses = metadata.rate_limit_status.take().into_iter().chain(status);
        metadata.rate_limit_status = statuses.reduce(RateLimitStatus::select_most_restrictive);

        for rule in rules.rules.iter().filter(|rule| rule.config.dry_run) {
            let Some(selected) = rule.state.select_bucket(rule.key, request, time) else {
                continue;
            };
            match Box::pin(self.rate_limiter.acquire_all(&[selected.bucket])).await {
                Ok(_) => selected.record_new_key(time),
                Err(refusal) => {
                    metadata.dry_run_refusals.push(rule.state.attach_rule_name(refusal))
                }
            }
        }
        Ok(())
    }

    fn select_client_bucket(&self, request: &RequestAttributes<'_>) -> Option<BucketRef<'_>> {
        let tables = self.get_limits(request).client_tables.as_ref()?;
        let table = tables.select_table(request.preflight_method.is_some());
        Some(BucketRef { table, key: request.client.get_limit_key()? })
    }

    fn select_buckets<'a>(
        &'a self,
        request: &RequestAttributes<'_>,
        rules: &'a MatchedRules<'_>,
    ) -> TransactionBuckets<'a> {
        let mut buckets = TransactionBuckets::default();
        if let Some(tables) = &self.get_limits(request).function_tables
            && let Some(route) = request.route
        {
            let table = tables.select_table(request.preflight_method.is_some());
            buckets.all.push(BucketRef { table, key: self.function_keys[route.function].function });
        }
        for rule in rules.rules.iter().filter(|rule| !rule.config.dry_run) {
            if let Some(selected) =
                rule.state.select_bucket(rule.key, request, &self.rate_limiter.time)
            {
                buckets.all.push(selected.bucket);
                buckets.of_rules.push(selected);
            }
        }
        buckets
    }

    /// Returns `refusal`, which is from the client's bucket, unless the bucket of a rule would
    /// refuse `request` for longer. Tokens are not verified, since the result would reveal whether
    /// a guess is correct.
    fn select_longest_retry_after(
        &self,
        refusal: Refusal,
        request: &RequestAttributes<'_>,
    ) -> Refusal {
        if self.rules.is_empty() || refusal.kind() == RefusalKind::StoreUnavailable {
            return refusal;
        }
        let rules =
            self.match_rules(request, &mut AdmissionMetadata::default()).unwrap_or_default();
        let buckets = self.select_buckets(request, &rules);
        match check_all(&buckets.all, &self.rate_limiter.time) {
            Err(rule_refusal) if rule_refusal.retry_after() > refusal.retry_after() => rule_refusal,
            _ => refusal,
        }
    }

    /// Extends the retry time of `refusal`, which is from a rule's bucket, to that of the client's
    /// bucket. `request` may have consumed the last token there.
    fn extend_retry_after(&self, refusal: Refusal, request: &RequestAttributes<'_>) -> Refusal {
        let Some(bucket) = self.select_client_bucket(request) else { return refusal };
        let client_result = bucket.check_tokens(&self.rate_limiter.time);
        match client_result.err().and_then(|client_refusal| client_refusal.retry_after()) {
            Some(wait) if Some(wait) > refusal.retry_after() => refusal.with_retry_after(wait),
            _ => refusal,
        }
    }
}
