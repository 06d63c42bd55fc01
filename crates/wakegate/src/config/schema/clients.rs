//! `[clients]`.

use schemars::JsonSchema;
use serde::Deserialize;
use wakegate_limit::ClientIpResolver;

use crate::config::values::{Header, Network, OneOrMany, RateHeaders};

/// Client identification and per-client limits.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Clients {
    /// Peers whose forwarding header is trusted.
    pub trusted_proxies: OneOrMany<Network>,
    /// The forwarding header: `X-Forwarded-For`, `Forwarded`, or one that holds a single address.
    pub header: Header,
    /// Whether trusted proxies send a PROXY protocol header, v1 or v2.
    pub proxy_protocol: bool,
    /// Length of the IPv6 prefix that identifies a client, in bits.
    #[schemars(range(min = 1, max = 128))]
    pub ipv6_prefix: u8,
    /// Clients exempt from rate limits, per-client limits and wake budgets.
    pub exempt: OneOrMany<Network>,
    /// Maximum slots per client. The default is a quarter of the slot pool, and at least 32. 0
    /// disables the limit.
    pub max_in_flight: Option<u32>,
    /// Maximum open connections per client. 0 disables the limit.
    pub max_connections: u32,
    /// Whether refusals are delayed for a client that keeps sending after being refused.
    pub pace_floods: bool,
    /// Which responses carry `RateLimit` and `RateLimit-Policy`.
    pub rate_headers: RateHeaders,
}

impl Default for Clients {
    fn default() -> Self {
        let default_resolver = ClientIpResolver::default();
        Self {
            trusted_proxies: OneOrMany::default(),
            header: Header(default_resolver.get_header().clone()),
            proxy_protocol: false,
            ipv6_prefix: default_resolver.get_ipv6_prefix(),
            exempt: OneOrMany::default(),
            max_in_flight: None,
            max_connections: 512,
            pace_floods: true,
            rate_headers: RateHeaders::default(),
        }
    }
}

impl Clients {
    pub fn to_client_ip_resolver(&self) -> ClientIpResolver {
        ClientIpResolver::default()
            .with_trusted_proxies(self.trusted_proxies.iter_ip_nets())
            .with_header(self.header.as_header_name().clone())
            .with_ipv6_prefix(self.ipv6_prefix)
            .with_exempt(self.exempt.iter_ip_nets())
    }
}
