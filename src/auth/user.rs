//! The user that a verified certificate names.

use std::borrow::Cow;

use aws_lc_rs::digest;
use http::HeaderValue;

use super::chain::VerifiedChain;
use super::rejection::Rejection;
use super::subject::Subject;
use crate::kube::access_review::Reviewee;

/// A user for whom the gateway may vouch: a certificate's holder, or the gateway itself. The name is
/// never empty. Every field is ready to be sent as a header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub(super) name: HeaderValue,
    pub(super) groups: Vec<HeaderValue>,
    pub(super) uid: Option<HeaderValue>,
    pub(super) credential_id: Option<HeaderValue>,
}

impl User {
    pub const GATEWAY_NAME: &str = "evenkeel:gateway";

    pub(super) fn from_chain(chain: &VerifiedChain<'_>) -> Result<Self, Rejection> {
        let digest = digest::digest(&digest::SHA256, chain.leaf_der());
        let hex: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        let credential_id = HeaderValue::try_from(format!("X509SHA256={hex}")).ok();
        let Subject { name, groups, uid } = Subject::parse(chain.subject())?;
        Ok(Self { name, groups, uid, credential_id })
    }

    /// The identity of the gateway's own calls.
    pub fn gateway() -> Self {
        Self {
            name: HeaderValue::from_static(Self::GATEWAY_NAME),
            groups: Vec::new(),
            uid: None,
            credential_id: None,
        }
    }

    /// The gateway's identity as a member of `system:masters`, for checks that must not wait for an authorizer or for a
    /// seat in Priority and Fairness. `docs/security.md` lists those checks.
    pub fn gateway_as_admin() -> Self {
        Self { groups: vec![HeaderValue::from_static("system:masters")], ..Self::gateway() }
    }

    /// The identity of the reviews that clients cause. Priority and Fairness queues them apart from the gateway's probes.
    pub fn reviewer() -> Self {
        Self { name: HeaderValue::from_static("evenkeel:reviewer"), ..Self::gateway() }
    }

    /// The gateway's identity with the extra that a certificate's user has. A role may allow a user and not its extras.
    pub(super) fn gateway_with_extra() -> Self {
        Self { credential_id: Some(HeaderValue::from_static("none")), ..Self::gateway() }
    }

    /// An apiserver adds `system:authenticated` to a certificate's groups, unless they say that the user is anonymous.
    pub fn reviewee(&self) -> Reviewee {
        let (name, mut groups) = (self.name().into_owned(), Vec::from_iter(self.groups()));
        let has_either =
            groups.iter().any(|group| group == "system:authenticated" || group == "system:unauthenticated");
        if !has_either && name != "system:anonymous" {
            groups.push("system:authenticated".into());
        }
        let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
        Reviewee {
            name,
            groups,
            uid: self.uid.as_ref().map(text),
            credential_id: self.credential_id.as_ref().map(text),
        }
    }

    pub fn groups(&self) -> impl Iterator<Item = String> {
        self.groups.iter().map(|group| String::from_utf8_lossy(group.as_bytes()).into_owned())
    }

    pub fn name(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.name.as_bytes())
    }
}
