//! Source lines: where the compiler marked that their statements start.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

use probe_binary::arch::Reach;
use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::dwarf::{Language, LineRow, Position, Scope, Unit, View};
use probe_host::error::{Error, Result};

use super::function::{mere_wrappers, past_stack_check};
use super::hoisted_marks;
use super::merged::MergedLines;
use super::parts::{self, Purpose};
use super::{CodeSpot, Copy, Inlines, Target, Targets, read_source};
use crate::lang::glob::Glob;

/// A mark, which is a row of the line table with `is_stmt` set. It comes with the function or
/// inlined copy whose statement it is.
#[derive(Clone)]
pub struct Statement {
    pub binary: &'static Binary,
    row: &'static LineRow,
    pub(super) owner: Scope,
    pub file: &'static str,
}

/// A function as the source has it: its file and the line of its declaration.
type SourceFunction = (&'static str, u32);

pub(super) fn in_file(target: &Target<'_>, file: &str, line: u32) -> Result<Vec<CodeSpot>> {
    let statements = statements_of_file(target, file, |other| other == line)?;
    if statements.is_empty() {
        return Err(no_code(line, marks_of_file(target, file).map(|(.., row)| row.line), |line| {
            format!("{file}:{line}")
        }));
    }
    Statement::probed_sites(&statements, target)
}

pub(super) fn in_function(
    target: &Target<'_>,
    copies: &[Copy],
    lines: u32,
) -> Result<Vec<CodeSpot>> {
    let statements = statements_of_function(copies)?;
    let distance = Statement::lines_into_function;
    let wanted: Vec<_> =
        statements.iter().filter(|statement| distance(statement) == Some(lines)).cloned().collect();
    match (wanted.is_empty(), copies.first()) {
        (true, _) if lines == 0 => {
            let mut entries = copies.to_vec();
            parts::count_once(&mut entries, Purpose::Entry, Inlines::Default, target.all.notices);
            Ok(entries.iter().map(Copy::entry).collect())
        }
        (true, Some(copy)) => {
            let first = copy.scope.and_then(source_function).map_or(0, |(_, line)| line);
            let spell = |lines: u32| {
                format!("{}:{lines} (line {})", copy.name, first.saturating_add(lines))
            };
            Err(no_code(lines, statements.iter().filter_map(distance), spell))
        }
        _ => Statement::probed_sites(&wanted, target),
    }
}

pub(super) fn matching(
    target: &Target<'_>,
    mut statements: Vec<Statement>,
    pattern: &str,
) -> Result<Vec<CodeSpot>> {
    let squeeze = |text: &str| text.split_whitespace().collect::<String>();
    let glob = Glob::new(&squeeze(pattern));
    let mut sources = BTreeMap::new();
    for file in statements.iter().map(|statement| statement.file).collect::<BTreeSet<_>>() {
        sources.insert(file, read_source(file, &statements, target.all)?);
    }
    statements.retain(|statement| {
        let text =
            sources.get(statement.file).and_then(|lines| lines.get(statement.line() as usize - 1));
        text.is_some_and(|text| glob.matches(&squeeze(text)))
    });
    if statements.is_empty() {
        let error = Error::request(format!("no line with code matches `{pattern}`"));
        return Err(error.hint("the pattern covers the whole line: put `*` at its ends; `bprobe lines` shows the lines"));
    }
    Statement::probed_sites(&statements, target)
}

/// The next line with code after each of these places, in every copy of its function.
pub(super) fn next<'a>(
    target: &Target<'_>,
    spots: impl Iterator<Item = &'a CodeSpot>,
) -> Result<Vec<CodeSpot>> {
    let mut after = BTreeSet::new();
    for spot in spots {
        let no_lines =
            || spot.binary.explain_missing_dwarf(Error::request("%next needs a line table"));
        let scope = spot.scope.ok_or_else(no_lines)?;
        // An entry is at the opening brace, which may be below the declaration.
        let opening = scope
            .rows()
            .find(|row| {
                row.address == spot.address() && spot.is_function_start && !spot.is_inlined()
            })
            .map(|row| row.line);
        after.extend(source_function(scope).zip(spot.line.max(opening)));
    }
    let mut statements = Vec::new();
    for (function, line) in after {
        let mut later = statements_of_file(target, function.0, |other| other > line)?;
        later.retain(|statement| source_function(statement.owner) == Some(function));
        let first = later.iter().map(Statement::line).min();
        statements.extend(later.into_iter().filter(|statement| Some(statement.line()) == first));
    }
    if statements.is_empty() {
        return Err(Error::request("no later line of this function has code")
            .hint("%return fires when the function ends"));
    }
    Statement::probed_sites(&statements, target)
}

