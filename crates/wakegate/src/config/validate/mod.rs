//! Validation of value ranges and of constraints between keys, which deserialization cannot check.

mod functions;
mod hosts;
mod listeners;
mod reachability;
mod rules;

use wakegate_limit_redis::BuildError;
use wakegate_limit_redis::internal::StoreUrl;

use super::diagnostics::{Diagnostic, Diagnostics};
use super::schema::{Config, MAX_WORKERS, Store, Timeouts};
pub(super) use reachability::matches_all_requests;

/// Returns every error in `config`, whose backends must already be resolved.
pub(super) fn validate_config(config: &Config) -> Vec<Diagnostic> {
    let mut diagnostics = Diagnostics::default();
    listeners::validate_listeners(config, &mut diagnostics);
    if let Some(workers) = config.workers {
        diagnostics.check_range("workers", workers, 1..=MAX_WORKERS);
    }
    diagnostics.check_range("clients.ipv6_prefix", config.clients.ipv6_prefix, 1..=128);
    if config.clients.proxy_protocol && config.clients.trusted_proxies.is_empty() {
        diagnostics.add_error("clients.proxy_protocol", "requires a non-empty `trusted_proxies`");
    }
    validate_timeouts(&config.timeouts, &mut diagnostics);
    if let Some(store) = &config.store {
        validate_store(store, &mut diagnostics);
    }
    // These change the current table, so they follow the checks that are relative to the root.
    functions::validate_functions(&config.functions, &mut diagnostics);
    rules::validate_rules(config, &mut diagnostics);
    diagnostics.into_vec()
}

fn validate_timeouts(timeouts: &Timeouts, diagnostics: &mut Diagnostics) {
    for (key, timeout) in [
        ("timeouts.header", timeouts.header),
        ("timeouts.keep_alive", timeouts.keep_alive),
        ("timeouts.stall", timeouts.stall),
        ("timeouts.stream_idle", timeouts.stream_idle),
        ("timeouts.response", timeouts.response),
    ] {
        diagnostics.check_nonzero(key, timeout.as_duration());
    }
}

/// The messages do not quote `store.url`, which can contain a password.
fn validate_store(store: &Store, diagnostics: &mut Diagnostics) {
    diagnostics.check_nonzero("store.timeout", store.timeout.as_duration());
    if let Err(BuildError::InvalidUrl(requirement)) = StoreUrl::parse_url(store.url.expose()) {
        diagnostics.add_error("store.url", requirement);
    }
}
