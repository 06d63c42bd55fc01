//! The operations of `RateLimiter`.

use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Duration;

use tokio::time::Instant;
use wakegate_limit::*;

use crate::fixture::*;

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn invalid_settings_are_config_errors() {
    let named = Quota::per_second(1).with_name("a");
    for (quotas, expected) in [
        (vec![], ConfigError::InvalidQuotaCount(0)),
        (vec![Quota::per_day(1); 9], ConfigError::InvalidQuotaCount(9)),
        (vec![Quota::per_day(0)], ConfigError::ZeroTokenCount),
        (vec![Quota::per_day(1).with_burst(0)], ConfigError::ZeroBurst),
        (vec![Quota::new(1, Duration::ZERO)], ConfigError::InvalidPeriod(Duration::ZERO)),
        (vec![Quota::per_day(1).with_name("a\"")], ConfigError::InvalidName("a\"")),
        (vec![named, named], ConfigError::DuplicateName("a")),
    ] {
        assert_eq!(RateLimiter::<u64>::new(&quotas).unwrap_err(), expected);
    }
    assert!(RateLimiter::<u64>::new(&[Quota::new(1, Duration::MAX)]).is_err());
    let error = RateLimiter::<u64>::builder(&[named]).max_keys(0).build().unwrap_err();
    assert_eq!(error.to_string(), "max_keys must be in 1..=2147483648, got 0");
}

#[test]
fn refusal_by_one_quota_charges_no_other_and_names_the_longest_wait() {
    let quotas = [Quota::per_second(10), Quota::per_minute(12).with_name("minute")];
    let (limiter, clock) = build_keyed_limiter(&quotas, 10);
    limiter.try_acquire_tokens(&1, 10).unwrap();
    assert_eq!(limiter.try_acquire_tokens(&1, 2).unwrap_err().retry_after(), Some(SECOND / 5));
    let refusal = limiter.try_acquire_tokens(&1, 5).unwrap_err();
    assert_eq!((refusal.rule(), refusal.retry_after()), (Some("minute"), Some(15 * SECOND)));
    clock.advance(15 * SECOND);
    assert_eq!(limiter.try_acquire_tokens(&1, 5).unwrap().get_quota(), Some(quotas[1]));
}

#[test]
fn cost_above_the_burst_has_its_own_kind_and_no_retry_delay() {
    let (limiter, _) = build_keyed_limiter(&[Quota::per_second(3)], 10);
    let refusal = limiter.try_acquire_tokens(&1, 4).unwrap_err();
    assert_eq!((refusal.kind(), refusal.retry_after()), (RefusalKind::CostExceedsBurst, None));
    assert_eq!(limiter.get_key_count(), 0);
}

#[test]
fn negative_balance_delays_the_next_token() {
    let (limiter, _) = build_keyed_limiter(&[Quota::per_second(1).with_burst(2)], 10);
    let allowance = limiter.charge_tokens(&1, 7).unwrap();
    assert_eq!((allowance.get_balance(), allowance.remaining()), (-5, 0));
    assert_eq!(allowance.next_token_in(), 6 * SECOND);
    assert_eq!(limiter.try_acquire_tokens(&1, 1).unwrap_err().retry_after(), Some(6 * SECOND));
}

#[test]
fn extreme_charges_saturate() {
    let (limiter, clock) = build_keyed_limiter(&[Quota::per_day(1), Quota::per_second(1)], 1);
    for now in [Duration::ZERO, Duration::MAX] {
        clock.set(now);
        for _ in 0..3 {
            assert!(limiter.charge_tokens(&1, u32::MAX).unwrap().get_balance() < 0);
        }
        assert!(limiter.try_acquire_tokens(&1, 1).is_err());
        assert_eq!(limiter.charge_tokens(&2, 1).unwrap_err().kind(), RefusalKind::KeyTableFull);
    }
}

#[test]
fn read_only_operations_create_no_bucket() {
    let (limiter, _) = build_keyed_limiter(&[Quota::per_second(3)], 10);
    limiter.refund_tokens(&1, 1);
    limiter.reset_key(&1);
    limiter.try_acquire_tokens(&1, 0).unwrap();
    let allowance = limiter.get_allowance(&1);
    assert_eq!((allowance.remaining(), allowance.next_token_in()), (3, Duration::ZERO));
    assert_eq!(limiter.get_key_count(), 0);
}

