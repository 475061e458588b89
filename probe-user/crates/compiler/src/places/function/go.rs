//! Go functions by the end of their package's path, with all their instances and copies.

use std::collections::BTreeSet;

use probe_binary::arch::{Flow, Instruction};
use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::dwarf::Scope;
use probe_binary::debuginfo::names::go::{self, GoName};

use super::{Copy, by_names};

/// The names of all functions, inlined ones too. Most come twice.
pub(super) fn function_names(binary: &'static Binary) -> impl Iterator<Item = &'static str> {
    let symbols = binary.symbols().iter().filter(|it| it.is_function()).map(|it| it.name);
    symbols.chain(binary.dwarf().into_iter().flat_map(|dwarf| dwarf.function_names()))
}

/// All the copies that a name means. `exact` are those that have this very name.
pub(super) fn complete(binary: &'static Binary, written: &str, exact: Vec<Copy>) -> Vec<Copy> {
    let mut copies = if exact.is_empty() { by_end_of_path(binary, written) } else { exact };
    drop_unnamed_wrappers(&mut copies);
    if go::is_closure(written) {
        let mut seen = BTreeSet::new();
        let originals = copies.iter().filter(|copy| seen.insert(&copy.name));
        let clones = Vec::from_iter(originals.flat_map(clones_of_closure));
        copies.extend(clones);
    }
    copies
}

/// Leaves out the wrappers, which would count a call again: `(*T).m` for a method of `T` itself,
/// and `f[int]` for `f[go.shape.int]`.
fn by_end_of_path(binary: &'static Binary, written: &str) -> Vec<Copy> {
    let found = go::matching(written, function_names(binary));
    let is_wrapper = |full: &str, own: &GoName| {
        let by_value = own.item_without_pointer();
        found.iter().filter(|(_, other)| other.package == own.package).any(|(other_full, other)| {
            by_value.as_ref() == Some(&other.item)
                || (other.item == own.item && go::is_shaped(other_full) && !go::is_shaped(full))
        })
    };
    let kept = found.iter().filter(|(full, own)| !is_wrapper(full, own));
    let names = BTreeSet::from_iter(kept.map(|(full, _)| (*full).to_owned()));
    if names.is_empty() { Vec::new() } else { by_names(binary, &names) }
}

/// Before Go 1.21, `.gopclntab` calls both a generic method and its wrapper `(*T[...]).m`. The
/// wrapper makes no call but that of the method, and those of the runtime.
fn drop_unnamed_wrappers(copies: &mut Vec<Copy>) {
    let starts = BTreeSet::from_iter(copies.iter().map(|copy| copy.address));
    let is_wrapper = |copy: &Copy| {
        let binary = copy.binary;
        let is_runtime = |target: &u64| {
            binary.function_symbol(*target).is_some_and(|it| it.name.starts_with("runtime."))
        };
        let callees =
            binary.instructions(copy.address).into_iter().filter_map(|one| match one.flow {
                Flow::Call(target) => Some(target.unwrap_or(0)),
                _ => None,
            });
        let callees = Vec::from_iter(callees.filter(|target| !is_runtime(target)));
        matches!(callees[..], [only] if only != copy.address && starts.contains(&only))
    };
    copies.retain(|it| !it.name.contains(go::ANY_ARGUMENTS) || !is_wrapper(it));
}

/// Where Go inlines `open` in `main`, it makes a new function of `main.open.func1`, with a name such
/// as `main.main.open.func3` or `main.main.func3`. Only its line tells which closure that is.
fn clones_of_closure(original: &Copy) -> Vec<Copy> {
    let line_of = |copy: &Copy| copy.scope.and_then(Scope::declared_at);
    let outer = |name: &str| Some(GoName::parse(name)?.item.rsplit_once(".func")?.0.to_owned());
    let Some((function, line)) = outer(&original.name).zip(line_of(original)) else {
        return Vec::new();
    };
    let closures = function_names(original.binary).filter(|name| name.contains(".func"));
    let names = closures.map(String::from).collect();
    let mut relatives = by_names(original.binary, &names);
    relatives.retain(|copy| line_of(copy) == Some(line));
    let (siblings, clones): (Vec<_>, Vec<_>) =
        relatives.into_iter().partition(|copy| outer(&copy.name).as_ref() == Some(&function));
    let is_alone =
        siblings.iter().all(|it| go::last_part(&it.name) == go::last_part(&original.name));
    if is_alone { clones } else { Vec::new() }
}

/// A Go function starts over after it has grown its stack, so its first instruction may run twice.
pub(in crate::places) fn past_stack_check(binary: &Binary, start: u64) -> Option<u64> {
    let code = binary.instructions(start);
    let starts_over = |from: u64| {
        let block = code.iter().skip_while(|instruction| instruction.address < from);
        let mut flows = block.map(|one| one.flow).filter(|flow| *flow != Flow::Next);
        // The block must have just one call. A block that panics never returns, but seems to
        // fall through to this one.
        matches!(flows.next(), Some(Flow::Call(_))) && flows.next() == Some(Flow::Jump(start))
    };
    let check = code.iter().take_while(|instruction| match instruction.flow {
        Flow::Branch { target, .. } => starts_over(target),
        ref flow => *flow == Flow::Next,
    });
    check.filter(|instruction| instruction.flow != Flow::Next).last().map(Instruction::end)
}
