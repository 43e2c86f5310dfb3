//! TLS settings from PEM files. There is no way to turn verification off.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::crypto::CryptoProvider;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsConnector;

/// How the gate verifies MySQL servers.
#[derive(Clone)]
pub struct ClientTls {
    pub connector: TlsConnector,
    pub ca: PathBuf,
    /// The name that certificates must carry, when it is not the tablet's host.
    pub server_name: Option<String>,
}

#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds with only a C compiler"
)]
pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    let certificates: Vec<_> =
        read.with_context(|| format!("cannot read certificates from {}", path.display()))?;
    ensure!(!certificates.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(certificates)
}

/// `protocols` are those of ALPN.
pub fn server(certificate: &Path, key: &Path, protocols: &[&str]) -> Result<Arc<ServerConfig>> {
    let key = PrivateKeyDer::from_pem_file(key)
        .with_context(|| format!("cannot read a private key from {}", key.display()))?;
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates(certificate)?, key);
    let mut config = config.context("the TLS certificate and key do not fit")?;
    config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().into()).collect();
    Ok(config.into())
}

impl ClientTls {
    pub fn new(ca: PathBuf, server_name: Option<String>) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        for certificate in certificates(&ca)? {
            roots
                .add(certificate)
                .with_context(|| format!("bad certificate in {}", ca.display()))?;
        }
        let config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Self { connector: Arc::new(config).into(), ca, server_name })
    }
}