fn marks_of_file(
    target: &Target<'_>,
    file: &str,
) -> impl Iterator<Item = (&'static Binary, &'static Unit, &'static LineRow)> {
    let dwarfs = target.binaries().into_iter().filter_map(|binary| Some((binary, binary.dwarf()?)));
    let units = dwarfs.flat_map(move |(binary, dwarf)| {
        dwarf.units_with_file(file).into_iter().map(move |unit| (binary, unit))
    });
    units.flat_map(move |(binary, unit)| {
        unit.statements_in(file).map(move |row| (binary, unit, row))
    })
}

pub(super) fn has_file(target: &Target<'_>, file: &str) -> bool {
    marks_of_file(target, file).next().is_some()
}

pub fn statements_of_file(
    target: &Target<'_>,
    file: &str,
    is_wanted: impl Fn(u32) -> bool,
) -> Result<Vec<Statement>> {
    let mut marks = marks_of_file(target, file).peekable();
    if marks.peek().is_none() {
        let error =
            Error::request(format!("no code in {} comes from a file `{file}`", target.describe()));
        let names = target.main().dwarf().into_iter().flat_map(|dwarf| dwarf.file_names());
        return Err(
            target.explain_miss(error.suggest(file.rsplit('/').next().unwrap_or(file), names))
        );
    }
    let statement = |(binary, unit, row): (&'static Binary, &'static Unit, &'static LineRow)| {
        let function = binary
            .dwarf()?
            .functions_at(row.address)
            .find(|function| std::ptr::eq(function.unit(), unit))?;
        Statement::new(binary, function, row)
    };
    Ok(marks.filter(|(.., row)| is_wanted(row.line)).filter_map(statement).collect())
}

pub fn statements_of_function(copies: &[Copy]) -> Result<Vec<Statement>> {
    let mut statements = Vec::new();
    let mut done = BTreeSet::new();
    for (copy, scope) in copies.iter().filter_map(|copy| Some((copy, copy.scope?))) {
        let Some(source) = source_function(scope)
            .filter(|source| done.insert((&copy.binary.name, scope.function().entry(), *source)))
        else {
            continue;
        };
        statements.extend(Statement::of_source_function(copy.binary, scope, source));
    }
    match copies.first() {
        Some(copy) if done.is_empty() => Err(copy
            .binary
            .explain_missing_dwarf(Error::request(format!("`{}` has no line table", copy.name)))),
        _ => Ok(statements),
    }
}

