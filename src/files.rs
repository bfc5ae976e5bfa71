//! Reads and writes files, with errors that name them. A write is atomic.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

pub const PUBLIC: u32 = 0o644;
pub const SECRET: u32 = 0o600;
const MAX_SIZE: u64 = 16 << 20;

pub fn read(path: &Path) -> Result<String, String> {
    fs::read_to_string(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
}

/// Reads a proxy's config, or a file that it names. Such files often have comments in another encoding.
pub fn read_proxy_file(path: &Path) -> Result<String, String> {
    let bytes = read_limited(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
}

/// Reads a file of `stateDir`. Returns `None` if there is no such folder, or no such file in it.
pub fn read_state(dir: Option<&Path>, name: &str) -> Result<Option<Vec<u8>>, String> {
    match dir.map(|dir| read_limited(&dir.join(name))).transpose() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map_err(|error| error.to_string()),
    }
}

pub fn make_folder(path: &Path) -> Result<(), String> {
    fs::create_dir_all(path).map_err(|error| format!("cannot make {}: {error}", path.display()))
}

/// Fails if `path` exists, unless `force` is set. Call it for every file before writing the first, so that a
/// refusal leaves nothing half done.
pub fn check_can_write(path: &Path, force: bool) -> Result<(), String> {
    if force || path.symlink_metadata().is_err() { Ok(()) } else { Err(exists(path)) }
}

/// Writes a file atomically. A replaced file keeps its owner, and a symlink is followed instead of being replaced.
pub fn write(path: &Path, contents: &str, mode: u32, force: bool) -> Result<(), String> {
    let write = || -> io::Result<()> {
        let path = if force { path.canonicalize().unwrap_or(path.into()) } else { path.into() };
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new("")))?;
        file.write_all(contents.as_bytes())?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        if let Some(old) = path.metadata().ok().filter(|_| force) {
            std::os::unix::fs::fchown(file.as_file(), Some(old.uid()), Some(old.gid()))?;
        }
        file.as_file().sync_all()?;
        if force { file.persist(&path) } else { file.persist_noclobber(&path) }
            .map(drop)
            .map_err(|failed| failed.error)
    };
    write().map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => exists(path),
        _ => format!("cannot write {}: {error}", path.display()),
    })
}

pub fn read_limited(path: &Path) -> io::Result<Vec<u8>> {
    read_at_most(path, MAX_SIZE)
}

/// `max` is a whole number of MiB.
pub fn read_at_most(path: &Path, max: u64) -> io::Result<Vec<u8>> {
    // With the right room a file takes two reads, where it would take eight. Thousands are polled twice a second.
    let file = fs::File::open(path)?;
    let mut bytes = Vec::with_capacity(file.metadata()?.len().min(max) as usize);
    file.take(max + 1).read_to_end(&mut bytes)?;
    match bytes.len() as u64 <= max {
        true => Ok(bytes),
        false => Err(io::Error::other(format!("it is larger than {} MiB", max >> 20))),
    }
}

fn exists(path: &Path) -> String {
    format!("{} exists; add --force to replace it", path.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn saved_state_may_be_absent_and_must_not_be_endless() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(read_state(Some(folder.path()), "state"), Ok(None));
        std::os::unix::fs::symlink("/dev/zero", folder.path().join("state")).unwrap();
        assert_eq!(read_state(Some(folder.path()), "state"), Err("it is larger than 16 MiB".into()));
    }
}
