//! Finds the peer address that the server stored in a request.

use std::net::SocketAddr;

use http::Extensions;

/// Returns the peer address from a `SocketAddr` in `extensions`, or from axum's or tonic's.
#[inline]
pub(crate) fn get_peer_address(extensions: &Extensions) -> Option<&SocketAddr> {
    let peer = extensions.get::<SocketAddr>();
    #[cfg(feature = "axum")]
    let peer = peer
        .or_else(|| extensions.get::<axum::extract::ConnectInfo<SocketAddr>>().map(|info| &**info));
    #[cfg(feature = "tonic")]
    let peer = peer.or_else(|| {
        extensions.get::<tonic::transport::server::TcpConnectInfo>()?.remote_addr.as_ref()
    });
    peer
}

/// Whether `extensions` has the connect info that only tonic's server inserts.
#[cfg(feature = "tonic")]
pub(crate) fn is_served_by_tonic(extensions: &Extensions) -> bool {
    #[cfg(unix)]
    if extensions.get::<tonic::transport::server::UdsConnectInfo>().is_some() {
        return true;
    }
    extensions.get::<tonic::transport::server::TcpConnectInfo>().is_some()
}

#[cfg(not(feature = "tonic"))]
pub(crate) fn is_served_by_tonic(_extensions: &Extensions) -> bool {
    false
}
