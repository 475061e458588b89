//! From a script's syntax tree to the plan.
//!
//! A map's or a variable's type comes from all its uses, wherever they stand. So the script is
//! lowered again until the types stop growing, and the last plan counts.

mod actions;
mod aggregations;
mod assignments;
mod definitions;
mod effort;
mod expressions;
mod functions;
mod inquiries;
mod listing;
mod map_actions;
mod map_types;
mod maps;
mod names;
mod points;
mod references;
mod series;
mod stacks;
mod statements;
mod usage;
mod variables;

use std::collections::{BTreeMap, BTreeSet};

use definitions::Definitions;
use effort::Effort;
pub use listing::{ListedProbe, list_probes};
use map_types::MapType;
use points::ScriptSite;
use probe_common::plan::{Counter, Expr, Node, PlanBuilder, Scoping, Space, Stmt, Width};
use probe_common::script::Convention;
use probe_common::site_info::{SiteInfo, SiteKind};
use probe_host::error::{Error, Result, TextRange};
use rustc_hash::FxHashMap;
use statements::Loops;
use variables::{Variable, VariableKey, VariableType};

use super::ast::Script;
use crate::compile::{Compiled, Earlier, Unwind};
use crate::lang::Dialect;
use crate::lang::ast::Mark;
use crate::lang::limits::{MAX_STRING_LEN, weight};
use crate::places::Targets;
use crate::spans::install;
use crate::values::{FrontEnd, Limits, Lowerer, Surroundings};

/// Types only ever widen, and real scripts settle in two or three rounds.
const MAX_ROUNDS: usize = 16;
const DEFAULT_MAX_STRING: u32 = 1024;
const DEFAULT_MAX_CAT_BYTES: u32 = 10 << 10;
const DEFAULT_MAX_KEYS: u32 = 4096;

#[derive(Clone, Copy)]
pub struct Options {
    /// `--max-string`, if it was given.
    pub max_string: Option<u32>,
    pub max_keys: Option<u32>,
    pub max_sites: usize,
    pub unwind: Unwind,
    pub command_pid: Option<u32>,
    /// The aggregations are printed and reset at intervals.
    pub has_intervals: bool,
    /// The maps are served as metrics.
    pub has_metrics: bool,
    pub keep_going: bool,
    /// The time from which `elapsed` counts.
    pub started: u64,
    /// What turns that clock into nanoseconds since the epoch.
    pub realtime_offset: i64,
    /// `--unsafe`.
    pub allows_unsafe: bool,
    pub earlier: Earlier,
}

/// What is the same in every round.
struct Program<'a> {
    script: &'a Script,
    options: Options,
    definitions: Definitions,
    max_keys: u32,
    max_string: u32,
}

/// Where a map gets its type once no statement that runs gives it one. They are tried in this order.
#[derive(Clone, Copy, Default, PartialEq)]
enum LastResort {
    #[default]
    None,
    /// From the arms of an `if` that a constant has switched off.
    DeadCode,
    /// It holds integers, as in `@n = @n + 1`.
    Integers,
}

/// What the rounds have found out.
#[derive(Default)]
struct Inference {
    maps: BTreeMap<String, MapType>,
    variables: FxHashMap<VariableKey, VariableType>,
    has_changed: bool,
    last_resort: LastResort,
    unwind: Unwind,
    /// What the script does that only works where equal stacks have equal ids.
    needs_stack_ids: Option<String>,
    /// The first of this round. A later round may know enough to get past it.
    error: Option<Error>,
    notes: BTreeSet<String>,
    effort: Effort,
}

impl Inference {
    fn new(script: &Script, unwind: Unwind) -> Self {
        let maps = script.maps.iter().map(|map| (map.name.clone(), MapType::default())).collect();
        Self { maps, unwind, ..Self::default() }
    }

    fn untyped_maps(&self) -> usize {
        self.maps.values().filter(|map| map.held.is_none()).count()
    }
}

