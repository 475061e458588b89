//! From a probe point to its sites: the places in the binaries that it names.

mod address;
mod body;
mod callers;
mod code_spot;
mod copies_of_files;
mod entrances;
mod exits;
mod file_view;
mod function;
mod go_paths;
mod hoisted_marks;
mod ifunc;
mod inlined_calls;
mod invocation;
mod landings;
mod line;
mod line_ranges;
mod loader;
mod merged;
mod parts;
mod placement;
mod process;
pub mod remapping;
mod returns;
mod source;
mod source_version;
mod statics;
mod syscalls;
mod tail_calls;
mod target;
mod vdso;
mod watched;

use probe_host::notice::NoticeSink;
use std::collections::BTreeSet;
use std::rc::Rc;

pub(crate) use body::{Body, has_no_frame};
pub use callers::ReturnAddress;
pub(crate) use callers::only_return_addresses;
pub(crate) use code_spot::Route;
pub use code_spot::{CodeSpot, user_code};
pub(crate) use entrances::EntranceMap;
pub use exits::Return;
pub(crate) use exits::{Exits, Lead, TailCall};
pub use file_view::FoundFile;
pub use function::{Copy, find_copies, functions_matching};
pub use go_paths::file_or_go_function;
pub(crate) use inlined_calls::{InlinedCall, inlined_calls};
pub(crate) use landings::landings;
pub(crate) use line::statement_sites;
pub use line::{Statement, statements_of_file, statements_of_function};
pub(crate) use placement::Placement;
pub use placement::hazard_at;
use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::elf::Marker;
use probe_common::plan::{PerfCounter, Trigger};
use probe_common::site_info::{Moved, SiteInfo, SiteKind};
use probe_host::error::{Error, Result};
use probe_host::sys::tracefs_format::EventField;
pub use process::Process;
pub use returns::ReturnProbes;
pub(crate) use source::SourceLines;
pub use source::read_source;
pub use statics::{Statics, full_name};
pub use syscalls::Syscall;
pub use target::{Target, TargetOptions, Targets};
pub use watched::{Watched, watchable_variables};
pub(crate) use watched::{WatchedAddress, start_of_code};

use self::parts::Purpose;
use crate::lang::counters;
use crate::lang::point::{CodePlace, Modifier, Point, Within};

/// One site of a point, before it has a handler.
#[derive(Clone)]
pub struct Spot {
    /// The point as typed; for a glob, the name that it matched.
    pub probe: String,
    /// Where the point takes several overloads or lines, the point that names this one alone.
    pub label: Option<String>,
    pub kind: SiteKind,
    pub source: Source,
    /// For a return, the function's entry.
    pub code: Option<CodeSpot>,
}

/// What makes a site fire.
#[derive(Clone)]
pub enum Source {
    Instruction,
    /// A return, seen by probes on these exits. With `None`, the kernel's return probe catches it.
    Return(Option<Exits>),
    Marker(Rc<Marker>),
    Tracepoint {
        group: String,
        name: String,
        fields: Rc<[EventField]>,
        /// Its `print fmt`.
        print: Rc<str>,
    },
    /// At its end if the spot is a return, and else at its start.
    Syscall(Rc<Syscall>),
    Watch(Rc<Watched>),
    /// One that needs nothing from a binary: a timer, a counter, an interval, `begin`, `end` or a raw tracepoint.
    Trigger(Trigger),
}

/// Whether a function's inlined copies count.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Inlines {
    /// They count if the point is a name, but not if it is a glob.
    #[default]
    Default,
    Always,
    Never,
}

/// `text` is only for show: it names the sites, and errors quote it.
pub(crate) fn resolve_point(
    point: Point,
    text: &str,
    target: &Target<'_>,
    inlines: Inlines,
) -> Result<Vec<Spot>> {
    let whole = |error: Error| error.at(0..text.len()).within(text);
    match point {
        Point::Code { place, modifier } => {
            let place = file_or_go_function(place, target);
            resolve_code(text, &place, modifier, target, inlines)
                .map_err(|error| whole(as_system_call(error, &place, target)))
        }
        Point::Profile { hertz } => {
            let timer = Trigger::Timer { period_ns: 1_000_000_000 / u64::from(hertz.max(1)) };
            Ok(vec![Spot::of_trigger(text.to_owned(), SiteKind::Timer, timer)])
        }
        Point::Syscall(pattern) => syscalls::resolve(&pattern).map_err(whole),
        Point::Counter(counter) => Ok(vec![Spot::of_counter(text.to_owned(), counter)]),
        // Its expression takes a lowerer, so `points::resolve_point` sees to it.
        Point::Watch(_) => Err(whole(Error::request("a watchpoint can't be used here"))),
        Point::Static { kind: None, provider, name } if name == "*" => {
            line_ranges::provider_or_function(text, &provider, target, inlines).map_err(whole)
        }
        Point::Static { kind, provider, name } => {
            statics::resolve(text, kind, &provider, &name, target).map_err(whole)
        }
    }
}

