//! Where a Rust function has its parameters and its result.
//!
//! rustc's own convention passes a scalar or a pair of scalars in registers, any other value of up
//! to 8 bytes as an integer, and a larger one by its address. But DWARF doesn't say whether a
//! function is `extern "C"`, nor how LLVM has changed the signature of one whose callers it all sees.
//!
//! So each signature that the function may have is held against its DWARF and its code. A value has
//! a place only if all the signatures that are left give it the same.

mod assignment;
mod layout;
mod passed;

use std::cell::OnceCell;

use probe_common::arch::Register;
use rustc_hash::FxHashSet;

use self::assignment::{Form, Taken, forms, result_ways};
use self::passed::common;
pub use self::passed::{Carrier, Passed, Piece, Sighting};
use super::{DataFlow, Place};
use crate::types::Prototype;

/// The oldest rustc that has this convention, as the number after `1.`.
pub const FIRST_VERSION: u32 = 85;
/// More parameters are the mark of damaged debug info.
const MAX_PARAMETERS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Abi {
    Rust,
    C,
}

/// What LLVM may have done to a signature. Each includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Changes {
    None,
    /// Passed what a pointer leads to in place of the pointer.
    Promoted,
    /// Left out scalars of the parameters or of the result that nothing uses.
    Dropped,
}

/// All that is known of a function.
pub struct Callee {
    pub prototype: Prototype,
    pub flow: DataFlow,
    /// For each parameter.
    pub sightings: Vec<Vec<Sighting>>,
    pub abis: &'static [Abi],
    /// It is a closure or a coroutine, which first takes what it has captured. DWARF omits that.
    pub has_environment: bool,
    /// It is a method of `Fn` or its like, whose last parameter is a tuple that is passed field by field.
    pub spreads_tuple: bool,
    pub searches: Searches,
}

/// The candidates for each kind of [`Changes`]. One search serves all the parameters and the result.
#[derive(Default)]
pub struct Searches([OnceCell<Vec<Candidates>>; 3]);

/// The signatures that fit the evidence, and share a convention and a result.
struct Candidates {
    result: Passed,
    /// The ways in which each parameter may be passed, up to the first of an unknown type.
    parameters: Vec<Vec<Passed>>,
}

impl Callee {
    /// Where a parameter is at the entry.
    pub fn parameter(&self, position: usize, changes: Changes) -> Passed {
        let all = self.candidates(changes);
        let own = |it: &Candidates| it.parameters.get(position).cloned();
        let ways = all.iter().flat_map(|it| own(it).unwrap_or_else(|| vec![Passed::Unknown]));
        // Callers may skip an argument that the function never reads.
        let is_supplied = |place, size| {
            self.flow.reads(place, size)
                || self.sightings[position].iter().any(|sighting| match *sighting {
                    Sighting::Bytes(_, own) | Sighting::Address(own) => own == place,
                    Sighting::Slot(_) => false,
                })
        };
        match common(ways.collect()) {
            Passed::Address(place) if !is_supplied(place, 8) => Passed::Unknown,
            Passed::Pieces(pieces) => Passed::Pieces(
                (pieces.into_iter())
                    .map(|piece| match piece.carrier {
                        Carrier::At(place) if !is_supplied(place, piece.size()) => {
                            Piece { carrier: Carrier::Dropped, ..piece }
                        }
                        _ => piece,
                    })
                    .collect(),
            ),
            other => other,
        }
    }

    /// Where the result is at a return. `is_set` says that a register is known to carry a part of it.
    pub fn result(&self, changes: Changes, is_set: impl Fn(Register) -> bool) -> Passed {
        let (ty, arch) = (&self.prototype.result, self.flow.arch);
        let [_, second] = arch.result_registers();
        let mut ways = match ty.is_word() {
            true => result_ways(arch, Abi::Rust, ty),
            false => self.candidates(changes).iter().map(|it| it.result.clone()).collect(),
        };
        let takes_both = |way: &Passed| way.last_register() == Some(second);
        if ways.iter().any(takes_both) && !ways.iter().all(takes_both) && is_set(second) {
            ways.retain(|way| takes_both(way) || *way == Passed::Unknown);
        }
        // Where one of two scalars is dropped, the other comes in the first register.
        let mut last = Vec::from_iter(ways.iter().filter_map(Passed::last_register));
        last.dedup();
        match common(ways) {
            Passed::Pieces(pieces)
                if changes == Changes::Dropped && !last.into_iter().all(is_set) =>
            {
                let dropped = |piece| Piece { carrier: Carrier::Dropped, ..piece };
                Passed::Pieces(pieces.into_iter().map(dropped).collect())
            }
            passed => passed,
        }
    }

