//! Adapts the static Pod and the systemd unit in `deploy/` to one host.

use std::collections::BTreeSet;
use std::path::{self, Path, PathBuf};

use serde_json::json;

use crate::config::{Config, DEFAULT_ADMIN_LISTEN, DEFAULT_FILE};

pub const IMAGE: &str = concat!("localhost/evenkeel:", env!("CARGO_PKG_VERSION"));

pub fn systemd_unit(binary: &Path, config_file: &Path, config: &Config) -> Result<String, String> {
    let unit = match &config.process.state_dir {
        // The flag would override the file's setting, and the sandbox would make that folder read-only.
        Some(dir) => UNIT.replace(
            &format!(" --state-dir {STATE_DIR}\n"),
            &format!("\nReadWritePaths=-{}\n", unit_word(dir)?),
        ),
        None => UNIT.into(),
    };
    let (binary, config_file) = (unit_word(binary)?, unit_word(config_file)?);
    let pieces: Vec<_> =
        unit.split(DEFAULT_FILE).map(|piece| piece.replace("/usr/local/bin/evenkeel", &binary)).collect();
    Ok(pieces.join(&config_file))
}

/// Renders the static Pod. It mounts folders and not files, so that the gateway sees a file that is replaced
/// by a rename.
pub fn static_pod(image: &str, config_file: &Path, config: &Config) -> Result<String, String> {
    let files = config.clusters.iter().flat_map(|cluster| cluster.pki.all()).map(|file| file.path.as_path());
    let folders: Result<BTreeSet<PathBuf>, _> = files
        .chain([config_file])
        .map(|file| path::absolute(file).map(|file| file.with_file_name("")))
        .chain(config.process.clusters_dir.as_ref().map(path::absolute))
        .collect();
    let (mut mounts, mut volumes) = (String::new(), String::new());
    for (index, folder) in folders.map_err(|error| error.to_string())?.iter().enumerate() {
        let folder = json!(text(folder)?.trim_end_matches('/'));
        mounts += &format!("        - {{name: files-{index}, mountPath: {folder}, readOnly: true}}\n");
        volumes += &format!(
            "    - {{name: files-{index}, hostPath: {{path: {folder}, type: DirectoryOrCreate}}}}\n"
        );
    }
    let state_dir = json!(text(config.process.state_dir.as_deref().unwrap_or(STATE_DIR.as_ref()))?);
    mounts += &format!("        - {{name: state, mountPath: {STATE_DIR}}}\n");
    volumes += &format!("    - {{name: state, hostPath: {{path: {state_dir}, type: DirectoryOrCreate}}}}\n");
    let admin = config.process.admin_listen.unwrap_or(DEFAULT_ADMIN_LISTEN);
    let probed = if admin.ip().is_unspecified() { DEFAULT_ADMIN_LISTEN.ip() } else { admin.ip() };
    let head = POD.split_inclusive("      volumeMounts:\n").next().unwrap_or(POD);
    let head = head
        .replace(&json!(IMAGE).to_string(), &json!(image).to_string())
        .replace(r#"host: "127.0.0.1", port: 9643"#, &format!(r#"host: "{probed}", port: {}"#, admin.port()))
        // `$` is doubled, because the kubelet would expand `$(NAME)` in an argument.
        .replace(&json!(DEFAULT_FILE).to_string(), &json!(text(config_file)?.replace('$', "$$")).to_string());
    Ok(format!("{head}{mounts}  volumes:\n{volumes}"))
}

fn unit_word(path: &Path) -> Result<String, String> {
    let word = text(path)?;
    match word.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c)) {
        true => Ok(word.into()),
        false => Ok(json!(word).to_string().replace('%', "%%").replace('$', "$$")),
    }
}

fn text(path: &Path) -> Result<&str, String> {
    path.to_str()
        .ok_or_else(|| format!("{} is not UTF-8, and cannot be written into a manifest", path.display()))
}

const STATE_DIR: &str = "/run/evenkeel";
const UNIT: &str = include_str!("../../deploy/evenkeel.service");
const POD: &str = include_str!("../../deploy/static-pod.yaml");

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{ProcessConfig, Sources};

    fn minimal() -> Config {
        let sources = Sources { file: Some(DEFAULT_FILE.into()), flags: Vec::new() };
        sources.parse(include_bytes!("../../config/minimal.yaml")).unwrap()
    }

    #[test]
    fn the_usual_paths_give_the_files_in_deploy() {
        let config = minimal();
        assert_eq!(static_pod(IMAGE, DEFAULT_FILE.as_ref(), &config).unwrap(), POD);
        assert!(POD.contains(IMAGE));
        assert_eq!(
            systemd_unit("/usr/local/bin/evenkeel".as_ref(), DEFAULT_FILE.as_ref(), &config).unwrap(),
            UNIT
        );
    }

    #[test]
    fn an_odd_path_stays_one_word() {
        let config = minimal().with_process(ProcessConfig {
            state_dir: Some("/c d".into()),
            ..ProcessConfig::clone(&minimal().process)
        });
        let unit = systemd_unit("/bin/e".as_ref(), "/a b/%h$x\nUser=\"y".as_ref(), &config).unwrap();
        assert!(
            unit.contains(
                "ExecStart=/bin/e run --config \"/a b/%%h$$x\\nUser=\\\"y\"\nReadWritePaths=-\"/c d\"\n"
            ),
            "{unit}"
        );
    }
}
