//! Checks the rules of the source layout that the compiler does not.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// Returns each file under `src/` with its code, without comments and without its unit tests.
fn sources() -> BTreeMap<PathBuf, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut found, mut folders) = (BTreeMap::new(), vec![root.clone()]);
    while let Some(folder) = folders.pop() {
        for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() {
                folders.push(path);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                let text = std::fs::read_to_string(&path).unwrap();
                let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
                let code: Vec<_> = code.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
                found.insert(path.strip_prefix(&root).unwrap().to_owned(), code.join("\n"));
            }
        }
    }
    assert!(found.len() > 100, "the sources were not found");
    found
}

fn first_word(text: &str) -> &str {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
}

/// Returns the modules that `code` names right after `prefix`, as in `super::a::B` or `super::{a, b}`.
fn modules_after<'a>(code: &'a str, prefix: &str) -> Vec<&'a str> {
    let names = |path: &'a str| match path.strip_prefix('{') {
        Some(list) => {
            list.split('}').next().unwrap().split(',').map(|name| first_word(name.trim())).collect()
        }
        None => vec![first_word(path)],
    };
    code.split(prefix).skip(1).flat_map(names).collect()
}

#[test]
fn no_folders_or_files_import_each_other_in_a_circle() {
    let mut imports: BTreeMap<PathBuf, BTreeSet<PathBuf>> = BTreeMap::new();
    for (path, code) in sources() {
        let module = path.with_extension("");
        let top: PathBuf = module.iter().take(1).collect();
        let others =
            modules_after(&code, "crate::").into_iter().map(PathBuf::from).filter(|other| *other != top);
        imports.entry(top.clone()).or_default().extend(others);
        let siblings =
            modules_after(&code, "super::").into_iter().map(|sibling| module.with_file_name(sibling));
        imports.entry(module.clone()).or_default().extend(siblings);
    }
    // A module that imports none of those that are left cannot be part of a circle.
    loop {
        let left: BTreeSet<_> = imports.keys().cloned().collect();
        imports.retain(|_, imported| !imported.is_disjoint(&left));
        if imports.len() == left.len() {
            break;
        }
    }
    assert!(imports.is_empty(), "these are in a circle, or import one: {:?}", imports.keys());
}

#[test]
fn a_types_own_methods_are_in_the_file_that_defines_it() {
    for (path, code) in sources() {
        for line in code.lines().filter(|line| line.starts_with("impl ") && !line.contains(" for ")) {
            let name = first_word(&line["impl ".len()..]);
            let is_defined =
                ["struct", "enum"].iter().any(|keyword| code.contains(&format!("{keyword} {name}")));
            assert!(is_defined, "{} has methods of {name}", path.display());
        }
    }
}

#[test]
fn only_tokios_clock_is_read() {
    for (path, code) in sources() {
        let mut from_std = code.split("std::time::").skip(1).map(|rest| rest.lines().next().unwrap());
        assert!(
            !from_std.any(|names| names.contains("Instant")),
            "tests cannot pause the clock of {}",
            path.display()
        );
    }
}
