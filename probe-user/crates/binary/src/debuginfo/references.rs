//! Who refers to which code: a cross-reference of a whole binary, made by decoding all of it.

use std::ops::Range;

use rayon::prelude::*;

use super::binary::Binary;
use super::elf::{Binding, Elf, LoadedSection};
use crate::arch::linking::STUB_ALIGNMENT;
use crate::arch::{Flow, Instruction};

/// The tables in which a word that points to code is no function pointer of the program.
const LOADERS_SECTIONS: [&str; 5] = [".dynsym", ".eh_frame", ".got", ".rel", ".gopclntab"];

#[derive(Default)]
pub struct References {
    /// The address of code or of a GOT entry, with that of an instruction that names it. Jumps that
    /// stay in their function are left out. Sorted.
    in_code: Vec<(u64, u64)>,
    /// The addresses of code that the data holds. Sorted.
    in_data: Vec<u64>,
    /// The entries of the GOT, each with what the loader puts there.
    got: Vec<(u64, Binding)>,
    /// The calls through a register, or through memory other than the GOT.
    pub indirect_calls: Vec<u64>,
}

impl References {
    pub(super) fn of(binary: &Binary) -> Self {
        let Some(image) = binary.image else { return Self::default() };
        let is_code = |address| image.section_at(address).is_some_and(|section| section.is_code);
        let got = ranges(image, |section| section.name.starts_with(".got"));
        let (text, is_fixed) =
            (ranges(image, |section| section.is_code), image.is_at_fixed_address());
        let is_in_got = |address: &u64| got.iter().any(|range| range.contains(address));
        let pieces: Vec<_> = functions_and_gaps(binary, &text)
            .filter_map(|range| image.bytes(&range).map(|_| (binary.machine_code(&range), range)))
            .collect();
        let found: Vec<(Option<u64>, u64)> = pieces
            .par_iter()
            .flat_map_iter(|(code, range)| {
                code.references(is_fixed).into_iter().filter_map(|(one, target)| {
                    let is_local = one.jump_target().is_some_and(|to| range.contains(&to));
                    let target = target.filter(|target| {
                        !is_local
                            && (is_in_got(target) || text.iter().any(|it| it.contains(target)))
                    });
                    (target.is_some() || one.flow == Flow::Call(None))
                        .then_some((target, one.address))
                })
            })
            .collect();
        let mut in_code: Vec<_> =
            found.iter().filter_map(|(to, from)| Some(((*to)?, *from))).collect();
        in_code.par_sort_unstable();
        let indirect_calls = found.iter().filter(|(to, _)| to.is_none()).map(|it| it.1).collect();

        let data = image.loaded_sections().filter(|section| {
            !section.is_code && !LOADERS_SECTIONS.iter().any(|name| section.name.starts_with(name))
        });
        let words = data.flat_map(|section| {
            let aligned = section.range.start.next_multiple_of(8)..section.range.end;
            image.bytes(&aligned).unwrap_or_default().as_chunks().0
        });
        let (mut entries, pointers): (Vec<_>, Vec<_>) =
            image.bindings().partition(|(at, _)| is_in_got(at));
        let mut in_data: Vec<u64> = pointers.iter().filter_map(|(_, to)| to.address).collect();
        // In these files a pointer has no relocation with an addend: the word itself holds the address.
        if is_fixed || image.has_section(".relr.dyn") {
            in_data.extend(words.map(|word| u64::from_le_bytes(*word)));
            let all = got.iter().flat_map(|range| range.clone().step_by(8));
            entries.extend(all.map_while(|at| Some((at, Binding::to(image.word(at)?)))));
        }
        in_data.retain(|address| is_code(*address));
        in_data.sort_unstable();
        Self { in_code, in_data, got: entries, indirect_calls }
    }

    /// Whether the data holds a pointer to this code, as a vtable or a `switch`'s table does.
    pub fn is_in_data(&self, address: u64) -> bool {
        self.in_data.binary_search(&address).is_ok()
    }

