//! User markers (SDT), which a program describes in its notes.

use object::read::elf::SectionHeader;
use object::{LittleEndian as LE, Object};

use super::Elf;

const NOTE_TYPE: u32 = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Marker {
    pub(crate) provider: &'static str,
    pub(crate) name: &'static str,
    pub(crate) address: u64,
    /// The counter that the program tests before it prepares the arguments.
    pub(crate) semaphore: Option<u64>,
    /// As the assembler spells them, each with its size: `-4@%edi 8@16(%rsp)`.
    pub(crate) arguments: &'static str,
}

impl Elf {
    pub(crate) fn markers(&self) -> Vec<Marker> {
        let section = self.file.section_by_name(".note.stapsdt");
        let notes = section
            .and_then(|section| section.elf_section_header().notes(LE, self.file.data()).ok()?);
        let base = self.section_named(".stapsdt.base").map(|section| section.range.start);
        let notes = notes
            .into_iter()
            .flatten()
            .map_while(Result::ok)
            .filter(|note| note.name() == b"stapsdt" && note.n_type(LE) == NOTE_TYPE);
        let is_kept = |marker: &Marker| {
            self.section_at(marker.address).is_some_and(|section| section.is_code)
        };
        notes.filter_map(|note| parse(note.desc(), base)).filter(is_kept).collect()
    }
}

fn parse(note: &'static [u8], base: Option<u64>) -> Option<Marker> {
    let (numbers, texts) = note.split_first_chunk::<24>()?;
    let [address, noted_base, semaphore] =
        std::array::from_fn(|at| u64::from_le_bytes(numbers.as_chunks().0[at]));
    // Tools that move a linked file's sections leave its notes as they were.
    let moved = base.map_or(0, |base| base.wrapping_sub(noted_base));
    let mut texts = texts.split(|byte| *byte == 0).map(|text| str::from_utf8(text).ok());
    Some(Marker {
        provider: texts.next()??,
        name: texts.next()??,
        address: address.wrapping_add(moved),
        semaphore: (semaphore != 0).then(|| semaphore.wrapping_add(moved)),
        arguments: texts.next()??,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn follows_a_moved_base() {
        let numbers = [0x1000u64, 0x2000, 0x3000].map(u64::to_le_bytes).concat();
        let note = [&numbers[..], b"db\0query\0-4@%edi\0"].concat().leak();
        let marker = Marker {
            provider: "db",
            name: "query",
            address: 0x1100,
            semaphore: Some(0x3100),
            arguments: "-4@%edi",
        };
        assert_eq!(parse(note, Some(0x2100)), Some(marker));
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn a_short_note_is_no_marker(note: Vec<u8>, base: Option<u64>) {
            let is_short = note.len() < 26;
            prop_assert!(parse(note.leak(), base).is_none() || !is_short);
        }
    }
}
