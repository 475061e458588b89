//! Functions with equal code that the linker has folded into one (identical code folding, `--icf`).
//!
//! Their symbols share an address, as aliases do, but each has a definition of its own in DWARF.
//! DWARF's call sites still say which of them a caller meant.

use probe_host::notice::NoticeSink;
use std::collections::BTreeSet;

use probe_binary::arch::Instruction;
use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::dwarf::{Language, Scope};
use probe_binary::debuginfo::names::{demangle, short_name};
use probe_binary::debuginfo::symbols::Symbol;

use super::Copy;
use crate::places::{CodeSpot, Placement, Route, listed};

/// Telling the functions apart takes a probe on each call. With more calls than this it isn't tried.
const MOST_CALLS: usize = 256;

/// One of the functions that share the code.
struct Twin {
    symbol: Symbol,
    name: String,
    scope: Scope,
}

/// Makes each folded copy see only its own function's calls, or warns that it can't.
/// `is_wanted` says whether the point names another function too, given its name and a copy's.
pub(super) fn tell_apart(
    copies: Vec<Copy>,
    notices: NoticeSink,
    is_wanted: impl Fn(&str, &str) -> bool,
) -> Vec<Copy> {
    let (mut merged, mut undescribed) = (Vec::new(), Vec::new());
    let mut separate = |copy: Copy| {
        let is_whole = matches!(copy.route, Route::Direct)
            && copy.symbol.is_some_and(|symbol| !symbol.is_part());
        let twins = if is_whole { twins_at(copy.binary, copy.address) } else { Vec::new() };
        let is_own = |twin: &Twin| twin.name == copy.name || twin.symbol.stem() == copy.name;
        let by_symbol = twins.iter().find(|twin| Some(twin.symbol) == copy.symbol && is_own(twin));
        let Some(own) = by_symbol.or_else(|| twins.iter().find(|twin| is_own(twin))) else {
            let others = if is_whole { strangers(&copy) } else { BTreeSet::new() };
            undescribed.extend((!others.is_empty()).then(|| (copy.name.clone(), others)));
            return vec![copy];
        };
        let is_wanted = |twin: &Twin| is_own(twin) || is_wanted(&twin.name, &copy.name);
        let calls = Calls::of(copy.binary, copy.address, &twins);
        let copy_of = |twin: &Twin, route| Copy {
            name: if is_own(twin) { copy.name.clone() } else { twin.name.clone() },
            symbol: Some(twin.symbol),
            scope: Some(twin.scope),
            route,
            ..copy.clone()
        };
        if calls.are_all {
            let alone = |twin: &Twin| copy_of(twin, calls.route(|it| it.symbol == twin.symbol));
            return twins.iter().filter(|twin| is_wanted(twin)).map(alone).collect();
        }
        let is_alike = are_alike(&twins);
        let others = twins.iter().filter(|twin| twin.symbol != own.symbol);
        merged.push((
            own.name.clone(),
            BTreeSet::from_iter(others.map(|it| it.name.clone())),
            is_alike,
        ));
        vec![Copy { scope: is_alike.then_some(own.scope), ..copy_of(own, calls.route(is_wanted)) }]
    };
    let copies = copies.into_iter().flat_map(&mut separate).collect();
    if let Some((name, others, is_alike)) = merged.first() {
        let values =
            if *is_alike { "" } else { ", and its parameters have no names: use $arg1 …" };
        let more = more_folded(merged.len() - 1);
        notices.warn(format!(
            "the linker folded `{name}` with {}, and not every call shows which it means. The probe fires for all such calls{values}{more}. Link without --icf to keep them apart",
            listed(others)
        ));
    }
    if let Some((name, others)) = undescribed.first() {
        notices.warn(format!(
            "`{name}` has the same address as {}, so the probe fires for the calls of each{}. If the linker folded them, build with -g or link without --icf",
            listed(others),
            more_folded(undescribed.len() - 1)
        ));
    }
    copies
}

fn more_folded(count: usize) -> String {
    match count {
        0 => String::new(),
        more => format!(". {more} more of the probed functions are folded"),
    }
}

/// For a function without DWARF: the other names at its address that don't look like its aliases.
fn strangers(copy: &Copy) -> BTreeSet<String> {
    let is_bare = copy.scope.is_none() && copy.binary.is_user();
    let Some(own) = copy.symbol.filter(|_| is_bare) else { return BTreeSet::new() };
    let own_name = demangle(own.stem()).replace("[]", "");
    let is_stranger = |other: &Symbol| {
        if !other.is_function() || other.size != own.size {
            return false;
        }
        // C++ and Rust have no aliases but the variants of one function, which demangle alike, and
        // an allocator's `new[]` and `delete[]`.
        if [own, *other].iter().all(|it| demangle(it.stem()) != it.stem()) {
            return demangle(other.stem()).replace("[]", "") != own_name;
        }
        !is_alias_name(own.stem(), other.stem()) && linker_can_fold(copy.binary)
    };
    let others = copy.binary.symbols().starting_at(copy.address).filter(is_stranger);
    others.map(|other| demangle(other.stem()).into_owned()).collect()
}

/// An alias usually adds a private prefix or a width to a name: `__libc_malloc`, `fopen64`.
fn is_alias_name(one: &str, other: &str) -> bool {
    let extends = |long: &str, short: &str| {
        long.strip_suffix("64") == Some(short)
            || (long.starts_with('_') && long.contains(short.trim_start_matches('_')))
    };
    one == other || extends(one, other) || extends(other, one)
}

