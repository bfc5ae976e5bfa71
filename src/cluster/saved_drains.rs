//! Keeps the drained backends in `stateDir`, so that they stay drained through a restart.
//!
//! The file is `drains.json`: `{"version":1,"drained":["10.0.0.1:6443"]}`. No fault of it stops the gateway.

use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::config::{ClusterConfig, Endpoint};
use crate::files;

#[derive(Deserialize, Serialize)]
struct Stored {
    version: u32,
    #[serde(default)]
    drained: Vec<String>,
}

pub fn load(config: &ClusterConfig) -> Vec<Endpoint> {
    let dir = config.state_dir();
    let loaded = files::read_state(dir.as_deref(), FILE)
        .and_then(|text| text.map_or(Ok(Vec::new()), |text| parse(&text)));
    loaded.unwrap_or_else(|why| {
        tracing::warn!(
            cluster = config.name(),
            file = dir.unwrap_or_default().join(FILE).to_str(),
            reason = why.as_str(),
            "cannot read the saved drains; no backend is drained"
        );
        Vec::new()
    })
}

/// Writes the file whenever the drains differ from those that were `loaded` or last written.
pub async fn keep_saving(
    config: Arc<ClusterConfig>,
    loaded: Vec<Endpoint>,
    mut drains: watch::Receiver<Vec<Endpoint>>,
) {
    let Some(dir) = config.state_dir() else { return };
    if *drains.borrow() != loaded {
        drains.mark_changed();
    }
    while drains.changed().await.is_ok() {
        let (folder, drained) = (dir.clone(), drains.borrow_and_update().clone());
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || save(&folder, &drained)).await {
            tracing::warn!(
                cluster = config.name(),
                error = error.as_str(),
                "cannot save the drains; a restart would forget the last change"
            );
        }
    }
}

fn parse(contents: &[u8]) -> Result<Vec<Endpoint>, String> {
    match serde_json::from_slice(contents).map_err(|error| error.to_string())? {
        Stored { version: 1, drained } => drained.iter().map(|name| Endpoint::parse(name)).collect(),
        Stored { version, .. } => Err(format!("it has format {version}, which is from a later release")),
    }
}

fn save(dir: &Path, drained: &[Endpoint]) -> Result<(), String> {
    let stored = Stored { version: 1, drained: drained.iter().map(ToString::to_string).collect() };
    files::make_folder(dir)?;
    files::write(&dir.join(FILE), &serde_json::json!(stored).to_string(), files::SECRET, true)
}

const FILE: &str = "drains.json";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_stays_readable_and_anything_else_names_its_cause() {
        let sample = r#"{"version":1,"drained":["10.0.0.1:6443","[fd00::1]:7443"],"later":true}"#;
        let names: Vec<_> = parse(sample.as_bytes()).unwrap().iter().map(ToString::to_string).collect();
        assert_eq!(names, ["10.0.0.1:6443", "[fd00::1]:7443"]);
        for (text, cause) in [
            (r#"{"version":2}"#, "later release"),
            (r#"{"version":1,"drained":["a b"]}"#, "DNS name"),
            (r#"{"version":1,"dra"#, "EOF"),
        ] {
            assert!(parse(text.as_bytes()).unwrap_err().contains(cause), "{text}");
        }
    }
}
