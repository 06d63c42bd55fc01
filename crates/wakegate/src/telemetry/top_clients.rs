//! The most refused clients in fixed memory: a set-associative Space-Saving sketch.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use wakegate_limit::RefusalKind;
use wakegate_limit::internal::BucketKey;

const SET_COUNT: usize = 256;
const ENTRIES_PER_SET: usize = 8;
const MAX_REPORTED_CLIENTS: usize = 20;

/// One client's refusal count for one reason.
#[derive(Debug, Serialize, Deserialize)]
pub struct RefusedClient {
    pub client: String,
    /// The name of the verified token in the latest of these requests.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
    pub reason: String,
    pub count: u64,
}

/// Approximate refusal counts, keyed by client and refusal kind.
pub struct TopClients {
    hasher: ahash::RandomState,
    sets: Box<[Mutex<[SketchEntry; ENTRIES_PER_SET]>]>,
}

#[derive(Clone, Default)]
struct SketchEntry {
    client_key: BucketKey,
    /// `None` in an unused entry.
    kind: Option<RefusalKind>,
    token_name: Option<Arc<str>>,
    /// Eviction priority: `count` plus the weight of the entry that this one evicted. Without the
    /// inherited part, each new entry would be the next one evicted.
    weight: u64,
    /// Refusals since insertion.
    count: u64,
}

impl Default for TopClients {
    fn default() -> Self {
        Self {
            hasher: ahash::RandomState::new(),
            sets: std::iter::repeat_with(Mutex::default).take(SET_COUNT).collect(),
        }
    }
}

impl TopClients {
    /// Counts one refusal. A new `(client_key, kind)` evicts the lowest weight in its set.
    /// `token_name` is the name of the request's verified token.
    pub fn record_refusal(
        &self,
        client_key: BucketKey,
        kind: RefusalKind,
        token_name: Option<&Arc<str>>,
    ) {
        let set_index = self.hasher.hash_one((client_key, kind)) as usize % SET_COUNT;
        let mut set = self.sets[set_index].lock();
        let is_match =
            |entry: &SketchEntry| entry.client_key == client_key && entry.kind == Some(kind);
        let entry = match set.iter().position(is_match) {
            Some(index) => &mut set[index],
            None => {
                let entry =
                    set.iter_mut().min_by_key(|entry| entry.weight).expect("a set is not empty");
                *entry = SketchEntry {
                    client_key,
                    kind: Some(kind),
                    weight: entry.weight,
                    ..SketchEntry::default()
                };
                entry
            }
        };
        entry.token_name = token_name.cloned();
        entry.weight += 1;
        entry.count += 1;
    }

    /// The highest counts, in descending order. A count is a lower bound, and is exact unless its
    /// entry was evicted. IPv6 clients are formatted as networks of `ipv6_prefix` bits.
    pub fn get_top_clients(&self, ipv6_prefix: u8) -> Vec<RefusedClient> {
        let mut entries: Vec<_> = self
            .sets
            .iter()
            .flat_map(|set| set.lock().clone())
            .filter_map(|entry| {
                Some((Reverse(entry.count), entry.client_key, entry.kind?, entry.token_name))
            })
            .collect();
        entries.sort_unstable();
        entries
            .into_iter()
            .take(MAX_REPORTED_CLIENTS)
            .map(|(Reverse(count), client_key, kind, token_name)| RefusedClient {
                token: token_name.as_deref().map(Into::into),
                client: format_client_key(client_key, ipv6_prefix),
                reason: kind.name().into(),
                count,
            })
            .collect()
    }
}

fn format_client_key(client_key: BucketKey, ipv6_prefix: u8) -> String {
    match Ipv6Addr::from_bits(client_key.to_bits()).to_canonical() {
        IpAddr::V6(network) if ipv6_prefix < 128 => format!("{network}/{ipv6_prefix}"),
        address => address.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frequent_client_is_retained_among_many_distinct_clients() {
        let sketch = TopClients::default();
        for client_key in (0..20_000).map(BucketKey::from_bits) {
            sketch.record_refusal(
                BucketKey::from_bits(0x2001_0db8 << 96),
                RefusalKind::RateLimited,
                None,
            );
            sketch.record_refusal(client_key, RefusalKind::RateLimited, None);
        }
        let clients = sketch.get_top_clients(64);
        assert_eq!(clients.len(), 20);
        assert_eq!((clients[0].client.as_str(), clients[0].count), ("2001:db8::/64", 20_000));
    }
}