/// Adds a hint if the missing function is a system call. The kernel's function for one has a
/// prefix, and takes its arguments in a `struct pt_regs`.
fn as_system_call(error: Error, place: &CodePlace, target: &Target<'_>) -> Error {
    let CodePlace::Function(function, Within::Entry) = place else { return error };
    let call = function.name.trim_start_matches("sys_");
    let symbol = target.main().arch().syscall_function(call);
    if !target.is_default || target.main().symbols().named(&symbol).is_empty() {
        return error;
    }
    error.hint(format!(
        "for the system call with its arguments, probe `syscall:{call}`; its function is `{symbol}`"
    ))
}

fn resolve_code(
    text: &str,
    place: &CodePlace,
    modifier: Option<Modifier>,
    target: &Target<'_>,
    inlines: Inlines,
) -> Result<Vec<Spot>> {
    let notices = target.all.notices;
    let spot = |probe: &str, kind, code| Spot {
        probe: probe.to_owned(),
        label: None,
        kind,
        source: Source::Instruction,
        code: Some(code),
    };
    let spots = |kind, codes: Vec<_>| codes.into_iter().map(|it| spot(text, kind, it)).collect();
    let mut found: Vec<Spot> = match place {
        CodePlace::Address(address) => {
            spots(SiteKind::Address, vec![address::resolve(target.main(), *address)?])
        }
        CodePlace::FileLine { file, line } => {
            spots(SiteKind::Line, line::in_file(target, file, *line)?)
        }
        CodePlace::FileLines { file, lines } => {
            spots(SiteKind::Line, line_ranges::in_file(target, file, lines)?)
        }
        CodePlace::FilePattern { file, pattern } => {
            let statements = statements_of_file(target, file, |_| true)?;
            spots(SiteKind::Line, line::matching(target, statements, pattern)?)
        }
        CodePlace::Function(name, within) => {
            let has_lines =
                matches!(within, Within::Line(_) | Within::Lines(_) | Within::Pattern(_));
            let purpose = match (within, modifier) {
                (Within::Entry, None) => Purpose::Entry,
                (Within::Entry, Some(Modifier::Return)) => Purpose::Return,
                _ => Purpose::Position,
            };
            let mut copies = match purpose {
                Purpose::Position => find_copies(target, name, inlines)?,
                _ => function::find_entries(target, name, inlines)?,
            };
            if !has_lines && !copies.iter().any(|copy| copy.is_named_exactly) {
                parts::count_once(&mut copies, purpose, inlines, notices);
            }
            if purpose == Purpose::Return {
                function::warn_of_early_return(&copies, name, notices);
            }
            let mut found: Vec<Spot> = match within {
                Within::Entry => {
                    let entry = |copy: &Copy| {
                        let probe = if name.is_glob { &copy.name } else { text };
                        spot(probe, SiteKind::Entry, copy.entry())
                    };
                    copies.iter().map(entry).collect()
                }
                Within::Offset(offset) => {
                    spots(SiteKind::Address, address::in_function(&copies, *offset)?)
                }
                Within::Line(lines) => {
                    spots(SiteKind::Line, line::in_function(target, &copies, *lines)?)
                }
                Within::Lines(lines) => {
                    spots(SiteKind::Line, line_ranges::in_function(target, &copies, lines)?)
                }
                Within::Pattern(pattern) => {
                    let statements = statements_of_function(&copies)?;
                    spots(SiteKind::Line, line::matching(target, statements, pattern)?)
                }
            };
            function::label_overloads(&mut found, &name.name);
            found
        }
    };
    if matches!(place, CodePlace::FileLines { .. } | CodePlace::Function(_, Within::Lines(_))) {
        line_ranges::label(&mut found);
    }
    match modifier {
        Some(Modifier::Next) => {
            found = spots(
                SiteKind::Line,
                line::next(target, found.iter().filter_map(|spot| spot.code.as_ref()))?,
            )
        }
        Some(Modifier::Return) => return returns::of_entries(text, found, target),
        None => {}
    }
    if inlines == Inlines::Never {
        found.retain(|spot| spot.code.as_ref().is_none_or(|code| !code.is_inlined()));
        if found.is_empty() {
            return Err(Error::request("this place exists only in inlined copies")
                .hint("leave out --no-inlines"));
        }
    }
    let lines = found.iter_mut().filter(|spot| spot.kind == SiteKind::Line);
    lines
        .filter_map(|spot| spot.code.as_mut())
        .for_each(|code| function::warn_of_folded_line(code, notices));
    warn_of_optimized_go(&found, notices);
    Ok(found)
}

/// Go's optimiser marks spills and jumps as statements, and names values after the wrong variable.
/// Nothing else in the binary tells which marks and names are true.
fn warn_of_optimized_go(spots: &[Spot], notices: NoticeSink) {
    let lines = spots.iter().filter(|spot| spot.kind == SiteKind::Line);
    if lines.filter_map(|spot| spot.code.as_ref()?.scope).any(|it| it.unit().is_optimized_go) {
        notices.warn(
            "Go's debug info for the lines of optimized code is inexact, so a line's count and its \
             variables can be wrong. Probe the entry or the return, or build with -gcflags='all=-N -l'",
        );
    }
}

