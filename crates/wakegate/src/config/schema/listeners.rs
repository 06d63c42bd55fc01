//! `[tls]`, `[admin]`, and the kinds of listener.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::secret::Secret;
use crate::config::values::{Address, OneOrMany};

/// The kind of listener that accepted a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListenerKind {
    Plain,
    Tls,
    Internal,
    Admin,
}

impl ListenerKind {
    /// The dotted config key that holds the addresses of this kind.
    pub fn get_config_key(self) -> &'static str {
        match self {
            Self::Plain => "listen",
            Self::Tls => "tls.listen",
            Self::Internal => "internal_listen",
            Self::Admin => "admin.listen",
        }
    }
}

/// HTTPS listeners and their certificates.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// Listen addresses for HTTPS.
    pub listen: OneOrMany<Address>,
    /// Certificates, selected by SNI. The first is used if the server name is absent or unknown.
    #[schemars(length(min = 1))]
    pub certificates: Vec<Certificate>,
}

/// A certificate chain and its private key.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Certificate {
    /// Path of the certificate chain, in PEM format.
    pub cert: PathBuf,
    /// Path of the private key, in PEM format.
    pub key: PathBuf,
}

/// The read-only listener for the status page and metrics.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Admin {
    /// Listen address of the admin listener.
    pub listen: Address,
    /// Bearer token, of visible ASCII characters. Required unless `listen` is a loopback address.
    #[schemars(pattern("^[!-~]+$"))]
    pub token: Option<Secret>,
}
