//! The settings of one config version that apply to downstream connections.

use std::net::IpAddr;
use std::sync::Arc;

use wakegate_limit::ClientIpResolver;
use wakegate_limit::internal::BucketKey;

use super::descriptors::get_connection_limit;
use super::tls;
use crate::config::{Config, Timeouts};

/// The settings that a connection takes when it is accepted.
pub struct ConnectionConfig {
    pub(super) timeouts: Timeouts,
    pub(super) tls: Option<Arc<rustls::ServerConfig>>,
    /// The maximum number of connections on all listeners except the admin listener.
    pub(super) max_connections: usize,
    /// The maximum number of connections of one client, or 0 for no limit.
    pub(super) max_client_connections: usize,
    /// The memory budget of all connections.
    pub(super) max_memory_bytes: usize,
    client_ip_resolver: ClientIpResolver,
    is_proxy_protocol_enabled: bool,
}

impl ConnectionConfig {
    /// Extracts the settings from `config`. Fails if a certificate cannot be loaded.
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        let tls = config.tls.as_ref().map(|tls| tls::build_server_config(&tls.certificates));
        Ok(Self {
            timeouts: config.timeouts,
            tls: tls.transpose()?,
            max_connections: get_connection_limit(count_public_slots(config), config.max_tunnels),
            max_client_connections: config.clients.max_connections as usize,
            max_memory_bytes: match config.max_buffer_bytes.as_bytes() {
                0 => usize::MAX,
                byte_count => byte_count.try_into().unwrap_or(usize::MAX),
            },
            client_ip_resolver: config.clients.to_client_ip_resolver(),
            is_proxy_protocol_enabled: config.clients.proxy_protocol,
        })
    }

    /// Whether a connection from `ip` must start with a PROXY header.
    pub(super) fn requires_proxy_header(&self, ip: IpAddr) -> bool {
        self.is_proxy_protocol_enabled && self.client_ip_resolver.is_trusted_proxy(ip)
    }

    /// Returns the key of the per-client limits for `ip`, or `None` for a trusted proxy or an
    /// exempt client.
    pub(super) fn get_client_key(&self, ip: IpAddr) -> Option<BucketKey> {
        let resolver = &self.client_ip_resolver;
        if resolver.is_trusted_proxy(ip) || resolver.is_exempt(ip) {
            return None;
        }
        Some(resolver.get_bucket_key(ip))
    }
}

/// Returns the size of all slot pools for public requests in `config`, or 0 if one has no limit.
fn count_public_slots(config: &Config) -> u32 {
    let mut slot_count = config.limits.max_in_flight;
    for pool_size in config.functions.iter().filter_map(|function| function.limits.max_in_flight) {
        if pool_size == 0 || slot_count == 0 {
            return 0;
        }
        slot_count = slot_count.saturating_add(pool_size);
    }
    slot_count
}
