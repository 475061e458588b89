//! Lines whose code also serves another line, after the compiler has merged equal tails (cross-jumping).
//!
//! The line table then names only one of the two lines. The merge shows in the control-flow graph: a
//! join before the line's code has an edge from a statement that can't lead there in the source:
//!
//! ```text
//! 5  if (a) {          test a ── jne ──┐     The jump from line 5 means line 6.
//! 6      return f();                   │
//! 7  }                 test b ── jne ──┤
//! 8  if (b) {                          ▼
//! 9      return f();                 call f  (line 9)
//! ```

mod outline;

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use probe_binary::arch::{Edge, Join, Ways};
use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::dwarf::{DieId, Language};

use self::outline::{Outline, Twin};
use super::{CodeSpot, Placement, Route, Statement, Targets};

/// Telling the lines apart takes a probe on each way in. With more than this it isn't tried.
const MOST_EDGES: usize = 32;
/// Tails of different lengths merge at successive joins, so the search goes back this many more.
const EARLIER_JOINS: u32 = 3;

/// An edge that leads to the site.
struct Arrival {
    edge: Edge,
    /// For each statement that it can come from, the line that then runs in place of the site's.
    twins: Vec<Option<Twin>>,
}

impl Arrival {
    /// Whether it surely means another line.
    fn is_foreign(&self) -> bool {
        !self.is_own() && are_sure(&self.twins)
    }

    fn is_own(&self) -> bool {
        self.twins.iter().all(Option::is_none)
    }
}

/// The other lines that a site fires for.
#[derive(Default)]
struct Sharing {
    others: Vec<String>,
    /// Every edge into the site surely belongs to another line.
    is_all_foreign: bool,
}

/// Finds merged lines, and analyses each source file and function once.
pub(super) struct MergedLines<'a> {
    targets: &'a Targets,
    outlines: BTreeMap<&'static str, Option<Outline>>,
    functions: BTreeMap<(*const Binary, Option<DieId>, &'static str), Function>,
    /// By binary and out-of-line function, whose inlined copies share them.
    ways: BTreeMap<(*const Binary, Option<DieId>), Rc<Ways>>,
}

/// The code of one copy of a function, with the starts of its statements.
struct Function {
    ways: Rc<Ways>,
    /// The lines whose statements start at each address, in order.
    marks: BTreeMap<u64, Vec<u32>>,
    /// All the lines in `marks`.
    marked: BTreeSet<u32>,
    label_lines: OnceCell<Vec<u32>>,
}

impl<'a> MergedLines<'a> {
    pub(super) fn new(targets: &'a Targets) -> Self {
        Self {
            targets,
            outlines: BTreeMap::new(),
            functions: BTreeMap::new(),
            ways: BTreeMap::new(),
        }
    }

    /// The sites of these statements. A merged line's site skips the other line's hits. Where they
    /// can't be told apart, the user is warned.
    pub(super) fn sites(&mut self, statements: &[&Statement]) -> Vec<CodeSpot> {
        let mut sites = Vec::from_iter(statements.iter().map(|it| {
            let mut spot = it.spot();
            let sharing = self.tell_apart(it, &mut spot);
            (*it, spot, sharing)
        }));
        // gcc may copy merged code back to where each line was, with one line's number on all the copies.
        let line = |it: &Statement| (it.owner.die().map(|die| die.id()), it.file, it.line());
        let with_own_code = sites.iter().filter(|(.., sharing)| !sharing.is_all_foreign);
        let with_own_code = BTreeSet::from_iter(with_own_code.map(|(it, ..)| line(it)));
        sites.retain(|(it, _, sharing)| {
            !(sharing.is_all_foreign && with_own_code.contains(&line(it)))
        });
        for (statement, spot, sharing) in &mut sites {
            spot.shares_code = !sharing.others.is_empty();
            if spot.shares_code {
                self.targets.notices.warn(format!(
                    "{}:{} seems to share its code with {}, so it fires for each, and its locals are absent. Probe the condition that leads there, or build with -fno-crossjumping -fno-tree-tail-merge",
                    statement.file.rsplit('/').next().unwrap_or_default(),
                    statement.line(),
                    sharing.others.join(" and ")
                ));
            }
        }
        sites.into_iter().map(|(_, spot, _)| spot).collect()
    }

