//! The symbols that a file exports, and the GOT entries and other words that the loader fills with
//! their addresses.

use std::ops::Range;

use object::elf::{Rela64, SHF_ALLOC, STB_LOCAL, STT_OBJECT, Sym64};
use object::read::elf::{Rela, SectionHeader, Sym};
use object::{LittleEndian as LE, SymbolIndex};
use rustc_hash::FxHashMap;

use super::Elf;
use crate::arch::linking::Relocation;

/// The size of the kernel's `struct rseq_cs`, and where it has its start and its length.
const RSEQ_DESCRIPTOR: usize = 32;
const RSEQ_START: u64 = 8;
const RSEQ_LENGTH: u64 = 16;

/// What the loader writes to a word.
#[derive(Clone, Copy, Default)]
pub struct Binding {
    /// The symbol that it looks for, in all the files of the process.
    pub name: Option<&'static str>,
    /// The address in this file: that of its own symbol of that name, if it has one.
    pub address: Option<u64>,
    pub(super) relocation: Option<Relocation>,
}

impl Binding {
    pub fn to(address: u64) -> Self {
        Self { address: Some(address), ..Self::default() }
    }

    /// The address is that of an IFUNC's resolver, and the word gets what that returns.
    pub fn is_resolver(&self) -> bool {
        self.relocation == Some(Relocation::Resolver)
    }
}

/// The names that a file imports and exports.
#[derive(Default)]
pub struct DynamicSymbols {
    /// An import has no address, and each version of an export can have its own.
    by_name: FxHashMap<&'static str, Vec<u64>>,
    by_address: FxHashMap<u64, Vec<&'static str>>,
}

impl DynamicSymbols {
    /// The names by which other files can refer to an address.
    pub fn names_of(&self, address: u64) -> &[&'static str] {
        self.by_address.get(&address).map_or(&[], Vec::as_slice)
    }

    /// What other files get for a name.
    pub fn addresses_of(&self, name: &str) -> &[u64] {
        self.by_name.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn has_any(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.by_name.contains_key(name))
    }
}

impl Elf {
    /// Each word that has a relocation, those that a static program applies to itself too.
    pub fn bindings(&self) -> impl Iterator<Item = (u64, Binding)> {
        self.loaders_relocations().map(|it| (it.r_offset(LE), self.binding(it)))
    }

    pub fn binding_of(&self, word: u64) -> Binding {
        match self.loaders_relocations().find(|relocation| relocation.r_offset(LE) == word) {
            Some(relocation) => self.binding(relocation),
            None => self.word(word).map(Binding::to).unwrap_or_default(),
        }
    }

    fn loaders_relocations(&self) -> impl Iterator<Item = &'static Rela64<LE>> {
        let sections = self.file.elf_section_table().iter();
        let loaded = sections.filter(|section| section.sh_flags(LE) & u64::from(SHF_ALLOC) != 0);
        loaded.filter_map(|section| section.rela(LE, self.file.data()).ok()?).flat_map(|it| it.0)
    }

    fn binding(&self, entry: &Rela64<LE>) -> Binding {
        let addend = entry.r_addend(LE).cast_unsigned();
        let relocation = Relocation::of(self.arch, entry.r_type(LE, false));
        let Some(symbol) = self.symbol_of(entry) else {
            return Binding { relocation, ..Binding::to(addend) };
        };
        let address = (!symbol.is_undefined(LE)).then(|| symbol.st_value(LE).wrapping_add(addend));
        Binding { name: self.dynamic_name(symbol), address, relocation }
    }

    fn symbol_of(&self, entry: &Rela64<LE>) -> Option<&'static Sym64<LE>> {
        self.file
            .elf_dynamic_symbol_table()
            .symbol(SymbolIndex(entry.r_sym(LE, false) as usize))
            .ok()
    }

    /// A copy relocation can move a library's variable into the program, and then the library's own
    /// copy is unused. For such a variable around `address`, this gives the GOT entry with its real
    /// address, and the variable's start.
    pub fn variable_slot(&self, address: u64) -> Option<(u64, u64)> {
        (!self.is_program()).then(|| self.loaders_relocations())?.find_map(|entry| {
            let is_slot =
                Relocation::of(self.arch, entry.r_type(LE, false)) == Some(Relocation::GlobalData);
            let symbol = is_slot.then(|| self.symbol_of(entry))??;
            let is_own_variable = symbol.st_type() == STT_OBJECT && !symbol.is_undefined(LE);
            let start = is_own_variable.then(|| symbol.st_value(LE))?;
            (address.checked_sub(start)? < symbol.st_size(LE))
                .then_some((entry.r_offset(LE), start))
        })
    }

    fn dynamic_name(&self, symbol: &Sym64<LE>) -> Option<&'static str> {
        str::from_utf8(self.file.elf_dynamic_symbol_table().symbol_name(LE, symbol).ok()?).ok()
    }

    pub fn dynamic_symbols(&self) -> DynamicSymbols {
        let mut all = DynamicSymbols::default();
        for symbol in self.file.elf_dynamic_symbol_table().iter() {
            let Some(name) = self.dynamic_name(symbol) else { continue };
            let (addresses, address) = (all.by_name.entry(name).or_default(), symbol.st_value(LE));
            let is_exported = !symbol.is_undefined(LE) && symbol.st_bind() != STB_LOCAL;
            if is_exported && !addresses.contains(&address) {
                addresses.push(address);
                all.by_address.entry(address).or_default().push(name);
            }
        }
        all
    }

    pub fn is_in_got(&self, address: u64) -> bool {
        self.section_at(address).is_some_and(|section| section.name.starts_with(".got"))
    }

    /// The critical sections of `rseq(2)`. By convention their descriptors are in one section.
    pub fn restartable_sequences(&self) -> Vec<Range<u64>> {
        let descriptors = self.section_named("__rseq_cs").map(|section| section.range.clone());
        let sequence = |descriptor: u64| {
            let start = self.binding_of(descriptor.checked_add(RSEQ_START)?).address?;
            Some(start..start.checked_add(self.word(descriptor.checked_add(RSEQ_LENGTH)?)?)?)
        };
        descriptors.unwrap_or_default().step_by(RSEQ_DESCRIPTOR).map_while(sequence).collect()
    }

    pub(crate) fn loaded_sections(&self) -> impl Iterator<Item = &super::LoadedSection> {
        self.loaded.iter()
    }
}
