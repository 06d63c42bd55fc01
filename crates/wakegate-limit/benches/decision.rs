//! Compares the cost of one decision with governor's keyed limiter: `cargo bench --bench decision`.
//!
//! The arguments `addresses`, `keys`, `quotas` and `table` select groups; the default is all.
//! The two limiters are measured in alternating rounds, and each figure is the median round.

use std::hash::Hash;
use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU32;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use governor::{Quota, RateLimiter as Governor};
use wakegate_limit::{ClientLimiter, Config, Key, ManualClock, RateLimiter, TargetLimiter};

const ROUND_COUNT: usize = 7;
const DECISIONS_PER_ROUND: usize = 1_000_000;

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|text| text != "--bench").collect();
    let is_selected = |group| arguments.is_empty() || arguments.iter().any(|text| text == group);
    measure_memory(1_000_000);
    println!("| case | wakegate ns | governor ns | ratio |\n|---|--:|--:|--:|");
    if is_selected("addresses") {
        benchmark_address_matrix();
    }
    if is_selected("keys") {
        for key_count in [5_000, 1_000_000] {
            benchmark_key_type("u64", key_count, u64::from);
            benchmark_key_type("IPv6", key_count, build_ipv6);
            benchmark_key_type("string", key_count, |index| format!("account-{index:016x}"));
        }
        benchmark_name_keys(700);
    }
    if is_selected("quotas") {
        benchmark_quota_variants();
    }
    if is_selected("table") {
        benchmark_full_table(1_000_000);
    }
}

/// Compares a [`RateLimiter`] with governor, both with the key type that `build_key` returns.
fn benchmark_key_type<K: Hash + Eq + Clone + Send + Sync>(
    label: &str,
    key_count: u32,
    build_key: impl Fn(u32) -> K,
) {
    let wakegate = build_limiter::<K>(&[wakegate_limit::Quota::per_minute(u32::MAX)], 1_000_000);
    let governor = Governor::keyed(Quota::per_minute(NonZeroU32::MAX));
    for key in (0..key_count).map(&build_key) {
        assert!(wakegate.try_acquire_tokens(&key, 1).is_ok() && governor.check_key(&key).is_ok());
    }
    compare_limiters(
        &format!("admit, {key_count} {label} keys, `RateLimiter`"),
        &generate_key_sequences(1, key_count, build_key),
        |key| wakegate.try_acquire_tokens(key, 1).is_ok(),
        |key| governor.check_key(key).is_ok(),
    );
}

/// Measures the cases that leave the fast path. governor needs one limiter per quota.
fn benchmark_quota_variants() {
    // One token per second, so that every bucket is refilling.
    let quota = wakegate_limit::Quota::per_second(1).with_burst(u32::MAX);
    let governor_quota = Quota::per_second(NonZeroU32::MIN).allow_burst(NonZeroU32::MAX);
    let changed_limiter = build_limiter::<u64>(&[quota.with_burst(1)], 1_000_000);
    changed_limiter.set_quotas(&[quota]).expect("the quota is valid");
    for (label, wakegate, key_count, quota_count) in [
        ("refilling, below `max_keys`", build_limiter(&[quota], 2_000_000), 1_000_000, 1),
        ("refilling, at `max_keys`", build_limiter(&[quota], 1_000_000), 1_000_000, 1),
        ("two quotas", build_limiter(&[quota, quota], 1_000_000), 5_000, 2),
        ("after `set_quotas`", changed_limiter, 5_000, 1),
    ] {
        let governors: Vec<_> = (0..quota_count).map(|_| Governor::keyed(governor_quota)).collect();
        let check_wakegate = |key: &u64| wakegate.try_acquire_tokens(key, 1).is_ok();
        let check_governor =
            |key: &u64| governors.iter().all(|governor| governor.check_key(key).is_ok());
        assert!((0..key_count.into()).all(|key| check_wakegate(&key) && check_governor(&key)));
        compare_limiters(
            &format!("admit, {key_count} u64 keys, {label}"),
            &generate_key_sequences(1, key_count, u64::from),
            check_wakegate,
            check_governor,
        );
    }
}

fn build_limiter<K: Hash + Eq>(quotas: &[wakegate_limit::Quota], max_keys: u32) -> RateLimiter<K> {
    RateLimiter::builder(quotas).max_keys(max_keys).build().expect("the quotas are valid")
}

