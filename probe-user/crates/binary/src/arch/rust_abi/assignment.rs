//! How a convention assigns registers and stack slots to one value after another.

use probe_common::arch::Arch;

use super::layout::{Repr, Scalar, ScalarClass, may_be_function_item, reprs};
use super::{Abi, Carrier, Changes, Passed, Piece};
use crate::arch::Place;
use crate::arch::abi::VECTOR_REGISTERS;
use crate::arch::arm64::aapcs;
use crate::arch::classify::{Class, Classified, alignment, classify_aggregate};
use crate::types::{Kind, Type};

/// Argument promotion replaces a pointer by two values at most, and each may be 128 bits wide.
const MOST_PROMOTED_REGISTERS: usize = 4;

/// One way in which a parameter may be passed.
pub(super) enum Form {
    Scalars(Vec<Scalar>),
    Address,
    /// C passes all its words in registers, if it has `words` and they fit, or else on the stack.
    Aggregate {
        words: Option<Vec<Scalar>>,
        size: u64,
        alignment: u64,
    },
    /// It is not in DWARF, and takes so many registers or words of the stack.
    Hidden(usize),
}

/// What the parameters so far have taken.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Taken {
    pub(super) arch: Arch,
    pub(super) integers: usize,
    pub(super) vectors: usize,
    pub(super) stack: i64,
}

/// All the ways in which a convention may pass a parameter, or `None` if that can't be told.
pub(super) fn forms(arch: Arch, abi: Abi, ty: &Type) -> Option<Vec<Form>> {
    let size = ty.size()?;
    if abi == Abi::C && is_aggregate(ty) {
        let words = match arch {
            Arch::X86_64 => system_v_words(ty)?,
            Arch::Arm64 => match aapcs::classify_by_members(ty)? {
                aapcs::Class::Address => return Some(vec![Form::Address]),
                aapcs::Class::Floats(count) => Some(floats(size, count as u64)),
                aapcs::Class::Integers => {
                    let word = |offset: u64| integer(offset, (size - offset).min(8));
                    Some((0..size).step_by(8).map(word).collect())
                }
            },
        };
        return Some(vec![Form::Aggregate { words, size, alignment: alignment(ty)? }]);
    }
    let form = |repr| match repr {
        Repr::Scalars(scalars) => Form::Scalars(scalars),
        Repr::Memory if size <= 8 => Form::Scalars(vec![integer(0, size)]),
        Repr::Memory => Form::Address,
    };
    let nothing = may_be_function_item(ty).then(|| Form::Scalars(Vec::new()));
    Some(reprs(ty)?.into_iter().map(form).chain(nothing).collect())
}

pub(super) fn result_ways(arch: Arch, abi: Abi, ty: &Type) -> Vec<Passed> {
    let through_pointer = || Passed::Address(Place::Register(arch.result_address_register()));
    let way = |form| match form {
        Form::Scalars(scalars) | Form::Aggregate { words: Some(scalars), .. } => {
            let mut free =
                arch.result_registers().into_iter().map(|it| Carrier::At(Place::Register(it)));
            let piece = |scalar: Scalar| match scalar.class {
                ScalarClass::Float => scalar.piece(Carrier::Vector),
                _ => scalar.piece(free.next().unwrap_or(Carrier::Unknown)),
            };
            Passed::Pieces(scalars.iter().flat_map(Scalar::words).map(piece).collect())
        }
        _ => through_pointer(),
    };
    match forms(arch, abi, ty) {
        _ if matches!(ty.kind(), Kind::Void) => vec![Passed::Pieces(Vec::new())],
        // Only a struct of floats is larger, and still comes back in registers.
        _ if ty.size() > Some(16) && (arch, abi) != (Arch::Arm64, Abi::C) => {
            vec![through_pointer()]
        }
        Some(forms) => {
            forms.into_iter().take(if ty.is_word() { 1 } else { usize::MAX }).map(way).collect()
        }
        None => vec![Passed::Unknown],
    }
}

fn is_aggregate(ty: &Type) -> bool {
    matches!(ty.kind(), Kind::Record(_) | Kind::Array { .. })
}

/// The words in which C passes an aggregate if there are registers for them. None for one in memory.
fn system_v_words(ty: &Type) -> Option<Option<Vec<Scalar>>> {
    let (size, Classified::Registers(classes)) = (ty.size()?, classify_aggregate(ty)?) else {
        return Some(None);
    };
    let word = |(offset, class): (u64, Class)| Scalar {
        class: if class == Class::Sse { ScalarClass::Float } else { ScalarClass::Integer },
        ..integer(offset, (size - offset).min(8))
    };
    Some(Some((0..).step_by(8).zip(classes).map(word).collect()))
}

fn floats(size: u64, count: u64) -> Vec<Scalar> {
    let float =
        |at| Scalar { offset: at * size / count, size: size / count, class: ScalarClass::Float };
    (0..count).map(float).collect()
}

fn integer(offset: u64, size: u64) -> Scalar {
    Scalar { offset, size, class: ScalarClass::Integer }
}

impl Scalar {
    /// The parts that take a register each.
    fn words(&self) -> Vec<Self> {
        let halves = || vec![integer(self.offset, 8), integer(self.offset + 8, 8)];
        if self.size > 8 { halves() } else { vec![*self] }
    }

    fn piece(self, carrier: Carrier) -> Piece {
        let bytes = self.offset..self.offset + self.size;
        Piece { bytes, carrier, is_flag: self.class == ScalarClass::Flag }
    }
}

