//! Checks [`crate::rate::storage`] with loom, which runs each test under every interleaving with up
//! to [`MAX_PREEMPTIONS`] preemptions. The same source files are compiled against loom's atomics.

mod platform;
#[allow(clippy::duplicate_mod, dead_code)]
#[path = "../storage/mod.rs"]
mod storage;

use std::sync::Arc;
use std::time::Duration;

use loom::thread::JoinHandle;

use super::gcra::{Decision, Rate};
use super::key::BucketKey;
use super::quota::Quota;
use crate::clock::{ManualClock, TimeSource};
use storage::Storage;

const MAX_PREEMPTIONS: usize = 2;
/// So short that charging a flagged bucket does not leave the optimistic path.
const EMISSION_INTERVAL: Duration = Duration::from_micros(100);

struct TestTable {
    storage: Storage,
    clock: ManualClock,
    time: TimeSource,
}

impl TestTable {
    fn new(quotas: &[Quota], max_keys: usize) -> Arc<Self> {
        let clock = ManualClock::new();
        let storage =
            Storage::new(Rate::from_quotas(quotas).unwrap(), max_keys, Some(build_hasher()));
        Arc::new(Self { storage, time: TimeSource::from_clock(clock.clone()), clock })
    }

    /// Acquires one token under the slot's lock or the writer mutex.
    fn try_acquire(&self, key: BucketKey) -> bool {
        self.storage.update_bucket(key, Some(&self.time), |bucket| {
            bucket.try_acquire_tokens(1, self.time.now_precise_nanos()).is_ok()
        })
    }

    /// Makes one optimistic attempt, and returns whether it acquired a token.
    fn try_acquire_optimistically(&self, key: BucketKey) -> bool {
        let decision = self.storage.try_acquire_optimistically(key, 1, &self.time, true);
        matches!(decision, Ok(Decision::Allowed(_)))
    }

    fn get_balance(&self, key: BucketKey) -> i64 {
        let now_nanos = self.time.now_precise_nanos();
        self.storage
            .update_bucket(key, None, |bucket| bucket.get_allowance(now_nanos).get_balance())
    }
}

fn build_quota(burst: u32) -> Quota {
    Quota::new(1, EMISSION_INTERVAL).with_burst(burst)
}

fn build_hasher() -> ahash::RandomState {
    ahash::RandomState::with_seeds(1, 2, 3, 4)
}

/// Returns keys that all have the last slot as their home, so that their probes wrap around.
fn build_colliding_keys() -> [BucketKey; 3] {
    let mut keys =
        (0..).map(BucketKey::from_bits).filter(|key| build_hasher().hash_one(key) >> 60 == 15);
    std::array::from_fn(|_| keys.next().unwrap())
}

/// loom's default stack is too small for an unoptimized build.
fn spawn_thread<T: Send + 'static>(run: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    loom::thread::Builder::new().stack_size(1 << 16).spawn(run).unwrap()
}

/// One of the two ways to acquire a token.
type Acquire = fn(&TestTable, BucketKey) -> bool;

/// Checks `test` with each [`Acquire`]. Checking one as the fallback of the other would multiply
/// their state spaces.
fn check_model(test: fn(Acquire)) {
    for acquire in [TestTable::try_acquire_optimistically, TestTable::try_acquire] {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = Some(MAX_PREEMPTIONS);
        builder.max_branches = 10_000;
        builder.check(move || spawn_thread(move || test(acquire)).join().unwrap());
    }
}

/// Runs `first` and `second` concurrently on `table`, and returns their results.
fn run_concurrently<A: Send + 'static, B>(
    table: &Arc<TestTable>,
    first: impl FnOnce(&TestTable) -> A + Send + 'static,
    second: impl FnOnce(&TestTable) -> B,
) -> (A, B) {
    let shared_table = table.clone();
    let thread = spawn_thread(move || first(&shared_table));
    let second_result = second(table);
    (thread.join().unwrap(), second_result)
}

#[test]
fn racing_inserts_of_one_key_create_one_bucket() {
    check_model(|acquire| {
        let [key, ..] = build_colliding_keys();
        let table = TestTable::new(&[build_quota(1)], 2);
        let (first, second) = run_concurrently(
            &table,
            move |table| acquire(table, key),
            |table| table.try_acquire(key),
        );
        assert_ne!(first, second);
        assert_eq!(table.storage.get_key_count(), 1);
    });
}

