//! Finds the real programs, and installs them first if need be.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{LazyLock, Mutex, PoisonError};

/// Returns the root of the checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Returns the path of the program `name` in `part`, which is a package that `scripts/install-parts` can install.
pub fn program(part: &str, name: &str) -> PathBuf {
    folder(part)
        .unwrap_or_else(|| panic!("{part} could not be installed; run `scripts/install-parts {part}`"))
        .join(name)
}

/// Returns the folder of `part`, installing it if necessary. If that fails, the script prints what is
/// missing, and the result is `None`.
pub fn folder(part: &str) -> Option<PathBuf> {
    static FOLDERS: LazyLock<Mutex<HashMap<String, Option<PathBuf>>>> = LazyLock::new(Mutex::default);
    let install = || {
        let output = Command::new(root().join("scripts/install-parts"))
            .arg(part)
            .stderr(Stdio::inherit())
            .output()
            .ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
    };
    FOLDERS.lock().unwrap_or_else(PoisonError::into_inner).entry(part.into()).or_insert_with(install).clone()
}

/// Builds the gateway and returns the binary's path, for programs to which cargo does not pass that path.
pub fn build_gateway(release: bool) -> PathBuf {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["build", "--bin", "evenkeel", "--message-format=json-render-diagnostics"]);
    let output = cargo
        .args(release.then_some("--release"))
        .current_dir(root())
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    assert!(output.status.success(), "the gateway did not build");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    messages.filter_map(|message| message.ok()?["executable"].as_str().map(PathBuf::from)).last().unwrap()
}
