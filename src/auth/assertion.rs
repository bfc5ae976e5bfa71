//! Writes a user into a request's headers.

use http::{HeaderName, HeaderValue, Request, header};

use super::impersonation::{self, AuthorizedImpersonation, remove_impersonation_headers};
use super::strip::StripList;
use super::user::User;
use super::usual_headers::is_usual;
use crate::config;
use crate::kube::version::Release;

/// How the gateway tells a backend who is calling.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AssertionMethod {
    FrontProxy,
    /// `token` is the gateway's own `Authorization` header, unless its credential is a certificate.
    Impersonation {
        token: Option<HeaderValue>,
    },
}

/// The headers that tell one backend who is calling, and the list of all the identity headers that it trusts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IdentityHeaders {
    method: AssertionMethod,
    user: HeaderName,
    group: HeaderName,
    /// This header and `credential_id` are `None` for releases that would not report them on a direct connection.
    uid: Option<HeaderName>,
    credential_id: Option<HeaderName>,
    strip: StripList,
}

/// A request whose identity headers name a verified user and nobody else. A client's request must have this type to be
/// sent on a connection that carries the front-proxy certificate.
#[derive(Debug)]
pub struct AssertedRequest {
    request: Request<()>,
    withheld: Option<Box<Withheld>>,
}

/// The client's headers that `is_usual` does not list. An apiserver might treat one as an identity header, so they stay
/// out of the request until a header probe has shown that it does not.
#[derive(Debug)]
struct Withheld {
    headers: http::HeaderMap,
    /// The header that names the user, which a probe needs.
    user_header: HeaderName,
}

impl IdentityHeaders {
    pub fn new(
        identity: &config::Identity,
        method: &AssertionMethod,
        release: Option<Release>,
        strip: StripList,
    ) -> Self {
        let ([user, group, uid], extra_prefix) = match method {
            AssertionMethod::FrontProxy => (
                [&identity.user_header, &identity.group_header, &identity.uid_header].map(Clone::clone),
                identity.extra_prefix.as_str(),
            ),
            AssertionMethod::Impersonation { .. } => {
                ([impersonation::USER, impersonation::GROUP, impersonation::UID], impersonation::EXTRA_PREFIX)
            }
        };
        let credential_id = format!("{extra_prefix}authentication.kubernetes.io%2fcredential-id");
        Self {
            method: method.clone(),
            user,
            group,
            uid: release.is_none_or(Release::reads_certificate_uid).then_some(uid),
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

    /// Replaces the request's identity headers with those of `user`. The caller must have removed the hop-by-hop
    /// headers already, or `Connection` could name a header that is added here.
    pub fn assert(&self, user: &User, mut request: Request<()>) -> AssertedRequest {
        let headers = request.headers_mut();
        self.replace_credentials(headers);
        let mut withheld = None;
        if !self.impersonates() {
            withheld = headers.keys().any(|name| !is_usual(name)).then(|| self.withhold_unusual(headers));
        } else if user.groups.is_empty() && user.name.as_bytes().starts_with(b"system:serviceaccount:") {
            // With no group, an apiserver would add the groups of service accounts, which a certificate does not give.
            headers.append(&self.group, HeaderValue::from_static("system:authenticated"));
        }
        headers.insert(&self.user, user.name.clone());
        for group in &user.groups {
            headers.append(&self.group, group.clone());
        }
        for (name, value) in [(&self.uid, &user.uid), (&self.credential_id, &user.credential_id)] {
            if let (Some(name), Some(value)) = (name, value) {
                headers.insert(name, value.clone());
            }
        }
        AssertedRequest { request, withheld }
    }

    /// Works like `assert`, for the user that the caller has been allowed to impersonate.
    pub fn assert_impersonated(
        &self,
        target: AuthorizedImpersonation,
        mut request: Request<()>,
    ) -> AssertedRequest {
        debug_assert!(self.impersonates());
        self.replace_credentials(request.headers_mut());
        request.headers_mut().extend(target.headers);
        AssertedRequest { request, withheld: None }
    }

    /// Whether users are sent as `Impersonate-*` headers. Those decide the user alone, so no other header needs a probe.
    pub fn impersonates(&self) -> bool {
        matches!(self.method, AssertionMethod::Impersonation { .. })
    }

    fn replace_credentials(&self, headers: &mut http::HeaderMap) {
        self.strip.apply(headers);
        // A certificate takes precedence over a token. The token is removed so that this still holds if the backend
        // rejects the gateway's certificate.
        headers.remove(header::AUTHORIZATION);
        if let AssertionMethod::Impersonation { token } = &self.method {
            remove_impersonation_headers(headers);
            headers.extend(token.clone().map(|token| (header::AUTHORIZATION, token)));
        }
    }

    fn withhold_unusual(&self, headers: &mut http::HeaderMap) -> Box<Withheld> {
        let unusual = headers.iter().filter(|(name, _)| !is_usual(name));
        let unusual: http::HeaderMap = unusual.map(|(name, value)| (name.clone(), value.clone())).collect();
        for name in unusual.keys() {
            headers.remove(name);
        }
        Box::new(Withheld { headers: unusual, user_header: self.user.clone() })
    }
}

impl AssertedRequest {
    /// Returns the request without the headers that were withheld.
    pub fn into_request(self) -> Request<()> {
        self.request
    }

    pub fn into_request_with(mut self, is_harmless: impl Fn(&HeaderName) -> bool) -> Request<()> {
        let withheld = self.withheld.iter().flat_map(|withheld| &withheld.headers);
        for (name, value) in withheld.filter(|(name, _)| is_harmless(name)) {
            self.request.headers_mut().append(name, value.clone());
        }
        self.request
    }

    pub fn withheld(&self) -> impl Iterator<Item = &HeaderName> {
        self.withheld.iter().flat_map(|withheld| withheld.headers.keys())
    }

    /// Turns `probe` into a request from the gateway's own user that carries `markers`: the withheld header names, with
    /// values that the gateway has chosen. Returns `None` if nothing was withheld.
    pub fn header_probe(
        &self,
        mut probe: Request<()>,
        markers: impl Iterator<Item = (HeaderName, HeaderValue)>,
    ) -> Option<Request<()>> {
        probe.headers_mut().extend(markers);
        probe.headers_mut().insert(&self.withheld.as_ref()?.user_header, User::gateway().name);
        Some(probe)
    }
}
