//! The steps of admission control, in order.

use http::Method;
use wakegate_limit::{Refusal, RefusalKind};

use super::body_limit::BodyLimit;
use super::concurrency::SlotRequest;
use super::controller::AdmissionController;
use super::matched_rules::MatchedRules;
use super::request::{AdmissionMetadata, Admitted, RequestAttributes, WakePermission};
use crate::config::Protocol;
use crate::routing::RuleIndex;

impl AdmissionController {
    /// Applies every limit and rule to `request`, and records the details in `metadata`. The future
    /// is pending only while it waits for the store.
    pub async fn admit_request(
        &self,
        request: &RequestAttributes<'_>,
        metadata: &mut AdmissionMetadata,
    ) -> Result<Admitted, Refusal> {
        let limits = self.get_limits(request);
        let credit_key = self.get_credit_key(request);
        let is_prepaid = credit_key.is_some_and(|key| self.redeem_credit(key));

        // The client's bucket is charged whatever follows, so that scans for paths and guesses of
        // tokens are limited too.
        if !is_prepaid {
            metadata.rate_limit_status = self.acquire_client_token(request).await?;
        }

        let mut rules = self.match_rules(request, metadata)?;
        rules.enforce_deny_rules(metadata)?;
        // A preflight carries no token.
        let is_auth_preflight = request.preflight_method.is_some_and(|method| {
            self.requires_auth(request, method) || self.requires_auth(request, &Method::OPTIONS)
        });
        let mut is_authenticated = false;
        if request.preflight_method.is_none() {
            is_authenticated = rules.authenticate_request(request, metadata)?;
        }

        // The size precedes the slots, so that a request that can never succeed holds none.
        let body_limit = self.select_body_limit(request, &rules, metadata);
        body_limit.check_length(request.content_length)?;

        let slot_request = SlotRequest {
            client_key: request.client.get_limit_key(),
            function_key: request.route.map(|route| self.function_keys[route.function].function),
            policy: &limits.slots,
            is_internal: request.client.is_internal,
            is_upgrade: request.is_upgrade,
        };
        let mut permits = self.concurrency.acquire_permits(&slot_request, &self.config)?;
        let route = request.route.ok_or(RefusalKind::NotFound)?;
        if !request.client.is_exempt {
            rules.enforce_rules(metadata, |rule| {
                if let Some(max_in_flight) = rule.config.max_in_flight {
                    permits
                        .rules
                        .push(rule.state.slots.try_acquire(rule.key, max_in_flight.get())?);
                }
                Ok(())
            })?;
            // Shared buckets come last, so that a refused request consumes no other client's tokens.
            if !is_prepaid && (limits.function_tables.is_some() || !rules.rules.is_empty()) {
                self.acquire_rule_tokens(request, &rules, metadata).await?;
            }
        }

        let wake_permission =
            if is_authenticated || request.client.is_internal || rules.has_wake_grant() {
                WakePermission::Wake
            } else {
                WakePermission::from_pass(
                    self.config.functions[route.function].get_wake_on(),
                    request.pass,
                )
            };
        Ok(Admitted {
            route,
            body_limit,
            permits,
            wake_permission,
            is_auth_preflight,
            is_authenticated,
            non_upgrade_rule: self.find_non_upgrade_rule(request, &rules),
            is_navigation: request.is_navigation,
            credit_key,
            no_wake_rule: rules.find_no_wake_rule(false),
            dry_run_no_wake_rule: rules.find_no_wake_rule(true),
        })
    }

    /// The refusal of the `wake = false` rule `rule` for a sleeping function.
    pub fn build_asleep_refusal(&self, rule: RuleIndex) -> Refusal {
        self.rules[rule].attach_rule_name(RefusalKind::Asleep.into())
    }

    /// The refusal of `rule`, which has `upgrade = false`, for an upgrade that the function declined.
    pub fn build_declined_upgrade_refusal(&self, rule: RuleIndex) -> Refusal {
        self.rules[rule].attach_rule_name(RefusalKind::Forbidden.into())
    }

    /// The limit of the last of `rules` that sets one. An inexact match can only lower the limit.
    fn select_body_limit(
        &self,
        request: &RequestAttributes<'_>,
        rules: &MatchedRules<'_>,
        metadata: &mut AdmissionMetadata,
    ) -> BodyLimit {
        let is_per_message = request.is_grpc
            && request.route.is_some_and(|route| {
                self.config.functions[route.function].protocol == Protocol::Http2
            });
        let max_bytes = self.get_limits(request).max_body_bytes;
        let mut selected = BodyLimit { max_bytes, rule: None, is_per_message };
        for rule in &rules.rules {
            let Some(size) = rule.config.max_body_bytes else { continue };
            let rule_name = Some(rule.config.name.as_arc().clone());
            let limit = BodyLimit { max_bytes: size.as_bytes(), rule: rule_name, is_per_message };
            if rule.config.dry_run {
                metadata.dry_run_refusals.extend(limit.check_length(request.content_length).err());
            } else if rule.rule_match.is_exact || selected.is_looser_than(&limit) {
                selected = limit;
            }
        }
        selected
    }
}
