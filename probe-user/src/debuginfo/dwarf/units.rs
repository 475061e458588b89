//! The units of a binary's DWARF, whichever file each is in.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use gimli::{AttributeValue, DwarfPackage, SectionId, UnitOffset, UnitRef};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::headers::Headers;
use super::lines::LineTable;
use super::scan::{Container, UnitGlobals};
use super::{Die, DieId, Dwarf, Files, Reader, text};
use crate::debuginfo::elf::Elf;

pub(super) type Sections = gimli::Dwarf<Reader>;

pub(super) struct Units {
    main: &'static Sections,
    headers: Headers,
    parsed: Vec<OnceLock<Option<Box<Unit>>>>,
    package: OnceLock<Option<DwarfPackage<Reader>>>,
    missing: Mutex<BTreeSet<String>>,
}

pub(crate) struct Unit {
    pub(super) dwarf: &'static Dwarf,
    pub(super) id: u32,
    sections: &'static Sections,
    unit: gimli::Unit<Reader>,
    /// For split DWARF: the stub in the binary, which has the line table.
    skeleton: Option<gimli::Unit<Reader>>,
    pub(crate) language: Language,
    pub(crate) is_from_gcc: bool,
    pub(super) lines: OnceLock<LineTable>,
    pub(super) globals: OnceLock<UnitGlobals>,
    pub(super) containers: OnceLock<Vec<Container>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Language {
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
        Self { main, headers, parsed, package: OnceLock::new(), missing: Mutex::default() }
    }

    pub(super) fn count(&self) -> u32 {
        self.headers.count()
    }

    pub(super) fn missing_files(&self) -> Vec<String> {
        self.missing.lock().map(|missing| missing.iter().cloned().collect()).unwrap_or_default()
    }

    pub(super) fn get(&'static self, dwarf: &'static Dwarf, id: u32) -> Option<&'static Unit> {
        self.parsed.get(id as usize)?.get_or_init(|| self.parse(dwarf, id).map(Box::new)).as_deref()
    }

    /// Parses a unit without keeping it.
    pub(super) fn parse(&self, dwarf: &'static Dwarf, id: u32) -> Option<Unit> {
        let (mut sections, header) = self.headers.get(id)?;
        let mut unit = sections.unit(header).ok()?;
        let mut skeleton = None;
        if unit.dwo_id.is_some() {
            let (split_sections, split) = self.split_unit(&dwarf.files, &unit)?;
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
            unit,
            skeleton,
            lines: OnceLock::new(),
            globals: OnceLock::new(),
            containers: OnceLock::new(),
        })
    }

    fn split_unit(
        &self,
        files: &Files,
        skeleton: &gimli::Unit<Reader>,
    ) -> Option<(&'static Sections, gimli::Unit<Reader>)> {
        let name =
            Path::new(text(self.main.attr_string(skeleton, skeleton.dwo_name().ok()??).ok()?)?);
        let packaged = self
            .package(files)
            .and_then(|package| package.find_cu(skeleton.dwo_id?, self.main).ok()?);
        let compiled_in = Path::new(skeleton.comp_dir.and_then(text).unwrap_or_default());
        let moved = files
            .binary
            .parent()
            .into_iter()
            .chain(files.more_folders.iter().map(PathBuf::as_path));
        let paths = [compiled_in.join(name)]
            .into_iter()
            .chain(moved.filter_map(|folder| Some(folder.join(name.file_name()?))));
        let loose = paths.filter_map(|path| Elf::open(&path).ok()).map(|elf| {
            let mut sections = load_sections(elf, SectionId::dwo_name);
            sections.make_dwo(self.main);
            sections
        });
        let found = packaged.into_iter().chain(loose).find_map(|sections| {
            let mut units = sections
                .units()
                .map_while(Result::ok)
                .filter_map(|header| sections.unit(header).ok());
            let mut unit = units.find(|unit| unit.dwo_id == skeleton.dwo_id)?;
            unit.copy_relocated_attributes(skeleton);
            Some((&*Box::leak(Box::new(sections)), unit))
        });
        if found.is_none()
            && let Ok(mut missing) = self.missing.lock()
        {
            missing.insert(compiled_in.join(name).display().to_string());
        }
        found
    }

    fn package(&self, files: &Files) -> Option<&DwarfPackage<Reader>> {
        let open = || {
            let beside = files.binary.with_added_extension("dwp");
            let elsewhere = files
                .more_folders
                .iter()
                .filter_map(|folder| Some(folder.join(beside.file_name()?)));
            let elf = [beside.clone()]
                .into_iter()
                .chain(elsewhere)
                .find_map(|path| Elf::open(&path).ok())?;
            let section = |id: SectionId| {
                gimli::Result::Ok(reader(id.dwo_name().map_or(&[], |name| elf.section_data(name))))
            };
            DwarfPackage::load(section, reader(&[])).ok()
        };
        self.package.get_or_init(open).as_ref()
    }
}

impl Unit {
    pub(super) fn raw(&self) -> UnitRef<'_, Reader> {
        self.unit.unit_ref(self.sections)
    }

    /// The unit that has the line program.
    pub(super) fn line_owner(&self) -> UnitRef<'_, Reader> {
        self.skeleton
            .as_ref()
            .map_or(self.raw(), |skeleton| skeleton.unit_ref(self.dwarf.units().main))
    }

    /// The section that holds this unit's location lists and their views. gimli reads only the lists.
    pub(super) fn location_lists(&self) -> Reader {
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
    pub(super) fn target(&self, reference: AttributeValue<Reader>) -> Option<DieId> {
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
    fn of(attribute: Option<AttributeValue<Reader>>) -> Self {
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

fn reader(bytes: &'static [u8]) -> Reader {
    Reader::new(bytes, gimli::LittleEndian)
}

fn load_sections(elf: &'static Elf, name_of: fn(SectionId) -> Option<&'static str>) -> Sections {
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
