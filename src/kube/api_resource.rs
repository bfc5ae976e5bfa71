//! A resource's name, apart from any request.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::request_info::Resource;

/// One resource in one API version. Its parts are safe to put into a path, a log line or a page.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ApiResource {
    group: Box<str>,
    version: Box<str>,
    plural: Box<str>,
}

/// A hash that stands for an `ApiResource` on the request path, where copying the name would cost too much.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ResourceKey(u64);

impl ApiResource {
    /// Returns `None` for a name that no resource can have.
    pub fn of(resource: &Resource<'_>) -> Option<Self> {
        let Resource { group, version, plural, .. } = *resource;
        let is_valid = (group.is_empty() || is_name(group)) && is_name(version) && is_name(plural);
        is_valid.then(|| Self { group: group.into(), version: version.into(), plural: plural.into() })
    }

    /// Every apiserver serves this resource.
    pub fn namespaces() -> Self {
        Self { group: "".into(), version: "v1".into(), plural: "namespaces".into() }
    }

    pub fn as_resource(&self) -> Resource<'_> {
        Resource { group: &self.group, version: &self.version, plural: &self.plural, ..Resource::default() }
    }

    pub fn is_built_in(&self) -> bool {
        self.as_resource().is_built_in()
    }

    /// Whether `resource` is this one, whatever object it names.
    pub fn is(&self, resource: &Resource<'_>) -> bool {
        (&*self.group, &*self.version, &*self.plural) == (resource.group, resource.version, resource.plural)
    }
}

/// Writes the name as kubectl does, such as `deployments.apps`.
impl fmt::Display for ApiResource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.group {
            "" => f.write_str(&self.plural),
            group => write!(f, "{}.{group}", self.plural),
        }
    }
}

impl ResourceKey {
    pub fn of(resource: &Resource<'_>) -> Self {
        let mut hasher = DefaultHasher::new();
        (resource.group, resource.version, resource.plural).hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// Groups, versions and plurals are all DNS names.
fn is_name(text: &str) -> bool {
    let is_alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.len() <= 253
        && text.starts_with(is_alphanumeric)
        && text.chars().all(|c| is_alphanumeric(c) || c == '-' || c == '.')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_could_change_a_path_is_refused() {
        let named = |plural| {
            ApiResource::of(&Resource { group: "apps", version: "v1", plural, ..Resource::default() })
        };
        assert_eq!(named("deployments").unwrap().to_string(), "deployments.apps");
        for plural in ["", "..", "a?watch=1", "a/b", "a b", "Pods", "é", &"a".repeat(254)] {
            assert_eq!(named(plural), None, "{plural:?}");
        }
    }
}