    /// Gives the site a route that leaves out other lines, or else says which they are.
    fn tell_apart(&mut self, statement: &Statement, spot: &mut CodeSpot) -> Sharing {
        let (owner, line) = (statement.owner, statement.line());
        // clang gives merged code no line at all.
        let unit = owner.source_unit();
        if !unit.is_from_gcc || !unit.language.is_c_or_cpp() {
            return Sharing::default();
        }
        let key =
            (std::ptr::from_ref(spot.binary), owner.die().map(|die| die.id()), statement.file);
        let function = &*self.functions.entry(key).or_insert_with(|| {
            let outer = (key.0, owner.function().die().map(|die| die.id()));
            let read = || Ways::of(statement.binary.instructions(statement.address())).into();
            Function::around(statement, self.ways.entry(outer).or_insert_with(read).clone())
        });
        let join = function.ways.join_before(spot.address());
        let outline = (self.outlines.entry(statement.file)).or_insert_with(|| {
            let source =
                self.targets.source_at_hand(spot.binary, statement.file, || statement.siblings());
            source.map(|lines| Outline::of(&lines))
        });
        let lines = function.lines_since(&join.path, (spot.address(), line));
        let Some(outline) = outline else {
            let later = function.later_origin(statement, &join, &lines);
            let later = later.filter(|_| unit.language == Language::C);
            let others = Vec::from_iter(later.map(|line| format!("a line after {line}")));
            return Sharing { others, is_all_foreign: false };
        };
        if !outline.has_lookalike(line, &function.marked) {
            return Sharing::default();
        }
        let mut arrivals = function.arrivals(outline, &join, &lines, EARLIER_JOINS);
        if join.path == [spot.address()] {
            function.add_bypasses(outline, &mut arrivals, &join, line);
        }
        if let Some(route) = route(spot.binary, &arrivals) {
            spot.route = route;
            return Sharing::default();
        }
        let mut twins = Vec::from_iter(arrivals.into_iter().flat_map(|it| it.twins));
        if twins.is_empty() {
            // The only way here starts at the function's entry.
            twins.extend(outline.follow(lines[0], &lines, &function.marked));
        }
        let arm = outline.twin_arm(line, &function.marked).filter(|_| !spot.is_inlined());
        let others = BTreeSet::from_iter(twins.iter().flatten().map(|twin| twin.line).chain(arm));
        Sharing {
            others: others.iter().map(|line| format!("line {line}")).collect(),
            is_all_foreign: are_sure(&twins),
        }
    }
}

fn are_sure(twins: &[Option<Twin>]) -> bool {
    twins.iter().all(|twin| twin.is_some_and(|twin| twin.is_sure))
}

impl Function {
    fn around(statement: &Statement, ways: Rc<Ways>) -> Self {
        let mut marks = BTreeMap::<u64, Vec<u32>>::new();
        for sibling in statement.siblings() {
            marks.entry(sibling.address()).or_default().push(sibling.line());
        }
        let marked = marks.values().flatten().copied().collect();
        Self { ways, marks, marked, label_lines: OnceCell::new() }
    }

    /// The lines of the last statements before an edge.
    fn origins(&self, edge: &Edge) -> BTreeSet<u32> {
        let last = self.ways.last_before(edge, |address| self.marks.contains_key(&address));
        last.iter().filter_map(|address| self.marks.get(address)?.last().copied()).collect()
    }

    /// The lines that start from the join on, up to the site's own.
    fn lines_since(&self, join: &[u64], (address, line): (u64, u32)) -> Vec<u32> {
        let at = |at: u64| self.marks.get(&at).into_iter().flatten().map(move |line| (at, *line));
        let all = join.iter().copied().flat_map(at).take_while(|mark| *mark != (address, line));
        all.map(|(_, line)| line).chain([line]).collect()
    }

