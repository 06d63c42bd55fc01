//! Listen addresses, client networks and upstream addresses.

use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use http::uri::Authority;
use http::{HeaderValue, Uri};
use ipnet::IpNet;
use wakegate_limit::internal::IpRangeSet;

use super::one_or_many::OneOrMany;
use super::text_value::impl_text_value;
use crate::http_util::path::has_dot_segment;
use crate::http_util::request_head::is_valid_authority;

/// A listen address. A host name is resolved during parsing, and IPv4 is preferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address(pub SocketAddr);

impl_text_value!(
    Address,
    r#"an address with a port, such as "127.0.0.1:8080" or "[::]:8080""#,
    { "type": "string", "pattern": "^.+:[0-9]{1,5}$" }
);

impl Address {
    pub fn as_socket_addr(self) -> SocketAddr {
        self.0
    }

    pub fn is_loopback(self) -> bool {
        self.as_socket_addr().ip().to_canonical().is_loopback()
    }

    fn parse_text(text: &str) -> Option<Self> {
        text.to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6).map(Self)
    }
}

/// An IP network. A single address is a network with a full-length prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Network(pub IpNet);

impl_text_value!(
    Network,
    r#"an IP address or a CIDR, such as "192.0.2.1" or "10.0.0.0/8""#,
    { "type": "string", "pattern": r"^\s*[0-9A-Fa-f:.]+(/[0-9]{1,3})?\s*$" }
);

impl Network {
    pub fn as_ip_net(self) -> IpNet {
        self.0
    }

    fn parse_text(text: &str) -> Option<Self> {
        let text = text.trim();
        text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok().map(Self)
    }
}

impl OneOrMany<Network> {
    pub fn to_ip_range_set(&self) -> IpRangeSet {
        self.iter_ip_nets().collect()
    }

    pub fn iter_ip_nets(&self) -> impl Iterator<Item = IpNet> {
        self.iter().map(|network| network.as_ip_net())
    }
}

/// The address that a function listens on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UpstreamAddress {
    /// `host` is in lower case, and an IPv6 address is in brackets.
    Tcp {
        host: String,
        port: u16,
        tls: bool,
        /// Prepended to the path of every request. It is empty, or has no trailing slash.
        path_prefix: String,
    },
    Unix(PathBuf),
}

impl_text_value!(
    UpstreamAddress,
    r#""unix:/PATH", or "http://HOST:PORT/PREFIX" or "https://HOST:PORT/PREFIX" without userinfo, dot segment, query or fragment"#,
    { "type": "string", "pattern": "^(unix:.+|https?://[^/?#@]+(/[^?#]*)?)$" }
);

impl UpstreamAddress {
    /// The address of a plaintext server, without a path prefix.
    pub fn from_socket_addr(address: SocketAddr) -> Self {
        let host = match address.ip() {
            IpAddr::V4(ip) => ip.to_string(),
            IpAddr::V6(ip) => format!("[{ip}]"),
        };
        Self::Tcp { host, port: address.port(), tls: false, path_prefix: String::new() }
    }

    /// The path of the URL without its trailing slash, or an empty string.
    pub fn get_path_prefix(&self) -> &str {
        match self {
            Self::Tcp { path_prefix, .. } => path_prefix,
            Self::Unix(_) => "",
        }
    }

    fn parse_text(text: &str) -> Option<Self> {
        if let Some(socket_path) = text.strip_prefix("unix:") {
            return (!socket_path.is_empty()).then(|| Self::Unix(socket_path.into()));
        }
        let uri: Uri = text.parse().ok()?;
        let (tls, default_port) = match uri.scheme_str()? {
            "http" => (false, 80),
            "https" => (true, 443),
            _ => return None,
        };
        let host = uri.host()?;
        if host.is_empty() || text.contains(['?', '#']) || has_dot_segment(uri.path().as_bytes()) {
            return None;
        }
        let port = parse_port(uri.authority()?, default_port)?;
        let path_prefix = uri.path().trim_end_matches('/').into();
        Some(Self::Tcp { host: host.to_lowercase(), port, tls, path_prefix })
    }
}

/// The text is hashed into Redis keys, so it must not change for an existing address.
impl fmt::Display for UpstreamAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port, tls, path_prefix } => {
                let scheme = if *tls { "https" } else { "http" };
                write!(formatter, "{scheme}://{host}:{port}{path_prefix}")
            }
            Self::Unix(socket_path) => write!(formatter, "unix:{}", socket_path.display()),
        }
    }
}

/// The `Host` of upstream requests: a host and an optional port, in lower case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UpstreamHost {
    authority: Authority,
}

impl_text_value!(
    UpstreamHost,
    r#"a host with an optional port, and without scheme or path, such as "resize.default.example.com""#,
    { "type": "string", "pattern": r"^([A-Za-z0-9._~-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?$" }
);

impl UpstreamHost {
    /// The host without its port. An IPv6 address is in brackets.
    pub fn get_host(&self) -> &str {
        self.authority.host()
    }

    pub fn to_header_value(&self) -> HeaderValue {
        self.authority.as_str().try_into().expect("an authority is a valid header value")
    }

    fn parse_text(text: &str) -> Option<Self> {
        let authority: Authority = text.to_ascii_lowercase().parse().ok()?;
        parse_port(&authority, 0)?;
        (is_valid_authority(text) && !authority.host().is_empty()).then_some(Self { authority })
    }
}

impl fmt::Display for UpstreamHost {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.authority.fmt(formatter)
    }
}

/// The port of `authority`, or `default_port` if it has none. Returns `None` for an invalid port or
/// userinfo, both of which `Authority::port` ignores.
fn parse_port(authority: &Authority, default_port: u16) -> Option<u16> {
    match authority.as_str().strip_prefix(authority.host())? {
        "" => Some(default_port),
        suffix => suffix.strip_prefix(':')?.parse().ok(),
    }
}
