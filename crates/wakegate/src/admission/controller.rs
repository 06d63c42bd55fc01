//! Builds the admission state of one config.

use std::sync::Arc;

use ahash::AHashMap;
use wakegate_limit::ClientIpResolver;
use wakegate_limit::Key;
use wakegate_limit::internal::BucketKey;

use super::concurrency::{ConcurrencyLimits, SlotPolicy};
use super::function_limits::{EffectiveLimits, FunctionKeys};
use super::prepaid::PrepaidCredits;
use super::rate_limit::{RateLimitService, TableRegistry, WakeBudgets, hash_stable_key};
use super::rate_tables::RateTables;
use super::rule::RuleState;
use crate::config::{Config, RateSpec};
use crate::routing::{FunctionIndex, RuleMatcher};

/// The limits and rules of one config, with their buckets and slots.
pub struct AdmissionController {
    pub client_ip_resolver: ClientIpResolver,
    pub tables: TableRegistry,
    pub wake_budgets: Arc<WakeBudgets>,
    /// In config order.
    pub function_keys: Vec<FunctionKeys>,
    pub(super) config: Arc<Config>,
    pub(super) concurrency: Arc<ConcurrencyLimits>,
    pub(super) rate_limiter: Arc<RateLimitService>,
    pub(super) prepaid_credits: Arc<PrepaidCredits>,
    pub(super) rule_matcher: RuleMatcher,
    /// Whether any rule has `auth` or `match.headers`.
    pub(super) has_header_rules: bool,
    /// In config order.
    pub(super) rules: Vec<RuleState>,
    /// In config order.
    pub(super) function_limits: Vec<EffectiveLimits>,
    /// The limits of a request that matches no route.
    pub(super) unrouted_limits: EffectiveLimits,
}

impl AdmissionController {
    /// The consumed tokens and the slots in use carry over from `previous`.
    ///
    /// Requests that still use `previous` change its tables. Call [`TableRegistry::migrate_from`]
    /// again once new requests no longer do.
    pub fn new(
        config: Arc<Config>,
        rate_limiter: Arc<RateLimitService>,
        concurrency: Arc<ConcurrencyLimits>,
        previous: Option<&Self>,
    ) -> Self {
        let limits = config.limits.to_limit_config();
        let empty_tables = TableRegistry::default();
        let previous_tables = previous.map_or(&empty_tables, |previous| &previous.tables);
        let mut tables = TableRegistry::default();
        let mut get_table = |name: String, rule: Option<&Arc<str>>, rate| {
            tables.get_or_create_table(previous_tables, name, rule, rate, limits.get_max_keys())
        };

        let default_rate_tables = limits.get_rate().map(|rate| {
            RateTables::new("limits".into(), rate, |name, rate| get_table(name, None, rate))
        });
        let mut get_budget_table = |name: &str, rate_spec: Option<RateSpec>| {
            Some(get_table(name.into(), None, rate_spec?.to_rate(0)))
        };
        let wake_budgets = WakeBudgets {
            rate_limiter: rate_limiter.clone(),
            per_client: get_budget_table("wakes:client", config.wakes.per_client),
            per_function: get_budget_table("wakes:function", config.wakes.per_function),
        };
        let previous_rules = previous.map_or(&[][..], |previous| &previous.rules);
        let rules = config.rules.iter();
        let rules =
            rules.map(|rule| RuleState::new(rule, previous_rules, &mut get_table)).collect();

        let previous_slots: AHashMap<_, _> =
            previous.map(Self::map_slot_policies).unwrap_or_default();
        let public_pool_function_count = config
            .functions
            .iter()
            .filter(|function| function.limits.max_in_flight.is_none())
            .count();
        let mut function_keys = Vec::new();
        let mut function_limits = Vec::new();
        for function in &config.functions {
            let function_id = function.get_id();
            let keys = FunctionKeys {
                function: hash_stable_key("function", function_id.as_bytes()),
                namespace: hash_stable_key("namespace", function.namespace.as_str().as_bytes()),
            };
            let limits = config.get_function_limits(function);
            let rate_tables = if function.limits.has_rate() {
                limits.get_rate().map(|rate| {
                    RateTables::new(format!("limits:{function_id}"), rate, |name, rate| {
                        get_table(name, None, rate)
                    })
                })
            } else {
                default_rate_tables.clone()
            };
            let slots = SlotPolicy::new(
                function.limits.max_in_flight,
                public_pool_function_count,
                previous_slots.get(&keys.function).copied(),
            );
            function_keys.push(keys);
            function_limits.push(build_effective_limits(&limits, rate_tables, slots));
        }
        tables.migrate_from(previous_tables, &rate_limiter.time);

        Self {
            client_ip_resolver: config.clients.to_client_ip_resolver(),
            tables,
            wake_budgets: Arc::new(wake_budgets),
            function_keys,
            concurrency,
            rate_limiter,
            prepaid_credits: previous
                .map_or_else(Arc::default, |previous| previous.prepaid_credits.clone()),
            rule_matcher: RuleMatcher::new(&config),
            has_header_rules: config
                .rules
                .iter()
                .any(|rule| rule.auth.is_some() || rule.matches.headers.is_some()),
            rules,
            function_limits,
            unrouted_limits: build_effective_limits(
                &limits,
                default_rate_tables,
                SlotPolicy::Exclusive,
            ),
            config,
        }
    }

    /// The slots in use and the limit of `function`, if it has its own `max_in_flight`.
    pub fn get_dedicated_slot_usage(&self, function: FunctionIndex) -> Option<(u32, u32)> {
        match &self.function_limits[function].slots {
            SlotPolicy::Dedicated { pool, max_in_flight } => {
                Some((pool.get_in_flight_count(), self.concurrency.get_slot_limit(*max_in_flight)))
            }
            _ => None,
        }
    }

    /// The slot policies by function key.
    fn map_slot_policies(&self) -> AHashMap<BucketKey, &SlotPolicy> {
        let functions = self.function_keys.iter().zip(&self.function_limits);
        functions.map(|(keys, limits)| (keys.function, &limits.slots)).collect()
    }
}

/// `tables` hold the buckets for the rate in `limits`.
fn build_effective_limits(
    limits: &wakegate_limit::Config,
    tables: Option<RateTables>,
    slots: SlotPolicy,
) -> EffectiveLimits {
    let (client_tables, function_tables) = match limits.key {
        Key::ClientIp => (tables, None),
        Key::Function => (None, tables),
    };
    EffectiveLimits { client_tables, function_tables, max_body_bytes: limits.max_body_bytes, slots }
}
