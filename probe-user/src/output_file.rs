//! Opening the file of `-o`. A trace holds other programs' data, so only its owner may read it.

use std::fs::{File, Metadata, OpenOptions, Permissions};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

use probe_host::notice;
use probe_host::sys::inputs::identity;

const OWNER_ONLY: u32 = 0o600;
const GROUP_AND_OTHERS: u32 = 0o077;
const WRITABLE_BY_ALL: u32 = 0o002;

/// Opens or creates the file, and tells whether it is new. An old one is unchanged until `clear`.
pub(crate) fn open(path: &Path) -> io::Result<(File, bool)> {
    let mut options = OpenOptions::new();
    options.write(true).mode(OWNER_ONLY);
    if let Ok(file) = options.clone().create_new(true).open(path) {
        give_to_sudo_user(&file, path);
        return Ok((file, true));
    }
    // Opening a FIFO waits for its reader, so the owner is checked before as well as after.
    path.metadata().map_or(Ok(()), |found| refuse_planted(&found, path))?;
    let file = options.create(true).truncate(false).open(path)?;
    refuse_planted(&file.metadata()?, path)?;
    Ok((file, false))
}

/// Empties an old file and makes it private. Devices and FIFOs keep no data, and are left alone.
pub(crate) fn clear(file: &File) -> io::Result<()> {
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Ok(());
    }
    if metadata.mode() & GROUP_AND_OTHERS != 0 && !is_standard_stream(&metadata) {
        match file.set_permissions(Permissions::from_mode(metadata.mode() & 0o700)) {
            Ok(()) => {}
            // Some file systems, such as FAT, have one mode for all their files.
            Err(cause) if is_ours(&metadata) => notice::warn(format_args!(
                "other users can read the output, since its mode can't be changed: {cause}"
            )),
            Err(_) => return Err(belongs_to_another(&metadata)),
        }
    }
    file.set_len(0)
}

/// Opens the file for output that is ready to be written.
pub(crate) fn create(path: &Path) -> io::Result<File> {
    let (file, _) = open(path)?;
    clear(&file).map(|()| file)
}

/// A standard stream as a file of its own, without the buffer of std.
pub(crate) fn duplicate(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

/// With `-o /dev/stdout`, the shell has made the file, and its mode is the user's choice.
fn is_standard_stream(file: &Metadata) -> bool {
    let is_it = |stream: BorrowedFd<'_>| {
        rustix::fs::fstat(stream).is_ok_and(|it| (it.st_dev, it.st_ino) == identity(file))
    };
    is_it(io::stdout().as_fd()) || is_it(io::stderr().as_fd())
}

/// In a folder such as /tmp, anyone can put a file or a FIFO where a trace is going to be written.
fn refuse_planted(file: &Metadata, path: &Path) -> io::Result<()> {
    let is_shared = |path: &Path| folder_of(path).is_some_and(|it| is_open_to_all(&it));
    let is_in_shared_folder =
        || is_shared(path) || path.canonicalize().is_ok_and(|real| is_shared(&real));
    if is_ours(file) || file.uid() == 0 || is_standard_stream(file) || !is_in_shared_folder() {
        return Ok(());
    }
    Err(belongs_to_another(file))
}

fn belongs_to_another(file: &Metadata) -> io::Error {
    let owner = file.uid();
    io::Error::other(format!("it belongs to user {owner}, who could read it; name another file"))
}

fn is_ours(file: &Metadata) -> bool {
    file.uid() == rustix::process::geteuid().as_raw()
        || sudo_user().is_some_and(|(uid, _)| uid == file.uid())
}

/// Lets the user who ran `sudo` read the file, in a folder where they could have created it.
fn give_to_sudo_user(file: &File, path: &Path) {
    if let Some((uid, gid)) = sudo_user()
        && folder_of(path).is_some_and(|folder| folder.uid() == uid || is_open_to_all(&folder))
    {
        // If this fails the file stays root's, which is no less private.
        let _ = fchown(file, Some(uid), gid);
    }
}

fn sudo_user() -> Option<(u32, Option<u32>)> {
    let id = |name| std::env::var(name).ok()?.parse().ok();
    Some((id("SUDO_UID").filter(|_| rustix::process::geteuid().is_root())?, id("SUDO_GID")))
}

fn folder_of(path: &Path) -> Option<Metadata> {
    std::path::absolute(path).ok()?.parent()?.metadata().ok()
}

fn is_open_to_all(folder: &Metadata) -> bool {
    folder.mode() & WRITABLE_BY_ALL != 0
}
