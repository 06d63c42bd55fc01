//! The limiters under contention from several threads.

use std::sync::Barrier;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use wakegate_limit::internal::{
    BucketKey, BucketTable, ConcurrencyLimiter, Rate, TimeSource, TokenRequest, acquire_all,
};
use wakegate_limit::{ClientLimiter, Config, ManualClock, Quota, Refusal};

use crate::fixture::*;

const THREAD_COUNT: u32 = 6;

/// Sends `attempt_count` requests for each of `keys` from every thread, and returns the admitted
/// count per key.
fn count_admitted_concurrently(
    limiter: &ClientLimiter,
    keys: std::ops::Range<u32>,
    attempt_count: usize,
) -> Vec<u32> {
    let counts: Vec<_> = keys.clone().map(|_| AtomicU32::new(0)).collect();
    let barrier = Barrier::new(THREAD_COUNT as usize);
    std::thread::scope(|scope| {
        for _ in 0..THREAD_COUNT {
            scope.spawn(|| {
                barrier.wait();
                for (key, count) in keys.clone().zip(&counts) {
                    count.fetch_add(count_admitted(limiter, key, attempt_count) as u32, Relaxed);
                }
            });
        }
    });
    counts.into_iter().map(AtomicU32::into_inner).collect()
}

#[test]
fn concurrent_requests_consume_exactly_the_burst() {
    let (limiter, _) = build_limiter(&build_rate_config(1, 100_000));
    assert_eq!(count_admitted_concurrently(&limiter, 0..1, 50_000), [100_000]);
}

#[test]
fn concurrent_inserts_during_a_resize_neither_lose_nor_duplicate_buckets() {
    let (limiter, _) = build_limiter(&Config { max_keys: 40_000, ..build_rate_config(1, 3) });
    assert!(count_admitted_concurrently(&limiter, 0..40_000, 1).iter().all(|&count| count == 3));
    assert_eq!(limiter.buckets(), 40_000);
}

#[test]
fn concurrent_evictions_respect_max_keys_and_never_reset_a_bucket() {
    let (limiter, clock) = build_limiter(&Config { max_keys: 2000, ..build_rate_config(60, 2) });
    for round in 0..12 {
        // The key ranges overlap, so evictions race with requests for the evicted keys.
        let first_key = 100_000 - round * 700;
        let counts = count_admitted_concurrently(&limiter, first_key..first_key + 2500, 1);
        assert!(counts.iter().all(|&count| count == 0 || count == 2));
        assert_eq!(counts.iter().sum::<u32>(), 2 * 2000);
        assert_eq!(limiter.buckets(), 2000);
        clock.advance(Duration::from_secs(2));
    }
}

#[test]
fn concurrent_acquires_obtain_exactly_max_in_flight_permits() {
    let limiter = ConcurrencyLimiter::default();
    let barrier = Barrier::new(THREAD_COUNT as usize);
    let permit_counts = [const { AtomicU32::new(0) }; 500];
    std::thread::scope(|scope| {
        for _ in 0..THREAD_COUNT {
            scope.spawn(|| {
                for count in &permit_counts {
                    barrier.wait();
                    let permit = limiter.try_acquire(2);
                    count.fetch_add(permit.is_ok().into(), Relaxed);
                    barrier.wait();
                }
            });
        }
    });
    assert!(permit_counts.into_iter().all(|count| count.into_inner() == 2));
}

#[test]
fn concurrent_quota_changes_lose_no_token() {
    let key_count = 5000;
    let (limiter, _) = build_keyed_limiter(&[Quota::per_second(100)], 1_000_000);
    std::thread::scope(|scope| {
        for _ in 0..THREAD_COUNT {
            scope.spawn(|| {
                assert!((0..key_count).all(|key| limiter.try_acquire_tokens(&key, 1).is_ok()));
            });
        }
        for token_count in [1, 10, 1000, 100] {
            limiter.set_quotas(&[Quota::per_second(token_count).with_burst(100)]).unwrap();
        }
    });
    assert!(
        (0..key_count).all(|key| limiter.get_allowance(&key).remaining() == 100 - THREAD_COUNT)
    );
}

#[test]
fn enumeration_during_inserts_yields_each_existing_key_once() {
    let time = TimeSource::from_clock(ManualClock::new());
    let table = BucketTable::new(Rate::new(1, 60, 0).unwrap(), 1_000_000);
    let insert_keys = |keys: std::ops::Range<u128>| {
        assert!(keys.map(BucketKey::from_bits).all(|key| table.try_acquire(key, &time).is_ok()));
    };
    insert_keys(0..2000);
    let mut existing_keys = Vec::new();
    let mut next_key = 2000;
    // The inserts between batches resize the table twice.
    for (key, _) in table.iter_active_buckets(&time) {
        if key.to_bits() < 2000 {
            existing_keys.push(key.to_bits());
            insert_keys(next_key..next_key + 5);
            next_key += 5;
        }
    }
    existing_keys.sort_unstable();
    assert_eq!(existing_keys, Vec::from_iter(0..2000));
}

#[derive(Clone, Copy)]
struct SingleToken<'a> {
    table: &'a BucketTable,
    key: u32,
}

impl TokenRequest for SingleToken<'_> {
    fn get_table(&self) -> &BucketTable {
        self.table
    }

    fn get_key(&self) -> BucketKey {
        BucketKey::from_bits(self.key.into())
    }

    fn get_cost(&self) -> u32 {
        1
    }

    fn annotate_refusal(&self, refusal: Refusal) -> Refusal {
        refusal
    }
}

#[test]
fn concurrent_transactions_in_opposite_orders_charge_all_buckets_or_none() {
    let time = TimeSource::from_clock(ManualClock::new());
    let tables = [3, 100].map(|burst| BucketTable::new(Rate::new(1, 60, burst).unwrap(), 5000));
    let build_requests = |key| tables.each_ref().map(|table| SingleToken { table, key });
    let admitted_count = AtomicU32::new(0);
    std::thread::scope(|scope| {
        for thread_index in 0..THREAD_COUNT as usize {
            let (time, admitted_count) = (&time, &admitted_count);
            scope.spawn(move || {
                for mut requests in (0..3000).map(build_requests) {
                    requests.rotate_left(thread_index % 2);
                    admitted_count.fetch_add(acquire_all(&requests, time).is_ok().into(), Relaxed);
                }
            });
        }
    });
    assert_eq!(admitted_count.into_inner(), 3 * 3000);
    for [_, large_bucket] in (0..3000).map(build_requests) {
        assert_eq!(large_bucket.check_tokens(&time).unwrap().remaining(), 96);
    }
}
