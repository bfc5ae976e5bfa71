//! The connection on which the gateway makes its own calls. No client's bytes ever travel on it.
//!
//! It uses HTTP/1.1, because the apiserver keeps such a connection open after an anonymous call, and closes it as soon
//! as it begins to shut down.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;
use tokio::io::AsyncReadExt;

use super::backend::Backend;
use super::dial::{BackendStream, DialError, open_tls};
use crate::auth::{CheckError, ProbeConnection};
use crate::telemetry::GaugeGuard;

pub struct ControlConnection {
    /// It is `None` once the connection has closed, or a call on it has failed or been cancelled.
    open: Option<Box<Open>>,
    host: Option<HeaderValue>,
    /// The serving certificate that the backend presented.
    pub certificate: Option<CertificateDer<'static>>,
}

struct Open {
    stream: BackendStream,
    _counted: GaugeGuard,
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
        let open = Box::new(Open { stream, _counted: GaugeGuard::new(&backend.metrics.connections) });
        Ok(Self { open: Some(open), host: HeaderValue::from_str(&backend.name).ok(), certificate })
    }

    pub async fn call(
        &mut self,
        request: Request<()>,
        body: impl Into<Bytes>,
    ) -> Result<Response<Bytes>, DialError> {
        let read = async |response: Response<Incoming>| {
            let (head, body) = response.into_parts();
            let body = Limited::new(body, MAX_BODY).collect().await.map_err(broken)?;
            Ok(Response::from_parts(head, body.to_bytes()))
        };
        let mut open = self.open.take().ok_or_else(|| broken("it has been closed"))?;
        let response = open.exchange(request.map(|()| Full::new(body.into())), read).await?;
        let is_last = response.headers().get(header::CONNECTION).is_some_and(|option| option == "close");
        self.open = (!is_last).then_some(open);
        Ok(response)
    }

    /// Sends a watch, and returns at its first event or its end. The error is the status of a refusal, if there was one.
    pub async fn until_event(self, request: Request<()>) -> Result<(), Option<StatusCode>> {
        let read = async |mut response: Response<Incoming>| {
            if response.status().is_success() {
                response.body_mut().frame().await;
            }
            Ok(response.status())
        };
        let status = self.open.ok_or(None)?.exchange(request.map(|()| Full::default()), read).await;
        match status.map_err(|_| None)? {
            status if status.is_success() => Ok(()),
            status => Err(Some(status)),
        }
    }

    pub async fn closed(&mut self) {
        if let Some(open) = &mut self.open {
            // A backend has nothing else to send between two calls.
            let _ = open.stream.read(&mut [0]).await;
        }
        self.open = None;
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

impl Open {
    /// hyper has the stream only during a call. Its buffers take 32 KiB, and a gateway with many clusters has thousands of
    /// these connections.
    async fn exchange<T>(
        &mut self,
        request: Request<Full<Bytes>>,
        read: impl AsyncFnOnce(Response<Incoming>) -> Result<T, DialError>,
    ) -> Result<T, DialError> {
        let (mut sender, connection) =
            http1::handshake(TokioIo::new(&mut self.stream)).await.map_err(broken)?;
        let mut answer = pin!(async { read(sender.send_request(request).await.map_err(broken)?).await });
        tokio::select! {
            biased;
            answer = &mut answer => answer,
            // The answer reports a failure of the connection too.
            _ = connection => answer.await,
        }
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
