//! Reads the environment variables that a host's files give to its programs.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use crate::config::yaml::{self, Node};
use crate::files;

pub type Variables = HashMap<String, String>;

/// Reads the variables of a Pod manifest's containers.
pub fn of_manifest(path: &Path) -> Result<Variables, String> {
    let manifest = yaml::parse_document(path, &files::read(path)?)?;
    let containers = manifest.at(&["spec", "containers"]).map_or(&[][..], Node::items);
    let entries = containers.iter().filter_map(|container| container.at(&["env"])).flat_map(Node::items);
    Ok(entries
        .filter_map(|entry| Some((entry.text_at(&["name"])?.into(), entry.text_at(&["value"])?.into())))
        .collect())
}

/// Reads a file of `NAME=value` lines, such as `/etc/environment`.
pub fn of_file(path: &Path) -> Result<Variables, String> {
    let text = files::read(path)?;
    let lines = logical_lines(&text);
    let assignments = lines.iter().filter_map(|line| line.trim_start_matches("export ").split_once('='));
    let unquoted = |value: &str| shlex::split(value).map_or(value.into(), |words| words.join(" "));
    Ok(assignments.map(|(name, value)| (name.trim().into(), unquoted(value))).collect())
}

/// Returns the variables of a systemd service, or `None` if no file defines it. `root` is `/`, except in tests.
///
/// systemd reads the unit and then its drop-ins in the order of their names, wherever they are. Later settings win,
/// an empty one clears the earlier ones, and every `EnvironmentFile` wins over every `Environment`.
pub fn of_service(root: &Path, unit: &str) -> Result<Option<Variables>, String> {
    let folders = UNIT_FOLDERS.map(|folder| root.join(folder));
    let mut drop_ins = BTreeMap::new();
    for folder in folders
        .iter()
        .flat_map(|folder| [format!("{unit}.d"), "service.d".into()].map(|name| folder.join(name)))
    {
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
            if entry.path().extension().is_some_and(|kind| kind == "conf") {
                drop_ins.entry(entry.file_name()).or_insert(entry.path());
            }
        }
    }
    let main = folders.iter().map(|folder| folder.join(unit)).find(|path| path.exists());
    if main.is_none() && drop_ins.is_empty() {
        return Ok(None);
    }
    let (mut variables, mut variable_files) = (Variables::new(), Vec::<PathBuf>::new());
    for path in main.into_iter().chain(drop_ins.into_values()) {
        for line in logical_lines(&files::read(&path)?) {
            match line.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
                Some(("Environment", "")) => variables.clear(),
                Some(("Environment", value)) => {
                    let words = shlex::split(value).unwrap_or_default();
                    let pairs = words.iter().filter_map(|word| word.split_once('='));
                    variables.extend(pairs.map(|(name, value)| (name.into(), value.into())));
                }
                Some(("EnvironmentFile", "")) => variable_files.clear(),
                Some(("EnvironmentFile", file)) => {
                    variable_files.push(root.join(file.trim_start_matches(['-', '/'])))
                }
                _ => {}
            }
        }
    }
    for path in variable_files.iter().filter(|path| path.exists()) {
        variables.extend(of_file(path)?);
    }
    Ok(Some(variables))
}

/// Joins continued lines, and leaves comments out.
fn logical_lines(text: &str) -> Vec<String> {
    let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';'])).collect();
    lines.join("\n").replace("\\\n", " ").lines().map(str::to_owned).collect()
}

/// A file in an earlier folder hides one of the same name in a later folder.
const UNIT_FOLDERS: [&str; 5] = [
    "etc/systemd/system",
    "run/systemd/system",
    "usr/local/lib/systemd/system",
    "usr/lib/systemd/system",
    "lib/systemd/system",
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_services_files_are_merged_as_systemd_merges_them() {
        let (etc, lib) = ("etc/systemd/system/k.service.d", "usr/lib/systemd/system/k.service.d");
        for (files, expected) in [
            (
                vec![(etc, "1.conf", "Environment=A=1"), (etc, "2.conf", "Environment=\"B=b, c\"")],
                "A=1 B=b, c",
            ),
            (vec![(etc, "1.conf", "Environment=A=1"), (lib, "2.conf", "Environment=A=2")], "A=2"),
            (vec![(etc, "1.conf", "Environment=A=1"), (lib, "1.conf", "Environment=B=2")], "A=1"),
            (
                vec![(etc, "1.conf", "Environment=A=1"), (etc, "2.conf", "Environment=\nEnvironment=B=2")],
                "B=2",
            ),
            (
                vec![
                    (etc, "1.conf", "Environment=A=1 \\\r\n B=2\r\n"),
                    (etc, "2.conf.bak", "Environment=A=3"),
                ],
                "A=1 B=2",
            ),
            (
                vec![
                    (etc, "1.conf", "EnvironmentFile=-/etc/k\nEnvironmentFile=-/none\nEnvironment=A=1"),
                    ("etc", "k", "A='2'"),
                ],
                "A=2",
            ),
        ] {
            let root = tempfile::tempdir().unwrap();
            for (folder, name, text) in &files {
                std::fs::create_dir_all(root.path().join(folder)).unwrap();
                std::fs::write(root.path().join(folder).join(name), text).unwrap();
            }
            let variables = of_service(root.path(), "k.service").unwrap().unwrap();
            let mut found: Vec<_> = variables.iter().map(|(name, value)| format!("{name}={value}")).collect();
            found.sort();
            assert_eq!(found.join(" "), expected, "{files:?}");
        }
    }
}
