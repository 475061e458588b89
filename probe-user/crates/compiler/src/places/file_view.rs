//! The file system as a process sees it. In a container, that differs from our own view.

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use probe_host::sys::{inputs, maps, regular_file};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

#[derive(Clone, Debug)]
pub struct FoundFile {
    /// Its path as the process sees it.
    pub path: PathBuf,
    /// A path by which we can open the same file, even if it was deleted or is in a container.
    pub reachable: PathBuf,
    /// How we get to the process's other files, if they are not ours.
    pub root: Option<PathBuf>,
}

impl FoundFile {
    pub fn local(path: &Path) -> Self {
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        Self { reachable: path.clone(), path, root: None }
    }

    /// What a process finds at an absolute path. One that has ended finds nothing.
    pub fn seen_by(pid: u32, path: &Path) -> Option<Self> {
        let found = FileView { root: foreign_root(pid), ..FileView::default() }.find(path);
        // Without a root, the search has looked at our own files. So this comes after it.
        found.filter(|_| pid == std::process::id() || maps::proc_folder(pid).join("root").exists())
    }

    /// A file that a running process has mapped.
    pub fn mapped(pid: u32, mapping: &maps::Mapping) -> Self {
        let root = foreign_root(pid);
        let by_path =
            root.as_ref().map_or_else(|| mapping.path.clone(), |root| below(root, &mapping.path));
        let by_mapping = maps::proc_folder(pid)
            .join(format!("map_files/{:x}-{:x}", mapping.range.start, mapping.range.end));
        let is_still_there = !mapping.is_deleted
            && identity(&by_mapping).is_none_or(|mapped| identity(&by_path) == Some(mapped));
        Self {
            path: mapping.path.clone(),
            reachable: if is_still_there { by_path } else { by_mapping },
            root,
        }
    }
}

/// The default is our own view.
#[derive(Clone, Default)]
pub(super) struct FileView {
    /// How we get to the process's root, if that is not ours.
    pub(super) root: Option<PathBuf>,
    /// Where its relative paths start.
    pub(super) current_folder: PathBuf,
}

impl FileView {
    pub(super) fn of_process(pid: u32) -> Self {
        let current_folder = maps::proc_folder(pid).join("cwd").read_link().unwrap_or_default();
        Self { root: foreign_root(pid), current_folder }
    }

    /// The file or folder at a path, with all links followed. It never leads out of the root.
    pub(super) fn find(&self, path: &Path) -> Option<FoundFile> {
        let path = self.current_folder.join(path);
        let Some(root) = &self.root else { return path.exists().then(|| FoundFile::local(&path)) };
        let path = resolve_below(root, &path)?;
        Some(FoundFile { reachable: below(root, &path), path, root: Some(root.clone()) })
    }

    /// The start of a file, up to `limit` bytes.
    pub(super) fn read(&self, path: &Path, limit: u64) -> Option<Vec<u8>> {
        use std::io::Read;
        let (file, metadata) = regular_file::open(&self.find(path)?.reachable).ok()?;
        let mut bytes = Vec::new();
        file.take(limit.min(metadata.len())).read_to_end(&mut bytes).ok().map(|_| bytes)
    }

    /// The paths of a folder's entries.
    pub(super) fn list(&self, folder: &Path) -> Vec<PathBuf> {
        let entries = self.find(folder).and_then(|found| found.reachable.read_dir().ok());
        entries.into_iter().flatten().flatten().map(|it| folder.join(it.file_name())).collect()
    }
}

pub(super) fn identity(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().as_ref().map(inputs::identity)
}

fn below(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

/// The way into a process's files, if it has other mounts or another root than we do.
fn foreign_root(pid: u32) -> Option<PathBuf> {
    let folder = maps::proc_folder(pid);
    let differs = |entry: &str| {
        identity(&folder.join(entry))
            .is_some_and(|its| identity(Path::new(&format!("/proc/self/{entry}"))) != Some(its))
    };
    (differs("ns/mnt") || differs("root")).then(|| folder.join("root"))
}

/// Follows the links in a path as a process with that root would.
fn resolve_below(root: &Path, path: &Path) -> Option<PathBuf> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let folder = rustix::fs::open(root, flags, Mode::empty()).ok()?;
    match rustix::fs::openat2(&folder, path, flags, Mode::empty(), ResolveFlags::IN_ROOT) {
        Ok(file) => {
            let real = std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?;
            let real_root = root.read_link().unwrap_or_else(|_| root.to_owned());
            Some(Path::new("/").join(real.strip_prefix(real_root).unwrap_or(&real)))
        }
        // A seccomp filter forbids the call. A link with an absolute target would lead to our files.
        Err(Errno::NOSYS | Errno::PERM) => {
            let leads_out = |step: &Path| {
                step.parent().is_some()
                    && below(root, step).read_link().is_ok_and(|target| target.is_absolute())
            };
            (below(root, path).exists() && !path.ancestors().any(leads_out)).then(|| path.into())
        }
        Err(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_link_never_leads_out_of_the_root() {
        let root = tempfile::tempdir().unwrap();
        symlink("/etc", root.path().join("link")).unwrap();
        let view = FileView { root: Some(root.path().into()), current_folder: "/".into() };
        assert!(view.find(Path::new("/link/passwd")).is_none());
        assert!(view.list(Path::new("/etc")).is_empty());
    }
}
