//! The scans of every unit that build the indexes. Each skips what it has no use for.

use std::borrow::Cow;
use std::ops::Range;

use gimli::constants as dw;
use gimli::{Abbreviation, AttributeValue, DebuggingInformationEntry, EntriesRaw, UnitOffset};
use probe_host::progress::Progress;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::index::{CodeSpan, Index};
use super::scan_globals::scan_globals;
use super::{Die, DieId, Dwarf, Language, SectionBytes, Unit, cut, lines, text};
use crate::debuginfo::names::short_name;
use crate::types::Tag;

/// Each index is built when it is first needed.
#[derive(Clone, Copy)]
pub(super) enum Part {
    Code,
    Globals,
    Files,
}

impl Part {
    pub(super) const ALL: [Self; 3] = [Self::Code, Self::Globals, Self::Files];

    pub(super) fn name(self) -> &'static str {
        ["code", "globals", "files"][self as usize]
    }
}

/// C's name spaces outside functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Global {
    Variable = b'v',
    /// A variable that is only declared. The index leaves these out.
    Extern = b'x',
    Enumerator = b'c',
    Typedef = b't',
    Struct = b's',
    Union = b'u',
    Enum = b'e',
}

impl Global {
    pub(super) fn key(self, name: &[u8]) -> Vec<u8> {
        [&[self as u8], name].concat()
    }

    pub fn of_type(tag: Option<Tag>) -> Self {
        match tag {
            None => Self::Typedef,
            Some(Tag::Struct) => Self::Struct,
            Some(Tag::Union) => Self::Union,
            Some(Tag::Enum) => Self::Enum,
        }
    }
}

/// In the index of code, this comes before the name of a function that the linker dropped.
pub(super) const DROPPED: &str = "\0";

/// What one thread has found.
#[derive(Default)]
struct Findings {
    functions: FxHashMap<&'static [u8], Vec<DieId>>,
    /// The functions that the linker dropped or folded into another.
    dropped: FxHashMap<&'static [u8], Vec<DieId>>,
    spans: Vec<CodeSpan>,
    /// The first entry for each name and fingerprint: most types stand in hundreds of units.
    globals: FxHashMap<(Global, &'static [u8], u64), DieId>,
    files: FxHashMap<&'static [u8], Vec<DieId>>,
}

pub(super) fn build(dwarf: &'static Dwarf, part: Part) -> Vec<u8> {
    let units = dwarf.units();
    let progress = Progress::steps(
        &format!("indexing {}", dwarf.files.main.path.display()),
        units.count().into(),
    );
    let scan = |mut found: Findings, id| {
        if let Some(unit) = units.parse(dwarf, id) {
            // A damaged unit gives what came before the damage.
            let _ = match part {
                Part::Code => scan_code(&unit, &mut found),
                Part::Globals => scan_globals(&unit, false, &mut |kind, name, fingerprint, id| {
                    found.globals.entry((kind, name, fingerprint)).or_insert(id);
                }),
                Part::Files => {
                    lines::file_names(&unit).for_each(|name| {
                        found.files.entry(name).or_default().push(DieId { unit: id, offset: 0 })
                    });
                    Ok(())
                }
            };
        }
        progress.bar.inc(1);
        found
    };
    (0..units.count())
        .into_par_iter()
        .fold(Findings::default, scan)
        .reduce(Findings::default, Findings::join)
        .encode()
}

impl Findings {
    /// `later` is from later units.
    fn join(mut self, later: Self) -> Self {
        for (own, others) in [
            (&mut self.functions, later.functions),
            (&mut self.dropped, later.dropped),
            (&mut self.files, later.files),
        ] {
            if own.is_empty() {
                *own = others;
            } else {
                others.into_iter().for_each(|(name, ids)| own.entry(name).or_default().extend(ids));
            }
        }
        later.globals.into_iter().for_each(|(key, id)| _ = self.globals.entry(key).or_insert(id));
        self.spans.extend(later.spans);
        self
    }

