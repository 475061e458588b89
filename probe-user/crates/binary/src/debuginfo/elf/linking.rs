//! What a file asks of the dynamic loader.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use object::elf::{
    DF_1_NODEFLIB, DF_1_PIE, DT_FLAGS_1, DT_NEEDED, DT_RPATH, DT_RUNPATH, DT_SONAME, Dyn64, ET_EXEC,
};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{LittleEndian as LE, SectionIndex};

use super::Elf;

#[derive(Default)]
pub struct Needs {
    pub libraries: Vec<&'static str>,
    /// Folders that come before `LD_LIBRARY_PATH`, for its libraries' libraries too.
    pub rpath: Vec<&'static str>,
    /// Folders that come after it. If there are any, no `rpath` counts.
    pub runpath: Vec<&'static str>,
    /// The name by which others ask for this file.
    pub soname: Option<&'static str>,
    /// It was linked with `-z nodefaultlib`.
    pub shuns_system_folders: bool,
}

impl Elf {
    /// The dynamic section's entries, and the section of their strings.
    fn dynamic(&self) -> (&'static [Dyn64<LE>], SectionIndex) {
        self.file
            .elf_section_table()
            .dynamic(LE, self.file.data())
            .ok()
            .flatten()
            .unwrap_or((&[], SectionIndex(0)))
    }

    /// A program, as opposed to a library.
    pub fn is_program(&self) -> bool {
        let is_pie = |entry: &Dyn64<LE>| {
            entry.d_tag(LE) == DT_FLAGS_1 && entry.d_val(LE) & u64::from(DF_1_PIE) != 0
        };
        self.is_at_fixed_address() || self.dynamic().0.iter().any(is_pie)
    }

    /// The dynamic loader that `PT_INTERP` names.
    pub fn interpreter(&self) -> Option<&'static Path> {
        let mut segments = self.file.elf_program_headers().iter();
        let path = segments.find_map(|it| it.interpreter(LE, self.file.data()).ok()?)?;
        Some(Path::new(OsStr::from_bytes(path)))
    }

    pub fn is_at_fixed_address(&self) -> bool {
        self.file.elf_header().e_type(LE) == ET_EXEC
    }

    pub fn needs(&self) -> Needs {
        let (entries, strings) = self.dynamic();
        let strings = self
            .file
            .elf_section_table()
            .strings(LE, self.file.data(), strings)
            .unwrap_or_default();
        let mut needs = Needs::default();
        for entry in entries {
            let text = || str::from_utf8(entry.string(LE, strings).ok()?).ok();
            let folders = || text().into_iter().flat_map(|list| list.split(':'));
            match entry.d_tag(LE) {
                DT_NEEDED => needs.libraries.extend(text()),
                DT_RPATH => needs.rpath.extend(folders()),
                DT_RUNPATH => needs.runpath.extend(folders()),
                DT_FLAGS_1 => {
                    needs.shuns_system_folders = entry.d_val(LE) & u64::from(DF_1_NODEFLIB) != 0
                }
                DT_SONAME => needs.soname = text(),
                _ => {}
            }
        }
        needs
    }

    pub fn uses_glibc(&self) -> bool {
        self.needs()
            .libraries
            .iter()
            .any(|name| *name == "libc.so.6" || name.starts_with("ld-linux"))
    }
}
