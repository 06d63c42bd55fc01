//! Runs an operation on buckets of the store, through this node's cache.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use wakegate_limit::internal::{Bucket, Rate, TimeSource, acquire_all, collect_allowances};
use wakegate_limit::{Allowance, Refusal, RefusalKind};

use super::cache::{SharedRequest, TableCaches, build_log_entry};
use super::operation::{Operation, Outcome};
use super::script::{BucketArguments, BucketScripts, decode_bucket};
use crate::connection::StoreClient;

const UNAVAILABLE_RETRY_AFTER: Duration = Duration::from_secs(1);

/// One outcome per request, in the same order.
pub type Outcomes = SmallVec<[Outcome; 2]>;

/// What a limiter does while the store is unavailable. In every mode, a key that this node knows
/// to be drained stays refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FailureMode {
    /// Each node limits by itself, starting from its cached buckets.
    #[default]
    Local,
    /// Operations succeed with [`Allowance::UNLIMITED`].
    Allow,
    /// Operations fail with [`RefusalKind::StoreUnavailable`].
    Refuse,
}

/// The buckets in the store, with this node's caches of them.
pub struct SharedBuckets {
    pub(crate) client: Arc<StoreClient>,
    pub(crate) scripts: Arc<BucketScripts>,
    pub(crate) caches: Arc<TableCaches>,
    pub(crate) timeout: Duration,
    pub(crate) failure_mode: FailureMode,
}

/// The cached state of one bucket when its operation was sent.
struct CacheSnapshot {
    rates: SmallVec<[Rate; 2]>,
    version: u64,
    /// The time to full of each quota, had the operation been applied to the cache.
    expected_times_to_full: SmallVec<[Duration; 2]>,
}

impl SharedBuckets {
    /// Returns the longest time that an operation waits for the store.
    pub fn get_timeout(&self) -> Duration {
        self.timeout
    }

    /// Returns the refusal for an unavailable store, if the failure mode is to refuse.
    pub fn apply_failure_mode(&self) -> Result<(), Refusal> {
        match self.failure_mode {
            FailureMode::Refuse => Err(build_unavailable_refusal()),
            FailureMode::Local | FailureMode::Allow => Ok(()),
        }
    }

    /// Applies `operation` to the buckets of all `requests` or of none, in at most one round trip.
    /// Their tables must differ, and use the clock `time`.
    ///
    /// If the store is unavailable, the failure mode applies. A refund or a reset is then applied to
    /// the cache, and fails in every mode.
    pub async fn run_operation(
        &self,
        operation: Operation,
        requests: &[impl SharedRequest],
        time: &TimeSource,
    ) -> Result<Outcomes, Refusal> {
        // Replies are cached relative to this time, so the cache never refuses for longer than the
        // store would.
        let sent_at = time.snapshot_time();
        let mut snapshots = SmallVec::<[CacheSnapshot; 2]>::new();
        for request in requests {
            snapshots.push(self.snapshot_cache(operation, request, &sent_at)?);
        }
        let reply = self.invoke_operation(operation, requests, &snapshots).await;
        let Some(mut buckets) = reply.and_then(|reply| decode_buckets(&snapshots, reply)) else {
            return self.run_without_store(operation, requests, time);
        };

        let result = replay_operation(operation, requests, &mut buckets);
        for ((request, snapshot), bucket) in requests.iter().zip(&snapshots).zip(&buckets) {
            if operation.returns_tokens() {
                self.caches.invalidate_bucket(request.get_table(), request.get_key());
            } else if operation.consumes_tokens() {
                self.cache_bucket(request, snapshot, bucket, result.is_ok(), &sent_at);
            }
        }
        result
    }

    /// Tries `operation` on a copy of the cached bucket of `request`. The store would also refuse
    /// what that refuses.
    fn snapshot_cache(
        &self,
        operation: Operation,
        request: &impl SharedRequest,
        sent_at: &TimeSource,
    ) -> Result<CacheSnapshot, Refusal> {
        let now_nanos = sent_at.now_precise_nanos();
        update_cached_bucket(operation, request, sent_at, |cached_bucket| {
            let version = self.caches.get_version(request.get_key());
            let mut bucket = cached_bucket.clone();
            operation.apply_to_bucket(&mut bucket, request.get_cost(), now_nanos)?;
            let rates = SmallVec::from_slice(bucket.get_rates());
            let expected_times_to_full =
                (0..rates.len()).map(|index| bucket.get_time_to_full(index, now_nanos)).collect();
            Ok(CacheSnapshot { rates, version, expected_times_to_full })
        })
    }

    async fn invoke_operation(
        &self,
        operation: Operation,
        requests: &[impl SharedRequest],
        snapshots: &[CacheSnapshot],
    ) -> Option<Vec<u64>> {
        if !self.client.is_healthy() {
            return None;
        }
        let invocation = self.scripts.prepare_operation(
            operation,
            requests.iter().zip(snapshots).map(|(request, snapshot)| {
                let table_name = request.get_table_name();
                let key = request.get_key();
                let log_entry =
                    operation.returns_tokens().then(|| build_log_entry(table_name, key));
                BucketArguments {
                    table_name,
                    redis_key: self.scripts.build_bucket_key(table_name, key),
                    rates: &snapshot.rates,
                    cost: request.get_cost(),
                    log_entry: log_entry.unwrap_or_default(),
                }
            }),
        );
        self.client.invoke_script(&invocation, self.timeout).await
    }