    fn encode(self) -> Vec<u8> {
        let short = |name| match short_name(str::from_utf8(name).unwrap_or_default()) {
            Cow::Borrowed(short) => Cow::Borrowed(short.as_bytes()),
            Cow::Owned(short) => Cow::Owned(short.into_bytes()),
        };
        let mut names: Vec<(Cow<'_, [u8]>, Vec<DieId>)> =
            self.functions.into_par_iter().map(|(name, ids)| (short(name), ids)).collect();
        let dropped = |(name, ids)| ([DROPPED.as_bytes(), &short(name)].concat().into(), ids);
        names.extend(self.dropped.into_iter().map(dropped));
        names.extend(self.files.into_iter().map(|(name, ids)| (name.into(), ids)));
        let global = |((kind, name, _), id): ((Global, _, _), _)| (kind.key(name).into(), vec![id]);
        names.extend(self.globals.into_iter().map(global));
        names.par_sort_unstable_by(|left, right| left.0.cmp(&right.0));
        names.dedup_by(|(name, ids), (first, kept)| {
            let is_same = name == first;
            if is_same {
                kept.append(ids);
            }
            is_same
        });
        names.par_iter_mut().for_each(|(_, ids)| {
            ids.sort_unstable();
            ids.dedup();
        });
        Index::encode(&names, self.spans)
    }
}

/// Walks a unit's entries, and can leap over an entry's children.
pub(super) struct Walk<'a> {
    unit: &'a Unit,
    raw: EntriesRaw<'a, SectionBytes>,
    /// The depth at which `raw` started.
    base: isize,
    pub(super) entry: DebuggingInformationEntry<SectionBytes>,
}

impl<'a> Walk<'a> {
    pub(super) fn new(unit: &'a Unit) -> gimli::Result<Self> {
        Ok(Self {
            unit,
            raw: unit.raw().unit.entries_raw(None)?,
            base: 0,
            entry: DebuggingInformationEntry::null(),
        })
    }

    /// The next entry's kind. Then call one of `read`, `skip` and `skip_tree`.
    pub(super) fn next(&mut self) -> gimli::Result<Option<&'a Abbreviation>> {
        while !self.raw.is_empty() {
            (self.entry.offset, self.entry.depth) =
                (self.raw.next_offset(), self.base + self.raw.next_depth());
            if let Some(abbreviation) = self.raw.read_abbreviation()? {
                return Ok(Some(abbreviation));
            }
        }
        Ok(None)
    }

    pub(super) fn read(&mut self, abbreviation: &Abbreviation) -> gimli::Result<()> {
        (self.entry.tag, self.entry.has_children) =
            (abbreviation.tag(), abbreviation.has_children());
        self.raw.read_attributes(abbreviation.attributes(), &mut self.entry.attrs)
    }

    pub(super) fn skip(&mut self, abbreviation: &Abbreviation) -> gimli::Result<()> {
        self.raw.skip_attributes(abbreviation.attributes())
    }

    /// Skips the entry, and its children too if it says where they end.
    pub(super) fn skip_tree(&mut self, abbreviation: &Abbreviation) -> gimli::Result<()> {
        match abbreviation.attributes().split_last() {
            Some((last, others)) if last.name() == dw::DW_AT_sibling => {
                self.raw.skip_attributes(others)?;
                let sibling = self.raw.read_attribute(*last)?.raw_value();
                self.leap(Some(sibling))
            }
            _ => self.skip(abbreviation),
        }
    }

    fn leap(&mut self, sibling: Option<AttributeValue<SectionBytes>>) -> gimli::Result<()> {
        if let Some(AttributeValue::UnitRef(offset)) = sibling
            && offset > self.entry.offset
        {
            (self.raw, self.base) =
                (self.unit.raw().unit.entries_raw(Some(offset))?, self.entry.depth);
        }
        Ok(())
    }

    pub(super) fn name(&self) -> Option<&'static [u8]> {
        entry_name(self.unit, &self.entry, 0)
    }
}

