//! C++ lambdas, by the function that they are written in: `serve::{lambda}` and `serve::{lambda#2}`.
//!
//! Each compiler numbers them in its own way, and gcc doesn't name one that it has inlined. So the
//! number here counts the lambdas that have code, in the order of the source.

use std::collections::BTreeSet;

use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::dwarf::Scope;
use probe_binary::debuginfo::names::cxx::{Signature, split_signature};
use probe_binary::debuginfo::names::is_name_of;

use super::{Copy, by_names, lookup};

/// What tells a lambda from the others, in the order that numbers them.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    function: String,
    line: u32,
    column: u64,
    /// The compiler's name for it, if there is no column.
    name: String,
}

/// The function and the number in a lambda's name.
pub(super) fn split(written: &str) -> Option<(&str, Option<usize>)> {
    match written.strip_suffix('}')?.rsplit_once("::{lambda")? {
        (function, "") => Some((function, None)),
        (function, number) => Some((function, Some(number.strip_prefix('#')?.parse().ok()?))),
    }
}

pub(super) fn written_in(
    binary: &'static Binary,
    function: &str,
    number: Option<usize>,
) -> Vec<Copy> {
    let (mut declared, mut seen) = (Vec::new(), BTreeSet::new());
    for outer in lookup::named(binary, function) {
        let lambdas = outer.scope.and_then(Scope::die).into_iter().flat_map(|die| die.lambdas());
        let new = lambdas.filter(|lambda| lambda.column > 0 && seen.insert(lambda.operator));
        declared.extend(new.map(|lambda| (outer.name.clone(), lambda)));
    }
    let by_dwarf = |copy: &Copy| {
        let die = copy.scope?.die()?;
        let (function, own) = declared.iter().find(|(_, it)| die.stems_from(it.operator))?;
        let (function, name) = (function.clone(), String::new());
        Some(Place { function, line: own.line, column: own.column, name })
    };
    let place = |copy: Copy| Some((by_dwarf(&copy).or_else(|| by_name(&copy, function))?, copy));
    let operators = by_names(binary, &BTreeSet::from(["operator()".to_owned()]));
    let found = Vec::from_iter(operators.into_iter().filter_map(place));
    let places = BTreeSet::from_iter(found.iter().map(|(place, _)| place.clone()));
    // Each instance of a template has lambdas of its own.
    let number_of =
        |own: &Place| places.range(..=own).filter(|it| it.function == own.function).count();
    let is_wanted = |(own, _): &(Place, Copy)| number.is_none_or(|it| it == number_of(own));
    found.into_iter().filter(is_wanted).map(|(_, copy)| copy).collect()
}

/// Reads `serve(int)::{lambda(char)#1}::operator()`, or clang's `serve(int)::$_0::operator()`.
fn by_name(copy: &Copy, written: &str) -> Option<Place> {
    let (class, _) = copy.name.rsplit_once("::operator()")?;
    let start = ["::{lambda(", "::$_"].iter().filter_map(|it| class.rfind(it)).max()?;
    let (outer, name) = class.split_at(start);
    let (function, signature) = split_signature(outer).unwrap_or((outer, "()"));
    let is_its = match split_signature(written) {
        Some((own, list)) => {
            is_name_of(own, function)
                && Signature::parse(list).fit(&[Signature::parse(signature)]).is_some()
        }
        None => is_name_of(written, function),
    };
    // A class that is declared in a lambda has that lambda in its name too.
    let is_lambda = name.ends_with('}') || !name[2..].contains(':');
    let line = copy.scope.and_then(Scope::declared_at).map_or(0, |(_, line)| line);
    (is_its && is_lambda).then(|| Place {
        function: function.into(),
        line,
        column: 0,
        name: name.into(),
    })
}
