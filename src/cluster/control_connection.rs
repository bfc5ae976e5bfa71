//! The connection on which the gateway makes its own calls. No client's bytes ever travel on it.
//!
//! It uses HTTP/1.1, because the apiserver keeps such a connection open after an anonymous call, and closes it as soon
//! as it begins to shut down.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;
use tokio::task::JoinSet;

use super::backend::Backend;
use super::dial::{DialError, open_tls};
use crate::auth::{CheckError, ProbeConnection};
use crate::telemetry::GaugeGuard;

pub struct ControlConnection {
    sender: SendRequest<Full<Bytes>>,
    driver: JoinSet<()>,
    host: Option<HeaderValue>,
    /// The serving certificate that the backend presented.
    pub certificate: Option<CertificateDer<'static>>,
}

impl ControlConnection {
    /// `connect_timeout` covers only the TCP connect. The caller must set a deadline for the handshake.
    pub async fn open(
        backend: &Backend,
        tls: Arc<ClientConfig>,
        connect_timeout: Duration,
    ) -> Result<Self, DialError> {
        let stream = open_tls(backend, tls, connect_timeout).await?;
        let certificate = stream.get_ref().1.peer_certificates().and_then(|chain| chain.first().cloned());
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await.map_err(broken)?;
        let (mut driver, counted) = (JoinSet::new(), GaugeGuard::new(&backend.metrics.connections));
        driver.spawn_local(async move {
            // The error can be ignored here, because `call` reports the failure too.
            let _ = connection.await;
            drop(counted);
        });
        Ok(Self { sender, driver, host: HeaderValue::from_str(&backend.name).ok(), certificate })
    }

    pub async fn call(
        &mut self,
        request: Request<()>,
        body: impl Into<Bytes>,
    ) -> Result<Response<Bytes>, DialError> {
        self.sender.ready().await.map_err(broken)?;
        let (head, body) = self
            .sender
            .send_request(request.map(|()| Full::new(body.into())))
            .await
            .map_err(broken)?
            .into_parts();
        let body = Limited::new(body, MAX_BODY).collect().await.map_err(broken)?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }

    /// Sends a watch, and returns at its first event or its end. The error is the status of a refusal, if there was one.
    pub async fn until_event(mut self, request: Request<()>) -> Result<(), Option<StatusCode>> {
        self.sender.ready().await.map_err(|_| None)?;
        let response = self.sender.send_request(request.map(|()| Full::default())).await.map_err(|_| None)?;
        if !response.status().is_success() {
            return Err(Some(response.status()));
        }
        response.into_body().frame().await;
        Ok(())
    }

    pub async fn closed(&mut self) {
        self.driver.join_next().await;
    }

    pub fn request(backend: &Backend, method: Method, target: Uri) -> Request<()> {
        let mut request = Request::new(());
        (*request.method_mut(), *request.uri_mut()) = (method, target);
        let headers = request.headers_mut();
        headers.extend(HeaderValue::from_str(&backend.name).map(|host| (header::HOST, host)));
        headers.insert(header::USER_AGENT, HeaderValue::from_static(crate::USER_AGENT));
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        request
    }
}

impl ProbeConnection for ControlConnection {
    async fn send(
        mut self,
        mut request: Request<()>,
        body: &'static str,
    ) -> Result<(Self, Response<Bytes>), CheckError> {
        request.headers_mut().extend(self.host.clone().map(|host| (header::HOST, host)));
        match self.call(request, body).await {
            Ok(response) => Ok((self, response)),
            Err(error) => Err(CheckError::Unanswered(error.to_string())),
        }
    }
}

fn broken(error: impl std::fmt::Display) -> DialError {
    DialError::Broken(error.to_string())
}

/// The largest answer is a list of the gateways' ConfigMaps, each of which holds up to 1 MiB.
const MAX_BODY: usize = 32 << 20;