/// Lowers one probe at one of its sites.
struct Handler<'a> {
    lowerer: Lowerer<'a>,
    program: &'a Program<'a>,
    inference: &'a mut Inference,
    site: &'a ScriptSite<'a>,
    id: u32,
    /// The variables in scope, innermost last.
    variables: Vec<Variable>,
    declared: u32,
    loops: Loops,
    /// Where the script has the `retval` that stands for the typed result, and not for the register.
    typed_result: Option<TextRange>,
}

pub fn compile(script: &Script, targets: &Targets, options: Options) -> Result<Compiled> {
    targets.until_settled(|| compile_once(script, targets, options))
}

fn compile_once(script: &Script, targets: &Targets, options: Options) -> Result<Compiled> {
    let max_string = options.max_string.or(script.config.max_strlen);
    let max_string = max_string.unwrap_or(DEFAULT_MAX_STRING).min(MAX_STRING_LEN as u32);
    let limits = Limits { max_string, ..Limits::default() };
    let around = Surroundings { targets, limits, dialect: Dialect::Script, shadowed: &[] };
    let sites = points::resolve(script, targets, options)?;
    let program = Program {
        script,
        options,
        definitions: Definitions::new(script, around)?,
        max_keys: options.max_keys.or(script.config.max_map_keys).unwrap_or(DEFAULT_MAX_KEYS),
        max_string,
    };
    let mut inference = Inference::new(script, options.unwind);
    for _ in 0..MAX_ROUNDS {
        let (mut plan, untyped_maps) = (options.earlier.builder(), inference.untyped_maps());
        let infos = program.round(&sites, around, &mut inference, &mut plan)?;
        if let Some(reason) = inference.needs_stack_ids.take() {
            inference = Inference::new(script, Unwind::Fp);
            inference.notes.insert(format!(
                "`ustack` follows frame pointers here, since the script {reason}; \
                 a map that only count(), sum() and the like fill gets whole stacks"
            ));
            continue;
        }
        if inference.error.is_some() && inference.untyped_maps() < untyped_maps {
            // Statements that failed for want of a map's type have put the variables out of step.
            inference.variables.clear();
        }
        if inference.has_changed {
            continue;
        }
        if inference.error.is_some()
            && untyped_maps > 0
            && inference.last_resort != LastResort::Integers
        {
            inference.last_resort = match inference.last_resort {
                LastResort::None => LastResort::DeadCode,
                _ => LastResort::Integers,
            };
            inference.variables.clear();
            continue;
        }
        inference.error.map_or(Ok(()), Err)?;
        inference
            .notes
            .iter()
            .chain(&script.config.notes)
            .for_each(|note| targets.notices.note(note));
        inference.effort.begin_probe(1);
        for (name, ty) in &inference.maps {
            let map = ty.describe(name, &program, &mut plan);
            inference.effort.spend(map.slots().map(effort::of_slot).sum())?;
            plan.plan_mut().aggregates.push(map);
        }
        plan.plan_mut().convention = Convention::Bpftrace;
        plan.plan_mut().cut_mark = script.config.cut_mark.clone();
        let spots = sites.into_iter().map(|site| site.spot).collect();
        return Ok(Compiled {
            plan: plan.finish(),
            sites: infos,
            spots,
            max_keys: program.max_keys,
            explorer: None,
        });
    }
    Err(Error::request("the types in this script never settle")
        .hint("a tuple must not hold the map or variable that it is assigned to"))
}

impl Program<'_> {
    /// Lowers each probe at each of its sites.
    fn round(
        &self,
        sites: &[ScriptSite<'_>],
        around: Surroundings<'_>,
        inference: &mut Inference,
        plan: &mut PlanBuilder,
    ) -> Result<Vec<SiteInfo>> {
        (inference.has_changed, inference.error, inference.effort) = Default::default();
        let mut infos = Vec::new();
        for own_sites in sites.chunk_by(|left, right| std::ptr::eq(left.probe, right.probe)) {
            inference.effort.begin_probe(own_sites.len());
            for site in own_sites {
                inference.effort.begin_site();
                let mut lowerer = Lowerer::new(around, &site.spot, plan);
                lowerer.gives_advice = inference.error.is_none();
                let id = self.options.earlier.sites + infos.len() as u32;
                infos.push(Handler::new(lowerer, self, inference, site, id).lower()?);
            }
        }
        Ok(infos)
    }
}

