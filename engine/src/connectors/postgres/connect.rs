//! From a URL to connection settings, with `sslmode` and `sslrootcert` as libpq means them.

use std::sync::Arc;
use std::time::Duration;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tideload_common::location::redact;
use tokio_postgres::Config;
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::error::{Error, Result};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Settings {
    pub config: Config,
    pub tls: MakeRustlsConnect,
    /// The URL without credentials.
    pub server: String,
}

impl Settings {
    pub fn parse(url: &str) -> Result<Self> {
        let server = redact(url);
        let wrong = |problem: &str| Error::definition(format!("the URL of {server} {problem}"));
        let (address, query) =
            url.split_at(url.rfind('?').filter(|&at| url[at..].contains('=')).unwrap_or(url.len()));
        let (mut mode, mut root, mut others) = ("prefer", None, Vec::new());
        for parameter in query.trim_start_matches('?').split('&').filter(|parameter| !parameter.is_empty()) {
            match parameter.split_once('=') {
                Some(("sslmode", value)) => mode = value,
                Some(("sslrootcert", _)) => {
                    root = url::form_urlencoded::parse(parameter.as_bytes()).next().map(|(_, path)| path)
                }
                _ => others.push(parameter),
            }
        }
        // A stray `@` would make part of the password the host, and the parser's errors quote the URL.
        let parsed = format!("{address}?{}", others.join("&"))
            .parse::<Config>()
            .ok()
            .filter(|_| address.matches('@').count() <= 1);
        let mut config = parsed.ok_or_else(|| {
            wrong("is not valid")
                .help("check its port and parameters; write the password as ${NAME}, or percent-encode it")
        })?;
        config.ssl_mode(match mode {
            "disable" => SslMode::Disable,
            "allow" | "prefer" => SslMode::Prefer,
            "require" | "verify-ca" | "verify-full" => SslMode::Require,
            _ => {
                return Err(wrong("has an unknown sslmode")
                    .help("choose from disable, prefer, require, verify-ca, verify-full"));
            }
        });
        if config.get_hosts().is_empty() && config.get_hostaddrs().is_empty() {
            return Err(wrong("names no host")
                .help("write postgres://user@host/database, or ?host=FOLDER for a socket"));
        }
        // Finds a server that went away without a word, which by default takes two hours.
        config
            .keepalives_idle(config.get_keepalives_idle().min(Duration::from_secs(30)))
            .keepalives_interval(Duration::from_secs(10));
        let verifies = mode.starts_with("verify") || root.is_some();
        let roots = verifies.then(|| roots(root.as_deref())).transpose()?;
        Ok(Self { config, tls: tls(roots, mode == "verify-full").map_err(Error::internal)?, server })
    }
}

fn roots(file: Option<&str>) -> Result<RootCertStore> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(match file {
        None | Some("system") => rustls_native_certs::load_native_certs().certs,
        Some(file) => CertificateDer::pem_file_iter(file).into_iter().flatten().flatten().collect(),
    });
    if store.is_empty() {
        return Err(Error::definition(format!(
            "no certificate can be read from sslrootcert={}",
            file.unwrap_or("system")
        )));
    }
    Ok(store)
}

fn tls(
    roots: Option<RootCertStore>,
    checks_name: bool,
) -> Result<MakeRustlsConnect, Box<dyn std::error::Error>> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let chain = roots
        .map(|roots| WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build())
        .transpose()?;
    let verifier = Verifier { chain, checks_name, algorithms: provider.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    Ok(MakeRustlsConnect::new(
        builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)).with_no_client_auth(),
    ))
}

/// Checks as much of the server's certificate as `sslmode` asks for.
#[derive(Debug)]
struct Verifier {
    chain: Option<Arc<WebPkiServerVerifier>>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        match self
            .chain
            .as_ref()
            .map(|chain| chain.verify_server_cert(certificate, intermediates, name, ocsp, now))
        {
            None => Ok(ServerCertVerified::assertion()),
            Some(Err(rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })))
                if !self.checks_name =>
            {
                Ok(ServerCertVerified::assertion())
            }
            Some(verdict) => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
