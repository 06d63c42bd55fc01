//! Bucket arithmetic, eviction and memory use.

use std::time::Duration;

use wakegate_limit::internal::{BucketKey, BucketTable, Rate, TimeSource};
use wakegate_limit::*;

use crate::fixture::*;

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn limiter_requires_a_rate_and_a_matching_key() {
    let function_keyed_config = Config { key: Key::Function, ..build_rate_config(1, 0) };
    assert!(
        ClientLimiter::new(&build_rate_config(1, 0)).is_some()
            && TargetLimiter::new(&function_keyed_config).is_some()
    );
    assert!(
        ClientLimiter::new(&function_keyed_config).is_none()
            && TargetLimiter::new(&build_rate_config(1, 0)).is_none()
    );
    assert!(ClientLimiter::new(&build_rate_config(0, 5)).is_none());
    assert_eq!(None::<TargetLimiter>.throttle("a", "b").unwrap().remaining(), u32::MAX);
}

#[test]
fn full_bucket_admits_exactly_the_burst() {
    let (limiter, clock) = build_limiter(&build_rate_config(60, 5));
    assert_eq!(count_admitted(&limiter, 1, 10), 5);
    clock.advance(7 * SECOND);
    assert_eq!(count_admitted(&limiter, 1, 10), 5);
}

#[test]
fn refill_is_proportional_to_elapsed_time_and_refusals_consume_nothing() {
    let (limiter, clock) = build_limiter(&build_rate_config(60, 5));
    for expected in [5, 3, 3, 3] {
        assert_eq!(count_admitted(&limiter, 1, 5), expected);
        clock.advance(3 * SECOND);
    }
}

#[test]
fn request_after_retry_after_is_admitted() {
    for (rate_per_min, seconds) in [(300, 1), (40, 2)] {
        let (limiter, clock) = build_limiter(&build_rate_config(rate_per_min, 0));
        assert_eq!(count_admitted(&limiter, 1, 1000), rate_per_min as usize);
        let response: http::Response<bytes::Bytes> =
            limiter.throttle(build_ip(1)).unwrap_err().into();
        assert_eq!(response.headers()["retry-after"], seconds.to_string());
        clock.advance(seconds * SECOND);
        assert!(limiter.throttle(build_ip(1)).is_ok());
    }
}

#[test]
fn retry_after_is_sufficient_on_the_system_clock() {
    for burst in [1, 3, 5000] {
        let limiter = ClientLimiter::new(&build_rate_config(3000, burst)).unwrap();
        for _ in 0..3 {
            let refusal =
                std::iter::repeat_with(|| limiter.throttle(build_ip(1))).find_map(Result::err);
            std::thread::sleep(refusal.unwrap().retry_after().unwrap());
            assert!(limiter.throttle(build_ip(1)).is_ok());
        }
    }
}

#[test]
fn clock_regression_adds_no_tokens() {
    let (limiter, clock) = build_limiter(&build_rate_config(60, 5));
    clock.set(100 * SECOND);
    assert_eq!(count_admitted(&limiter, 1, 10), 5);
    clock.set(97 * SECOND);
    assert_eq!((count_admitted(&limiter, 1, 10), count_admitted(&limiter, 2, 10)), (0, 5));
    clock.set(100 * SECOND);
    assert_eq!((count_admitted(&limiter, 1, 10), count_admitted(&limiter, 2, 10)), (0, 0));
}

#[test]
fn empty_bucket_is_not_evicted_by_a_flood_of_new_keys() {
    let (limiter, _) = build_limiter(&build_rate_config(1, 2));
    assert_eq!(count_admitted(&limiter, 0, 5), 2);
    let admitted_new_keys = (1..20_000).filter(|&key| {
        assert_eq!(limiter.throttle(build_ip(0)).unwrap_err().kind(), RefusalKind::RateLimited);
        limiter.throttle(build_ip(key)).is_ok()
    });
    assert_eq!(admitted_new_keys.count(), 4095);
    assert_eq!(limiter.buckets(), 4096);
}

#[test]
fn full_table_refuses_a_new_key_until_a_bucket_is_full() {
    let (limiter, clock) = build_limiter(&Config { max_keys: 2, ..build_rate_config(6, 3) });
    assert_eq!((count_admitted(&limiter, 1, 3), count_admitted(&limiter, 2, 1)), (3, 1));
    let refusal = limiter.throttle(build_ip(3)).unwrap_err();
    assert_eq!(
        (refusal.kind(), refusal.retry_after()),
        (RefusalKind::KeyTableFull, Some(10 * SECOND))
    );
    clock.advance(10 * SECOND);
    assert_eq!((count_admitted(&limiter, 3, 5), count_admitted(&limiter, 1, 5)), (3, 1));
}

