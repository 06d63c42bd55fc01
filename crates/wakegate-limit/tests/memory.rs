//! Resident memory per key. It has its own process, so that no other test allocates meanwhile.
#![cfg(target_os = "linux")]

use wakegate_limit::{Quota, RateLimiter};

fn read_resident_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("procfs is mounted");
    let (_, remainder) = status.split_once("RssAnon:").expect("the status has RssAnon");
    let kibibytes = remainder.split_whitespace().next().and_then(|text| text.parse::<u64>().ok());
    kibibytes.expect("RssAnon is a number") * 1024
}

#[test]
fn table_starts_small_and_uses_at_most_48_resident_bytes_per_key() {
    let initial_bytes = read_resident_bytes();
    let limiter = RateLimiter::<u64>::new(&[Quota::per_day(1)]).unwrap();
    assert!((0..1000).all(|key| limiter.try_acquire_tokens(&key, 1).is_ok()));
    let used_bytes = read_resident_bytes() - initial_bytes;
    assert!(used_bytes < 512 << 10, "1000 keys used {used_bytes} bytes");

    assert!((1000..1_000_000).all(|key| limiter.try_acquire_tokens(&key, 1).is_ok()));
    let used_bytes = read_resident_bytes() - initial_bytes;
    assert!(used_bytes <= 48_000_000, "used {used_bytes} bytes");
}
