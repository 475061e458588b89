//! The units of a binary's DWARF, whichever file each is in.

use std::path::Path;
use std::sync::{Once, OnceLock};

use gimli::{AttributeValue, Section, SectionId, UnitOffset, UnitRef};
use probe_common::arch::Arch;
use probe_host::notice;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::headers::Headers;
use super::lines::LineTable;
use super::scan::{Container, UnitGlobals};
use super::split::SplitFiles;
use super::{Die, DieId, Dwarf, Files, SectionBytes, text};
use crate::debuginfo::allowance::Allowance;
use crate::debuginfo::elf::Elf;

/// How many address ranges, line rows and file names may be read for each byte of DWARF. Entries
/// can share a list of them, so a small file could stand for billions. Real ones stay below 1.
const MAX_ITEMS_PER_BYTE: u64 = 8;
const SPARE_ITEMS: u64 = 1_000_000;

pub(super) type Sections = gimli::Dwarf<SectionBytes>;

pub(super) struct Units {
    pub(super) main: &'static Sections,
    headers: Headers,
    parsed: Vec<OnceLock<Option<Box<Unit>>>>,
    pub(super) split: SplitFiles,
    items: Allowance,
    out_of_items: Once,
    path: &'static Path,
}

pub struct Unit {
    pub(super) dwarf: &'static Dwarf,
    pub(super) id: u32,
    sections: &'static Sections,
    unit: gimli::Unit<SectionBytes>,
    /// For split DWARF: the skeleton unit in the binary, which has the line table.
    skeleton: Option<gimli::Unit<SectionBytes>>,
    pub language: Language,
    pub is_from_gcc: bool,
    /// gcc has put nops at the start of each function.
    pub(super) has_patch_areas: bool,
    /// Go compiled it without `-N`.
    pub is_optimized_go: bool,
    /// The number after `1.` in the version of the rustc that compiled it with LLVM.
    pub rustc_version: Option<u32>,
    pub(super) lines: OnceLock<LineTable>,
    pub(super) globals: OnceLock<UnitGlobals>,
    pub(super) containers: OnceLock<Vec<Container>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Language {
    C,
    Cpp,
    Rust,
    Go,
    Other,
}

impl Units {
    pub(super) fn read(files: &Files) -> Self {
        let mut main = load_sections(files.main, |id| Some(id.name()));
        if let Some(supplement) = files.supplement {
            main.set_sup(load_sections(supplement, |id| Some(id.name())));
        }
        let main: &'static Sections = Box::leak(Box::new(main));
        let headers = Headers::read(main, files);
        let parsed = (0..headers.count()).map(|_| OnceLock::new()).collect();
        let size = |sections: &Sections| {
            (sections.debug_info.reader().len() + sections.debug_line.reader().len()) as u64
        };
        let size = size(main) + main.sup().map_or(0, size) + main.debug_types.reader().len() as u64;
        Self {
            main,
            headers,
            parsed,
            split: SplitFiles::default(),
            items: Allowance::new(size * MAX_ITEMS_PER_BYTE + SPARE_ITEMS),
            out_of_items: Once::new(),
            path: &files.main.path,
        }
    }

    pub(super) fn count(&self) -> u32 {
        self.headers.count()
    }

    /// Nothing has been left out so far.
    pub(super) fn are_complete(&self) -> bool {
        self.split.missing().is_empty() && !self.out_of_items.is_completed()
    }

    /// Counts items of a list against the limit.
    pub(super) fn may_read(&self, items: usize) -> bool {
        let may = !self.out_of_items.is_completed() && self.items.take(items as u64);
        if !may {
            self.out_of_items.call_once(|| {
                notice::warn(format_args!(
                    "the DWARF of {} is damaged, and partly left out: it uses its lists over and over",
                    self.path.display()
                ))
            });
        }
        may
    }

    pub(super) fn get(&'static self, dwarf: &'static Dwarf, id: u32) -> Option<&'static Unit> {
        self.parsed.get(id as usize)?.get_or_init(|| self.parse(dwarf, id).map(Box::new)).as_deref()
    }

