//! Writes a user into a request's headers.

use http::{HeaderName, Request, header};

use super::{StripList, User};
use crate::api::version::Release;
use crate::config;

/// How one backend is told who is calling, and what else it would believe.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dialect {
    user: HeaderName,
    group: HeaderName,
    /// These two are left out for releases that would not report them on a direct call.
    uid: Option<HeaderName>,
    credential_id: Option<HeaderName>,
    strip: StripList,
}

/// A request that names a verified user and nobody else. A connection that carries the front-proxy
/// certificate takes nothing but this.
#[derive(Debug)]
pub struct Asserted(Request<()>);

impl Dialect {
    /// `strip` has to hold every name that the backend trusts before a client's request is asserted.
    pub fn new(identity: &config::Identity, release: Option<Release>, strip: StripList) -> Self {
        let credential_id = format!("{}authentication.kubernetes.io%2fcredential-id", identity.extra_prefix);
        Self {
            user: identity.user_header.clone(),
            group: identity.group_header.clone(),
            uid: release.is_none_or(Release::reads_certificate_uid).then(|| identity.uid_header.clone()),
            credential_id: credential_id
                .parse()
                .ok()
                .filter(|_| release.is_none_or(Release::reports_credential_id)),
            strip,
        }
    }

    pub fn strip_list(&self) -> &StripList {
        &self.strip
    }

    /// Hop-by-hop headers must be gone by now, or `Connection` could name what is added here.
    pub fn assert(&self, user: &User, mut request: Request<()>) -> Asserted {
        let headers = request.headers_mut();
        self.strip.apply(headers);
        // A certificate beats a token, and must still do so if the backend rejects the gateway's.
        headers.remove(header::AUTHORIZATION);
        headers.insert(&self.user, user.name.clone());
        for group in &user.groups {
            headers.append(&self.group, group.clone());
        }
        for (name, value) in [(&self.uid, &user.uid), (&self.credential_id, &user.credential_id)] {
            if let (Some(name), Some(value)) = (name, value) {
                headers.insert(name, value.clone());
            }
        }
        Asserted(request)
    }
}

impl Asserted {
    pub fn into_request(self) -> Request<()> {
        self.0
    }
}
