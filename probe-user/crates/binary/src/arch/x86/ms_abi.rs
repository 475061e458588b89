//! Where Microsoft's x64 calling convention puts parameters and results.

use probe_common::arch::Register;

use crate::arch::abi::{Part, Passing};
use crate::arch::classify::{Classified, classify};
use crate::types::{Kind, Prototype, Type};

const REGISTERS: [Register; 4] = [Register::Cx, Register::Dx, Register::R8, Register::R9];

/// Every value takes one word: it is there itself, or its address is.
#[derive(PartialEq)]
enum Class {
    Integer,
    Float,
    Address,
}

fn class(ty: &Type) -> Option<Class> {
    Some(match (ty.kind(), classify(ty)?, ty.size()?) {
        (Kind::Float { .. }, _, 4 | 8) => Class::Float,
        (_, Classified::Reference, _) => Class::Address,
        (_, _, 1 | 2 | 4 | 8) => Class::Integer,
        (Kind::Record(_), _, 1..) => Class::Address,
        // Compilers differ on `long double`, `__int128` and empty structs.
        _ => return None,
    })
}

pub(in crate::arch) fn parameters(prototype: &Prototype) -> Vec<Passing> {
    let first = match prototype.result.kind() {
        Kind::Void => Some(0),
        _ => class(&prototype.result).map(|class| usize::from(class == Class::Address)),
    };
    let passings = prototype.parameters.iter().enumerate().map_while(|(position, (_, ty))| {
        let (slot, class) = (first? + position, class(ty)?);
        Some(match REGISTERS.get(slot) {
            Some(register) => in_register(&class, *register),
            // The caller also leaves a word for each register.
            None => at(&class, Passing::Stack { offset: 8 * slot as u64 }),
        })
    });
    passings.chain(std::iter::repeat(Passing::Unknown)).take(prototype.parameters.len()).collect()
}

pub(in crate::arch) fn result(ty: &Type) -> Passing {
    class(ty).map_or(Passing::Unknown, |class| in_register(&class, Register::Ax))
}

fn in_register(class: &Class, register: Register) -> Passing {
    let part = if *class == Class::Float { Part::Vector } else { Part::Register(register) };
    at(class, Passing::Parts(vec![part]))
}

fn at(class: &Class, word: Passing) -> Passing {
    if *class == Class::Address { Passing::Indirect(Box::new(word)) } else { word }
}
