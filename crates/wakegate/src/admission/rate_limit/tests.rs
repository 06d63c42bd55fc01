use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use wakegate_limit::internal::{BucketKey, Rate, TimeSource};
use wakegate_limit::{ManualClock, Refusal, RefusalKind};

use super::state_file::{decode_state, encode_state};
use super::*;

const KEY: BucketKey = BucketKey::from_bits(1);
const BURST: u32 = 4;
const SAVED_AT: Duration = Duration::from_secs(1_000_000);

fn build_stopped_clock() -> TimeSource {
    TimeSource::from_clock(ManualClock::new())
}

/// Builds a registry with the table `name`, which emits one token every `interval_secs`.
fn build_registry(
    previous: &TableRegistry,
    name: &str,
    interval_secs: u32,
    max_keys: u32,
) -> (TableRegistry, Arc<NamedTable>) {
    let mut registry = TableRegistry::default();
    let rule = name.strip_prefix("rule:").map(Arc::from);
    let rate = Rate::new(1, interval_secs, BURST).unwrap();
    let table = registry.get_or_create_table(previous, name.into(), rule.as_ref(), rate, max_keys);
    (registry, table)
}

/// Builds a registry with the table `name`, in which key 1 has consumed `token_count` tokens.
fn build_used_registry(
    name: &str,
    interval_secs: u32,
    token_count: u32,
) -> (TableRegistry, Arc<NamedTable>) {
    let (registry, table) = build_registry(&TableRegistry::default(), name, interval_secs, 8);
    for _ in 0..token_count {
        table.buckets.try_acquire(KEY, &build_stopped_clock()).unwrap();
    }
    (registry, table)
}

/// Returns the key and the seconds to full of each bucket of `table` that is not full.
fn collect_buckets(table: &NamedTable) -> Vec<(u128, u64)> {
    let time = build_stopped_clock();
    let buckets = table.buckets.iter_active_buckets(&time);
    buckets.map(|(key, time_to_full)| (key.to_bits(), time_to_full.as_secs())).collect()
}

fn acquire_from_tables(tables: &[&NamedTable]) -> Result<Option<RateLimitStatus>, Refusal> {
    let buckets: Vec<_> = tables.iter().map(|table| BucketRef { table, key: KEY }).collect();
    RateLimitService::new(build_stopped_clock(), None).acquire_all(&buckets).now_or_never().unwrap()
}

#[test]
fn refused_acquisition_consumes_no_token_from_any_bucket() {
    let (_, full) = build_used_registry("rule:full", 60, 0);
    let (_, empty) = build_used_registry("rule:empty", 60, BURST);
    acquire_from_tables(&[&full, &empty]).unwrap_err();
    assert_eq!(collect_buckets(&full), []);
}

#[test]
fn refusal_names_the_rule_with_the_longest_retry_delay() {
    let (_, fast) = build_used_registry("rule:fast", 1, BURST);
    let (_, slow) = build_used_registry("rule:slow", 60, BURST);
    for tables in [[&*fast, &*slow], [&*slow, &*fast]] {
        assert_eq!(acquire_from_tables(&tables).unwrap_err().rule(), Some("slow"));
    }
}

#[test]
fn status_describes_the_bucket_with_the_fewest_tokens() {
    let (_, unused) = build_used_registry("rule:unused", 60, 0);
    let (_, used) = build_used_registry("rule:used", 1, 2);
    let status = acquire_from_tables(&[&unused, &used]).unwrap().unwrap();
    assert_eq!(status.rule.as_deref(), Some("used"));
}

/// Builds budgets in which key 1 has consumed `client_tokens` and `function_tokens`.
fn build_budgets(client_tokens: u32, function_tokens: u32) -> WakeBudgets {
    let (_, per_client) = build_used_registry("wakes:client", 60, client_tokens);
    let (_, per_function) = build_used_registry("wakes:function", 3600, function_tokens);
    WakeBudgets {
        rate_limiter: Arc::new(RateLimitService::new(build_stopped_clock(), None)),
        per_client: Some(per_client),
        per_function: Some(per_function),
    }
}

#[test]
fn wake_budget_refusal_names_the_exhausted_setting_and_its_value() {
    for (budgets, expected_limit) in [
        (build_budgets(BURST, 0), "wakes.per_client = 1"),
        (build_budgets(0, BURST), "wakes.per_function = 1"),
    ] {
        let refusal = budgets.consume_budget(Some(KEY), KEY).now_or_never().unwrap().unwrap_err();
        assert_eq!(refusal.kind(), RefusalKind::WakeBudget);
        assert!(refusal.to_string().contains(expected_limit), "{refusal}");
    }
}

