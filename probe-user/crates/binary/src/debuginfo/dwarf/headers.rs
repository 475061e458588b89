//! Where each unit starts. Units are numbered through `.debug_info`, the supplement's, then `.debug_types`.

use std::sync::OnceLock;

use gimli::{DebugInfoOffset, DebugTypeSignature, Section, UnitHeader, UnitType};
use rustc_hash::FxHashMap;

use super::units::Sections;
use super::{DieId, Files, SectionBytes};

/// From this size on, the starts are kept in the cache: a walk to them touches most of the file.
const LARGE_INFO: usize = 8 << 20;

type Start = [u8; size_of::<usize>()];

pub(super) struct Headers {
    main: &'static Sections,
    own: &'static [Start],
    supplement: &'static [Start],
    types: Vec<UnitHeader<SectionBytes>>,
    signatures: OnceLock<FxHashMap<DebugTypeSignature, DieId>>,
}

impl Headers {
    pub(super) fn read(main: &'static Sections, files: &Files) -> Self {
        let walk = |sections: &Sections| -> Vec<u8> {
            let headers = sections.units().map_while(Result::ok);
            headers.flat_map(|header| header.offset().0.to_le_bytes()).collect()
        };
        let own = match main.debug_info.reader().len() {
            LARGE_INFO.. => files.stored("units").read_or(|| (walk(main), true)),
            _ => walk(main).leak(),
        };
        Self {
            main,
            own: own.as_chunks().0,
            supplement: main.sup().map(walk).unwrap_or_default().leak().as_chunks().0,
            types: main.type_units().map_while(Result::ok).collect(),
            signatures: OnceLock::new(),
        }
    }

    pub(super) fn count(&self) -> u32 {
        (self.own.len() + self.supplement.len() + self.types.len()) as u32
    }

    pub(super) fn is_in_supplement(&self, unit: u32) -> bool {
        (self.own.len()..self.own.len() + self.supplement.len()).contains(&(unit as usize))
    }

    /// A unit's header, and the sections that it is in.
    pub(super) fn get(&self, unit: u32) -> Option<(&'static Sections, UnitHeader<SectionBytes>)> {
        let at = |sections: &'static Sections, start: &Start| {
            let offset = DebugInfoOffset(usize::from_le_bytes(*start));
            Some((sections, sections.debug_info.header_from_offset(offset).ok()?))
        };
        let Some(later) = (unit as usize).checked_sub(self.own.len()) else {
            return at(self.main, &self.own[unit as usize]);
        };
        match later.checked_sub(self.supplement.len()) {
            None => at(self.main.sup()?, &self.supplement[later]),
            Some(last) => Some((self.main, *self.types.get(last)?)),
        }
    }

    /// The entry at an offset of `.debug_info`, in the main file or the supplement.
    pub(super) fn locate(&self, in_supplement: bool, offset: DebugInfoOffset) -> Option<DieId> {
        let (first, starts) =
            if in_supplement { (self.own.len(), self.supplement) } else { (0, self.own) };
        let before = starts.partition_point(|start| usize::from_le_bytes(*start) <= offset.0);
        let unit = (first + before.checked_sub(1)?) as u32;
        Some(DieId { unit, offset: offset.to_unit_offset(&self.get(unit)?.1)?.0 as u32 })
    }

    pub(super) fn type_with(&self, signature: DebugTypeSignature) -> Option<DieId> {
        let of_unit = |unit| match self.get(unit)?.1.type_() {
            UnitType::Type { type_signature, type_offset } => {
                Some((type_signature, DieId { unit, offset: type_offset.0 as u32 }))
            }
            _ => None,
        };
        let all = self.signatures.get_or_init(|| (0..self.count()).filter_map(of_unit).collect());
        all.get(&signature).copied()
    }
}