impl<'a> Handler<'a> {
    fn new(
        lowerer: Lowerer<'a>,
        program: &'a Program<'a>,
        inference: &'a mut Inference,
        site: &'a ScriptSite<'a>,
        id: u32,
    ) -> Self {
        let (variables, declared, loops) = (Vec::new(), 0, Loops::NONE);
        Self {
            lowerer,
            program,
            inference,
            site,
            id,
            variables,
            declared,
            loops,
            typed_result: None,
        }
    }

    fn lower(mut self) -> Result<SiteInfo> {
        let (site, probe) = (self.site, self.site.probe);
        self.spend(weight(site.mark.text().len()))?;
        let mut body = Vec::new();
        if site.spot.kind == SiteKind::Iterator {
            // The kernel calls once more at the end. The word after `meta` is then a null `task`.
            body.push(Stmt::filter(String::new(), Expr::load(Space::Record, Width::W64, 8.into())));
        }
        if let Some(predicate) = &probe.predicate {
            let condition = self.condition(predicate);
            let condition = self.recover(condition, &predicate.mark)?;
            body.extend(condition.map(|condition| Stmt::filter(predicate.mark.label(), condition)));
            // bpftrace runs such a script, so it is not refused.
            if let Some(error) = self.lowerer.impossible_filter(predicate) {
                let (text, reason) = (predicate.mark.label(), error.message());
                self.lowerer.around.targets.notices.warn(format!("in `{text}`, {reason}"));
            }
        }
        body.push(Stmt::Count(Counter::Hits));
        body.extend(self.block(&probe.body)?);

        if self.lowerer.compares_sent_stacks {
            self.inference.needs_stack_ids = Some("compares it".into());
        }

        let emits = |node: Node<'_>| {
            matches!(node, Node::Stmt(Stmt::Emit { .. } | Stmt::EmitStacks { .. }))
        };
        let prints = body.iter().any(|stmt| Node::Stmt(stmt).any(emits));
        let is_signal = |node: Node<'_>| matches!(node, Node::Stmt(Stmt::Signal { .. }));
        let signals = body.iter().any(|stmt| Node::Stmt(stmt).any(is_signal));
        // A probe that prints must not see bprobe do the printing, and none may signal bprobe. One
        // that only counts may count all.
        let scoping = match (site.spot.kind, prints || signals) {
            (SiteKind::Timer, _) if signals => Scoping::BeyondCommand,
            (
                SiteKind::Timer
                | SiteKind::Interval
                | SiteKind::Iterator
                | SiteKind::Begin
                | SiteKind::End,
                _,
            ) => Scoping::Everyone,
            _ if site.spot.is_in_user_space() => Scoping::Scoped,
            (_, true) => Scoping::BeyondCommand,
            (_, false) => Scoping::BeyondCommandWithOwn,
        };
        let error = install(self.lowerer, self.id, scoping, body)
            .map_err(|error| site.mark.blame(error))?;
        Ok(SiteInfo {
            id: self.id,
            error,
            point: (site.point, site.mark.text().to_owned()),
            ..site.spot.info()
        })
    }

    fn spend(&mut self, steps: usize) -> Result<()> {
        self.inference.effort.spend(steps)
    }

    /// Notes an error and goes on, since the rest may tell the types that are missing here.
    fn recover<T>(&mut self, outcome: Result<T>, mark: &Mark) -> Result<Option<T>> {
        const STEPS_PER_ERROR: usize = 100;
        let error = match outcome {
            Ok(lowered) => return Ok(Some(lowered)),
            Err(error) => mark.blame(error),
        };
        if self.inference.effort.check().is_err() {
            return Err(error);
        }
        self.lowerer.gives_advice = false;
        // Each error holds a copy of the file. After very many, the first is surely no passing one.
        let spent = self.spend(STEPS_PER_ERROR + weight(mark.file.text.len()));
        let first = self.inference.error.get_or_insert(error);
        spent.map(|()| None).map_err(|_| first.clone())
    }
}
