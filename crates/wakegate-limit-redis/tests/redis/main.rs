//! Tests against real Redis processes. `WAKEGATE_TEST_REDIS` names another server program.

#![allow(clippy::unwrap_used, reason = "a failed fixture must fail its test")]

mod equivalence;
mod failures;
mod fixture;
mod invalidation;
mod quota_changes;
mod replicas;
mod reservation;