/// The name of an entry or its origins, without keeping the scanned unit in memory.
fn entry_name(
    unit: &Unit,
    entry: &DebuggingInformationEntry<SectionBytes>,
    hops: u8,
) -> Option<&'static [u8]> {
    if let Some(name) = entry.attr_value(dw::DW_AT_name) {
        return Some(cut(unit.raw().attr_string(name).ok()?));
    }
    let origin = entry
        .attr_value(dw::DW_AT_abstract_origin)
        .or_else(|| entry.attr_value(dw::DW_AT_specification))?;
    origin_name(unit, unit.target(origin)?, hops)
}

fn origin_name(unit: &Unit, origin: DieId, hops: u8) -> Option<&'static [u8]> {
    if origin.unit == unit.id && hops < 4 {
        return entry_name(
            unit,
            &unit.raw().entry(UnitOffset(origin.offset as usize)).ok()?,
            hops + 1,
        );
    }
    unit.dwarf.die(origin)?.name().map(str::as_bytes)
}

fn is_type(tag: gimli::DwTag) -> bool {
    matches!(
        tag,
        dw::DW_TAG_structure_type
            | dw::DW_TAG_class_type
            | dw::DW_TAG_union_type
            | dw::DW_TAG_enumeration_type
            | dw::DW_TAG_subroutine_type
    )
}

pub(super) fn has(abbreviation: &Abbreviation, names: &[gimli::DwAt]) -> bool {
    abbreviation.attributes().iter().any(|attribute| names.contains(&attribute.name()))
}

/// Files each function, and each copy inlined in it, under that function's entry.
fn scan_code(unit: &Unit, found: &mut Findings) -> gimli::Result<()> {
    let mut walk = Walk::new(unit)?;
    // The functions around the entry, with their depths; `None` for one that the linker dropped.
    let mut around: Vec<(isize, Option<DieId>)> = Vec::new();
    let mut inlined: Vec<(DieId, DieId)> = Vec::new();
    while let Some(abbreviation) = walk.next()? {
        while around.pop_if(|(depth, _)| *depth >= walk.entry.depth).is_some() {}
        match abbreviation.tag() {
            dw::DW_TAG_subprogram if has(abbreviation, &[dw::DW_AT_low_pc, dw::DW_AT_ranges]) => {
                walk.read(abbreviation)?;
                let (function, before) = (unit.id_of(walk.entry.offset), found.spans.len());
                // Linkers leave what they dropped at 0, 1 or -1.
                let ranges = unit.ranges(&walk.entry).into_iter();
                let ranges = ranges.filter(|range| range.start > 1 && !range.is_empty());
                found.spans.extend(ranges.map(|Range { start, end }| CodeSpan {
                    start,
                    end,
                    function,
                }));
                let kept = (found.spans.len() > before).then_some(function);
                around.push((walk.entry.depth, kept));
                if let Some(name) = walk.name() {
                    let list =
                        if kept.is_some() { &mut found.functions } else { &mut found.dropped };
                    list.entry(name).or_default().push(function);
                }
            }
            dw::DW_TAG_inlined_subroutine => {
                let attributes = abbreviation.attributes();
                let Some(at) =
                    attributes.iter().position(|spec| spec.name() == dw::DW_AT_abstract_origin)
                else {
                    // A copy without an origin has its own name.
                    walk.read(abbreviation)?;
                    if let Some((name, (_, function))) = walk.name().zip(around.last()) {
                        found.functions.entry(name).or_default().extend(function);
                    }
                    continue;
                };
                walk.raw.skip_attributes(&attributes[..at])?;
                let origin = unit.target(walk.raw.read_attribute(attributes[at])?.raw_value());
                walk.raw.skip_attributes(&attributes[at + 1..])?;
                inlined.extend(origin.zip(around.last().and_then(|(_, function)| *function)));
            }
            dw::DW_TAG_call_site | dw::DW_TAG_GNU_call_site => walk.skip_tree(abbreviation)?,
            tag if unit.language == Language::C
                && (is_type(tag)
                    || tag == dw::DW_TAG_array_type
                    || tag == dw::DW_TAG_subprogram
                        && has(abbreviation, &[dw::DW_AT_declaration])) =>
            {
                walk.skip_tree(abbreviation)?
            }
            _ => walk.skip(abbreviation)?,
        }
    }
    inlined.sort_unstable();
    inlined.dedup();
    for copies in inlined.chunk_by(|a, b| a.0 == b.0) {
        if let Some(name) = origin_name(unit, copies[0].0, 0) {
            found
                .functions
                .entry(name)
                .or_default()
                .extend(copies.iter().map(|(_, function)| *function));
        }
    }
    Ok(())
}

