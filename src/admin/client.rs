//! The client with which the commands call a running gateway's admin listener.

use std::error::Error;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::net::TcpSocket;

use super::access::CSRF_HEADER;
use super::report::{BlockRequest, Status, Top};
use crate::callers::report::CallerQuery;
use crate::config::{ClusterName, Endpoint};
use crate::overrides::{Orders, Unblock};
use crate::policy::BlockSpec;
use crate::text::{clip, printable};

pub struct AdminClient {
    address: SocketAddr,
    /// The cluster that every call is about.
    cluster: Option<ClusterName>,
}

/// Which gateways a command is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Local,
    All,
}

impl AdminClient {
    pub fn new(address: SocketAddr) -> Self {
        Self { address, cluster: None }
    }

    pub fn for_cluster(&self, cluster: Option<ClusterName>) -> Self {
        Self { address: self.address, cluster }
    }

    pub async fn status(&self, scope: Scope) -> Result<Status, String> {
        self.parse(&self.call(Method::GET, &format!("/status?{scope}"), String::new()).await?)
    }

    pub async fn top(&self, query: &CallerQuery, scope: Scope) -> Result<Top, String> {
        let CallerQuery { seconds, fold_nodes, user, sort, limit, detailed } = query;
        let user = user.as_ref().map(|user| format!("&user={}", encoded(user))).unwrap_or_default();
        let target = format!(
            "/callers?{scope}&seconds={seconds}&foldNodes={fold_nodes}&sort={sort:?}&limit={limit}&detailed={detailed}{user}"
        );
        self.parse(&self.call(Method::GET, &target, String::new()).await?)
    }

    pub async fn orders(&self) -> Result<Orders, String> {
        Orders::parse(&self.call(Method::GET, "/overrides", String::new()).await?)
    }

    pub async fn drain(&self, backend: &Endpoint, force: bool, scope: Scope) -> Result<(), String> {
        let target = format!("/drain?backend={}&force={force}&{scope}", encoded(backend));
        self.call(Method::POST, &target, String::new()).await.map(drop)
    }

    pub async fn undrain(&self, backend: &Endpoint, scope: Scope) -> Result<(), String> {
        self.call(Method::POST, &format!("/undrain?backend={}&{scope}", encoded(backend)), String::new())
            .await
            .map(drop)
    }

    pub async fn block(&self, request: &BlockRequest) -> Result<(), String> {
        self.call(Method::POST, "/block", json!(request).to_string()).await.map(drop)
    }

    /// Returns the blocks that have been lifted.
    pub async fn unblock(&self, which: &Unblock) -> Result<Vec<BlockSpec>, String> {
        self.parse(&self.call(Method::POST, "/unblock", json!(which).to_string()).await?)
    }

    fn parse<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T, String> {
        serde_json::from_slice(body)
            .map_err(|_| format!("{} is not an evenkeel's admin listener", self.address))
    }

    async fn call(&self, method: Method, target: &str, body: String) -> Result<Bytes, String> {
        let separator = if target.contains('?') { '&' } else { '?' };
        let target =
            self.cluster.as_ref().map_or(target.into(), |name| format!("{target}{separator}cluster={name}"));
        let answer = tokio::time::timeout(TIMEOUT, self.exchange(method, &target, body)).await;
        let answer = answer.unwrap_or(Err("it does not answer".into())).map_err(|error| {
            format!(
                "cannot ask the gateway at {}: {error}; if it is running, name its admin listener with \
                 --admin-listen or --config",
                self.address
            )
        })?;
        match answer.status().is_success() {
            true => Ok(answer.into_body()),
            false if answer.body().starts_with(b"try /,") => {
                Err("the running gateway is older than this command; run `evenkeel upgrade`".into())
            }
            false => Err(printable(clip(String::from_utf8_lossy(answer.body()).trim(), 2048))),
        }
    }

    async fn exchange(
        &self,
        method: Method,
        target: &str,
        body: String,
    ) -> Result<Response<Bytes>, Box<dyn Error>> {
        let (socket, loopback): (_, IpAddr) = match self.address {
            SocketAddr::V4(_) => (TcpSocket::new_v4()?, Ipv4Addr::LOCALHOST.into()),
            SocketAddr::V6(_) => (TcpSocket::new_v6()?, Ipv6Addr::LOCALHOST.into()),
        };
        let ip = if self.address.ip().is_unspecified() { loopback } else { self.address.ip() };
        // The listener treats only a loopback source as local, even if it listens on another address of this host.
        if crate::setup::host::is_this_host(ip) {
            socket.bind((loopback, 0).into())?;
        }
        let stream = TokioIo::new(socket.connect((ip, self.address.port()).into()).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        // The task ends when the sender is dropped.
        tokio::task::spawn_local(connection);
        let request =
            Request::builder().method(method).uri(target).header(header::HOST, self.address.to_string());
        let request = request.header(CSRF_HEADER, 1).body(Full::new(Bytes::from(body)))?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = Limited::new(body, MAX_BODY).collect().await.map_err(|error| error.to_string())?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::All { "scope=all" } else { "scope=local" })
    }
}

fn encoded(text: impl fmt::Display) -> String {
    utf8_percent_encode(&text.to_string(), NON_ALPHANUMERIC).to_string()
}

const MAX_BODY: usize = 32 << 20;
const TIMEOUT: Duration = Duration::from_secs(10);
