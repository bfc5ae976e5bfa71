//! Gathers the settings of the file and the flags under their keys. Flags win.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::keys::{KEYS, keys_in, nearest_key};
use super::problem::{Origin, Problems};
use super::read::{Invalid, read_config};
use super::reader::{Reader, Settings};
use super::types::Config;
use super::yaml::{self, Node, Value};

/// The sources of a configuration. They are kept so that a reload applies the same flags again.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    pub file: Option<PathBuf>,
    pub flags: Vec<Flag>,
}

/// A command-line flag, with the config key that it overrides.
#[derive(Clone, Debug)]
pub struct Flag {
    pub name: &'static str,
    pub key: &'static str,
    /// The flag's values. There are several only if the flag may be repeated.
    pub values: Vec<String>,
}

impl Sources {
    pub fn load(&self) -> Result<Config, Invalid> {
        let unreadable = |path: &Path, error: std::io::Error| {
            let mut problems = Problems::default();
            let fault = format!("cannot read {}: {error}", path.display());
            problems.add(&Origin::Flag("--config"), "", fault, "check the path and its permissions");
            Invalid { problems, pki: None }
        };
        let contents = self.file.as_deref().map(|path| std::fs::read(path).map_err(|e| unreadable(path, e)));
        self.parse(&contents.transpose()?.unwrap_or_default())
    }

    /// Does the same as `load`, but takes the file's contents instead of reading them.
    pub fn parse(&self, contents: &[u8]) -> Result<Config, Invalid> {
        let (mut settings, mut problems) = (Settings::new(), Problems::default());
        let mut whole = Origin::CommandLine;
        if let Some(path) = self.file.as_deref().map(Arc::<Path>::from) {
            let Some(root) = yaml::parse(&path, contents, &mut problems) else {
                return Err(Invalid { problems, pki: None });
            };
            whole = root.origin.clone();
            collect("", root, &mut settings, &mut problems);
        }
        for flag in &self.flags {
            let node = |value| Node { origin: Origin::Flag(flag.name), value };
            let value = match flag.values.as_slice() {
                [one] => Value::Text(one.clone()),
                many => Value::List(many.iter().map(|text| node(Value::Text(text.clone()))).collect()),
            };
            settings.insert(flag.key, node(value));
        }
        read_config(&mut Reader { settings, problems, whole })
    }
}

fn collect(section: &str, node: Node, settings: &mut Settings, problems: &mut Problems) {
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
            let keys = keys_in(section).collect::<Vec<_>>().join(", ");
            let remedy = format!("indent its keys on the lines below it: {keys}");
            return problems.add(&node.origin, section, "this is a section, not a value", remedy);
        }
    };
    for (name, node) in entries {
        let key = if section.is_empty() { name } else { format!("{section}.{name}") };
        if let Some(known) = KEYS.iter().find(|known| **known == key) {
            let origin = node.origin.clone();
            if let Some(Node { origin: Origin::File { line, .. }, .. }) = settings.insert(known, node) {
                problems.add(&origin, &key, format!("already set on line {line}"), "remove one of the two");
            }
        } else if keys_in(&key).next().is_some() {
            collect(&key, node, settings, problems);
        } else {
            problems.add(&node.origin, &key, "unknown key", format!("did you mean {}?", nearest_key(&key)));
        }
    }
}
