//! The hidden parameter by which the code of a generic Go function learns its type arguments.
//!
//! No prototype has it, but it takes a register and a spill slot as any pointer does.

use probe_binary::arch::abi::{self, GoPassing};
use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::names::go::{self, GoName};
use probe_binary::types::{Prototype, Type};

use crate::places::CodeSpot;

/// All the parameters that the callers of a Go function pass.
pub(super) struct Passed {
    pub(super) prototype: Prototype,
    /// Where the dictionary was added.
    added: Option<usize>,
}

impl Passed {
    pub(super) fn of(code: &CodeSpot, mut prototype: Prototype) -> Self {
        let parameters = &mut prototype.parameters;
        let added = position(code).map(|at| at.min(parameters.len()));
        if let Some(at) = added {
            parameters.insert(at, (None, Type::void().pointer()));
        }
        Self { prototype, added }
    }

    /// Of a list with an item for each parameter, the items for those of the source.
    pub(super) fn declared<T>(&self, mut all: Vec<T>) -> Vec<T> {
        if let Some(at) = self.added.filter(|at| *at < all.len()) {
            all.remove(at);
        }
        all
    }
}

/// Where each of the source's parameters is passed.
pub(super) fn passings(code: &CodeSpot, prototype: Prototype) -> Vec<GoPassing> {
    let passed = Passed::of(code, prototype);
    passed.declared(abi::go_parameters(code.binary.arch(), &passed.prototype))
}

/// It comes first or, from Go 1.20 on, after the receiver. A closure captures it instead.
fn position(code: &CodeSpot) -> Option<usize> {
    let name = code.function_name().filter(|it| go::is_shaped(it) && !go::is_closure(it))?;
    let is_method = GoName::parse(&name)?.item.contains('.');
    Some(usize::from(is_method && minor_version(code.binary).is_none_or(|it| it >= 20)))
}

/// The 19 of Go 1.19. From Go 1.18 on, the version's text follows a header of 32 bytes and its own length.
pub(super) fn minor_version(binary: &Binary) -> Option<u32> {
    let version = binary.image?.section_data(".go.buildinfo").get(33..)?.strip_prefix(b"go1.")?;
    str::from_utf8(version.get(..2)?).ok()?.parse().ok()
}
