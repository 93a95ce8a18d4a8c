//! A launch's private folder, for the shards' sockets and scratch files.

use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use shardline_router::types::Problem;
use tempfile::TempDir;

/// Locked for as long as its launcher lives, which tells a folder in use from one that SIGKILL left behind.
const LOCK: &str = "shardline.lock";
/// A socket's path holds 107 bytes, and the folder's random suffix and the socket's name take their part.
const MAX_PREFIX_BYTES: usize = 85;

pub struct SocketFolder {
    folder: TempDir,
    _lock: File,
}

impl SocketFolder {
    pub fn new(prefix: Option<&Path>) -> Result<Self, Problem> {
        let usual = Some(std::env::temp_dir().join("shardline")).filter(|prefix| fits(prefix));
        let prefix = prefix.map(Path::to_owned).or(usual).unwrap_or_else(|| "/tmp/shardline".into());
        Self::create(&prefix).map_err(|error| {
            let cause = format!("Cannot make the shard's socket folder at {}: {error}", prefix.display());
            match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                    Problem::new(cause, "Free some space there, or set TMPDIR to another folder")
                }
                _ => Problem::new(cause, "Give --shard-uds-path a writable place"),
            }
        })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn socket(&self, rank: u32) -> PathBuf {
        self.path().join(format!("shard-{rank}.sock"))
    }

    fn create(prefix: &Path) -> io::Result<Self> {
        let prefix = std::path::absolute(prefix)?;
        let (Some(parent), Some(name), true) = (prefix.parent(), prefix.file_name(), fits(&prefix)) else {
            return Err(io::Error::other(format!("it must be a path of at most {MAX_PREFIX_BYTES} bytes")));
        };
        let name = format!("{}-", name.display());
        let folder =
            tempfile::Builder::new().prefix(&name).permissions(Permissions::from_mode(0o700)).tempdir_in(parent)?;
        // It gets its name only once it is locked, or another launch might remove the folder as stale.
        let lock = tempfile::NamedTempFile::new_in(&folder)?;
        lock.as_file().lock()?;
        // A full disk still takes an empty file.
        writeln!(lock.as_file(), "{}", std::process::id())?;
        let lock = lock.persist(folder.path().join(LOCK))?;
        remove_stale(parent, &name, lock.metadata()?.uid());
        Ok(Self { folder, _lock: lock })
    }
}

fn fits(prefix: &Path) -> bool {
    prefix.as_os_str().len() <= MAX_PREFIX_BYTES
}

/// Removes the folders of `user`'s launches that were killed.
fn remove_stale(parent: &Path, name: &str, user: u32) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let ours = entry.file_name().to_string_lossy().starts_with(name)
            && entry.metadata().is_ok_and(|metadata| metadata.is_dir() && metadata.uid() == user);
        if ours && File::open(entry.path().join(LOCK)).is_ok_and(|lock| lock.try_lock().is_ok()) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}
