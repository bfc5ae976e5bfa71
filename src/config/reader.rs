//! Reads one setting at a time. A bad value is recorded, so that reading continues and finds further problems.

use std::path::PathBuf;
use std::time::Duration;

use rustls::pki_types::ServerName;

use super::keys::{CLUSTER_KEYS, KEYS};
use super::problem::{Origin, Problems};
use super::settings::Settings;
use super::value;
use super::value::Parsed;
use super::yaml::{Node, Value};

pub struct Reader {
    pub settings: Settings,
    pub problems: Problems,
    /// The origin that is reported for a missing setting: the cluster, the config file, or else the command line. It is
    /// `None` for defaults, from which any setting may be missing.
    pub whole: Option<Origin>,
}

impl Reader {
    pub(super) fn server_name(&mut self) -> Option<ServerName<'static>> {
        self.get("serverName", value::server_name)
            .or_else(|| value::server_name("kubernetes.default.svc").ok())
    }

    pub(super) fn millis(&mut self, key: &'static str, least: u64, default: u64) -> Duration {
        self.get(key, value::duration(Duration::from_millis(least))).unwrap_or(Duration::from_millis(default))
    }

    pub(super) fn path(&mut self, key: &'static str) -> Option<(PathBuf, Origin)> {
        let path = self.get(key, value::path)?;
        let origin = self.node(key)?.origin;
        Some((origin.folder().join(path), origin))
    }

    pub(super) fn get<T>(&mut self, key: &'static str, parse: impl Fn(&str) -> Parsed<T>) -> Option<T> {
        let node = self.node(key)?;
        self.scalar(key, &node, parse)
    }

    pub(super) fn list<T>(&mut self, key: &'static str, parse: impl Fn(&str) -> Parsed<T>) -> Vec<T> {
        let items = self.items(key);
        items
            .iter()
            .enumerate()
            .filter_map(|(i, item)| self.scalar(&format!("{key}[{i}]"), item, &parse))
            .collect()
    }

    /// Returns the items of a list setting. A single value counts as a list of one.
    pub(super) fn items(&self, key: &'static str) -> Vec<Node> {
        match self.node(key) {
            Some(Node { value: Value::List(items), .. }) => items,
            other => Vec::from_iter(other),
        }
    }

    pub(super) fn scalar<T>(
        &mut self,
        key: &str,
        node: &Node,
        parse: impl Fn(&str) -> Parsed<T>,
    ) -> Option<T> {
        let (fault, remedy) = match &node.value {
            Value::Text(text) => match parse(text.trim()) {
                Ok(value) => return Some(value),
                // The value is not echoed, because a URL's user part may hold a password.
                Err(remedy) if text.contains('@') => ("this value is not valid".to_owned(), remedy),
                Err(remedy) => (format!("{text:?} is not valid"), remedy),
            },
            Value::Null => ("it is empty".to_owned(), "give it a value or remove it".to_owned()),
            _ => (
                "it is a list or a map".to_owned(),
                "write one value, in quotes if it starts with a bracket".to_owned(),
            ),
        };
        self.problems.add(&node.origin, key, fault, remedy);
        None
    }

    /// Returns a setting's node. A key with no value counts as not set.
    pub(super) fn node(&self, key: &'static str) -> Option<Node> {
        debug_assert!(KEYS.contains(&key) || CLUSTER_KEYS.contains(&key), "{key} is missing from KEYS");
        self.settings.get(key).filter(|node| !matches!(node.value, Value::Null)).cloned()
    }

    pub(super) fn missing(&mut self, key: &str, remedy: &str) {
        if let Some(whole) = &self.whole {
            self.problems.add(whole, key, "not set", remedy);
        }
    }
}