    /// The edges into a join, from which control runs through `lines` to the site. If an edge itself
    /// comes from merged code, the edges into that code replace it, up to `depth` joins back.
    fn arrivals(&self, outline: &Outline, join: &Join, lines: &[u32], depth: u32) -> Vec<Arrival> {
        let arrivals = |edge: &Edge| {
            // A noreturn call seems to fall through its padding into the next block. That edge may
            // not be real, so only a sure twin counts for it.
            let is_call = edge.from.is_nop || edge.from.is_call();
            let twin = |from| {
                let twins = outline.follow(from, lines, &self.marked).into_iter();
                twins.map(move |twin| twin.filter(|twin| twin.is_sure || !is_call))
            };
            let direct = Arrival {
                edge: *edge,
                twins: self.origins(edge).into_iter().flat_map(twin).collect(),
            };
            let earlier = depth.checked_sub(1).map_or_else(Vec::new, |depth| {
                let join = self.ways.join_before(edge.from.address);
                let before = join.path.iter().filter_map(|at| self.marks.get(at)).flatten();
                self.arrivals(outline, &join, &Vec::from_iter(before.chain(lines).copied()), depth)
            });
            let agrees = |it: &Arrival| {
                (it.is_own() && direct.is_own()) || (it.is_foreign() && direct.is_foreign())
            };
            if earlier.iter().all(agrees) { vec![direct] } else { earlier }
        };
        join.edges.iter().flat_map(arrivals).collect()
    }

    /// A jump statement that compiled to no code has its line-table row at its target. Edges that
    /// reach the target without passing that statement are assigned to another line.
    fn add_bypasses(&self, outline: &Outline, arrivals: &mut [Arrival], join: &Join, line: u32) {
        let marks = join.path.iter().filter_map(|at| self.marks.get(at)).flatten().copied();
        let after = Vec::from_iter(marks.skip_while(|mark| *mark != line).skip(1));
        for arrival in
            arrivals.iter_mut().filter(|it| !it.is_foreign() && join.edges.contains(&it.edge))
        {
            let bypass = |from| outline.bypass(from, line, &after, &self.marked);
            let twins = Vec::from_iter(self.origins(&arrival.edge).into_iter().map(bypass));
            if twins.iter().any(Option::is_some) {
                arrival.twins = twins;
            }
        }
    }

    /// The fallback for when the source is missing. It finds a later line that jumps back here
    /// although no loop or label explains that, which suggests merged code.
    fn later_origin(&self, statement: &Statement, join: &Join, lines: &[u32]) -> Option<u32> {
        let first = *lines.first().filter(|_| lines.is_sorted())?;
        let previous = *self.marked.range(..first).next_back()?;
        let labels = self.label_lines.get_or_init(|| statement.owner.label_lines());
        if labels.iter().any(|label| (previous..=statement.line()).contains(label)) {
            return None;
        }
        // A call that never returns only seems to run on into the next block.
        let edges = join.edges.iter().filter(|edge| !edge.from.is_call());
        let origins = BTreeSet::from_iter(edges.flat_map(|edge| self.origins(edge)));
        if !origins.contains(&previous) || origins.last() <= Some(&statement.line()) {
            return None;
        }
        let next = self.ways.reached_from(statement.address());
        let next =
            BTreeSet::from_iter(next.filter_map(|at| self.marks.get(&at)).flatten().copied());
        // This line's block ends in a jump over the other's condition, and neither is in a loop.
        let is_skipped = |origin: &u32| {
            let before = self.marked.range(..*origin).next_back();
            *origin > statement.line()
                && !next.contains(origin)
                && !next.contains(&previous)
                && before.is_some_and(|line| *line >= statement.line())
        };
        origins.iter().copied().find(is_skipped)
    }
}

/// The route that leaves out the other lines' edges, if each edge surely belongs to one side.
fn route(binary: &Binary, arrivals: &[Arrival]) -> Option<Route> {
    let (mut skipped, mut seen) = (Vec::new(), Vec::new());
    for arrival in arrivals {
        if arrival.is_own() {
            seen.push(arrival.edge);
        } else if arrival.is_foreign() {
            skipped.push(arrival.edge);
        } else {
            return None;
        }
    }
    // One edge can be found by two ways, and must then have one meaning.
    if skipped.iter().any(|edge| seen.contains(edge)) {
        return None;
    }
    let can_watch = |edge: &Edge| {
        binary.frames().call_frame(edge.from.address).is_some()
            && Placement::can_watch(binary, &edge.from)
    };
    let is_split = !skipped.is_empty() && !seen.is_empty();
    (is_split
        && binary.is_user()
        && arrivals.len() <= MOST_EDGES
        && arrivals.iter().all(|it| can_watch(&it.edge)))
    .then_some(Route::Merged { skipped, seen })
}
