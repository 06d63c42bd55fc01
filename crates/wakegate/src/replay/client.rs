//! Identifies the client of a log entry, which has an address, a host name or neither.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};

use http::{HeaderMap, HeaderValue};
use wakegate_limit::ClientIpResolver;
use wakegate_limit::internal::BucketKey;

use super::input::{LogEntry, TextFields};
use crate::admission::Client;
use crate::admission::rate_limit::hash_stable_key;
use crate::config::Config;
use crate::telemetry::RefusedClient;

/// The keys of clients with no address are in `ff00::/8`. It is multicast, so no peer has one.
const NAME_KEY_PREFIX: u128 = 0xff << 120;
/// The key of every entry that has no client.
const UNKNOWN_CLIENT_KEY: BucketKey = BucketKey::from_bits(NAME_KEY_PREFIX);
const UNKNOWN_CLIENT_NAME: &str = "-";
const MAX_RETAINED_NAMES: usize = 10_000;

pub struct ClientResolver {
    resolver: ClientIpResolver,
}

impl ClientResolver {
    pub fn new(config: &Config) -> Self {
        // Logs record `X-Forwarded-For`, whichever header the live gateway would read.
        let header = ClientIpResolver::default().get_header().clone();
        Self { resolver: config.clients.to_client_ip_resolver().with_header(header) }
    }

    /// Returns the client of `entry`, whose fields are `text`, after resolving trusted proxies.
    ///
    /// A host name has its own key. An entry with no client is exempt, because charging all such
    /// entries to one bucket would report refusals that no real client gets.
    pub fn resolve_client(&self, entry: &LogEntry, text: &TextFields<'_>) -> Client {
        let Some(peer) = entry.client_ip else {
            let is_unknown = text.client_name.is_empty();
            return Client {
                address: Ipv6Addr::UNSPECIFIED.into(),
                key: if is_unknown { UNKNOWN_CLIENT_KEY } else { hash_name(text.client_name) },
                is_exempt: is_unknown,
                is_internal: false,
            };
        };
        let mut address = peer;
        if !text.forwarded_for.is_empty()
            && self.resolver.is_trusted_proxy(peer)
            && let Ok(value) = HeaderValue::from_bytes(text.forwarded_for.as_bytes())
        {
            let headers = HeaderMap::from_iter([(self.resolver.get_header().clone(), value)]);
            address = self.resolver.resolve_client_ip(peer, &headers);
        }
        let is_internal = entry.native.as_ref().is_some_and(|native| native.is_internal);
        Client::new(address, is_internal, &self.resolver)
    }
}

/// Returns `client` as the report shows it. `entry` is its request.
pub fn format_client(client: &Client, entry: &LogEntry) -> String {
    match (entry.client_ip, entry.text.unpack().client_name) {
        (Some(_), _) => client.address.to_string(),
        (None, "") => UNKNOWN_CLIENT_NAME.into(),
        (None, name) => name.into(),
    }
}

/// The host names of refused clients, by key, in bounded memory.
#[derive(Default)]
pub struct ClientNames {
    names: HashMap<BucketKey, Box<str>>,
}

impl ClientNames {
    /// Records that `key` is the client `name`. At the size limit, only the names of the clients
    /// that `get_top_clients` returns are retained.
    pub fn insert_name(
        &mut self,
        key: BucketKey,
        name: &str,
        get_top_clients: impl FnOnce() -> Vec<RefusedClient>,
    ) {
        if self.names.len() >= MAX_RETAINED_NAMES {
            let top_keys: Vec<_> = get_top_clients().iter().filter_map(parse_name_key).collect();
            self.names.retain(|key, _| top_keys.contains(key));
        }
        self.names.entry(key).or_insert_with(|| name.into());
    }

    /// Replaces each key in `clients` that is not an address with its name.
    pub fn replace_keys(&self, clients: &mut [RefusedClient]) {
        for client in clients {
            if let Some(key) = parse_name_key(client) {
                client.client =
                    self.names.get(&key).map_or(UNKNOWN_CLIENT_NAME, |name| name).into();
            }
        }
    }
}

fn hash_name(name: &str) -> BucketKey {
    let digest = hash_stable_key("host", name.to_ascii_lowercase().as_bytes());
    BucketKey::from_bits(NAME_KEY_PREFIX | digest.to_bits())
}

/// Returns the key of `client`, which is formatted as an IPv6 prefix, if it stands for a name.
fn parse_name_key(client: &RefusedClient) -> Option<BucketKey> {
    match client.client.split('/').next()?.parse().ok()? {
        IpAddr::V6(address) if address.is_multicast() => {
            Some(BucketKey::from_bits(address.to_bits()))
        }
        _ => None,
    }
}
