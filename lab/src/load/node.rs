//! A client with a node's certificate and one HTTP/2 connection. It panics if it receives a wrong byte.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use h2::RecvStream;
use h2::client::SendRequest;
use http::{HeaderValue, Method, Request, Response};
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{cipher_suite, kx_group};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpSocket;
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;

use super::objects::{Encoding, LIST_BLOCK, OBJECT, next_version};
use crate::pki::{Credential, Pki, provider};

/// The identities of `node-0`, `node-1` and so on.
#[derive(Clone)]
pub struct Nodes(Arc<[Arc<ClientConfig>]>);

/// One node's connection. Clones share it, and it is closed when the last clone is dropped.
#[derive(Clone)]
pub struct Node {
    sender: SendRequest<Bytes>,
    address: SocketAddr,
    index: usize,
    agent: HeaderValue,
    _driver: Arc<JoinSet<Result<(), h2::Error>>>,
}

/// A watch that has an event every `period` milliseconds.
pub struct Subscription {
    body: RecvStream,
    unread: Vec<u8>,
    encoding: Encoding,
    /// The resource version of the last event.
    pub version: u64,
    period: u64,
    phase: u64,
}

impl Nodes {
    pub fn new(pki: &Pki, count: usize) -> Self {
        let user = |index| pki.user(&format!("system:node:node-{index}"), &["system:nodes"]);
        Self::of(pki, (0..count).map(user))
    }

    /// Makes a node for each credential. The nodes offer one cipher and one key exchange, and resume no
    /// session, so that every server does the same work.
    pub fn of(pki: &Pki, credentials: impl Iterator<Item = Credential>) -> Self {
        let (cipher_suites, kx_groups) =
            (vec![cipher_suite::TLS13_AES_128_GCM_SHA256], vec![kx_group::X25519]);
        let provider = Arc::new(CryptoProvider { cipher_suites, kx_groups, ..(*provider()).clone() });
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(pki.ca.chain.clone());
        let builder =
            ClientConfig::builder_with_provider(provider).with_protocol_versions(&[&rustls::version::TLS13]);
        let builder = builder.unwrap().with_root_certificates(roots);
        let config = |credential: Credential| {
            let mut config = builder.clone().with_client_cert_resolver(credential.resolver());
            (config.alpn_protocols, config.resumption) = (vec![b"h2".to_vec()], Resumption::disabled());
            Arc::new(config)
        };
        Self(credentials.map(config).collect())
    }

    pub async fn connect(&self, index: usize, address: SocketAddr) -> Node {
        self.connect_within(crate::TIMEOUT, index, address).await.unwrap()
    }

    /// As in client-go, `limit` is for the TLS handshake alone. Each node has a loopback address of its own, so that
    /// thousands of them do not run out of ports.
    pub async fn connect_within(
        &self,
        limit: Duration,
        index: usize,
        address: SocketAddr,
    ) -> io::Result<Node> {
        let socket = TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::from_bits(0x7f01_0001 + index as u32), 0).into())?;
        let socket = socket.connect(address).await?;
        socket.set_nodelay(true)?;
        let handshake = TlsConnector::from(self.0[index].clone()).connect(address.ip().into(), socket);
        let (start, stream) = (Instant::now(), tokio::time::timeout(limit, handshake).await??);
        // On a busy thread, the handshake can be polled before the timer that has already run out.
        if start.elapsed() > limit {
            return Err(io::ErrorKind::TimedOut.into());
        }
        // These are the window sizes of Go's HTTP/2 client.
        let mut builder = h2::client::Builder::new();
        builder.initial_window_size(4 << 20).initial_connection_window_size(1 << 30).enable_push(false);
        let (sender, driver) =
            builder.max_local_error_reset_streams(None).handshake(stream).await.map_err(io::Error::other)?;
        let agent = format!("kubelet/v1.34.3 (linux/amd64) node-{index}").try_into().unwrap();
        Ok(Node { sender, address, index, agent, _driver: Arc::new(JoinSet::from_iter([driver])) })
    }
}

impl Node {
    pub async fn get(&self) {
        let body = self
            .call(Method::GET, &format!("/api/v1/nodes/node-{}?timeout=10s", self.index), Encoding::Json)
            .await;
        assert_eq!(read_objects(body).await, OBJECT.len());
    }

    /// Writes the node's Lease, and panics if that fails. The stand-in checks the object and sends it back.
    pub async fn put(&self) {
        assert!(self.try_put().await, "the write got a 503");
    }

    /// Works like `put`, but returns false for a 503. That is the right answer if the backend died during the write.
    pub async fn try_put(&self) -> bool {
        let path = format!(
            "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/node-{}?timeout=10s",
            self.index
        );
        let response = self.send(Method::PUT, &path, Encoding::Json).await;
        if response.status() == 503 {
            return false;
        }
        assert_eq!(
            (response.status().as_u16(), read_objects(response.into_body()).await),
            (200, OBJECT.len())
        );
        true
    }

