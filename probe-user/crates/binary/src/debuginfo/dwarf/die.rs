//! A DIE (debugging information entry), with the attributes that it inherits through
//! `DW_AT_abstract_origin` and `DW_AT_specification`.

use std::borrow::Cow;

use gimli::{AttributeValue, DebuggingInformationEntry, DwAt, DwTag};

use super::{DieId, Language, SectionBytes, Unit, text};
use crate::debuginfo::names::demangle;

/// A concrete entry leads to an abstract one and on to a declaration; longer chains are damage.
const MAX_ORIGINS: usize = 8;

#[derive(Clone)]
pub struct Die {
    pub unit: &'static Unit,
    pub(super) entry: DebuggingInformationEntry<SectionBytes>,
}

impl Die {
    pub(super) fn new(unit: &'static Unit, entry: DebuggingInformationEntry<SectionBytes>) -> Self {
        Self { unit, entry }
    }

    pub fn id(&self) -> DieId {
        self.unit.id_of(self.entry.offset())
    }

    pub(super) fn tag(&self) -> DwTag {
        self.entry.tag()
    }

    pub(super) fn own(&self, name: DwAt) -> Option<AttributeValue<SectionBytes>> {
        self.entry.attr_value(name)
    }

    pub(super) fn own_number(&self, name: DwAt) -> Option<u64> {
        self.entry.attr(name)?.udata_value()
    }

    pub(super) fn own_flag(&self, name: DwAt) -> bool {
        self.own(name) == Some(AttributeValue::Flag(true))
    }

    pub(super) fn follow(&self, name: DwAt) -> Option<Self> {
        self.unit.dwarf.die(self.unit.target(self.own(name)?)?)
    }

    /// This entry, then those that it is an instance or the definition of.
    pub(super) fn lineage(&self) -> impl Iterator<Item = Self> + use<> {
        let mut last: Option<Self> = None;
        let first = self.clone();
        let next = move || {
            last = Some(match &last {
                Some(die) => die
                    .follow(gimli::DW_AT_abstract_origin)
                    .or_else(|| die.follow(gimli::DW_AT_specification))?,
                None => first.clone(),
            });
            last.clone()
        };
        std::iter::from_fn(next).take(MAX_ORIGINS)
    }

    /// The last entry of the lineage before any declaration, or else this one. It lists all the
    /// parameters and variables of the source.
    pub(super) fn definition(&self) -> Self {
        let defining = self.lineage().take_while(|die| !die.own_flag(gimli::DW_AT_declaration));
        defining.last().unwrap_or_else(|| self.clone())
    }

    /// The nearest entry of the lineage that has the attribute.
    pub(super) fn holder(&self, name: DwAt) -> Option<Cow<'_, Self>> {
        if self.entry.has_attr(name) {
            return Some(Cow::Borrowed(self));
        }
        self.lineage().find(|die| die.entry.has_attr(name)).map(Cow::Owned)
    }

    pub(super) fn flag(&self, name: DwAt) -> bool {
        self.holder(name).is_some_and(|die| die.own_flag(name))
    }

    pub(super) fn number(&self, name: DwAt) -> Option<u64> {
        self.holder(name)?.own_number(name)
    }

    pub(super) fn string(&self, name: DwAt) -> Option<&'static str> {
        let die = self.holder(name)?;
        text(die.unit.raw().attr_string(die.own(name)?).ok()?)
    }

    pub(super) fn file(&self, name: DwAt) -> Option<&'static str> {
        let die = self.holder(name)?;
        let AttributeValue::FileIndex(index) = die.own(name)? else { return None };
        die.unit.file(index)
    }

    pub fn name(&self) -> Option<&'static str> {
        self.string(gimli::DW_AT_name)
    }

    /// The name with its namespaces and classes.
    pub fn full_name(&self) -> Option<Cow<'static, str>> {
        let name = self.name();
        if matches!(self.unit.language, Language::C | Language::Go) && name.is_some() {
            return name.map(Cow::Borrowed);
        }
        let mangled = self.linkage_name();
        if let Some(Cow::Owned(demangled)) = mangled.map(demangle) {
            return Some(demangled.into());
        }
        let mut path = self.containers();
        path.push(name.or(mangled)?);
        Some(path.join("::").into())
    }

    pub fn linkage_name(&self) -> Option<&'static str> {
        self.string(gimli::DW_AT_linkage_name)
            .or_else(|| self.string(gimli::DW_AT_MIPS_linkage_name))
    }

    /// The namespaces and classes that it is declared in, outermost first.
    pub fn containers(&self) -> Vec<&'static str> {
        match self.lineage().last() {
            Some(die) if !matches!(die.unit.language, Language::C | Language::Go) => {
                die.unit.containers_of(die.entry.offset())
            }
            _ => Vec::new(),
        }
    }

    /// An enumeration whose enumerators don't spill into the scope around it.
    pub fn is_enum_class(&self) -> bool {
        self.flag(gimli::DW_AT_enum_class)
    }

    pub fn declared_file(&self) -> Option<&'static str> {
        self.file(gimli::DW_AT_decl_file)
    }

    /// Its file as the line table of a unit with its code spells it.
    pub fn declared_file_in(&self, unit: &'static Unit) -> Option<&'static str> {
        let holder = self.holder(gimli::DW_AT_decl_file)?;
        Some(unit.spelling_of(holder.declared_file()?, holder.unit))
    }

    pub fn declared_line(&self) -> Option<u32> {
        self.number(gimli::DW_AT_decl_line)?.try_into().ok()
    }

    pub fn is_instance_of(&self, other: &Self) -> bool {
        self.lineage().any(|origin| origin.id() == other.id())
    }

    pub fn has_location(&self) -> bool {
        self.holder(gimli::DW_AT_location)
            .or_else(|| self.holder(gimli::DW_AT_const_value))
            .is_some()
    }

    pub fn is_external(&self) -> bool {
        self.flag(gimli::DW_AT_external)
    }

    pub(super) fn children(&self) -> Vec<Self> {
        let mut children = Vec::new();
        let unit = self.unit.raw();
        if self.entry.has_children()
            && let Ok(mut cursor) = unit.entries_at_offset(self.entry.offset())
            && cursor.next_entry() == Ok(true)
            && cursor.next_entry() == Ok(true)
        {
            while let Some(entry) = cursor.current() {
                children.push(Self::new(self.unit, entry.clone()));
                if !matches!(cursor.next_sibling(), Ok(Some(_))) {
                    break;
                }
            }
        }
        children
    }
}
