//! Acquires tokens from buckets of several tables, from all of them or from none.
//!
//! The buckets are locked in the order of their tables' addresses, so transactions cannot deadlock,
//! and those with no bucket in common run in parallel.

use smallvec::{SmallVec, smallvec};

use super::allowance::Allowance;
use super::key::BucketKey;
use super::table::BucketTable;
use crate::clock::TimeSource;
use crate::refusal::Refusal;

/// One allowance per [`TokenRequest`], in the same order.
pub type Allowances = SmallVec<[Allowance; 4]>;

/// The tokens that a transaction needs from one bucket.
pub trait TokenRequest {
    /// Returns the table of the bucket.
    fn get_table(&self) -> &BucketTable;

    /// Returns the key of the bucket.
    fn get_key(&self) -> BucketKey;

    /// Returns the number of tokens.
    fn get_cost(&self) -> u32;

    /// Adds to `refusal` what identifies this bucket, such as the name of its rule.
    fn annotate_refusal(&self, refusal: Refusal) -> Refusal;

    /// Returns the result of acquiring the tokens at `time`, without consuming them.
    fn check_tokens(&self, time: &TimeSource) -> Result<Allowance, Refusal> {
        let result = self.get_table().check_tokens(self.get_key(), self.get_cost(), time);
        result.map_err(|refusal| self.annotate_refusal(refusal))
    }
}

/// Returns what [`acquire_all`] would return for `requests`, without consuming a token.
pub fn check_all(requests: &[impl TokenRequest], time: &TimeSource) -> Result<Allowances, Refusal> {
    collect_allowances(requests.iter().map(|request| request.check_tokens(time)))
}

/// Acquires the tokens of all `requests`, or of none. A refusal has the longest retry delay.
///
/// # Panics
///
/// If two of `requests` have the same table.
pub fn acquire_all(
    requests: &[impl TokenRequest],
    time: &TimeSource,
) -> Result<Allowances, Refusal> {
    if let [request] = requests {
        return match request.get_table().try_acquire_tokens(
            request.get_key(),
            request.get_cost(),
            time,
        ) {
            Ok(allowance) => Ok(smallvec![allowance]),
            Err(refusal) => Err(request.annotate_refusal(refusal)),
        };
    }
    // A drained client is refused here, so it never locks a bucket that other clients share.
    let mut allowances = check_all(requests, time)?;
    let get_address = |&index: &usize| std::ptr::from_ref(requests[index].get_table());
    let mut lock_order: SmallVec<[usize; 8]> = (0..requests.len()).collect();
    lock_order.sort_unstable_by_key(get_address);
    assert!(
        lock_order.windows(2).all(|pair| get_address(&pair[0]) != get_address(&pair[1])),
        "two requests of one transaction have the same table"
    );
    acquire_in_order(requests, &lock_order, time, &mut allowances)?;
    Ok(allowances)
}

/// Collects `results`, or returns the refusal with the longest retry delay. A refusal without a
/// delay is permanent, and so counts as the longest.
pub fn collect_allowances(
    results: impl Iterator<Item = Result<Allowance, Refusal>>,
) -> Result<Allowances, Refusal> {
    let get_delay = |refusal: &Refusal| refusal.retry_after().unwrap_or(std::time::Duration::MAX);
    let mut allowances = Allowances::new();
    let mut longest_refusal: Option<Refusal> = None;
    for result in results {
        match (result, &longest_refusal) {
            (Ok(allowance), _) => allowances.push(allowance),
            (Err(refusal), Some(longest)) if get_delay(&refusal) <= get_delay(longest) => {}
            (Err(refusal), _) => longest_refusal = Some(refusal),
        }
    }
    longest_refusal.map_or(Ok(allowances), Err)
}

/// Locks the first bucket of `lock_order`, and charges it if it and all the rest have the tokens.
fn acquire_in_order(
    requests: &[impl TokenRequest],
    lock_order: &[usize],
    time: &TimeSource,
    allowances: &mut [Allowance],
) -> Result<(), Refusal> {
    let Some((&index, remaining_order)) = lock_order.split_first() else { return Ok(()) };
    let request = &requests[index];
    request.get_table().update_bucket(request.get_key(), time, |bucket| {
        let mut charged_bucket = bucket.clone();
        allowances[index] = charged_bucket
            .try_acquire_tokens(request.get_cost(), time.now_precise_nanos())
            .map_err(|refusal| request.annotate_refusal(refusal))?;
        acquire_in_order(requests, remaining_order, time, allowances)?;
        *bucket = charged_bucket;
        Ok(())
    })
}
