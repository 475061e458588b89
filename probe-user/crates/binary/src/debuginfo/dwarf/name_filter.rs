//! Rules a name out by a search of the DWARF's bytes, which costs far less than an index of its globals.

use std::sync::{Mutex, PoisonError};

use gimli::{Section, UnitType};
use memchr::memmem::Finder;

use super::units::Sections;
use crate::debuginfo::names::MAX_NAME;

/// With fewer bytes of entries, the index is built too quickly to be worth avoiding.
const LARGE: usize = 8 << 20;
/// After searches for so many names, the index is the cheaper way.
const MOST_SEARCHES: usize = 8;

#[derive(Default)]
pub(super) struct NameFilter {
    ruled_out: Mutex<Vec<String>>,
}

impl NameFilter {
    /// Whether it is sure that no entry has this name.
    pub(super) fn rules_out(&self, sections: &Sections, name: &str) -> bool {
        let mut ruled_out = self.ruled_out.lock().unwrap_or_else(PoisonError::into_inner);
        if ruled_out.iter().any(|known| known == name) {
            return true;
        }
        let is_absent =
            is_large(sections) && ruled_out.len() < MOST_SEARCHES && lacks(sections, name);
        ruled_out.extend(is_absent.then(|| name.to_owned()));
        is_absent
    }
}

pub(super) fn is_large(sections: &Sections) -> bool {
    sections.debug_info.reader().len() >= LARGE
}

fn lacks(sections: &Sections, name: &str) -> bool {
    // The index holds a longer name by its start.
    let may_be_cut = name.len() + size_of::<char>() > MAX_NAME;
    // Linkers store a string as the end of a longer one, so only its end is marked.
    let needle = [name.as_bytes(), b"\0"].concat();
    let finder = Finder::new(&needle);
    // A name is in a table of strings or, as DW_FORM_string, in the entry itself.
    let holders = [sections].into_iter().chain(sections.sup()).flat_map(|file| {
        let strings = [file.debug_str.reader(), file.debug_line_str.reader()];
        strings.into_iter().chain([file.debug_types.reader(), file.debug_info.reader()])
    });
    !may_be_cut
        && !may_be_split(sections)
        && holders.map(|bytes| bytes.slice()).all(|bytes| finder.find(bytes).is_none())
}

/// Split DWARF has its names in other files. Before DWARF 5, only `.debug_addr` gives it away.
fn may_be_split(sections: &Sections) -> bool {
    let has_addresses = !sections.debug_addr.reader().is_empty();
    let mut headers = sections.units();
    std::iter::from_fn(|| headers.next().ok()?).any(|header| {
        matches!(header.type_(), UnitType::Skeleton(_)) || (header.version() < 5 && has_addresses)
    })
}

#[cfg(test)]
mod tests {
    use gimli::SectionId::{self, DebugAddr, DebugInfo, DebugStr};

    use super::super::units::reader;
    use super::*;

    fn sections(all: &[(SectionId, &'static [u8])]) -> Sections {
        let bytes = |id| all.iter().find(|(own, _)| *own == id).map_or(&[][..], |it| it.1);
        Sections::load(|id| Ok::<_, ()>(reader(bytes(id)))).unwrap()
    }

    #[test]
    fn a_name_may_be_in_the_strings_or_in_an_entry() {
        let file = sections(&[(DebugStr, b"max_jiffies\0"), (DebugInfo, b"\x02idt\0")]);
        let lacking = ["max_jiffies", "jiffies", "idt", "jifies", "max"].map(|it| lacks(&file, it));
        assert_eq!(lacking, [false, false, false, true, true]);
    }

    #[test]
    fn split_dwarf_may_have_any_name() {
        let skeleton = b"\x10\0\0\0\x05\0\x04\x08\0\0\0\0dwo-id-1";
        assert!(!lacks(&sections(&[(DebugInfo, skeleton)]), "jifies"));
        let version_4 = b"\x07\0\0\0\x04\0\0\0\0\0\x08";
        assert!(lacks(&sections(&[(DebugInfo, version_4)]), "jifies"));
        assert!(!lacks(&sections(&[(DebugInfo, version_4), (DebugAddr, &[0; 8])]), "jifies"));
    }
}
