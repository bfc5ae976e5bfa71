//! The SubjectAccessReview that asks whether a user may impersonate something.

use serde::Deserialize;
use serde_json::json;

pub const PATH: &str = "/apis/authorization.k8s.io/v1/subjectaccessreviews";

/// The user whose rights are asked about, as an authorizer would see it on a direct connection.
pub struct Reviewee {
    pub name: String,
    pub groups: Vec<String>,
    pub uid: Option<String>,
    pub credential_id: Option<String>,
}

/// One thing that is to be impersonated.
#[derive(Debug, PartialEq, Eq)]
pub enum Target {
    User(String),
    ServiceAccount { namespace: String, name: String },
    Group(String),
    Extra { key: String, value: String },
    Uid(String),
}

#[derive(Deserialize)]
pub struct Verdict {
    pub allowed: bool,
    #[serde(default)]
    pub reason: String,
}

#[derive(Default, serde::Serialize)]
struct Attributes<'a> {
    verb: &'static str,
    group: &'static str,
    version: &'static str,
    resource: &'static str,
    subresource: &'a str,
    namespace: &'a str,
    name: &'a str,
}

impl Target {
    /// An apiserver takes a name for a service account's only if both of its parts are valid.
    pub fn user(name: &str) -> Self {
        let is_word = |word: &str| {
            let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
            !word.is_empty() && word.bytes().all(is_allowed) && word.trim_matches('-') == word
        };
        match name.strip_prefix("system:serviceaccount:").and_then(|rest| rest.split_once(':')) {
            Some((namespace, name))
                if namespace.len() <= 63
                    && is_word(namespace)
                    && name.len() <= 253
                    && name.split('.').all(is_word) =>
            {
                Self::ServiceAccount { namespace: namespace.into(), name: name.into() }
            }
            _ => Self::User(name.into()),
        }
    }

    /// Returns the body of the request.
    pub fn review(&self, reviewee: &Reviewee) -> String {
        let extra = reviewee
            .credential_id
            .as_ref()
            .map(|id| json!({"authentication.kubernetes.io/credential-id": [id]}));
        let spec = json!({
            "user": reviewee.name,
            "groups": reviewee.groups,
            "uid": reviewee.uid,
            "extra": extra,
            "resourceAttributes": self.attributes(),
        });
        json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": spec})
            .to_string()
    }

    /// Words a refusal as the apiserver does.
    pub fn refusal(&self, reviewee: &Reviewee, reason: &str) -> String {
        let Attributes { group, resource, subresource, namespace, name, .. } = self.attributes();
        let with = |separator: &str, part: &str| {
            if part.is_empty() { String::new() } else { format!("{separator}{part}") }
        };
        let (kind, path) = (with(".", group), resource.to_owned() + &with("/", subresource));
        let scope = match namespace {
            "" => "at the cluster scope".into(),
            namespace => format!("in the namespace {namespace:?}"),
        };
        format!(
            "{resource}{kind} {name:?} is forbidden: User {:?} cannot impersonate resource {path:?} in API group {group:?} {scope}{}",
            reviewee.name,
            with(": ", reason)
        )
    }

    fn attributes(&self) -> Attributes<'_> {
        let core = Attributes { verb: "impersonate", ..Attributes::default() };
        let authentication = Attributes { group: "authentication.k8s.io", version: "v1", ..core };
        match self {
            Self::User(name) => Attributes { resource: "users", name, ..core },
            Self::ServiceAccount { namespace, name } => {
                Attributes { resource: "serviceaccounts", namespace, name, ..core }
            }
            Self::Group(name) => Attributes { resource: "groups", name, ..core },
            Self::Extra { key, value } => {
                Attributes { resource: "userextras", subresource: key, name: value, ..authentication }
            }
            Self::Uid(name) => Attributes { resource: "uids", name, ..authentication },
        }
    }
}

/// Returns `None` if the response is an error.
pub fn verdict(response: &[u8]) -> Option<Verdict> {
    #[derive(Deserialize)]
    struct Review {
        status: Verdict,
    }
    serde_json::from_slice::<Review>(response).ok().map(|review| review.status)
}
