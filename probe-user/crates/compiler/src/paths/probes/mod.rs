//! Decides which functions get probes inside them, at the start of a run and as it goes on.
//!
//! The traced functions are opened first, then what they call, the nearest first, as far as a share
//! of `--max-probes` reaches. The rest is opened once a path is seen to lead there.

mod choice;
mod log;
mod probed_nodes;
mod steps;

use std::collections::BTreeMap;
use std::rc::Rc;

use choice::CalleeFacts;
pub(super) use choice::Watched;
use log::Log;
pub(crate) use log::RootLog;
use probe_binary::debuginfo::binary::Binary;
use probe_common::plan::{Anchor, Plan, PlanBuilder};
use probe_host::error::{Error, Result, abridged, counted};
pub(super) use probed_nodes::ProbedNodes;
use rustc_hash::{FxHashMap, FxHashSet};
use steps::{FIRST_OWNER, Prober, Values, takes_probe};
pub(super) use steps::{Kind, Step};

use super::PathRequest;
use super::analysis::{
    Callee, Catalog, Function, ResultFlow, Slots, Target, Verdict, before_inputs_change,
};
use super::replay::LineMarks;
use crate::lang::point::FunctionName;
use crate::places::{Inlines, Placement, Spot, Targets, find_copies};
use crate::values::{Limits, Surroundings};

/// One in so many of the probes that a run may have goes to callees that no call was yet seen in.
const SHARE_AHEAD: usize = 16;
/// A result that is tested leads to a failure less often than one that is passed on.
const TESTED_DISTANCE: u32 = 4;
/// How far from a traced function a callee is opened ahead of need.
const FARTHEST: u32 = 9;

/// What is wanted of a function.
#[derive(Clone, Default)]
pub(super) struct Wish {
    /// How many levels of calls below it.
    pub(super) depth: u32,
    pub(super) lines: bool,
    /// How to tell its failures, if their cause is wanted.
    pub(super) why: Option<Rc<Verdict>>,
    /// It is called through a pointer, so no call site knows its parameters.
    pub(super) is_indirect: bool,
}

/// A function with probes inside it.
pub(super) struct Opened {
    pub(super) function: Rc<Function>,
    pub(super) has: Wish,
    pub(super) why: Option<Rc<(ResultFlow, Watched)>>,
    /// Each probe's number, by its node and kind.
    pub(super) steps: BTreeMap<(usize, Kind), u32>,
    pub(super) probed_nodes: ProbedNodes,
    /// A call that began before this time has not passed all of them.
    pub(super) since: u64,
}

/// The probes of a run's paths.
pub struct Explorer {
    pub(super) request: PathRequest,
    limits: Limits,
    pub(super) catalog: Catalog,
    pub(super) steps: Vec<Step>,
    pub(super) opened: FxHashMap<Target, Opened>,
    /// The function of each site that the user sees.
    pub(super) roots: Vec<Option<Target>>,
    /// What paths have led to since probes were last added.
    pub(super) wanted: Vec<(Target, Wish)>,
    /// The functions that paths have led to, and that could not be opened.
    left_closed: FxHashSet<Target>,
    pub(super) marks: FxHashMap<Target, Rc<LineMarks>>,
    /// For the functions without the probes of `--why`, what those would watch.
    pub(super) unwatched: FxHashMap<Target, Option<Rc<(ResultFlow, Watched)>>>,
    /// The shortest time between two steps so far, which is about what a probe costs.
    pub(super) shortest_step: Option<u64>,
}

