//! The Redis limiter gives the same results as the in-memory one.

use std::time::Duration;

use futures_util::FutureExt;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use wakegate_limit::{Clock, ManualClock, Quota, RateLimiter};
use wakegate_limit_redis::RedisStore;

use crate::fixture::*;

const KEY_COUNT: u64 = 2;

#[derive(Clone, Debug)]
enum Action {
    TryAcquire(u32),
    /// Acquires with a timeout of this fraction of the first quota's period.
    Acquire(u32, f64),
    Charge(u32),
    Refund(u32),
    Reset,
    SetQuotas(Vec<Quota>),
    /// Advances the clock by this multiple of the first quota's emission interval.
    AdvanceClock(f64),
    /// Empties the cache, so that the script and not the cache makes the next refusal.
    ReplaceLimiter,
}

fn generate_quotas() -> impl Strategy<Value = Vec<Quota>> {
    let token_counts = prop_oneof![1..20_u32, 1..2_000_000_u32];
    let periods = prop::sample::select(vec![1, 60, 3600, 86_400]);
    let quota = (token_counts, periods, 1..12_u32, any::<bool>());
    let names = Just(["a", "b", "c"]).prop_shuffle();
    (prop::collection::vec(quota, 1..=3), names).prop_map(|(fields, names)| {
        let build_quota = |((token_count, seconds, burst, has_name), name)| {
            let quota = Quota::new(token_count, Duration::from_secs(seconds)).with_burst(burst);
            if has_name { quota.with_name(name) } else { quota }
        };
        fields.into_iter().zip(names).map(build_quota).collect()
    })
}

fn generate_action() -> impl Strategy<Value = Action> {
    prop_oneof![
        8 => (0..5_u32).prop_map(Action::TryAcquire),
        2 => (0..5_u32, 0.0..1.0).prop_map(|(cost, fraction)| Action::Acquire(cost, fraction)),
        2 => (0..15_u32).prop_map(Action::Charge),
        3 => (0..8_u32).prop_map(Action::Refund),
        1 => Just(Action::Reset),
        2 => generate_quotas().prop_map(Action::SetQuotas),
        6 => (0.0..4.0).prop_map(Action::AdvanceClock),
        3 => Just(Action::ReplaceLimiter),
    ]
}

/// Makes a script read the time from the hash `clock`, and keeps the real clock from expiring a key.
fn replace_script_clock(source: &str) -> String {
    assert!(source.contains("redis.call('TIME')"));
    source
        .replace("redis.call('TIME')", "redis.call('HMGET', 'clock', 'seconds', 'micros')")
        .replace("'%d', ttl_millis", "'%d', ttl_millis + 600000")
}

/// The two limiters, on one manual clock.
struct LimiterPair<'a> {
    redis: &'a Redis,
    store: RedisStore,
    clock: ManualClock,
    quotas: Vec<Quota>,
    expected: RateLimiter<u64>,
    actual: Limiter,
}

impl<'a> LimiterPair<'a> {
    async fn new(redis: &'a Redis, quotas: Vec<Quota>) -> Self {
        redis.run_command::<()>("FLUSHALL");
        let clock = ManualClock::new();
        advance_clocks(redis, &clock, Duration::from_secs(1_800_000_000));
        let builder = redis.configure_store().script_transform(replace_script_clock);
        let store = builder.connect().await.unwrap();
        let expected = RateLimiter::builder(&quotas).clock(clock.clone()).build().unwrap();
        let actual = build_limiter(&store, &quotas, &clock);
        Self { redis, store, clock, quotas, expected, actual }
    }