#[test]
fn reset_makes_a_bucket_of_a_large_full_table_evictable() {
    let key_count = 40_000;
    let (limiter, _) = build_keyed_limiter(&[Quota::per_day(1)], key_count);
    assert!((0..key_count).all(|key| limiter.try_acquire_tokens(&key, 1).is_ok()));
    for key in [3, 20_000, 39_999] {
        assert!(limiter.try_acquire_tokens(&(key_count + key), 1).is_err());
        limiter.reset_key(&key);
        assert!(limiter.try_acquire_tokens(&(key_count + key), 1).is_ok());
    }
}

#[test]
fn lowered_rate_keeps_a_drained_key_drained() {
    let (limiter, clock) = build_keyed_limiter(&[Quota::per_minute(600)], 10);
    limiter.try_acquire_tokens(&1, 600).unwrap();
    limiter.set_quotas(&[Quota::per_minute(1)]).unwrap();
    clock.advance(3 * SECOND);
    assert_eq!(limiter.try_acquire_tokens(&1, 1).unwrap_err().retry_after(), Some(57 * SECOND));
}

#[test]
fn set_quotas_converts_every_key_once_at_every_table_size() {
    // Some of these counts end in the middle of a resize.
    for key_count in (1..600).step_by(37).chain([900, 7040, 20_000]) {
        let (limiter, _) = build_keyed_limiter(&[Quota::per_second(10)], 1_000_000);
        assert!((0..key_count).all(|key| limiter.try_acquire_tokens(&key, key % 10 + 1).is_ok()));
        limiter.set_quotas(&[Quota::per_day(1000), Quota::per_second(20)]).unwrap();
        assert!((0..key_count).all(|key| limiter.get_allowance(&key).remaining() == 19 - key % 10));
    }
}

#[test]
fn set_quotas_pairs_quotas_by_name() {
    let quotas = [Quota::per_second(1).with_name("short"), Quota::per_day(24).with_name("long")];
    let (limiter, clock) = build_keyed_limiter(&quotas, 10);
    limiter.try_acquire_tokens(&1, 1).unwrap();
    clock.advance(SECOND);
    limiter.set_quotas(&[Quota::per_second(5).with_name("long")]).unwrap();
    assert_eq!(limiter.get_allowance(&1).remaining(), 4);
}

#[test]
fn string_key_is_looked_up_by_str_without_allocating() {
    let limiter = RateLimiter::<String>::new(&[Quota::per_day(5), Quota::per_day(9)]).unwrap();
    limiter.clone().try_acquire_tokens(&"alice".to_owned(), 1).unwrap();
    let acquire = || assert_eq!(limiter.try_acquire_tokens("alice", 1).unwrap().remaining(), 3);
    assert_eq!(allocation_counter::measure(acquire).count_total, 0);
}

#[test]
fn system_clock_never_rounds_a_whole_retry_delay_up() {
    let limiter = RateLimiter::<u32>::new(&[Quota::per_minute(1)]).unwrap();
    for key in 0..200 {
        limiter.try_acquire_tokens(&key, 1).unwrap();
        let delay = limiter.try_acquire_tokens(&key, 1).unwrap_err().retry_after().unwrap();
        assert!(delay <= 60 * SECOND, "{delay:?}");
    }
}

fn build_paused_limiter() -> RateLimiter<u32> {
    RateLimiter::builder(&[Quota::per_second(1)]).clock(TokioClock::new()).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn waiters_are_served_in_order_until_the_timeout() {
    let limiter = build_paused_limiter();
    let start = Instant::now();
    let acquire = async || {
        let result = limiter.acquire_tokens(&1, 1, 2 * SECOND).await;
        (result.is_ok(), start.elapsed().as_secs())
    };
    let results = tokio::join!(acquire(), acquire(), acquire(), acquire());
    assert_eq!(results, ((true, 0), (true, 1), (true, 2), (false, 0)));
}

#[tokio::test(start_paused = true)]
async fn cancelled_waiter_refunds_its_reservation() {
    let limiter = build_paused_limiter();
    limiter.try_acquire_tokens(&1, 1).unwrap();
    {
        let waiter = pin!(limiter.acquire_tokens(&1, 1, Duration::MAX));
        assert!(waiter.poll(&mut Context::from_waker(Waker::noop())).is_pending());
        assert_eq!(limiter.get_allowance(&1).get_balance(), -1);
    }
    assert_eq!(limiter.get_allowance(&1).get_balance(), 0);
}
