//! Selects the client address behind trusted proxies.

use std::net::{IpAddr, Ipv6Addr};

use http::header::{FORWARDED, HeaderMap, HeaderName};
use http::request::Parts;
use ipnet::IpNet;

use super::forwarded::{find_parameter, parse_node, split_from_right};
use super::ip_range_set::{IpRangeSet, ip_to_u128, is_ipv4};
use super::peer::get_peer_address;
use crate::rate::key::BucketKey;

/// Finds the client address of a request, behind trusted proxies if there are any.
///
/// ```
/// use wakegate_limit::ClientIpResolver;
///
/// let resolver = ClientIpResolver::default().with_trusted_proxies(["10.0.0.0/8".parse()?]);
/// let mut headers = http::HeaderMap::new();
/// headers.insert("x-forwarded-for", "203.0.113.9, 198.51.100.1".parse()?);
///
/// // The rightmost untrusted entry is the client. The client wrote those left of it.
/// let client_ip = resolver.resolve_client_ip("10.0.0.1".parse()?, &headers);
/// assert_eq!(client_ip.to_string(), "198.51.100.1");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// By default no proxy is trusted, so the client is always the peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientIpResolver {
    /// The peers whose forwarding header is trusted.
    pub(crate) trusted_proxies: IpRangeSet,
    /// `Forwarded`, or any header that contains one address or a comma-separated list.
    pub(crate) header: HeaderName,
    /// The prefix length that identifies an IPv6 client.
    pub(crate) ipv6_prefix: u8,
    /// The clients that are exempt from rate limits and per-client concurrency limits.
    pub(crate) exempt: IpRangeSet,
}

impl Default for ClientIpResolver {
    fn default() -> Self {
        Self {
            trusted_proxies: IpRangeSet::default(),
            header: HeaderName::from_static("x-forwarded-for"),
            ipv6_prefix: 64,
            exempt: IpRangeSet::default(),
        }
    }
}

impl ClientIpResolver {
    /// Trusts the forwarding header of peers in `networks`.
    #[must_use]
    pub fn with_trusted_proxies(mut self, networks: impl IntoIterator<Item = IpNet>) -> Self {
        self.trusted_proxies = IpRangeSet::from_iter(networks);
        self
    }

    /// Sets the `name` of the header that trusted proxies send: `X-Forwarded-For` (the default),
    /// `Forwarded`, or a header that contains a single address.
    #[must_use]
    pub fn with_header(mut self, name: HeaderName) -> Self {
        self.header = name;
        self
    }

    /// Sets the `prefix_length` that identifies an IPv6 client. The default is 64, and a value
    /// above 128 is treated as 128.
    #[must_use]
    pub fn with_ipv6_prefix(mut self, prefix_length: u8) -> Self {
        self.ipv6_prefix = prefix_length;
        self
    }

    /// Sets the `networks` for which [`Self::is_exempt`] holds.
    #[must_use]
    pub fn with_exempt(mut self, networks: impl IntoIterator<Item = IpNet>) -> Self {
        self.exempt = IpRangeSet::from_iter(networks);
        self
    }

    /// Whether `client_ip` is in an exempt network. The caller decides what it is exempt from.
    #[inline]
    pub fn is_exempt(&self, client_ip: IpAddr) -> bool {
        self.exempt.contains(client_ip)
    }

    /// Whether the forwarding header of `peer` is trusted.
    #[inline]
    pub fn is_trusted_proxy(&self, peer: IpAddr) -> bool {
        self.trusted_proxies.contains(peer)
    }

    /// Returns the name of the forwarding header.
    pub fn get_header(&self) -> &HeaderName {
        &self.header
    }

    /// Returns the prefix length that identifies an IPv6 client.
    pub fn get_ipv6_prefix(&self) -> u8 {
        self.ipv6_prefix
    }

    /// Returns the client address of the request with `head`, or `None` if it has no peer address.
    /// The peer comes from a `SocketAddr` extension, or from axum's or tonic's connect info.
    #[inline]
    pub fn resolve_request_ip(&self, head: &Parts) -> Option<IpAddr> {
        Some(self.resolve_client_ip(get_peer_address(&head.extensions)?.ip(), &head.headers))
    }

    /// Returns the rate limit key of the request with `head`: its client's IPv4 address or IPv6
    /// prefix. All requests without a peer address share the key `::`, so none escapes the limit.
    #[inline]
    pub fn resolve_client_key(&self, head: &Parts) -> IpAddr {
        match self.resolve_request_ip(head) {
            Some(ip @ IpAddr::V4(_)) => ip,
            Some(ip) => Ipv6Addr::from_bits(self.get_bucket_key(ip).to_bits()).into(),
            None => Ipv6Addr::UNSPECIFIED.into(),
        }
    }

    /// Returns the client address from `headers` if `peer` is a trusted proxy. Returns `peer` if it
    /// is not, or if the address is missing, unparsable or unspecified (`0.0.0.0`, `::`).
    #[inline]
    pub fn resolve_client_ip(&self, peer: IpAddr, headers: &HeaderMap) -> IpAddr {
        if self.trusted_proxies.contains(peer)
            && let Some((client_ip, _)) = self.find_client_entry(headers)
            && !client_ip.is_unspecified()
        {
            return client_ip;
        }
        peer.to_canonical()
    }

    /// Returns the parameter `name` of the `Forwarded` element that identifies the client. The
    /// caller must check that the peer is trusted.
    #[doc(hidden)]
    pub fn get_forwarded_parameter<'a>(
        &self,
        headers: &'a HeaderMap,
        name: &str,
    ) -> Option<&'a [u8]> {
        let (_, element) = self.find_client_entry(headers)?;
        find_parameter(element, name)
    }

    /// Returns the bucket key of `ip`: the whole IPv4 address, or the IPv6 prefix.
    #[inline]
    #[doc(hidden)]
    pub fn get_bucket_key(&self, ip: IpAddr) -> BucketKey {
        let bits = ip_to_u128(ip);
        if ip.is_ipv4() || is_ipv4(bits) {
            BucketKey::from_bits(bits)
        } else {
            BucketKey::from_bits(bits & !u128::MAX.unbounded_shr(self.ipv6_prefix.into()))
        }
    }

    /// Returns the address and text of the rightmost entry that is not a trusted proxy, or of the
    /// leftmost entry if all are trusted. Entries left of it are controlled by the client, so the
    /// search never continues past an unparsable or unspecified address.
    fn find_client_entry<'a>(&self, headers: &'a HeaderMap) -> Option<(IpAddr, &'a [u8])> {
        let is_rfc_7239 = self.header == FORWARDED;
        let values = headers.get_all(&self.header).into_iter().rev();
        let mut leftmost_entry = None;
        for entry in values.flat_map(|value| split_from_right(value.as_bytes(), b',')) {
            let node = if is_rfc_7239 { find_parameter(entry, "for")? } else { entry };
            let hop_ip = parse_node(node)?;
            if hop_ip.is_unspecified() || !self.trusted_proxies.contains(hop_ip) {
                return Some((hop_ip, entry));
            }
            leftmost_entry = Some((hop_ip, entry));
        }
        leftmost_entry
    }
}
