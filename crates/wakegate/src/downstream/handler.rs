//! The interface between a downstream connection and the code that answers its requests.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use http::{Extensions, HeaderValue, Request, Response, StatusCode, Version};
use http_body::Body;
use parking_lot::Mutex;

use super::body::DownstreamRequestBody;
use super::connection_config::ConnectionConfig;
use crate::config::ListenerKind;

/// Answers the requests of a listener. It is cloned for each connection.
pub trait Handler: Clone + Send + Sync + Unpin + 'static {
    type Body: Body<Data = Bytes, Error: Into<Box<dyn std::error::Error + Send + Sync>>>
        + Send
        + Unpin;

    /// Returns the settings for a connection that is accepted now.
    fn get_connection_config(&self) -> Arc<ConnectionConfig>;

    /// Answers `request`. The future is dropped if the client cancels the request.
    fn handle_request(
        &self,
        request: Request<DownstreamRequestBody>,
        peer: &Arc<Peer>,
    ) -> impl Future<Output = Response<Self::Body>> + Send + use<Self>;

    /// Runs when the HTTP parser has rejected a request head, before it sends its error response.
    /// If a delay is returned, the connection neither reads nor writes until it has elapsed.
    fn handle_malformed_request(&self, _: MalformedRequest, _: &Peer) -> Option<ResponseDelay> {
        None
    }
}

/// A future that completes when a delayed response may be sent.
pub type ResponseDelay = Pin<Box<dyn Future<Output = ()> + Send>>;

/// A request whose head the HTTP parser rejected.
#[derive(Clone, Copy, Debug)]
pub struct MalformedRequest {
    /// The protocol of the connection: HTTP/1.1 or HTTP/2.
    pub version: Version,
    /// 400, 414 or 431. An HTTP/2 stream error or connection error is reported as 400.
    pub status: StatusCode,
}

/// The remote end of a downstream connection.
#[derive(Debug)]
pub struct Peer {
    /// The source address of the socket, or of the PROXY header.
    pub ip: IpAddr,
    /// `ip`, formatted once for all requests.
    pub ip_header_value: HeaderValue,
    pub listener_kind: ListenerKind,
    /// Per-connection storage, which is cleared when the connection closes.
    pub extensions: Mutex<Extensions>,
}

impl Peer {
    pub fn new(ip: IpAddr, listener_kind: ListenerKind) -> Self {
        let ip_header_value = ip_to_header_value(ip);
        Self { ip, ip_header_value, listener_kind, extensions: Mutex::default() }
    }
}

/// Formats `ip` as a header value.
pub fn ip_to_header_value(ip: IpAddr) -> HeaderValue {
    ip.to_string().try_into().expect("an IP address is printable ASCII")
}
