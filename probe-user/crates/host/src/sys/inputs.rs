//! The files that this run has read, so that its output overwrites none of them.

use std::collections::BTreeSet;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;

use crate::error::{Error, Result};

static READ: Mutex<BTreeSet<(u64, u64)>> = Mutex::new(BTreeSet::new());

/// The device and the inode, which are the same by whatever path a file is reached.
pub fn identity(file: &Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}

pub fn note(file: &Metadata) {
    if let Ok(mut read) = READ.lock() {
        read.insert(identity(file));
    }
}

pub fn open(path: impl AsRef<Path>) -> io::Result<File> {
    let file = File::open(path)?;
    note(&file.metadata()?);
    Ok(file)
}

pub fn refuse_as_output(path: &Path) -> Result<()> {
    let output = path.metadata().ok().filter(Metadata::is_file);
    if output.is_some_and(|file| READ.lock().is_ok_and(|read| read.contains(&identity(&file)))) {
        let message = format!("-o would overwrite {}, which this command needs", path.display());
        return Err(Error::request(message).hint("name another file"));
    }
    Ok(())
}
