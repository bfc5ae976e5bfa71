//! The request headers that travel with the front-proxy certificate without being probed first.

use http::HeaderName;

/// Whether HTTP or Kubernetes gives a header a meaning of its own. Requests need these even when no probe can
/// be made, and an apiserver that took one for an identity would not work. The names are exact, because a
/// flag could name any other header that begins alike.
pub fn is_usual(name: &HeaderName) -> bool {
    let is_listed = matches!(
        name.as_str(),
        "accept"
            | "accept-encoding"
            | "audit-id"
            | "authorization"
            | "connection"
            | "content-encoding"
            | "content-length"
            | "content-type"
            | "evenkeel-probe"
            | "host"
            | "if-match"
            | "if-modified-since"
            | "if-none-match"
            | "if-range"
            | "if-unmodified-since"
            | "impersonate-group"
            | "impersonate-uid"
            | "impersonate-user"
            | "kubectl-command"
            | "kubectl-session"
            | "origin"
            | "range"
            | "sec-websocket-extensions"
            | "sec-websocket-key"
            | "sec-websocket-protocol"
            | "sec-websocket-version"
            | "te"
            | "upgrade"
            | "user-agent"
            | "x-forwarded-for"
            | "x-stream-protocol-version"
    );
    is_listed || name.as_str().starts_with("impersonate-extra-")
}