/// Compares a [`ClientLimiter`] with governor, for each outcome, thread count and key count.
fn benchmark_address_matrix() {
    let mut ratios = Vec::new();
    for should_admit in [true, false] {
        for thread_count in [1, 2] {
            for key_count in [1, 5_000, 1_000_000] {
                ratios.push(benchmark_address_keys(
                    "IPv4",
                    build_ipv4,
                    should_admit,
                    thread_count,
                    key_count,
                ));
            }
        }
    }
    let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
    let min_ratio = ratios.iter().copied().fold(f64::MAX, f64::min);
    println!("| **geometric mean (minimum)** | | | **{mean:.2}** ({min_ratio:.2}) |");
    benchmark_address_keys("IPv6", build_ipv6, true, 1, 37_000);
}

fn benchmark_address_keys(
    label: &str,
    build_address: fn(u32) -> IpAddr,
    should_admit: bool,
    thread_count: usize,
    key_count: u32,
) -> f64 {
    let (config, quota) = build_limits(should_admit, key_count, Key::ClientIp);
    let wakegate = ClientLimiter::new(&config).expect("the config has a rate");
    let governor = Governor::keyed(quota);
    for key in (0..key_count).map(build_address) {
        assert!(wakegate.throttle(key).is_ok() && governor.check_key(&key).is_ok());
    }
    let outcome = if should_admit { "admit" } else { "refuse" };
    compare_limiters(
        &format!("{outcome}, {key_count} {label} keys, {thread_count} thread(s)"),
        &generate_key_sequences(thread_count, key_count, build_address),
        |key| wakegate.throttle(*key).is_ok() == should_admit,
        |key| governor.check_key(key).is_ok() == should_admit,
    )
}

fn benchmark_name_keys(key_count: u32) {
    let (config, quota) = build_limits(true, key_count, Key::Function);
    let wakegate = TargetLimiter::new(&config).expect("the config has a rate");
    let names: Vec<_> =
        (0..key_count).map(|index| ("default".to_owned(), format!("function-{index}"))).collect();
    let governor = Governor::keyed(quota);
    compare_limiters(
        &format!("admit, {key_count} function names, 1 thread(s)"),
        &generate_key_sequences(1, key_count, |index| &names[index as usize]),
        |(namespace, name)| wakegate.throttle(namespace, name).is_ok(),
        |key| governor.check_key(key).is_ok(),
    );
}

/// Prints the resident memory per key. It must run first, so that the allocator has no freed memory
/// to reuse.
fn measure_memory(key_count: u32) {
    let read_rss_kib = || -> Option<f64> {
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse().ok()
    };
    let rss_before = read_rss_kib();
    let (config, _) = build_limits(false, key_count, Key::ClientIp);
    let limiter = ClientLimiter::new(&config).expect("the config has a rate");
    assert!((0..key_count).all(|index| limiter.throttle(build_ipv4(index)).is_ok()));
    if let Some((rss_before, rss_after)) = rss_before.zip(read_rss_kib()) {
        println!(
            "{:.1} B per key, resident, at {key_count} keys\n",
            (rss_after - rss_before) * 1024.0 / f64::from(key_count)
        );
    }
}

/// Prints the latency of a table of `key_count` keys. governor has no key limit, so there is no
/// comparison.
///
/// Preemption adds outliers at random positions, while a resize or a scan recurs at the same one.
/// The last column therefore takes each position's fastest run, and then the slowest position.
fn benchmark_full_table(key_count: u32) {
    println!("\n| {key_count} keys | mean ns | slowest µs | slowest recurring µs |");
    println!("|---|--:|--:|--:|");
    let runs: Vec<_> = (0..3).map(|_| measure_table_phases(key_count)).collect();
    for (phase_index, (label, _)) in runs[0].iter().enumerate() {
        let iter_runs = || runs.iter().map(|phases| &phases[phase_index].1);
        let compute_mean = |nanos: &Vec<f64>| nanos.iter().sum::<f64>() / nanos.len() as f64;
        let mean = compute_median(iter_runs().map(compute_mean).collect());
        let find_maximum = |nanos: &Vec<f64>| nanos.iter().copied().fold(0.0, f64::max);
        let slowest = compute_median(iter_runs().map(find_maximum).collect());
        let recurring = (0..key_count as usize)
            .map(|index| iter_runs().map(|nanos| nanos[index]).fold(f64::MAX, f64::min))
            .fold(0.0, f64::max);
        println!("| {label} | {mean:.0} | {:.0} | {:.0} |", slowest / 1000.0, recurring / 1000.0);
    }
}

