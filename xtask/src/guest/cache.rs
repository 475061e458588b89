//! The folders that guests need, which are made once and kept for later runs.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::host;

/// The folder `shelf/name` of the cache. If it is missing, `fill` gets a folder to work in and the
/// one to fill. An interrupted run leaves nothing that a later one would trust.
pub fn folder(
    shelf: &str,
    name: &str,
    fill: impl FnOnce(&Path, &Path) -> Result<()>,
) -> Result<PathBuf> {
    let sh = host::shell()?;
    let shelf = sh.create_dir(host::cache_dir()?.join(shelf))?.canonicalize()?;
    let dir = shelf.join(name);
    let lock = File::create(shelf.join(format!("{name}.lock")))?;
    lock.lock()?;
    if !dir.exists() {
        eprintln!("Preparing {}, once", dir.display());
        let work = shelf.join(format!("{name}.partial"));
        sh.remove_path(&work)?;
        let files = sh.create_dir(work.join("files"))?;
        fill(&work, &files).with_context(|| format!("could not prepare {}", dir.display()))?;
        fs::rename(&files, &dir)?;
        sh.remove_path(&work)?;
    }
    Ok(dir)
}
