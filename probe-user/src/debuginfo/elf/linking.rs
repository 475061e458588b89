//! What a file asks of the dynamic loader.

use object::elf::{
    DF_1_PIE, DT_FLAGS_1, DT_NEEDED, DT_RPATH, DT_RUNPATH, DT_SONAME, Dyn64, ET_EXEC,
    R_X86_64_GLOB_DAT,
};
use object::read::elf::{Dyn, FileHeader, Sym};
use object::{LittleEndian as LE, Object, RelocationFlags, RelocationTarget, SectionIndex};

use super::Elf;

#[derive(Default)]
pub(crate) struct Needs {
    pub(crate) libraries: Vec<&'static str>,
    /// Folders that come before `LD_LIBRARY_PATH`, for its libraries' libraries too.
    pub(crate) rpath: Vec<&'static str>,
    /// Folders that come after it. If there are any, no `rpath` counts.
    pub(crate) runpath: Vec<&'static str>,
    /// The name by which others ask for this file.
    pub(crate) soname: Option<&'static str>,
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
    pub(crate) fn is_program(&self) -> bool {
        let is_pie = |entry: &Dyn64<LE>| {
            entry.d_tag(LE) == DT_FLAGS_1 && entry.d_val(LE) & u64::from(DF_1_PIE) != 0
        };
        self.is_at_fixed_address() || self.dynamic().0.iter().any(is_pie)
    }

    pub(crate) fn is_at_fixed_address(&self) -> bool {
        self.file.elf_header().e_type(LE) == ET_EXEC
    }

    /// The address within this file that a word holds once the loader has run.
    pub(crate) fn address_in_slot(&self, slot: u64) -> Option<u64> {
        let mut relocations = self.file.dynamic_relocations().into_iter().flatten();
        let Some((_, relocation)) = relocations.find(|(at, _)| *at == slot) else {
            return self.word(slot);
        };
        let base = match relocation.target() {
            RelocationTarget::Symbol(index) => {
                let symbol = self.file.elf_dynamic_symbol_table().symbol(index).ok()?;
                (!symbol.is_undefined(LE)).then(|| symbol.st_value(LE))?
            }
            _ => 0,
        };
        base.checked_add_signed(relocation.addend())
    }

    pub(crate) fn needs(&self) -> Needs {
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
                DT_SONAME => needs.soname = text(),
                _ => {}
            }
        }
        needs
    }

    pub(crate) fn uses_glibc(&self) -> bool {
        self.needs()
            .libraries
            .iter()
            .any(|name| ["libc.so.6", "ld-linux-x86-64.so.2"].contains(name))
    }

    /// A program may take a library's variable over, and then the library's own copy is dead.
    /// For such a variable around `address`: where the loader writes its true address, and its start.
    pub(crate) fn variable_slot(&self, address: u64) -> Option<(u64, u64)> {
        self.file.dynamic_relocations().filter(|_| !self.is_program())?.find_map(
            |(slot, relocation)| {
                let (
                    RelocationFlags::Elf { r_type: R_X86_64_GLOB_DAT },
                    RelocationTarget::Symbol(index),
                ) = (relocation.flags(), relocation.target())
                else {
                    return None;
                };
                let symbol = self
                    .file
                    .elf_dynamic_symbol_table()
                    .symbol(index)
                    .ok()
                    .filter(|symbol| symbol.st_type() == object::elf::STT_OBJECT)?;
                (address.checked_sub(symbol.st_value(LE))? < symbol.st_size(LE)
                    && !symbol.is_undefined(LE))
                .then_some((slot, symbol.st_value(LE)))
            },
        )
    }
}
