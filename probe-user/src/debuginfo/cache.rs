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
