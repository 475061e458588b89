//! Split DWARF: finding the `.dwo` unit that a skeleton unit in the binary stands for.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use gimli::{DwarfPackage, SectionId};
use rustc_hash::FxHashMap;

use super::units::{Sections, load_sections, reader};
use super::{Files, SectionBytes, text};
use crate::debuginfo::elf::Elf;

#[derive(Default)]
pub(super) struct SplitFiles {
    package: OnceLock<Option<DwarfPackage<SectionBytes>>>,
    /// By real path. Each index parses a unit anew, and a process may have only so many mappings.
    loose: Mutex<FxHashMap<PathBuf, &'static Sections>>,
    missing: Mutex<BTreeSet<String>>,
}

impl SplitFiles {
    pub(super) fn missing(&self) -> Vec<String> {
        self.missing.lock().map(|missing| missing.iter().cloned().collect()).unwrap_or_default()
    }

    pub(super) fn unit(
        &self,
        files: &Files,
        main: &Sections,
        skeleton: &gimli::Unit<SectionBytes>,
    ) -> Option<(&'static Sections, gimli::Unit<SectionBytes>)> {
        let name = Path::new(text(main.attr_string(skeleton, skeleton.dwo_name().ok()??).ok()?)?);
        let recorded = Path::new(skeleton.comp_dir.and_then(text).unwrap_or_default()).join(name);
        let packaged =
            self.package(files).and_then(|package| package.find_cu(skeleton.dwo_id?, main).ok()?);
        let packaged = packaged.map(|sections| &*Box::leak(Box::new(sections)));
        let folders = files.more_folders.iter().map(PathBuf::as_path);
        let folders = files.binary.parent().into_iter().chain(folders);
        let moved = folders.filter_map(|folder| Some(folder.join(name.file_name()?)));
        let paths = [recorded.clone()].into_iter().chain(moved);
        let loose = paths.filter_map(|path| self.loose(&path, main));
        let found = packaged.into_iter().chain(loose).find_map(|sections| {
            let headers = sections.units().map_while(Result::ok);
            let mut units = headers.filter_map(|header| sections.unit(header).ok());
            let mut unit = units.find(|unit| unit.dwo_id == skeleton.dwo_id)?;
            unit.copy_relocated_attributes(skeleton);
            Some((sections, unit))
        });
        if found.is_none() {
            self.missing.lock().ok()?.insert(recorded.display().to_string());
        }
        found
    }

    fn loose(&self, path: &Path, main: &Sections) -> Option<&'static Sections> {
        let path = path.canonicalize().ok()?;
        if let Some(known) = self.loose.lock().ok()?.get(&path) {
            return Some(known);
        }
        let mut sections = load_sections(Elf::open(&path).ok()?, SectionId::dwo_name);
        sections.make_dwo(main);
        Some(self.loose.lock().ok()?.entry(path).or_insert(Box::leak(Box::new(sections))))
    }

    fn package(&self, files: &Files) -> Option<&DwarfPackage<SectionBytes>> {
        let open = || {
            let beside = files.binary.with_added_extension("dwp");
            let folders = files.more_folders.iter();
            let elsewhere = folders.filter_map(|folder| Some(folder.join(beside.file_name()?)));
            let mut paths = [beside.clone()].into_iter().chain(elsewhere);
            let elf = paths.find_map(|path| Elf::open(&path).ok())?;
            let section = |id: SectionId| {
                gimli::Result::Ok(reader(id.dwo_name().map_or(&[], |name| elf.section_data(name))))
            };
            DwarfPackage::load(section, reader(&[])).ok()
        };
        self.package.get_or_init(open).as_ref()
    }
}
