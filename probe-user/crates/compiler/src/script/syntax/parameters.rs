//! The constants that stand for `$1`, `$#` and `getopt`.

use std::collections::BTreeMap;

use probe_host::error::{Error, Result};

use super::Parameters;
use super::config::truth_of;
use crate::lang::ast::{Expr, ExprKind, Mark, Unary};
use crate::lang::excerpt;
use crate::lang::literal::script_integer;

pub(super) struct Arguments<'p> {
    given: &'p Parameters<'p>,
    /// The named parameters that the script asks for, each with a line of help.
    known: BTreeMap<String, String>,
}

impl<'p> Arguments<'p> {
    pub(super) fn new(given: &'p Parameters) -> Self {
        Self { given, known: BTreeMap::new() }
    }

    /// The text of `$1` or the like, if it was given.
    pub(super) fn text(&self, variable: &str) -> Result<Option<&'p str>> {
        let number = variable.trim_start_matches('$').parse::<usize>().ok();
        let index = number.and_then(|number| number.checked_sub(1)).ok_or_else(|| {
            Error::request(format!("there is no parameter `{}`", excerpt(variable)))
                .hint("they are `$1`, `$2` and so on; a variable's name starts with a letter")
        })?;
        Ok(self.given.positional.get(index).map(String::as_str))
    }

    /// `$#`, or `$1` or the like: a number if it reads as one, and 0 if it wasn't given.
    pub(super) fn positional(&self, variable: &str, mark: &Mark) -> Result<ExprKind> {
        if variable == "$#" {
            return Ok(ExprKind::long(self.given.positional.len() as u64));
        }
        Ok(match self.text(variable)? {
            Some(text) => number(text, mark).unwrap_or_else(|| ExprKind::String(text.into())),
            None => ExprKind::long(0),
        })
    }

    pub(super) fn getopt(&mut self, arguments: &[Expr], mark: &Mark) -> Result<ExprKind> {
        let usage = || {
            Error::request("`getopt` takes a name, a default and a line of help, all constants")
                .hint(r#"write `getopt("verbose")` or `getopt("depth", 5, "How deep to go")`"#)
        };
        let text = |expr: &Expr| match &expr.kind {
            ExprKind::String(bytes) => Ok(String::from_utf8_lossy(bytes).into_owned()),
            _ => Err(usage()),
        };
        let (name, default, help) = match arguments {
            [name] => (text(name)?, &ExprKind::Bool(false), String::new()),
            [name, default] => (text(name)?, &default.kind, String::new()),
            [name, default, help] => (text(name)?, &default.kind, format!(": {}", text(help)?)),
            _ => return Err(usage()),
        };
        let form = match default {
            ExprKind::Bool(_) => "",
            ExprKind::Integer { .. } | ExprKind::Unary(Unary::Negate, _) => "=NUMBER",
            ExprKind::String(_) => "=TEXT",
            _ => return Err(usage()),
        };
        let line = self.known.entry(name.clone()).or_default();
        if line.is_empty() || !help.is_empty() {
            *line = format!("--{name}{form}{help}");
        }
        let Some((_, given)) = self.given.named.iter().rfind(|(given, _)| *given == name) else {
            return Ok(default.clone());
        };
        let value = match (default, given.as_deref()) {
            (ExprKind::Bool(_), text) => text.map_or(Some(true), truth_of).map(ExprKind::Bool),
            (_, None) => None,
            (ExprKind::String(_), Some(text)) => Some(ExprKind::String(text.into())),
            (_, Some(text)) => number(text, mark),
        };
        value.ok_or_else(|| {
            let message = match given {
                Some(text) => format!("`--{name}` can't be `{}`", excerpt(text)),
                None => format!("`--{name}` needs a value"),
            };
            Error::request(message).hint(format!("write `--{name}{form}`"))
        })
    }

    /// The lines of help. A named parameter that no `getopt` has asked for is refused.
    pub(super) fn finish(self) -> Result<Vec<String>> {
        let mut names = self.given.named.iter().map(|(name, _)| name);
        let Some(name) = names.find(|name| !self.known.contains_key(*name)) else {
            return Ok(self.known.into_values().collect());
        };
        let error = Error::request(format!("the script has no parameter `--{}`", excerpt(name)));
        if self.known.is_empty() {
            return Err(error.hint("it calls no `getopt`; bprobe's own options go before `--`"));
        }
        Err(self.known.values().fold(error, |error, line| error.hint(format!("it has {line}"))))
    }
}

fn number(text: &str, mark: &Mark) -> Option<ExprKind> {
    let digits = text.strip_prefix('-').unwrap_or(text);
    let value =
        script_integer(digits).filter(|_| digits.starts_with(|c: char| c.is_ascii_digit()))?;
    let kind = ExprKind::long(value);
    if digits.len() == text.len() {
        return Some(kind);
    }
    Some(ExprKind::Unary(Unary::Negate, Box::new(Expr { kind, mark: mark.clone() })))
}