    fn candidates(&self, changes: Changes) -> &[Candidates] {
        self.searches.0[changes as usize].get_or_init(|| self.find_candidates(changes))
    }

    fn find_candidates(&self, changes: Changes) -> Vec<Candidates> {
        let mut all = Vec::new();
        for abi in self.abis.iter().copied() {
            let with_hidden = |first, last| {
                let results = self.result_ways(abi, changes).into_iter();
                results.filter_map(|it| self.search(abi, it, changes, (first, last))).collect()
            };
            let environment = if self.has_environment { 2 } else { 0 };
            // `#[track_caller]` adds a last argument, which could pass for one that was dropped.
            let mut own: Vec<_> =
                with_hidden(environment, usize::from(changes == Changes::Dropped));
            // DWARF also omits a first parameter that is a pattern, as it does an environment.
            if own.is_empty() && abi == Abi::Rust {
                own = with_hidden(2, 1);
            }
            all.append(&mut own);
        }
        all
    }

    /// On arm64 the address for a result has a register of its own. Where LLVM sees all the
    /// callers, it may make that address an ordinary first argument.
    fn result_ways(&self, abi: Abi, changes: Changes) -> Vec<Passed> {
        let arch = self.flow.arch;
        let mut ways = result_ways(arch, abi, &self.prototype.result);
        let [own, first] =
            [arch.result_address_register(), arch.argument_registers()[0]].map(Place::Register);
        if own == first {
            return ways;
        }
        if self.flow.reads(own, 8) || self.flow.spilled_arguments().any(|(_, it)| it == own) {
            ways.retain(|way| !matches!(way, Passed::Pieces(_)));
        } else if changes != Changes::None && ways.contains(&Passed::Address(own)) {
            ways.push(Passed::Address(first));
        }
        ways
    }

    /// Tries all the ways of passing the parameters. `hidden` gives the most registers that unlisted
    /// arguments may take before and after them.
    fn search(
        &self,
        abi: Abi,
        result: Passed,
        changes: Changes,
        hidden: (usize, usize),
    ) -> Option<Candidates> {
        let arch = self.flow.arch;
        let start = |integers| Taken { arch, integers, ..Taken::default() };
        let pointer = match result {
            Passed::Address(Place::Register(register)) => register,
            _ => arch.result_address_register(),
        };
        let after_pointer = start(usize::from(arch.argument_registers().contains(&pointer)));
        let mut reached = match result {
            Passed::Address(place) => {
                let is_used = self.flow.reads(place, 8) || self.flow.passes_on(pointer);
                is_used.then(|| FxHashSet::from_iter([after_pointer]))?
            }
            Passed::Unknown => FxHashSet::from_iter([start(0), start(1)]),
            _ => FxHashSet::from_iter([start(0)]),
        };
        let count = self.prototype.parameters.len();
        let declared = self.prototype.parameters.iter().zip(&self.sightings).take(MAX_PARAMETERS);
        let declared = declared.take(count.saturating_sub(self.spreads_tuple.into()));
        let declared =
            declared.map_while(|((_, ty), seen)| Some((forms(arch, abi, ty)?, &seen[..])));
        let unlisted = |most: usize| (Vec::from_iter((0..=most).map(Form::Hidden)), &[][..]);
        let mut steps = Vec::new();
        for (forms, sightings) in [unlisted(hidden.0)].into_iter().chain(declared) {
            let mut ways = Vec::new();
            for (before, form) in reached.iter().flat_map(|at| forms.iter().map(move |it| (at, it)))
            {
                let all = before.pass(form, changes).into_iter();
                let fitting = all.filter(|(passed, _)| self.fits(passed, sightings));
                ways.extend(fitting.map(|(passed, after)| (*before, passed, after)));
            }
            reached = ways.iter().map(|(_, _, after)| *after).collect();
            steps.push(ways);
        }
        if steps.len() > count {
            reached.retain(|taken| self.reads_only(taken.with_words(hidden.1)));
        }
        let mut parameters = Vec::new();
        for mut ways in steps.into_iter().rev() {
            ways.retain(|(_, _, after)| reached.contains(after));
            reached = ways.iter().map(|(before, _, _)| *before).collect();
            parameters.push(ways.into_iter().map(|(_, passed, _)| passed).collect());
        }
        parameters.pop();
        parameters.reverse();
        (!reached.is_empty()).then_some(Candidates { result, parameters })
    }