impl Explorer {
    /// Adds the first probes to a plan that has the sites of these spots.
    pub(crate) fn start(
        request: &PathRequest,
        limits: Limits,
        spots: &[Spot],
        targets: &Targets,
        plan: &mut PlanBuilder,
    ) -> Result<Self> {
        let mut explorer = Self {
            request: request.clone(),
            // A step's values share a small row.
            limits: Limits {
                max_string: limits.max_string.min(64),
                max_array: limits.max_array.min(8),
                max_bytes: 96,
                ..limits
            },
            catalog: Catalog::default(),
            steps: Vec::new(),
            opened: FxHashMap::default(),
            roots: spots.iter().map(|spot| spot.code.as_ref().map(Target::around)).collect(),
            wanted: Vec::new(),
            left_closed: FxHashSet::default(),
            marks: FxHashMap::default(),
            unwatched: FxHashMap::default(),
            shortest_step: None,
        };
        let (around, own_sites) = (explorer.around(targets), plan.plan_mut().sites.len());
        let roots = Vec::from_iter(explorer.roots.iter().flatten().copied());
        if roots.iter().any(|root| !root.binary.is_user()) {
            explorer.catalog.open_kernel(around)?;
            // Probes that come later can only use the anchors that the run began with.
            plan.anchor(Anchor::text());
        }
        let mut queue = Queue::default();
        for root in &roots {
            let why =
                explorer.catalog.signature(*root, around).verdict.clone().filter(|_| request.why);
            let wish = Wish { depth: request.depth, lines: request.lines, why, is_indirect: false };
            explorer.open(*root, &wish, request.max_probes, (around, plan), (&mut queue, 0))?;
        }
        for followed in explorer.followed(&roots, targets)? {
            let depth = request.depth.saturating_sub(1);
            let wish = explorer.wish_for(followed, depth, request.why, None, around);
            let wish = Wish { is_indirect: true, ..wish };
            explorer.open(followed, &wish, request.max_probes, (around, plan), (&mut queue, 0))?;
        }
        explorer.open_ahead(queue, around, plan);
        // Where probes share an instruction, a step comes after the log opens and before it closes.
        let sites = &mut plan.plan_mut().sites;
        sites.rotate_left(own_sites);
        let entries = Vec::from_iter(
            spots
                .iter()
                .flat_map(|spot| &spot.code)
                .map(|code| (Target::around(code), probed_at(code.binary, code.address()))),
        );
        let is_at_entry = |owner: u32| {
            let step = owner.checked_sub(FIRST_OWNER).map(|id| &explorer.steps[id as usize]);
            step.filter(|it| it.kind != Kind::Back).is_some_and(|it| {
                let address = explorer.opened[&it.function].function.nodes[it.node].address();
                entries.iter().any(|(root, at)| {
                    *root == it.function && *at == probed_at(root.binary, address)
                })
            })
        };
        sites.sort_by_cached_key(|site| is_at_entry(site.owner));
        Ok(explorer)
    }