#[test]
fn refund_and_acquisition_both_apply() {
    check_model(|acquire| {
        let [key, ..] = build_colliding_keys();
        let table = TestTable::new(&[build_quota(3)], 1);
        assert!(table.try_acquire(key) && table.try_acquire(key));
        let (is_acquired, ()) = run_concurrently(
            &table,
            move |table| acquire(table, key),
            |table| table.storage.update_bucket(key, None, |bucket| bucket.refund_tokens(1)),
        );
        assert_eq!(table.get_balance(key), 2 - i64::from(is_acquired));
    });
}

#[test]
fn resize_loses_no_acquisition() {
    check_model(|acquire| {
        let [old_key, new_key, _] = build_colliding_keys();
        // The second key starts a resize, and the next operation moves the first.
        let table = TestTable::new(&[build_quota(3)], 5);
        assert!(table.try_acquire(old_key));
        let (is_acquired, _) = run_concurrently(
            &table,
            move |table| acquire(table, old_key),
            |table| table.try_acquire(new_key) && table.try_acquire(old_key),
        );
        assert_eq!(table.get_balance(old_key), 1 - i64::from(is_acquired));
    });
}

#[test]
fn eviction_never_removes_a_bucket_that_was_just_charged() {
    check_model(|acquire| {
        let [old_key, new_key, _] = build_colliding_keys();
        let table = TestTable::new(&[build_quota(1)], 1);
        assert!(table.try_acquire(old_key));
        table.clock.advance(EMISSION_INTERVAL);
        let (is_old_admitted, is_new_admitted) = run_concurrently(
            &table,
            move |table| acquire(table, old_key),
            |table| table.try_acquire(new_key),
        );
        assert!(!(is_old_admitted && is_new_admitted));
        assert_eq!(table.get_balance(old_key), 1 - i64::from(is_old_admitted));
        assert_eq!(table.get_balance(new_key), 1 - i64::from(is_new_admitted));
    });
}

/// The new key takes the slot of the moved key with an equal TAT, which a compare-and-swap on the
/// TAT alone would not detect.
#[test]
fn acquisition_never_charges_the_key_that_took_its_slot() {
    check_model(|acquire| {
        let [evicted_key, moved_key, new_key] = build_colliding_keys();
        let table = TestTable::new(&[build_quota(3)], 2);
        assert!(table.try_acquire(evicted_key));
        assert_eq!(table.get_balance(evicted_key), 2);
        table.clock.advance(EMISSION_INTERVAL);
        assert!(table.try_acquire(moved_key));
        // loom runs the second closure first, so that is the one that is preempted.
        let ((), is_acquired) = run_concurrently(
            &table,
            move |table| assert!(table.try_acquire(new_key)),
            |table| acquire(table, moved_key),
        );
        assert_eq!(table.get_balance(moved_key), 2 - i64::from(is_acquired));
        assert_eq!(table.get_balance(new_key), 2);
    });
}

#[test]
fn rate_change_loses_no_acquisition() {
    check_model(|acquire| {
        let [key, ..] = build_colliding_keys();
        let table = TestTable::new(&[build_quota(5)], 1);
        assert!(table.try_acquire(key));
        let new_rates = Rate::from_quotas(&[Quota::per_hour(5), Quota::per_day(100)]).unwrap();
        let (is_acquired, ()) = run_concurrently(
            &table,
            move |table| acquire(table, key),
            |table| table.storage.set_rates(new_rates, &table.time),
        );
        assert_eq!(table.get_balance(key), 4 - i64::from(is_acquired));
    });
}

#[test]
fn several_quotas_are_charged_atomically() {
    check_model(|acquire| {
        let [key, ..] = build_colliding_keys();
        let table = TestTable::new(&[build_quota(5), Quota::per_day(2)], 1);
        assert!(table.try_acquire(key));
        let (first, second) = run_concurrently(
            &table,
            move |table| acquire(table, key),
            |table| table.try_acquire(key),
        );
        assert_ne!(first, second);
    });
}
