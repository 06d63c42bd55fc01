//! Compares every operation of `RateLimiter` with a model that counts consumed tokens.

use std::collections::HashMap;
use std::time::Duration;

use proptest::prelude::*;
use wakegate_limit::{Quota, RefusalKind};

use crate::fixture::*;

/// A multiple of every interval, so that the model's arithmetic is exact.
const UNITS_PER_TOKEN: u64 = 4;

/// One token per `interval_secs`, up to `burst`.
#[derive(Clone, Copy, Debug)]
struct ModelQuota {
    interval_secs: u64,
    burst: u32,
}

impl ModelQuota {
    fn get_capacity(self) -> u64 {
        u64::from(self.burst) * UNITS_PER_TOKEN
    }

    fn get_refill_time(self, units: u64) -> Duration {
        Duration::from_millis(units * self.interval_secs * 1000 / UNITS_PER_TOKEN)
    }
}

#[derive(Clone, Debug)]
enum Operation {
    Acquire(u32),
    Charge(u32),
    Refund(u32),
    Reset,
    Advance(u64),
    SetQuotas(Vec<ModelQuota>),
}

type Outcome = Result<(), (RefusalKind, Option<Duration>)>;

struct Model {
    quotas: Vec<ModelQuota>,
    max_keys: usize,
    /// The consumed units per quota, for each key that has any.
    consumed: HashMap<u32, Vec<u64>>,
}

impl Model {
    fn get_units(&self, key: u32) -> Vec<u64> {
        self.consumed.get(&key).cloned().unwrap_or(vec![0; self.quotas.len()])
    }

    fn get_remaining(&self, key: u32) -> u32 {
        let quota_units = self.quotas.iter().zip(self.get_units(key));
        let free_units =
            quota_units.map(|(quota, units)| quota.get_capacity().saturating_sub(units));
        (free_units.min().unwrap() / UNITS_PER_TOKEN) as u32
    }

    fn try_acquire(&mut self, key: u32, cost: u32) -> Outcome {
        if self.quotas.iter().any(|quota| cost > quota.burst) {
            return Err((RefusalKind::CostExceedsBurst, None));
        }
        let delays = self.quotas.iter().zip(self.get_units(key)).map(|(quota, units)| {
            let units = units + u64::from(cost) * UNITS_PER_TOKEN;
            quota.get_refill_time(units.saturating_sub(quota.get_capacity()))
        });
        match delays.max().unwrap() {
            Duration::ZERO => self.charge(key, cost),
            delay => Err((RefusalKind::RateLimited, Some(delay))),
        }
    }

    fn charge(&mut self, key: u32, cost: u32) -> Outcome {
        if !self.consumed.contains_key(&key) && self.consumed.len() == self.max_keys {
            let refill_times = self.consumed.values().filter_map(|units| {
                self.quotas
                    .iter()
                    .zip(units)
                    .map(|(quota, &units)| quota.get_refill_time(units))
                    .max()
            });
            return Err((RefusalKind::KeyTableFull, refill_times.min()));
        }
        self.map_units(key, |units| units + u64::from(cost) * UNITS_PER_TOKEN);
        Ok(())
    }

    fn map_units(&mut self, key: u32, map: impl Fn(u64) -> u64) {
        self.consumed.insert(key, self.get_units(key).into_iter().map(map).collect());
    }

    fn advance_time(&mut self, seconds: u64) {
        for units in self.consumed.values_mut() {
            for (quota, units) in self.quotas.iter().zip(units) {
                *units = units.saturating_sub(seconds * UNITS_PER_TOKEN / quota.interval_secs);
            }
        }
    }

    fn set_quotas(&mut self, quotas: Vec<ModelQuota>) {
        for units in self.consumed.values_mut() {
            for ((old, new), units) in self.quotas.iter().zip(&quotas).zip(&mut *units) {
                *units =
                    (*units).min(new.get_capacity() + units.saturating_sub(old.get_capacity()));
            }
            units.resize(quotas.len(), 0);
        }
        self.quotas = quotas;
    }
}

/// Every quota has the same period, so that `set_quotas` pairs them in order.
fn convert_quotas(quotas: &[ModelQuota]) -> Vec<Quota> {
    let convert_quota = |quota: &ModelQuota| {
        Quota::per_minute(60 / quota.interval_secs as u32).with_burst(quota.burst)
    };
    quotas.iter().map(convert_quota).collect()
}

fn generate_quotas() -> impl Strategy<Value = Vec<ModelQuota>> {
    let quota = (prop::sample::select(vec![1, 2, 4]), 2..8_u32)
        .prop_map(|(interval_secs, burst)| ModelQuota { interval_secs, burst });
    prop::collection::vec(quota, 1..4)
}

fn generate_operation() -> impl Strategy<Value = Operation> {
    prop_oneof![
        30 => (0..4_u32).prop_map(Operation::Acquire),
        5 => (0..12_u32).prop_map(Operation::Charge),
        5 => (0..5_u32).prop_map(Operation::Refund),
        2 => Just(Operation::Reset),
        2 => (1..4_u64).prop_map(Operation::Advance),
        1 => generate_quotas().prop_map(Operation::SetQuotas),
    ]
}

proptest! {
    #![proptest_config(build_proptest_config(100))]
    #[test]
    fn every_operation_matches_the_model(
        quotas in generate_quotas(),
        max_keys in 1..48_u32,
        steps in prop::collection::vec((0..1000_u32, generate_operation()), 400),
    ) {
        let (limiter, clock) = build_keyed_limiter(&convert_quotas(&quotas), max_keys);
        let mut model = Model { quotas, max_keys: max_keys as usize, consumed: HashMap::new() };
        let to_outcome = |result: Result<_, wakegate_limit::Refusal>| {
            result.map(drop).map_err(|refusal| (refusal.kind(), refusal.retry_after()))
        };
        for (key, operation) in steps {
            let key = key % (2 * max_keys);
            match operation {
                Operation::Acquire(cost) => {
                    prop_assert_eq!(to_outcome(limiter.try_acquire_tokens(&key, cost)), model.try_acquire(key, cost));
                }
                Operation::Charge(cost) => {
                    prop_assert_eq!(to_outcome(limiter.charge_tokens(&key, cost)), model.charge(key, cost));
                }
                Operation::Refund(cost) => {
                    limiter.refund_tokens(&key, cost);
                    model.map_units(key, |units| units.saturating_sub(u64::from(cost) * UNITS_PER_TOKEN));
                }
                Operation::Reset => {
                    limiter.reset_key(&key);
                    model.map_units(key, |_| 0);
                }
                Operation::Advance(seconds) => {
                    clock.advance(Duration::from_secs(seconds));
                    model.advance_time(seconds);
                }
                Operation::SetQuotas(quotas) => {
                    limiter.set_quotas(&convert_quotas(&quotas)).unwrap();
                    model.set_quotas(quotas);
                }
            }
            model.consumed.retain(|_, units| units.iter().any(|&units| units > 0));
            prop_assert_eq!(limiter.get_allowance(&key).remaining(), model.get_remaining(key));
            prop_assert!(limiter.get_key_count() <= model.max_keys);
        }
    }
}
