//! A binary's symbols, by name and by address.

use object::elf::{STB_LOCAL, STT_FUNC, STT_GNU_IFUNC, STT_NOTYPE, STT_OBJECT, STT_TLS};
use object::read::elf::Sym;
use object::{LittleEndian as LE, SymbolIndex};
use probe_host::notice;
use probe_host::sys::kallsyms::KernelSymbol;
use rayon::prelude::*;

use super::elf::Elf;
use super::stored::Stored;
use super::symbol_table::{SymbolRow, SymbolTable};

/// From so many on, symbols are read faster from the cache than from their file.
const MANY: usize = 20_000;
/// A table's names may add up to so many times its file's size. They share their bytes.
const MAX_NAME_RATIO: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Symbol {
    pub name: &'static str,
    pub address: u64,
    pub size: u64,
    pub kind: SymbolKind,
    pub is_global: bool,
    pub version: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SymbolKind {
    Function,
    /// An IFUNC: code that picks the function when the program starts.
    Resolver,
    /// A place in code or data without a type, such as `_text`.
    Label,
    Object,
    ThreadLocal,
}

impl SymbolKind {
    pub(super) const ALL: [Self; 5] =
        [Self::Function, Self::Resolver, Self::Label, Self::Object, Self::ThreadLocal];
}

/// A symbol as people read it: demangled, with the suffix that tells a compiler's clones apart.
pub fn source_name(symbol: &str) -> String {
    let stem = stem(symbol);
    format!("{}{}", super::names::demangle(stem), &symbol[stem.len()..])
}

/// Go's linker marks where stretches of code start and end, with symbols of a function's type.
/// They lie on padding, past the code, or on another function's first instruction.
fn is_go_boundary(name: &str) -> bool {
    matches!(name, "runtime.text" | "runtime.etext")
        || ["runtime.text.", "go:textfips"].iter().any(|start| name.starts_with(start))
}

impl Symbol {
    pub fn is_function(&self) -> bool {
        matches!(self.kind, SymbolKind::Function | SymbolKind::Resolver)
    }

    pub fn range(&self) -> std::ops::Range<u64> {
        self.address..self.address.saturating_add(self.size)
    }

    /// The name without what the compiler adds to a copy that it changed, such as `.isra.0`.
    pub fn stem(&self) -> &'static str {
        stem(self.name)
    }

    /// What follows the stem.
    pub fn suffix(&self) -> &'static str {
        &self.name[self.stem().len()..]
    }

    fn has_suffix(&self, word: &str) -> bool {
        self.suffix().split('.').any(|part| part == word)
    }

    /// The unlikely paths of a function, which nothing calls.
    pub fn is_cold(&self) -> bool {
        self.has_suffix("cold")
    }

    /// The rest of a function whose head was split off.
    pub fn is_part(&self) -> bool {
        self.has_suffix("part")
    }

    /// Its registers may no longer follow its prototype.
    pub fn is_clone(&self) -> bool {
        ["isra", "constprop", "part", "cold", "specialized"]
            .iter()
            .any(|word| self.has_suffix(word))
    }

    /// Among symbols at one address, the least is the one that people know.
    fn obscurity(&self) -> impl Ord + use<> {
        (
            self.kind,
            self.name.len() - self.name.trim_start_matches('_').len(),
            !self.is_global,
            self.name.len(),
        )
    }
}

/// By address, and at one address the best known first.
pub struct Symbols(SymbolTable);

impl Symbols {
    /// From the first of the files that has a full symbol table, and from their dynamic tables.
    /// If none has a full one, `stand_ins` are taken in its place.
    pub(crate) fn of_files(files: &[&'static Elf], stand_ins: impl Fn() -> Vec<Symbol>) -> Self {
        let full = files.iter().find(|elf| !elf.file.elf_symbol_table().is_empty());
        let read = || {
            let mut all = if full.is_none() { stand_ins() } else { Vec::new() };
            let mut is_whole = true;
            for (elf, dynamic) in files.iter().map(|elf| (elf, true)).chain(full.zip(Some(false))) {
                is_whole &= read_table(elf, dynamic, &mut all);
            }
            (SymbolTable::encode(&sorted(all)), is_whole)
        };
        Self::of_table(match full.map(|elf| elf.file.elf_symbol_table().len()) {
            Some(MANY..) => Stored::new("symbols", files).read_or(read),
            _ => read().0.leak(),
        })
    }

    /// From the running kernel's list, which has no sizes: a function ends where the next starts.
    pub(crate) fn of_kallsyms(listed: impl Iterator<Item = &'static KernelSymbol>) -> Self {
        let symbol = |listed: &'static KernelSymbol| Symbol {
            name: &listed.name,
            address: listed.address,
            size: 0,
            kind: if listed.is_text { SymbolKind::Function } else { SymbolKind::Object },
            is_global: true,
            version: None,
        };
        let mut all = sorted(listed.map(symbol).collect());
        let mut next_start = None;
        for aliases in all.chunk_by_mut(|a, b| a.address == b.address).rev() {
            let start = aliases[0].address;
            let size = next_start.replace(start).map_or(1, |next| next - start);
            aliases.iter_mut().for_each(|symbol| symbol.size = size);
        }
        Self::of_table(SymbolTable::encode(&all).leak())
    }

    fn of_table(bytes: &'static [u8]) -> Self {
        Self(SymbolTable::decode(bytes).unwrap_or_default())
    }

