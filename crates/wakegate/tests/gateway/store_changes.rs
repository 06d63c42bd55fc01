//! Changes to shared buckets: a lowered rate, a reset, and values of version 0.1.0.

use std::sync::Arc;
use std::time::Duration;

use wakegate::admission::rate_limit::{BucketRef, RateLimitService, TableRegistry};
use wakegate::store::Store;
use wakegate_limit::internal::{BucketKey, Rate, TimeSource, ip_to_u128};
use wakegate_limit_redis::RedisStore;

use crate::fixture::*;
use crate::store::{build_burst_config, start_gateways};

/// The bucket of 127.0.0.1 in the table `limits`.
const CLIENT_KEY: &str = "wakegate:v1:limits:629bcbcda19a5cd7817ea7e45f220faf";
/// The time in which [`build_fast_config`] refills a bucket.
const FAST_REFILL_MILLIS: u64 = 4000;

/// Builds a config with a burst of 1 that refills in one minute.
fn build_slow_config(redis: &Redis) -> String {
    build_burst_config(1, &redis.build_store_config(""))
}

fn build_fast_config(redis: &Redis) -> String {
    build_slow_config(redis).replace("rate_per_min = 1", "rate_per_min = 15")
}

fn wait_for_extended_ttl(redis: &Redis) {
    wait_until("the TTL to follow the lower rate", || {
        redis.run_command::<i64>(&format!("PTTL {CLIENT_KEY}")) > FAST_REFILL_MILLIS as i64 + 1
    });
}

#[test]
#[ignore = "needs redis-server"]
fn reload_with_a_lower_rate_keeps_an_untouched_bucket_drained_on_another_node() {
    let redis = Redis::start();
    let gateway = Gateway::start(&build_fast_config(&redis));
    assert_eq!(gateway.get("/").status, 200);
    gateway.reload(&build_slow_config(&redis));
    sleep_for_millis(FAST_REFILL_MILLIS + 100);
    assert_eq!(Gateway::start(&build_slow_config(&redis)).get("/").status, 429);
}

#[test]
#[ignore = "needs redis-server"]
fn restart_with_a_lower_rate_extends_the_ttl() {
    let redis = Redis::start();
    assert_eq!(Gateway::start(&build_fast_config(&redis)).get("/").status, 200);
    let restarted_gateway = Gateway::start(&build_slow_config(&redis));
    wait_for_extended_ttl(&redis);
    assert_eq!(restarted_gateway.get("/").status, 429);
}

#[test]
#[ignore = "needs redis-server"]
fn value_of_the_first_release_gets_the_ttl_of_a_lower_rate() {
    let redis = Redis::start();
    let now_micros = std::time::UNIX_EPOCH.elapsed().unwrap().as_micros() as f64;
    let value = [now_micros, 1.0, 0.0].map(f64::to_be_bytes).concat();
    let mut command = redis::cmd("PSETEX");
    command.arg(CLIENT_KEY).arg(FAST_REFILL_MILLIS).arg(value);
    command.exec(&mut redis.open_connection()).unwrap();
    let _gateway = Gateway::start(&build_slow_config(&redis));
    wait_for_extended_ttl(&redis);
}

#[test]
#[ignore = "needs redis-server"]
fn value_starts_with_the_three_doubles_that_the_first_release_reads() {
    let redis = Redis::start();
    let gateway = Gateway::start(&build_burst_config(5, &redis.build_store_config("")));
    assert_eq!(gateway.collect_status_codes(1, "GET /", &[], 2), [200; 2]);
    let value: Vec<u8> = redis.run_command(&format!("GET {CLIENT_KEY}"));
    let [timestamp_micros, consumed_tokens, accrued_nanos] =
        [0, 1, 2].map(|index| f64::from_be_bytes(value.as_chunks().0[index]));
    let age =
        std::time::UNIX_EPOCH.elapsed().unwrap() - Duration::from_micros(timestamp_micros as u64);
    assert!(age < Duration::from_secs(60), "{age:?}");
    assert_eq!(consumed_tokens, 2.0);
    assert!((0.0..60e9).contains(&accrued_nanos), "{accrued_nanos}");
}

#[test]
#[ignore = "needs redis-server"]
fn reset_reaches_every_node_that_cached_the_empty_bucket() {
    let redis = Redis::start();
    let gateways: [_; 2] = start_gateways(&build_burst_config(2, &redis.build_store_config("")));
    assert_eq!(gateways[0].collect_status_codes(1, "GET /", &[], 3), [200, 200, 429]);
    assert_eq!(gateways[1].get("/").status, 429);

    let rate = Rate::new(1, 60, 2).unwrap();
    let previous = TableRegistry::default();
    let table = previous.clone().get_or_create_table(&previous, "limits".into(), None, rate, 1);
    let bucket =
        BucketRef { table: &table, key: BucketKey::from_bits(ip_to_u128([127, 0, 0, 1].into())) };
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let builder = RedisStore::builder(&format!("redis://127.0.0.1:{}", redis.port));
        let store =
            Store { redis: builder.timeout(Duration::from_secs(2)).connect().await.unwrap() };
        let service = RateLimitService::new(TimeSource::from_system_clock(), Some(Arc::new(store)));
        service.reset_buckets(&[bucket]).await.unwrap();
    });
    for gateway in &gateways {
        wait_until("the reset to reach the node", || gateway.get("/").status == 200);
    }
    assert_eq!(gateways[0].get("/").status, 429);
}
