//! Finding the folders of cgroups of version 2.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Where version 2 is mounted. Mounts of the whole hierarchy come before those of a part of it.
pub fn roots() -> Vec<PathBuf> {
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
    let of_line = |line: &str| {
        let mut fields = line.split_once(" - cgroup2 ")?.0.split(' ').skip(3);
        Some((fields.next()? != "/", PathBuf::from(fields.next()?.replace("\\040", " "))))
    };
    let mut roots: Vec<_> = mounts.lines().filter_map(of_line).collect();
    roots.sort_by_key(|(is_part, _)| *is_part);
    roots.into_iter().map(|(_, root)| root).filter(|root| is_cgroup(root)).collect()
}

pub fn is_cgroup(folder: &Path) -> bool {
    folder.join("cgroup.controllers").exists()
}

/// `path` is the folder itself, or as /proc/PID/cgroup spells it.
pub fn folder(path: &Path) -> Option<PathBuf> {
    let within = path.strip_prefix("/").unwrap_or(path);
    let below_roots = roots().into_iter().map(|root| root.join(within));
    [path.to_owned()].into_iter().chain(below_roots).find(|folder| is_cgroup(folder))
}

/// The path below the root. A cgroup's id is the inode of its folder.
pub fn path_of(id: u64) -> Option<PathBuf> {
    let root = roots().into_iter().next()?;
    let mut unseen = vec![root.clone()];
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
