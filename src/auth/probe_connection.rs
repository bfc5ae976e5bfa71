//! The connection on which the identity checks make their calls, and the ways in which a check can fail.

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, Uri, header};

/// A connection to one apiserver that carries the front-proxy certificate.
pub trait ProbeConnection: Sized {
    /// Sends a request that has a path and no host, and returns the connection for the next one.
    fn ask(
        self,
        request: Request<()>,
        body: &'static str,
    ) -> impl Future<Output = Result<(Self, Response<Bytes>), CheckError>>;
}

pub enum CheckError {
    /// The backend has rejected the gateway.
    Rejected(String),
    /// The backend's answers show neither trust nor rejection. An earlier success stands.
    Inconclusive(String),
    /// The backend has given no answer. An earlier result of any kind stands.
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

/// Where apiservers publish the CAs and the headers that they trust. Version 0 is read from the watch cache,
/// and needs no etcd.
pub const AUTHENTICATION_CONFIG_MAP: &str =
    "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication?resourceVersion=0";
