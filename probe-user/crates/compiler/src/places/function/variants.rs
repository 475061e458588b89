//! The several functions that a C++ compiler makes of one in the source, of which a call must fire one.
//!
//! - A constructor or destructor has variants: deleting (`D0`), complete (`C1`, `D1`), base (`C2`,
//!   `D2`) and gcc's unified one (`C4`, `D4`). Each holds the body, or wraps a later one of that list.
//! - A thunk adjusts `this` for a virtual call, then goes on to the method or has a copy of its body.
//! - A coroutine is called at its ramp function. The others resume or destroy it.

use std::cell::OnceCell;
use std::ops::Range;

use probe_binary::arch::{Flow, Instruction};
use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::dwarf::{Language, Scope};
use probe_binary::debuginfo::symbols::Symbol;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Copy;

/// Leaves the copies at which a call of the source begins, and adds the thunks that are such copies.
pub(super) fn count_once(copies: &mut Vec<Copy>) {
    let is_cpp = |copy: &&Copy| {
        copy.binary.is_user()
            && (copy.symbol.is_some_and(|symbol| symbol.name.starts_with("_Z"))
                || copy.scope.is_some_and(|it| it.source_unit().language == Language::Cpp))
    };
    let Some(binary) = copies.iter().find(is_cpp).map(|copy| copy.binary) else { return };
    if copies.iter().any(|copy| !std::ptr::eq(copy.binary, binary)) {
        return;
    }
    let ramps = ramps(copies);
    copies.retain(|copy| !is_mere_resumption(copy, &ramps));
    let family = Family::new(binary, copies);
    let thunks = family.thunks_with_bodies(copies);
    copies.retain(|copy| !family.wraps_a_probed_variant(copy) && !is_inlined_in_wrapper(copy));
    copies.extend(thunks);
}

/// Of the copies that have a mark for one line, those that don't run it: the variants that lead to
/// another of them and, for a coroutine's first line, the functions that resume it.
pub(in crate::places) fn mere_wrappers(
    binary: &'static Binary,
    owners: impl Iterator<Item = Scope>,
    line: u32,
) -> Vec<Scope> {
    let mut seen = FxHashSet::default();
    let as_copy = |scope: Scope| {
        let is_new =
            scope.source_unit().language == Language::Cpp && seen.insert(scope.die()?.id());
        let address = scope.entry().filter(|_| is_new)?;
        let symbol = binary.function_symbol(address).filter(|_| scope.inlined_in().is_none());
        Some(Copy::new(binary, scope.name()?.into(), address, Some(scope), symbol))
    };
    let copies = Vec::from_iter(owners.filter_map(as_copy));
    let family = Family::new(binary, &copies);
    let ramps = ramps(&copies);
    let is_wrapper = |copy: &&Copy| {
        let is_first_line = copy.scope.and_then(Scope::declared_at).is_some_and(|at| at.1 >= line);
        (is_first_line && is_mere_resumption(copy, &ramps)) || family.wraps_a_probed_variant(copy)
    };
    let mut wrappers = Vec::from_iter(copies.iter().filter(is_wrapper).filter_map(|it| it.scope));
    for mut copy in copies {
        while is_inlined_in_wrapper(&copy) {
            copy.scope = copy.scope.and_then(Scope::inlined_in);
            wrappers.extend(copy.scope);
        }
    }
    wrappers
}

/// Whether it resumes or destroys a coroutine whose ramp function is among the copies. An inlined
/// one is never meant, even where no code is left of the ramp function.
fn is_mere_resumption(copy: &Copy, ramps: &FxHashSet<String>) -> bool {
    resumes(copy) && (copy.is_inlined() || ramps.contains(&copy.name))
}

/// The names of the copies that resume nothing.
fn ramps(copies: &[Copy]) -> FxHashSet<String> {
    copies.iter().filter(|copy| !resumes(copy)).map(|copy| copy.name.clone()).collect()
}

/// Of a coroutine's copies, those that run its body each time that it is resumed.
pub(super) fn resumers(copies: Vec<Copy>) -> Vec<Copy> {
    let destroys = |copy: &Copy| {
        let around = copy.binary.function_symbol(copy.address).map(|symbol| symbol.stem());
        let mut names = around.into_iter().chain(copy.scope.and_then(mangled_name));
        names.any(|name| name.ends_with(".destroy") || name.ends_with(".cleanup"))
    };
    let resumers = copies.into_iter().filter(|copy| resumes(copy) && !destroys(copy));
    resumers.map(|copy| Copy { is_named_exactly: true, ..copy }).collect()
}

