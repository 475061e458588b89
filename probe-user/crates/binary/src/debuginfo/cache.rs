//! The folder that keeps indexes and downloads, by build-id.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{fs, io};

use probe_host::error::{Error, Result};
use probe_host::notice;
use probe_host::sys::own_files;

/// The cache that root uses if its home folder really belongs to another user, as under `sudo -E`.
const SYSTEM_CACHE: &str = "/var/cache/bprobe";
pub const ELSEWHERE: &str = "set BPROBE_CACHE to a folder of your own";

/// The folder, or why there is none.
pub fn choose_root() -> Result<PathBuf> {
    let variable =
        |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let usual = || {
        let caches =
            variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let usual = caches?.join("bprobe");
        Some(if own_files::weak_link(&usual).is_some() { SYSTEM_CACHE.into() } else { usual })
    };
    let root = variable("BPROBE_CACHE").or_else(usual);
    let root = root.ok_or_else(|| Error::system("there is no home folder for the cache"))?;
    match own_files::weak_link(&root) {
        Some(weak) => Err(Error::system(format!(
            "root doesn't use the cache {}, since another user can change {}",
            root.display(),
            weak.display()
        ))),
        None => Ok(root),
    }
}

fn root() -> Option<&'static Path> {
    static ROOT: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
        choose_root().map_err(|error| notice::warn_about(&error.hint(ELSEWHERE))).ok()
    });
    ROOT.as_deref()
}

/// Where a binary's files go.
pub fn folder(build_id: &[u8]) -> Option<PathBuf> {
    Some(root()?.join(hex::encode(build_id)))
}

/// The number in a control file at the top of the cache.
pub fn setting(name: &str) -> Option<u64> {
    own_files::read_text(&root()?.join(name))?.trim().parse().ok()
}

/// One binary's folder.
pub struct Entry {
    pub build_id: String,
    pub folder: PathBuf,
}

const REGISTERED: &str = "registered";
const INDEXED: &str = "indexed";

/// Notes where a binary is, so that its markers can be found without naming it.
pub fn register(build_id: &[u8], path: &str) -> io::Result<()> {
    own_files::write(&folder(build_id).ok_or(io::ErrorKind::NotFound)?.join(REGISTERED), |file| {
        file.write_all(path.as_bytes())
    })
}

/// Keeps an index, and a note of the file that it is of.
pub(crate) fn write_index(path: &Path, parts: &[&[u8]], of: &Path) -> io::Result<()> {
    own_files::write(path, |file| parts.iter().try_for_each(|part| file.write_all(part)))?;
    remove_oldest_beside(path);
    own_files::write(&path.with_file_name(INDEXED), |file| {
        file.write_all(of.as_os_str().as_encoded_bytes())
    })
}

/// Each copy of a build, and each change of one, has indexes of its own.
fn remove_oldest_beside(index: &Path) {
    const MOST_INDEXES: usize = 12;
    let listed = index.parent().and_then(|folder| folder.read_dir().ok());
    let paths = listed.into_iter().flatten().flatten().map(|entry| entry.path());
    let mut indexes = Vec::from_iter(paths.filter(|path| path.extension() == index.extension()));
    indexes.sort_by_cached_key(|path| path.metadata().and_then(|file| file.modified()).ok());
    for stale in indexes.iter().rev().skip(MOST_INDEXES) {
        // Another run may have been quicker.
        let _ = fs::remove_file(stale);
    }
}

/// The folders that we made: whatever else is there is not ours to list or remove.
pub fn entries() -> impl Iterator<Item = Entry> {
    let is_ours = |name: &String| name.len() >= 16 && hex::decode(name).is_ok();
    let entry = |listed: fs::DirEntry| {
        Some(Entry {
            build_id: listed.file_name().into_string().ok().filter(is_ours)?,
            folder: listed.path(),
        })
    };
    let mut entries: Vec<Entry> = root()
        .and_then(|root| fs::read_dir(root).ok())
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(entry)
        .collect();
    entries.sort_by(|a, b| a.build_id.cmp(&b.build_id));
    entries.into_iter()
}

impl Entry {
    pub fn registered(&self) -> Option<String> {
        own_files::read_text(&self.folder.join(REGISTERED))
    }

    pub fn indexed(&self) -> Option<String> {
        own_files::read_text(&self.folder.join(INDEXED))
    }
}
