//! The client with which `status`, `drain` and `undrain` call a running gateway's admin listener.

use std::error::Error;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response, header};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::net::TcpSocket;

use super::access::CSRF_HEADER;
use super::report::Status;
use crate::config::Endpoint;
use crate::text::{clip, printable};

/// A client for the admin listener at this address.
pub struct AdminClient(pub SocketAddr);

impl AdminClient {
    pub async fn status(&self) -> Result<Status, String> {
        let body = self.call(Method::GET, "/status").await?;
        serde_json::from_slice(&body).map_err(|_| format!("{} is not an evenkeel's admin listener", self.0))
    }

    pub async fn drain(&self, backend: &Endpoint, force: bool) -> Result<(), String> {
        self.call(Method::POST, &format!("/drain?{}&force={force}", query(backend))).await.map(drop)
    }

    pub async fn undrain(&self, backend: &Endpoint) -> Result<(), String> {
        self.call(Method::POST, &format!("/undrain?{}", query(backend))).await.map(drop)
    }

    async fn call(&self, method: Method, target: &str) -> Result<Bytes, String> {
        let answer = tokio::time::timeout(TIMEOUT, self.exchange(method, target)).await;
        let answer = answer.unwrap_or(Err("it does not answer".into())).map_err(|error| {
            format!(
                "cannot ask the gateway at {}: {error}; if it is running, name its admin listener with \
                 --admin-listen or --config",
                self.0
            )
        })?;
        match answer.status().is_success() {
            true => Ok(answer.into_body()),
            false => Err(printable(clip(String::from_utf8_lossy(answer.body()).trim(), 2048))),
        }
    }

    async fn exchange(&self, method: Method, target: &str) -> Result<Response<Bytes>, Box<dyn Error>> {
        let (socket, loopback): (_, IpAddr) = match self.0 {
            SocketAddr::V4(_) => (TcpSocket::new_v4()?, Ipv4Addr::LOCALHOST.into()),
            SocketAddr::V6(_) => (TcpSocket::new_v6()?, Ipv6Addr::LOCALHOST.into()),
        };
        let ip = if self.0.ip().is_unspecified() { loopback } else { self.0.ip() };
        // The listener treats only a loopback source as local, even if it listens on another address of this host.
        if crate::setup::host::is_this_host(ip) {
            socket.bind((loopback, 0).into())?;
        }
        let stream = TokioIo::new(socket.connect((ip, self.0.port()).into()).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        // The task ends when the sender is dropped.
        tokio::task::spawn_local(connection);
        let request = Request::builder().method(method).uri(target).header(header::HOST, self.0.to_string());
        let request = request.header(CSRF_HEADER, 1).body(Empty::<Bytes>::new())?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = Limited::new(body, 1 << 20).collect().await.map_err(|error| error.to_string())?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }
}

fn query(backend: &Endpoint) -> String {
    format!("backend={}", utf8_percent_encode(&backend.to_string(), NON_ALPHANUMERIC))
}

const TIMEOUT: Duration = Duration::from_secs(10);
