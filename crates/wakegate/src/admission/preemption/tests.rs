use std::sync::atomic::AtomicBool;

use super::*;

const FUNCTION_KEY: BucketKey = BucketKey::from_bits(7);
const VISITOR: u32 = 999;

struct FakeRequest {
    stalled_since: Option<MonotonicTime>,
    is_cancelled: AtomicBool,
}

impl Preemptible for FakeRequest {
    fn get_stall_time(&self, now: MonotonicTime) -> Option<Duration> {
        Some(now.duration_since(self.stalled_since?))
    }

    fn cancel_request(&self) {
        self.is_cancelled.store(true, Relaxed);
    }
}

fn get_time(millis: u64) -> MonotonicTime {
    MonotonicTime::default() + Duration::from_millis(millis)
}

fn get_ipv4_key(address: u32) -> BucketKey {
    BucketKey::from_bits(std::net::Ipv4Addr::from_bits(address).to_ipv6_mapped().to_bits())
}

/// Registers a request of `client_key` that has been stalled since `stalled_since_millis`.
fn register(
    preemptor: &Preemptor,
    client_key: BucketKey,
    stalled_since_millis: Option<u64>,
) -> (Arc<FakeRequest>, RegistrationId) {
    let stalled_since = stalled_since_millis.map(get_time);
    let request = Arc::new(FakeRequest { stalled_since, is_cancelled: AtomicBool::new(false) });
    let owner = SlotOwner { client_key, function_key: FUNCTION_KEY, has_dedicated_pool: false };
    (request.clone(), preemptor.register_request(owner, request))
}

fn preempt_for_visitor(preemptor: &Preemptor, slot_count: u32, millis: u64) -> bool {
    let client_key = Some(get_ipv4_key(VISITOR));
    preemptor.preempt_request(SlotScope::PublicPool, client_key, slot_count, get_time(millis))
}

#[test]
fn request_is_cancelled_only_after_the_stall_threshold() {
    let preemptor = Preemptor::default();
    let (request, _) = register(&preemptor, get_ipv4_key(1), Some(0));
    assert!(!preempt_for_visitor(&preemptor, 0, 1000));
    assert!(preempt_for_visitor(&preemptor, 0, 1100));
    assert!(request.is_cancelled.load(Relaxed));
}

#[test]
fn request_that_waits_for_its_upstream_is_never_cancelled() {
    let preemptor = Preemptor::default();
    register(&preemptor, get_ipv4_key(1), None);
    assert!(!preempt_for_visitor(&preemptor, 0, 60_000));
}

#[test]
fn client_with_as_many_slots_as_the_victim_cancels_nothing() {
    let preemptor = Preemptor::default();
    register(&preemptor, get_ipv4_key(1), Some(0));
    assert!(!preempt_for_visitor(&preemptor, 1, 2000));
}

#[test]
fn client_with_most_stalled_requests_is_cancelled_first() {
    let preemptor = Preemptor::default();
    let requests = [1, 2, 2, 3].map(|address| register(&preemptor, get_ipv4_key(address), Some(0)));
    assert!(preempt_for_visitor(&preemptor, 0, 2000));
    let cancelled_index =
        requests.iter().position(|(request, _)| request.is_cancelled.load(Relaxed));
    assert!(matches!(cancelled_index, Some(1 | 2)), "{cancelled_index:?}");
}

#[test]
fn subnets_of_one_ipv6_site_yield_to_a_visitor_with_more_slots() {
    let preemptor = Preemptor::default();
    for subnet in 0..100 {
        register(
            &preemptor,
            BucketKey::from_bits(Ipv6Addr::new(0x2001, 0xdb8, 1, subnet, 0, 0, 0, 0).to_bits()),
            Some(0),
        );
    }
    assert!(preempt_for_visitor(&preemptor, 10, 2000));
}

#[test]
fn replacing_requests_before_the_threshold_does_not_avoid_cancellation() {
    let preemptor = Preemptor::default();
    for _ in 0..2 {
        let (_, id) = register(&preemptor, get_ipv4_key(1), Some(0));
        preemptor.unregister_request(id, Duration::from_millis(900), get_time(900));
    }
    register(&preemptor, get_ipv4_key(1), Some(900));
    assert!(preempt_for_visitor(&preemptor, 0, 1000));
}

#[test]
fn request_outside_the_scope_is_not_cancelled() {
    let preemptor = Preemptor::default();
    register(&preemptor, get_ipv4_key(1), Some(0));
    let scope = SlotScope::Function(BucketKey::from_bits(8));
    assert!(!preemptor.preempt_request(scope, None, 0, get_time(2000)));
}