/// The starts of all lines in the out-of-line function around a place, and in what is inlined there.
/// Those at one address are in the order in which they run. Each says whether it is a later statement
/// of its line, such as the step of a `for` loop.
pub(crate) fn statement_sites(
    code: &CodeSpot,
    is_wanted: impl Fn(&str) -> bool,
    targets: &Targets,
) -> Vec<(CodeSpot, bool)> {
    let Some(function) = code.scope.map(Scope::function) else { return Vec::new() };
    let rows = function
        .rows()
        .filter(|row| row.is_statement && function.unit().file_of(row).is_some_and(&is_wanted));
    let statements =
        Vec::from_iter(rows.filter_map(|row| Statement::new(code.binary, function, row)));
    let mut first = Statement::first_marks(&statements);
    first.sort_by_key(|mark| (mark.row.address, mark.row.view));
    let firsts = BTreeSet::from_iter(first.iter().map(|it| std::ptr::from_ref(it.row)));
    let is_repeat =
        |it: &&Statement| it.is_exact() && !firsts.contains(&std::ptr::from_ref(it.row));
    let repeats = statements.iter().filter(is_repeat).map(|it| (it.spot(), true));
    let mut sites = Vec::from_iter(
        MergedLines::new(targets)
            .sites(&first)
            .into_iter()
            .map(|site| (site, false))
            .chain(repeats),
    );
    sites.sort_by_key(|(site, _)| if let View::Step(view) = site.position.view { view } else { 0 });
    sites
}

fn source_function(scope: Scope) -> Option<SourceFunction> {
    scope.instance().declared_at()
}

fn no_code(wanted: u32, lines: impl Iterator<Item = u32>, spell: impl Fn(u32) -> String) -> Error {
    let lines: BTreeSet<u32> = lines.collect();
    let near: Vec<String> = lines
        .range(..wanted)
        .next_back()
        .into_iter()
        .chain(lines.range(wanted..).find(|line| **line > wanted))
        .map(|line| spell(*line))
        .collect();
    let error = Error::request(format!("no statement starts at {}", spell(wanted)));
    if near.is_empty() {
        error
    } else {
        error.hint(format!("the nearest lines with code: {}", near.join(" and ")))
    }
}

impl Statement {
    pub(super) fn source_checksum(&self) -> Option<[u8; 16]> {
        self.owner.unit().checksum_of(self.row)
    }

    /// The name of its function, and the line of its own file that declares that.
    pub(super) fn declaration(&self) -> Option<(&'static str, u32)> {
        let (_, line) = source_function(self.owner).filter(|(file, _)| *file == self.file)?;
        Some((self.owner.instance().die()?.name()?, line))
    }

    fn new(binary: &'static Binary, function: Scope, row: &'static LineRow) -> Option<Self> {
        let file =
            function.unit().file_of(row).filter(|_| row.line > 0 && binary.is_code(row.address))?;
        let row = hoisted_marks::true_start(binary, function.unit(), row).unwrap_or(row);
        Some(Self { binary, row, owner: owner(function, row, file), file })
    }

    pub fn line(&self) -> u32 {
        self.row.line
    }

    /// The N of `FUNC:N`.
    pub(super) fn lines_into_function(&self) -> Option<u32> {
        self.line().checked_sub(source_function(self.owner)?.1)
    }

    /// The name of its function, and the line of that function's declaration.
    pub fn function(&self) -> Option<(String, u32)> {
        Some((self.owner.name()?.into(), source_function(self.owner)?.1))
    }

    /// Whether a statement really starts here. gcc's optimiser gives such a start a row of its own,
    /// before that of the instruction. Other marks also stand where scheduled code comes back to a line.
    fn is_exact(&self) -> bool {
        let unit = self.owner.unit();
        unit.is_from_gcc && unit.row_at(self.row.address).is_some_and(|last| !last.is_statement)
    }

    pub(super) fn address(&self) -> u64 {
        self.row.address
    }

    /// All the statements of its function or inlined copy, in the line table's order.
    pub(super) fn siblings(&self) -> Vec<Self> {
        let first = source_function(self.owner).map_or(0, |(_, line)| line);
        let all = Self::starting_from(self.binary, self.owner, (self.file, first));
        all.filter(|other| other.owner == self.owner).collect()
    }

    /// The statements of one function of the source, in the out-of-line function around `scope`.
    pub(super) fn of_source_function(
        binary: &'static Binary,
        scope: Scope,
        source: SourceFunction,
    ) -> Vec<Self> {
        let all = Self::starting_from(binary, scope, source);
        all.filter(|statement| source_function(statement.owner) == Some(source)).collect()
    }

