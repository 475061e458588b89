//! Safely opening an untrusted path, such as one that is written in a binary.

use std::fs::{File, Metadata, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Opens only a regular file: a pipe would wait for its writer, and a device may act on being
/// opened.
pub fn open(path: &Path) -> io::Result<(File, Metadata)> {
    regular(path.metadata()?)?;
    open_checked(path, 0)
}

/// As [`open`], for a file that is no input of the trace, and so is not noted as one.
pub fn open_briefly(path: &Path) -> io::Result<File> {
    regular(path.metadata()?)?;
    Ok(open_unnoted(path, 0)?.0)
}

/// A handle for [`open_in`], which stays valid when no path leads to the folder any more.
pub fn open_folder(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(libc::O_PATH | libc::O_DIRECTORY).open(path)
}

/// As [`open`], for a name in a folder that others can write to. It follows no symbolic link.
pub fn open_in(folder: &File, name: &str) -> io::Result<(File, Metadata)> {
    let path = Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name);
    regular(path.symlink_metadata()?)?;
    open_checked(&path, libc::O_NOFOLLOW)
}

fn regular(metadata: Metadata) -> io::Result<Metadata> {
    match metadata.is_file() {
        true => Ok(metadata),
        false => Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file")),
    }
}

fn open_checked(path: &Path, flags: i32) -> io::Result<(File, Metadata)> {
    open_unnoted(path, flags).inspect(|(_, metadata)| super::inputs::note(metadata))
}

/// The path was that of a regular file, but may lead elsewhere by now.
fn open_unnoted(path: &Path, flags: i32) -> io::Result<(File, Metadata)> {
    let flags = flags | libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = OpenOptions::new().read(true).custom_flags(flags).open(path)?;
    let metadata = regular(file.metadata()?)?;
    Ok((file, metadata))
}