    pub async fn list(&self, size: usize) {
        let body = self.call(Method::GET, &format!("/api/v1/pods?size={size}"), Encoding::Json).await;
        assert_eq!(read_objects(body).await, size);
    }

    /// Returns the body of a GET without checking its bytes, for use with a real apiserver. The status has to be 200.
    pub async fn read(&self, target: &str) -> Vec<u8> {
        let (mut body, mut bytes) = (self.call(Method::GET, target, Encoding::Json).await, Vec::new());
        while let Some(data) = next_data(&mut body).await {
            bytes.extend_from_slice(&data);
        }
        bytes
    }

    /// Reads a real apiserver's watch-list in JSON up to the end of its initial events, and returns their number.
    pub async fn watch_list(&self, collection: &str) -> usize {
        let query =
            "watch=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
        let mut body = self.call(Method::GET, &format!("{collection}?{query}"), Encoding::Json).await;
        let (mut lines, mut unread) = (0, Vec::new());
        loop {
            unread.extend_from_slice(&next_data(&mut body).await.expect("the watch has ended"));
            while let Some(end) = memchr::memchr(b'\n', &unread) {
                if !unread.starts_with(br#"{"type":"ADDED""#) {
                    assert!(memchr::memmem::find(&unread[..end], b"k8s.io/initial-events-end").is_some());
                    return lines;
                }
                unread.drain(..=end);
                lines += 1;
            }
        }
    }

    /// Opens a watch whose first event has the resource version `first`.
    pub async fn watch(&self, encoding: Encoding, first: u64, period: u64) -> Subscription {
        let (version, phase) = (first - 1, first % period);
        let target = format!(
            "/api/v1/namespaces/default/pods?allowWatchBookmarks=true&period={period}&phase={phase}\
             &resourceVersion={version}&timeout=59m0s&timeoutSeconds=3540&watch=true"
        );
        let body = self.call(Method::GET, &target, encoding).await;
        Subscription { body, unread: Vec::new(), encoding, version, period, phase }
    }

    async fn call(&self, method: Method, target: &str, encoding: Encoding) -> RecvStream {
        let response = self.send(method, target, encoding).await;
        assert_eq!(response.status(), 200, "{target}");
        response.into_body()
    }

    async fn send(&self, method: Method, target: &str, encoding: Encoding) -> Response<RecvStream> {
        let accept = if encoding == Encoding::Json {
            "application/json, */*"
        } else {
            "application/vnd.kubernetes.protobuf, */*"
        };
        let has_body = method == Method::PUT;
        let mut request = Request::builder()
            .method(method)
            .uri(format!("https://{}{target}", self.address))
            .header("accept", HeaderValue::from_static(accept))
            .header("user-agent", &self.agent)
            .header("accept-encoding", HeaderValue::from_static("gzip"));
        if has_body {
            request =
                request.header("content-type", "application/json").header("content-length", OBJECT.len());
        }
        let (response, mut upload) =
            self.sender.clone().send_request(request.body(()).unwrap(), !has_body).unwrap();
        if has_body {
            upload.send_data(OBJECT.clone(), true).unwrap();
        }
        response.await.unwrap()
    }
}

impl Subscription {
    /// Reads one event, and panics unless it is exactly the next one in the sequence.
    pub async fn event(&mut self) {
        let version = next_version(self.version, self.period, self.phase);
        while self.unread.is_empty() {
            self.unread = next_data(&mut self.body).await.expect("the watch has ended").into();
        }
        let expected = self.encoding.event(version);
        while self.unread.len() < expected.len() {
            self.unread.extend_from_slice(&next_data(&mut self.body).await.expect("the watch has ended"));
        }
        assert!(
            self.unread.starts_with(&expected),
            "not event {version}: {:.400}",
            String::from_utf8_lossy(&self.unread)
        );
        (self.unread, self.version) = (self.unread[expected.len()..].to_vec(), version);
    }
}

async fn next_data(body: &mut RecvStream) -> Option<Bytes> {
    let data = body.data().await?.unwrap();
    body.flow_control().release_capacity(data.len()).unwrap();
    Some(data)
}

/// Reads a body that repeats `OBJECT`, checks every byte, and returns the total length.
async fn read_objects(mut body: RecvStream) -> usize {
    let mut length = 0;
    while let Some(data) = next_data(&mut body).await {
        assert!(data == LIST_BLOCK[length % OBJECT.len()..][..data.len()], "wrong bytes after {length}");
        length += data.len();
    }
    length
}