    /// The statements of a file from a line on, in the out-of-line function around `scope`.
    fn starting_from(
        binary: &'static Binary,
        scope: Scope,
        (file, line): SourceFunction,
    ) -> impl Iterator<Item = Self> {
        // In C, what follows the next function's declaration belongs to that function.
        let declared = scope.instances_declared_by(file, u32::MAX);
        let next = declared.get(scope.instances_declared_by(file, line).len());
        let is_flat = scope.function().source_unit().language == Language::C;
        let lines = line..next.filter(|_| is_flat).map_or(u32::MAX, |(next, _)| *next);
        let rows = scope.rows().filter(move |row| {
            row.is_statement && lines.contains(&row.line) && scope.unit().file_of(row) == Some(file)
        });
        rows.filter_map(move |row| Self::new(binary, scope.function(), row))
    }

    pub fn sites(statements: &[Self]) -> Vec<CodeSpot> {
        Self::first_marks(statements).into_iter().map(Self::spot).collect()
    }

    /// The same sites, each told apart from the lines that were merged with it.
    pub(super) fn probed_sites(statements: &[Self], target: &Target<'_>) -> Result<Vec<CodeSpot>> {
        let marks = Self::first_marks(statements);
        if marks.is_empty() {
            let error = Error::request("this line has code only where its coroutine is resumed");
            return Err(error.hint("probe a line of the body"));
        }
        Ok(MergedLines::new(target.all).sites(&marks))
    }

    /// Leaves out the marks in the variants of a C++ function that only lead to the one with the line.
    fn outside_wrappers(statements: &[Self]) -> Vec<&Self> {
        let mut lines: BTreeMap<_, Vec<&Self>> = BTreeMap::new();
        for it in statements {
            lines.entry((&it.binary.name, it.file, it.line())).or_default().push(it);
        }
        for marks in lines.values_mut() {
            let owners = marks.iter().map(|mark| mark.owner);
            let wrappers = mere_wrappers(marks[0].binary, owners, marks[0].line());
            marks.retain(|mark| !wrappers.contains(&mark.owner));
        }
        lines.into_values().flatten().collect()
    }

    /// Keeps one mark for each time that a line runs, by dropping those that can only be reached
    /// through another.
    fn first_marks(statements: &[Self]) -> Vec<&Self> {
        let mut groups: BTreeMap<_, Vec<&Self>> = BTreeMap::new();
        for statement in Self::outside_wrappers(statements) {
            let copy = statement.owner.die().map(|die| die.id());
            groups
                .entry((&statement.binary.name, statement.file, statement.line(), copy))
                .or_default()
                .push(statement);
        }
        let (mut sites, mut graphs) = (Vec::new(), BTreeMap::new());
        let mut siblings: BTreeMap<_, OnceCell<_>> = BTreeMap::new();
        for ((binary, file, _, copy), mut marks) in groups {
            marks.sort_by_key(|mark| (mark.row.address, mark.row.view));
            marks.dedup_by_key(|mark| mark.row.address);
            if marks.iter().any(|mark| !mark.is_likely_false()) {
                marks.retain(|mark| !mark.is_likely_false());
            }
            let mut first: Vec<u64> = marks.iter().map(|mark| mark.row.address).collect();
            if let [one, _, ..] = marks[..] {
                let graph = one.owner.function().entry().map(|entry| {
                    let decode = || Reach::of(one.binary.instructions(one.row.address), entry);
                    &*graphs.entry((&one.binary.name, entry)).or_insert_with(decode)
                });
                match graph.filter(|graph| !graph.is_empty()) {
                    Some(graph) => {
                        first = graph.first_reached(&first);
                        let siblings = siblings.entry((binary, file, copy)).or_default();
                        add_later_turns(graph, &marks, siblings, &mut first);
                    }
                    None => first.truncate(1),
                }
            }
            sites.extend(marks.into_iter().filter(|mark| first.contains(&mark.row.address)));
        }
        sites
    }

