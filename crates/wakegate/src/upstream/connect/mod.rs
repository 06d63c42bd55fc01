//! Opens connections to an upstream over TCP, TLS or a Unix socket.

mod dns;
mod error;
mod tcp;
mod tls;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

pub use dns::AddressWatch;
pub use error::ConnectError;

use crate::config::{Protocol, UpstreamAddress, UpstreamHost};
use crate::runtime::CoalescingStream;
use dns::Resolver;

/// Covers name resolution, the TCP connect and the TLS handshake.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const UNIX_BACKLOG_RETRY_DELAY: Duration = Duration::from_millis(5);

/// A byte stream to an upstream.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Opens connections to one upstream address.
pub struct Connector {
    address: UpstreamAddress,
    protocol: Protocol,
    upstream_host: Option<UpstreamHost>,
    resolver: Resolver,
}

impl Connector {
    /// `protocol` is the one to negotiate by ALPN. `upstream_host` replaces the host of `address`
    /// as the TLS server name, which the certificate must match.
    pub fn new(
        address: UpstreamAddress,
        protocol: Protocol,
        upstream_host: Option<UpstreamHost>,
    ) -> Arc<Self> {
        Arc::new(Self { address, protocol, upstream_host, resolver: Resolver::from_system() })
    }

    pub fn get_address(&self) -> &UpstreamAddress {
        &self.address
    }

    pub fn get_protocol(&self) -> Protocol {
        self.protocol
    }

    pub fn is_tls(&self) -> bool {
        matches!(self.address, UpstreamAddress::Tcp { tls: true, .. })
    }

    /// Returns a new stream, and a watch that reports when DNS no longer lists its peer.
    pub async fn open_stream(&self) -> Result<(Box<dyn Stream>, AddressWatch), ConnectError> {
        let connect = async {
            match &self.address {
                UpstreamAddress::Unix(path) => {
                    Ok((connect_unix(path).await?, AddressWatch::default()))
                }
                UpstreamAddress::Tcp { host, port, .. } => {
                    self.connect_host(host.trim_matches(['[', ']']), *port).await
                }
            }
        };
        timeout(CONNECT_TIMEOUT, connect)
            .await
            .map_err(|_| ConnectError::Timeout(CONNECT_TIMEOUT))?
    }

    async fn connect_host(
        &self,
        host: &str,
        port: u16,
    ) -> Result<(Box<dyn Stream>, AddressWatch), ConnectError> {
        let (stream, watch) = if let Ok(ip) = host.parse::<IpAddr>() {
            (tcp::connect_address(SocketAddr::new(ip, port)).await?, AddressWatch::default())
        } else {
            let addresses = self.resolver.resolve_host(host, port).await?;
            let stream = tcp::connect_first(addresses).await?;
            let watch = self.resolver.watch_address(host, stream.peer_addr()?);
            (stream, watch)
        };
        let stream = CoalescingStream::new(stream);
        if !self.is_tls() {
            return Ok((Box::new(stream), watch));
        }
        let server_name = self.upstream_host.as_ref().map_or(host, UpstreamHost::get_host);
        let server_name = server_name.trim_matches(['[', ']']);
        Ok((Box::new(tls::connect_tls(stream, server_name, self.protocol).await?), watch))
    }
}

/// Retries while the backlog of the socket at `path` is full: unlike TCP, a non-blocking Unix
/// connect fails at once in that case.
async fn connect_unix(path: &Path) -> Result<Box<dyn Stream>, ConnectError> {
    loop {
        match UnixStream::connect(path).await {
            Ok(stream) => return Ok(Box::new(stream)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                sleep(UNIX_BACKLOG_RETRY_DELAY).await;
            }
            Err(error) => return Err(error.into()),
        }
    }
}
