//! Finds a bearer token exactly where the apiserver would.

use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::LazyLock;

use base64::prelude::*;
use http::{HeaderMap, header};

use crate::kube::request_info::asks_to_upgrade;

/// A hash that identifies a token without storing it. It is a key for the gateway's caches and is never used to
/// authenticate, so a collision cannot change who the apiserver thinks the caller is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TokenHash(u64);

static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);

impl TokenHash {
    pub fn as_u64(self) -> u64 {
        self.0
    }

    /// Returns `None` where the apiserver would see no token, as with `Basic ...` or two spaces after `Bearer`.
    pub fn find(headers: &HeaderMap) -> Option<Self> {
        match (bearer(headers, Self::of), subprotocol(headers)) {
            // A response does not say which of two tokens was accepted. The pair gets its own hash, so that neither
            // token is recorded as accepted by itself.
            (Some(first), Some(second)) => Some(Self(KEY.hash_one((first, second)))),
            (first, second) => first.or(second),
        }
    }

    pub fn of(token: &str) -> Self {
        Self(KEY.hash_one(token))
    }
}

/// Returns the service account that a bearer token claims to belong to. The claim is not verified here, so it may name
/// a caller only after an apiserver has accepted the token. Before that it may only count against the caller.
pub fn claimed_service_account(headers: &HeaderMap) -> Option<String> {
    // A WebSocket can carry a second token, which the apiserver accepts if it rejects the first.
    let mut protocols = headers.get_all(header::SEC_WEBSOCKET_PROTOCOL).iter();
    if protocols.any(|line| memchr::memmem::find(line.as_bytes(), b"bearer.authorization").is_some()) {
        return None;
    }
    let claims = bearer(headers, |token| BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok())??;
    let claims: serde_json::Value = serde_json::from_slice(&claims).ok()?;
    claims["sub"].as_str().filter(|name| name.starts_with("system:serviceaccount:")).map(str::to_owned)
}

fn bearer<T>(headers: &HeaderMap, read: impl FnOnce(&str) -> T) -> Option<T> {
    let line = String::from_utf8_lossy(headers.get(header::AUTHORIZATION)?.as_bytes());
    let mut words = line.trim().split(' ');
    let (scheme, token) = (words.next()?, words.next()?);
    (scheme.eq_ignore_ascii_case("bearer") && !token.is_empty()).then(|| read(token))
}

fn subprotocol(headers: &HeaderMap) -> Option<TokenHash> {
    if !headers.get(header::UPGRADE)?.as_bytes().eq_ignore_ascii_case(b"websocket")
        || !asks_to_upgrade(headers)
    {
        return None;
    }
    let lines = headers.get_all(header::SEC_WEBSOCKET_PROTOCOL).iter().filter_map(|line| line.to_str().ok());
    let mut protocols = lines.flat_map(|line| line.split(',')).map(str::trim);
    let token =
        protocols.find_map(|protocol| protocol.strip_prefix("base64url.bearer.authorization.k8s.io."))?;
    // This token is still base64-encoded, so it must not get the same hash as a bearer token with the same text.
    (!token.is_empty()).then(|| TokenHash(KEY.hash_one(("subprotocol", token))))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(headers: &[(&'static str, &str)]) -> Option<TokenHash> {
        let header =
            |(name, value): &(&str, &str)| (name.parse().unwrap(), value.as_bytes().try_into().unwrap());
        TokenHash::find(&headers.iter().map(header).collect())
    }

    #[test]
    fn only_what_the_apiserver_parses_is_a_token() {
        assert_eq!(find(&[("authorization", " bEaReR abc def")]), Some(TokenHash::of("abc")));
        for line in ["Basic abc", "Bearer", "Bearer ", "Bearer  abc", "Bearer\tabc", "Bearer \u{a0}"] {
            assert_eq!(find(&[("authorization", line)]), None, "{line:?}");
        }
        assert_eq!(find(&[("authorization", "Basic a"), ("authorization", "Bearer b")]), None);
    }

    #[test]
    fn a_subprotocol_token_counts_only_on_a_websocket_upgrade() {
        let protocol =
            ("sec-websocket-protocol", "v5.channel.k8s.io, base64url.bearer.authorization.k8s.io.YWJj");
        assert!(find(&[protocol, ("connection", "Upgrade"), ("upgrade", "WebSocket")]).is_some());
        assert!(find(&[protocol, ("connection", "Upgrade"), ("upgrade", "SPDY/3.1")]).is_none());
        assert!(find(&[protocol]).is_none());
        let upgrade = find(&[protocol, ("connection", "Upgrade"), ("upgrade", "websocket")]);
        assert_ne!(upgrade, find(&[("authorization", "Bearer YWJj")]));
    }
}
