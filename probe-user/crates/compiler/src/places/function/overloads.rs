//! C++ overloads: choosing one by its signature, and labelling each where a name takes several.

use probe_binary::debuginfo::dwarf::{Die, Language, Scope};
use probe_binary::debuginfo::names::cxx::Signature;
use probe_binary::debuginfo::symbols::Symbol;
use rustc_hash::FxHashMap;

use super::{Copy, variants};
use crate::places::Spot;

fn cxx_function(scope: Option<Scope>) -> Option<Die> {
    scope.filter(|it| it.source_unit().language == Language::Cpp)?.instance().die()
}

/// `symbol` is that of the function itself, and not of one that it is inlined in.
fn signature(scope: Option<Scope>, symbol: Option<Symbol>) -> Option<Signature> {
    let die = cxx_function(scope);
    let of_symbol = symbol.and_then(|symbol| match variants::method_of_thunk(symbol.name) {
        Some(method) => Signature::of_symbol(&format!("_Z{method}")),
        None => Signature::of_symbol(symbol.name),
    });
    of_symbol
        .or_else(|| Signature::of_symbol(die.as_ref()?.linkage_name()?))
        .or_else(|| of_coroutine_frame(scope?))
        .or_else(|| die?.signature(false))
}

/// The body of a coroutine of gcc takes only its frame, whose type has the coroutine's symbol in its name.
fn of_coroutine_frame(scope: Scope) -> Option<Signature> {
    let [(_, frame)] = &scope.prototype().parameters[..] else { return None };
    let name = frame.to_string();
    let (start, _) = name.split_once(".Frame")?;
    Signature::of_symbol(&start[start.rfind("_Z")?..])
}

impl Copy {
    pub(super) fn signature(&self) -> Option<Signature> {
        signature(self.scope, self.symbol)
    }
}

/// The copies that the signature fits. Among the overloads of one name, the closest fit wins, so
/// `size()` is the `const` method only if there is no other.
pub(super) fn with_signature(copies: Vec<Copy>, written: &str) -> Vec<Copy> {
    let written = Signature::parse(written);
    let fit = |copy: Copy| {
        let with_typedefs = cxx_function(copy.scope).and_then(|die| die.signature(true));
        let spellings = Vec::from_iter([copy.signature()?].into_iter().chain(with_typedefs));
        Some((written.fit(&spellings)?, copy))
    };
    let fitting = Vec::from_iter(copies.into_iter().filter_map(fit));
    let mut best = FxHashMap::<String, u8>::default();
    for (fit, copy) in &fitting {
        best.entry(copy.name.clone()).and_modify(|it| *it = *fit.max(it)).or_insert(*fit);
    }
    let is_best = |(fit, copy): &(u8, Copy)| best[&copy.name] == *fit;
    fitting.into_iter().filter(is_best).map(|(_, copy)| copy).collect()
}

/// Where the spots of one `probe` are in several overloads of a function, gives each the label
/// that names its own alone. `name` is the point's function, as it was written.
pub(in crate::places) fn label(spots: &mut [Spot], name: &str) {
    let mut groups = FxHashMap::<String, Vec<&mut Spot>>::default();
    for spot in spots.iter_mut().filter(|spot| spot.is_in_user_space()) {
        groups.entry(spot.probe.clone()).or_default().push(spot);
    }
    for (probe, group) in groups.into_iter().filter(|(_, group)| group.len() > 1) {
        let describe = |spot: &&mut Spot| {
            let code = spot.code.as_ref()?;
            let signature = signature(code.scope, code.symbol.filter(|_| !code.is_inlined()))?;
            Some((code.function_name()?, signature))
        };
        let described = Vec::from_iter(group.iter().map(describe));
        let mut first = FxHashMap::default();
        let mut known = described.iter().flatten();
        if known.all(|(function, own)| *first.entry(function).or_insert(own) == own) {
            continue;
        }
        // A glob's spot has the name that was matched, with nothing after it.
        let (head, tail) =
            probe.split_at(probe.find(name).map_or(probe.len(), |at| at + name.len()));
        let head = without_signature(head);
        for (spot, described) in group.into_iter().zip(&described) {
            spot.label = described.as_ref().map(|(_, own)| format!("{head}{own}{tail}"));
        }
    }
}

pub(super) fn without_signature(written: &str) -> &str {
    probe_binary::debuginfo::names::cxx::split_signature(written).map_or(written, |(name, _)| name)
}