impl Taken {
    /// Each way in which the next parameter may be passed in that form, and what is then taken.
    pub(super) fn pass(self, form: &Form, changes: Changes) -> Vec<(Passed, Self)> {
        let promoted = (0..=MOST_PROMOTED_REGISTERS).filter(|_| changes != Changes::None);
        let promoted = promoted.map(|words| (Passed::Promoted, self.with_words(words)));
        match form {
            Form::Hidden(words) => {
                let may_be_promoted = promoted.filter(|_| *words > 0);
                may_be_promoted.chain([(Passed::Promoted, self.with_words(*words))]).collect()
            }
            Form::Address => {
                let (place, after) = self.word();
                promoted.chain([(Passed::Address(place), after)]).collect()
            }
            Form::Aggregate { words: Some(words), alignment, .. }
                if self.aligned(*alignment).has_registers_for(words) =>
            {
                self.aligned(*alignment).pass_scalars(words, changes)
            }
            Form::Aggregate { words, size, alignment } => {
                let (place, mut after) = self.on_stack(*size, *alignment);
                // On arm64, no later parameter gets the registers that this one has left over.
                match words.iter().flatten().next().filter(|_| self.arch == Arch::Arm64) {
                    Some(Scalar { class: ScalarClass::Float, .. }) => {
                        after.vectors = VECTOR_REGISTERS
                    }
                    Some(_) => after.integers = self.arch.argument_registers().len(),
                    None => {}
                }
                let piece = integer(0, *size).piece(Carrier::At(place));
                promoted.chain([(Passed::Pieces(vec![piece]), after)]).collect()
            }
            Form::Scalars(scalars) => self.pass_scalars(scalars, changes),
        }
    }

    fn pass_scalars(self, scalars: &[Scalar], changes: Changes) -> Vec<(Passed, Self)> {
        let mut ways = vec![(Vec::new(), self)];
        for scalar in scalars {
            let go_on = |(pieces, taken): (Vec<Piece>, Self)| {
                let own = taken.pass_scalar(*scalar, changes).into_iter();
                own.map(move |(own, after)| ([&pieces[..], &own].concat(), after))
            };
            ways = ways.into_iter().flat_map(go_on).collect();
        }
        ways.into_iter().map(|(pieces, taken)| (Passed::Pieces(pieces), taken)).collect()
    }

    fn pass_scalar(self, scalar: Scalar, changes: Changes) -> Vec<(Vec<Piece>, Self)> {
        let at = |place| vec![scalar.piece(Carrier::At(place))];
        let (words, aligned) = (scalar.words(), self.aligned(scalar.size));
        let mut ways = match scalar.class {
            _ if !aligned.has_registers_for(&words) => {
                let (place, after) = self.on_stack(scalar.size, scalar.size);
                // Versions of LLVM differ in whether a later argument gets the register that a
                // 128-bit one has left over.
                let none_left = (words.len() > 1)
                    .then_some(Self { integers: self.arch.argument_registers().len(), ..after });
                [after].into_iter().chain(none_left).map(|after| (at(place), after)).collect()
            }
            ScalarClass::Float => {
                vec![(
                    vec![scalar.piece(Carrier::Vector)],
                    Self { vectors: self.vectors + 1, ..self },
                )]
            }
            _ => {
                let in_register = |(at, word): (usize, &Scalar)| {
                    word.piece(Carrier::At(aligned.with_words(at).word().0))
                };
                let pieces = words.iter().enumerate().map(in_register).collect();
                vec![(pieces, aligned.with_words(words.len()))]
            }
        };
        let replacements = match (changes, scalar.class) {
            (Changes::Promoted | Changes::Dropped, ScalarClass::Pointer) => {
                MOST_PROMOTED_REGISTERS + 1
            }
            _ => usize::from(changes == Changes::Dropped),
        };
        let replaced = |words| (vec![scalar.piece(Carrier::Dropped)], self.with_words(words));
        ways.extend((0..replacements).map(replaced));
        ways
    }

    /// On arm64, what is aligned to 16 bytes starts at an even register.
    fn aligned(self, alignment: u64) -> Self {
        let step = if self.arch == Arch::Arm64 && alignment >= 16 { 2 } else { 1 };
        Self { integers: self.integers.next_multiple_of(step), ..self }
    }

    fn has_registers_for(self, words: &[Scalar]) -> bool {
        let floats = words.iter().filter(|word| word.class == ScalarClass::Float).count();
        self.vectors + floats <= VECTOR_REGISTERS
            && self.integers + words.len() - floats <= self.arch.argument_registers().len()
    }

    /// The place of the next integer.
    fn word(self) -> (Place, Self) {
        match self.arch.argument_registers().get(self.integers) {
            Some(next) => (Place::Register(*next), Self { integers: self.integers + 1, ..self }),
            None => self.on_stack(8, 8),
        }
    }

    pub(super) fn with_words(self, count: usize) -> Self {
        (0..count).fold(self, |taken, _| taken.word().1)
    }

    fn on_stack(self, size: u64, alignment: u64) -> (Place, Self) {
        // Damaged debug info may give any size.
        let rounded =
            |number: u64, unit: u64| number.min(1 << 40).next_multiple_of(unit.clamp(8, 1 << 40));
        let start = rounded(self.stack.cast_unsigned(), alignment);
        let stack = (start + rounded(size, 8)).cast_signed();
        (Place::Stack(start.cast_signed()), Self { stack, ..self })
    }
}
