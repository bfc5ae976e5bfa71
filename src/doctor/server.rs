//! The doctor's client for one apiserver.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, header};
use rustls::client::ResolvesClientCert;
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, SignatureScheme};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::auth::{IdentityHeaders, StripList, User};
use crate::cluster::{Backend, ControlConnection, DialError, PROBE_HEADER};
use crate::config::{BackendConfig, ClusterConfig};
use crate::kube::access_review::{self, Target};
use crate::kube::review;
use crate::telemetry::Metrics;
use crate::tls::Pki;

pub struct Server {
    pub backend: Backend,
    pub pki: Arc<Pki>,
    /// It is `None` in `tokens-only` mode, where every call is anonymous.
    identity_headers: Option<IdentityHeaders>,
    dial_timeout: Duration,
    /// The reason why this server cannot be queried, once a check has found one.
    pub unreadable: Option<&'static str>,
}

impl Server {
    pub fn new(backend: BackendConfig, config: &ClusterConfig, pki: &Arc<Pki>, metrics: &Metrics) -> Self {
        Self {
            backend: Backend::new(backend, metrics),
            pki: pki.clone(),
            identity_headers: pki
                .assertion_method
                .as_ref()
                .map(|method| IdentityHeaders::new(&config.identity, method, None, StripList::default())),
            dial_timeout: config.timeouts.dial,
            unreadable: None,
        }
    }

    pub fn name(&self) -> &str {
        &self.backend.name
    }

    pub fn front_proxy(&self) -> &Arc<ClientConfig> {
        &self.pki.front_proxy(&self.backend.config).http1
    }

    pub async fn open(&self, tls: &Arc<ClientConfig>) -> Result<ControlConnection, DialError> {
        let connection = timeout(
            self.dial_timeout,
            ControlConnection::open(&self.backend, tls.clone(), self.dial_timeout),
        )
        .await;
        connection.unwrap_or(Err(DialError::TimedOut))
    }

    /// Calls `/readyz` as the gateway's user, and again anonymously if the server answers 401 or 403.
    pub async fn readyz(&self) -> Result<Response<Bytes>, DialError> {
        let mut request = ControlConnection::request(&self.backend, Method::GET, Uri::from_static("/readyz"));
        request.headers_mut().insert(PROBE_HEADER, 1.into());
        let answer = self.call(self.front_proxy(), Some(User::gateway()), request.clone(), "").await?;
        match answer.status() {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                self.call(&self.pki.without_certificate.http1, None, request, "").await
            }
            _ => Ok(answer),
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, String> {
        self.as_admin(Method::GET, path, "*/*", "").await
    }

    pub async fn as_admin<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        accept: &'static str,
        body: &'static str,
    ) -> Result<T, String> {
        self.unreadable.map_or(Ok(()), Err)?;
        let mut request = ControlConnection::request(
            &self.backend,
            method,
            path.parse().map_err(|_| "the path is not valid")?,
        );
        request.headers_mut().insert(header::ACCEPT, HeaderValue::from_static(accept));
        let answer = self.call(self.front_proxy(), Some(User::gateway_as_admin()), request, body).await;
        let answer = answer.map_err(|error| error.to_string())?;
        // A caller that asks for an `Option` gets `None` for what does not exist.
        if let (StatusCode::NOT_FOUND, Ok(none)) = (answer.status(), serde_json::from_str("null")) {
            return Ok(none);
        } else if !answer.status().is_success() {
            return Err(format!("it answers {path} with status {}", answer.status().as_u16()));
        }
        serde_json::from_slice(answer.body())
            .map_err(|_| format!("its answer to {path} is not an apiserver's"))
    }

    /// Returns the user that the server authenticates the client certificate in `tls` as, or `None` for a
    /// 401. If `claim` is given, the request asserts that user in the front-proxy headers.
    pub async fn authenticated_user(
        &self,
        tls: &Arc<ClientConfig>,
        claim: Option<User>,
    ) -> Result<Option<String>, String> {
        let request = ControlConnection::request(&self.backend, Method::POST, Uri::from_static(review::PATH));
        let answer = self.call(tls, claim, request, review::BODY).await.map_err(|error| error.to_string())?;
        match (answer.status(), review::user_info(answer.body())) {
            (StatusCode::UNAUTHORIZED, _) => Ok(None),
            (_, Some(user)) => Ok(Some(user.username)),
            (status, None) => Err(format!("it answers a SelfSubjectReview with status {}", status.as_u16())),
        }
    }

    /// Returns the status of a SubjectAccessReview that the gateway's user makes about itself.
    pub async fn review_access(&self) -> Result<StatusCode, DialError> {
        let request =
            ControlConnection::request(&self.backend, Method::POST, Uri::from_static(access_review::PATH));
        let body = Target::user(User::GATEWAY_NAME).review(&User::gateway().reviewee());
        Ok(self.call(self.front_proxy(), Some(User::reviewer()), request, body).await?.status())
    }

    /// Returns the sorted subjects of the CAs that the server names when it asks for a client certificate in
    /// a handshake.
    pub async fn acceptable_issuers(&self) -> Result<Vec<String>, String> {
        let recorder = Arc::new(IssuerRecorder::default());
        let mut tls = ClientConfig::clone(&self.pki.without_certificate.http1);
        tls.client_auth_cert_resolver = recorder.clone();
        self.open(&Arc::new(tls)).await.map_err(|error| error.to_string())?;
        let mut issuers = recorder.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
        issuers.sort();
        Ok(issuers)
    }

    async fn call(
        &self,
        tls: &Arc<ClientConfig>,
        user: Option<User>,
        request: Request<()>,
        body: impl Into<Bytes>,
    ) -> Result<Response<Bytes>, DialError> {
        let request = match user.zip(self.identity_headers.as_ref()) {
            Some((user, headers)) => headers.assert(&user, request).into_request(),
            None => request,
        };
        timeout(TIMEOUT, self.open(tls).await?.call(request, body)).await.unwrap_or(Err(DialError::TimedOut))
    }
}

/// Returns the first successful answer of any server. It suits objects that are stored in the cluster, which
/// are the same on every server.
pub async fn first_answer<T: DeserializeOwned>(servers: &[Server], path: &str) -> Result<T, String> {
    let mut last = Err("no apiserver can be read".into());
    for server in servers.iter().filter(|server| server.unreadable.is_none()) {
        last = server.get(path).await.map_err(|why| format!("{}: {why}", server.name()));
        if last.is_ok() {
            break;
        }
    }
    last
}

#[derive(Debug, Default)]
struct IssuerRecorder(Mutex<Vec<String>>);

impl ResolvesClientCert for IssuerRecorder {
    fn resolve(&self, issuers: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        use x509_parser::prelude::{FromDer, X509Name};
        let names = issuers.iter().filter_map(|der| Some(X509Name::from_der(der).ok()?.1.to_string()));
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = names.collect();
        None
    }

    fn has_certs(&self) -> bool {
        false
    }
}

/// `/readyz` takes up to 5 s to fail when etcd is out of reach.
const TIMEOUT: Duration = Duration::from_secs(8);
