use super::*;
use crate::rate::key::BucketKey;
use crate::refusal::RefusalKind;

const GLOBAL_LIMIT: u32 = 1024;

/// Acquires slots for `client_key` until `limiter` refuses.
fn acquire_all(limiter: &FairConcurrencyLimiter, client_key: Option<BucketKey>) -> Vec<FairPermit> {
    let client_limit = FairConcurrencyLimiter::get_default_client_limit(GLOBAL_LIMIT);
    std::iter::from_fn(|| limiter.try_acquire(client_key, GLOBAL_LIMIT, client_limit).ok())
        .collect()
}

#[test]
fn keyed_count_is_per_key_and_decreases_on_drop() {
    let limiter = KeyedConcurrencyLimiter::default();
    let permits = [1, 1, 2]
        .map(BucketKey::from_bits)
        .map(|key| limiter.try_acquire(key, 2).expect("the key is below its limit"));
    assert_eq!(
        [1, 2, 3].map(BucketKey::from_bits).map(|key| limiter.get_in_flight_count(key)),
        [2, 1, 0]
    );
    drop(permits);
    assert_eq!(
        [1, 2].map(BucketKey::from_bits).map(|key| limiter.get_in_flight_count(key)),
        [0, 0]
    );
}

#[test]
fn last_quarter_is_reserved_for_clients_with_few_slots() {
    let limiter = FairConcurrencyLimiter::default();
    let keys = [1, 2, 3, 4, 5].map(BucketKey::from_bits);
    let permits = keys.map(|key| acquire_all(&limiter, Some(key)));
    assert_eq!(permits.each_ref().map(Vec::len), [256, 256, 256, 32, 32]);
    assert_eq!(keys.map(|key| limiter.get_client_in_flight_count(key)), [256, 256, 256, 32, 32]);

    let refusal = limiter
        .try_acquire(Some(BucketKey::from_bits(4)), GLOBAL_LIMIT, 256)
        .expect_err("client 4 holds 32");
    assert_eq!(refusal.kind(), RefusalKind::TooManyInFlight);
    assert!(refusal.to_string().ends_with("Limit: max_in_flight = 32."), "{refusal}");
}

#[test]
fn exempt_client_is_bound_only_by_the_global_limit() {
    let limiter = FairConcurrencyLimiter::default();
    let permits = acquire_all(&limiter, None);
    assert_eq!(permits.len(), 1024);

    let refusal = limiter
        .try_acquire(Some(BucketKey::from_bits(1)), GLOBAL_LIMIT, 256)
        .expect_err("no slot is free");
    assert_eq!(refusal.kind(), RefusalKind::Overloaded);
    assert!(refusal.to_string().ends_with("Limit: max_in_flight = 1024."), "{refusal}");
    drop(permits);
    assert_eq!(limiter.get_in_flight_count(), 0);
}
