//! Reads the client's address from forwarding headers, and sets those headers for the upstream.

use std::net::IpAddr;

use http::{HeaderMap, HeaderName, HeaderValue, header::FORWARDED};
use smallvec::SmallVec;
use wakegate_limit::ClientIpResolver;
use wakegate_limit::internal::X_REQUEST_ID;

use crate::admission::Client;
use crate::config::ListenerKind;
use crate::downstream::{Peer, ip_to_header_value};
use crate::http_util::headers::{is_same_cgi_name, split_header_tokens};
use crate::telemetry::warn_once;

static X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
static X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
static X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
static X_FORWARDED_PREFIX: HeaderName = HeaderName::from_static("x-forwarded-prefix");
static X_REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");

const X_FORWARDED_NAME_PREFIX: &str = "x-forwarded-";
/// The headers besides `X-Forwarded-*` that frameworks read as the client's address.
const CLIENT_ADDRESS_HEADERS: [&str; 8] = [
    "forwarded",
    "x-forwarded",
    "x-real-ip",
    "x-client-ip",
    "x-cluster-client-ip",
    "client-ip",
    "true-client-ip",
    "cf-connecting-ip",
];

/// The parts of the client's request target that the upstream's target lacks.
pub struct OriginalTarget {
    pub host: Option<HeaderValue>,
    pub stripped_prefix: Vec<u8>,
}

/// The client of a request with `headers` from `peer`.
pub fn resolve_client(peer: &Peer, headers: &HeaderMap, resolver: &ClientIpResolver) -> Client {
    let is_internal = peer.listener_kind == ListenerKind::Internal;
    let address_headers = [&X_FORWARDED_FOR, &X_REAL_IP, &FORWARDED, resolver.get_header()];
    if !is_internal
        && is_private_address(peer.ip)
        && headers.keys().any(|name| address_headers.contains(&name))
        && !resolver.is_trusted_proxy(peer.ip)
    {
        warn_once(
            "ignored a forwarding header from a private or loopback peer; \
             if the peer is your proxy, add it to trusted_proxies, or all its clients share one bucket",
        );
    }
    Client::new(resolver.resolve_client_ip(peer.ip, headers), is_internal, resolver)
}

/// Removes from `headers` the forwarding headers that a client could have forged, and adds the
/// gateway's own.
pub fn set_forwarded_headers(
    headers: &mut HeaderMap,
    target: OriginalTarget,
    peer: &Peer,
    client_address: IpAddr,
    resolver: &ClientIpResolver,
) {
    let is_trusted_peer = resolver.is_trusted_proxy(peer.ip);
    let had_real_ip = is_trusted_peer && headers.contains_key(&X_REAL_IP);
    if is_trusted_peer && resolver.get_header() == FORWARDED {
        for (name, parameter) in [(&X_FORWARDED_PROTO, "proto"), (&X_FORWARDED_HOST, "host")] {
            let value = resolver.get_forwarded_parameter(headers, parameter);
            if let Some(Ok(value)) = value.map(HeaderValue::from_bytes) {
                headers.insert(name, value);
            }
        }
    }
    remove_untrusted_headers(headers, is_trusted_peer, resolver.get_header());

    let address = if client_address == peer.ip {
        peer.ip_header_value.clone()
    } else {
        ip_to_header_value(client_address)
    };
    if had_real_ip {
        headers.insert(&X_REAL_IP, address.clone());
    }
    // A single address is correct whether the upstream reads the first or the last.
    headers.insert(&X_FORWARDED_FOR, address);
    let scheme = match peer.listener_kind {
        ListenerKind::Tls => const { HeaderValue::from_static("https") },
        _ => const { HeaderValue::from_static("http") },
    };
    headers.entry(&X_FORWARDED_PROTO).or_insert(scheme);
    if let Some(host) = target.host {
        headers.entry(&X_FORWARDED_HOST).or_insert(host);
    }
    if !target.stripped_prefix.is_empty() {
        let outer_prefix = headers.get(&X_FORWARDED_PREFIX).map_or(&[][..], HeaderValue::as_bytes);
        let outer_prefix = outer_prefix.strip_suffix(b"/").unwrap_or(outer_prefix);
        if let Ok(prefix) = HeaderValue::try_from([outer_prefix, &target.stripped_prefix].concat())
        {
            headers.insert(&X_FORWARDED_PREFIX, prefix);
        }
    }
}

/// Whether the client connected over HTTPS, to `peer` if that is a trusted proxy.
pub fn is_https_request(peer: &Peer, headers: &HeaderMap, resolver: &ClientIpResolver) -> bool {
    let mut scheme = None;
    if resolver.is_trusted_proxy(peer.ip) {
        if resolver.get_header() == FORWARDED {
            scheme = resolver.get_forwarded_parameter(headers, "proto");
        }
        scheme = scheme.or_else(|| split_header_tokens(headers.get(&X_FORWARDED_PROTO)?).next());
    }
    scheme.map_or(peer.listener_kind == ListenerKind::Tls, |scheme| {
        scheme.eq_ignore_ascii_case(b"https")
    })
}

/// Whether a framework could read the lowercase `name` as a forwarding header.
pub fn is_forwarding_header(name: &str) -> bool {
    let name_prefix = name.get(..X_FORWARDED_NAME_PREFIX.len()).unwrap_or_default();
    is_same_cgi_name(name_prefix, X_FORWARDED_NAME_PREFIX)
        || CLIENT_ADDRESS_HEADERS.iter().any(|listed| is_same_cgi_name(name, listed))
}

/// A trusted proxy is responsible for `X-Forwarded-*` and for `client_header`, the one that it is
/// configured to set. It passes any other address header through as the client sent it.
fn remove_untrusted_headers(
    headers: &mut HeaderMap,
    is_trusted_peer: bool,
    client_header: &HeaderName,
) {
    let is_trusted_header = |name: &HeaderName| {
        name.as_str().starts_with(X_FORWARDED_NAME_PREFIX)
            || (name == client_header && name != FORWARDED)
    };
    let is_untrusted_header = |name: &&HeaderName| {
        let is_set_by_proxies = is_forwarding_header(name.as_str())
            || is_same_cgi_name(name.as_str(), client_header.as_str())
            || is_same_cgi_name(name.as_str(), X_REQUEST_ID.as_str());
        is_set_by_proxies && !(is_trusted_peer && is_trusted_header(name))
    };
    for name in headers.keys().filter(is_untrusted_header).cloned().collect::<SmallVec<[_; 4]>>() {
        headers.remove(name);
    }
}

fn is_private_address(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_private() || address.is_loopback(),
        IpAddr::V6(address) => address.is_unique_local() || address.is_loopback(),
    }
}
