//! Go's package-level variables and types, by the names that the source has for them.

use std::collections::BTreeSet;

use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::dwarf::Global;
use probe_binary::debuginfo::names::go::{self, GoName};
use probe_host::error::{Error, Result};

use crate::places::CodeSpot;

/// The names of the variables or types of these kinds. Without DWARF, variables have their symbols.
pub(super) fn global_names(binary: &'static Binary, kinds: &[Global]) -> Vec<&'static str> {
    let of_kind = |kind: &Global| binary.dwarf().map(|dwarf| dwarf.global_names(*kind));
    let described = Vec::from_iter(kinds.iter().filter_map(of_kind).flatten());
    if !described.is_empty() || !kinds.contains(&Global::Variable) {
        return described;
    }
    binary.symbols().iter().filter(|it| !it.is_function()).map(|it| it.name).collect()
}

/// The whole name of `store.Opened`, or of `Opened` in the site's own package. An expression can't
/// hold a `/`, so more of the path is written as in `internal::store.Opened`.
pub(super) fn full_name(
    binary: &'static Binary,
    site: Option<&CodeSpot>,
    kinds: &[Global],
    written: &str,
) -> Result<Option<&'static str>> {
    let own = site.and_then(|code| GoName::parse(&code.function_name()?)).map(|it| it.package);
    let path = match &own {
        _ if written.contains('.') => written.replace("::", "/"),
        Some(package) => format!("{package}.{written}"),
        None => return Ok(None),
    };
    let of_kind = |kind: &Global| binary.dwarf()?.globals(*kind, &path).next()?.name();
    if let Some(exact) = kinds.iter().find_map(of_kind) {
        return Ok(Some(exact));
    }
    // The instances of a generic type differ in more than their names.
    let names = global_names(binary, kinds).into_iter().filter(|name| !name.contains('['));
    let mut found = BTreeSet::from_iter(go::matching(&path, names));
    if found.iter().any(|(_, name)| Some(&name.package) == own.as_ref()) {
        found.retain(|(_, name)| Some(&name.package) == own.as_ref());
    }
    if found.len() < 2 {
        return Ok(found.first().map(|(full, _)| *full));
    }
    let some = Vec::from_iter(found.iter().take(4).map(|(_, name)| name.package.as_str()));
    Err(Error::request(format!("several packages have a `{written}`: {}", some.join(", ")))
        .hint("give more of the path, with `::` for `/`, as in `internal::store.Opened`"))
}

/// The names to suggest for one that is not found.
pub(super) fn short_names(binary: &'static Binary, kinds: &[Global]) -> Vec<String> {
    let names = if binary.is_go() { global_names(binary, kinds) } else { Vec::new() };
    names.into_iter().filter_map(GoName::parse).map(|name| name.short()).collect()
}
