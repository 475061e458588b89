//! What a running process has mapped.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::tasks::threads;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<u64>,
    pub offset: u64,
    pub inode: u64,
    /// Or a name such as `[vdso]`; empty for anonymous memory.
    pub path: PathBuf,
    pub is_deleted: bool,
}

impl Mapping {
    pub fn new(range: Range<u64>, offset: u64, inode: u64, path: &[u8]) -> Self {
        Self {
            range,
            offset,
            inode,
            path: without_deleted_mark(path),
            is_deleted: path.ends_with(DELETED),
        }
    }
}

const DELETED: &[u8] = b" (deleted)";

pub fn without_deleted_mark(path: &[u8]) -> PathBuf {
    OsStr::from_bytes(path.strip_suffix(DELETED).unwrap_or(path)).into()
}

/// The folder in `/proc` that shows a process's memory, program and root. Once the main thread
/// has left, its folder shows none of them, and that of another thread serves.
pub fn proc_folder(pid: u32) -> PathBuf {
    let folder = |task: u32| PathBuf::from(format!("/proc/{task}"));
    let is_alive = |folder: &PathBuf| folder.join("exe").read_link().is_ok();
    Some(folder(pid))
        .filter(is_alive)
        .or_else(|| threads(pid).into_iter().map(folder).find(is_alive))
        .unwrap_or_else(|| folder(pid))
}

/// The mappings that hold code; none if the process is gone or not ours to look at.
pub fn executable(pid: u32) -> Vec<Mapping> {
    all(pid).into_iter().filter_map(|(mapping, is_code)| is_code.then_some(mapping)).collect()
}

/// Each mapping, and whether it is executable.
pub fn all(pid: u32) -> Vec<(Mapping, bool)> {
    tested(pid, |rights| rights.contains('x'))
}

/// Each mapping, and whether its rights, such as `rw-p`, pass the test.
pub fn tested(pid: u32, test: fn(&str) -> bool) -> Vec<(Mapping, bool)> {
    let listed = std::fs::read(proc_folder(pid).join("maps")).unwrap_or_default();
    let parsed = listed.split(|byte| *byte == b'\n').filter_map(parse);
    parsed.map(|(mapping, rights)| (mapping, test(rights))).collect()
}

fn parse(line: &[u8]) -> Option<(Mapping, &str)> {
    let mut fields = line.splitn(6, |byte| *byte == b' ');
    let mut field = || str::from_utf8(fields.next()?).ok();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let ((start, end), rights, offset, _device, inode) =
        (field()?.split_once('-')?, field()?, field()?, field()?, field()?);
    let path = fields.next().unwrap_or_default().trim_ascii_start();
    let mapping = Mapping::new(hex(start)?..hex(end)?, hex(offset)?, inode.parse().ok()?, path);
    Some((mapping, rights))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_paths_with_spaces_and_deleted_files() {
        let (mapping, rights) =
            parse(b"1000-3000 r-xp 00002000 fe:00 77      /srv/my app (deleted)").unwrap();
        assert_eq!(
            mapping,
            Mapping {
                range: 0x1000..0x3000,
                offset: 0x2000,
                inode: 77,
                path: "/srv/my app".into(),
                is_deleted: true
            }
        );
        assert_eq!(
            [rights, parse(b"1000-3000 rw-p 00000000 00:00 0 ").unwrap().1],
            ["r-xp", "rw-p"]
        );
    }
}
