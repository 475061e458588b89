//! Where the calling conventions of C and C++ put parameters and results.

use probe_common::arch::{Arch, Register};

use super::Prologue;
use super::arm64::aapcs;
use super::classify::{Classified, classify};
pub use super::classify::{alignment, scalars, typed_scalars};
pub use super::go_abi::{GoFrame, GoPassing, go_frame, go_parameters, go_results};
pub use super::go_code::GoReads;
use super::x86::{ms_abi, system_v};
use crate::types::{Prototype, Type};

/// How many of them carry parameters, on either architecture.
pub(super) const VECTOR_REGISTERS: usize = 8;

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
    /// Arm's Procedure Call Standard.
    Aapcs,
}

impl Convention {
    /// The convention of an ordinary C function.
    pub fn standard(arch: Arch) -> Self {
        match arch {
            Arch::X86_64 => Self::SystemV,
            Arch::Arm64 => Self::Aapcs,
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
            LLVM_WIN64 => Self::unmarked(arch),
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
            && !self.parameters(prototype).iter().any(may_use_cx)
            && prologue().takes(Register::Cx)
    }

    pub fn parameters(self, prototype: &Prototype) -> Vec<Passing> {
        match self {
            Self::SystemV => system_v::parameters(prototype),
            Self::Aapcs => aapcs::parameters(prototype),
            Self::Microsoft => ms_abi::parameters(prototype),
        }
    }

    /// Whether a parameter of this type is always passed by its address.
    pub fn passes_address_of(self, ty: &Type) -> bool {
        match self {
            Self::SystemV => matches!(classify(ty), Some(Classified::Reference)),
            Self::Aapcs => aapcs::classify(ty) == Some(aapcs::Class::Address),
            Self::Microsoft => ty.size().is_some_and(|size| ![1, 2, 4, 8].contains(&size)),
        }
    }

    /// Where the result is at a return. The address of one in memory is where the caller passed it,
    /// unless [`Arch::returns_result_address`].
    pub fn result(self, ty: &Type) -> Passing {
        match self {
            Self::SystemV => system_v::result(ty),
            Self::Aapcs => aapcs::result(ty),
            Self::Microsoft => ms_abi::result(ty),
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::types::{Body, Kind, Member, Passed, Record, Tag};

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

    pub(in crate::arch) fn class(size: u64, members: &[(u64, &Type)], passed: Passed) -> Type {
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

    fn show(passing: &Passing, pushed: u64) -> String {
        let part = |part: &Part| match part {
            Part::Register(register) => register.name(),
            Part::Vector => "sse",
            Part::Padding => "_",
        };
        match passing {
            Passing::Parts(parts) => parts.iter().map(part).collect::<Vec<_>>().join(":"),
            Passing::Stack { offset } => format!("sp+{}", offset + pushed),
            Passing::Indirect(pointer) => format!("*{}", show(pointer, pushed)),
            Passing::Unknown => "?".into(),
        }
    }

    #[track_caller]
    pub(in crate::arch) fn check_on(arch: Arch, returns: &Type, takes: &[&Type], expected: &str) {
        let (own, show) =
            (Convention::standard(arch), |it: &Passing| show(it, arch.pushed_by_call()));
        let passed = Vec::from_iter(own.parameters(&prototype(returns, takes)).iter().map(show));
        assert_eq!(format!("{} -> {}", passed.join(" "), show(&own.result(returns))), expected);
    }

    #[track_caller]
    fn check(returns: &Type, takes: &[&Type], expected: &str) {
        check_on(Arch::X86_64, returns, takes, expected);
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
