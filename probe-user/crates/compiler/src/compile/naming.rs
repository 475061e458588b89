//! The names under which values and sites are shown.

use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result};
use rustc_hash::FxHashSet;

use super::request::TableRequest;
use crate::lang::ast::{Argument, ExprKind};
use crate::lang::is_variable_group;
use crate::lang::parser::parse_argument;
use crate::places::Spot;

/// A value's possible names.
pub(super) struct Naming {
    pub(super) given: Option<String>,
    pub(super) short: String,
    pub(super) full: String,
}

impl Naming {
    pub(super) fn of(text: &str, argument: &Argument) -> Self {
        let typed = text.get(argument.expr.mark.range.clone()).unwrap_or(text);
        let short = match &argument.expr.kind {
            ExprKind::Name(name) => name.split_once('@').map_or(name.as_str(), |(name, _)| name),
            ExprKind::Member { name, .. } => name,
            _ => typed.strip_prefix('$').unwrap_or(typed),
        };
        Self { given: argument.name.clone(), short: short.to_owned(), full: text.trim().to_owned() }
    }

    pub(super) fn of_variable(name: &str) -> Self {
        Self { given: None, short: name.to_owned(), full: name.to_owned() }
    }
}

/// Each value's name; `None` for one that only repeats an earlier value.
pub(super) fn names(values: &[&Naming]) -> Result<Vec<Option<String>>> {
    let name = |(at, value): (usize, &&Naming)| {
        let others = || values.iter().filter(|other| other.full != value.full);
        let is_taken = |name: &str| {
            others().any(|other| other.given.as_deref().unwrap_or(&other.short) == name)
        };
        match &value.given {
            _ if values[..at].iter().any(|earlier| earlier.full == value.full) => Ok(None),
            Some(given)
                if others()
                    .any(|other| other.given.as_ref() == Some(given) || other.full == *given) =>
            {
                Err(Error::request(format!("two values are named `{given}`"))
                    .hint("give each its own NAME="))
            }
            Some(given) => Ok(Some(given.clone())),
            None => Ok(Some(if is_taken(&value.short) {
                value.full.clone()
            } else {
                value.short.clone()
            })),
        }
    };
    values.iter().enumerate().map(name).collect()
}

/// The names of the values of `--by`.
pub fn key_names(keys: &[String]) -> Result<Vec<String>> {
    let mut namings = Vec::new();
    for text in keys {
        let argument = parse_argument(text, &|_| false)?;
        if matches!(&argument.expr.kind, ExprKind::Variable(group) if is_variable_group(group)) {
            return Err(Error::request(format!("--by needs each value by name, not `{text}`"))
                .hint("`bprobe vars POINT` lists them"));
        }
        namings.push(Naming::of(text, &argument));
    }
    Ok(names(&namings.iter().collect::<Vec<_>>())?.into_iter().flatten().collect())
}

/// Such as `count` and `hist(size)`.
pub fn table_names(tables: &[TableRequest]) -> Result<Vec<String>> {
    let mut names: Vec<String> = Vec::new();
    for wanted in tables {
        let mut name = wanted.kind.name().to_owned();
        if let Some(text) = &wanted.input {
            let Naming { given, short, .. } = Naming::of(text, &parse_argument(text, &|_| false)?);
            let is_taken = names.contains(&format!("{name}({short})"));
            name =
                format!("{name}({})", given.unwrap_or(if is_taken { text.clone() } else { short }));
        }
        names.push(name);
    }
    Ok(names)
}

/// A glob's sites go by the name that it matched, so a function's entry and return would look alike.
pub(super) fn label_returns_beside_entries<'s>(spots: impl Iterator<Item = &'s mut Spot>) {
    let (returns, others): (Vec<_>, Vec<_>) = spots.partition(|it| it.kind == SiteKind::Return);
    let entries = others.iter().filter(|it| it.kind == SiteKind::Entry);
    let entries = FxHashSet::from_iter(entries.map(|it| &it.probe));
    for spot in returns.into_iter().filter(|it| entries.contains(&it.probe)) {
        spot.label = Some(format!("{}%return", spot.label.as_ref().unwrap_or(&spot.probe)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(texts: &[&str]) -> Result<Vec<String>, String> {
        let namings: Vec<_> = texts
            .iter()
            .map(|text| Naming::of(text, &parse_argument(text, &|_| false).unwrap()))
            .collect();
        let names = names(&namings.iter().collect::<Vec<_>>())
            .map_err(|error| error.message().to_owned())?;
        Ok(names.into_iter().flatten().collect())
    }

    #[test]
    fn short_names_where_they_are_unique() {
        assert_eq!(
            named(&["a->b.c", "n=x", "x + 1:u8", "$pid", "%di"]).unwrap(),
            ["c", "n", "x + 1", "pid", "%di"]
        );
        assert_eq!(
            named(&["a->id", "b->id", "x:u8", "x:s8", "y", "y"]).unwrap(),
            ["a->id", "b->id", "x:u8", "x:s8", "y"]
        );
        assert_eq!(named(&["id=1", "a->id"]).unwrap(), ["id", "a->id"]);
        assert_eq!(named(&["n=1", "n=2"]).unwrap_err(), "two values are named `n`");
    }
}
