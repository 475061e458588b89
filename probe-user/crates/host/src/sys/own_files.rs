//! Files that bprobe keeps between runs, and trusts only if nobody else could have written them.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{self, Path, PathBuf};

use super::inputs::identity;

const WRITABLE_BY_OTHERS: u32 = 0o022;
/// In a folder with the sticky bit, such as /tmp, only an entry's owner can replace it.
const STICKY: u32 = 0o1000;

/// For root: a folder or link on the way to `path` through which another user could swap its files.
pub fn weak_link(path: &Path) -> Option<PathBuf> {
    if !rustix::process::geteuid().is_root() {
        return None;
    }
    let is_weak = |step: &&Path| {
        fs::symlink_metadata(step).is_ok_and(|it| {
            let is_open = it.is_dir() && it.mode() & WRITABLE_BY_OTHERS != 0;
            it.uid() != 0 || is_open && it.mode() & STICKY == 0
        })
    };
    let typed = path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let real = typed.ancestors().find_map(|step| step.canonicalize().ok()).unwrap_or_default();
    typed.ancestors().chain(real.ancestors()).filter(is_weak).last().map(Path::to_owned)
}

pub fn open(path: &Path) -> Option<File> {
    let is_ours = |metadata: &fs::Metadata| {
        metadata.uid() == rustix::process::geteuid().as_raw()
            && metadata.mode() & WRITABLE_BY_OTHERS == 0
    };
    let listed = fs::symlink_metadata(path).ok();
    let listed = listed.filter(|it| it.is_file() && is_ours(it) && weak_link(path).is_none())?;
    let file = File::open(path).ok()?;
    file.metadata().is_ok_and(|opened| identity(&opened) == identity(&listed)).then_some(file)
}

pub fn read_text(path: &Path) -> Option<String> {
    let mut text = String::new();
    open(path)?.read_to_string(&mut text).ok().map(|_| text)
}

/// Writes a file so that other runs see all of it or none.
pub fn write(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    let check = || match weak_link(folder) {
        Some(weak) => Err(io::Error::other(format!("another user can change {}", weak.display()))),
        None => Ok(()),
    };
    check()?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    // In a sticky folder, someone else may have been quicker.
    check()?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    fill(&mut draft)?;
    draft.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, chown, symlink};

    use super::*;

    fn kept() -> (tempfile::TempDir, PathBuf) {
        let top = tempfile::tempdir().unwrap();
        let path = top.path().join("folder/file");
        write(&path, |file| file.write_all(b"ours")).unwrap();
        assert_eq!(read_text(&path).as_deref(), Some("ours"));
        (top, path)
    }

    #[test]
    fn a_link_or_a_file_that_others_can_write_is_not_read() {
        let (top, path) = kept();
        symlink(&path, top.path().join("link")).unwrap();
        assert_eq!(read_text(&top.path().join("link")), None);
        fs::set_permissions(&path, fs::Permissions::from_mode(0o606)).unwrap();
        assert_eq!(read_text(&path), None);
    }

    #[test]
    #[ignore = "needs root"]
    fn root_shuns_a_folder_that_another_user_can_change() {
        let changes: [fn(&Path); 2] = [
            |top| chown(top, Some(1), None).unwrap(),
            |top| fs::set_permissions(top, fs::Permissions::from_mode(0o777)).unwrap(),
        ];
        for change in changes {
            let (top, path) = kept();
            change(top.path());
            assert_eq!(read_text(&path), None);
            assert!(write(&top.path().join("new/file"), |_| Ok(())).is_err());
            assert!(!top.path().join("new").exists());
        }
    }
}
