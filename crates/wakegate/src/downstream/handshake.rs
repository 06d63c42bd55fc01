//! What precedes HTTP on a connection: the PROXY header, the TLS handshake, and the detection of
//! the HTTP version.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use proxy_header::{ParseConfig, ProxyHeader};
use tokio::io::AsyncReadExt;
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use super::connection_config::ConnectionConfig;
use super::connection_state::ConnectionState;
use super::memory::MemoryCharge;
use super::timeouts::Mode;
use super::tracked_io::TrackedIo;
use crate::config::ListenerKind;
use crate::runtime::PrefixedIo;
use crate::telemetry::warn_once;

/// The start of the HTTP/2 connection preface, which no HTTP/1 request has.
const HTTP2_PREFACE_PREFIX: &[u8] = b"PRI * HTTP/2";
const READ_BUFFER_BYTES: usize = 1024;
/// rustls buffers a handshake message of up to 64 KiB.
const TLS_HANDSHAKE_MEMORY_BYTES: usize = 96 << 10;

/// The byte stream that carries HTTP.
pub enum Transport {
    Plain(PrefixedIo<TrackedIo>),
    Tls(Box<TlsStream<PrefixedIo<TrackedIo>>>),
}

/// Reads everything that precedes HTTP on `io`, and sets the mode of `connection`. Returns the
/// peer's address, which is `socket_ip` unless a PROXY header replaces it. Fails if the client
/// already has `clients.max_connections` connections.
pub async fn perform_handshake(
    connection: &Arc<ConnectionState>,
    mut io: TrackedIo,
    socket_ip: IpAddr,
    listener_kind: ListenerKind,
    config: Arc<ConnectionConfig>,
) -> io::Result<(IpAddr, Transport)> {
    let mut prefix_buffer = Vec::new();
    let mut ip = socket_ip;
    if matches!(listener_kind, ListenerKind::Plain | ListenerKind::Tls) {
        if config.requires_proxy_header(socket_ip) {
            ip = read_proxy_header(&mut io, &mut prefix_buffer).await?.unwrap_or(socket_ip);
        }
        if let Some(client_key) = config.get_client_key(ip)
            && !connection.guard.try_assign_client(client_key, config.max_client_connections)
        {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
    }
    if listener_kind == ListenerKind::Tls {
        let tls_config = config.tls.clone().ok_or(io::ErrorKind::Unsupported)?;
        let _charge = MemoryCharge::new(connection.clone(), TLS_HANDSHAKE_MEMORY_BYTES);
        let io = PrefixedIo { prefix: prefix_buffer.into(), inner: io };
        let stream = Box::pin(TlsAcceptor::from(tls_config).accept(io)).await?;
        let (_, session) = stream.get_ref();
        if session.alpn_protocol() == Some(b"h2") {
            connection.lock().activity.mode = Mode::Http2;
        }
        return Ok((ip, Transport::Tls(Box::new(stream))));
    }
    while prefix_buffer.len() < HTTP2_PREFACE_PREFIX.len()
        && HTTP2_PREFACE_PREFIX.starts_with(&prefix_buffer)
    {
        read_into_buffer(&mut io, &mut prefix_buffer).await?;
    }
    if prefix_buffer.starts_with(HTTP2_PREFACE_PREFIX) {
        connection.lock().activity.mode = Mode::Http2;
    }
    Ok((ip, Transport::Plain(PrefixedIo { prefix: prefix_buffer.into(), inner: io })))
}

/// Reads a PROXY header, and returns its source address unless that is absent or unspecified. The
/// bytes after the header remain in `buffer`.
async fn read_proxy_header(io: &mut TrackedIo, buffer: &mut Vec<u8>) -> io::Result<Option<IpAddr>> {
    let parse_config = ParseConfig { include_tlvs: false, ..ParseConfig::default() };
    loop {
        read_into_buffer(io, buffer).await?;
        // The parser limits the length to 107 bytes for version 1 and 64 KiB for version 2.
        match ProxyHeader::parse(buffer, parse_config) {
            Ok((header, header_length)) => {
                let source_ip =
                    header.proxied_address().map(|address| address.source.ip().to_canonical());
                buffer.drain(..header_length);
                return Ok(source_ip.filter(|ip| !ip.is_unspecified()));
            }
            Err(proxy_header::Error::BufferTooShort) => {}
            Err(error) => {
                warn_once(
                    "a trusted proxy sent no valid PROXY header; proxy_protocol requires one",
                );
                return Err(io::Error::other(error));
            }
        }
    }
}

/// Appends at least one byte from `io` to `buffer`.
async fn read_into_buffer(io: &mut TrackedIo, buffer: &mut Vec<u8>) -> io::Result<()> {
    buffer.reserve(READ_BUFFER_BYTES);
    match io.read_buf(buffer).await? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(()),
    }
}