    /// The entries of the GOT that the loader fills with what `is_wanted`.
    pub fn got_entries(&self, is_wanted: impl Fn(&Binding) -> bool) -> impl Iterator<Item = u64> {
        self.got.iter().filter(move |(_, binding)| is_wanted(binding)).map(|(entry, _)| *entry)
    }
}

impl Binary {
    /// The instructions that name one of these addresses.
    pub fn users_in(&self, targets: Range<u64>) -> impl Iterator<Item = Instruction> {
        let in_code = &self.references().in_code;
        let position = |address| in_code.partition_point(|(target, _)| *target < address);
        let users = in_code.get(position(targets.start)..position(targets.end));
        users.unwrap_or_default().iter().filter_map(|(_, user)| self.instruction_at(*user))
    }

    /// The instructions that name this address.
    pub fn users_of(&self, target: u64) -> impl Iterator<Item = Instruction> {
        self.users_in(target..target.saturating_add(1))
    }

    /// The return addresses of this file's calls of one of its functions, direct or through the PLT.
    /// It scans for their bytes, which is much quicker than making the cross-reference.
    pub(super) fn scan_for_calls(&self, function: u64) -> impl Iterator<Item = u64> {
        let mut targets = self.stubs_named(self.dynamic_symbols().names_of(function));
        targets.push(function);
        let text = self.image.into_iter().flat_map(|image| ranges(image, |it| it.is_code));
        text.flat_map(move |section| {
            let code = self.machine_code(&section);
            Vec::from_iter(targets.iter().flat_map(|target| code.calls_of(*target)))
        })
    }

    /// The PLT stubs that lead to a function with one of these names.
    fn stubs_named(&self, names: &[&str]) -> Vec<u64> {
        let Some(image) = self.image.filter(|_| !names.is_empty()) else { return Vec::new() };
        let own = image.bindings().filter(|(_, to)| to.name.is_some_and(|it| names.contains(&it)));
        let slots: Vec<u64> = own.map(|(slot, _)| slot).collect();
        let plts = ranges(image, |it| !slots.is_empty() && self.is_stub(it.range.start));
        let stubs = plts.into_iter().flat_map(|plt| plt.step_by(STUB_ALIGNMENT));
        stubs
            .filter(|it| self.slot_of_stub(*it).is_some_and(|slot| slots.contains(&slot)))
            .collect()
    }

    /// The instructions that name a GOT entry for a function, which `owner` has at `address` and
    /// exports under `names`.
    pub fn users_through_got(
        &self,
        names: &[&str],
        owner: &Self,
        address: u64,
    ) -> impl Iterator<Item = Instruction> {
        let is_for_it = move |binding: &Binding| match binding.name {
            Some(name) => names.contains(&name),
            None => std::ptr::eq(self, owner) && binding.address == Some(address),
        };
        self.references().got_entries(is_for_it).flat_map(|entry| self.users_of(entry))
    }
}

fn ranges(image: &Elf, is_wanted: impl Fn(&LoadedSection) -> bool) -> Vec<Range<u64>> {
    image.loaded_sections().filter(|it| is_wanted(it)).map(|it| it.range.clone()).collect()
}

/// The code, cut where each function starts. Decoding that goes astray in data recovers there.
fn functions_and_gaps(binary: &Binary, text: &[Range<u64>]) -> impl Iterator<Item = Range<u64>> {
    let symbols = binary.symbols().iter().filter(|symbol| symbol.is_function());
    let mut cuts: Vec<u64> = symbols.map(|symbol| symbol.address).collect();
    cuts.extend(binary.frames().starts());
    cuts.extend(text.iter().flat_map(|section| [section.start, section.end]));
    cuts.sort_unstable();
    cuts.dedup();
    let is_code = |range: &Range<u64>| text.iter().any(|section| section.contains(&range.start));
    let pieces = cuts.array_windows().map(|[start, end]| *start..*end).filter(is_code);
    pieces.collect::<Vec<_>>().into_iter()
}
