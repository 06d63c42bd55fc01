//! Waiting for tokens.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use wakegate_limit::Quota;

use crate::fixture::*;

#[tokio::test]
#[ignore = "needs redis-server"]
async fn waiters_on_two_nodes_share_the_rate() {
    let redis = Redis::start();
    let quotas = [Quota::per_second(10).with_burst(1)];
    let nodes = [redis.start_node(&quotas).await, redis.start_node(&quotas).await];
    let started_at = Instant::now();
    let waiters = (0..6).map(|index| nodes[index % 2].acquire_tokens(&1, 1, TEST_TIMEOUT));
    futures_util::future::try_join_all(waiters).await.unwrap();
    assert!(started_at.elapsed() >= Duration::from_millis(499));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn waiter_that_is_dropped_before_the_reply_is_refunded() {
    let redis = Redis::start();
    let limiter = redis.start_node(&[Quota::per_day(3)]).await;
    redis.log_commands();
    assert_eq!(limiter.acquire_tokens(&1, 2, Duration::ZERO).now_or_never(), None);
    wait_until("the refund", async || redis.count_operations("refund") > 0).await;
    assert_eq!(limiter.get_allowance(&1).await.unwrap().remaining(), 3);
}
