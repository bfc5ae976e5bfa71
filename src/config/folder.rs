//! Finds the clusters' files in `clustersDir`.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use super::problem::{Origin, Problems};
use crate::files;

/// Each file's contents, or the reason why it cannot be read. A folder that cannot be listed counts as such a file, so
/// that the clusters in it are not taken for removed.
pub type ClusterFiles = BTreeMap<Arc<Path>, Result<Vec<u8>, String>>;

/// Reads `NAME.yaml`, `NAME.yml` and `NAME/cluster.yaml`. A name that begins with a dot is passed over, because a mounted
/// Secret keeps its versions under such names, and editors their copies.
pub fn read_cluster_files(dir: Option<&Path>) -> ClusterFiles {
    let Some(dir) = dir else { return ClusterFiles::new() };
    list(dir).unwrap_or_else(|error| [(dir.into(), Err(error.to_string()))].into())
}

pub fn unreadable(path: Arc<Path>, why: &str) -> Problems {
    let (fault, remedy) =
        (format!("it cannot be read: {why}"), "check the path, its size and its permissions");
    Problems::one(&Origin::File { path, line: 1 }, "", fault, remedy)
}

/// Returns the name of a cluster whose file gives none.
pub(super) fn usual_name(file: &Path) -> String {
    let name = if file.ends_with(FILE_IN_FOLDER) {
        file.parent().and_then(Path::file_name)
    } else {
        file.file_stem()
    };
    name.unwrap_or_default().to_string_lossy().into_owned()
}

fn list(dir: &Path) -> io::Result<ClusterFiles> {
    let mut found = ClusterFiles::new();
    for (count, entry) in std::fs::read_dir(dir)?.enumerate() {
        if count == MAX_ENTRIES {
            return Err(io::Error::other(format!("it has more than {MAX_ENTRIES} entries")));
        }
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(b".") {
            continue;
        }
        let path = entry.path();
        let is_yaml = path.extension().is_some_and(|extension| extension == "yaml" || extension == "yml");
        let path = if is_yaml { path } else { path.join(FILE_IN_FOLDER) };
        match files::read_at_most(&path, MAX_FILE_SIZE) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
            contents => drop(found.insert(path.into(), contents.map_err(|error| error.to_string()))),
        }
    }
    Ok(found)
}

const FILE_IN_FOLDER: &str = "cluster.yaml";
/// A Secret holds no more.
const MAX_FILE_SIZE: u64 = 1 << 20;
/// Key files may lie beside the clusters' files.
const MAX_ENTRIES: usize = 20_000;
