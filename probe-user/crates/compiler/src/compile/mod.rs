//! The front end of `attach` and `explain`: from a request to a plan.

mod coverage;
mod naming;
mod request;
mod site;
mod spans;
mod stacks;
mod tables;

use coverage::Coverage;
pub use naming::{key_names, table_names};
use probe_common::plan::{Plan, PlanBuilder};
use probe_common::site_info::{SiteInfo, SiteKind};
use probe_host::error::{Error, Result};
pub use request::{Request, SpanRequest, StackSides, TableRequest, Unwind};
use site::{Pairing, SiteCompiler};
pub(crate) use stacks::{StackWriter, interned_shape};
use tables::Tables;

use crate::lang::parser::parse_argument;
use crate::lang::point::{Modifier, Point};
use crate::lang::probe_list::ProbeSpec;
use crate::paths::Explorer;
use crate::places::{Inlines, Source, Spot, Target, Targets};
use crate::points;
use crate::spans::within::Within;
use crate::values::{BARE_WORDS, Lowerer, Surroundings};

/// How many values, keys and tables one probe may have together.
const MAX_VALUES: usize = 1000;

pub struct Compiled {
    pub plan: Plan,
    pub sites: Vec<SiteInfo>,
    /// In the same order as the sites.
    pub spots: Vec<Spot>,
    /// The most rows of a table that lives in user space.
    pub max_keys: u32,
    /// It knows the probes inside functions, if events have paths.
    pub explorer: Option<Explorer>,
}

/// What the run asks of the plan, beyond the request.
#[derive(Clone, Copy, Default)]
pub struct CompileOptions {
    pub has_intervals: bool,
    /// The tables are served as metrics.
    pub has_metrics: bool,
    /// A point that can't be resolved is left out with a warning.
    pub keep_going: bool,
    pub earlier: Earlier,
}

/// What a run has already, when its probes are compiled again for another build of a program.
#[derive(Clone, Copy, Default)]
pub struct Earlier {
    pub plan: Option<&'static Plan>,
    /// The id for the first new site.
    pub sites: u32,
}

impl Earlier {
    pub(crate) fn builder(self) -> PlanBuilder {
        self.plan.map(PlanBuilder::extending).unwrap_or_default()
    }
}

struct Compiler<'a> {
    request: &'a Request,
    targets: &'a Targets,
    options: CompileOptions,
    plan: PlanBuilder,
    tables: Option<Tables>,
    sites: Vec<SiteInfo>,
    spots: Vec<Spot>,
    within: Option<&'a Within>,
}

pub fn compile(request: &Request, targets: &Targets, options: CompileOptions) -> Result<Compiled> {
    let compile =
        || targets.until_settled(|| compile_specs(request, &request.probes, targets, options));
    // With these options, what only DWARF can give would be left out and not be an error.
    if request.inlines == Inlines::Always || options.keep_going {
        return compile();
    }
    targets.btf_first(compile, |compiled| &compiled.spots)
}

