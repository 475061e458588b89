//! The addresses by which a running program tells its types apart: the vtables of C++ and Rust, and
//! Go's type descriptors.

use std::ops::Range;

use gimli::{AttributeValue, DwAt};

use super::{Die, Dwarf, Global, Language, PARSED};
use crate::debuginfo::binary::Binary;
use crate::debuginfo::names::{demangle, short_name};
use crate::types::{GoKind, Type};

const GO_KIND: DwAt = DwAt(0x2900);
const GO_RUNTIME_TYPE: DwAt = DwAt(0x2904);

pub struct RuntimeType {
    /// The link-time addresses that stand for it.
    pub addresses: Range<u64>,
    /// In Rust, that of its vtable: `<app::Square as app::Shape>`.
    pub name: String,
    die: Die,
}

impl RuntimeType {
    pub fn ty(&self) -> Type {
        self.die.as_type()
    }

    pub fn go_kind(&self) -> Option<GoKind> {
        self.die.go_kind()
    }

    /// What DWARF says, which rustc always does.
    pub fn alignment(&self) -> Option<u64> {
        self.die.own_number(gimli::DW_AT_alignment).or(self.die.own_number(gimli::DW_AT_byte_size))
    }
}

impl Die {
    pub(super) fn go_kind(&self) -> Option<GoKind> {
        self.own_number(GO_KIND).filter(|_| self.unit.language == Language::Go).map(GoKind)
    }
}

impl Binary {
    /// The types of one language that DWARF describes and that have such an address.
    pub fn runtime_types(&self, language: Language) -> &'static [RuntimeType] {
        let Some(dwarf) = self.dwarf() else { return &[] };
        let key = (dwarf.identity(), language);
        PARSED.with_borrow(|parsed| parsed.runtime_types.get(&key).copied()).unwrap_or_else(|| {
            let found: &[RuntimeType] = match language {
                Language::Go => self.go_types(dwarf).unwrap_or_default(),
                Language::Rust => rust_vtables(dwarf),
                _ => self.classes_with_vtables(dwarf),
            }
            .leak();
            PARSED.with_borrow_mut(|parsed| parsed.runtime_types.insert(key, found));
            found
        })
    }

    /// Go's linker puts all types in one unit, with the offsets of their descriptors.
    fn go_types(&self, dwarf: &'static Dwarf) -> Option<Vec<RuntimeType>> {
        let start = self.symbols().named("runtime.types").first()?.address;
        let unit = dwarf.globals(Global::Struct, "runtime.eface").next()?.unit;
        let described = |die: Die| {
            let AttributeValue::Addr(offset @ 1..) = die.own(GO_RUNTIME_TYPE)? else { return None };
            // Some linkers have relocated it.
            let address = if offset < start { start.checked_add(offset)? } else { offset };
            let addresses = address..address.checked_add(1)?;
            Some(RuntimeType { addresses, name: die.name()?.to_owned(), die })
        };
        Some(unit.root()?.children().into_iter().filter_map(described).collect())
    }

    fn classes_with_vtables(&self, dwarf: &'static Dwarf) -> Vec<RuntimeType> {
        // The demangler and the compilers space their template arguments differently.
        let squeezed = |name: &str| name.replace(' ', "");
        let class_of = |mangled: &str| {
            let name = demangle(&format!("_Z{}", mangled.strip_prefix("_ZTV")?)).into_owned();
            let own = name.rsplit_once("::").filter(|_| !name.ends_with('>')).map(|it| it.1);
            let own = own.unwrap_or_else(|| {
                let start = name.find(&format!("{}<", short_name(&name)));
                &name[start.unwrap_or(0)..]
            });
            let is_it =
                |die: &Die| die.full_name().is_some_and(|it| squeezed(&it) == squeezed(&name));
            let mut classes = dwarf.globals(Global::Struct, own).filter(is_it);
            // Classes in the anonymous namespaces of two files may share a name.
            let class =
                classes.next().filter(|_| !name.contains("anonymous") || classes.next().is_none());
            Some((class?, name.clone()))
        };
        let described = self.symbols().iter().filter(|it| it.size > 0).filter_map(|symbol| {
            let (die, name) = class_of(symbol.stem())?;
            // A class without virtual functions of its own may point to its vtable's very end.
            let range = symbol.range();
            Some(RuntimeType {
                addresses: range.start.checked_add(1)?..range.end.checked_add(1)?,
                name,
                die,
            })
        });
        described.collect()
    }
}

/// rustc describes each vtable as a variable, whose type names the type that it is for.
fn rust_vtables(dwarf: &'static Dwarf) -> Vec<RuntimeType> {
    let names = dwarf.global_names(Global::Variable);
    let vtables = names.filter_map(|name| Some((name, name.strip_suffix("::{vtable}")?)));
    let described = vtables.flat_map(|(variable, name)| {
        dwarf.globals(Global::Variable, variable).filter_map(move |vtable| {
            let address = vtable.describe(None).static_address().filter(|it| *it != 0)?;
            let die = vtable.follow(gimli::DW_AT_type)?.follow(gimli::DW_AT_containing_type)?;
            Some(RuntimeType {
                addresses: address..address.checked_add(1)?,
                name: name.to_owned(),
                die,
            })
        })
    });
    let mut all: Vec<RuntimeType> = described.collect();
    all.sort_by(|a, b| (a.addresses.start, &a.name).cmp(&(b.addresses.start, &b.name)));
    all.dedup_by(|a, b| a.addresses == b.addresses && a.name == b.name);
    // An optimiser merges equal vtables, which then tell nothing.
    let shared = all.windows(2).filter(|pair| pair[0].addresses == pair[1].addresses);
    let shared: Vec<u64> = shared.map(|pair| pair[0].addresses.start).collect();
    all.retain(|vtable| shared.binary_search(&vtable.addresses.start).is_err());
    all
}