    fn of_rows(&self, rows: &'static [SymbolRow]) -> impl DoubleEndedIterator<Item = Symbol> {
        rows.iter().map(|row| self.0.symbol(row))
    }

    fn rows_up_to(&self, address: u64) -> &'static [SymbolRow] {
        &self.0.rows[..self.0.rows.partition_point(|row| { row.address } <= address)]
    }

    pub fn iter(&self) -> impl Iterator<Item = Symbol> {
        self.of_rows(self.0.rows)
    }

    /// Those at or below an address, the nearest first.
    pub fn down_from(&self, address: u64) -> impl Iterator<Item = Symbol> {
        self.of_rows(self.rows_up_to(address)).rev()
    }

    /// Those of that name, and the compiler's copies of them.
    pub fn with_stem(&self, stem: &str) -> Vec<Symbol> {
        self.0.with_stem(stem).collect()
    }

    pub fn named(&self, name: &str) -> Vec<Symbol> {
        self.0.with_stem(stem(name)).filter(|symbol| symbol.name == name).collect()
    }

    pub fn starting_at(&self, address: u64) -> impl Iterator<Item = Symbol> {
        let rows = self.rows_up_to(address);
        self.of_rows(&rows[rows.partition_point(|row| { row.address } < address)..])
    }

    /// The function or object that the address lies in.
    pub fn containing(&self, address: u64) -> Option<Symbol> {
        // Labels and nested symbols may stand between a symbol's start and the address.
        const LOOK_BACK: usize = 32;
        let holds = |symbol: &Symbol| {
            !matches!(symbol.kind, SymbolKind::Label | SymbolKind::ThreadLocal)
                && address.wrapping_sub(symbol.address) < symbol.size.max(1)
        };
        self.rows_up_to(address)
            .chunk_by(|a, b| { a.address } == { b.address })
            .rev()
            .take(LOOK_BACK)
            .find_map(|aliases| self.of_rows(aliases).find(holds))
    }
}

fn sorted(mut all: Vec<Symbol>) -> Vec<Symbol> {
    all.par_sort_by(|a, b| {
        a.address.cmp(&b.address).then_with(|| a.obscurity().cmp(&b.obscurity()))
    });
    all.dedup_by(|b, a| {
        (a.address, a.name) == (b.address, b.name)
            && (b.version.is_none() || a.version == b.version)
    });
    all
}

fn stem(name: &str) -> &str {
    const SUFFIXES: [&str; 9] = [
        "isra",
        "constprop",
        "part",
        "cold",
        "lto_priv",
        "llvm",
        "localalias",
        "specialized",
        "__uniq",
    ];
    // Linking modules for LTO, clang numbers the statics of one name: `f`, `f.1`. A Go name such as
    // `main.init.0` has its package first, and its number belongs to it.
    let is_numbered = |dot: usize, word: &str| {
        word.parse::<u32>().is_ok() && (name.starts_with("_Z") || !name[..dot].contains('.'))
    };
    let is_suffix = |dot: &usize| {
        let word = name[dot + 1..].split('.').next().unwrap_or_default();
        SUFFIXES.contains(&word) || is_numbered(*dot, word)
    };
    name.match_indices('.').map(|(dot, _)| dot).find(is_suffix).map_or(name, |dot| &name[..dot])
}

/// Tells whether it took them all.
fn read_table(elf: &'static Elf, dynamic: bool, all: &mut Vec<Symbol>) -> bool {
    let table =
        if dynamic { elf.file.elf_dynamic_symbol_table() } else { elf.file.elf_symbol_table() };
    let versions =
        dynamic.then(|| elf.file.elf_section_table().versions(LE, elf.file.data()).ok()?).flatten();
    let version_of = |index: SymbolIndex| {
        let versions = versions.as_ref()?;
        str::from_utf8(versions.version(versions.version_index(LE, index)).ok()??.name()).ok()
    };
    let symbols = table.enumerate().filter_map(|(index, symbol)| {
        let kind = match symbol.st_type() {
            STT_FUNC => SymbolKind::Function,
            STT_GNU_IFUNC => SymbolKind::Resolver,
            STT_OBJECT => SymbolKind::Object,
            STT_TLS => SymbolKind::ThreadLocal,
            // A local one without a size is a jump's target, or marks where code and data alternate.
            STT_NOTYPE if symbol.st_bind() != STB_LOCAL || symbol.st_size(LE) > 0 => {
                SymbolKind::Label
            }
            _ => return None,
        };
        let section = table.symbol_section(LE, symbol, index).ok()??;
        let name = str::from_utf8(table.symbol_name(LE, symbol).ok()?).ok()?;
        let (name, version) = match name.split_once('@') {
            Some((name, version)) => (name, Some(version.trim_start_matches('@'))),
            None => (name, version_of(index)),
        };
        let address = symbol.st_value(LE).wrapping_add(elf.symbol_base(section));
        let kind = if is_go_boundary(name) { SymbolKind::Label } else { kind };
        Some(Symbol {
            name,
            address,
            size: symbol.st_size(LE),
            kind,
            is_global: symbol.st_bind() != STB_LOCAL,
            version,
        })
    });
    let mut room = elf.file.data().len() * MAX_NAME_RATIO;
    for symbol in symbols {
        let Some(left) = room.checked_sub(symbol.name.len() + symbol.version.map_or(0, str::len))
        else {
            notice::warn(format_args!(
                "some symbols of {} are left out: their names add up to over {MAX_NAME_RATIO} times its size",
                elf.path.display()
            ));
            return false;
        };
        room = left;
        all.push(symbol);
    }
    true
}
