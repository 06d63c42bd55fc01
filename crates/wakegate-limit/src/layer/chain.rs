//! The tower `Layer`, and the builder options specific to it.

use std::sync::Arc;

use http::{HeaderName, request::Parts};
use ipnet::IpNet;
use tower_layer::Layer;

use super::admission::LayerState;
use super::service::ChainService;
use crate::builder::{Builder, ByAddress, ClientId};
use crate::client_ip::IpRangeSet;
use crate::config::{Config, Key, RateHeaders};
use crate::error::ConfigError;
use crate::rate::gcra::Rate;
use crate::rate::quota::Quota;

/// A tower layer that applies a [`Config`]. See [the module](crate::chain).
///
/// Its clones, and every service created from them, share one set of buckets and slots.
#[derive(Clone, Debug)]
pub struct Chain {
    state: Arc<LayerState>,
}

impl Chain {
    /// Creates a layer for `config` that uses the peer address as the client address.
    pub fn new(config: &Config) -> Self {
        Self::builder(config).build()
    }

    /// Returns a builder for `config`, to set further options such as trusted proxies.
    pub fn builder(config: &Config) -> Builder<Self> {
        Builder::new(config)
    }

    /// The number of slots in use. It is always 0 if `max_in_flight` is 0.
    pub fn in_flight(&self) -> u32 {
        self.state.get_in_flight_count()
    }

    /// Returns the number of stored buckets, including full ones. It never exceeds `max_keys`.
    pub fn get_key_count(&self) -> usize {
        self.state.limits.get_key_count()
    }

    /// Applies `config` to this layer, its clones and its services. Every client keeps its consumed
    /// tokens, up to the new burst, and requests in flight keep their slots.
    ///
    /// # Errors
    ///
    /// Nothing changes if `config` has a `burst` without a rate, if its `key` differs, or if its
    /// `max_keys` differs after the layer has had a rate.
    pub fn update_config(&self, config: &Config) -> Result<(), ConfigError> {
        self.state.limits.update_config(config)
    }
}

impl<S> Layer<S> for Chain {
    type Service = ChainService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        ChainService { inner, state: self.state.clone() }
    }
}

impl ByAddress for Chain {}

impl Builder<Chain> {
    /// Trusts the forwarding header of peers in `networks`. By default the client is always the
    /// peer.
    pub fn trusted_proxies(mut self, networks: impl IntoIterator<Item = IpNet>) -> Self {
        self.resolver.trusted_proxies = IpRangeSet::from_iter(networks);
        self
    }

    /// Sets the `name` of the header that trusted proxies send: `X-Forwarded-For` (the default),
    /// `Forwarded`, or a header that contains a single address.
    pub fn client_header(mut self, name: HeaderName) -> Self {
        self.resolver.header = name;
        self
    }

    /// Identifies clients with `key_extractor`. If it returns `None`, the client address is used.
    ///
    /// Each new name gets a full bucket, so return only authenticated names.
    pub fn client(
        mut self,
        key_extractor: impl Fn(&Parts) -> Option<ClientId> + Send + Sync + 'static,
    ) -> Self {
        self.key_extractor = Some(Arc::new(key_extractor));
        self
    }

    /// Selects which responses carry `RateLimit` headers.
    pub fn rate_headers(mut self, rate_headers: RateHeaders) -> Self {
        self.layer_settings.rate_headers = rate_headers;
        self
    }

    /// Sets the `name` of the rate limit in `RateLimit` headers and in a refusal's `rule`, so that
    /// stacked layers can be told apart. It may contain ASCII letters, digits and `-_.`.
    pub fn policy_name(mut self, name: &'static str) -> Self {
        self.layer_settings.policy_name = Some(name);
        self
    }

    /// Limits each client to `max_in_flight` concurrent requests, so that it cannot hold every slot.
    /// The excess gets a 429. The default is 0, which disables the limit.
    pub fn max_in_flight_per_client(mut self, max_in_flight: u32) -> Self {
        self.layer_settings.max_in_flight_per_client = max_in_flight;
        self
    }

    /// States whether the inner service handles every `application/grpc` request as gRPC. If so,
    /// `max_body_bytes` applies to each message of such a request. By default that is assumed only
    /// under tonic's own server, with the feature `tonic`.
    pub fn grpc_service(mut self, is_grpc_service: bool) -> Self {
        self.layer_settings.is_grpc_service = Some(is_grpc_service);
        self
    }

    /// Builds the layer, or returns an error for a setting that is invalid or has no effect: a
    /// `burst` or `client` closure without a rate, or a `client` closure with [`Key::Function`].
    pub fn try_build(self) -> Result<Chain, ConfigError> {
        self.config.validate_fields()?;
        if let Some(name) = self.layer_settings.policy_name {
            Rate::from_quota(Quota::per_second(1).with_name(name))?;
        }
        if self.key_extractor.is_some() {
            if self.config.key == Key::Function {
                return Err(ConfigError::ClientWithFunctionKey);
            }
            if self.config.rate_per_min == 0 && self.layer_settings.max_in_flight_per_client == 0 {
                return Err(ConfigError::MissingRate("client"));
            }
        }
        Ok(self.build())
    }

    /// Builds the layer without the checks of [`Self::try_build`]. A `client` closure selects the
    /// bucket even with [`Key::Function`].
    pub fn build(self) -> Chain {
        Chain { state: Arc::new(LayerState::from_builder(self)) }
    }
}
