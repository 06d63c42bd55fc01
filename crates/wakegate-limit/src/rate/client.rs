//! The rate limiter keyed by client address.

use std::net::IpAddr;
use std::sync::Arc;

use super::allowance::Allowance;
use super::configured::ConfiguredLimiter;
use crate::builder::{Builder, ByAddress};
use crate::client_ip::ClientIpResolver;
use crate::config::{Config, Key};
use crate::refusal::Refusal;

/// A rate limiter with one bucket per client address. Clones share their buckets.
///
/// ```
/// use wakegate_limit::{ClientLimiter, Config};
///
/// let config = Config { rate_per_min: 60, burst: 1, ..Config::default() };
/// let limiter = ClientLimiter::new(&config).unwrap();
///
/// assert!(limiter.throttle("2001:db8::1".parse().unwrap()).is_ok());
/// // The same /64 is the same client.
/// let refusal = limiter.throttle("2001:db8::2".parse().unwrap()).unwrap_err();
/// assert_eq!(refusal.status(), 429);
/// ```
#[derive(Clone, Debug)]
pub struct ClientLimiter {
    state: Arc<ClientLimiterState>,
}

#[derive(Debug)]
struct ClientLimiterState {
    limiter: ConfiguredLimiter,
    resolver: ClientIpResolver,
}

impl ClientLimiter {
    /// Returns `None` unless `config.rate_per_min` is above 0 and `config.key` is
    /// [`Key::ClientIp`].
    pub fn new(config: &Config) -> Option<Self> {
        Self::builder(config).build()
    }

    /// Returns a builder for `config`, to set further options.
    pub fn builder(config: &Config) -> Builder<Self> {
        Builder::new(config)
    }

    /// Acquires one token from the bucket of the client at `ip`.
    #[inline(always)]
    pub fn throttle(&self, ip: IpAddr) -> Result<Allowance, Refusal> {
        if self.state.resolver.exempt.contains(ip) {
            return Ok(Allowance::UNLIMITED);
        }
        self.state.limiter.try_acquire(self.state.resolver.get_bucket_key(ip))
    }

    /// The number of stored buckets. It never exceeds `max_keys`.
    pub fn buckets(&self) -> usize {
        self.state.limiter.table.get_bucket_count()
    }
}

impl ByAddress for ClientLimiter {}

impl Builder<ClientLimiter> {
    /// Builds the limiter, under the same conditions as [`ClientLimiter::new`].
    pub fn build(self) -> Option<ClientLimiter> {
        let limiter = ConfiguredLimiter::from_builder(&self, Key::ClientIp)?;
        let state = ClientLimiterState { limiter, resolver: self.resolver };
        Some(ClientLimiter { state: Arc::new(state) })
    }
}