    /// Parses a unit without keeping it.
    pub(super) fn parse(&self, dwarf: &'static Dwarf, id: u32) -> Option<Unit> {
        let (mut sections, header) = self.headers.get(id).filter(|_| self.may_read(1))?;
        let mut unit = sections.unit(header).ok()?;
        let file_names = unit.line_program.as_ref().map(|lines| lines.header().file_names().len());
        self.may_read(file_names.unwrap_or(0)).then_some(())?;
        let mut skeleton = None;
        if unit.dwo_id.is_some() {
            let (split_sections, split) = self.split.unit(&dwarf.files, self.main, &unit)?;
            sections = split_sections;
            skeleton = Some(std::mem::replace(&mut unit, split));
        }
        let root = unit.entry(unit.header.root_offset()).ok()?;
        let producer = root
            .attr_value(gimli::DW_AT_producer)
            .and_then(|value| text(sections.attr_string(&unit, value).ok()?));
        Some(Unit {
            dwarf,
            id,
            sections,
            language: Language::of(root.attr_value(gimli::DW_AT_language)),
            is_from_gcc: producer.is_some_and(|producer| producer.starts_with("GNU")),
            has_patch_areas: producer.is_some_and(|it| it.contains(" -fpatchable-function-entry")),
            is_optimized_go: producer
                .is_some_and(|it| it.starts_with("Go ") && !it.contains(" -N")),
            rustc_version: producer.and_then(|it| {
                it.strip_prefix("clang LLVM (rustc version 1.")?.split('.').next()?.parse().ok()
            }),
            unit,
            skeleton,
            lines: OnceLock::new(),
            globals: OnceLock::new(),
            containers: OnceLock::new(),
        })
    }
}

impl Unit {
    pub fn arch(&self) -> Arch {
        self.dwarf.files.main.arch
    }

    pub(super) fn raw(&self) -> UnitRef<'_, SectionBytes> {
        self.unit.unit_ref(self.sections)
    }

    pub(super) fn is_split(&self) -> bool {
        self.skeleton.is_some()
    }

    /// The unit that has the line program.
    pub(super) fn line_owner(&self) -> UnitRef<'_, SectionBytes> {
        self.skeleton
            .as_ref()
            .map_or(self.raw(), |skeleton| skeleton.unit_ref(self.dwarf.units().main))
    }

    /// The section that holds this unit's location lists and their views. gimli reads only the lists.
    pub(super) fn location_lists(&self) -> SectionBytes {
        let mut sections = Vec::new();
        self.sections.locations.borrow(|section| sections.push(*section));
        sections.get(usize::from(self.unit.header.version() >= 5)).copied().unwrap_or(reader(&[]))
    }

    pub(super) fn die(&'static self, offset: UnitOffset) -> Option<Die> {
        Some(Die::new(self, self.unit.entry(offset).ok()?))
    }

    pub(super) fn root(&'static self) -> Option<Die> {
        self.die(self.unit.header.root_offset())
    }

    pub(super) fn id_of(&self, offset: UnitOffset) -> DieId {
        DieId { unit: self.id, offset: offset.0 as u32 }
    }

    /// The entry that an attribute refers to.
    pub(super) fn target(&self, reference: AttributeValue<SectionBytes>) -> Option<DieId> {
        let headers = &self.dwarf.units().headers;
        match reference {
            AttributeValue::UnitRef(offset) => Some(self.id_of(offset)),
            AttributeValue::DebugInfoRef(offset) if self.skeleton.is_some() => {
                Some(self.id_of(offset.to_unit_offset(&self.unit.header)?))
            }
            AttributeValue::DebugInfoRef(offset) => {
                headers.locate(headers.is_in_supplement(self.id), offset)
            }
            AttributeValue::DebugInfoRefSup(offset) => headers.locate(true, offset),
            AttributeValue::DebugTypesRef(signature) => headers.type_with(signature),
            _ => None,
        }
    }
}

impl Language {
    pub fn is_c_or_cpp(self) -> bool {
        matches!(self, Self::C | Self::Cpp)
    }

    fn of(attribute: Option<AttributeValue<SectionBytes>>) -> Self {
        use gimli::constants as dw;
        let Some(AttributeValue::Language(language)) = attribute else { return Self::Other };
        match language {
            dw::DW_LANG_C
            | dw::DW_LANG_C89
            | dw::DW_LANG_C99
            | dw::DW_LANG_C11
            | dw::DW_LANG_C17 => Self::C,
            dw::DW_LANG_Rust => Self::Rust,
            dw::DW_LANG_Go => Self::Go,
            _ if language.static_string().is_some_and(|name| name.contains("C_plus_plus")) => {
                Self::Cpp
            }
            _ => Self::Other,
        }
    }
}

pub(super) fn reader(bytes: &'static [u8]) -> SectionBytes {
    SectionBytes::new(bytes, gimli::LittleEndian)
}

pub(super) fn load_sections(
    elf: &'static Elf,
    name_of: fn(SectionId) -> Option<&'static str>,
) -> Sections {
    let mut wanted = Vec::new();
    let Ok(_) = gimli::DwarfSections::load(|id| {
        wanted.push(id);
        Ok::<_, std::convert::Infallible>(())
    });
    // Unpacking or relocating them is most of the work of opening a large file.
    let read = |id: SectionId| (id, name_of(id).map_or(&[][..], |name| elf.section_data(name)));
    let data: FxHashMap<_, _> = wanted.into_par_iter().with_max_len(1).map(read).collect();
    let Ok(sections) = Sections::load(|id| {
        Ok::<_, std::convert::Infallible>(reader(data.get(&id).copied().unwrap_or_default()))
    });
    sections
}