/// GNU ld can't fold functions. gold, lld and mold can, and each leaves its name in its output.
fn linker_can_fold(binary: &Binary) -> bool {
    binary.image.into_iter().chain(binary.debug_file()).any(|file| {
        let comment = String::from_utf8_lossy(file.section_data(".comment"));
        file.has_section(".note.gnu.gold-version")
            || ["Linker: ", "mold "].iter().any(|sign| comment.contains(sign))
    })
}

/// A line in folded code fires for all its functions, so it gets a warning. Its variables lose
/// their names where those functions' parameters differ.
pub(in crate::places) fn warn_of_folded_line(code: &mut CodeSpot, notices: NoticeSink) {
    let start = code.scope.and_then(|scope| scope.function().entry());
    let twins = start.map(|start| twins_at(code.binary, start)).unwrap_or_default();
    let [first, second, others @ ..] = &twins[..] else { return };
    let keeps_names = are_alike(&twins) || code.is_inlined();
    code.scope = code.scope.filter(|_| keeps_names);
    let more =
        if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
    let values = if keeps_names { "" } else { ", and has no variables" };
    notices.warn(format!(
        "the linker folded `{}` with `{}`{more}, so a line of one fires for each{values}. Probe the entry, or link without --icf",
        first.name, second.name
    ));
}

/// The different functions that start at an address; none unless there are several.
fn twins_at(binary: &'static Binary, address: u64) -> Vec<Twin> {
    let symbols = Vec::from_iter(binary.symbols().starting_at(address).filter(Symbol::is_function));
    let may_be_folded = symbols.len() > 1 && binary.is_user();
    let Some(dwarf) = may_be_folded.then(|| binary.dwarf()).flatten() else { return Vec::new() };
    let defined = |symbol: Symbol| {
        let name = demangle(symbol.stem()).into_owned();
        let is_its = |scope: &Scope| {
            // An assembler describes each alias as a function.
            scope.source_unit().language != Language::Other
                && scope.die().and_then(|die| die.linkage_name().or(die.name()))
                    == Some(symbol.stem())
        };
        let mut kept = dwarf.functions_at(address).filter(|scope| scope.entry() == Some(address));
        let scope = (kept.find(is_its)).or_else(|| {
            dwarf.functions_folded_into(&short_name(&name), symbol.range()).find(is_its)
        })?;
        Some(Twin { symbol, name, scope })
    };
    let mut twins: Vec<Twin> = Vec::new();
    for twin in symbols.into_iter().filter_map(defined) {
        // The variants of a constructor are one function of the source.
        let is_same =
            |it: &Twin| it.name == twin.name && signature(it.scope) == signature(twin.scope);
        if !twins.iter().any(is_same) {
            twins.push(twin);
        }
    }
    if twins.len() > 1 { twins } else { Vec::new() }
}

fn are_alike(twins: &[Twin]) -> bool {
    twins.array_windows().all(|[one, next]| signature(one.scope) == signature(next.scope))
}

/// The names and types of the result and the parameters.
fn signature(function: Scope) -> Vec<(Option<String>, String)> {
    let prototype = function.prototype();
    let all = [(None, prototype.result)].into_iter().chain(prototype.parameters);
    all.map(|(name, ty)| (name, ty.to_string())).collect()
}

/// The calls and jumps to folded code that show which function they mean.
struct Calls<'a> {
    known: Vec<(Instruction, &'a Twin)>,
    /// There is no other way into the code.
    are_all: bool,
}

impl<'a> Calls<'a> {
    fn of(binary: &'static Binary, address: u64, twins: &'a [Twin]) -> Self {
        let references = binary.references();
        let users = Vec::from_iter(binary.users_of(address));
        let meant = |user: &Instruction| {
            let is_branch = user.is_call() || user.jump_target().is_some();
            let caller = binary.function_at(user.address).filter(|_| is_branch)?;
            // A caller that is folded itself stands for several, and each may mean another function.
            let is_alone = twins_at(binary, caller.entry()?).is_empty();
            let callee = caller.callee_of(user.address..user.end()).filter(|_| is_alone)?;
            let name = callee.linkage_name().or(callee.name())?;
            let twin = twins.iter().find(|twin| twin.symbol.stem() == name)?;
            Placement::can_watch(binary, user).then_some((*user, twin))
        };
        let known =
            Vec::from_iter(users.iter().filter(|_| users.len() <= MOST_CALLS).filter_map(meant));
        let are_all = known.len() == users.len()
            && !references.is_in_data(address)
            && references.got_entries(|entry| entry.address == Some(address)).next().is_none()
            && binary.dynamic_symbols().names_of(address).is_empty();
        Self { known, are_all }
    }

    /// The route of a site that leaves out the calls of the other functions.
    fn route(&self, is_seen: impl Fn(&Twin) -> bool) -> Route {
        let branches = |seen: bool| {
            let calls = self.known.iter().filter(|(_, twin)| is_seen(twin) == seen);
            Vec::from_iter(calls.map(|(branch, _)| *branch))
        };
        match (branches(false), branches(true)) {
            (skipped, _) if skipped.is_empty() => Route::Direct,
            (skipped, seen) => Route::Shared { skipped, seen },
        }
    }
}
