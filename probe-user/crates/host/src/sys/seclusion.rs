//! Cutting one thread off from the file system.
#![allow(unsafe_code)]

use std::io;

use rustix::thread::UnshareFlags;

use super::rights;

/// From now on this thread finds no file by an absolute path. The other threads are not affected.
pub fn hide_files_from_this_thread() -> io::Result<()> {
    if rights::is_under_seccomp() {
        // A filter may answer either call by killing the process.
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    // SAFETY: only the root and the current folder are unshared; descriptors stay the process's.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }?;
    // Every Linux has this folder, and nobody can put anything there.
    Ok(rustix::process::chroot("/proc/self/fdinfo")?)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn only_that_thread_loses_sight() {
        if rights::is_under_seccomp() {
            return assert!(hide_files_from_this_thread().is_err());
        }
        let sees_files = || Path::new("/proc/self").exists();
        let secluded = move || hide_files_from_this_thread().map(|()| sees_files());
        assert!(!std::thread::spawn(secluded).join().unwrap().unwrap());
        assert!(sees_files());
    }
}
