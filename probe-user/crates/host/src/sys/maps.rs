//! What a running process has mapped.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use probe_common::plan::UserCode;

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

    /// Where it has this instruction, if it does.
    pub fn address_of(&self, code: &UserCode) -> Option<u64> {
        let address = self.range.start.checked_add(code.offset.checked_sub(self.offset)?)?;
        // overlayfs may put the number of the layer in the high bits of what `stat` gives.
        let is_same_file = self.inode as u32 == code.identity.1 as u32;
        (is_same_file && self.range.contains(&address)).then_some(address)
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

/// So many bytes of a process's memory.
pub fn read_memory(pid: u32, address: u64, size: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; size];
    File::open(proc_folder(pid).join("mem"))?.read_exact_at(&mut bytes, address).map(|()| bytes)
}

/// Whether a task has faulted in any page of a file's mapping, as it must to run code there.
pub fn has_touched(task: u32, mapping: &Range<u64>) -> io::Result<bool> {
    const PRESENT_FROM_FILE: u64 = 1 << 63 | 1 << 61;
    let mut entries = vec![[0; 8]; ((mapping.end - mapping.start) / super::page_size()) as usize];
    File::open(format!("/proc/{task}/pagemap"))?
        .read_exact_at(entries.as_flattened_mut(), mapping.start / super::page_size() * 8)?;
    Ok(entries
        .into_iter()
        .any(|it| u64::from_ne_bytes(it) & PRESENT_FROM_FILE == PRESENT_FROM_FILE))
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
