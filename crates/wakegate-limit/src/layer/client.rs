//! Identifies the client of a request.

use std::net::{IpAddr, SocketAddr};

use http::request::Parts;

use crate::builder::{ClientId, KeyExtractor};
use crate::client_ip::{ClientIpResolver, IpRangeSet, get_peer_address};
use crate::rate::key::{BucketKey, KeyDigester};

/// The key of a request's bucket and of its per-client slots.
#[derive(Clone, Copy)]
pub(super) enum LimitKey {
    Client(BucketKey),
    /// No per-client limit applies.
    Exempt,
    /// The request has neither an identity nor a peer address.
    Unknown,
}

/// Maps a request to its [`LimitKey`].
pub(super) struct ClientIdentifier {
    resolver: ClientIpResolver,
    key_extractor: Option<KeyExtractor>,
    digester: KeyDigester,
    /// There is no key extractor and no trusted proxy.
    is_client_the_peer: bool,
}

impl ClientIdentifier {
    pub fn new(resolver: ClientIpResolver, key_extractor: Option<KeyExtractor>) -> Self {
        let is_client_the_peer =
            key_extractor.is_none() && resolver.trusted_proxies == IpRangeSet::default();
        Self { resolver, key_extractor, digester: KeyDigester::new(), is_client_the_peer }
    }

    #[inline(always)]
    pub fn identify_client(&self, head: &Parts) -> LimitKey {
        // Fast path: inlining the IPv4 case avoids copying an `IpAddr` through memory.
        if self.is_client_the_peer
            && let Some(SocketAddr::V4(peer)) = get_peer_address(&head.extensions)
        {
            return self.identify_address((*peer.ip()).into());
        }
        self.identify_slow_path(head)
    }

    /// Uses the key extractor, or else the peer and the headers of `head`.
    #[inline(never)]
    fn identify_slow_path(&self, head: &Parts) -> LimitKey {
        let resolve_ip = || self.resolver.resolve_request_ip(head);
        match self.key_extractor.as_ref().and_then(|extract_key| extract_key(head)) {
            Some(ClientId::Address(ip)) => self.identify_address(ip),
            Some(ClientId::Name(name)) => {
                if resolve_ip().is_some_and(|ip| self.resolver.exempt.contains(ip)) {
                    return LimitKey::Exempt;
                }
                LimitKey::Client(self.digester.digest_key(&name))
            }
            None => resolve_ip().map_or(LimitKey::Unknown, |ip| self.identify_address(ip)),
        }
    }

    #[inline(always)]
    fn identify_address(&self, ip: IpAddr) -> LimitKey {
        if self.resolver.exempt.contains(ip) {
            return LimitKey::Exempt;
        }
        LimitKey::Client(self.resolver.get_bucket_key(ip))
    }
}