    /// Go's table doesn't tell statements from the moves that the register allocator adds. Those have
    /// the line of their value, wherever they run.
    fn is_likely_false(&self) -> bool {
        let start = self.address();
        let function = self.owner.has_only_lines().then(|| self.binary.piece_at(start));
        function.flatten().is_some_and(|function| {
            let next = self.owner.unit().rows_in(&(start + 1..function.end)).next();
            let end = next.map_or(function.end, |row| row.address);
            self.binary.machine_code(&(start..end)).only_moves_values()
        })
    }

    pub(super) fn spot(&self) -> CodeSpot {
        let position = self.owner.unit().position_of(self.row);
        let spot =
            CodeSpot::new(self.binary, position, Some(self.owner.block_of(position, self.line())));
        // The line of a Go function's declaration stands where its entry does, to fire once a call.
        let is_go_start = spot.is_function_start && self.binary.is_go_at(position.address);
        let later = is_go_start.then(|| past_stack_check(self.binary, position.address)).flatten();
        let position = later.map_or(position, |address| Position { address, view: View::Step(0) });
        CodeSpot { position, file: Some(self.file), line: Some(self.line()), ..spot }
    }
}

/// A loop that was peeled or unrolled has the same statement again, for its other turns. So has a
/// macro for its own statements, but no other line runs between those.
fn add_later_turns(
    graph: &Reach,
    marks: &[&Statement],
    siblings: &OnceCell<Vec<Statement>>,
    kept: &mut Vec<u64>,
) {
    let is_kept = |mark: &&&Statement| kept.contains(&mark.row.address) && mark.row.column != 0;
    let columns: BTreeSet<u16> = marks.iter().filter(is_kept).map(|mark| mark.row.column).collect();
    for mark in marks.iter().filter(|mark| columns.contains(&mark.row.column)) {
        let LineRow { address, view, line, .. } = *mark.row;
        let is_unrolled = |kept: &[u64]| {
            let others = siblings
                .get_or_init(|| mark.siblings())
                .iter()
                .filter(|it| it.line() != line && (it.address() != address || it.row.view < view));
            let others = Vec::from_iter(others.map(Statement::address));
            !kept.iter().any(|from| graph.reaches_without(*from, address, &others))
        };
        let is_exact = mark.is_exact() && !kept.contains(&address);
        if graph.repeats_without(address, kept) || (is_exact && is_unrolled(kept)) {
            kept.push(address);
        }
    }
}

/// The copy that a mark belongs to. Its address alone misleads: a statement that left no code of
/// its own is marked at an instruction of its neighbour.
fn owner(function: Scope, row: &LineRow, file: &str) -> Scope {
    let may_nest = function.source_unit().language != Language::C;
    let declared = function.instances_declared_by(file, row.line);
    let may_own = |copy: &Scope| !may_nest || copy.touches(row.address);
    let Some((nearest, _)) = declared.iter().rfind(|(_, copy)| may_own(copy)) else {
        return function.innermost_at(row.address).instance();
    };
    let fit = |copy: &Scope| {
        let entered_at = copy.entry_view().filter(|_| copy.entry() == Some(row.address));
        let distance = copy
            .ranges()
            .map(|range| range.start.abs_diff(row.address).min(range.end.abs_diff(row.address)))
            .min();
        let is_ahead = entered_at.is_some_and(|view| view > row.view);
        (
            !is_ahead,
            entered_at,
            copy.contains(row.address),
            copy.touches(row.address),
            std::cmp::Reverse(distance.unwrap_or(u64::MAX)),
        )
    };
    let from = declared.partition_point(|(line, _)| line < nearest);
    let copies = declared[from..].iter().take_while(|(line, _)| line == nearest);
    let copies = Vec::from_iter(copies.map(|(_, copy)| *copy).filter(may_own));
    match copies[..] {
        [only] => only,
        _ => copies.into_iter().max_by_key(fit).unwrap_or(function),
    }
}
