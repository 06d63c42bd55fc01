use std::time::Duration;

use wakegate_limit::internal::BucketKey;

use super::table::{ConnectionTable, select_eviction_victims};
use crate::runtime::clock::MonotonicTime;

const NO_LIMIT: usize = usize::MAX;

/// A table whose connections are identified by their keys.
type Table = ConnectionTable<usize>;

fn build_time(millis: u64) -> MonotonicTime {
    MonotonicTime::default() + Duration::from_millis(millis)
}

fn add_connection(table: &mut Table, client_key: Option<u128>, accepted_at_millis: u64) -> usize {
    let key = table.insert(0, build_time(accepted_at_millis));
    table.set_connection(key, key);
    if let Some(client_key) = client_key {
        assert!(table.try_assign_client(key, BucketKey::from_bits(client_key), 0));
    }
    key
}

fn select_victims(table: &Table, batch_size: usize, now_millis: u64) -> Vec<usize> {
    let candidates = table.list_eviction_candidates();
    select_eviction_victims(candidates, batch_size, build_time(now_millis), |_| Some(build_time(0)))
}

#[test]
fn client_connection_limit_counts_only_open_connections() {
    let mut table = Table::default();
    let first = add_connection(&mut table, Some(1), 0);
    let second = add_connection(&mut table, None, 0);
    assert!(!table.try_assign_client(second, BucketKey::from_bits(1), 1));
    table.remove(first);
    assert!(table.try_assign_client(second, BucketKey::from_bits(1), 1));
}

#[test]
fn client_over_its_budget_loses_its_largest_connection() {
    let mut table = Table::default();
    let [large, small, other] = [1, 1, 2].map(|key| add_connection(&mut table, Some(key), 0));
    assert!(table.set_memory(other, 100, 100, NO_LIMIT).is_empty());
    assert!(table.set_memory(large, 80, 100, NO_LIMIT).is_empty());
    assert_eq!(table.set_memory(small, 30, 100, NO_LIMIT), [large]);
    assert_eq!(table.get_client_memory(small), 30);
}

#[test]
fn shed_connection_is_not_counted_again() {
    let mut table = Table::default();
    let key = add_connection(&mut table, Some(1), 0);
    assert_eq!(table.set_memory(key, 200, 100, NO_LIMIT), [key]);
    assert!(table.set_memory(key, 300, 100, NO_LIMIT).is_empty());
    table.remove(key);
    assert_eq!(table.get_total_memory(), 0);
}

#[test]
fn client_is_suspended_until_its_shed_connection_has_released_its_memory() {
    let mut table = Table::default();
    let [large, small, other] = [1, 1, 2].map(|key| add_connection(&mut table, Some(key), 0));
    assert_eq!(table.set_memory(large, 200, 100, NO_LIMIT), [large]);
    assert!(table.must_suspend_reads(small, 100, NO_LIMIT));
    assert!(!table.must_suspend_reads(other, 100, 150));
    table.set_memory(large, 50, 100, NO_LIMIT);
    assert!(!table.must_suspend_reads(small, 100, NO_LIMIT));
    table.remove(large);
    assert!(!table.has_shed_memory());
}

#[test]
fn connection_without_client_key_has_no_client_budget() {
    let mut table = Table::default();
    let key = add_connection(&mut table, None, 0);
    assert!(table.set_memory(key, 200, 100, NO_LIMIT).is_empty());
}

#[test]
fn exceeding_the_total_budget_sheds_the_heaviest_client() {
    let mut table = Table::default();
    let [first, second, visitor] = [1, 1, 2].map(|key| add_connection(&mut table, Some(key), 0));
    table.set_memory(first, 30, NO_LIMIT, 100);
    table.set_memory(second, 35, NO_LIMIT, 100);
    assert_eq!(table.set_memory(visitor, 40, NO_LIMIT, 100), [second]);
}

#[test]
fn eviction_prefers_the_client_with_the_most_connections() {
    let mut table = Table::default();
    add_connection(&mut table, Some(1), 0);
    let heavy: Vec<_> = (1..10).map(|millis| add_connection(&mut table, Some(2), millis)).collect();
    assert_eq!(select_victims(&table, 2, 10), heavy[..2]);
    assert_eq!(select_victims(&table, 2, 5000), heavy[..2]);
}

#[test]
fn eviction_ranks_a_browser_like_a_client_with_one_connection() {
    let mut table = Table::default();
    let oldest = add_connection(&mut table, Some(1), 0);
    for _ in 0..6 {
        add_connection(&mut table, Some(2), 10);
    }
    assert_eq!(select_victims(&table, 1, 5000), [oldest]);
}

#[test]
fn eviction_skips_a_visitor_that_has_just_connected() {
    let mut table = Table::default();
    add_connection(&mut table, Some(1), 5000);
    assert!(select_victims(&table, 1, 5050).is_empty());
}

#[test]
fn eviction_skips_a_connection_that_holds_a_slot() {
    let mut table = Table::default();
    add_connection(&mut table, Some(1), 0);
    let candidates = table.list_eviction_candidates();
    assert!(select_eviction_victims(candidates, 1, build_time(5000), |_| None).is_empty());
}
