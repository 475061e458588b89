//! Finding the folders of cgroups of version 2.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const ROOTS: [&str; 2] = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"];

fn is_cgroup(folder: &Path) -> bool {
    folder.join("cgroup.controllers").exists()
}

/// `path` is the folder itself, or as /proc/PID/cgroup spells it.
pub fn folder(path: &Path) -> Option<PathBuf> {
    let within = path.strip_prefix("/").unwrap_or(path);
    let below_roots = ROOTS.map(|root| Path::new(root).join(within));
    [path.to_owned()].into_iter().chain(below_roots).find(|folder| is_cgroup(folder))
}

/// The path below the root. A cgroup's id is the inode of its folder.
pub fn path_of(id: u64) -> Option<PathBuf> {
    let root = ROOTS.into_iter().map(Path::new).find(|root| is_cgroup(root))?;
    let mut unseen = vec![root.to_owned()];
    while let Some(folder) = unseen.pop() {
        if fs::metadata(&folder).is_ok_and(|metadata| metadata.ino() == id) {
            return folder.strip_prefix(root).ok().map(Path::to_owned);
        }
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        unseen.extend(folders.map(|entry| entry.path()));
    }
    None
}
