//! TLS on the one port, for clients of HTTP/2 and of HTTP/1.1.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};
use tokio_rustls::server::TlsStream;

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
const MOST_HANDSHAKES: usize = 4096;

#[derive(Clone)]
pub struct Tls(TlsAcceptor);

impl Tls {
    /// From files in PEM: a certificate with its chain, and its key.
    pub fn read(certificate: &Path, key: &Path) -> Result<Self, String> {
        let unreadable = |path: &Path, error| format!("cannot read {}: {error}", path.display());
        let chain = CertificateDer::pem_file_iter(certificate)
            .and_then(Iterator::collect)
            .map_err(|error| unreadable(certificate, error))?;
        let key = PrivateKeyDer::from_pem_file(key).map_err(|error| unreadable(key, error))?;
        let builder = ServerConfig::builder_with_provider(crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions();
        let config = builder.and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
        let mut config = config.map_err(|error| format!("cannot use {}: {error}", certificate.display()))?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Self(Arc::new(config).into()))
    }

    /// The connections whose handshake succeeds.
    pub(crate) fn accept(
        self,
        incoming: impl Stream<Item = io::Result<TcpStream>>,
    ) -> impl Stream<Item = io::Result<TlsStream<TcpStream>>> {
        let shake = move |stream: io::Result<TcpStream>| {
            let acceptor = self.0.clone();
            async move { tokio::time::timeout(HANDSHAKE_TIME, acceptor.accept(stream?)).await? }
        };
        incoming
            .map(shake)
            .buffer_unordered(MOST_HANDSHAKES)
            .filter(|shaken| std::future::ready(shaken.is_ok()))
    }
}
