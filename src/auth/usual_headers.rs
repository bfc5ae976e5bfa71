//! The request headers that may be sent on a front-proxy connection without a header probe.

use http::HeaderName;

/// Returns whether HTTP or Kubernetes already defines the header. Requests need these headers even when no probe is
/// possible, and an apiserver that used one as an identity header would not work. Names are matched exactly, because a
/// `--requestheader-*` flag could name another header with the same prefix.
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