pub(super) type UnitGlobals = FxHashMap<(Global, &'static [u8]), Vec<DieId>>;

/// A namespace or type, with the offsets of the entries in it.
pub(super) struct Container {
    name: &'static str,
    entries: Range<UnitOffset>,
}

impl Unit {
    /// The definitions of a name at the top level of this unit, or of those that it imports.
    pub fn globals(&'static self, kind: Global, name: &str) -> Vec<Die> {
        let globals = self.globals.get_or_init(|| {
            let mut globals = UnitGlobals::default();
            for unit in self.with_imports() {
                let _ = scan_globals(unit, true, &mut |kind, name, _, id| {
                    globals.entry((kind, name)).or_default().push(id)
                });
            }
            globals
        });
        let by_shorter_life: &FxHashMap<(Global, &[u8]), Vec<DieId>> = globals;
        let ids = by_shorter_life.get(&(kind, name.as_bytes()));
        ids.into_iter().flatten().filter_map(|id| self.dwarf.die(*id)).collect()
    }

    fn with_imports(&'static self) -> Vec<&'static Self> {
        let (mut units, mut next, mut seen) = (vec![self], 0, FxHashSet::from_iter([self.id]));
        while let Some(unit) = units.get(next).copied() {
            next += 1;
            // Only dwz makes imports, and it puts them in the units' first children.
            let Ok(mut walk) = Walk::new(unit) else { continue };
            while let Ok(Some(abbreviation)) = walk.next()
                && (walk.entry.depth == 0 || abbreviation.tag() == dw::DW_TAG_imported_unit)
                && walk.read(abbreviation).is_ok()
            {
                let imported = walk
                    .entry
                    .attr_value(dw::DW_AT_import)
                    .and_then(|import| self.dwarf.unit(unit.target(import)?.unit));
                units.extend(imported.filter(|imported| seen.insert(imported.id)));
            }
        }
        units
    }

    /// The names of the namespaces and types around an entry, outermost first.
    pub(super) fn containers_of(&self, offset: UnitOffset) -> Vec<&'static str> {
        let containers = self.containers.get_or_init(|| scan_containers(self).unwrap_or_default());
        containers
            .iter()
            .filter(|container| container.entries.contains(&offset))
            .map(|container| container.name)
            .collect()
    }
}

fn scan_containers(unit: &Unit) -> gimli::Result<Vec<Container>> {
    let mut walk = Walk::new(unit)?;
    let (mut containers, mut open) = (Vec::<Container>::new(), Vec::<(isize, usize)>::new());
    while let Some(abbreviation) = walk.next()? {
        while let Some((_, index)) = open.pop_if(|(depth, _)| *depth >= walk.entry.depth) {
            containers[index].entries.end = walk.entry.offset;
        }
        if !abbreviation.has_children()
            || !(abbreviation.tag() == dw::DW_TAG_namespace || is_type(abbreviation.tag()))
        {
            walk.skip(abbreviation)?;
            continue;
        }
        walk.read(abbreviation)?;
        if let Some(name) = walk
            .entry
            .attr_value(dw::DW_AT_name)
            .and_then(|name| text(unit.raw().attr_string(name).ok()?))
        {
            open.push((walk.entry.depth, containers.len()));
            containers
                .push(Container { name, entries: walk.raw.next_offset()..UnitOffset(usize::MAX) });
        }
    }
    Ok(containers)
}
