//! What a file asks of the dynamic loader.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use object::elf::{
    DF_1_NODEFLIB, DF_1_PIE, DT_FLAGS_1, DT_NEEDED, DT_RPATH, DT_RUNPATH, DT_SONAME, Dyn64,
    ET_EXEC, STT_OBJECT, Sym64,
};
use object::read::elf::{Dyn, FileHeader, ProgramHeader, Sym};
use object::{LittleEndian as LE, Object, Relocation, RelocationTarget, SectionIndex};

use super::Elf;
use crate::arch::linking;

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

    /// The symbol that a dynamic relocation names, if any.
    fn symbol_of(&self, relocation: &Relocation) -> Option<&'static Sym64<LE>> {
        let RelocationTarget::Symbol(index) = relocation.target() else { return None };
        self.file.elf_dynamic_symbol_table().symbol(index).ok()
    }

    /// What a relocation adds its addend to, unless that is in another file.
    pub(super) fn own_base(&self, relocation: &Relocation) -> Option<u64> {
        let RelocationTarget::Symbol(_) = relocation.target() else { return Some(0) };
        let symbol = self.symbol_of(relocation)?;
        (!symbol.is_undefined(LE)).then(|| symbol.st_value(LE))
    }

    fn relocation_of(&self, slot: u64) -> Option<Relocation> {
        Some(self.file.dynamic_relocations()?.find(|(at, _)| *at == slot)?.1)
    }

    /// The address within this file that a word holds once the loader has run.
    pub fn address_in_slot(&self, slot: u64) -> Option<u64> {
        let Some(relocation) = self.relocation_of(slot) else { return self.word(slot) };
        self.own_base(&relocation)?.checked_add_signed(relocation.addend())
    }

    /// The name of the symbol whose address the loader writes to a word.
    pub fn name_in_slot(&self, slot: u64) -> Option<&'static str> {
        let symbol = self.symbol_of(&self.relocation_of(slot)?)?;
        str::from_utf8(self.file.elf_dynamic_symbol_table().symbol_name(LE, symbol).ok()?).ok()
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
            match entry.d_tag(LE) {
                DT_NEEDED => needs.libraries.extend(text()),
                DT_RPATH => needs.rpath.extend(text().into_iter().flat_map(|list| list.split(':'))),
                DT_RUNPATH => {
                    needs.runpath.extend(text().into_iter().flat_map(|list| list.split(':')))
                }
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

    /// A copy relocation can move a library's variable into the program, and then the library's own
    /// copy is unused. For such a variable around `address`, this gives the GOT entry with its real
    /// address, and the variable's start.
    pub fn variable_slot(&self, address: u64) -> Option<(u64, u64)> {
        let mut relocations = self.file.dynamic_relocations().filter(|_| !self.is_program())?;
        relocations.find_map(|(slot, relocation)| {
            let is_slot = linking::Relocation::of(self.arch, relocation.flags())
                == Some(linking::Relocation::GlobalData);
            let symbol = is_slot.then(|| self.symbol_of(&relocation))??;
            let start = self.own_base(&relocation).filter(|_| symbol.st_type() == STT_OBJECT)?;
            (address.checked_sub(start)? < symbol.st_size(LE)).then_some((slot, start))
        })
    }
}