#[test]
fn large_table_evicts_its_only_full_bucket() {
    let key_count = 250_003;
    let (limiter, clock) =
        build_limiter(&Config { max_keys: key_count, ..build_rate_config(1, 2) });
    assert!((0..key_count).all(|key| limiter.throttle(build_ip(key)).is_ok()));
    for (round, idle_key) in [7, 200_001, key_count - 1].into_iter().enumerate() {
        clock.advance(60 * SECOND);
        assert!(
            (0..key_count)
                .filter(|&key| key != idle_key)
                .all(|key| limiter.throttle(build_ip(key)).is_ok())
        );
        assert!(limiter.throttle(build_ip(key_count + round as u32)).is_ok());
        let refusal = limiter.throttle(build_ip(idle_key)).unwrap_err();
        assert_eq!(refusal.retry_after(), Some(60 * SECOND));
    }
    assert_eq!(limiter.buckets(), key_count as usize);
}

#[test]
fn namespace_and_name_are_hashed_unambiguously() {
    let limiter = TargetLimiter::new(&Config { key: Key::Function, ..build_rate_config(1, 1) });
    for (namespace, name) in [("a", "bc"), ("ab", "c"), ("", "abc"), ("abc", ""), ("bc", "a")] {
        assert!(limiter.throttle(namespace, name).is_ok());
        assert!(limiter.throttle(namespace, name).is_err());
    }
}

#[test]
fn rate_error_is_at_most_one_thousandth() {
    for (count, period_secs) in
        [(1, 86_400), (7, 3600), (999_001, 1), (59_999_999, 60), (1_000_000, 1)]
    {
        let clock = ManualClock::new();
        let time = TimeSource::from_clock(clock.clone());
        let table = BucketTable::new(Rate::new(count, period_secs, 20_000).unwrap(), 1);
        while table.try_acquire(BucketKey::from_bits(1), &time).is_ok() {}
        clock.advance(Duration::from_secs(u64::from(period_secs) * 10_000) / count);
        let refilled_token_count =
            std::iter::from_fn(|| table.try_acquire(BucketKey::from_bits(1), &time).ok()).count();
        assert!(
            (9_990..=10_010).contains(&refilled_token_count),
            "rate {count} per {period_secs} s refilled {refilled_token_count} tokens"
        );
    }
}

#[test]
fn extreme_config_values_do_not_overflow() {
    for (rate_per_min, burst) in [(1, u32::MAX), (u32::MAX, u32::MAX), (u32::MAX, 1), (1, 1)] {
        let (limiter, clock) =
            build_limiter(&Config { max_keys: u32::MAX, ..build_rate_config(rate_per_min, burst) });
        assert_eq!(limiter.throttle(build_ip(1)).unwrap().remaining(), burst - 1);
        clock.advance(Duration::MAX);
        assert_eq!(limiter.throttle(build_ip(1)).unwrap().remaining(), burst - 1);
    }
    let slowest_table = BucketTable::new(Rate::new(1, u32::MAX, u32::MAX).unwrap(), 1);
    assert_eq!(
        slowest_table
            .try_acquire(BucketKey::from_bits(1), &TimeSource::from_system_clock())
            .unwrap()
            .remaining(),
        u32::MAX - 1
    );
}

#[test]
fn full_table_does_not_allocate() {
    let (limiter, clock) = build_limiter(&build_rate_config(60, 1));
    let send_new_keys = |keys: std::ops::Range<u32>| {
        for key in keys {
            clock.advance(Duration::from_micros(100));
            let _ = limiter.throttle(build_ip(key));
        }
    };
    send_new_keys(0..5000);
    assert_eq!(allocation_counter::measure(|| send_new_keys(5000..50_000)).count_total, 0);
}

#[test]
fn config_deserializes_and_rejects_unknown_fields() {
    let config: Config = serde_json::from_str(r#"{"rate_per_min":5,"key":"function"}"#).unwrap();
    assert_eq!(config, Config { key: Key::Function, ..build_rate_config(5, 0) });
    assert!(serde_json::from_str::<Config>(r#"{"rate":5}"#).is_err());
}
