//! Finding every copy of a function: by DWARF, by symbol, inlined or cloned.

mod folding;
mod futures;
mod go;
mod lambdas;
mod lookup;
mod near_misses;
mod overloads;
mod variants;

use std::borrow::Cow;
use std::collections::BTreeSet;

pub(super) use folding::warn_of_folded_line;
pub(super) use futures::warn_of_early_return;
pub(super) use go::past_stack_check;
pub(super) use overloads::label as label_overloads;
use probe_binary::arch::Instruction;
use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::dwarf::{Dwarf, Position, Scope, Variable, View, is_same_file};
use probe_binary::debuginfo::names::cxx::split_signature;
use probe_binary::debuginfo::names::{demangle, goes_by, is_name_of, rust, short_name};
use probe_binary::debuginfo::symbols::{Symbol, SymbolKind};
use probe_binary::types::Kind;
use probe_host::error::{Error, Result};
use rustc_hash::FxHashSet;
pub(super) use variants::mere_wrappers;

use super::{CodeSpot, Inlines, Route, Target, ifunc, vdso};
use crate::lang::glob::Glob;
use crate::lang::point::FunctionName;

#[derive(Clone)]
pub struct Copy {
    pub binary: &'static Binary,
    pub name: String,
    pub address: u64,
    pub scope: Option<Scope>,
    /// For an out-of-line copy.
    pub symbol: Option<Symbol>,
    /// The user asked for this very clone or part.
    pub(crate) is_named_exactly: bool,
    pub(crate) route: Route,
}

pub fn find_copies(
    target: &Target<'_>,
    wanted: &FunctionName,
    inlines: Inlines,
) -> Result<Vec<Copy>> {
    find(target, wanted, inlines, ifunc::implementations)
}

/// The same for a probe on the entry or the return, which can also stand in a caller.
/// Each call of the source passes one of these copies.
pub(super) fn find_entries(
    target: &Target<'_>,
    wanted: &FunctionName,
    inlines: Inlines,
) -> Result<Vec<Copy>> {
    let mut copies = find(target, wanted, inlines, |copy| {
        vdso::entries_in_callers(&copy, target.all).unwrap_or_else(|| ifunc::implementations(copy))
    })?;
    if copies.iter().any(|copy| copy.is_named_exactly) {
        return Ok(copies);
    }
    variants::count_once(&mut copies);
    if copies.is_empty() {
        let error = format!("no code is left of the calls of the coroutine `{}`", wanted.name);
        return Err(Error::request(error).hint("probe a line of its body"));
    }
    let name = overloads::without_signature(&wanted.name);
    let glob = Glob::new(name);
    let is_wanted = |twin: &str, found: &str| match wanted.is_glob {
        true => glob.matches(twin),
        false => found != name && is_name_of(name, twin),
    };
    let count = copies.len();
    let copies = folding::tell_apart(copies, target.all.notices, is_wanted);
    // The linker may have folded other overloads with the one that is wanted.
    Ok(match split_signature(&wanted.name).filter(|_| copies.len() > count) {
        Some((_, signature)) => overloads::with_signature(copies, signature),
        None => copies,
    })
}

fn find(
    target: &Target<'_>,
    wanted: &FunctionName,
    inlines: Inlines,
    resolve_ifunc: impl Fn(Copy) -> Vec<Copy>,
) -> Result<Vec<Copy>> {
    let name = wanted.name.as_str();
    let with_inlines = !wanted.is_glob || inlines == Inlines::Always;
    let narrowed = || {
        let qualifier = wanted.qualifier.as_deref().filter(|_| !with_inlines)?;
        let copies = search(target, wanted, |binary, glob| by_glob_near(binary, glob, qualifier));
        qualify(copies, name, qualifier).ok()
    };
    // An error lists the versions and the files that there are, which takes all the copies.
    let among_all = || {
        let copies = search(target, wanted, |binary, glob| by_glob(binary, glob, with_inlines));
        if copies.is_empty() {
            let verb = if wanted.is_glob { "matches" } else { "is called" };
            let error =
                Error::request(format!("no function in {} {verb} `{name}`", target.describe()));
            return Err(target.explain_miss(near_misses::advise(error, target.main(), name)));
        }
        match &wanted.qualifier {
            Some(qualifier) => qualify(copies, name, qualifier),
            None => Ok(copies),
        }
    };
    let mut copies = narrowed().map_or_else(among_all, Ok)?;
    if inlines == Inlines::Never && copies.iter().any(|copy| !copy.is_inlined()) {
        copies.retain(|copy| !copy.is_inlined());
    }
    let mut seen = FxHashSet::default();
    let mut copies: Vec<Copy> = copies.into_iter().flat_map(resolve_ifunc).collect();
    copies.retain(|copy| {
        let inlined =
            copy.scope.filter(|_| copy.is_inlined()).and_then(Scope::die).map(|die| die.id());
        // Without the right to see the kernel's addresses, all are 0.
        seen.insert((
            std::ptr::from_ref(copy.binary),
            copy.address,
            inlined,
            (copy.address == 0).then(|| copy.name.clone()),
        ))
    });
    if copies.is_empty() {
        return Err(Error::request(format!(
            "`{name}` is an IFUNC, and the functions that it picks from can't be found"
        ))
        .hint("probe one of them by its own name"));
    }
    Ok(copies)
}

