//! Authorises a client's own `Impersonate-*` headers in `impersonate` mode.
//!
//! An apiserver knows only one level of impersonation, and checks it against the gateway's credential, which may
//! impersonate anyone. So the gateway makes the checks that the apiserver would have made against the real caller.

use bytes::Bytes;
use futures_util::StreamExt;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::user::User;
use crate::kube::access_review::{self, Reviewee, Target};

pub const USER: HeaderName = HeaderName::from_static("impersonate-user");
pub const GROUP: HeaderName = HeaderName::from_static("impersonate-group");
pub const UID: HeaderName = HeaderName::from_static("impersonate-uid");
pub const EXTRA_PREFIX: &str = "impersonate-extra-";

/// What a client's headers ask for.
#[derive(Debug)]
pub struct Impersonation {
    /// The user comes first, then the groups, the extras and the UID, as the apiserver checks them.
    targets: Vec<Target>,
    /// The header lines that `targets` were read from, and no others.
    headers: HeaderMap,
}

/// Proof that a caller may impersonate all that `headers` name. Only `Impersonation::authorize` makes one.
pub struct AuthorizedImpersonation {
    pub(super) headers: HeaderMap,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ImpersonationError {
    NotUnderstood(&'static str),
    /// The string is the message that an apiserver would have sent.
    Forbidden(String),
    /// The response to a review has no verdict.
    Unreviewed,
}

pub fn is_impersonation_header(name: &HeaderName) -> bool {
    name.as_str().starts_with("impersonate-")
}

pub fn remove_impersonation_headers(headers: &mut HeaderMap) {
    let names: Vec<_> = headers.keys().filter(|name| is_impersonation_header(name)).cloned().collect();
    for name in names {
        headers.remove(name);
    }
}

impl Impersonation {
    /// Returns `None` if the headers ask for no impersonation.
    pub fn parse(all: &HeaderMap) -> Result<Option<Self>, ImpersonationError> {
        use ImpersonationError::NotUnderstood;
        let (mut user, mut groups, mut extras, mut uid) = (None, Vec::new(), Vec::new(), None);
        let mut headers = HeaderMap::new();
        for (count, (name, value)) in all.iter().filter(|(name, _)| is_impersonation_header(name)).enumerate()
        {
            if count == MAX_HEADERS {
                return Err(NotUnderstood("there are more than 1024 Impersonate-* headers"));
            }
            let text = text_of(value).ok_or(NotUnderstood(
                "an Impersonate-* header is not UTF-8, has a control character, or begins or ends with a blank",
            ))?;
            if name == USER || name == UID {
                if all.get_all(name).iter().nth(1).is_some() {
                    return Err(NotUnderstood("Impersonate-User or Impersonate-Uid is repeated"));
                } else if text.is_empty() {
                    continue;
                } else if name == USER {
                    user = Some(Target::user(text));
                } else {
                    uid = Some(Target::Uid(text.into()));
                }
            } else if name == GROUP {
                groups.push(Target::Group(text.into()));
            } else {
                extras.push(Target::Extra { key: extra_key(name)?, value: text.into() });
            }
            headers.append(name, value.clone());
        }
        match user {
            None if headers.is_empty() => Ok(None),
            None => {
                Err(NotUnderstood("a group, a UID or an extra can be impersonated only together with a user"))
            }
            Some(user) => {
                let targets = [user].into_iter().chain(groups).chain(extras).chain(uid).collect();
                Ok(Some(Self { targets, headers }))
            }
        }
    }

    /// Asks about each target. `review` sends a SubjectAccessReview, and returns the response's body.
    pub async fn authorize<E: From<ImpersonationError>>(
        self,
        caller: &User,
        review: impl AsyncFn(String) -> Result<Bytes, E>,
    ) -> Result<AuthorizedImpersonation, E> {
        let reviewee = caller.reviewee();
        let check = async |target: &Target| {
            check_verdict(&reviewee, target, &review(target.review(&reviewee)).await?).map_err(E::from)
        };
        // The user is reviewed alone, so that a caller with no such right costs one review.
        let (user, others) = self.targets.split_first().ok_or(ImpersonationError::Unreviewed)?;
        check(user).await?;
        let mut verdicts = futures_util::stream::iter(others).map(&check).buffered(MAX_REVIEWS);
        while let Some(verdict) = verdicts.next().await {
            verdict?;
        }
        drop(verdicts);
        let mut headers = self.headers;
        headers.insert(CALLER_EXTRA, caller.name.clone());
        Ok(AuthorizedImpersonation { headers })
    }
}

fn check_verdict(reviewee: &Reviewee, target: &Target, response: &[u8]) -> Result<(), ImpersonationError> {
    match access_review::verdict(response).ok_or(ImpersonationError::Unreviewed)? {
        verdict if verdict.allowed => Ok(()),
        verdict => Err(ImpersonationError::Forbidden(target.refusal(reviewee, &verdict.reason))),
    }
}

/// Returns the value if it would reach an apiserver unchanged in both versions of HTTP.
fn text_of(value: &HeaderValue) -> Option<&str> {
    let text = str::from_utf8(value.as_bytes()).ok()?;
    (text.trim_matches(' ') == text && !text.contains(|c: char| c.is_ascii_control())).then_some(text)
}

fn extra_key(name: &HeaderName) -> Result<String, ImpersonationError> {
    use ImpersonationError::NotUnderstood;
    let escaped = name.as_str().strip_prefix(EXTRA_PREFIX);
    let escaped =
        escaped.ok_or(NotUnderstood("the gateway does not know one of the Impersonate-* headers"))?;
    let key = percent_encoding::percent_decode_str(escaped).decode_utf8().ok();
    let key = key.filter(|key| !key.is_empty() && crate::kube::query::has_valid_escapes(escaped));
    match key.ok_or(NotUnderstood("the key of an Impersonate-Extra-* header is empty or badly escaped"))? {
        key if key.to_ascii_lowercase().starts_with("evenkeel/") => {
            Err(NotUnderstood("only the gateway may set an extra whose key begins with evenkeel/"))
        }
        key => Ok(key.into_owned()),
    }
}

/// The extra `evenkeel/caller` keeps the real caller in the audit log.
const CALLER_EXTRA: HeaderName = HeaderName::from_static("impersonate-extra-evenkeel%2fcaller");
const MAX_HEADERS: usize = 1024;
/// The number of one request's reviews that are in flight at once. A refusal ends the rest.
const MAX_REVIEWS: usize = 4;

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn parse(lines: &[(&str, &[u8])]) -> Result<Option<Impersonation>, ImpersonationError> {
        let line =
            |(name, value): &(&str, &[u8])| (name.parse().unwrap(), HeaderValue::from_bytes(value).unwrap());
        Impersonation::parse(&lines.iter().map(line).collect())
    }

    #[test]
    fn a_header_that_an_apiserver_could_read_differently_is_refused() {
        let bob = ("impersonate-user", &b"bob"[..]);
        for (odd, expected) in [
            (("impersonate-user", &b"admin"[..]), "repeated"),
            (("impersonate-role", b"admin"), "does not know"),
            (("impersonate-group", b"system:masters "), "blank"),
            (("impersonate-group", b"system:masters\t"), "control character"),
            (("impersonate-group", b"\xff"), "UTF-8"),
            (("impersonate-extra-", b"a"), "empty"),
            (("impersonate-extra-a%2", b"a"), "escaped"),
            (("impersonate-extra-%ff", b"a"), "escaped"),
            (("impersonate-extra-evenkeel%2fcaller", b"admin"), "only the gateway"),
            (("impersonate-extra-%45venkeel%2Fcaller", b"admin"), "only the gateway"),
        ] {
            let error = parse(&[bob, odd]).unwrap_err();
            assert!(
                matches!(error, ImpersonationError::NotUnderstood(why) if why.contains(expected)),
                "{odd:?}"
            );
        }
        assert!(parse(&[("impersonate-user", b""), ("impersonate-group", b"system:masters")]).is_err());
        assert!(parse(&[("impersonate-user", b""), ("accept", b"*/*")]).unwrap().is_none());
        let groups = |count| [vec![bob], vec![("impersonate-group", &b"a"[..]); count]].concat();
        assert!(parse(&groups(MAX_HEADERS - 1)).is_ok() && parse(&groups(MAX_HEADERS)).is_err());
    }

    #[test]
    fn only_an_explicit_yes_to_every_review_authorizes() {
        for (about_the_group, is_authorized) in [
            (r#"{"status":{"allowed":true}}"#, true),
            (r#"{"status":{"allowed":false}}"#, false),
            (r#"{"status":{}}"#, false),
            (r#"{"kind":"Status","status":"Failure"}"#, false),
            ("", false),
        ] {
            let asked =
                parse(&[("impersonate-user", b"bob"), ("impersonate-group", b"qa")]).unwrap().unwrap();
            let review = async |body: String| {
                let answer =
                    if body.contains(r#""qa""#) { about_the_group } else { r#"{"status":{"allowed":true}}"# };
                Ok::<_, ImpersonationError>(Bytes::from(answer))
            };
            let outcome = asked.authorize(&User::gateway(), review).now_or_never().unwrap();
            assert_eq!(outcome.is_ok(), is_authorized, "{about_the_group}");
        }
    }
}
