//! The rate limiter keyed by function.

use std::sync::Arc;

use super::allowance::Allowance;
use super::configured::ConfiguredLimiter;
use crate::builder::Builder;
use crate::config::{Config, Key};
use crate::refusal::Refusal;

/// A rate limiter with one bucket per function. Clones share their buckets.
///
/// Call it after resolving the function, so that all of its hosts and paths share one bucket and an
/// unknown name creates none.
///
/// ```
/// use wakegate_limit::{Config, Key, TargetLimiter, TargetLimiterExt};
///
/// let config = Config { rate_per_min: 1, key: Key::Function, ..Config::default() };
/// let limiter: Option<TargetLimiter> = TargetLimiter::new(&config);
///
/// assert!(limiter.throttle("default", "shop").is_ok());
/// assert!(limiter.throttle("default", "shop").is_err());
/// assert!(limiter.throttle("staging", "shop").is_ok());
/// ```
#[derive(Clone, Debug)]
pub struct TargetLimiter {
    limiter: Arc<ConfiguredLimiter>,
}

impl TargetLimiter {
    /// Returns `None` unless `config.rate_per_min` is above 0 and `config.key` is
    /// [`Key::Function`].
    pub fn new(config: &Config) -> Option<Self> {
        Self::builder(config).build()
    }

    /// Returns a builder for `config`, to set further options.
    pub fn builder(config: &Config) -> Builder<Self> {
        Builder::new(config)
    }

    /// Acquires one token from the bucket of the function `name` in `namespace`.
    #[inline]
    pub fn throttle(&self, namespace: &str, name: &str) -> Result<Allowance, Refusal> {
        self.limiter.try_acquire(self.limiter.digest_name((namespace, name)))
    }

    /// The number of stored buckets. It never exceeds `max_keys`.
    pub fn buckets(&self) -> usize {
        self.limiter.table.get_bucket_count()
    }
}

impl Builder<TargetLimiter> {
    /// Builds the limiter, under the same conditions as [`TargetLimiter::new`].
    pub fn build(self) -> Option<TargetLimiter> {
        let limiter = ConfiguredLimiter::from_builder(&self, Key::Function)?;
        Some(TargetLimiter { limiter: Arc::new(limiter) })
    }
}

/// Adds `throttle` to `Option<TargetLimiter>`.
pub trait TargetLimiterExt {
    /// Calls [`TargetLimiter::throttle`]. `None` admits every request.
    fn throttle(&self, namespace: &str, name: &str) -> Result<Allowance, Refusal>;
}

impl TargetLimiterExt for Option<TargetLimiter> {
    fn throttle(&self, namespace: &str, name: &str) -> Result<Allowance, Refusal> {
        self.as_ref().map_or(Ok(Allowance::UNLIMITED), |limiter| limiter.throttle(namespace, name))
    }
}
