//! Turns a YAML map into settings under their dotted keys.

use std::collections::BTreeMap;

use super::keys::{keys_in, nearest_key};
use super::problem::{Origin, Problems};
use super::yaml::{Node, Value};

pub type Settings = BTreeMap<&'static str, Node>;

/// `known` are the keys that the map may have.
pub(super) fn collect(root: Node, known: &[&'static str], problems: &mut Problems) -> Settings {
    let mut settings = Settings::new();
    collect_section("", root, known, &mut settings, problems);
    settings
}

fn collect_section(
    section: &str,
    node: Node,
    known: &[&'static str],
    settings: &mut Settings,
    problems: &mut Problems,
) {
    let entries = match node.value {
        Value::Map(entries) => entries,
        Value::Null => return,
        _ if section.is_empty() => {
            return problems.add(
                &node.origin,
                "",
                "this is not a map of settings",
                "write `key: value` lines",
            );
        }
        _ => {
            let keys = keys_in(section, known).collect::<Vec<_>>().join(", ");
            let remedy = format!("indent its keys on the lines below it: {keys}");
            return problems.add(&node.origin, section, "this is a section, not a value", remedy);
        }
    };
    for (name, node) in entries {
        let key = if section.is_empty() { name } else { format!("{section}.{name}") };
        if let Some(found) = known.iter().find(|known| **known == key) {
            let origin = node.origin.clone();
            if let Some(Node { origin: Origin::File { line, .. }, .. }) = settings.insert(found, node) {
                problems.add(&origin, &key, format!("already set on line {line}"), "remove one of the two");
            }
        } else if keys_in(&key, known).next().is_some() {
            collect_section(&key, node, known, settings, problems);
        } else {
            problems.add(
                &node.origin,
                &key,
                "unknown key",
                format!("did you mean {}?", nearest_key(&key, known)),
            );
        }
    }
}
