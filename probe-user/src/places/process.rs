//! The files of COMMAND or the `-p` process, as it sees them.

use std::cell::OnceCell;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::loader;
use crate::debuginfo::elf::Elf;
use crate::error::{Error, Result};
use crate::notice;
use crate::sys::{inputs, maps};

#[derive(Clone, Debug)]
pub(crate) struct FoundFile {
    /// What the process calls it.
    pub(crate) path: PathBuf,
    /// How we get to the same file, even if it was deleted or is in a container.
    pub(crate) reachable: PathBuf,
    /// How we get to the process's other files, if they are not ours.
    pub(crate) root: Option<PathBuf>,
}

pub(crate) struct Process {
    pid: Option<u32>,
    command: Option<PathBuf>,
    root: Option<PathBuf>,
    files: OnceCell<Vec<FoundFile>>,
}

impl FoundFile {
    pub(crate) fn local(path: &Path) -> Self {
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        Self { reachable: path.clone(), path, root: None }
    }

    /// A file that a running process has mapped.
    pub(crate) fn mapped(pid: u32, mapping: &maps::Mapping) -> Self {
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

impl Process {
    pub(crate) fn new(pid: Option<u32>, command: Option<&Path>) -> Result<Self> {
        let missing = |pid| {
            Error::request(format!("there is no process {pid}"))
                .hint("`pgrep -a NAME` finds a process's id")
        };
        let pid = pid.map(|task| process_of(task).ok_or_else(|| missing(task))).transpose()?;
        let command = command.and_then(|command| {
            if command.components().count() > 1 {
                Some(command.to_owned())
            } else {
                on_path(command, None)
            }
        });
        Ok(Self { pid, command, root: pid.and_then(foreign_root), files: OnceCell::new() })
    }

    pub(crate) fn id(&self) -> Option<u32> {
        self.pid
    }

    pub(crate) fn command(&self) -> Option<&Path> {
        self.command.as_deref()
    }

    pub(crate) fn program(&self) -> Option<PathBuf> {
        self.pid
            .and_then(|pid| maps::proc_folder(pid).join("exe").read_link().ok())
            .map(|path| maps::without_deleted_mark(path.as_os_str().as_encoded_bytes()))
            .or_else(|| self.command.clone())
    }

    /// The program and its libraries: those that it has loaded, or will load when it starts.
    pub(crate) fn files(&self) -> &[FoundFile] {
        self.files.get_or_init(|| match (self.pid, &self.command) {
            (Some(pid), _) => {
                let mut mappings = maps::executable(pid);
                mappings.dedup_by(|a, b| a.path == b.path);
                mappings
                    .iter()
                    .filter(|mapping| mapping.path.is_absolute())
                    .map(|mapping| FoundFile::mapped(pid, mapping))
                    .collect()
            }
            (None, Some(command)) => {
                loader::with_libraries(&interpreter(command).unwrap_or_else(|| command.clone()))
            }
            (None, None) => Vec::new(),
        })
    }

    /// The files of the processes that run a program: ours if it is that program, else those it needs.
    pub(crate) fn files_of_program(&self, program: &Path) -> Vec<FoundFile> {
        let is_ours = self.files().iter().any(|file| file.reachable == program);
        if is_ours { self.files().to_vec() } else { loader::with_libraries(program) }
    }

    pub(crate) fn find(&self, name: &str) -> Result<FoundFile> {
        let typed = Path::new(name);
        let own = |test: &dyn Fn(&Path) -> bool| {
            self.files().iter().find(|file| test(&file.path)).cloned()
        };
        if name.contains('/') {
            let file = self.in_its_view(typed);
            let mapped = self.pid.and_then(|_| {
                own(&|path| {
                    path == file.path || std::path::absolute(typed).is_ok_and(|typed| path == typed)
                })
            });
            // A path through /proc says by itself whose file it means.
            let is_ours_instead = self.root.is_some()
                && file.root.is_none()
                && typed.is_absolute()
                && !typed.starts_with("/proc");
            if is_ours_instead && mapped.is_none() && file.reachable.exists() {
                notice::note(format_args!(
                    "the process sees no {name}, so the file outside its container is used"
                ));
            }
            return Ok(mapped.unwrap_or(file));
        }
        let in_library_folders = || {
            let folders = loader::system_folders(&|path| self.in_its_view(path).reachable);
            let files = folders.iter().flat_map(|folder| {
                let files = self.in_its_view(folder).reachable.read_dir().into_iter().flatten();
                files.flatten().map(move |file| folder.join(file.file_name()))
            });
            let mut libraries: Vec<_> = files.filter(|path| is_library_named(path, name)).collect();
            libraries
                .sort_by_key(|path| std::cmp::Reverse(path.file_name().map(ToOwned::to_owned)));
            libraries
                .iter()
                .map(|path| self.in_its_view(path))
                .find(|file| Elf::open(&file.reachable).is_ok())
        };
        own(&|path| path.file_name() == Some(typed.as_os_str()) || is_library_named(path, name))
            .or_else(|| on_path(typed, self.root.as_deref()).map(|path| self.in_its_view(&path)))
            .or_else(|| typed.is_file().then(|| FoundFile::local(typed)))
            .or_else(in_library_folders)
            .ok_or_else(|| {
                Error::request(format!(
                    "no program or library `{name}` is on PATH or in the library folders"
                ))
                .hint("give its path")
            })
    }

    fn in_its_view(&self, path: &Path) -> FoundFile {
        let inside = self
            .root
            .as_ref()
            .filter(|_| path.is_absolute())
            .and_then(|root| Some((root, resolve_below(root, path)?)));
        match inside {
            Some((root, path)) => {
                FoundFile { reachable: below(root, &path), path, root: Some(root.clone()) }
            }
            None => FoundFile::local(path),
        }
    }
}

/// The id of the process that a thread belongs to.
fn process_of(task: u32) -> Option<u32> {
    let status = std::fs::read(format!("/proc/{task}/status")).ok()?;
    String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok())
}

fn identity(path: &Path) -> Option<(u64, u64)> {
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
    use rustix::fs::{Mode, OFlags, ResolveFlags};
    let folder = std::fs::File::open(root).ok()?;
    match rustix::fs::openat2(
        &folder,
        path,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::IN_ROOT,
    ) {
        Ok(file) => {
            let real = std::fs::read_link(format!(
                "/proc/self/fd/{}",
                std::os::fd::AsRawFd::as_raw_fd(&file)
            ))
            .ok()?;
            Some(
                Path::new("/")
                    .join(real.strip_prefix(std::fs::read_link(root).ok()?).unwrap_or(&real)),
            )
        }
        Err(_) => below(root, path).exists().then(|| path.to_owned()),
    }
}

fn on_path(name: &Path, root: Option<&Path>) -> Option<PathBuf> {
    let is_program = |path: &PathBuf| {
        root.map_or_else(|| path.clone(), |root| below(root, path))
            .metadata()
            .is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0)
    };
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|folder| folder.join(name))
        .find(is_program)
}

