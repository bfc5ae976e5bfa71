//! A request's method, target and headers, prepared for forwarding.

use std::rc::{Rc, Weak};

use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, Version, header, request};

use super::client::Client;
use super::refusal::Refusal;
use crate::auth::is_impersonation_header;
use crate::kube::query::has_valid_escapes;
use crate::kube::request_info::{RequestInfo, RequestKind};
use crate::kube::responses::AUDIT_ID;
use crate::kube::watch::WatchRequest;
use crate::limits::Reservation;

/// The head of a request. The path and query are the client's, byte for byte. Identity headers are handled later,
/// separately for each backend.
#[derive(Debug)]
pub struct Head {
    pub method: Method,
    pub uri: Uri,
    pub headers: Rc<HeaderMap>,
    _reservation: Reservation,
}

impl Head {
    pub fn new(request: request::Parts, info: &RequestInfo, client: &Client) -> Result<Self, Refusal> {
        let request::Parts { method, uri, mut headers, version, .. } = request;
        if method == Method::CONNECT {
            return Err(Refusal::Connect);
        }
        // The size is counted as in HTTP/2, with 32 bytes of overhead for each header.
        let fields = headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 32);
        let size = fields.sum::<usize>() + uri.path_and_query().map_or(0, |target| target.as_str().len());
        if size > MAX_HEADER_BYTES {
            return Err(Refusal::HeadersTooLarge);
        }
        let mut reservation = Reservation::new(&client.header_quota);
        if !reservation.grow(size + headers.len() * HEADER_COST, usize::MAX) {
            return Err(Refusal::TooMany("limits.headerBuffer"));
        }
        if !has_valid_escapes(uri.path()) {
            return Err(Refusal::BadRequest("the path has an invalid percent-escape"));
        }
        // Clients seldom send a header that needs rewriting. One pass over the names is cheaper than a lookup for each
        // such header.
        let needs_cleaning = info.kind == RequestKind::Upgrade || headers.keys().any(needs_rewriting);
        let uri = absolute(uri, needs_cleaning.then(|| headers.remove(header::HOST)).flatten(), client)?;
        if needs_cleaning {
            clean(&mut headers, info.kind);
            if version == Version::HTTP_2 {
                join_cookies(&mut headers);
            }
        }
        if info.kind == RequestKind::Watch {
            // Only a watch-list has enough data to be worth decompressing and compressing again.
            if headers.contains_key(header::ACCEPT_ENCODING) && !WatchRequest::is_watch_list(&uri) {
                headers.remove(header::ACCEPT_ENCODING);
            }
            // A watch has no use for a body.
            headers.remove(header::CONTENT_LENGTH);
        }
        if let Some(address) = &client.forwarded_for {
            headers.insert(FORWARDED_FOR, address.clone());
        }
        Ok(Self { method, uri, headers: Rc::new(headers), _reservation: reservation })
    }

    /// Copies a long-lived head out of its connection's read buffers. A freshly parsed head consists of slices of those
    /// buffers, and would keep kilobytes of them alive. Most of a client's watches have the same headers, so they share
    /// one copy.
    pub fn detach(&mut self, client: &Client) {
        let mut parts = self.uri.clone().into_parts();
        parts.authority = parts.authority.and_then(|authority| {
            let copy = || authority.as_str().parse().ok();
            let first = client.watch_authority.get_or_init(copy).as_ref();
            first.filter(|first| first.as_str() == authority.as_str()).cloned().or_else(copy)
        });
        parts.path_and_query = parts.path_and_query.and_then(|target| target.as_str().parse().ok());
        if let Ok(copy) = Uri::from_parts(parts) {
            self.uri = copy;
        }
        let mut shared = client.watch_headers.borrow_mut();
        shared.retain(|headers| headers.strong_count() > 0);
        if let Some(same) = shared.iter().filter_map(Weak::upgrade).find(|headers| *headers == self.headers) {
            self.headers = same;
            return;
        }
        let copy =
            |value: &HeaderValue| HeaderValue::from_bytes(value.as_bytes()).unwrap_or_else(|_| value.clone());
        self.headers =
            Rc::new(self.headers.iter().map(|(name, value)| (name.clone(), copy(value))).collect());
        shared.truncate(MAX_SHARED - 1);
        shared.insert(0, Rc::downgrade(&self.headers));
    }

    /// Returns a copy that shares the headers, and so is not charged to the header budget again.
    pub fn duplicate(&self, client: &Client) -> Self {
        Self {
            method: self.method.clone(),
            uri: self.uri.clone(),
            headers: self.headers.clone(),
            _reservation: Reservation::new(&client.header_quota),
        }
    }

    pub fn request(&self) -> Request<()> {
        let mut request = Request::new(());
        *request.method_mut() = self.method.clone();
        *request.uri_mut() = self.uri.clone();
        *request.headers_mut() = HeaderMap::clone(&self.headers);
        request
    }

    /// Builds a GET for another path and query, with the same caller's headers and no compression. Returns `None` if
    /// `target` is too long for a URI.
    pub fn get(&self, target: &str) -> Option<Request<()>> {
        let mut uri = self.uri.clone().into_parts();
        uri.path_and_query = Some(target.parse().ok()?);
        let mut request = self.request();
        (*request.method_mut(), *request.uri_mut()) = (Method::GET, Uri::from_parts(uri).ok()?);
        request.headers_mut().remove(header::CONTENT_LENGTH);
        request.headers_mut().remove(header::ACCEPT_ENCODING);
        Some(request)
    }

    /// Works like `get`, for a request whose response the gateway reads itself.
    pub fn internal_get(&self, target: &str, accept: &'static str) -> Option<Request<()>> {
        let mut request = self.get(target)?;
        let headers = request.headers_mut();
        for name in [header::IF_NONE_MATCH, AUDIT_ID] {
            headers.remove(name);
        }
        headers.insert(header::ACCEPT, HeaderValue::from_static(accept));
        Some(request)
    }
}

