//! The interface between [`RateLimitLayer`](crate::RateLimitLayer) and a limiter.

use std::hash::Hash;

use super::allowance::Allowance;
use super::keyed::RateLimiter;
use crate::refusal::Refusal;

/// A limiter that a [`RateLimitLayer`](crate::RateLimitLayer) can use, in memory or remote.
pub trait RateLimitBackend {
    /// The type that selects a bucket.
    type Key;
    /// The future of a decision that needs I/O.
    type Future: Future<Output = Result<Allowance, Refusal>>;

    /// Starts to acquire `cost` tokens for `key`. The layer calls it once per request, from
    /// `Service::call`, so it must not block.
    fn begin_acquisition(&self, key: &Self::Key, cost: u32) -> Acquisition<Self::Future>;
}

/// The result of [`RateLimitBackend::begin_acquisition`].
#[derive(Clone, Debug)]
pub enum Acquisition<F> {
    /// The decision needed no I/O.
    Ready(Result<Allowance, Refusal>),
    /// The future yields the decision.
    Pending(F),
}

impl<K: Hash + Eq> RateLimitBackend for RateLimiter<K> {
    type Key = K;
    type Future = std::future::Pending<Result<Allowance, Refusal>>;

    #[inline(always)]
    fn begin_acquisition(&self, key: &K, cost: u32) -> Acquisition<Self::Future> {
        Acquisition::Ready(self.try_acquire_tokens(key, cost))
    }
}

/// Lets a selector return a `&'static` limiter, which saves a clone per request.
impl<L: RateLimitBackend> RateLimitBackend for &L {
    type Key = L::Key;
    type Future = L::Future;

    #[inline(always)]
    fn begin_acquisition(&self, key: &L::Key, cost: u32) -> Acquisition<L::Future> {
        L::begin_acquisition(self, key, cost)
    }
}