fn compile_specs(
    request: &Request,
    specs: &[ProbeSpec],
    targets: &Targets,
    options: CompileOptions,
) -> Result<Compiled> {
    let most_shown = specs.iter().map(|spec| spec.exprs.len()).max().unwrap_or(0);
    if most_shown + request.keys.len() + request.tables.len() > MAX_VALUES {
        return Err(Error::request(format!("a probe has more than {MAX_VALUES} values"))
            .hint("a struct or an array shows all its parts as one value"));
    }
    let SpanRequest { until, outstanding, within, .. } = &request.spans;
    if options.earlier.plan.is_some() && (until.is_some() || within.is_some() || *outstanding) {
        return Err(Error::request("--until, --within and --outstanding keep to one build"));
    }
    // A slip in the syntax is told at once, before any debug info is read.
    let mut tables = Tables::new(request, options)?;
    if request.path.is_some() && tables.is_some() {
        return Err(Error::request(
            "a path belongs to an event, and a table takes the place of events",
        )
        .hint("leave out the table, and pick the calls with --if"));
    }
    for spec in specs {
        texts(request, tables.as_ref(), spec)
            .try_for_each(|text| parse_argument(text, &|_| false).map(drop))
            .map_err(|error| with_origin(error, spec))?;
        if let Some(expr) = spec.exprs.first().filter(|_| tables.is_some()) {
            return Err(Error::request(format!(
                "a table takes the place of events, so `{expr}` would not be shown"
            ))
            .hint(format!("to group by it: --by '{expr}'")));
        }
    }
    let mut failures = Vec::new();
    let mut tolerate = |error, spec| match with_origin(error, spec) {
        error if options.keep_going => {
            failures.push(error);
            Ok(())
        }
        error => Err(error),
    };
    let (mut points, mut site_count) = (Vec::new(), 0);
    for spec in specs {
        match resolve(request, targets, spec) {
            Ok(spots) => {
                site_count += spots.len();
                check_site_count(site_count, request.limits.max_sites)?;
                note_only_32_bit_calls(&spec.point, &spots, targets);
                points.push((spec, spots));
            }
            Err(error) => tolerate(error, spec)?,
        }
    }
    let unnamed = points.iter_mut().filter(|(spec, _)| spec.name.is_none());
    naming::label_returns_beside_entries(unnamed.flat_map(|(_, spots)| spots));
    let all: Vec<&Spot> = points.iter().flat_map(|(_, spots)| spots).collect();
    if let Some(tables) = &mut tables {
        tables.fit_to(request, Surroundings::of_attach(targets, request.limits), &all)?;
    }
    let ends = spans::resolve_ends(request, targets, &points)?;
    check_site_count(site_count + ends.site_count(), request.limits.max_sites)?;
    let mut pairing = Pairing::new(request, targets, &all, &ends.closing)?;
    let mut compiler = Compiler {
        request,
        targets,
        options,
        plan: options.earlier.builder(),
        tables,
        sites: Vec::new(),
        spots: Vec::new(),
        within: ends.within.as_ref(),
    };
    for (index, (spec, spots)) in points.into_iter().enumerate() {
        match &mut pairing {
            Some(pairing) => compiler.add_openings(pairing, index, spec, spots),
            None => compiler.add_point(index, spec, spots),
        }
        .or_else(|error| tolerate(error, spec))?;
    }
    if compiler.sites.is_empty() && !failures.is_empty() {
        return Err(failures.swap_remove(0));
    }
    compiler.add_ends(&ends, pairing)?;
    failures.into_iter().for_each(|error| targets.notices.skipped(error));
    let Compiler { mut plan, tables, sites, spots, .. } = compiler;
    let max_keys = request.max_keys.unwrap_or(tables::DEFAULT_MAX_KEYS);
    if let Some(tables) = tables {
        tables.finish(&mut plan);
    }
    let explore = |path| Explorer::start(path, request.limits, &spots, targets, &mut plan);
    let explorer = request.path.as_ref().map(explore).transpose()?;
    Ok(Compiled { plan: plan.finish(), sites, spots, max_keys, explorer })
}

/// To be asked after each point, so that many wide globs can't fill the memory first.
pub(crate) fn check_site_count(so_far: usize, max_sites: usize) -> Result<()> {
    if so_far <= max_sites {
        return Ok(());
    }
    let message = format!("that is at least {so_far} sites, and a run may have {max_sites}");
    Err(Error::request(message).hint("narrow the points, or raise --max-sites"))
}

fn resolve(request: &Request, targets: &Targets, spec: &ProbeSpec) -> Result<Vec<Spot>> {
    let target = targets.select(spec.binary.as_deref(), spec.module.as_deref());
    let is_default = spec.binary.is_none() && spec.module.is_none() && targets.has_default();
    let program = targets.process.worker().filter(|_| is_default);
    let outcome =
        target.as_ref().map_err(Error::clone).and_then(|it| resolve_in(request, it, spec));
    // What the kernel lacks is looked for in the traced program. Its other errors stand.
    let is_lacking = outcome.is_err() && target.as_ref().ok().is_none_or(Target::has_missed);
    let in_program = || {
        let target = targets.select(Some(program?.to_str()?), None).ok()?;
        let outcome = resolve_in(request, &target, spec);
        (outcome.is_ok() || !target.has_missed()).then_some(outcome)
    };
    is_lacking.then(in_program).flatten().unwrap_or(outcome)
}

fn resolve_in(request: &Request, target: &Target<'_>, spec: &ProbeSpec) -> Result<Vec<Spot>> {
    let (mut point, mut label) = (Point::parse(&spec.point)?, spec.point.clone());
    let is_call = request.path.is_some() || (request.times_calls && request.spans.until.is_none());
    let is_at_end = match point {
        Point::Code { modifier, .. } => modifier == Some(Modifier::Return),
        Point::Syscall(_) => request.path.is_none(),
        _ => false,
    };
    if is_call && !is_at_end {
        point = point.at_return().map_err(|error| error.at(0..label.len()).within(&label))?;
        // The sites are shown under the name that the user could have typed for them.
        label.push_str(if request.times_calls { "%return" } else { "" });
    }
    let mut spots = points::resolve_point(point, &label, target, request.inlines)?;
    if let Some(name) = &spec.name {
        spots.iter_mut().for_each(|spot| (spot.probe, spot.label) = (name.clone(), None));
    }
    Ok(spots)
}