fn resumes(copy: &Copy) -> bool {
    let has_suffix = |copy: &Copy| {
        let name = copy.symbol.map(|symbol| symbol.stem()).or_else(|| mangled_name(copy.scope?));
        let name = name.filter(|name| name.starts_with("_Z"));
        let suffixes = [".actor", ".resume", ".destroy", ".cleanup"];
        name.is_some_and(|name| suffixes.iter().any(|suffix| name.ends_with(suffix)))
    };
    // gcc gives them this one parameter, which also shows in their inlined copies.
    let takes_frame = |scope: Scope| {
        matches!(&scope.prototype().parameters[..], [(Some(name), ty)]
            if name == "frame_ptr" && ty.to_string().contains(".Frame"))
    };
    // Older clangs describe an inlined one just like the ramp function, so only its caller tells.
    let is_called_by_handle = |scope: Scope| {
        let caller = scope.inlined_in().and_then(Scope::name);
        caller.is_some_and(|name| name.starts_with("std::") && name.contains("::coroutine_handle"))
            && scope.variables().iter().any(|it| ["__coro_frame", "__promise"].contains(&it.name))
    };
    has_suffix(copy) || copy.scope.is_some_and(|it| takes_frame(it) || is_called_by_handle(it))
}

struct Family {
    binary: &'static Binary,
    /// The starts of the out-of-line copies.
    probed: FxHashSet<u64>,
    /// The name that the loader looks up for each entry of the GOT.
    got: OnceCell<FxHashMap<u64, &'static str>>,
}

impl Family {
    fn new(binary: &'static Binary, copies: &[Copy]) -> Self {
        let probed = copies.iter().filter(|copy| !copy.is_inlined()).map(|copy| copy.address);
        Self { binary, probed: probed.collect(), got: OnceCell::new() }
    }

    /// The probed functions that a call or a jump leads to, directly or through the GOT.
    fn callees(&self, branch: &Instruction) -> Vec<Symbol> {
        let (binary, symbols) = (self.binary, self.binary.symbols());
        let Some(target) = binary.target_of(branch) else { return Vec::new() };
        let starts = match binary.got_entry_of(target) {
            Some(slot) => {
                let bindings = || binary.image.into_iter().flat_map(|image| image.bindings());
                let names = || bindings().filter_map(|(at, to)| Some((at, to.name?))).collect();
                let name = self.got.get_or_init(names).get(&slot);
                name.iter().flat_map(|name| symbols.named(name)).map(|it| it.address).collect()
            }
            None => vec![target],
        };
        self.probed_at(starts)
    }

    fn probed_at(&self, starts: impl IntoIterator<Item = u64>) -> Vec<Symbol> {
        let starts = starts.into_iter().filter(|start| self.probed.contains(start));
        starts.flat_map(|start| self.binary.symbols().starting_at(start)).collect()
    }

    /// The probed functions that every call of this one goes on to. A destructor that destroys
    /// another object of its class, such as a list's next node, tests something first.
    fn certain_callees(&self, start: u64) -> Vec<Symbol> {
        let range = self.binary.piece_at(start).unwrap_or_default();
        let mut callees = Vec::new();
        let mut last_named = None;
        for (one, named) in self.binary.machine_code(&range).references(false) {
            match one.flow {
                Flow::Next => last_named = named.or(last_named),
                // Unoptimised arm64 code may put the callee's address in a register first.
                Flow::Call(_) if named.is_none() => {
                    callees.extend(self.probed_at(last_named.take()))
                }
                Flow::Call(_) => callees.extend(self.callees(&one)),
                Flow::Jump(_) | Flow::JumpThroughSlot(_) => {
                    callees.extend(self.callees(&one));
                    break;
                }
                _ => break,
            }
        }
        callees.retain(|callee| !callee.is_part());
        callees
    }

    fn wraps_a_probed_variant(&self, copy: &Copy) -> bool {
        let Some(scope) = copy.scope.filter(|_| copy.is_inlined()) else {
            let own = self.binary.symbols().starting_at(copy.address).map(|symbol| symbol.stem());
            let own: Vec<_> = own.filter(|name| may_wrap(name)).collect();
            let is_wrapped = |callee: &Symbol| {
                callee.address != copy.address && own.iter().any(|it| wraps(it, callee.stem()))
            };
            return !own.is_empty() && self.certain_callees(copy.address).iter().any(is_wrapped);
        };
        if !mangled_name(scope).is_some_and(may_wrap) {
            return false;
        }
        // From this copy to the callee, each inlined function on the way must wrap the next.
        let leads_to = |branch: &Instruction, callee: Symbol| {
            let mut inner = callee.stem();
            for outer in scope.function().innermost_at(branch.address).calls() {
                match mangled_name(outer).filter(|outer| wraps(outer, inner)) {
                    Some(_) if outer == scope => return !callee.is_part(),
                    Some(name) => inner = name,
                    None => break,
                }
            }
            false
        };
        let decode = |range: Range<u64>| self.binary.machine_code(&range).decode();
        let mut code = scope.ranges().flat_map(decode);
        code.any(|one| self.callees(&one).into_iter().any(|callee| leads_to(&one, callee)))
    }

