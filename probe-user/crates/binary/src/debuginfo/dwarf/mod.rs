//! DWARF, read lazily: an index finds the entries, and only their units are parsed.

mod call_sites;
mod cxx_functions;
mod die;
mod expression;
mod headers;
mod index;
mod lines;
mod location;
mod macros;
mod name_filter;
mod omitted_parameters;
mod patch_areas;
mod prologue;
mod ranges;
mod records;
mod runtime_types;
mod scan;
mod scan_globals;
mod scope;
mod split;
mod standard_string;
mod types;
mod units;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::OnceLock;

use bytemuck::{Pod, Zeroable};
pub use die::Die;
pub use expression::Frame;
use index::Index;
pub use lines::{LineRow, is_same_file};
pub use location::{Description, Position, View};
use name_filter::NameFilter;
pub(super) use ranges::disjoint;
use rayon::prelude::*;
pub use runtime_types::RuntimeType;
use rustc_hash::{FxHashMap, FxHashSet};
pub use scan::Global;
use scan::Part;
pub use scope::{Scope, Variable};
use units::Units;
pub use units::{Language, Unit};

use super::elf::Elf;
use super::names::MAX_NAME;
use super::stored::Stored;
use super::symbols::Symbols;
use crate::types::Type;

/// The one reader type that gimli is used with.
pub(super) type SectionBytes = gimli::EndianSlice<'static, gimli::LittleEndian>;

/// Identifies a DIE by its unit and offset, which stay the same between runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C, packed)]
pub struct DieId {
    unit: u32,
    offset: u32,
}

/// The files that make up one binary's DWARF.
pub struct Files {
    pub main: &'static Elf,
    /// What dwz moved out, to share with other binaries.
    pub(crate) supplement: Option<&'static Elf>,
    /// The binary itself; split DWARF is looked for beside it.
    pub binary: PathBuf,
    pub(crate) more_folders: Vec<PathBuf>,
}

pub struct Dwarf {
    files: Files,
    units: OnceLock<Units>,
    indexes: [OnceLock<Index>; Part::ALL.len()],
    name_filter: NameFilter,
    /// They are read only if a unit has patch areas.
    symbols: OnceLock<Symbols>,
}

/// What has been parsed so far. Index scans run on many threads, all else on one.
#[derive(Default)]
struct Parsed {
    functions: FxHashMap<(usize, DieId), Option<Scope>>,
    types: FxHashMap<(usize, DieId), Type>,
    runtime_types: FxHashMap<(usize, Language), &'static [RuntimeType]>,
}

thread_local! {
    /// It is never dropped, since that would recurse along every chain of types and could overflow
    /// the stack.
    static PARSED: RefCell<ManuallyDrop<Parsed>> = RefCell::default();
}

