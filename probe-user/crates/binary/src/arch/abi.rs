//! Where the calling conventions of C and C++ put parameters and results.

use probe_common::arch::{Arch, Register};

use super::classify::{Class, Classified, classify, classify_result};
pub use super::classify::{alignment, scalars, typed_scalars};
pub use super::go_abi::{
    GoFrame, GoPassing, GoReads, INTEGER_REGISTERS as GO_ARGUMENTS, go_frame, go_parameters,
    go_results,
};
use super::{Prologue, ms_abi};
use crate::types::{Kind, Prototype, Type};

pub(super) const SSE_REGISTERS: usize = 8;

/// Where eight bytes of a value are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Register(Register),
    /// A vector register, which probes cannot read.
    Vector,
    Padding,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Passing {
    Parts(Vec<Part>),
    /// At this offset from the CFA.
    Stack {
        offset: u64,
    },
    /// A pointer to it is passed there.
    Indirect(Box<Passing>),
    Unknown,
}

impl Passing {
    pub fn uses(&self, register: Register) -> bool {
        match self {
            Self::Parts(parts) => parts.contains(&Part::Register(register)),
            Self::Indirect(pointer) => pointer.uses(register),
            Self::Stack { .. } | Self::Unknown => false,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Convention {
    SystemV,
    /// That of a function marked `ms_abi`.
    Microsoft,
}

impl Convention {
    /// The convention of an ordinary C function.
    pub fn standard(arch: Arch) -> Self {
        match arch {
            Arch::X86_64 => Self::SystemV,
        }
    }

    /// A second convention that a function can ask for, and that gcc doesn't record in DWARF.
    pub fn unmarked(arch: Arch) -> Option<Self> {
        (arch == Arch::X86_64).then_some(Self::Microsoft)
    }

    /// The one that `DW_AT_calling_convention` names.
    pub(crate) fn from_dwarf(arch: Arch, code: gimli::DwCc) -> Option<Self> {
        const LLVM_WIN64: gimli::DwCc = gimli::DwCc(0xc1);
        match code {
            gimli::DW_CC_normal => Some(Self::standard(arch)),
            LLVM_WIN64 => Some(Self::Microsoft),
            _ => None,
        }
    }

    /// Whether the function reads a register that this convention leaves unset. Microsoft's passes
    /// the address for a large result in %rcx, even to a function without parameters.
    pub fn is_refuted_by(self, prototype: &Prototype, prologue: impl FnOnce() -> Prologue) -> bool {
        let may_use_cx = |one: &Passing| *one == Passing::Unknown || one.uses(Register::Cx);
        self == Self::SystemV
            && matches!(ms_abi::result(&prototype.result), Passing::Indirect(_))
            && !prototype.variadic
            && !parameters(prototype).iter().any(may_use_cx)
            && prologue().takes(Register::Cx)
    }

    pub fn parameters(self, prototype: &Prototype) -> Vec<Passing> {
        match self {
            Self::SystemV => parameters(prototype),
            Self::Microsoft => ms_abi::parameters(prototype),
        }
    }

    /// Whether a parameter of this type is always passed by its address.
    pub fn passes_address_of(self, ty: &Type) -> bool {
        match self {
            Self::SystemV => matches!(classify(ty), Some(Classified::Reference)),
            Self::Microsoft => ty.size().is_some_and(|size| ![1, 2, 4, 8].contains(&size)),
        }
    }

    pub fn result(self, ty: &Type) -> Passing {
        match self {
            Self::SystemV => result(ty),
            Self::Microsoft => ms_abi::result(ty),
        }
    }
}

/// By System V, one for each parameter. After a type that can't be classified, nothing is known.
fn parameters(prototype: &Prototype) -> Vec<Passing> {
    let integers = Arch::X86_64.argument_registers();
    let mut free = Free { integers, sse: SSE_REGISTERS, stack_used: 0 };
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
fn result(ty: &Type) -> Passing {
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

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::types::{Body, Member, Passed, Record, Tag};

    pub(in crate::arch) fn long() -> Type {
        Type::integer(64, true)
    }

    pub(in crate::arch) fn float(name: &str, size: u8) -> Type {
        Kind::Float { name: name.into(), size, value_size: size }.into()
    }

    /// The members come with their offsets in bytes.
    pub(in crate::arch) fn record(size: u64, members: &[(u64, &Type)]) -> Type {
        class(size, members, Passed::AsItsMembers)
    }

    fn class(size: u64, members: &[(u64, &Type)], passed: Passed) -> Type {
        let member = |(at, ty): &(u64, &Type)| Member {
            name: Some("m".into()),
            ty: (*ty).clone(),
            bit_offset: at * 8,
            bits: None,
        };
        let body = Body { passed, ..Body::plain(size, members.iter().map(member).collect()) };
        Kind::Record(Record::new(Tag::Struct, None, || Some(body))).into()
    }

    pub(in crate::arch) fn prototype(result: &Type, parameters: &[&Type]) -> Prototype {
        let parameters = parameters.iter().map(|ty| (None, (*ty).clone())).collect();
        Prototype { result: result.clone(), parameters, variadic: false }
    }

    fn show(passing: &Passing) -> String {
        let part = |part: &Part| match part {
            Part::Register(register) => register.name(),
            Part::Vector => "sse",
            Part::Padding => "_",
        };
        match passing {
            Passing::Parts(parts) => parts.iter().map(part).collect::<Vec<_>>().join(":"),
            Passing::Stack { offset } => format!("sp+{}", offset + 8),
            Passing::Indirect(pointer) => format!("*{}", show(pointer)),
            Passing::Unknown => "?".into(),
        }
    }

    #[track_caller]
    fn check(returns: &Type, takes: &[&Type], expected: &str) {
        let passed: Vec<String> = parameters(&prototype(returns, takes)).iter().map(show).collect();
        assert_eq!(format!("{} -> {}", passed.join(" "), show(&result(returns))), expected);
    }

    #[test]
    fn scalars() {
        let (l, d, x87) = (&long(), &float("double", 8), &float("long double", 16));
        check(
            l,
            &[l, d, l, l, l, l, l, &Type::char(), l],
            "di sse si dx cx r8 r9 sp+8 sp+16 -> ax",
        );
        check(d, &[d; 9], "sse sse sse sse sse sse sse sse sp+8 -> sse");
        check(x87, &[x87, l], "sp+8 di -> ?");
        let wide = &Type::integer(128, true);
        check(wide, &[wide, wide, l, wide, l], "di:si dx:cx r8 ? ? -> ax:dx");
    }

    #[test]
    fn records() {
        let (l, d, int, f) =
            (&long(), &float("double", 8), &Type::integer(32, true), &float("float", 4));
        let mixed = &record(16, &[(0, d), (8, int), (12, f)]);
        check(mixed, &[mixed, l], "sse:di si -> sse:ax");
        let large = &record(24, &[(0, &l.array(Some(3)))]);
        check(large, &[l, large, large], "si sp+8 sp+32 -> *ax");
        let packed = &record(9, &[(0, &Type::char()), (1, l)]);
        check(l, &[packed, packed, l], "sp+8 sp+24 di -> ax");
        let union = &record(8, &[(0, d), (0, l)]);
        check(
            l,
            &[
                union,
                &record(0, &[]),
                &record(1, &[]),
                &record(16, &[(0, &record(1, &[])), (8, l)]),
            ],
            "di  _ _:si -> ax",
        );
        let owner = &class(8, &[(0, l)], Passed::ByReference);
        check(owner, &[owner, l], "*si dx -> *ax");
        let deep = &(0..20).fold(owner.clone(), |inner, _| record(8, &[(0, &inner)]));
        check(l, &[deep, l], "*di si -> ax");
    }

    #[test]
    fn nothing_is_known_after_an_unknown_type() {
        let (l, unknown) = (&long(), &Type::opaque("x"));
        check(l, &[l, &record(8, &[(0, unknown)]), l], "di ? ? -> ax");
        check(unknown, &[l], "? -> ?");
        check(l, &[&record(16, &[(8, l)]), l], "? ? -> ax");
        let constrained = |size, member| class(size, &[(0, member)], Passed::Conditionally);
        check(&constrained(8, l), &[l], "? -> ?");
        check(&constrained(24, l), &[l, &constrained(8, l), l], "si ? ? -> *ax");
        let owner = &class(8, &[(0, l)], Passed::ByReference);
        check(l, &[&constrained(8, owner), l], "*di si -> ax");
        let aligned = &class(32, &[(0, l)], Passed::Specially);
        check(l, &[l, &record(32, &[(0, aligned)]), l], "di ? ? -> ax");
    }
}
