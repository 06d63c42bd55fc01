//! The limit check and the refusal that all concurrency limiters share.

use std::time::Duration;

use crate::refusal::{LimitValue, Refusal, RefusalKind};

/// A slot may be released at any time, so this is the shortest delay that `Retry-After` can state.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Whether `in_flight_count` is below `max_in_flight`. A limit of 0 means unlimited.
#[inline]
pub(super) fn is_below_limit(in_flight_count: u32, max_in_flight: u32) -> bool {
    max_in_flight == 0 || in_flight_count < max_in_flight
}

/// Builds a refusal of `kind` that names `max_in_flight`.
pub(super) fn build_concurrency_refusal(kind: RefusalKind, max_in_flight: u32) -> Refusal {
    Refusal::new(kind)
        .with_retry_after(RETRY_AFTER)
        .with_limit("max_in_flight", LimitValue::Count(max_in_flight.into()))
}
