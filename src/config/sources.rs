//! Gathers the settings of the file and the flags under their keys. Flags win.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::folder::read_cluster_files;
use super::gateway::{Config, Invalid};
use super::keys::KEYS;
use super::problem::{Origin, Problems};
use super::reader::Reader;
use super::settings::{self, Settings};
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
    /// Reads the config file, and the files of `clustersDir`.
    pub fn load(&self) -> Result<Config, Invalid> {
        let config = self.parse(&self.read()?)?;
        let files = read_cluster_files(config.process.clusters_dir.as_deref());
        Ok(config.with_files(&files, &[]))
    }

    /// Returns the config file's contents, which are empty if there is no such file.
    pub fn read(&self) -> Result<Vec<u8>, Invalid> {
        let Some(path) = &self.file else { return Ok(Vec::new()) };
        std::fs::read(path).map_err(|error| {
            let fault = format!("cannot read {}: {error}", path.display());
            let problems =
                Problems::one(&Origin::Flag("--config"), "", fault, "check the path and its permissions");
            Invalid { problems, pki: None }
        })
    }

    /// Parses the config file's contents. The result has none of the clusters of `clustersDir`.
    pub fn parse(&self, contents: &[u8]) -> Result<Config, Invalid> {
        let (mut settings, mut problems) = (Settings::new(), Problems::default());
        let mut whole = Origin::CommandLine;
        if let Some(path) = self.file.as_deref().map(Arc::<Path>::from) {
            let Some(root) = yaml::parse(&path, contents, &mut problems) else {
                return Err(Invalid { problems, pki: None });
            };
            whole = root.origin.clone();
            settings = settings::collect(root, KEYS, &mut problems);
        }
        for flag in &self.flags {
            let node = |value| Node { origin: Origin::Flag(flag.name), value };
            let value = match flag.values.as_slice() {
                [one] => Value::Text(one.clone()),
                many => Value::List(many.iter().map(|text| node(Value::Text(text.clone()))).collect()),
            };
            settings.insert(flag.key, node(value));
        }
        Config::read(Reader { settings, problems, whole: Some(whole) })
    }
}