/// Every expression that a probe's sites evaluate.
fn texts<'a>(
    request: &'a Request,
    tables: Option<&'a Tables>,
    spec: &'a ProbeSpec,
) -> impl Iterator<Item = &'a String> {
    let keys = request.spans.keys.iter().chain(&request.spans.until_keys);
    let own = spec.exprs.iter().chain(&request.filter).chain(keys);
    own.chain(tables.into_iter().flat_map(Tables::texts))
}

/// Says why events that should show a function's parameters will show none.
fn note_unknown_parameters(point: &str, spots: &[Spot], targets: &Targets) {
    let entries = spots.iter().filter(|spot| spot.kind == SiteKind::Entry);
    let mut binaries = entries.filter_map(|spot| Some(spot.code.as_ref()?.binary));
    if let Some(bare) = binaries.find(|binary| binary.btf().is_none() && !binary.has_full_dwarf()) {
        targets.notices.note(format!(
            "{point}: {} has no debug info, so no parameters are shown; `$arg1`, `$arg2` and so on need none",
            bare.name
        ));
    }
}

/// A name such as `open` on arm64 attaches, and then sees nothing of ordinary programs.
fn note_only_32_bit_calls(point: &str, spots: &[Spot], targets: &Targets) {
    let is_32_bit = |spot: &Spot| matches!(&spot.source, Source::Syscall(it) if it.id.is_compat);
    if !spots.is_empty() && spots.iter().all(is_32_bit) {
        targets.notices.note(format!(
            "{point}: only 32-bit programs make this call here; `attach 'syscall:*' --by probe` shows which calls others make"
        ));
    }
}

fn with_origin(error: Error, spec: &ProbeSpec) -> Error {
    spec.origin.iter().fold(error, Error::in_line)
}

impl Compiler<'_> {
    fn add_point(&mut self, index: usize, spec: &ProbeSpec, spots: Vec<Spot>) -> Result<()> {
        self.add_sites(index, spec, spots, |site, tables| site.compile(&spec.exprs, tables))
    }

    /// Adds a site for each spot of a point, or none at all.
    fn add_sites(
        &mut self,
        index: usize,
        spec: &ProbeSpec,
        spots: Vec<Spot>,
        mut compile: impl FnMut(SiteCompiler<'_>, Option<&mut Tables>) -> Result<SiteInfo>,
    ) -> Result<()> {
        let shadowed = self.shadowed_words(spec, &spots);
        let around = Surroundings {
            shadowed: &shadowed,
            ..Surroundings::of_attach(self.targets, self.request.limits)
        };
        let (first_site, first_hidden) = (self.sites.len(), self.plan.plan_mut().sites.len());
        let mut coverage = Coverage::default();
        let added = spots.iter().try_for_each(|spot| {
            let id = self.options.earlier.sites + self.sites.len() as u32;
            let mut lowerer = Lowerer::new(around, spot, &mut self.plan);
            lowerer.adds_details = self.request.shows_details;
            let site = SiteCompiler {
                lowerer,
                coverage: &mut coverage,
                request: self.request,
                options: self.options,
                id,
                values: Vec::new(),
                within: self.within,
                log: None,
            };
            self.sites.push(SiteInfo {
                point: (index, spec.point.clone()),
                ..compile(site, self.tables.as_mut())?
            });
            Ok(())
        });
        match added.and_then(|()| coverage.verdict(&spec.point)) {
            Ok(notes) => {
                self.note_all(notes);
                if spec.exprs.is_empty()
                    && self.tables.is_none()
                    && index < self.request.probes.len()
                {
                    note_unknown_parameters(&spec.point, &spots, self.targets);
                }
                self.spots.extend(spots);
                Ok(())
            }
            Err(error) => {
                self.sites.truncate(first_site);
                self.plan.plan_mut().sites.truncate(first_hidden);
                Err(error)
            }
        }
    }

    /// The words of the context that the expressions use, and that some site has a variable for.
    fn shadowed_words(&mut self, spec: &ProbeSpec, spots: &[Spot]) -> Vec<&'static str> {
        let used: Vec<&str> = texts(self.request, self.tables.as_ref(), spec)
            .flat_map(|text| text.split(|c: char| !c.is_alphanumeric() && c != '_' && c != '$'))
            .collect();
        let around = Surroundings::of_attach(self.targets, self.request.limits);
        let words = BARE_WORDS.into_iter().filter(|word| used.contains(word));
        words
            .filter(|word| {
                spots
                    .iter()
                    .any(|spot| Lowerer::new(around, spot, &mut self.plan).has_variable(word))
            })
            .collect()
    }
}