fn needs_rewriting(name: &HeaderName) -> bool {
    HOP_BY_HOP.contains(name) || DROPPED.contains(name) || name == header::HOST || name == header::COOKIE
}

/// HTTP/2 lets a client split its cookies over several fields. The backend's connection may be HTTP/1.1, where
/// they have to be one line (RFC 9113, 8.2.3).
fn join_cookies(headers: &mut HeaderMap) {
    let crumbs: Vec<_> = headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if crumbs.len() > 1
        && let Ok(line) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..]))
    {
        headers.insert(header::COOKIE, line);
    }
}

fn clean(headers: &mut HeaderMap, kind: RequestKind) {
    let upgrades: Vec<_> = headers.get_all(header::UPGRADE).iter().cloned().collect();
    let wants_trailers =
        headers.get(header::TE).is_some_and(|te| te.as_bytes().eq_ignore_ascii_case(b"trailers"));
    remove_hop_by_hop(headers);
    DROPPED.iter().for_each(|name| drop(headers.remove(name)));
    if wants_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    if kind == RequestKind::Upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.extend(upgrades.into_iter().map(|protocol| (header::UPGRADE, protocol)));
    }
}

/// Removes the headers that concern only one HTTP/1.1 connection, and those that `Connection` lists.
pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let lines = headers.get_all(header::CONNECTION).iter();
    let named = lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b','));
    let named: Vec<_> = named.filter_map(|name| HeaderName::from_bytes(name.trim_ascii()).ok()).collect();
    // An apiserver ignores the list in `Connection`, so that list must not be able to change who is calling.
    let is_identity = |name: &HeaderName| {
        name == header::AUTHORIZATION
            || name == header::SEC_WEBSOCKET_PROTOCOL
            || is_impersonation_header(name)
    };
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    for name in named.iter().filter(|name| !is_identity(name)).chain(&HOP_BY_HOP) {
        headers.remove(name);
    }
}

/// Makes the URI absolute. The client's authority is kept, because the apiserver writes it into redirects and proxied
/// pages.
fn absolute(uri: Uri, host: Option<HeaderValue>, client: &Client) -> Result<Uri, Refusal> {
    let mut parts = uri.into_parts();
    parts.scheme = Some(Scheme::HTTPS);
    parts.path_and_query.get_or_insert(PathAndQuery::from_static("/"));
    parts.authority = match (parts.authority, host.filter(|host| !host.is_empty())) {
        (Some(authority), _) => Some(authority),
        (None, Some(host)) => Authority::try_from(host.as_bytes()).ok(),
        (None, None) => client.default_authority(),
    };
    Uri::from_parts(parts).map_err(|_| Refusal::BadRequest("the Host header is not a host and port"))
}

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// The headers that are not forwarded. The gateway has already answered `Expect` itself. The apiserver's audit log
/// would trust the other two no matter who sent them.
static DROPPED: [HeaderName; 3] = [header::EXPECT, FORWARDED_FOR, HeaderName::from_static("x-real-ip")];

static HOP_BY_HOP: [HeaderName; 6] = [
    header::CONNECTION,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
    header::TE,
    header::TRANSFER_ENCODING,
    header::UPGRADE,
];

/// h2's Huffman coding can turn one byte into 28 bits. Even at 3.5 times this size, a request stays within 1 MiB. Above
/// that, an apiserver closes the connection, which other clients share.
pub const MAX_HEADER_BYTES: usize = 256 * 1024;
/// The memory that one header takes in the two copies of a head, although HPACK can send it in one byte.
const HEADER_COST: usize = 192;
/// How many header sets a client remembers for its watches to share.
const MAX_SHARED: usize = 4;
