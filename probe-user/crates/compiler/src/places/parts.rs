//! Functions that gcc has split into a head, `f`, and the rest, `f.part.0`.
//!
//! The head is small, and gets inlined in callers, which then call the part directly. A call must
//! fire once, whether it comes by a probed head or bypasses it.

use probe_host::notice::NoticeSink;
use std::collections::BTreeSet;

use probe_binary::arch::{Flow, Instruction};
use probe_binary::debuginfo::dwarf::Scope;
use probe_binary::debuginfo::names::short_name;
use probe_binary::debuginfo::symbols::source_name;
use rustc_hash::FxHashMap;

use super::code_spot::Route;
use super::{Copy, Inlines, listed};

/// What the copies are wanted for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Entry,
    Return,
    /// An offset or a line, which is counted from the head.
    Position,
}

/// Replaces each part with the sites for the calls that no probed head sees.
pub(super) fn count_once(
    copies: &mut Vec<Copy>,
    purpose: Purpose,
    inlines: Inlines,
    notices: NoticeSink,
) {
    let source = |copy: &Copy| {
        // The debug info of a shared part describes just one of its functions.
        let scope = copy.scope.filter(|_| !is_shared(copy));
        (copy.name.clone(), scope.and_then(Scope::die).and_then(|die| die.declared_line()))
    };
    let mut heads = FxHashMap::<_, Vec<Copy>>::default();
    for head in copies.iter().filter(|copy| !is_part(copy)) {
        for key in BTreeSet::from([source(head), (head.name.clone(), None)]) {
            heads.entry(key).or_default().push(head.clone());
        }
    }
    let parts = copies.extract_if(.., |copy| is_part(copy) && heads.contains_key(&source(copy)));
    let parts = Vec::from_iter(parts.filter(|part| !part.is_inlined()));
    let (mut unseen, mut partly_seen) = (BTreeSet::new(), BTreeSet::new());
    for part in parts.iter().filter(|_| purpose != Purpose::Position) {
        let heads = &heads[&source(part)];
        let lacks_heads = !heads.iter().any(Copy::is_inlined) && may_have_inlined_head(part);
        let name = part.symbol.map(|symbol| symbol.name).filter(|_| lacks_heads);
        if !part.binary.is_user() || inlines == Inlines::Never || is_shared(part) {
            // The note asks the user to type this, and only its symbol names a part.
            unseen.extend(name.map(String::from));
            continue;
        }
        if purpose == Purpose::Return && never_returns(part) {
            continue;
        }
        // An inlined head has no return. A sibling is another part, on which a head has gone first.
        let seen_by = heads.iter().filter(|head| purpose == Purpose::Entry || !head.is_inlined());
        let siblings = parts.iter().filter(|it| it.address != part.address && it.name == part.name);
        let seen_by = seen_by.chain(siblings).filter(|it| std::ptr::eq(it.binary, part.binary));
        let sites = bypass_sites(part, seen_by, purpose);
        partly_seen.extend(name.filter(|_| !sites.is_empty()).map(source_name));
        copies.extend(sites);
    }
    if !unseen.is_empty() {
        let parts = listed(&unseen);
        notices.note(format!(
            "calls that reach {parts} from an inlined head are not seen; probe the part by its name, or the inlined copies, which needs debug info"
        ));
    }
    if !partly_seen.is_empty() {
        let parts = listed(&partly_seen);
        notices.note(format!(
            "calls through an inlined head are seen only if they go on to {parts}; to probe inlined copies takes debug info, and `--inlines` for a glob"
        ));
    }
}

/// `seen_by` are the copies whose functions count a call before it comes to the part.
fn bypass_sites<'a>(
    part: &Copy,
    seen_by: impl Iterator<Item = &'a Copy>,
    purpose: Purpose,
) -> Vec<Copy> {
    let binary = part.binary;
    let probed_code = Vec::from_iter(seen_by.flat_map(|copy| binary.extent(copy.address)));
    let users = binary.users_of(part.address);
    let (counted, bypasses): (Vec<Instruction>, Vec<Instruction>) = users
        .filter(|user| user.is_call() || user.jump_target().is_some())
        .partition(|branch| probed_code.iter().any(|range| range.contains(&branch.address)));
    if bypasses.is_empty() {
        Vec::new()
    } else if counted.is_empty() {
        vec![part.clone()]
    } else if purpose == Purpose::Entry && !bypasses.iter().any(Instruction::is_conditional) {
        bypasses.into_iter().map(|branch| part.in_caller(binary, branch)).collect()
    } else {
        vec![Copy { route: Route::Shared { skipped: counted, seen: bypasses }, ..part.clone() }]
    }
}

fn is_part(copy: &Copy) -> bool {
    copy.symbol.is_some_and(|symbol| symbol.is_part())
        || copy.scope.is_some_and(Scope::is_rejoined_part)
}

/// gcc folds the equal parts of different functions into one, and a branch to it may mean any of them.
fn is_shared(copy: &Copy) -> bool {
    copy.symbol.filter(|own| own.is_part()).is_some_and(|own| {
        let mut aliases = copy.binary.symbols().starting_at(own.address);
        aliases.any(|other| other.is_function() && other.stem() != own.stem())
    })
}

/// Such a part is the failure of an `assert`, or the like.
fn never_returns(part: &Copy) -> bool {
    let code = part.binary.instructions(part.address);
    code.iter().all(|one| matches!(one.flow, Flow::Next | Flow::Call(_) | Flow::Stop))
}

fn may_have_inlined_head(part: &Copy) -> bool {
    let Some(dwarf) = part.binary.dwarf().filter(|_| part.scope.is_some()) else { return true };
    let is_head = |copy: Scope| {
        copy.inlined_in().is_some()
            && copy.name().is_some_and(|name| name == part.name)
            && !copy.is_rejoined_part()
    };
    dwarf.functions_with([&*short_name(&part.name)]).flat_map(Scope::instances).any(is_head)
}