    /// Raises the cached consumption of `request` to that of `stored_bucket`, which is at time 0.
    ///
    /// If the operation `is_applied`, the cache also counts it on top of `snapshot`. A node thus
    /// keeps limiting after the store has lost writes, as it can in a failover.
    fn cache_bucket(
        &self,
        request: &impl SharedRequest,
        snapshot: &CacheSnapshot,
        stored_bucket: &Bucket<'_>,
        is_applied: bool,
        sent_at: &TimeSource,
    ) {
        let now_nanos = sent_at.now_precise_nanos();
        request.get_table().update_bucket(request.get_key(), sent_at, |bucket| {
            if self.caches.get_version(request.get_key()) != snapshot.version
                || bucket.get_rates() != snapshot.rates.as_slice()
            {
                return;
            }
            for (index, &expected) in snapshot.expected_times_to_full.iter().enumerate() {
                let mut time_to_full = stored_bucket.get_time_to_full(index, 0);
                if is_applied {
                    time_to_full = time_to_full.max(expected);
                }
                if time_to_full > bucket.get_time_to_full(index, now_nanos) {
                    bucket.set_time_to_full(index, time_to_full, now_nanos);
                }
            }
        });
    }

    fn run_without_store(
        &self,
        operation: Operation,
        requests: &[impl SharedRequest],
        time: &TimeSource,
    ) -> Result<Outcomes, Refusal> {
        if operation.returns_tokens() {
            self.run_locally(operation, requests, time)?;
            return Err(build_unavailable_refusal());
        }
        match self.failure_mode {
            FailureMode::Local => self.run_locally(operation, requests, time),
            FailureMode::Allow => {
                Ok(requests.iter().map(|_| build_local_outcome(Allowance::UNLIMITED)).collect())
            }
            FailureMode::Refuse => Err(build_unavailable_refusal()),
        }
    }

    /// Applies `operation` only to the cached buckets of `requests`.
    fn run_locally(
        &self,
        operation: Operation,
        requests: &[impl SharedRequest],
        time: &TimeSource,
    ) -> Result<Outcomes, Refusal> {
        if operation == Operation::TRY_ACQUIRE {
            return Ok(acquire_all(requests, time)?.into_iter().map(build_local_outcome).collect());
        }
        let mut outcomes = Outcomes::new();
        for request in requests {
            outcomes.push(update_cached_bucket(operation, request, time, |bucket| {
                if operation.returns_tokens() {
                    self.caches.increment_version(request.get_key());
                }
                operation.apply_to_bucket(bucket, request.get_cost(), time.now_precise_nanos())
            })?);
        }
        Ok(outcomes)
    }
}

/// Calls `update` with the cached bucket of `request`. Only an `operation` that consumes tokens can
/// evict another bucket for it.
fn update_cached_bucket<T>(
    operation: Operation,
    request: &impl SharedRequest,
    time: &TimeSource,
    update: impl FnOnce(&mut Bucket<'_>) -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    let result = if operation.consumes_tokens() {
        request.get_table().update_bucket(request.get_key(), time, update)
    } else {
        request.get_table().update_existing_bucket(request.get_key(), update)
    };
    result.map_err(|refusal| request.annotate_refusal(refusal))
}

/// Returns one bucket for each of `snapshots`, or `None` if `reply` has the wrong length.
fn decode_buckets(snapshots: &[CacheSnapshot], reply: Vec<u64>) -> Option<Vec<Bucket<'_>>> {
    let mut numbers = reply.into_iter();
    let buckets =
        snapshots.iter().map(|snapshot| decode_bucket(&snapshot.rates, &mut numbers)).collect();
    if numbers.next().is_some() {
        return None;
    }
    buckets
}

/// Repeats on `buckets`, the states that the store reported, what the script did to them. The
/// results therefore come from the same code as those of the in-memory limiter.
fn replay_operation(
    operation: Operation,
    requests: &[impl SharedRequest],
    buckets: &mut Vec<Bucket<'_>>,
) -> Result<Outcomes, Refusal> {
    let mut updated_buckets = buckets.clone();
    let mut outcomes = Outcomes::new();
    collect_allowances(requests.iter().zip(&mut updated_buckets).map(|(request, bucket)| {
        let result = operation.apply_to_bucket(bucket, request.get_cost(), 0);
        let outcome = result.map_err(|refusal| request.annotate_refusal(refusal))?;
        outcomes.push(Outcome { is_shared: true, ..outcome });
        Ok(outcome.allowance)
    }))?;
    *buckets = updated_buckets;
    Ok(outcomes)
}

fn build_local_outcome(allowance: Allowance) -> Outcome {
    Outcome { allowance, wait: Duration::ZERO, is_shared: false }
}

/// Builds the refusal of an operation that needs the store while it is unavailable.
pub fn build_unavailable_refusal() -> Refusal {
    Refusal::new(RefusalKind::StoreUnavailable).with_retry_after(UNAVAILABLE_RETRY_AFTER)
}