/// Returns each phase's label, with the latency of each decision in nanoseconds.
fn measure_table_phases(key_count: u32) -> [(&'static str, Vec<f64>); 5] {
    let clock = ManualClock::new();
    let config = Config { rate_per_min: 1, burst: 2, max_keys: key_count, ..Config::default() };
    let limiter = ClientLimiter::builder(&config)
        .clock(clock.clone())
        .build()
        .expect("the config has a rate");
    let measure_phase = |idle_secs: u64, first_index: u32, should_admit: bool| {
        clock.advance(Duration::from_secs(idle_secs));
        measure_latencies(key_count, |index| {
            assert_eq!(limiter.throttle(build_ipv4(first_index + index)).is_ok(), should_admit);
        })
    };
    let spin_briefly = |_| (0..16).for_each(|_| std::hint::spin_loop());
    [
        ("control: a spin loop, no limiter", measure_latencies(key_count, spin_briefly)),
        ("filling the table", measure_phase(0, 0, true)),
        // Every TAT advances, so every lower bound in the eviction index becomes stale.
        ("known keys", measure_phase(61, 0, true)),
        ("new keys, refused: none has refilled", measure_phase(0, key_count, false)),
        ("new keys, each evicting one", measure_phase(600, key_count, true)),
    ]
}

/// Calls `run` with each index below `call_count`, and returns each call's nanoseconds.
fn measure_latencies(call_count: u32, run: impl Fn(u32)) -> Vec<f64> {
    // A non-zero fill touches every page before the measurement.
    let mut latencies = vec![1.0; call_count as usize];
    let mut previous_time = Instant::now();
    for (index, latency) in (0..).zip(&mut latencies) {
        run(index);
        let now = Instant::now();
        *latency = (now - previous_time).as_nanos() as f64;
        previous_time = now;
    }
    latencies
}

fn build_limits(should_admit: bool, max_keys: u32, key: Key) -> (Config, Quota) {
    let rate = if should_admit { NonZeroU32::MAX } else { NonZeroU32::MIN };
    let config = Config { rate_per_min: rate.get(), max_keys, key, ..Config::default() };
    // Both periods are long enough that an empty bucket stays empty during the measurement.
    (config, if should_admit { Quota::per_minute(rate) } else { Quota::per_hour(rate) })
}

fn build_ipv4(index: u32) -> IpAddr {
    Ipv4Addr::from_bits(index.wrapping_mul(2_654_435_761)).into()
}

fn build_ipv6(index: u32) -> IpAddr {
    Ipv6Addr::from_bits(0x2001_0db8 << 96 | u128::from(index) << 64 | 1).into()
}

/// Returns one sequence of pseudo-random keys per thread.
fn generate_key_sequences<K>(
    thread_count: usize,
    key_count: u32,
    build_key: impl Fn(u32) -> K,
) -> Vec<Vec<K>> {
    let mut state = 1_u64;
    let mut next_key = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        build_key((state >> 33) as u32 % key_count)
    };
    (0..thread_count).map(|_| (0..DECISIONS_PER_ROUND).map(|_| next_key()).collect()).collect()
}

/// Prints a table row for `label`, and returns governor's time divided by wakegate's.
fn compare_limiters<K: Sync>(
    label: &str,
    key_sequences: &[Vec<K>],
    wakegate: impl Fn(&K) -> bool + Sync,
    governor: impl Fn(&K) -> bool + Sync,
) -> f64 {
    let (wakegate, governor) = (0..ROUND_COUNT)
        .map(|_| (measure_round(key_sequences, &wakegate), measure_round(key_sequences, &governor)))
        .unzip();
    let wakegate = compute_median(wakegate);
    let governor = compute_median(governor);
    println!("| {label} | {wakegate:.1} | {governor:.1} | {:.2} |", governor / wakegate);
    governor / wakegate
}

/// Returns the nanoseconds per decision on the slowest thread. `decide` returns whether the
/// decision was the expected one.
fn measure_round<K: Sync>(key_sequences: &[Vec<K>], decide: &(impl Fn(&K) -> bool + Sync)) -> f64 {
    let barrier = Barrier::new(key_sequences.len());
    let run_thread = |keys: &Vec<K>| {
        barrier.wait();
        let start = Instant::now();
        assert_eq!(keys.iter().filter(|key| decide(black_box(key))).count(), DECISIONS_PER_ROUND);
        start.elapsed()
    };
    let max_elapsed = std::thread::scope(|scope| {
        let handles: Vec<_> =
            key_sequences.iter().map(|keys| scope.spawn(|| run_thread(keys))).collect();
        handles
            .into_iter()
            .map(|thread| thread.join().expect("a decision differed from the expected one"))
            .max()
    });
    max_elapsed.unwrap_or_default().as_nanos() as f64 / DECISIONS_PER_ROUND as f64
}

fn compute_median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