/// `libc`, `c` and `libc.so` all name `libc.so.6` and `libc-2.31.so`.
fn is_library_named(path: &Path, name: &str) -> bool {
    let file = path.file_name().and_then(|file| file.to_str()).unwrap_or_default();
    let is_version = |rest: &str| {
        matches!(rest.as_bytes(), [] | [b'.', b's', b'o', ..] | [b'-' | b'.', b'0'..=b'9', ..])
    };
    file.contains(".so")
        && [Some(file), file.strip_prefix("lib")]
            .into_iter()
            .flatten()
            .any(|file| file.strip_prefix(name).is_some_and(is_version))
}

/// What a script's first line names to run it.
fn interpreter(script: &Path) -> Option<PathBuf> {
    let mut start = [0; 256];
    let length = std::io::Read::read(
        &mut script.is_file().then(|| std::fs::File::open(script).ok())??,
        &mut start,
    )
    .ok()?;
    let text = String::from_utf8_lossy(start[..length].strip_prefix(b"#!")?).into_owned();
    let mut words = text.lines().next()?.split_whitespace();
    match words.next()? {
        env if env.ends_with("/env") => {
            on_path(Path::new(words.find(|word| !word.starts_with('-'))?), None)
        }
        program => Some(program.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libraries_go_by_short_names() {
        for (file, name) in [
            ("libc.so.6", "libc"),
            ("libc.so.6", "c"),
            ("libc-2.31.so", "libc"),
            ("libstdc++.so.6.0.30", "libstdc++.so.6"),
        ] {
            assert!(is_library_named(Path::new(file), name), "{file} {name}");
        }
        for (file, name) in
            [("libcap.so.2", "libc"), ("libc-client.so.1", "libc"), ("libc.a", "libc")]
        {
            assert!(!is_library_named(Path::new(file), name), "{file} {name}");
        }
    }
}
