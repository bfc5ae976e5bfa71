//! A traffic rule, as configured.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::backend::Endpoint;
use super::value::Parsed;

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub name: String,
    pub matcher: Matcher,
    /// The backends that matching requests are sent to. An empty list means all backends.
    pub backends: Vec<Endpoint>,
    pub fallback: Fallback,
    pub limit: Option<Limit>,
    pub deny: bool,
    pub log: bool,
    pub dry_run: bool,
}

/// A rule's conditions. A request has to match every list, and an empty list matches every request.
///
/// Blocks are stored with their matcher. An unknown key is refused, because ignoring it would widen the block.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Matcher {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub users: Vec<Pattern<String>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<Pattern<String>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub user_agents: Vec<Pattern<String>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<Pattern<IpNet>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub verbs: Vec<Pattern<String>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub api_groups: Vec<Pattern<String>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub resources: Vec<Pattern<String>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<Pattern<String>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub namespaces: Vec<Pattern<String>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<Pattern<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unpaginated: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub watch_list: Option<bool>,
}

/// It is written with a leading `!` if it is negated.
#[derive(Clone, Debug, PartialEq)]
pub struct Pattern<T> {
    pub negated: bool,
    pub value: T,
}

/// What happens when none of a rule's backends is usable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    Any,
    Refuse,
}

/// A rule's rate and concurrency limits. At least one of `rate` and `in_flight` is set.
#[derive(Clone, Debug, PartialEq)]
pub struct Limit {
    /// The rate limit, in requests per second.
    pub rate: Option<f64>,
    pub burst: u32,
    pub in_flight: Option<u32>,
    pub per_user: bool,
    pub queue: u32,
    pub queue_timeout: Duration,
}

impl Matcher {
    pub fn verb(text: &str) -> Parsed<String> {
        const VERBS: [&str; 10] = [
            "get",
            "list",
            "watch",
            "create",
            "update",
            "patch",
            "delete",
            "deletecollection",
            "proxy",
            "other",
        ];
        let verb = text.to_ascii_lowercase();
        (verb.contains('*') || VERBS.contains(&&*verb))
            .then_some(verb)
            .ok_or(format!("write one of: {}", VERBS.join(", ")))
    }

    /// Returns each value with the flag of `evenkeel block` that gives it.
    pub fn as_flags(&self) -> Vec<(&'static str, Option<String>)> {
        let lists = [
            ("--user", &self.users),
            ("--group", &self.groups),
            ("--user-agent", &self.user_agents),
            ("--verb", &self.verbs),
            ("--api-group", &self.api_groups),
            ("--resource", &self.resources),
            ("--name", &self.names),
            ("--namespace", &self.namespaces),
            ("--path", &self.paths),
        ];
        let texts = lists
            .into_iter()
            .flat_map(|(flag, list)| list.iter().map(move |item| (flag, Some(item.to_string()))));
        let sources = self.sources.iter().map(|source| ("--source", Some(source.to_string())));
        let switches = [("--unpaginated", self.unpaginated), ("--watch-list", self.watch_list)];
        let switches = switches
            .into_iter()
            .filter_map(|(flag, wanted)| Some((flag, (!wanted?).then(|| "false".into()))));
        texts.chain(sources).chain(switches).collect()
    }
}

impl fmt::Display for Matcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flags = self.as_flags();
        let words = flags.iter().flat_map(|(flag, value)| [Some(*flag), value.as_deref()]).flatten();
        // This fails only for a NUL, which no command line can hold.
        f.write_str(&shlex::try_join(words).unwrap_or_default())
    }
}

impl<T> Pattern<T> {
    pub fn parser(parse: impl Fn(&str) -> Parsed<T> + Clone) -> impl Fn(&str) -> Parsed<Self> + Clone {
        move |text| {
            Ok(Self { negated: text.starts_with('!'), value: parse(text.strip_prefix('!').unwrap_or(text))? })
        }
    }
}

impl<T: fmt::Display> fmt::Display for Pattern<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.negated { "!" } else { "" }, self.value)
    }
}

impl<T: fmt::Display> Serialize for Pattern<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de, T: FromStr<Err: fmt::Display>> Deserialize<'de> for Pattern<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parse = Self::parser(|text| text.parse().map_err(|error: T::Err| error.to_string()));
        parse(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
