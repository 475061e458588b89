//! The names under which values are shown.

use probe_host::error::{Error, Result};

use crate::lang::ast::{Argument, ExprKind};

/// A value's possible names.
pub struct Naming {
    pub given: Option<String>,
    pub short: String,
    pub(super) full: String,
}

impl Naming {
    pub fn of(text: &str, argument: &Argument) -> Self {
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
pub fn names(values: &[&Naming]) -> Result<Vec<Option<String>>> {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lang::parser::parse_argument;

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
