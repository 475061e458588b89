//! Which of several namesakes a name means, by the namespaces and classes around the site.

use crate::debuginfo::dwarf::{Die, Global, Scope};
use crate::debuginfo::names::{demangle, is_name_of, short_name};
use crate::error::{Error, Result};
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