    pub(super) fn around<'a>(&self, targets: &'a Targets) -> Surroundings<'a> {
        Surroundings::of_attach(targets, self.limits)
    }

    /// The functions of `--follow`, in the traced binaries and, if they have none, in their libraries.
    fn followed(&self, roots: &[Target], targets: &Targets) -> Result<Vec<Target>> {
        let binaries =
            BTreeMap::from_iter(roots.iter().map(|root| (&root.binary.name, root.binary)));
        let mut all = Vec::new();
        for glob in &self.request.follow {
            let name = FunctionName::glob(glob);
            let find = |binary| find_copies(&targets.around(binary), &name, Inlines::Never);
            let near = |binary: &&'static Binary| {
                find(*binary).or_else(|error| {
                    let libraries = binary.is_user().then(|| targets.linked_with(binary));
                    libraries
                        .into_iter()
                        .flatten()
                        .find_map(|library| find(library).ok())
                        .ok_or(error)
                })
            };
            let (found, mut misses): (Vec<_>, Vec<_>) =
                binaries.values().map(near).partition(Result::is_ok);
            if let Some(Err(error)) = misses.pop().filter(|_| found.is_empty()) {
                return Err(error.hint(format!("that is what --follow '{glob}' asks for")));
            }
            // Only direct calls lead to a compiler's clone.
            let copies = found.into_iter().flatten().flatten();
            let whole = copies
                .filter(|it| !it.is_inlined() && it.symbol.is_none_or(|symbol| !symbol.is_clone()));
            all.extend(whole.map(|copy| Target { binary: copy.binary, address: copy.address }));
        }
        Ok(all)
    }

    /// What is wanted of a callee. One without a prototype fails as the caller that passes on its result does.
    pub(super) fn wish_for(
        &mut self,
        callee: Target,
        depth: u32,
        why: bool,
        passed_on_by: Option<&Rc<Verdict>>,
        around: Surroundings<'_>,
    ) -> Wish {
        let signature = self.catalog.signature(callee, around);
        // Go's runtime is called from everywhere, and runs in part on other stacks.
        let is_runtime = callee.is_go()
            && signature.name.as_deref().is_none_or(|name| {
                name.starts_with("runtime.") || name.starts_with("internal/runtime/")
            });
        if is_runtime {
            return Wish::default();
        }
        let verdict =
            signature.verdict.clone().or(passed_on_by.filter(|_| !signature.is_typed).cloned());
        Wish {
            depth,
            lines: self.request.lines && depth > 0,
            why: verdict.filter(|_| why),
            is_indirect: false,
        }
    }

    fn open_ahead(&mut self, mut queue: Queue, around: Surroundings<'_>, plan: &mut PlanBuilder) {
        let most =
            self.request.max_probes.min(self.steps.len() + self.request.max_probes / SHARE_AHEAD);
        while let Some(((distance, _), (target, wish))) = queue.waiting.pop_first()
            && distance <= FARTHEST
            && self.steps.len() < most
        {
            // What doesn't fit now is opened if a path leads there.
            let _ = self.open(target, &wish, most, (around, plan), (&mut queue, distance));
        }
    }

    /// Adds the probes that a function lacks for a wish, unless the run would then have more than `most`.
    fn open(
        &mut self,
        target: Target,
        wish: &Wish,
        most: usize,
        (around, plan): (Surroundings<'_>, &mut PlanBuilder),
        (queue, distance): (&mut Queue, u32),
    ) -> Result<()> {
        let known = self.opened.get(&target);
        if wish.is_within(known.map_or(&Wish::default(), |it| &it.has)) {
            return Ok(());
        }
        let (has, mut why) =
            known.map_or((wish.clone(), None), |it| (it.has.and(wish), it.why.clone()));
        let mut steps = known.map(|it| it.steps.clone()).unwrap_or_default();
        let signature = self.catalog.signature(target, around);
        let name = signature.name.as_deref().unwrap_or("a function");
        let function = self.catalog.function(target, around).ok_or_else(|| {
            Error::request(format!(
                "the code of `{name}` can't be told from data, or another tracer has changed it, so no probe can go inside it"
            ))
        })?;
        if let (None, Some(verdict)) = (&why, &has.why) {
            why = self.watch(&function, verdict, around).map(Rc::new);
        }
        let mut wanted = Vec::from_iter(why.iter().flat_map(|it| it.1.steps(&function)));
        wanted.extend(choice::for_calls(&function).filter(|_| has.depth > 0));
        if has.lines {
            wanted.extend(choice::for_lines(&function).chain(choice::for_landings(&function)));
        }
        wanted.extend(has.is_indirect.then_some((function.entry, Kind::Entry)));
        wanted.extend(
            choice::for_exits(&function).filter(|_| has.is_indirect && !signature.is_plain()),
        );
        // A return address is also the place of the next step.
        wanted.sort_by_key(|(node, kind)| (*node + usize::from(*kind == Kind::Back), *kind));
        wanted.dedup();
        wanted.retain(|step| !steps.contains_key(step));
        if self.steps.len() + wanted.len() > most {
            let (needed, free) = (counted(wanted.len() as u64, "probe"), most - self.steps.len());
            return Err(Error::request(format!(
                "the path through `{name}` takes {needed}, and the run has room for {free} more"
            ))
            .hint("raise --max-probes"));
        }

        let first_new = self.steps.len();
        let (slots, log) =
            (Slots::of(&function, signature.result_address), Log::of(plan, self.request.max_steps));
        let mut prober = Prober { plan, around, log, function: &function, slots: &slots };
        for &(node, kind) in &wanted {
            let values = match (kind, &why) {
                (Kind::Entry, _) => Values::Parameters(target),
                (Kind::Exit, _) => Values::Result(target, signature.verdict.clone()),
                (Kind::Fork | Kind::Computation, Some(why))
                    if why.1.deciders.contains_key(&node) =>
                {
                    let comparison = why.0.comparison(node);
                    let is_step = |at| wanted.iter().chain(steps.keys()).any(|it| it.0 == at);
                    let probed =
                        before_inputs_change(&function, node, comparison, is_step, takes_probe);
                    Values::Tested { comparison, probed }
                }
                _ => Values::of_callee(function.nodes[node].callee(), kind, |it| {
                    self.catalog.signature(it, around)
                }),
            };
            let id = self.steps.len() as u32;
            self.steps.push(prober.add(id, node, kind, &values));
            steps.insert((node, kind), id);
        }
        let refused = self.steps[first_new..].iter().filter(|step| step.is_refused);
        let places = Vec::from_iter(refused.map(|step| function.instruction_name(step.node)));
        if !places.is_empty() && self.roots.contains(&Some(target)) {
            let warning = format!("{}, where no probe is safe", lack_of_steps(places));
            around.targets.notices.warn(warning);
        }
        for node in steps.keys().filter(|(_, kind)| *kind == Kind::Call).map(|(node, _)| *node) {
            let Some(Callee::Known(callee, _)) = function.nodes[node].callee() else { continue };
            let is_returned = why.as_ref().is_some_and(|it| it.1.returned.contains(&node));
            let is_tested = why.as_ref().is_some_and(|it| it.1.tested().any(|call| call == node));
            let passed_on_by = has.why.as_ref().filter(|_| is_returned);
            let wish = self.wish_for(
                *callee,
                has.depth.saturating_sub(1),
                is_returned || is_tested,
                passed_on_by,
                around,
            );
            let step = if is_returned || wish.depth > 0 { 1 } else { TESTED_DISTANCE };
            if callee.is_go() == function.is_go {
                queue.push(distance + step, *callee, wish);
            }
        }
        let probed_nodes =
            ProbedNodes::of(&function, steps.values().map(|id| &self.steps[*id as usize]));
        self.opened
            .insert(target, Opened { function, has, why, steps, probed_nodes, since: u64::MAX });
        Ok(())
    }

    pub(super) fn can_fail(&mut self, target: Target, around: Surroundings<'_>) -> bool {
        self.wish_for(target, 0, true, None, around).why.is_some()
    }

    pub(super) fn watch(
        &mut self,
        function: &Rc<Function>,
        verdict: &Rc<Verdict>,
        around: Surroundings<'_>,
    ) -> Option<(ResultFlow, Watched)> {
        let flow = self.catalog.result_flow(function, verdict, around)?;
        let watched =
            Watched::of(function, &flow, &mut |call| match function.nodes[call].callee() {
                Some(Callee::Known(callee, _)) => CalleeFacts {
                    can_fail: self.can_fail(*callee, around),
                    arguments: self.catalog.signature(*callee, around).arguments,
                },
                other => CalleeFacts {
                    can_fail: matches!(other, Some(Callee::Pointer(_))),
                    arguments: &[],
                },
            });
        Some((flow, watched))
    }

    /// A plan with the probes for what paths have led to since the last one, if they need any.
    /// Once it is attached, [`Self::attached`] must be called.
    pub fn more_sites(&mut self, run: &Plan, targets: &Targets) -> Option<Plan> {
        let around = self.around(targets);
        let (mut plan, mut queue) =
            ((!self.wanted.is_empty()).then(|| PlanBuilder::continuing(run))?, Queue::default());
        for (target, wish) in std::mem::take(&mut self.wanted) {
            if self.left_closed.contains(&target) {
                continue;
            }
            if let Err(error) = self.open(
                target,
                &wish,
                self.request.max_probes,
                (around, &mut plan),
                (&mut queue, 0),
            ) {
                self.left_closed.insert(target);
                targets.notices.skipped(error);
            }
        }
        self.open_ahead(queue, around, &mut plan);
        let plan = plan.finish();
        if plan.sites.is_empty() {
            self.attached([], 0, targets);
        }
        (!plan.sites.is_empty()).then_some(plan)
    }

    /// Takes note that the newest probes are live from `time` on, but for those of these owners.
    pub fn attached<'r>(
        &mut self,
        refused: impl IntoIterator<Item = (u32, &'r str)>,
        time: u64,
        targets: &Targets,
    ) {
        let mut in_roots: BTreeMap<&str, Vec<String>> = BTreeMap::new();
        for (owner, reason) in refused {
            let Some(step) =
                owner.checked_sub(FIRST_OWNER).and_then(|id| self.steps.get_mut(id as usize))
            else {
                continue;
            };
            step.is_refused = true;
            if self.roots.contains(&Some(step.function)) {
                in_roots
                    .entry(reason)
                    .or_default()
                    .push(self.opened[&step.function].function.instruction_name(step.node));
            }
        }
        for (reason, places) in in_roots {
            targets.notices.warn(format!("{}: {reason}", lack_of_steps(places)));
        }
        for opened in self.opened.values_mut().filter(|it| it.since == u64::MAX) {
            let steps = opened.steps.values().map(|id| &self.steps[*id as usize]);
            (opened.probed_nodes, opened.since) = (ProbedNodes::of(&opened.function, steps), time);
        }
    }

    /// The node of a call from one function to another that has no probe, since that was refused.
    pub(super) fn refused_call(&self, caller: Target, callee: Target) -> Option<usize> {
        let Opened { function, steps, .. } = self.opened.get(&caller)?;
        let refused = steps
            .values()
            .map(|id| &self.steps[*id as usize])
            .filter(|it| it.is_refused && it.kind == Kind::Call);
        refused.map(|step| step.node).find(|node| matches!(function.nodes[*node].callee(), Some(Callee::Known(own, _)) if *own == callee))
    }

    pub(super) fn has_refusals(&self, function: Target) -> bool {
        self.opened.get(&function).is_some_and(|it| !it.probed_nodes.refused.is_empty())
    }

    /// Whether a function may get more probes later, among those that it has.
    pub(crate) fn reopens_functions(&self) -> bool {
        self.request.why && self.request.depth > 0
    }

    /// The most steps that one call keeps.
    pub fn max_steps(&self) -> u32 {
        self.request.max_steps
    }

    /// How many probes are inside functions, and in how many.
    pub fn extent(&self) -> (usize, usize) {
        (self.steps.iter().filter(|step| !step.is_refused).count(), self.opened.len())
    }
}

