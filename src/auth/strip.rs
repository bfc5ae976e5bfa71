//! The headers that an apiserver would treat as identity headers. The standard and configured ones are removed from every
//! client's request, and those that the cluster publishes from each request on a front-proxy connection.

use http::{HeaderMap, HeaderName};

use crate::config;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StripList {
    names: Vec<Box<str>>,
    prefixes: Vec<Box<str>>,
}

impl StripList {
    /// Adds the standard names, those that the gateway sends, and those that the operator listed.
    pub fn with_configured(mut self, identity: &config::Identity) -> Self {
        let sent = [&identity.user_header, &identity.group_header, &identity.uid_header];
        let names = sent.into_iter().chain(&identity.strip_headers).map(HeaderName::as_str);
        let prefixes =
            [&identity.extra_prefix].into_iter().chain(&identity.strip_prefixes).map(HeaderName::as_str);
        self.add(["x-remote-user", "x-remote-group", "x-remote-uid"], ["x-remote-extra-"]);
        self.add(names, prefixes);
        self
    }

    pub fn add<'a>(
        &mut self,
        names: impl IntoIterator<Item = &'a str>,
        prefixes: impl IntoIterator<Item = &'a str>,
    ) {
        merge(&mut self.names, names);
        merge(&mut self.prefixes, prefixes);
    }

    pub fn apply(&self, headers: &mut HeaderMap) {
        let forged: Vec<HeaderName> =
            headers.keys().filter(|name| self.covers(name.as_str())).cloned().collect();
        for name in forged {
            headers.remove(name);
        }
    }

    /// Returns whether `name` is listed. Underscores count as dashes, because some servers behind an apiserver treat
    /// them as the same.
    fn covers(&self, name: &str) -> bool {
        let starts_with = |listed: &str| {
            name.len() >= listed.len()
                && name.bytes().zip(listed.bytes()).all(|(a, b)| a == b || (a, b) == (b'_', b'-'))
        };
        self.names.iter().any(|listed| listed.len() == name.len() && starts_with(listed))
            || self.prefixes.iter().any(|listed| starts_with(listed))
    }
}

fn merge<'a>(list: &mut Vec<Box<str>>, more: impl IntoIterator<Item = &'a str>) {
    let more = more.into_iter().map(|name| name.trim().to_ascii_lowercase().replace('_', "-"));
    list.extend(more.filter(|name| !name.is_empty()).map(Box::from));
    list.sort();
    list.dedup();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_goes_and_nothing_else() {
        let mut list = StripList::default();
        list.add([" X-Team ", "X_Org", ""], ["X-Remote-Extra-", ""]);
        let names =
            ["x-team", "x_team", "x-org", "x_remote_extra_scopes", "x-teams", "x-remote", "impersonate-user"];
        let mut headers: HeaderMap = names.iter().map(|name| (name.parse().unwrap(), 1.into())).collect();
        headers.append("x-team", 2.into());
        list.apply(&mut headers);
        let mut left: Vec<_> = headers.keys().map(HeaderName::as_str).collect();
        left.sort_unstable();
        assert_eq!(left, ["impersonate-user", "x-remote", "x-teams"]);
    }
}
