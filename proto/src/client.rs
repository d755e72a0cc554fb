//! Calls to one of several schedulers, moving on to the next when one does not answer.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tideload_common::{location, telemetry};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tonic::{Code, Request, Response, Status};

use crate::MAX_MESSAGE_BYTES;
use crate::dispatch_client::DispatchClient;
use crate::scheduler_client::SchedulerClient;

/// How long a scheduler may leave a connection or a ping unanswered. This is what finds a frozen one.
const SILENCE: Duration = Duration::from_secs(2);

/// How long a scheduler that is alive may take to answer a call.
const PATIENCE: Duration = Duration::from_secs(30);

/// A connection that adds the bearer token, and the trace, to each call.
pub type Authorized = InterceptedService<Channel, Bearer>;

#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue);

impl Bearer {
    fn new(token: &str) -> Result<Self, ClientError> {
        let mut value: AsciiMetadataValue =
            format!("Bearer {token}").parse().map_err(|_| ClientError::Token)?;
        value.set_sensitive(true);
        Ok(Self(value))
    }
}

/// For a channel that cannot fail, and so needs no second.
pub fn scheduler_at(channel: Channel, token: &str) -> Result<SchedulerClient<Authorized>, ClientError> {
    Ok(SchedulerClient::with_interceptor(channel, Bearer::new(token)?)
        .max_decoding_message_size(MAX_MESSAGE_BYTES))
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.0.clone());
        if let Some(trace) =
            telemetry::current_trace().parse().ok().filter(|trace: &AsciiMetadataValue| !trace.is_empty())
        {
            request.metadata_mut().insert("traceparent", trace);
        }
        Ok(request)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("{0:?} is not a scheduler's URL, such as http://127.0.0.1:7433")]
    Url(String),
    #[error("a token holds only printable ASCII characters")]
    Token,
    #[error(
        "on its way to {0} the token would cross the network unencrypted\n  help: write https://, or set TIDELOAD_PLAINTEXT=true if the network is private or encrypts by itself"
    )]
    Plaintext(String),
    #[error("cannot use TLS: {0}")]
    Tls(String),
}

#[derive(Default)]
pub struct Security {
    /// In PEM. Without it, the system's certificates are trusted.
    pub authority: Option<Vec<u8>>,
    pub allows_plaintext: bool,
}

#[derive(Clone)]
pub struct Client {
    servers: Arc<[(String, Channel)]>,
    current: Arc<AtomicUsize>,
    bearer: Bearer,
}

impl Client {
    /// `urls` has commas between them. Connects on first use.
    pub fn new(urls: &str, token: &str, security: &Security) -> Result<Self, ClientError> {
        let server = |url: &str| {
            let url = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
            let endpoint =
                Endpoint::from_shared(url.clone()).map_err(|_| ClientError::Url(location::redact(&url)))?;
            let is_near =
                endpoint.uri().authority().is_some_and(|authority| location::is_loopback(authority.as_str()));
            let endpoint = match endpoint.uri().scheme_str() {
                Some("http") if is_near || security.allows_plaintext => endpoint,
                Some("http") => return Err(ClientError::Plaintext(location::redact(&url))),
                Some("https") => {
                    let tls = match &security.authority {
                        Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
                        None => ClientTlsConfig::new().with_native_roots(),
                    };
                    endpoint
                        .tls_config(tls)
                        .map_err(|error| ClientError::Tls(error.source().unwrap_or(&error).to_string()))?
                }
                _ => return Err(ClientError::Url(location::redact(&url))),
            };
            let endpoint = endpoint
                .connect_timeout(SILENCE)
                .timeout(PATIENCE)
                .http2_keep_alive_interval(SILENCE / 2)
                .keep_alive_timeout(SILENCE);
            Ok((url, endpoint.connect_lazy()))
        };
        Self::over(urls.split(',').map(str::trim).map(server).collect::<Result<_, _>>()?, token)
    }

    /// A client over named channels, of which there is at least one.
    pub fn over(servers: Vec<(String, Channel)>, token: &str) -> Result<Self, ClientError> {
        Ok(Self { servers: servers.into(), current: Arc::default(), bearer: Bearer::new(token)? })
    }

    pub async fn scheduler<T, F>(&self, call: impl Fn(SchedulerClient<Authorized>) -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        self.call(|channel| call(SchedulerClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)))
            .await
    }

    pub async fn dispatch<T, F>(&self, call: impl Fn(DispatchClient<Authorized>) -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        self.call(|channel| call(DispatchClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)))
            .await
    }

    /// Whether the call failed on its way, or at a scheduler that could not serve it then.
    pub fn is_passing(status: &Status) -> bool {
        status.source().is_some()
            || matches!(status.code(), Code::Unavailable | Code::Cancelled | Code::Unknown)
    }

    /// Tries each scheduler once, starting with the last that answered. UNAVAILABLE if none does.
    async fn call<T, F>(&self, call: impl Fn(Authorized) -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let first = self.current.load(Ordering::Relaxed);
        let mut failures = Vec::new();
        for n in (first..first + self.servers.len()).map(|n| n % self.servers.len()) {
            let (name, channel) = &self.servers[n];
            match call(InterceptedService::new(channel.clone(), self.bearer.clone())).await {
                Err(status) if Self::is_passing(&status) => {
                    let cause = std::iter::successors(status.source(), |&error| error.source()).last();
                    let cause = cause.map_or_else(|| status.message().to_owned(), ToString::to_string);
                    let help = if cause.contains("certificate") {
                        "\n  help: TIDELOAD_TLS_CA must name what its certificate is signed with; one that signs itself needs CA:FALSE"
                    } else {
                        ""
                    };
                    failures.push(format!("{name}: {cause}{help}"));
                }
                answer => {
                    if n != first {
                        self.current.store(n, Ordering::Relaxed);
                    }
                    return answer.map(Response::into_inner);
                }
            }
        }
        Err(Status::unavailable(format!("cannot reach a scheduler at {}", failures.join("; nor at "))))
    }
}
