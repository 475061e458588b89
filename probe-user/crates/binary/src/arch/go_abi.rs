//! Where Go's register convention puts parameters and results.

use probe_common::arch::Arch;
use probe_common::arch::Register::{self, Ax, Bx, Cx, Di, R8, R9, R10, R11, Si};

use super::classify::{Budget, alignment};
use crate::types::{Kind, Prototype, Type};

pub(super) const fn float_registers(arch: Arch) -> usize {
    match arch {
        Arch::X86_64 => 15,
        Arch::Arm64 => 16,
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GoPassing {
    /// The byte offset, size and register of each scalar in it. None is a vector register.
    Fields(Vec<(u64, u8, Option<Register>)>),
    /// Also for a type that can't be looked into, and for all that follow it.
    Stack,
}

impl GoPassing {
    /// In the order in which they are given out.
    pub fn integer_registers(arch: Arch) -> &'static [Register] {
        match arch {
            Arch::X86_64 => &[Ax, Bx, Cx, Di, Si, R8, R9, R10, R11],
            Arch::Arm64 => &arch.register_list()[..16],
        }
    }
}

pub fn go_parameters(arch: Arch, prototype: &Prototype) -> Vec<GoPassing> {
    assign(arch, prototype.parameters.iter().map(|(_, ty)| ty))
}

pub fn go_results(arch: Arch, types: &[Type]) -> Vec<GoPassing> {
    assign(arch, types.iter())
}

/// The offsets from the CFA of what a caller keeps in its frame for a call.
pub struct GoFrame {
    /// A parameter that comes in registers has a slot too, to which the callee may spill it.
    pub parameters: Vec<u64>,
    /// None for a result that goes back in registers.
    pub results: Vec<Option<u64>>,
}

/// First come the parameters that are passed on the stack, then such results, then the spill slots.
/// Without `has_registers` it is ABI0, which passes all on the stack.
pub fn go_frame(
    arch: Arch,
    prototype: &Prototype,
    results: &[Type],
    has_registers: bool,
) -> Option<GoFrame> {
    let parameters: Vec<Type> = prototype.parameters.iter().map(|(_, ty)| ty.clone()).collect();
    let mut end = arch.go_arguments_offset();
    let mut place = |types: &[Type], on_stack: bool| {
        end = end.checked_next_multiple_of(8)?;
        let slot = |(ty, passing): (&Type, GoPassing)| {
            if (passing == GoPassing::Stack || !has_registers) != on_stack {
                return Some(None);
            }
            let start = end.checked_next_multiple_of(alignment(ty)?)?;
            end = start.checked_add(ty.size()?)?;
            Some(Some(start))
        };
        types.iter().zip(assign(arch, types.iter())).map(slot).collect::<Option<Vec<_>>>()
    };
    let (passed, results) = (place(&parameters, true)?, place(results, true)?);
    let slots =
        passed.into_iter().zip(place(&parameters, false)?).map(|(own, spill)| own.or(spill));
    Some(GoFrame { parameters: slots.collect::<Option<_>>()?, results })
}

fn assign<'a>(arch: Arch, types: impl ExactSizeIterator<Item = &'a Type>) -> Vec<GoPassing> {
    let count = types.len();
    let (mut integers, mut sse) = (GoPassing::integer_registers(arch), float_registers(arch));
    let pass = |ty| {
        let mut attempt =
            Attempt { integers, sse, fields: Vec::new(), fits: true, budget: Budget::default() };
        attempt.add(ty, 0, 0)?;
        if !attempt.fits || attempt.fields.is_empty() {
            return Some(GoPassing::Stack);
        }
        (integers, sse) = (attempt.integers, attempt.sse);
        Some(GoPassing::Fields(attempt.fields))
    };
    let mut passings: Vec<GoPassing> = types.map_while(pass).collect();
    passings.resize(count, GoPassing::Stack);
    passings
}

/// A value gets registers only if all of it fits in them.
struct Attempt {
    integers: &'static [Register],
    sse: usize,
    fields: Vec<(u64, u8, Option<Register>)>,
    fits: bool,
    budget: Budget,
}

impl Attempt {
    fn add(&mut self, ty: &Type, offset: u64, depth: usize) -> Option<()> {
        self.budget.spend(depth)?;
        match ty.kind() {
            Kind::Int { size, .. } | Kind::Enum { size, .. } => self.integer(offset, *size),
            // A func value is a pointer, though Go's debug info calls it a function.
            Kind::Pointer(_) | Kind::Reference(_) | Kind::Function(_) => self.integer(offset, 8),
            Kind::Opaque { name, .. } if name.starts_with("complex") => {
                let half = u8::try_from(ty.size()? / 2).ok()?;
                self.float(offset, half);
                self.float(offset.checked_add(half.into())?, half);
            }
            Kind::Float { size, .. } => self.float(offset, *size),
            Kind::Array { len: None | Some(0), .. } => {}
            Kind::Array { element, len: Some(1) } => self.add(element, offset, depth + 1)?,
            Kind::Array { .. } => self.fits = false,
            Kind::Record(record) => {
                for member in &record.body()?.members {
                    self.add(&member.ty, offset.checked_add(member.bit_offset / 8)?, depth + 1)?;
                }
            }
            _ => return None,
        }
        Some(())
    }

    fn integer(&mut self, offset: u64, size: u8) {
        let register = self.integers.split_off_first().copied();
        self.fits &= register.is_some();
        self.fields.push((offset, size, register));
    }

    fn float(&mut self, offset: u64, size: u8) {
        self.fits &= self.sse > 0;
        self.sse = self.sse.saturating_sub(1);
        self.fields.push((offset, size, None));
    }
}

#[cfg(test)]
mod tests {
    use super::GoPassing::{Fields, Stack};
    use super::*;
    use crate::arch::abi::tests::{float, long, prototype, record};

    #[test]
    fn each_scalar_has_a_register_of_its_own() {
        let mixed = record(
            16,
            &[(0, &Type::bool()), (4, &float("float32", 4)), (8, &long().array(Some(1)))],
        );
        assert_eq!(
            go_parameters(
                Arch::X86_64,
                &prototype(&Type::void(), &[&mixed, &long().array(Some(2)), &long()])
            ),
            [
                Fields(vec![(0, 1, Some(Ax)), (4, 4, None), (8, 8, Some(Bx))]),
                Stack,
                Fields(vec![(0, 8, Some(Cx))]),
            ]
        );
    }

    #[test]
    fn what_does_not_fit_leaves_the_registers_to_the_next() {
        let string = record(16, &[(0, &Type::char().pointer()), (8, &long())]);
        let results = go_results(Arch::X86_64, &[vec![string; 5], vec![long()]].concat());
        assert_eq!(results[4..], [Stack, Fields(vec![(0, 8, Some(R11))])]);
    }

    #[test]
    fn no_register_is_named_after_an_unknown_type() {
        assert_eq!(go_results(Arch::X86_64, &[Type::opaque("x"), long()]), [Stack, Stack]);
    }
}