impl Spot {
    pub(crate) fn of_trigger(probe: String, kind: SiteKind, trigger: Trigger) -> Self {
        Self { probe, label: None, kind, source: Source::Trigger(trigger), code: None }
    }

    /// A clock runs as a timer, whose books count the ticks that the kernel leaves out.
    pub(crate) fn of_counter(probe: String, counter: PerfCounter) -> Self {
        let trigger = match counters::is_clock(counter) {
            true => Trigger::Timer { period_ns: counter.period },
            false => Trigger::Counter(counter),
        };
        Self::of_trigger(probe, SiteKind::Counter, trigger)
    }

    /// The raw tracepoint that serves in this tracepoint's place, if the run reads its arguments.
    pub(crate) fn raw_twin(&self, targets: &Targets) -> Option<Self> {
        let Source::Tracepoint { name, .. } = &self.source else { return None };
        let trigger = Trigger::RawTracepoint { name: name.clone() };
        targets
            .wants_arguments_of(name)
            .then(|| Self::of_trigger(self.probe.clone(), self.kind, trigger))
    }

    pub fn watched(&self) -> Option<&Watched> {
        if let Source::Watch(watched) = &self.source { Some(watched) } else { None }
    }

    /// The file that has its code, or the object that it watches.
    pub fn binary(&self) -> Option<&'static Binary> {
        self.code.as_ref().map(|code| code.binary).or_else(|| Some(self.watched()?.binary))
    }

    /// Whether its hits can be in the kernel's code as well as in a program's.
    pub(crate) fn fires_on_both_sides(&self) -> bool {
        matches!(self.kind, SiteKind::Timer | SiteKind::Counter)
            || self.watched().is_some_and(|watched| watched.binary.is_user())
    }

    /// The entry of the function whose return this is.
    pub(crate) fn entry(&self) -> Self {
        Self { kind: SiteKind::Entry, source: Source::Instruction, ..self.clone() }
    }

    /// One that the user doesn't see, for lowering values at a place in code.
    pub(crate) fn hidden(kind: SiteKind, code: CodeSpot) -> Self {
        let source =
            if kind == SiteKind::Return { Source::Return(None) } else { Source::Instruction };
        Self { probe: String::new(), label: None, kind, source, code: Some(code) }
    }

    pub fn is_in_user_space(&self) -> bool {
        self.code.as_ref().is_some_and(|code| code.binary.is_user())
    }

    /// Where the probes of a program's instruction stand, if not on it, and why.
    fn moved(&self, code: &CodeSpot) -> Option<Moved> {
        let is_by_kernel = matches!(self.source, Source::Return(None));
        let hazard = hazard_at(code.binary, code.address()).filter(|_| !is_by_kernel)?;
        let probes = Placement::of(code.binary, code.address()).ok()?.probes;
        let to = probes.iter().map(|probe| format!("{:#x}", probe.address)).collect();
        Some(Moved { to, reason: hazard.to_string() })
    }

    /// How it is shown, without its id and values.
    pub fn info(&self) -> SiteInfo {
        let (probe, label) = (self.probe.clone(), self.label.clone());
        let info = SiteInfo { probe, label, kind: self.kind, ..SiteInfo::default() };
        if let Some(watched) = self.watched() {
            return watched.describe(info);
        }
        if let Source::Syscall(call) = &self.source {
            let function =
                format!("{}{}", call.name, if call.id.is_compat { " (32-bit)" } else { "" });
            return SiteInfo { module: Some("vmlinux".into()), function: Some(function), ..info };
        }
        let Some(code) = &self.code else {
            return SiteInfo {
                module: (self.kind == SiteKind::Tracepoint).then(|| "vmlinux".into()),
                ..info
            };
        };
        let outer =
            code.scope.filter(|_| code.is_inlined()).and_then(|scope| scope.function().name());
        SiteInfo {
            module: Some(code.binary.name.clone()),
            build_id: code.binary.build_id().map(hex::encode),
            function: code.function_name(),
            inlined_in: outer.map(String::from),
            symbol: code.symbol.map(|symbol| symbol.name.to_owned()),
            offset: code.symbol.map(|symbol| code.address().wrapping_sub(symbol.address)),
            address: code.binary.shown_address(code.address()),
            file: code.file.map(String::from),
            line: code.line,
            moved: self.moved(code),
            ..info
        }
    }
}

/// The first few names, for a note.
fn listed(names: &BTreeSet<String>) -> String {
    const MOST_NAMES: usize = 4;
    let mut shown = Vec::from_iter(names.iter().take(MOST_NAMES).map(|it| format!("`{it}`")));
    shown.extend((names.len() > MOST_NAMES).then(|| format!("{} more", names.len() - MOST_NAMES)));
    shown.join(", ")
}
