//! Durations and rates round-trip through `Display` and `FromStr`, and a request after
//! `retry_after` is admitted.
#![no_main]

use std::time::Duration;

use wakegate::config::{ConfigDuration, RateSpec, Size};
use wakegate_limit::ManualClock;
use wakegate_limit::internal::{BucketKey, BucketTable, TimeSource};

libfuzzer_sys::fuzz_target!(|input: (u32, u64, &str)| {
    let (burst, time_to_full_millis, text) = input;
    if let Ok(duration) = text.parse::<ConfigDuration>() {
        assert_eq!(duration.to_string().parse(), Ok(duration));
    }
    let _ = text.parse::<Size>().map(|size| size.to_string());
    let Ok(rate_spec) = text.parse::<RateSpec>() else { return };
    assert_eq!(rate_spec.to_string().parse(), Ok(rate_spec));

    let key = BucketKey::from_bits(0);
    let clock = ManualClock::new();
    let table = BucketTable::new(rate_spec.to_rate(burst), 1);
    let time = TimeSource::from_clock(clock.clone());
    table.raise_time_to_full(key, Duration::from_millis(time_to_full_millis), &time);
    match table.try_acquire(key, &time) {
        Ok(allowance) => assert!(allowance.remaining() < table.get_rate().get_burst()),
        Err(refusal) => {
            clock.advance(refusal.retry_after().expect("a rate refusal has a retry delay"));
            assert!(table.try_acquire(key, &time).is_ok());
        }
    }
});
