//! Async functions and coroutines, which return before their work is done.

use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::dwarf::Language;
use probe_binary::debuginfo::names::cxx::coroutine_of;
use probe_binary::debuginfo::names::rust::{self, ANY_CLOSURE};
use probe_host::notice::NoticeSink;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Copy, lookup};
use crate::lang::point::FunctionName;

/// Says what a probe on the return of these copies measures, if any only makes a future.
pub(in crate::places) fn warn_of_early_return(
    copies: &[Copy],
    wanted: &FunctionName,
    notices: NoticeSink,
) {
    let mut coroutines = FxHashMap::default();
    let mut is_coroutine = |copy: &Copy| {
        let of_dwarf = || copy.scope?.die()?.linkage_name();
        let mangled = copy.symbol.map(|symbol| symbol.stem()).or_else(of_dwarf);
        mangled.filter(|name| name.starts_with("_Z")).is_some_and(|name| {
            let of_binary = coroutines.entry(std::ptr::from_ref(copy.binary));
            of_binary.or_insert_with(|| coroutines_in(copy.binary)).contains(name)
        })
    };
    let in_programs = copies.iter().filter(|copy| copy.binary.is_user());
    let early = Vec::from_iter(in_programs.filter(|it| returns_future(it) || is_coroutine(it)));
    let Some(first) = early.first() else { return };
    let is_as_written =
        !wanted.is_glob && early.len() == copies.len() && !wanted.name.starts_with("_Z");
    let of_dwarf = first.scope.and_then(|scope| scope.name());
    let name =
        if is_as_written { &wanted.name } else { of_dwarf.as_deref().unwrap_or(&first.name) };
    let more = match FxHashSet::from_iter(early.iter().map(|copy| &copy.name)).len() - 1 {
        others @ 1.. if !is_as_written => {
            format!(". The same holds for {others} more of these functions")
        }
        _ => String::new(),
    };
    let (kind, extent, body, step) = match returns_future(first) {
        true => ("async", "", format!("{name}::{ANY_CLOSURE}"), "poll"),
        false => {
            let body = format!("{name}{}", lookup::RESUME);
            ("a coroutine", ", up to its first suspension", body, "resumption")
        }
    };
    let advice = match lookup::named(first.binary, &body).is_empty() {
        true => "Probe a line of the body that does the work".to_owned(),
        false => format!("`{body}` does the work, and runs once for each {step}"),
    };
    notices.warn(format!(
        "`{name}` is {kind}, so its return and its latency are only those of making the future{extent}. {advice}{more}"
    ));
}

/// An `async fn`, or a function that returns an `async` block, perhaps boxed as `async_trait` does.
fn returns_future(copy: &Copy) -> bool {
    let Some(scope) = copy.scope.filter(|it| it.source_unit().language == Language::Rust) else {
        return false;
    };
    let is_closure = scope.die().and_then(|die| die.name()).is_some_and(rust::is_closure);
    let result = scope.prototype().result;
    !is_closure
        && result.name().is_some_and(|name| {
            let pinned = name.strip_prefix("Pin<alloc::boxed::Box<").unwrap_or_default();
            name.starts_with("{async_")
                || pinned.trim_start_matches('(').starts_with("dyn core::future::future::Future")
        })
}

/// The symbols of the ramp functions.
fn coroutines_in(binary: &'static Binary) -> FxHashSet<&'static str> {
    let with_suffix = binary.symbols().iter().filter(|symbol| symbol.name.contains('.'));
    with_suffix.filter_map(|symbol| coroutine_of(symbol.stem())).collect()
}
