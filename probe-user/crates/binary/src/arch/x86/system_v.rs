//! Where the System V calling convention puts parameters and results.

use probe_common::arch::{Arch, Register};

use crate::arch::abi::{Part, Passing, VECTOR_REGISTERS};
use crate::arch::classify::{Class, Classified, alignment, classify, classify_result};
use crate::types::{Kind, Prototype, Type};

/// One for each parameter. After a type that can't be classified, nothing is known.
pub(in crate::arch) fn parameters(prototype: &Prototype) -> Vec<Passing> {
    let integers = Arch::X86_64.argument_registers();
    let mut free = Free { integers, sse: VECTOR_REGISTERS, stack_used: 0 };
    let mut passings = Vec::new();
    if let Some(result) = classify_result(&prototype.result) {
        if matches!(result, Classified::Memory | Classified::Reference) {
            free.integers = &integers[1..];
        }
        passings.extend(prototype.parameters.iter().map_while(|(_, ty)| free.pass(ty)));
    }
    passings.resize(prototype.parameters.len(), Passing::Unknown);
    passings
}

/// Where the result is at a return. `void` has no parts; an x87 register is `Unknown`.
pub(in crate::arch) fn result(ty: &Type) -> Passing {
    let mut free = Free { integers: &[Register::Ax, Register::Dx], sse: 2, stack_used: 0 };
    match classify_result(ty) {
        Some(Classified::Registers(classes)) => {
            free.registers(&classes).unwrap_or(Passing::Unknown)
        }
        Some(Classified::Memory | Classified::Reference) => {
            Passing::Indirect(Box::new(Passing::Parts(vec![Part::Register(Register::Ax)])))
        }
        Some(Classified::X87) | None => Passing::Unknown,
    }
}

/// What the parameters so far have left.
struct Free {
    integers: &'static [Register],
    sse: usize,
    stack_used: u64,
}

impl Free {
    fn pass(&mut self, ty: &Type) -> Option<Passing> {
        match classify(ty)? {
            // Once an `__int128` finds too few registers, each version of clang has its own way.
            Classified::Registers(classes) if matches!(ty.kind(), Kind::Int { size: 9.., .. }) => {
                self.registers(&classes)
            }
            Classified::Registers(classes) => self.registers(&classes).or_else(|| self.stack(ty)),
            Classified::Memory | Classified::X87 => self.stack(ty),
            Classified::Reference => Some(Passing::Indirect(Box::new(self.pass(&ty.pointer())?))),
        }
    }

    /// Takes registers for the whole value, or none.
    fn registers(&mut self, classes: &[Class]) -> Option<Passing> {
        let (mut integers, mut sse) = (self.integers.iter(), self.sse);
        let mut parts = Vec::new();
        for class in classes {
            parts.push(match class {
                Class::Integer => Part::Register(*integers.next()?),
                Class::Sse => {
                    sse = sse.checked_sub(1)?;
                    Part::Vector
                }
                _ => Part::Padding,
            });
        }
        (self.integers, self.sse) = (integers.as_slice(), sse);
        Some(Passing::Parts(parts))
    }

    fn stack(&mut self, ty: &Type) -> Option<Passing> {
        let start = self.stack_used.checked_next_multiple_of(alignment(ty)?.max(8))?;
        self.stack_used = start.checked_add(ty.size()?)?;
        Some(Passing::Stack { offset: start })
    }
}
