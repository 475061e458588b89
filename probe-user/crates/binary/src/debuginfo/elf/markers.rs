//! Markers (USDT probes), which a program describes in its `.note.stapsdt` section.

use object::read::elf::SectionHeader;
use object::{LittleEndian as LE, Object};

use super::Elf;

const NOTE_TYPE: u32 = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Marker {
    pub provider: &'static str,
    pub name: &'static str,
    pub address: u64,
    /// The counter that the program tests before it prepares the arguments.
    pub semaphore: Option<u64>,
    /// As the assembler spells them, each with its size: `-4@%edi 8@16(%rsp)`.
    pub arguments: &'static str,
}

impl Elf {
    pub fn markers(&self) -> Vec<Marker> {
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
    // Tools that move a linked file's sections leave its notes as they were. A note that was
    // not made by `sys/sdt.h` may have no base.
    let moved = base.filter(|_| noted_base != 0).map_or(0, |base| base.wrapping_sub(noted_base));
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
    use probe_testing::{any_damage, damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    fn note(base: u64) -> Vec<u8> {
        let numbers = [0x1000, base, 0x3000].map(u64::to_le_bytes).concat();
        [&numbers[..], b"db\0query\0-4@%edi\0"].concat()
    }

    #[test]
    fn follows_a_moved_base() {
        let marker = Marker {
            provider: "db",
            name: "query",
            address: 0x1100,
            semaphore: Some(0x3100),
            arguments: "-4@%edi",
        };
        assert_eq!(parse(note(0x2000).leak(), Some(0x2100)), Some(marker));
    }

    #[test]
    fn a_note_without_a_base_stays_where_it_is() {
        assert_eq!(parse(note(0).leak(), Some(0x2100)).unwrap().address, 0x1000);
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_marker_is_made_of_its_note(damage in any_damage(4), base: Option<u64>) {
            let note = &*damaged(&note(0x2000), &damage).leak();
            if let Some(marker) = parse(note, base) {
                let texts = [marker.provider, marker.name, marker.arguments].join("\0");
                prop_assert!(note[24..].starts_with(texts.as_bytes()));
            }
        }
    }
}
