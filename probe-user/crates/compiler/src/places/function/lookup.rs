//! From a function's name, as people write it, to its copies in one binary.

use std::borrow::Cow;
use std::collections::BTreeSet;

use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::dwarf::Scope;
use probe_binary::debuginfo::names::cxx::split_signature;
use probe_binary::debuginfo::names::{is_name_of, rust, short_name};

use super::{
    Copy, by_names, by_short_names, by_symbol, go, lambdas, overloads, spelled_in_symbol, variants,
};

/// After a C++ coroutine's name, this names the function that runs its body.
pub(super) const RESUME: &str = "::{resume}";

pub(super) fn named(binary: &'static Binary, written: &str) -> Vec<Copy> {
    if !binary.is_user() {
        return by_names(binary, &BTreeSet::from([written.to_owned()]));
    }
    if let Some((name, signature)) = split_signature(written) {
        return overloads::with_signature(named(binary, name), signature);
    }
    if let Some(coroutine) = written.strip_suffix(RESUME) {
        return variants::resumers(named(binary, coroutine));
    }
    if let Some((function, number)) = lambdas::split(written) {
        return lambdas::written_in(binary, function, number);
    }
    let mut copies = by_any_spelling(binary, written);
    // A name in full wins over the ends of longer names.
    if copies.iter().any(|copy| copy.name == written) {
        copies.retain(|copy| copy.name == written);
    }
    if copies.iter().any(|copy| !rust::is_trait_item_of_type(written, &copy.name)) {
        copies.retain(|copy| !rust::is_trait_item_of_type(written, &copy.name));
    }
    if binary.is_go() { go::complete(binary, written, copies) } else { copies }
}

fn by_any_spelling(binary: &'static Binary, written: &str) -> Vec<Copy> {
    let mut short_names = BTreeSet::from([short_name(written)]);
    let is_closure = rust::is_closure(&short_name(written));
    if is_closure {
        let in_dwarf = binary.dwarf().into_iter().flat_map(|dwarf| dwarf.function_names());
        short_names.extend(
            in_dwarf.filter(|name| rust::is_closure(name)).map(|name| Cow::Borrowed(name as &str)),
        );
    }
    let mut copies = filed_under(binary, written, &short_names);
    if is_closure && written.contains('#') {
        copies.retain(|copy| has_closure_numbers(copy, written));
    }
    copies
}

fn filed_under(
    binary: &'static Binary,
    written: &str,
    short_names: &BTreeSet<Cow<'_, str>>,
) -> Vec<Copy> {
    let (own_symbols, spelled) = (by_symbol(binary, written).collect(), spelled_in_symbol(written));
    by_short_names(binary, own_symbols, short_names, &spelled, |full| is_name_of(written, full))
}

/// The name of the body of the Rust function, if that is an `async fn` and its body has code. This
/// is much cheaper than a search among all closures.
pub(super) fn async_body(binary: &'static Binary, function: &str) -> Option<String> {
    let body = format!("{function}::{}", rust::ANY_CLOSURE);
    let copies = filed_under(binary, &body, &BTreeSet::from(["{async_fn#0}".into()]));
    (!copies.is_empty()).then_some(body)
}

/// A legacy symbol gives all the closures of a function one name. DWARF numbers them, and says
/// which is an `async` block.
fn has_closure_numbers(copy: &Copy, written: &str) -> bool {
    let die = copy.scope.and_then(Scope::die);
    let described = die.and_then(|die| Some([die.containers(), vec![die.name()?]].concat()));
    let (in_symbol, described) = (rust::segments(&copy.name), described.unwrap_or_default());
    rust::segments(written).into_iter().rev().enumerate().all(|(from_end, own)| {
        let has_it = |path: &[&str]| {
            path.iter().rev().nth(from_end).is_some_and(|other| short_name(other) == own)
        };
        !(rust::is_closure(own) && own.contains('#')) || has_it(&in_symbol) || has_it(&described)
    })
}
