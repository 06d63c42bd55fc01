//! Failure modes, ACLs and invalid settings.

use std::time::Duration;

use wakegate_limit::{Allowance, ConfigError, Quota, RefusalKind};
use wakegate_limit_redis::{BuildError, FailureMode, RedisStore};

use crate::fixture::*;

const QUOTAS: [Quota; 1] = [Quota::per_day(3)];

/// Returns a limiter that has acquired one token for key 1 before its store was killed.
async fn start_outage(failure_mode: FailureMode) -> (Redis, RedisStore, Limiter) {
    let mut redis = Redis::start();
    let store = redis.configure_store().failure_mode(failure_mode).connect().await.unwrap();
    let limiter = Limiter::new(&store, "test", &QUOTAS).unwrap();
    limiter.try_acquire_tokens(&1, 1).await.unwrap();
    redis.kill_process();
    (redis, store, limiter)
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn local_mode_continues_from_the_cache_and_recovers() {
    let (killed_redis, store, limiter) = start_outage(FailureMode::Local).await;
    assert_eq!(count_admissions(&limiter, 1, 5).await, 2);
    assert!(!store.is_healthy());
    assert_eq!(limiter.charge_tokens(&1, 2).await.unwrap().get_balance(), -2);
    assert_eq!(
        limiter.refund_tokens(&1, 3).await.unwrap_err().kind(),
        RefusalKind::StoreUnavailable
    );
    assert_eq!(limiter.get_allowance(&1).await.unwrap().remaining(), 1);

    let redis = Redis::start_on(killed_redis.port, "", &[]);
    wait_until("the recovery", async || store.is_healthy()).await;
    assert_eq!(count_admissions(&limiter, 2, 2).await, 2);
    assert_eq!(count_admissions(&redis.start_node(&QUOTAS).await, 2, 2).await, 1);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn allow_mode_admits_without_a_limit() {
    let (_redis, _store, limiter) = start_outage(FailureMode::Allow).await;
    assert_eq!(count_admissions(&limiter, 1, 10).await, 10);
    assert_eq!(limiter.charge_tokens(&1, 10).await, Ok(Allowance::UNLIMITED));
    assert_eq!(limiter.acquire_tokens(&1, 1, Duration::ZERO).await, Ok(Allowance::UNLIMITED));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn refuse_mode_fails_every_operation() {
    let (_redis, _store, limiter) = start_outage(FailureMode::Refuse).await;
    let refusals = [
        limiter.try_acquire_tokens(&1, 1).await.unwrap_err(),
        limiter.acquire_tokens(&1, 1, TEST_TIMEOUT).await.unwrap_err(),
        limiter.charge_tokens(&1, 1).await.unwrap_err(),
        limiter.get_allowance(&1).await.unwrap_err(),
        limiter.reset_key(&1).await.unwrap_err(),
        limiter.get_key_count().await.unwrap_err(),
    ];
    assert_eq!(refusals.map(|refusal| refusal.kind()), [RefusalKind::StoreUnavailable; 6]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn node_keeps_limiting_after_the_store_loses_its_data() {
    let redis = Redis::start();
    let limiter = redis.start_node(&QUOTAS).await;
    assert_eq!(count_admissions(&limiter, 1, 2).await, 2);
    redis.run_command::<()>("FLUSHALL");
    assert_eq!(count_admissions(&limiter, 1, 3).await, 1);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn documented_acl_permits_every_operation() {
    let redis = Redis::start();
    let mut lines = include_str!("../../README.md").lines();
    redis.run_command::<()>(lines.find(|line| line.starts_with("ACL SETUSER")).unwrap());
    let url = format!("redis://limiter:PASSWORD@127.0.0.1:{}/1", redis.port);
    let builder = RedisStore::builder(&url).timeout(TEST_TIMEOUT).failure_mode(FailureMode::Refuse);
    assert!(!format!("{builder:?}").contains("PASSWORD"));
    let limiter = Limiter::new(&builder.connect().await.unwrap(), "test", &QUOTAS).unwrap();
    limiter.try_acquire_tokens(&1, 3).await.unwrap();
    limiter.set_quotas(&[Quota::per_day(5)]).await.unwrap();
    limiter.refund_tokens(&1, 1).await.unwrap();
    assert_eq!(limiter.get_allowance(&1).await.unwrap().remaining(), 3);
    limiter.reset_key(&1).await.unwrap();
    assert_eq!(limiter.get_key_count().await, Ok(0));
    assert!(!format!("{limiter:?}").contains("PASSWORD"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn max_keys_bounds_the_keys_that_a_node_stores() {
    let redis = Redis::start();
    let store = redis.configure_store().connect().await.unwrap();
    let limiter = Limiter::builder(&store, "test", &QUOTAS).max_keys(1).build().unwrap();
    limiter.try_acquire_tokens(&1, 1).await.unwrap();
    assert_eq!(limiter.charge_tokens(&2, 1).await.unwrap_err().kind(), RefusalKind::KeyTableFull);
    assert_eq!(limiter.get_key_count().await, Ok(1));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn invalid_settings_are_errors() {
    let redis = Redis::start();
    let result = redis.configure_store().timeout(Duration::ZERO).connect().await;
    assert_eq!(result.unwrap_err(), BuildError::ZeroTimeout);
    assert!(matches!(RedisStore::connect("127.0.0.1").await, Err(BuildError::InvalidUrl(_))));
    let store = redis.configure_store().connect().await.unwrap();
    for name in ["", "a:b", &"a".repeat(129)] {
        let error = Limiter::new(&store, name, &QUOTAS).unwrap_err();
        assert_eq!(error, BuildError::InvalidName(name.into()));
    }
    let error = Limiter::new(&store, "test", &[]).unwrap_err();
    assert_eq!(error, ConfigError::InvalidQuotaCount(0).into());
    let error = Limiter::builder(&store, "test", &QUOTAS).max_keys(0).build().unwrap_err();
    assert_eq!(error, ConfigError::InvalidMaxKeys(0).into());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn dropping_the_last_handle_closes_the_connection() {
    let redis = Redis::start();
    drop(redis.start_node(&QUOTAS).await);
    let is_only_client = async || redis.run_command::<String>("CLIENT LIST").lines().count() == 1;
    wait_until("the connection to close", is_only_client).await;
}
