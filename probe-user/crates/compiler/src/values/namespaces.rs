//! Which of several namesakes a name means, by the namespaces and classes around the site, or by
//! the file that the user names.

use std::collections::BTreeSet;

use probe_binary::debuginfo::dwarf::{Die, Global, Scope, Variable, is_same_file};
use probe_binary::debuginfo::names::{demangle, is_name_of, short_name};
use probe_host::error::{Error, Result};

use super::variables::Visible;
use super::{Lowerer, Operand};
use crate::places::CodeSpot;

/// A declaration outside functions. An enumerator's entry is that of its enumeration.
pub(super) type Declared = (Global, Die);

/// The namespaces and classes around a site; by default, none.
#[derive(Default)]
pub(super) struct Enclosing {
    containers: Vec<&'static str>,
    /// Only its symbol tells the namespace of a lambda, or of a local class's method.
    function: String,
}

impl Lowerer<'_> {
    /// `NAME@FILE`: the global or static variable that this file of the site's binary defines.
    pub(super) fn variable_of_file(&mut self, name: &str, file: &str) -> Result<Operand> {
        let (binary, short) = (self.code().map(|code| code.binary), short_name(name));
        let dwarf = binary.and_then(|binary| binary.dwarf());
        let (here, others): (Vec<Die>, Vec<Die>) = (dwarf.into_iter())
            .flat_map(|dwarf| dwarf.globals(Global::Variable, &short))
            .filter(Die::has_location)
            .partition(|die| die.declared_file().is_some_and(|own| is_same_file(own, file)));
        let nearest =
            self.enclosing().nearest(name, here.into_iter().map(|die| (Global::Variable, die)));
        refuse_tie(name, &nearest)?;
        match &nearest[..] {
            [(_, die), rest @ ..] if rest.is_empty() || die.is_external() => {
                let own_name = die.name().unwrap_or_default();
                let variable = Variable {
                    name: own_name,
                    die: die.clone(),
                    is_parameter: false,
                    is_result: false,
                };
                self.read(&Visible {
                    name: name.into(),
                    ty: die.type_of(),
                    parameter: None,
                    is_static: true,
                    variable: Some(variable),
                })
            }
            [] => {
                let mut error =
                    Error::request(format!("no file `{file}` defines a variable `{name}`"));
                let files: BTreeSet<&str> = others.iter().filter_map(Die::declared_file).collect();
                if !files.is_empty() {
                    let files = Vec::from_iter(files.into_iter().take(4)).join(", ");
                    error = error.hint(format!("there is one in {files}"));
                }
                Err(binary.into_iter().fold(error, |error, it| it.explain_missing_dwarf(error)))
            }
            several => {
                let message = format!("{} units have a `{name}` from `{file}`", several.len());
                Err(Error::request(message)
                    .hint("give more of the path, or probe a place in the unit that you mean"))
            }
        }
    }
}

impl Enclosing {
    pub(super) fn of(code: Option<&CodeSpot>) -> Self {
        let Some(code) = code else { return Self::default() };
        let function = code.scope.map(Scope::instance).and_then(Scope::die);
        let own_symbol = code.symbol.filter(|_| !code.is_inlined()).map(|symbol| symbol.stem());
        let mangled = function.as_ref().and_then(Die::linkage_name).or(own_symbol);
        Self {
            containers: function.map(|die| die.containers()).unwrap_or_default(),
            function: mangled.map(demangle).unwrap_or_default().into(),
        }
    }

    /// Those that answer to the name in the innermost scope that has any. If no scope around
    /// the site has, all that answer to it: a `using` may have brought them in.
    pub(super) fn nearest(
        &self,
        name: &str,
        all: impl IntoIterator<Item = Declared>,
    ) -> Vec<Declared> {
        let ranked: Vec<_> = all
            .into_iter()
            .filter_map(|declared| Some((self.rank(name, &declared)?, declared)))
            .collect();
        let best = ranked.iter().map(|(rank, _)| *rank).max();
        ranked.into_iter().filter(|(rank, _)| Some(*rank) == best).map(|(_, found)| found).collect()
    }

    /// The first of the nearest, unless they are different things.
    pub(super) fn choose(
        &self,
        name: &str,
        all: impl IntoIterator<Item = Declared>,
    ) -> Result<Option<Declared>> {
        let nearest = self.nearest(name, all);
        refuse_tie(name, &nearest)?;
        Ok(nearest.into_iter().next())
    }

    /// Higher for a scope further in, 0 for one that isn't around the site, none if the name doesn't fit.
    fn rank(&self, name: &str, declared: &Declared) -> Option<usize> {
        let fits = |path: &Vec<&str>| {
            !name.contains("::") || is_name_of(name, &spell(path, name, declared))
        };
        let rank = |path: Vec<&str>| {
            let unspoken = &path[..path.len().saturating_sub(name.matches("::").count())];
            let is_around = self.containers.starts_with(unspoken)
                || self.function.starts_with(&format!("{}::", unspoken.join("::")));
            if is_around { unspoken.len() + 1 } else { 0 }
        };
        paths(declared).into_iter().filter(fits).map(rank).max()
    }
}

/// Refuses namesakes that are in different namespaces or classes.
pub(super) fn refuse_tie(name: &str, nearest: &[Declared]) -> Result<()> {
    let spelled = |declared| Some(format!("`{}`", spell(paths(declared).first()?, name, declared)));
    let names: std::collections::BTreeSet<String> = nearest.iter().filter_map(spelled).collect();
    if names.len() < 2 {
        return Ok(());
    }
    let some: Vec<String> = names.into_iter().take(4).collect();
    Err(Error::request(format!("`{name}` is ambiguous here"))
        .hint(format!("write {}", some.join(" or "))))
}

/// The ways to qualify it, shortest first.
fn paths((kind, die): &Declared) -> Vec<Vec<&'static str>> {
    let containers = die.containers();
    let Some(enumeration) = die.name().filter(|_| *kind == Global::Enumerator) else {
        return vec![containers];
    };
    let within = [&containers[..], &[enumeration]].concat();
    if die.is_enum_class() { vec![within] } else { vec![containers, within] }
}

fn spell(path: &[&str], name: &str, (kind, die): &Declared) -> String {
    let own =
        die.name().filter(|_| *kind != Global::Enumerator).map_or(short_name(name), Into::into);
    [path, &[&own]].concat().join("::")
}
