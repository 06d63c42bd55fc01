//! The two bucket tables behind one configured rate.

use std::sync::Arc;

use wakegate_limit::Quota;
use wakegate_limit::internal::Rate;

use super::rate_limit::NamedTable;

const PREFLIGHT_RATE_MULTIPLIER: u32 = 2;
const MIN_PREFLIGHT_BURST: u32 = 10;

/// CORS preflights have their own, larger buckets. A browser hides a refused preflight from the
/// page, so the real request must be the one that gets the 429.
#[derive(Clone)]
pub struct RateTables {
    requests: Arc<NamedTable>,
    preflights: Arc<NamedTable>,
}

impl RateTables {
    /// The tables for `rate`, named `name` and `preflights:name`. `get_table` returns the table for
    /// a name and a rate.
    pub fn new(
        name: String,
        rate: Rate,
        mut get_table: impl FnMut(String, Rate) -> Arc<NamedTable>,
    ) -> Self {
        let quota = rate.get_quota();
        let token_count = quota.get_token_count().saturating_mul(PREFLIGHT_RATE_MULTIPLIER);
        let burst =
            rate.get_burst().saturating_mul(PREFLIGHT_RATE_MULTIPLIER).max(MIN_PREFLIGHT_BURST);
        let preflight_rate =
            Rate::from_quota(Quota::new(token_count, quota.get_period()).with_burst(burst));
        let preflight_name = format!("preflights:{name}");
        Self {
            requests: get_table(name, rate),
            preflights: get_table(preflight_name, preflight_rate.unwrap_or(rate)),
        }
    }

    pub fn select_table(&self, is_preflight: bool) -> &NamedTable {
        if is_preflight { &self.preflights } else { &self.requests }
    }
}