#[test]
fn exempt_client_bypasses_the_function_budget() {
    assert_eq!(build_budgets(0, BURST).check_budget(None, KEY), Ok(()));
}

#[test]
fn unchanged_table_is_shared_with_the_previous_registry() {
    let (previous, previous_table) = build_used_registry("limits", 60, 0);
    let (_, table) = build_registry(&previous, "limits", 60, 8);
    assert!(Arc::ptr_eq(&table, &previous_table));
}

#[test]
fn repeated_migration_preserves_the_consumed_token_count() {
    let (previous, _) = build_used_registry("limits", 60, 3);
    let (registry, table) = build_registry(&previous, "limits", 10, 8);
    for _ in 0..2 {
        registry.migrate_from(&previous, &build_stopped_clock());
        assert_eq!(collect_buckets(&table), [(1, 30)]);
    }
}

#[test]
fn migration_to_a_smaller_table_keeps_the_emptiest_bucket() {
    let time = build_stopped_clock();
    let (previous, previous_table) = build_used_registry("limits", 60, 1);
    for key in [2, 2, 3] {
        previous_table.buckets.try_acquire(BucketKey::from_bits(key), &time).unwrap();
    }
    let (registry, table) = build_registry(&previous, "limits", 60, 1);
    registry.migrate_from(&previous, &time);
    assert_eq!(collect_buckets(&table), [(2, 120)]);
}

/// Encodes the table `limits`, in which key 1 has consumed 3 tokens of 60 s each.
fn encode_sample_state() -> Vec<u8> {
    let (registry, _) = build_used_registry("limits", 60, 3);
    encode_state(&registry, &build_stopped_clock(), SAVED_AT)
}

/// Decodes `bytes` at `unix_time` into a new table `name`, and returns its buckets.
fn decode_buckets(
    bytes: &[u8],
    name: &str,
    interval_secs: u32,
    unix_time: Duration,
) -> anyhow::Result<Vec<(u128, u64)>> {
    let (registry, table) = build_used_registry(name, interval_secs, 0);
    decode_state(bytes, &registry, &build_stopped_clock(), unix_time)?;
    Ok(collect_buckets(&table))
}

#[test]
fn restored_bucket_refills_for_the_downtime() {
    let unix_time = SAVED_AT + Duration::from_secs(70);
    assert_eq!(
        decode_buckets(&encode_sample_state(), "limits", 60, unix_time).unwrap(),
        [(1, 110)]
    );
}

#[test]
fn restored_bucket_does_not_refill_if_the_wall_clock_moved_back() {
    let buckets = decode_buckets(&encode_sample_state(), "limits", 60, Duration::ZERO);
    assert_eq!(buckets.unwrap(), [(1, 180)]);
}

#[test]
fn restored_bucket_keeps_its_token_count_under_a_new_rate() {
    assert_eq!(decode_buckets(&encode_sample_state(), "limits", 10, SAVED_AT).unwrap(), [(1, 30)]);
}

#[test]
fn saved_table_that_is_no_longer_configured_is_skipped() {
    assert_eq!(decode_buckets(&encode_sample_state(), "rule:new", 60, SAVED_AT).unwrap(), []);
}

#[test]
fn every_truncation_of_a_state_file_is_rejected() {
    let bytes = encode_sample_state();
    for length in 0..bytes.len() {
        assert!(decode_buckets(&bytes[..length], "limits", 60, SAVED_AT).is_err(), "{length}");
    }
}

#[test]
fn decode_error_names_the_invalid_field() {
    for (offset, updates_checksum, expected_message) in [
        (0, true, "missing `wakegate-state` header"),
        (18, true, "unsupported format version 255, expected 1"),
        (27, true, "invalid duration: nanos=4278190080"),
        (32, true, "truncated table name: expected 255 bytes"),
        (60, false, "CRC-32 mismatch"),
    ] {
        let mut bytes = encode_sample_state();
        bytes[offset] = 0xff;
        if updates_checksum {
            let (content, checksum) = bytes.split_last_chunk_mut().unwrap();
            *checksum = crc32fast::hash(content).to_be_bytes();
        }
        let error = decode_buckets(&bytes, "limits", 60, SAVED_AT).unwrap_err();
        assert!(error.to_string().starts_with(expected_message), "{error}");
    }
}
