//! The options common to all builders. Each limiter defines its own `build` method.

use std::fmt;
use std::marker::PhantomData;
use std::net::IpAddr;
use std::sync::Arc;

use http::request::Parts;
use ipnet::IpNet;

use crate::client_ip::{ClientIpResolver, IpRangeSet};
use crate::clock::{Clock, TimeSource};
use crate::config::{Config, RateHeaders};
use crate::refusal::{Refusal, RefusalCallback};

/// The function passed to [`Builder::client`].
pub(crate) type KeyExtractor = Arc<dyn Fn(&Parts) -> Option<ClientId> + Send + Sync>;

/// Options beyond [`Config`], for a [`Chain`](crate::Chain), a
/// [`ClientLimiter`](crate::ClientLimiter) or a [`TargetLimiter`](crate::TargetLimiter).
///
/// ```
/// use wakegate_limit::{Chain, Config};
///
/// let chain = Chain::builder(&Config { rate_per_min: 60, ..Config::default() })
///     .trusted_proxies(["10.0.0.0/8".parse().unwrap()])
///     .on_refusal(|refusal| eprintln!("refused: {refusal}"))
///     .build();
/// ```
#[derive(Clone)]
#[must_use]
pub struct Builder<T> {
    pub(crate) config: Config,
    pub(crate) time: TimeSource,
    pub(crate) on_refusal: RefusalCallback,
    pub(crate) resolver: ClientIpResolver,
    pub(crate) key_extractor: Option<KeyExtractor>,
    pub(crate) layer_settings: LayerSettings,
    output_type: PhantomData<T>,
}

/// The options that only a [`Chain`](crate::Chain) has.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LayerSettings {
    pub rate_headers: RateHeaders,
    pub policy_name: Option<&'static str>,
    /// 0 means unlimited.
    pub max_in_flight_per_client: u32,
    /// `None` detects tonic's server.
    pub is_grpc_service: Option<bool>,
}

impl LayerSettings {
    #[inline(always)]
    pub fn has_headers_on_every_response(&self) -> bool {
        self.rate_headers == RateHeaders::All
    }
}

impl<T> fmt::Debug for Builder<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Builder")
            .field("config", &self.config)
            .field("resolver", &self.resolver)
            .field("layer_settings", &self.layer_settings)
            .finish_non_exhaustive()
    }
}

impl<T> Builder<T> {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            time: TimeSource::from_system_clock(),
            on_refusal: RefusalCallback::default(),
            resolver: ClientIpResolver::default(),
            key_extractor: None,
            layer_settings: LayerSettings::default(),
            output_type: PhantomData,
        }
    }

    /// Reads the time from `clock`, such as a [`ManualClock`](crate::ManualClock).
    pub fn clock(mut self, clock: impl Clock) -> Self {
        self.time = TimeSource::from_clock(clock);
        self
    }

    /// Calls `callback` once for each refusal, on the thread that handles the request.
    pub fn on_refusal(mut self, callback: impl Fn(&Refusal) + Send + Sync + 'static) -> Self {
        self.on_refusal = RefusalCallback::new(callback);
        self
    }
}

impl<T: ByAddress> Builder<T> {
    /// Sets the `prefix_length` that identifies an IPv6 client. The default is 64, and a value
    /// above 128 is treated as 128.
    pub fn ipv6_prefix(mut self, prefix_length: u8) -> Self {
        self.resolver.ipv6_prefix = prefix_length;
        self
    }

    /// Exempts clients in `networks` from the rate limit and from `max_in_flight_per_client`, even
    /// if they are identified by name. `max_body_bytes` and `max_in_flight` still apply.
    pub fn exempt(mut self, networks: impl IntoIterator<Item = IpNet>) -> Self {
        self.resolver.exempt = IpRangeSet::from_iter(networks);
        self
    }
}

/// A client identity, as returned by the function passed to [`Builder::client`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClientId {
    /// An address, treated as any other client address.
    Address(IpAddr),
    /// A name, such as an account. It never shares a bucket with an address.
    Name(String),
}

/// Marks the limiters whose buckets are keyed by client address.
pub trait ByAddress {}