    fn fits(&self, passed: &Passed, sightings: &[Sighting]) -> bool {
        // No code has a use for the address of a hidden pointer.
        !matches!(passed, Passed::Address(place) if self.flow.takes_address_of(*place))
            && sightings.iter().all(|sighting| passed.shows(*sighting))
    }

    /// Whether the code reads no argument beyond these.
    fn reads_only(&self, taken: Taken) -> bool {
        let mut free = taken.arch.argument_registers().iter().skip(taken.integers);
        self.flow.stack_extent() <= taken.stack
            && !free.any(|register| self.flow.reads(Place::Register(*register), 8))
    }
}

#[cfg(test)]
mod tests {
    use super::super::abi::tests::{long, prototype, record};
    use super::super::data_flow::tests::flow;
    use super::*;
    use crate::types::Type;

    const DI: Place = Place::Register(Register::Di);
    const SI: Place = Place::Register(Register::Si);

    fn callee(result: &Type, parameters: &[(&Type, &[Sighting])], code: &str) -> Callee {
        Callee {
            prototype: prototype(result, &Vec::from_iter(parameters.iter().map(|it| it.0))),
            flow: flow(code),
            sightings: parameters.iter().map(|it| it.1.to_vec()).collect(),
            abis: &[Abi::Rust, Abi::C],
            has_environment: false,
            spreads_tuple: false,
            searches: Searches::default(),
        }
    }

    fn show(passed: Passed) -> String {
        let piece = |piece: &Piece| match piece.carrier {
            Carrier::At(Place::Register(register)) => register.name(),
            _ => "?",
        };
        match passed {
            Passed::Pieces(pieces) => Vec::from_iter(pieces.iter().map(piece)).join(":"),
            Passed::Address(Place::Register(register)) => format!("*{}", register.name()),
            _ => "?".into(),
        }
    }

    #[test]
    fn a_small_pair_needs_evidence_against_c() {
        let int = &Type::integer(32, true);
        let callee = callee(&record(8, &[(0, int), (4, int)]), &[], "c3");
        assert_eq!(show(callee.result(Changes::None, |_| false)), "ax:?");
        assert_eq!(show(callee.result(Changes::None, |_| true)), "ax:dx");
        assert_eq!(show(callee.result(Changes::Dropped, |it| it == Register::Ax)), "?:?");
    }

    #[test]
    fn a_parameter_tells_whether_there_is_a_hidden_pointer() {
        let int = &Type::integer(32, true);
        let triple = &record(12, &[(0, int), (4, int), (8, int)]);
        // mov %esi,(%rdi); ret
        let result =
            |seen| show(callee(triple, &[(int, seen)], "8937c3").result(Changes::None, |_| false));
        assert_eq!(result(&[Sighting::Bytes(0, SI)]), "*di");
        // mov %edi,%eax; ret
        let in_c = callee(triple, &[(int, &[Sighting::Bytes(0, DI)])], "89f8c3");
        assert_eq!(show(in_c.result(Changes::None, |_| false)), "ax:dx");
    }

    #[test]
    fn a_parameter_has_a_place_only_if_it_is_read_and_nothing_before_it_can_have_changed() {
        let (number, pointer) = (&long(), &long().pointer());
        // mov %rsi,%rax; ret
        let place = |first, at, changes| {
            show(callee(number, &[(first, &[]), (number, &[])], "4889f0c3").parameter(at, changes))
        };
        assert_eq!(place(number, 0, Changes::None), "?");
        assert_eq!(place(number, 1, Changes::Promoted), "si");
        assert_eq!(place(number, 1, Changes::Dropped), "?");
        assert_eq!(place(pointer, 1, Changes::None), "si");
        assert_eq!(place(pointer, 1, Changes::Promoted), "?");
    }
}
