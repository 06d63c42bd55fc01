//! The TLS client configuration, and verification of an upstream's certificate.

use std::io;
use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::config::Protocol;
use crate::runtime::CoalescingStream;
use crate::runtime::crypto::CRYPTO_PROVIDER;

/// Trusts the system's certificates, or those in `SSL_CERT_FILE`.
static VERIFIER: LazyLock<Arc<UpstreamVerifier>> = LazyLock::new(|| {
    Arc::new(UpstreamVerifier::new(rustls_native_certs::load_native_certs().certs))
});
static HTTP1_CONNECTOR: LazyLock<TlsConnector> = LazyLock::new(|| build_connector("http/1.1"));
static HTTP2_CONNECTOR: LazyLock<TlsConnector> = LazyLock::new(|| build_connector("h2"));

/// Performs a TLS handshake on `stream` that verifies `host` and offers `protocol` by ALPN.
pub async fn connect_tls(
    stream: CoalescingStream,
    host: &str,
    protocol: Protocol,
) -> io::Result<TlsStream<CoalescingStream>> {
    let server_name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    let connector = match protocol {
        Protocol::Http1 => &*HTTP1_CONNECTOR,
        Protocol::Http2 => &*HTTP2_CONNECTOR,
    };
    connector.connect(server_name, stream).await
}

fn build_connector(alpn_protocol: &str) -> TlsConnector {
    let mut config = ClientConfig::builder_with_provider(CRYPTO_PROVIDER.clone())
        .with_safe_default_protocol_versions()
        .expect("the default crypto provider supports the default TLS versions")
        .dangerous()
        .with_custom_certificate_verifier(VERIFIER.clone())
        .with_no_client_auth();
    config.alpn_protocols = vec![alpn_protocol.into()];
    Arc::new(config).into()
}

/// WebPKI verification, with two exceptions for a certificate that is byte for byte one of the
/// trusted ones. `openssl req -x509` produces such certificates, and curl accepts them:
///
/// - It may have `CA:TRUE`.
/// - If it has no DNS name in `subjectAltName`, its common name is matched.
#[derive(Debug)]
struct UpstreamVerifier {
    roots: RootCertStore,
    trusted_certificates: Vec<CertificateDer<'static>>,
}

impl UpstreamVerifier {
    fn new(trusted_certificates: Vec<CertificateDer<'static>>) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted_certificates.iter().cloned());
        Self { roots, trusted_certificates }
    }
}

impl ServerCertVerifier for UpstreamVerifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let certificate = ParsedCertificate::try_from(end_entity)?;
        let is_trusted = self.trusted_certificates.iter().any(|trusted| trusted == end_entity);
        let algorithms = CRYPTO_PROVIDER.signature_verification_algorithms.all;
        // webpki checks the validity period before the basic constraints, so an expired CA
        // certificate fails with a different error.
        if let Err(error) = verify_server_cert_signed_by_trust_anchor(
            &certificate,
            &self.roots,
            intermediates,
            now,
            algorithms,
        ) && !(is_trusted && is_ca_used_as_end_entity(&error))
        {
            return Err(error);
        }
        if let Err(error) = verify_server_name(&certificate, server_name)
            && !(is_trusted && matches_common_name(end_entity, server_name))
        {
            return Err(error);
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &CRYPTO_PROVIDER.signature_verification_algorithms;
        verify_tls12_signature(message, certificate, signature, algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &CRYPTO_PROVIDER.signature_verification_algorithms;
        verify_tls13_signature(message, certificate, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        CRYPTO_PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}

fn is_ca_used_as_end_entity(error: &rustls::Error) -> bool {
    let rustls::Error::InvalidCertificate(CertificateError::Other(rustls::OtherError(cause))) =
        error
    else {
        return false;
    };
    matches!(cause.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
}

/// Whether `certificate` has no DNS name, and has a common name equal to `server_name`.
fn matches_common_name(certificate: &CertificateDer<'_>, server_name: &ServerName<'_>) -> bool {
    /// The DER encoding of the object identifier 2.5.4.3.
    const COMMON_NAME_OID: &[u8] = &[0x06, 0x03, 0x55, 0x04, 0x03];

    let Ok(certificate) = webpki::EndEntityCert::try_from(certificate) else { return false };
    if certificate.valid_dns_names().next().is_some() {
        return false;
    }
    // The certificate is trusted, so a search can replace a parser: no attribute imitates another.
    let subject = certificate.subject();
    memchr::memmem::find_iter(subject, COMMON_NAME_OID).any(|offset| {
        // A common name has at most 64 characters, so its length is encoded in one byte.
        let [_tag, length, content @ ..] = &subject[offset + COMMON_NAME_OID.len()..] else {
            return false;
        };
        let common_name = content.get(..usize::from(*length));
        common_name.is_some_and(|name| name.eq_ignore_ascii_case(server_name.to_str().as_bytes()))
    })
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, KeyPair};

    use super::*;

    /// A self-signed certificate with `CA:TRUE` and the common name `common.test`.
    fn build_certificate(dns_names: &[&str], expiry_year: i32) -> CertificateDer<'static> {
        let dns_names: Vec<_> = dns_names.iter().map(|name| name.to_string()).collect();
        let mut parameters = CertificateParams::new(dns_names).expect("valid DNS names");
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters.distinguished_name.push(DnType::CommonName, "Common.test");
        parameters.not_after = rcgen::date_time_ymd(expiry_year, 1, 1);
        let key = KeyPair::generate().expect("key");
        parameters.self_signed(&key).expect("certificate").into()
    }

    fn is_accepted(
        trusted: &CertificateDer<'static>,
        presented: &CertificateDer<'_>,
        host: &str,
    ) -> bool {
        let server_name = ServerName::try_from(host).expect("valid host");
        UpstreamVerifier::new(vec![trusted.clone()])
            .verify_server_cert(presented, &[], &server_name, &[], UnixTime::now())
            .is_ok()
    }

    #[test]
    fn trusted_ca_certificate_is_accepted_for_its_dns_names_only() {
        let certificate = build_certificate(&["app.test"], 4000);
        assert!(is_accepted(&certificate, &certificate, "app.test"));
        assert!(!is_accepted(&certificate, &certificate, "other.test"));
        assert!(!is_accepted(&certificate, &certificate, "common.test"));
    }

    #[test]
    fn common_name_is_matched_exactly_when_there_is_no_dns_name() {
        let certificate = build_certificate(&[], 4000);
        assert!(is_accepted(&certificate, &certificate, "common.test"));
        assert!(!is_accepted(&certificate, &certificate, "common"));
        assert!(!is_accepted(&certificate, &certificate, "common.test.other"));
    }

    #[test]
    fn other_certificate_with_the_same_names_is_rejected() {
        let [trusted, presented] = [(); 2].map(|()| build_certificate(&["app.test"], 4000));
        assert!(!is_accepted(&trusted, &presented, "app.test"));
    }

    #[test]
    fn expired_trusted_certificate_is_rejected() {
        let certificate = build_certificate(&["app.test"], 2001);
        assert!(!is_accepted(&certificate, &certificate, "app.test"));
    }
}
