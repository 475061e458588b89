//! Reading the machine's own files, also from inside a pod that shares its pids.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::error::{Doing, Error, Result};
use crate::sys::inputs::identity;

const LARGEST_FILE: u64 = 64 << 20;

pub struct Machine {
    pub root: PathBuf,
}

impl Machine {
    /// The machine's files are those that its first process sees.
    pub fn find() -> Result<Self> {
        let (ours, theirs) = (Path::new("/"), Path::new("/proc/1/root"));
        let run_of = |root: &Path| fs::metadata(root.join("run")).map(|it| identity(&it));
        let mounts_of = |pid: &str| fs::read(format!("/proc/{pid}/mountinfo")).ok();
        let root = match run_of(theirs) {
            Ok(run) if run_of(ours).ok() != Some(run) => theirs,
            Err(cause)
                if cause.kind() == ErrorKind::PermissionDenied
                    && std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
                    && mounts_of("1") != mounts_of("self") =>
            {
                let error =
                    Error::system(format!("can't look for containers in /proc/1/root: {cause}"));
                return Err(error.hint("give the pod SYS_PTRACE, and no AppArmor profile"));
            }
            _ => ours,
        };
        Ok(Self { root: root.to_owned() })
    }

    /// Where we find what the machine calls `path`.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        // The link /var/run is absolute, so it would lead back to our own root.
        match path.strip_prefix("/var/run") {
            Ok(rest) => self.root.join("run").join(rest),
            Err(_) => self.root.join(path.strip_prefix("/").unwrap_or(path)),
        }
    }
}

/// A file that is gone is no error, since containers end at any time.
pub fn unless_gone<T>(outcome: io::Result<T>, path: &Path) -> Result<Option<T>> {
    let kind = outcome.as_ref().err().map(io::Error::kind);
    match kind {
        Some(ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        Some(ErrorKind::PermissionDenied) => in_state(outcome, path)
            .map(Some)
            .map_err(|error| error.hint("only root can see containers; run bprobe with sudo")),
        _ => in_state(outcome, path).map(Some),
    }
}

fn in_state<T, E: std::fmt::Display + 'static>(outcome: Result<T, E>, path: &Path) -> Result<T> {
    outcome.doing(|| format!("read the container runtime's state in {}", path.display()))
}

/// The names and paths of the folders in a folder.
pub fn subfolders(path: &Path) -> Result<Vec<(String, PathBuf)>> {
    let entries = unless_gone(fs::read_dir(path), path)?.into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    Ok(folders.filter_map(|it| Some((it.file_name().into_string().ok()?, it.path()))).collect())
}

/// Gives nothing for a file that is gone, or not yet written to its end.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let mut text = Vec::new();
    let file = crate::sys::regular_file::open_briefly(path);
    let read = file.and_then(|file| file.take(LARGEST_FILE).read_to_end(&mut text));
    if unless_gone(read, path)?.is_none() {
        return Ok(None);
    }
    match serde_json::from_slice(&text) {
        Err(cause) if cause.is_eof() => Ok(None),
        parsed => in_state(parsed, path).map(Some).map_err(|error| {
            error.hint("remove that container, or name the processes with --cgroup or -p")
        }),
    }
}