/// Where the probes for an instruction stand. Those of several can move to one place.
fn probed_at(binary: &Binary, address: u64) -> Vec<u64> {
    let probes = Placement::of(binary, address).map(|it| it.probes).unwrap_or_default();
    probes.into_iter().map(|probe| probe.address).collect()
}

fn lack_of_steps(mut places: Vec<String>) -> String {
    // A call and its return are two steps at one place.
    places.dedup();
    format!("paths lack the steps at {}", abridged(places))
}

/// The functions that wait to be opened, by their distance from a traced one, and then in order.
#[derive(Default)]
struct Queue {
    waiting: BTreeMap<(u32, u32), (Target, Wish)>,
    added: u32,
}

impl Queue {
    fn push(&mut self, distance: u32, target: Target, wish: Wish) {
        self.added += 1;
        self.waiting.insert((distance, self.added), (target, wish));
    }
}

impl Wish {
    pub(super) fn is_within(&self, other: &Self) -> bool {
        self.depth <= other.depth
            && (!self.lines || other.lines)
            && (self.why.is_none() || other.why.is_some())
            && (!self.is_indirect || other.is_indirect)
    }

    fn and(&self, other: &Self) -> Self {
        Self {
            depth: self.depth.max(other.depth),
            lines: self.lines || other.lines,
            why: self.why.clone().or(other.why.clone()),
            is_indirect: self.is_indirect || other.is_indirect,
        }
    }
}
