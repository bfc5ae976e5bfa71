//! The connection on which the identity checks make their calls, and the ways in which a check can fail.

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, Uri, header};

/// A connection to one apiserver that carries the front-proxy certificate.
pub trait ProbeConnection: Sized {
    /// Sends a request that has a path and no host, and returns the connection for the next one.
    fn send(
        self,
        request: Request<()>,
        body: &'static str,
    ) -> impl Future<Output = Result<(Self, Response<Bytes>), CheckError>>;
}

pub enum CheckError {
    /// The backend has rejected the gateway.
    Rejected(String),
    /// The backend's responses show neither trust nor rejection. An earlier success remains valid.
    Inconclusive(String),
    /// The backend has not responded. The earlier result remains valid, whether it was a success or a failure.
    Unanswered(String),
}

impl CheckError {
    pub fn reason(&self) -> &str {
        let (Self::Rejected(why) | Self::Inconclusive(why) | Self::Unanswered(why)) = self;
        why
    }
}

pub(super) fn probe_request(method: Method, path: &'static str) -> Request<()> {
    let mut request = Request::new(());
    *request.method_mut() = method;
    *request.uri_mut() = Uri::from_static(path);
    let headers = request.headers_mut();
    headers.insert(header::USER_AGENT, HeaderValue::from_static(crate::USER_AGENT));
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    request
}

/// The ConfigMap in which apiservers publish the CAs and the headers that they trust. With `resourceVersion=0` it is
/// served from the watch cache, so the read does not need etcd.
pub const AUTHENTICATION_CONFIG_MAP: &str =
    "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication?resourceVersion=0";
