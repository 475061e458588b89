//! The folder that keeps indexes and downloads, by build-id.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

pub(crate) fn root() -> Option<PathBuf> {
    let variable =
        |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let caches =
        || variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    variable("BPROBE_CACHE").or_else(|| Some(caches()?.join("bprobe")))
}

/// Where a binary's files go.
pub(crate) fn folder(build_id: &[u8]) -> Option<PathBuf> {
    Some(root()?.join(hex::encode(build_id)))
}

/// Opens a cached file, unless someone else could have written it.
pub(crate) fn open_trusted(path: &Path) -> Option<File> {
    let is_ours = |metadata: &fs::Metadata| {
        metadata.uid() == rustix::process::geteuid().as_raw() && metadata.mode() & 0o022 == 0
    };
    let listed =
        fs::symlink_metadata(path).ok().filter(|listed| listed.is_file() && is_ours(listed))?;
    let file = File::open(path).ok()?;
    file.metadata()
        .is_ok_and(|opened| (opened.dev(), opened.ino()) == (listed.dev(), listed.ino()))
        .then_some(file)
}

pub(crate) fn read(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    open_trusted(path)?.read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

/// Writes a file so that other runs see all of it or none.
pub(crate) fn write(
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    fill(&mut draft)?;
    draft.persist(path)?;
    Ok(())
}

/// One binary's folder.
pub(crate) struct Entry {
    pub(crate) build_id: String,
    pub(crate) folder: PathBuf,
}

const REGISTERED: &str = "registered";
const INDEXED: &str = "indexed";

/// Notes where a binary is, so that its markers can be found without naming it.
pub(crate) fn register(build_id: &[u8], path: &str) -> io::Result<()> {
    write(&folder(build_id).ok_or(io::ErrorKind::NotFound)?.join(REGISTERED), |file| {
        file.write_all(path.as_bytes())
    })
}

/// Keeps an index, and a note of the file that it is of.
pub(crate) fn write_index(path: &Path, parts: &[&[u8]], of: &Path) -> io::Result<()> {
    write(path, |file| parts.iter().try_for_each(|part| file.write_all(part)))?;
    write(&path.with_file_name(INDEXED), |file| file.write_all(of.as_os_str().as_encoded_bytes()))
}

/// The folders that we made: whatever else is there is not ours to list or remove.
pub(crate) fn entries() -> impl Iterator<Item = Entry> {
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
    pub(crate) fn registered(&self) -> Option<String> {
        String::from_utf8(read(&self.folder.join(REGISTERED))?).ok()
    }

    pub(crate) fn indexed(&self) -> Option<String> {
        String::from_utf8(read(&self.folder.join(INDEXED))?).ok()
    }
}
