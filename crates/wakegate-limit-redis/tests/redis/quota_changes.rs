//! A lowered rate keeps a drained key drained, however the change is made.

use std::time::Duration;

use wakegate_limit::Quota;

use crate::fixture::*;

const FAST_PERIOD: Duration = Duration::from_secs(3);
const FAST_QUOTAS: [Quota; 1] = [Quota::new(1, FAST_PERIOD)];
const SLOW_QUOTAS: [Quota; 1] = [Quota::per_day(1)];

/// Waits until keys have expired at the fast rate, and asserts that a new node refuses key 1.
async fn assert_key_stays_drained(redis: &Redis) {
    tokio::time::sleep(FAST_PERIOD + Duration::from_millis(100)).await;
    assert_eq!(count_admissions(&redis.start_node(&SLOW_QUOTAS).await, 1, 1).await, 0);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn lower_rate_applies_to_a_key_that_another_node_drained() {
    let redis = Redis::start();
    let node = redis.start_node(&FAST_QUOTAS).await;
    assert_eq!(count_admissions(&redis.start_node(&FAST_QUOTAS).await, 1, 1).await, 1);
    node.set_quotas(&SLOW_QUOTAS).await.unwrap();
    assert_key_stays_drained(&redis).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn lower_rate_applies_after_a_restart() {
    let redis = Redis::start();
    assert_eq!(count_admissions(&redis.start_node(&FAST_QUOTAS).await, 1, 1).await, 1);
    let _restarted_node = redis.start_node(&SLOW_QUOTAS).await;
    assert_key_stays_drained(&redis).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn lower_rate_applies_to_a_key_that_an_outdated_node_drains_later() {
    let redis = Redis::start();
    let outdated_node = redis.start_node(&FAST_QUOTAS).await;
    // This waits for the node's own announcement, which must precede the other.
    outdated_node.set_quotas(&FAST_QUOTAS).await.unwrap();
    redis.start_node(&FAST_QUOTAS).await.set_quotas(&SLOW_QUOTAS).await.unwrap();
    assert_eq!(count_admissions(&outdated_node, 1, 1).await, 1);
    assert_key_stays_drained(&redis).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn change_during_an_outage_is_applied_after_the_recovery() {
    let redis = Redis::start();
    let node = redis.start_node(&[Quota::per_minute(1)]).await;
    assert_eq!(count_admissions(&node, 1, 1).await, 1);
    redis.run_command::<()>("ACL SETUSER default -evalsha");
    node.set_quotas(&SLOW_QUOTAS).await.unwrap();
    redis.run_command::<()>("ACL SETUSER default +evalsha");
    let [key]: [String; 1] = redis.run_command("KEYS wakegate:v1:limiter:*");
    wait_until("the conversion", async || redis.run_command::<i64>(&format!("TTL {key}")) > 60)
        .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn conversion_covers_every_batch_and_no_other_limiter() {
    let redis = Redis::start();
    let store = redis.configure_store().prefix("a[1]").connect().await.unwrap();
    let [changed, other] =
        ["test", "test2"].map(|name| Limiter::new(&store, name, &[Quota::per_hour(1)]).unwrap());
    other.charge_tokens(&1, 1).await.unwrap();
    for key in 0..700 {
        changed.charge_tokens(&key, 1).await.unwrap();
    }
    changed.set_quotas(&SLOW_QUOTAS).await.unwrap();
    assert_eq!(changed.get_key_count().await, Ok(700));
    let mut connection = redis.open_connection();
    for key in redis.run_command::<Vec<String>>("KEYS *:v1:limiter:*") {
        let ttl_seconds: i64 = redis::cmd("TTL").arg(&key).query(&mut connection).unwrap();
        assert_eq!(ttl_seconds > 3601, key.contains(":test:"), "{key}: {ttl_seconds}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn node_with_unchanged_quotas_converts_nothing() {
    let redis = Redis::start();
    let node = redis.start_node(&FAST_QUOTAS).await;
    node.charge_tokens(&1, 100).await.unwrap();
    redis.log_commands();
    node.set_quotas(&SLOW_QUOTAS).await.unwrap();
    let conversion_count = redis.count_operations("convert");
    assert!(conversion_count > 0);
    redis.start_node(&SLOW_QUOTAS).await.set_quotas(&SLOW_QUOTAS).await.unwrap();
    assert_eq!(redis.count_operations("convert"), conversion_count);
}
