//! The cache of drained buckets, and its invalidation by other nodes.

use std::time::Duration;

use wakegate_limit::Quota;

use crate::fixture::*;

const QUOTAS: [Quota; 1] = [Quota::per_day(3)];
const MAX_INVALIDATION_DELAY: Duration = Duration::from_secs(1);

/// Starts two nodes that have both cached the drained bucket of key 1.
async fn start_drained_nodes(redis: &Redis) -> [Limiter; 2] {
    let nodes = [redis.start_node(&QUOTAS).await, redis.start_node(&QUOTAS).await];
    assert_eq!(count_admissions(&nodes[0], 1, 4).await, 3);
    assert_eq!(count_admissions(&nodes[1], 1, 1).await, 0);
    nodes
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn flood_from_a_drained_key_never_reaches_the_store() {
    let redis = Redis::start();
    let [first, second] = start_drained_nodes(&redis).await;
    redis.log_commands();
    first.charge_tokens(&2, 1).await.unwrap();
    first.refund_tokens(&2, 1).await.unwrap();
    // The flood outlasts the invalidation of the other key.
    for _ in 0..12 {
        assert_eq!(count_admissions(&first, 1, 100).await, 0);
        assert_eq!(count_admissions(&second, 1, 100).await, 0);
        tokio::time::sleep(MAX_INVALIDATION_DELAY / 10).await;
    }
    assert_eq!(redis.count_operations("charge"), 1);
    assert_eq!(redis.count_operations("acquire"), 0);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn refund_and_reset_reach_another_node_within_one_second() {
    let redis = Redis::start();
    let [first, second] = start_drained_nodes(&redis).await;
    first.refund_tokens(&1, 2).await.unwrap();
    tokio::time::sleep(MAX_INVALIDATION_DELAY).await;
    assert_eq!(count_admissions(&second, 1, 4).await, 2);
    first.reset_key(&1).await.unwrap();
    tokio::time::sleep(MAX_INVALIDATION_DELAY).await;
    assert_eq!(count_admissions(&second, 1, 4).await, 3);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn reset_of_a_key_that_the_store_has_lost_reaches_another_node() {
    let redis = Redis::start();
    let [first, second] = start_drained_nodes(&redis).await;
    redis.run_command::<()>("FLUSHALL");
    first.reset_key(&1).await.unwrap();
    wait_until("the reset", async || second.try_acquire_tokens(&1, 3).await.is_ok()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn node_that_missed_trimmed_entries_discards_its_cache() {
    let redis = Redis::start();
    let [first, second] = start_drained_nodes(&redis).await;
    let bucket_key: Vec<String> = redis.run_command("KEYS wakegate:v1:limiter:*");
    // This is the state after a reset whose entry 65,536 later ones have displaced.
    let script = "redis.call('DEL', KEYS[1])
        for index = 1, 65536 do redis.call('ZADD', KEYS[2], index, 'other:' .. index) end";
    let script = redis::Script::new(script);
    let mut invocation = script.key(bucket_key);
    invocation.key("wakegate:v1:invalidations").invoke::<()>(&mut redis.open_connection()).unwrap();
    wait_until("the cache to clear", async || second.try_acquire_tokens(&1, 3).await.is_ok()).await;

    first.reset_key(&1).await.unwrap();
    assert_eq!(redis.run_command::<u32>("ZCARD wakegate:v1:invalidations"), 65_536);
    wait_until("the next reset", async || second.try_acquire_tokens(&1, 3).await.is_ok()).await;
}
