//! Compares the bucket table with a reference token bucket model.

use std::collections::HashMap;
use std::time::Duration;

use proptest::prelude::*;
use wakegate_limit::{Config, RefusalKind};

use crate::fixture::*;

/// At this scale, a bucket gains `rate_per_min` units per nanosecond.
const UNITS_PER_TOKEN: u64 = 60_000_000_000;

struct Model {
    config: Config,
    /// The units missing from each bucket that is below capacity.
    deficits: HashMap<u32, u64>,
}

impl Model {
    fn advance_time(&mut self, nanos: u64) {
        self.deficits.retain(|_, deficit| {
            *deficit = deficit.saturating_sub(nanos * u64::from(self.config.rate_per_min));
            *deficit > 0
        });
    }

    /// Acquires a token for `key`. Returns the remaining tokens, or the refusal kind and retry
    /// delay.
    fn try_acquire(&mut self, key: u32) -> Result<u32, (RefusalKind, Option<Duration>)> {
        let get_refill_time = |units: u64| {
            Some(Duration::from_nanos(units.div_ceil(self.config.rate_per_min.into())))
        };
        if !self.deficits.contains_key(&key) && self.deficits.len() == self.config.max_keys as usize
        {
            return Err((
                RefusalKind::KeyTableFull,
                get_refill_time(*self.deficits.values().min().unwrap()),
            ));
        }
        let available_units =
            u64::from(self.config.burst) * UNITS_PER_TOKEN - self.deficits.get(&key).unwrap_or(&0);
        if available_units < UNITS_PER_TOKEN {
            return Err((
                RefusalKind::RateLimited,
                get_refill_time(UNITS_PER_TOKEN - available_units),
            ));
        }
        *self.deficits.entry(key).or_default() += UNITS_PER_TOKEN;
        Ok((available_units / UNITS_PER_TOKEN) as u32 - 1)
    }
}

/// Runs `steps`, each a delay in nanoseconds and a key, against a limiter for `config` and the
/// model.
fn assert_matches_model(config: Config, steps: Vec<(u64, u32)>) {
    let (limiter, clock) = build_limiter(&config);
    let mut model = Model { config, deficits: HashMap::new() };
    for (delay_nanos, key) in steps {
        if delay_nanos > 0 {
            clock.advance(Duration::from_nanos(delay_nanos));
            model.advance_time(delay_nanos);
        }
        let actual = limiter.throttle(build_ip(key));
        let actual = actual
            .map(|allowance| allowance.remaining())
            .map_err(|refusal| (refusal.kind(), refusal.retry_after()));
        assert_eq!(actual, model.try_acquire(key));
        assert!(limiter.buckets() <= model.config.max_keys as usize);
    }
}

proptest! {
    #![proptest_config(build_proptest_config(300))]
    #[test]
    fn small_table_matches_the_model(
        rate_per_min in prop::sample::select(vec![1, 40, 60, 300, 1200]),
        burst in 1..6_u32,
        max_keys in 1..12_u32,
        steps in prop::collection::vec(
            (prop_oneof![6 => Just(0), 1 => Just(1), 2 => (0..8_u64).prop_map(|quarter_seconds| quarter_seconds * 250_000_000), 1 => 0..UNITS_PER_TOKEN], 0..16_u32),
            0..300,
        ),
    ) {
        assert_matches_model(Config { max_keys, ..build_rate_config(rate_per_min, burst) }, steps);
    }
}

proptest! {
    #![proptest_config(build_proptest_config(4))]
    #[test]
    fn growing_table_with_evictions_matches_the_model(
        max_keys in 500..1400_u32,
        steps in prop::collection::vec((prop_oneof![9 => Just(0), 1 => 0..12_000_000_u64], 0..3000_u32), 12_000),
    ) {
        assert_matches_model(Config { max_keys, ..build_rate_config(60, 3) }, steps);
    }
}