    /// The thunks in which the method was inlined, where no debug info says so.
    fn thunks_with_bodies(&self, copies: &[Copy]) -> Vec<Copy> {
        let mut methods = FxHashMap::default();
        // A mangled name stands for that symbol alone.
        for copy in copies.iter().filter(|it| it.symbol.is_some() && !it.name.starts_with("_Z")) {
            let aliases = self.binary.symbols().starting_at(copy.address);
            let encodings = aliases.filter_map(|symbol| symbol.stem().strip_prefix("_Z"));
            methods.extend(encodings.map(|encoding| (encoding, copy)));
        }
        let mut seen = self.probed.clone();
        let as_copy = |thunk: Symbol| {
            let encoding = method_of_thunk(thunk.name)?;
            let method = methods.get(encoding).filter(|_| seen.insert(thunk.address))?;
            let name = format!("_Z{encoding}");
            let is_method = |it: &Symbol| it.stem() == name || wraps(&name, it.stem());
            let code = self.binary.instructions(thunk.address);
            let mut callees = code.iter().flat_map(|one| self.callees(one));
            let is_seen = self.certain_callees(thunk.address).iter().any(is_method)
                || callees.any(|callee| callee.is_part() && is_method(&callee))
                || (self.binary.function_at(thunk.address))
                    .is_some_and(|function| function.instances().nth(1).is_some());
            // The thunk's `this` points to a base class, so the method's parameters don't apply.
            (!is_seen).then(|| Copy {
                address: thunk.address,
                scope: None,
                symbol: Some(thunk),
                ..(*method).clone()
            })
        };
        self.binary.symbols().iter().filter(Symbol::is_function).filter_map(as_copy).collect()
    }
}

/// Whether it is the inlined body of another variant, at whose entry the call fires.
fn is_inlined_in_wrapper(copy: &Copy) -> bool {
    let Some((inner, outer)) = copy.scope.and_then(|it| Some((it, it.inlined_in()?))) else {
        return false;
    };
    let symbol = || copy.binary.function_symbol(outer.entry()?).map(|symbol| symbol.stem());
    let outer_name = outer.inlined_in().is_none().then(symbol).flatten().or(mangled_name(outer));
    match (outer_name, mangled_name(inner)) {
        (Some(outer), Some(inner)) => wraps(outer, inner),
        // gcc's DWARF has no mangled names for a class that is local to its file.
        (Some(wrapper), None) => wrapper.ends_with("D0Ev") && outer.name() == inner.name(),
        (None, _) => false,
    }
}

fn mangled_name(scope: Scope) -> Option<&'static str> {
    scope.die()?.linkage_name()
}

/// A cheap test that spares most functions the decoding of their code.
fn may_wrap(name: &str) -> bool {
    name.starts_with("_Z") && ["C1", "C2", "D0", "D1", "D2"].iter().any(|it| name.contains(it))
}

/// Whether the mangled names are variants of one constructor or destructor, and `outer` is the earlier.
fn wraps(outer: &str, inner: &str) -> bool {
    let mut differences = outer.bytes().zip(inner.bytes()).filter(|(a, b)| a != b);
    let signature = |name| cpp_demangle::Symbol::new(name).ok()?.demangle().ok();
    outer.len() == inner.len()
        && differences.next().is_some_and(|(a, b)| a.is_ascii_digit() && a < b)
        && differences.next().is_none()
        && signature(outer).is_some_and(|outer| Some(outer) == signature(inner))
}

/// The mangled name, without `_Z`, of the method that a thunk stands for.
pub(super) fn method_of_thunk(name: &str) -> Option<&str> {
    fn past_offset(text: &str) -> Option<&str> {
        let numbers = match text.as_bytes().first()? {
            b'h' => 1,
            b'v' => 2,
            _ => return None,
        };
        text.splitn(numbers + 1, '_').nth(numbers)
    }
    let offsets = name.strip_prefix("_ZT")?;
    match offsets.strip_prefix('c') {
        // A covariant thunk adjusts the result too.
        Some(both) => past_offset(past_offset(both)?),
        None => past_offset(offsets),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_variants_of_one_function_wrap_each_other() {
        assert!(wraps("_ZN4ConnD0Ev", "_ZN4ConnD2Ev"));
        assert!(wraps("_ZN4ConnC1Ei", "_ZN4ConnC2Ei"));
        assert!(!wraps("_ZN4ConnD2Ev", "_ZN4ConnD0Ev"));
        assert!(!wraps("_ZN4ConnC2E2C1", "_ZN4ConnC2E2C2"));
    }

    #[test]
    fn a_thunk_names_its_method() {
        for thunk in ["_ZThn8_N1C3a_bEv", "_ZTv0_n24_N1C3a_bEv", "_ZTch0_v0_n8_N1C3a_bEv"] {
            assert_eq!(method_of_thunk(thunk), Some("N1C3a_bEv"));
        }
        assert_eq!(method_of_thunk("_ZTV1C"), None);
    }
}
