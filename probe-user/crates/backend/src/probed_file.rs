//! Makes sure that a uprobe goes into the file that its offset was worked out from.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use probe_common::plan::UserCode;
use probe_host::sys::{inputs, regular_file};

use super::refusal;

pub(super) struct ProbedFile(pub(super) File);

impl ProbedFile {
    /// In another build, the offset could lie within an instruction.
    pub(super) fn open(code: &UserCode) -> io::Result<Self> {
        let (file, metadata) =
            regular_file::open(&code.path).map_err(|cause| match refusal::is_shortage(&cause) {
                true => cause,
                false => io::Error::other(format!("can't open the file: {cause}")),
            })?;
        if inputs::identity(&metadata) != code.identity {
            return Err(io::Error::other(
                "the file was replaced while bprobe read it; run the command again",
            ));
        }
        Ok(Self(file))
    }

    /// Leads to this very file while it stays open.
    pub(super) fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_the_file_that_was_read_is_reached() {
        let folder = tempfile::tempdir().unwrap();
        let [path, newer] = ["app", "newer"].map(|name| folder.path().join(name));
        fs::write(&path, "old").unwrap();
        fs::write(&newer, "new").unwrap();
        let metadata = path.metadata().unwrap();
        let code = UserCode { path, identity: inputs::identity(&metadata), offset: 0 };
        let held = ProbedFile::open(&code).unwrap();
        fs::rename(newer, &code.path).unwrap();
        assert_eq!(fs::read_to_string(held.path()).unwrap(), "old");
        assert!(ProbedFile::open(&code).err().unwrap().to_string().contains("replaced"));
    }
}
