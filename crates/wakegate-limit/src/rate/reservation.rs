//! Waits for tokens on tokio's timer.

use std::borrow::Borrow;
use std::hash::Hash;
use std::time::Duration;

use super::allowance::Allowance;
use super::key::BucketKey;
use super::keyed::RateLimiter;
use super::table::BucketTable;
use crate::refusal::Refusal;

impl<K: Hash + Eq> RateLimiter<K> {
    /// Acquires `cost` tokens from every quota of `key`, waiting for at most `timeout`.
    ///
    /// The first poll reserves the tokens, and the future then sleeps once, so waiters are served in
    /// order of arrival. Dropping the future before it completes refunds them. If the wait would
    /// exceed `timeout`, it fails at once, as [`Self::try_acquire_tokens`] does.
    ///
    /// Under `tokio::time::pause`, build the limiter with a [`TokioClock`](crate::TokioClock).
    pub async fn acquire_tokens<Q>(
        &self,
        key: &Q,
        cost: u32,
        timeout: Duration,
    ) -> Result<Allowance, Refusal>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let table = self.get_table();
        let bucket_key = self.digest_key(key);
        let (delay, allowance) = table.update_bucket(bucket_key, self.get_time(), |bucket| {
            let now_nanos = self.get_time().now_precise_nanos();
            let delay = bucket.reserve_tokens(cost, timeout, now_nanos)?;
            Ok::<_, Refusal>((delay, bucket.get_allowance(now_nanos)))
        })?;
        if delay.is_zero() {
            return Ok(allowance);
        }
        let reservation = RefundOnDrop { table, key: bucket_key, cost };
        tokio::time::sleep(delay).await;
        std::mem::forget(reservation);
        Ok(self.get_allowance(key))
    }
}

/// Refunds the `cost` tokens of a cancelled reservation.
struct RefundOnDrop<'a> {
    table: &'a BucketTable,
    key: BucketKey,
    cost: u32,
}

impl Drop for RefundOnDrop<'_> {
    fn drop(&mut self) {
        self.table.update_existing_bucket(self.key, |bucket| bucket.refund_tokens(self.cost));
    }
}