impl Dwarf {
    pub fn new(files: Files) -> &'static Self {
        Box::leak(Box::new(Self {
            files,
            units: OnceLock::new(),
            indexes: Default::default(),
            name_filter: NameFilter::default(),
            symbols: OnceLock::new(),
        }))
    }

    /// The out-of-line functions that have one of these short names, or hold an inlined copy that has.
    pub fn functions_with<'a>(
        &'static self,
        short_names: impl IntoIterator<Item = &'a str>,
    ) -> impl Iterator<Item = Scope> {
        let index = self.index(Part::Code);
        let ids = short_names.into_iter().flat_map(|name| index.get(name.as_bytes()));
        BTreeSet::from_iter(ids).into_iter().filter_map(|id| self.function(*id))
    }

    /// The short names of all functions, inlined ones too.
    pub fn function_names(&'static self) -> impl Iterator<Item = &'static str> {
        self.index(Part::Code).names().filter(|name| !name.starts_with(scan::DROPPED))
    }

    /// The functions of this short name that the linker dropped, and that are as long as `code`.
    /// Each is given as if it lay there, since lld leaves a function that it folds at address 0.
    pub fn functions_folded_into(
        &'static self,
        short_name: &str,
        code: Range<u64>,
    ) -> impl Iterator<Item = Scope> + use<> {
        let ids = self.index(Part::Code).get([scan::DROPPED, short_name].concat().as_bytes());
        ids.iter().filter_map(move |id| self.function(*id)?.moved_to(code.clone()))
    }

    pub fn functions_at(&'static self, address: u64) -> impl Iterator<Item = Scope> {
        let mut described = self.described_functions_at(address);
        described
            .next()
            .or_else(|| self.function_after_patch_area(address))
            .into_iter()
            .chain(described)
    }

    fn described_functions_at(&'static self, address: u64) -> impl Iterator<Item = Scope> {
        self.index(Part::Code).functions_at(address).filter_map(|id| self.function(id))
    }

    /// The different definitions of a name that any unit has at its top level.
    pub fn globals(&'static self, kind: Global, name: &str) -> impl Iterator<Item = Die> {
        let is_absent =
            !self.has_index(Part::Globals) && self.name_filter.rules_out(self.units().main, name);
        let ids =
            if is_absent { &[] } else { self.index(Part::Globals).get(&kind.key(name.as_bytes())) };
        ids.iter().filter_map(|id| self.die(*id))
    }

    /// Whether [`Self::global_names`] can answer without a long scan.
    pub fn has_global_names_at_hand(&self) -> bool {
        self.has_index(Part::Globals) || !name_filter::is_large(self.units().main)
    }

    pub fn global_names(&'static self, kind: Global) -> impl Iterator<Item = &'static str> {
        self.index(Part::Globals)
            .names()
            .filter_map(move |key| key.strip_prefix(char::from(kind as u8)))
    }

    /// The units whose line tables name a file with the same last component as `path`.
    pub fn units_with_file(&'static self, path: &str) -> Vec<&'static Unit> {
        let ids = self.index(Part::Files).get(lines::file_name(path.as_bytes()));
        // A header may be in thousands of units, and their line tables are all needed.
        ids.par_iter()
            .filter_map(|id| self.unit(id.unit))
            .inspect(|unit| _ = unit.file(0))
            .collect()
    }

    /// A test for addresses, which passes the functions of [`Self::units_with_file`]. It parses no unit.
    pub fn code_with_file(&'static self, path: &str) -> impl Fn(u64) -> bool + use<> {
        let ids = self.index(Part::Files).get(lines::file_name(path.as_bytes()));
        let (units, code) =
            (FxHashSet::from_iter(ids.iter().map(|id| id.unit)), self.index(Part::Code));
        move |address| code.functions_at(address).any(|DieId { unit, .. }| units.contains(&unit))
    }

    /// Each is parsed when the iterator comes to it.
    pub fn all_units(&'static self) -> impl Iterator<Item = &'static Unit> {
        (0..self.units().count()).filter_map(|id| self.unit(id))
    }

    pub fn file_names(&'static self) -> impl Iterator<Item = &'static str> {
        self.index(Part::Files).names()
    }

    pub fn build_indexes(&'static self) {
        for part in Part::ALL {
            self.index(part);
        }
    }

    /// The files of split DWARF that were needed and could not be used.
    pub(crate) fn missing_files(&self) -> Vec<String> {
        self.units.get().map(|units| units.split.missing()).unwrap_or_default()
    }

    fn units(&self) -> &Units {
        self.units.get_or_init(|| Units::read(&self.files))
    }

    fn unit(&'static self, id: u32) -> Option<&'static Unit> {
        self.units().get(self, id)
    }

    fn die(&'static self, id: DieId) -> Option<Die> {
        self.unit(id.unit)?.die(gimli::UnitOffset(id.offset as usize))
    }

    fn function(&'static self, id: DieId) -> Option<Scope> {
        let key = (self.identity(), id);
        PARSED.with_borrow(|parsed| parsed.functions.get(&key).copied()).unwrap_or_else(|| {
            let function = self.die(id).and_then(|die| Scope::read_function(&die));
            PARSED.with_borrow_mut(|parsed| parsed.functions.insert(key, function));
            function
        })
    }

    fn identity(&'static self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Whether the index is built already. One that is in the cache is taken from there.
    fn has_index(&self, part: Part) -> bool {
        let index = &self.indexes[part as usize];
        let cached = || Index::decode(self.files.stored(part.name()).read()?);
        index.get().or_else(|| cached().map(|found| index.get_or_init(|| found))).is_some()
    }

    fn index(&'static self, part: Part) -> &'static Index {
        self.indexes[part as usize].get_or_init(|| {
            let stored = self.files.stored(part.name());
            let bytes = stored.read_or(|| (scan::build(self, part), self.units().are_complete()));
            Index::decode(bytes).unwrap_or_default()
        })
    }
}

impl Files {
    fn stored(&self, name: &str) -> Stored {
        Stored::new(name, &Vec::from_iter([self.main].into_iter().chain(self.supplement)))
    }
}

/// A name or a path, cut at the limit.
fn cut(name: SectionBytes) -> &'static [u8] {
    match name.slice().split_at_checked(MAX_NAME) {
        Some((start, _)) => {
            start.utf8_chunks().next().map_or(&[], |chunk| chunk.valid().as_bytes())
        }
        None => name.slice(),
    }
}

fn text(reader: SectionBytes) -> Option<&'static str> {
    str::from_utf8(cut(reader)).ok()
}