    async fn apply_action(&mut self, key: u64, action: Action) {
        let Self { expected, actual, .. } = self;
        match action {
            Action::TryAcquire(cost) => assert_eq!(
                actual.try_acquire_tokens(&key, cost).await,
                expected.try_acquire_tokens(&key, cost)
            ),
            Action::Acquire(cost, fraction) => {
                self.compare_reservations(key, cost, self.quotas[0].get_period().mul_f64(fraction))
                    .await;
            }
            Action::Charge(cost) => {
                assert_eq!(
                    actual.charge_tokens(&key, cost).await,
                    expected.charge_tokens(&key, cost)
                );
            }
            Action::Refund(cost) => {
                actual.refund_tokens(&key, cost).await.unwrap();
                expected.refund_tokens(&key, cost);
            }
            Action::Reset => {
                actual.reset_key(&key).await.unwrap();
                expected.reset_key(&key);
            }
            Action::SetQuotas(quotas) => {
                assert_eq!(actual.set_quotas(&quotas).await, expected.set_quotas(&quotas));
                self.quotas = quotas;
            }
            Action::AdvanceClock(multiple) => {
                let interval = self.quotas[0].get_period() / self.quotas[0].get_token_count();
                advance_clocks(self.redis, &self.clock, interval.mul_f64(multiple));
            }
            Action::ReplaceLimiter => {
                *actual = build_limiter(&self.store, &self.quotas, &self.clock)
            }
        }
    }

    /// Compares the results of `acquire_tokens`. If it has to sleep, it compares the balances during
    /// the sleep, and cancels it.
    async fn compare_reservations(&self, key: u64, cost: u32, timeout: Duration) {
        let mut expected_future = Box::pin(self.expected.acquire_tokens(&key, cost, timeout));
        let mut actual_future = Box::pin(self.actual.acquire_tokens(&key, cost, timeout));
        if let Some(expected_result) = expected_future.as_mut().now_or_never() {
            assert_eq!(actual_future.await, expected_result);
            return;
        }
        let has_same_allowance =
            async || self.actual.get_allowance(&key).await == Ok(self.expected.get_allowance(&key));
        assert_eq!(actual_future.as_mut().now_or_never(), None);
        wait_until("the reservation", has_same_allowance).await;
        let log_before: Vec<String> = self.read_invalidation_log();
        drop((expected_future, actual_future));
        wait_until("the refund", async || self.read_invalidation_log() != log_before).await;
        assert!(has_same_allowance().await);
    }

    fn read_invalidation_log(&self) -> Vec<String> {
        self.redis.run_command("ZRANGE wakegate:v1:invalidations 0 -1 WITHSCORES")
    }

    async fn assert_same_state(&self) {
        for key in 0..KEY_COUNT {
            assert_eq!(
                self.actual.get_allowance(&key).await,
                Ok(self.expected.get_allowance(&key))
            );
        }
        // The store deletes a full bucket, whereas a table keeps it until it needs the slot.
        let is_refilling = |key: &u64| !self.expected.get_allowance(key).refilled_in().is_zero();
        let key_counts =
            (0..KEY_COUNT).filter(is_refilling).count()..=self.expected.get_key_count();
        assert!(key_counts.contains(&self.actual.get_key_count().await.unwrap()));
    }
}

fn build_limiter(store: &RedisStore, quotas: &[Quota], clock: &ManualClock) -> Limiter {
    Limiter::builder(store, "test", quotas).clock(clock.clone()).build().unwrap()
}

/// Advances `clock` and the clock of the scripts by `duration`, rounded to the store's resolution.
fn advance_clocks(redis: &Redis, clock: &ManualClock, duration: Duration) {
    clock.advance(Duration::from_micros(duration.as_micros() as u64));
    let now = clock.now();
    let command_line =
        format!("HSET clock seconds {} micros {}", now.as_secs(), now.subsec_micros());
    redis.run_command::<()>(&command_line);
}

#[test]
#[ignore = "needs redis-server"]
fn every_operation_matches_the_in_memory_limiter() {
    let redis = Redis::start();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let config = Config {
        cases: 40,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Config::default()
    };
    let steps = prop::collection::vec((0..KEY_COUNT, generate_action()), 1..80);
    proptest!(config, |(quotas in generate_quotas(), steps in steps)| {
        runtime.block_on(async {
            let mut pair = LimiterPair::new(&redis, quotas).await;
            for (key, action) in steps {
                pair.apply_action(key, action).await;
                pair.assert_same_state().await;
            }
        });
    });
}