/// The copies with the wanted name and signature, in all of the target's binaries.
fn search(
    target: &Target<'_>,
    wanted: &FunctionName,
    by_glob: impl Fn(&'static Binary, &Glob) -> Vec<Copy>,
) -> Vec<Copy> {
    let name = wanted.name.as_str();
    let in_binary = |binary| {
        let matching = |pattern| by_glob(binary, &Glob::new(pattern));
        match (wanted.is_glob, split_signature(name)) {
            (false, _) => lookup::named(binary, name),
            (true, None) => matching(name),
            (true, Some((pattern, own))) => overloads::with_signature(matching(pattern), own),
        }
    };
    target.binaries().into_iter().flat_map(in_binary).collect()
}

/// The source names of the functions that match, each once.
pub fn functions_matching(
    binary: &'static Binary,
    glob: &Glob,
    with_inlines: bool,
) -> BTreeSet<String> {
    let out_of_line = symbols_matching(binary, glob, |_| true).map(|(name, _)| name);
    let in_dwarf = binary
        .dwarf()
        .filter(|_| with_inlines)
        .into_iter()
        .flat_map(|dwarf| dwarf.function_names());
    out_of_line.chain(in_dwarf.filter(|name| glob.matches(name)).map(String::from)).collect()
}

fn by_names(binary: &'static Binary, names: &BTreeSet<String>) -> Vec<Copy> {
    let is_wanted = |full: &str| {
        names.contains(&format!("::{full}")) || goes_by(full, |name| names.contains(name))
    };
    let own_symbols = names.iter().flat_map(|name| by_symbol(binary, name)).collect();
    let short_names = names.iter().map(|name| short_name(name)).collect();
    let spelled = names.first().filter(|_| names.len() == 1).map(|name| spelled_in_symbol(name));
    by_short_names(binary, own_symbols, &short_names, &spelled.unwrap_or_default(), is_wanted)
}

/// A word of the name that its mangled form holds too, if any.
fn spelled_in_symbol(name: &str) -> String {
    let last_word = rust::segments(name).into_iter().rfind(|part| !rust::is_closure(part));
    let short = short_name(last_word.unwrap_or_default());
    let is_encoded = name.contains("operator") || short.starts_with('{');
    if is_encoded { String::new() } else { short.trim_start_matches('~').to_owned() }
}

/// Adds the copies whose full names are wanted. It looks at each symbol and function once, however
/// many short names there are. Symbols without `spelled` are ruled out without demangling them.
fn by_short_names(
    binary: &'static Binary,
    mut copies: Vec<Copy>,
    short_names: &BTreeSet<Cow<'_, str>>,
    spelled: &str,
    is_wanted: impl Fn(&str) -> bool,
) -> Vec<Copy> {
    if binary.is_user() {
        // `std::string` and the streams have abbreviations, which stand for their constructors too.
        let is_abbreviated = |name: &str| name.starts_with("_ZNS") && !name.starts_with("_ZNSt");
        let may_match = |Symbol { name, .. }: &Symbol| {
            name.starts_with('_') && (name.contains(spelled) || is_abbreviated(name))
        };
        let symbols = binary.symbols().iter().filter(may_match).filter(is_entry);
        copies.extend(symbols.filter_map(|symbol| {
            let full = Some(demangle(symbol.stem())).filter(|full| is_wanted(full))?;
            Some(Copy::of_symbol(binary, full.into(), symbol))
        }));
    }
    let out_of_line: FxHashSet<u64> = copies.iter().map(|copy| copy.address).collect();
    let in_dwarf =
        |dwarf: &'static Dwarf| dwarf.functions_with(short_names.iter().map(|name| &**name));
    for function in binary.dwarf().into_iter().flat_map(in_dwarf) {
        copies.extend(function.instances().filter_map(|instance| {
            let die = instance.die().filter(|die| {
                die.name().is_some_and(|own| short_names.contains(&short_name(own)))
            })?;
            let full_name = die.full_name().filter(|full| is_wanted(full))?;
            let address = instance
                .entry()
                .filter(|address| function.contains(*address) && binary.is_code(*address))?;
            let symbol = (instance == function).then(|| binary.function_symbol(address)).flatten();
            let is_new = instance != function || !out_of_line.contains(&address);
            is_new.then(|| Copy::new(binary, full_name.into(), address, Some(instance), symbol))
        }));
    }
    copies.sort_by_key(|copy| (copy.is_inlined(), copy.address));
    copies
}

/// The function of that very symbol, and the compiler's copies of it.
fn by_symbol(binary: &'static Binary, name: &str) -> impl Iterator<Item = Copy> {
    let copy = move |symbol| Copy::of_symbol(binary, name.into(), symbol);
    let exact = binary.symbols().named(name).into_iter();
    let exact = exact.filter(move |symbol| symbol.is_function() && symbol.stem() != name);
    let entries = binary.symbols().with_stem(name).into_iter().filter(is_entry);
    exact
        .map(move |symbol| Copy { is_named_exactly: true, ..copy(symbol) })
        .chain(entries.map(copy))
}

fn is_entry(symbol: &Symbol) -> bool {
    symbol.is_function() && !symbol.is_cold()
}

fn symbols_matching(
    binary: &'static Binary,
    glob: &Glob,
    is_candidate: impl Fn(&Symbol) -> bool,
) -> impl Iterator<Item = (String, Symbol)> {
    // The kernel frees its start-up code, and pads its functions with symbols of their own.
    let is_live = move |symbol: &Symbol| {
        let is_freed = || {
            binary.name == "vmlinux"
                && binary
                    .layout()
                    .and_then(|file| file.section_at(symbol.address))
                    .is_some_and(|section| section.name != ".text")
        };
        binary.is_user()
            || !(["__pfx_", "__cfi_"].iter().any(|prefix| symbol.name.starts_with(prefix))
                || is_freed())
    };
    let entries = binary.symbols().iter().filter(is_candidate).filter(is_entry);
    let named = entries.map(|symbol| (demangle(symbol.stem()), symbol));
    named
        .filter(move |(name, symbol)| {
            (glob.matches(name) || glob.matches(symbol.name)) && is_live(symbol)
        })
        .map(|(name, symbol)| (name.into_owned(), symbol))
}

fn by_glob(binary: &'static Binary, glob: &Glob, with_inlines: bool) -> Vec<Copy> {
    if with_inlines {
        let mut copies = by_names(binary, &functions_matching(binary, glob, true));
        copies.sort_by(|a, b| a.name.cmp(&b.name));
        return copies;
    }
    symbols_matching(binary, glob, |_| true)
        .map(|(name, symbol)| Copy::of_symbol(binary, name, symbol))
        .collect()
}

/// The out-of-line copies that may have this version or file. It spares reading the DWARF of the others.
fn by_glob_near(binary: &'static Binary, glob: &Glob, qualifier: &str) -> Vec<Copy> {
    let has_file = binary.dwarf().map(|dwarf| dwarf.code_with_file(qualifier));
    let is_near = |symbol: &Symbol| {
        symbol.version == Some(qualifier)
            || has_file.as_ref().is_some_and(|has| has(symbol.address))
    };
    symbols_matching(binary, glob, is_near)
        .map(|(name, symbol)| Copy::of_symbol(binary, name, symbol))
        .collect()
}

/// Keeps the copies of one symbol version or, if none has it, of one file.
fn qualify(copies: Vec<Copy>, name: &str, qualifier: &str) -> Result<Vec<Copy>> {
    let version = |copy: &Copy| copy.symbol.and_then(|symbol| symbol.version);
    let file = |copy: &Copy| copy.scope.and_then(Scope::die).and_then(|die| die.declared_file());
    let is_version = copies.iter().any(|copy| version(copy) == Some(qualifier));
    let (kept, others): (Vec<_>, Vec<_>) = copies.into_iter().partition(|copy| match is_version {
        true => version(copy) == Some(qualifier),
        false => file(copy).is_some_and(|file| is_same_file(file, qualifier)),
    });
    if !kept.is_empty() {
        return Ok(kept);
    }
    let known: BTreeSet<&str> =
        others.iter().flat_map(|copy| version(copy).into_iter().chain(file(copy))).collect();
    let error = Error::request(format!("no `{name}` has the version or the file `{qualifier}`"));
    Err(match others.first() {
        Some(copy) if known.is_empty() => copy.binary.explain_missing_dwarf(error),
        _ => error.hint(format!(
            "there are: {}",
            known.into_iter().take(8).collect::<Vec<_>>().join(", ")
        )),
    })
}

impl Copy {
    fn new(
        binary: &'static Binary,
        name: String,
        address: u64,
        scope: Option<Scope>,
        symbol: Option<Symbol>,
    ) -> Self {
        Self { binary, name, address, scope, symbol, is_named_exactly: false, route: Route::Direct }
    }

    pub(super) fn of_symbol(binary: &'static Binary, name: String, symbol: Symbol) -> Self {
        let mut functions: Vec<Scope> = binary
            .dwarf()
            .into_iter()
            .flat_map(|dwarf| dwarf.functions_at(symbol.address))
            .collect();
        if functions.len() > 1 {
            functions.sort_by_key(|function| function.name().is_none_or(|own| own != name));
        }
        let scope = functions
            .into_iter()
            .find(|function| function.entry() == Some(symbol.address) || symbol.is_cold());
        Self::new(binary, name, symbol.address, scope, Some(symbol))
    }

    /// A call of it or a jump to it, as a copy of its own. The arguments are in place there.
    pub(super) fn in_caller(&self, binary: &'static Binary, branch: Instruction) -> Self {
        let (address, size) = (branch.address, branch.len.into());
        let symbol =
            self.symbol.map(|own| Symbol { address, size, kind: SymbolKind::Function, ..own });
        Self {
            binary,
            address,
            scope: None,
            symbol,
            route: Route::InCaller(branch),
            ..self.clone()
        }
    }

    pub(crate) fn is_inlined(&self) -> bool {
        self.scope.is_some_and(|scope| scope.inlined_in().is_some())
    }

    pub(super) fn is_resolver(&self) -> bool {
        self.symbol.is_some()
            && self
                .binary
                .symbols()
                .starting_at(self.address)
                .any(|symbol| symbol.kind == SymbolKind::Resolver && symbol.stem() == self.name)
    }

    /// Where to probe its entry.
    pub fn entry(&self) -> CodeSpot {
        let (address, view) = match self.scope {
            Some(scope) if self.is_inlined() => {
                (self.address, scope.entry_view().map_or(View::Last, View::Step))
            }
            _ => (self.past_prologue().unwrap_or(self.address), View::Step(0)),
        };
        let mut spot = CodeSpot::new(self.binary, Position { address, view }, self.scope);
        (spot.file, spot.line) = self.scope.and_then(Scope::declared_at).unzip();
        if !self.is_inlined() {
            spot.symbol = self.symbol.or(spot.symbol);
            spot.route = self.route.clone();
            spot.is_function_start = self.symbol.is_none_or(|symbol| !symbol.is_cold());
        }
        spot
    }

    /// A later instruction that serves better than the first, if one does.
    fn past_prologue(&self) -> Option<u64> {
        if self.binary.is_go_at(self.address) {
            return past_stack_check(self.binary, self.address);
        }
        // Unoptimised code puts its parameters in its frame. For parameters that are not plain
        // words, those slots are more reliable than our model of the calling convention.
        let function = self.scope.filter(|_| self.binary.is_user())?;
        let is_c = function.source_unit().language.is_c_or_cpp();
        let needs_frame = if is_c {
            let prototype = function.prototype();
            let result = &prototype.result;
            let may_take_a_register =
                !result.is_word() && !matches!(result.kind(), Kind::Void | Kind::Float { .. });
            prototype.parameters.iter().any(|(_, ty)| may_take_a_register || !ty.is_word())
                || function.has_own_convention(self.binary)
        } else {
            !function.variables().is_empty()
        };
        let address = needs_frame.then(|| function.prologue_end())??;
        // Optimised code may look the same and store them later. The convention then serves better.
        let is_unfilled = |variable| function.is_unfilled(self.binary, variable, address);
        if is_c && function.variables().iter().any(is_unfilled) {
            return None;
        }
        // By then, optimised code may have given a parameter a new value that it has yet to compute.
        let is_computed = |variable: &Variable, address| {
            variable.die.describe(Some(Position { address, view: View::Last })).is_computed()
        };
        let mut parameters = function.variables().into_iter().filter(|it| it.is_parameter);
        if parameters.any(|it| is_computed(&it, address) && !is_computed(&it, self.address)) {
            return None;
        }
        // It must run once for each call.
        let is_straight = self.binary.instructions(self.address).iter().all(|instruction| {
            instruction
                .jump_target()
                .is_none_or(|target| instruction.address >= address && target > address)
        });
        is_straight.then_some(address)
    }
}
