//! Loads the TLS certificates, and selects one by SNI.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::{ServerConfig, sign::CertifiedKey};
use webpki::EndEntityCert;

use crate::config::Certificate;
use crate::runtime::crypto::CRYPTO_PROVIDER;

/// Builds the TLS config that serves `certificates`.
pub fn build_server_config(certificates: &[Certificate]) -> anyhow::Result<Arc<ServerConfig>> {
    let certified_keys = certificates.iter().map(load_certificate).collect::<Result<_, _>>()?;
    let mut config = ServerConfig::builder_with_provider(CRYPTO_PROVIDER.clone())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(SniResolver { certified_keys }));
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
    config.ticketer = rustls::crypto::aws_lc_rs::Ticketer::new()?;
    Ok(Arc::new(config))
}

fn load_certificate(Certificate { cert, key }: &Certificate) -> anyhow::Result<Arc<CertifiedKey>> {
    let chain = CertificateDer::pem_slice_iter(read_pem_file(cert)?.as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .with_context(|| format!("{} is not PEM", cert.display()))?;
    ensure!(!chain.is_empty(), "{} contains no PEM certificate", cert.display());
    let private_key = PrivateKeyDer::from_pem_slice(read_pem_file(key)?.as_bytes())
        .with_context(|| format!("{} contains no unencrypted PEM private key", key.display()))?;
    let certified_key = CertifiedKey::from_der(chain, private_key, &CRYPTO_PROVIDER)
        .with_context(|| format!("cannot use {} with {}", key.display(), cert.display()))?;
    Ok(Arc::new(certified_key))
}

/// Reads the file at `path`, without its byte order mark.
fn read_pem_file(path: &Path) -> anyhow::Result<String> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Selects the first certificate that lists the server name, then the first whose wildcard matches
/// it, then the first of all.
#[derive(Debug)]
struct SniResolver {
    certified_keys: Vec<Arc<CertifiedKey>>,
}

impl SniResolver {
    fn find_certificate(&self, name: &str) -> Option<&Arc<CertifiedKey>> {
        let server_name = ServerName::try_from(name).ok()?;
        let mut wildcard_match = None;
        for certified_key in &self.certified_keys {
            let Some(Ok(certificate)) = certified_key.cert.first().map(EndEntityCert::try_from)
            else {
                continue;
            };
            if certificate.valid_dns_names().any(|listed| listed.eq_ignore_ascii_case(name)) {
                return Some(certified_key);
            }
            if certificate.verify_is_valid_for_subject_name(&server_name).is_ok() {
                wildcard_match.get_or_insert(certified_key);
            }
        }
        wildcard_match
    }
}

impl ResolvesServerCert for SniResolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let matching = hello.server_name().and_then(|name| self.find_certificate(name));
        matching.or(self.certified_keys.first()).cloned()
    }
}
