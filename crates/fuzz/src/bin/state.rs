//! Any state file with a valid checksum that decodes is unchanged by a further encode and decode.
#![no_main]

use std::time::Duration;

use wakegate::admission::rate_limit::TableRegistry;
use wakegate::admission::rate_limit::state_file::{decode_state, encode_state};
use wakegate::config::RateSpec;
use wakegate_limit::ManualClock;
use wakegate_limit::internal::TimeSource;

libfuzzer_sys::fuzz_target!(|content: &[u8]| {
    let time = TimeSource::from_clock(ManualClock::new());
    let wall_time = Duration::from_secs(1);
    let reencode_state = |file: &[u8]| {
        let mut registry = TableRegistry::default();
        let rate = RateSpec { count: 7, period_secs: 60 }.to_rate(0);
        registry.get_or_create_table(&TableRegistry::default(), "a".into(), None, rate, 4);
        decode_state(file, &registry, &time, wall_time)
            .ok()
            .map(|()| encode_state(&registry, &time, wall_time))
    };
    reencode_state(content);
    let mut file = [b"wakegate-state\n\0\0\0\x01", content].concat();
    file.extend(crc32fast::hash(&file).to_be_bytes());
    if let Some(encoded) = reencode_state(&file) {
        assert_eq!(reencode_state(&encoded), Some(encoded));
    }
});
