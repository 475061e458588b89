//! What to suggest for a function's name that names nothing.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::names::cxx::split_signature;
use probe_binary::debuginfo::names::go::{GoName, last_part};
use probe_binary::debuginfo::names::{demangle, rust, short_name};
use probe_host::error::{Error, near_names};
use probe_host::spelling::Dictionary;
use rustc_hash::FxHashMap;

use super::lookup::{async_body, named};
use super::{go, lambdas};
use crate::lang::lexer::is_word;

const MOST_NAMES: usize = 3;
const MOST_OVERLOADS: usize = 12;

pub(super) fn advise(error: Error, binary: &'static Binary, written: &str) -> Error {
    let exists = |name: &str| !named(binary, name).is_empty();
    if let Some((name, _)) = split_signature(written) {
        let copies = named(binary, name);
        let overloads = copies.iter().filter_map(|it| Some(format!("`{name}{}`", it.signature()?)));
        let overloads =
            Vec::from_iter(BTreeSet::from_iter(overloads).into_iter().take(MOST_OVERLOADS));
        return match (copies.is_empty(), overloads.is_empty()) {
            (true, _) => advise(error, binary, name),
            (_, true) => {
                error.hint(format!("only a C++ function takes a signature; write `{name}`"))
            }
            _ => error.hint(format!("there are: {}", overloads.join(", "))),
        };
    }
    let mut meant = Vec::new();
    if binary.is_user() {
        // A closure in the wrong spelling, or an `async fn` of which only the body has code.
        let function = lambdas::split(written).map(|(function, _)| function).or_else(|| {
            let (function, last) = written.rsplit_once("::")?;
            (last.contains("lambda") || last.contains("closure")).then_some(function)
        });
        let closures = |it| [format!("{it}::{{lambda}}"), format!("{it}::{}", rust::ANY_CLOSURE)];
        match function {
            Some(it) => meant.extend(closures(it).into_iter().filter(|name| exists(name))),
            None => meant.extend(async_body(binary, written)),
        }
    }
    if meant.is_empty() && binary.is_go() {
        meant = go_names(binary, written);
    }
    let short = short_name(written);
    if meant.is_empty() && binary.is_user() && written.contains("::") {
        meant = in_other_scopes(binary, written);
        if let Some(scope) = written.strip_suffix(&*short).filter(|_| meant.is_empty()) {
            let near = near_names(&short, dictionary(binary).candidates(&short)).into_iter();
            meant.extend(near.map(|name| format!("{scope}{name}")).filter(|name| exists(name)));
        }
    }
    if meant.is_empty() {
        return error.suggest(&short, dictionary(binary).candidates(&short));
    }
    let quoted = Vec::from_iter(meant.iter().take(MOST_NAMES).map(|name| format!("`{name}`")));
    error.hint(format!("did you mean {}?", quoted.join(" or ")))
}

/// It is made once for each binary, since `--keep-going` may meet many unknown names.
fn dictionary(binary: &'static Binary) -> Rc<Dictionary> {
    thread_local! {
        static MADE: RefCell<FxHashMap<*const Binary, Rc<Dictionary>>> = RefCell::default();
    }
    let make = || Rc::new(Dictionary::new(short_names(binary)));
    MADE.with_borrow_mut(|made| made.entry(binary).or_insert_with(make).clone())
}

fn short_names(binary: &'static Binary) -> impl Iterator<Item = Cow<'static, str>> {
    let functions = binary.symbols().iter().filter(|symbol| symbol.is_function());
    let of_symbols = functions.map(|symbol| match demangle(symbol.stem()) {
        Cow::Owned(name) => short_name(&name).into_owned().into(),
        plain => plain,
    });
    let in_dwarf = binary.dwarf().into_iter().flat_map(|dwarf| dwarf.function_names());
    of_symbols.chain(in_dwarf.map(Into::into))
}

/// The functions with the right last part. Those come first whose scopes are most like the written ones.
fn in_other_scopes(binary: &'static Binary, written: &str) -> Vec<String> {
    let short = short_name(written);
    if short.starts_with('{') {
        return Vec::new();
    }
    let names = BTreeSet::from_iter(named(binary, &short).into_iter().map(|copy| copy.name));
    most_alike(written, names)
}

fn most_alike(written: &str, names: BTreeSet<String>) -> Vec<String> {
    let words = |name: &str| {
        let all = name.split(|c| !is_word(c));
        Vec::from_iter(all.filter(|word| !word.is_empty()).map(str::to_lowercase))
    };
    let written = words(written);
    let likeness = |name: &String| {
        let own = words(name);
        let has = |word: &&String| own.contains(word) || !near_names(word, &own).is_empty();
        written.iter().filter(has).count()
    };
    let mut ranked = Vec::from_iter(names.into_iter().map(|name| (likeness(&name), name)));
    let best = ranked.iter().map(|(likeness, _)| *likeness).max();
    ranked.retain(|(likeness, _)| Some(*likeness) == best);
    ranked.sort_by_key(|(_, name)| name.len());
    ranked.into_iter().map(|(_, name)| name).collect()
}

/// The functions whose last part is the written one, or else is near it.
fn go_names(binary: &'static Binary, written: &str) -> Vec<String> {
    let all = Vec::from_iter(go::function_names(binary).filter_map(GoName::parse));
    let ending_in = |lasts: &[String]| {
        let has_it = |name: &&GoName| lasts.contains(&last_part(&name.item));
        BTreeSet::from_iter(all.iter().filter(has_it).map(GoName::short))
    };
    let last = last_part(written);
    let same = ending_in(std::slice::from_ref(&last));
    if !written.contains('.') && !same.is_empty() {
        return most_alike(written, same);
    }
    let mut lasts =
        near_names(&last, BTreeSet::from_iter(all.iter().map(|it| last_part(&it.item))));
    lasts.push(last);
    most_alike(written, ending_in(&lasts))
}
