//! The sites of `--until`, `--outstanding` and `--within`, beside those of POINT.

use probe_common::plan::Site;
use probe_common::site_info::{SiteInfo, SiteKind, ValueInfo};
use probe_host::error::{Error, Result};

use super::coverage::Coverage;
use super::site::{Pairing, SiteCompiler, close_call};
use super::{Compiler, Request};
use crate::lang::point::Point;
use crate::lang::probe_list::ProbeSpec;
use crate::places::{self, Inlines, Spot, Target, Targets, inlined_calls};
use crate::points;
use crate::spans::within::{FunctionCopy, Within};
use crate::values::{Lowerer, Surroundings};

/// The places that the options name.
pub(super) struct Ends {
    pub(super) closing: Vec<Spot>,
    pub(super) within: Option<Within>,
}

impl Ends {
    pub(super) fn site_count(&self) -> usize {
        self.closing.len() + self.within.as_ref().map_or(0, |within| within.copies.len())
    }
}

/// The order in which sites run where they share an instruction. A point that closes its own spans
/// closes the last one first, and a function that is a single `ret` is entered before it returns.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    EnterWithin,
    Close,
    Entry,
    CloseAtReturn,
    Other,
    LeaveWithin,
}

pub(super) fn resolve_ends(
    request: &Request,
    targets: &Targets,
    points: &[(&ProbeSpec, Vec<Spot>)],
) -> Result<Ends> {
    let (mut closing, mut copies) = (Vec::new(), Vec::new());
    if let Some(until) = &request.spans.until {
        for target in targets_of(until, targets, points)? {
            closing.extend(points::resolve(&until.point, &target, request.inlines)?);
        }
    }
    if let Some(within) = &request.spans.within {
        for target in targets_of(within, targets, points)? {
            copies.extend(copies_of(&within.point, &target, request.inlines)?);
        }
    }
    Ok(Ends { closing, within: (!copies.is_empty()).then(|| Within::new(copies)) })
}

/// The point of an option is looked for in the target of each probe, unless it names its own.
fn targets_of<'a>(
    own: &ProbeSpec,
    targets: &'a Targets,
    points: &[(&ProbeSpec, Vec<Spot>)],
) -> Result<Vec<Target<'a>>> {
    let mut found: Vec<Target<'_>> = Vec::new();
    for (spec, _) in points {
        let named = if own.binary.is_some() || own.module.is_some() { own } else { spec };
        let target = match named.module.as_deref() {
            Some("vmlinux") => targets.whole_kernel()?,
            module => targets.select(named.binary.as_deref(), module)?,
        };
        if found.iter().all(|known| !std::ptr::eq(known.main(), target.main())) {
            found.push(target);
        }
    }
    Ok(found)
}

fn copies_of(function: &str, target: &Target<'_>, inlines: Inlines) -> Result<Vec<FunctionCopy>> {
    let exit = Point::parse(function)?.at_return().map_err(|_| {
        Error::request(format!("--within takes a function, and `{function}` is none"))
            .hint("write FUNC, or '-x PATH FUNC'")
    })?;
    let (mut copies, mut is_out_of_line) = (Vec::new(), false);
    for entry in points::resolve(function, target, inlines)? {
        match entry.code.as_ref().filter(|code| code.is_inlined()) {
            Some(code) => {
                copies.push(FunctionCopy::Inlined(entry.clone(), inlined_calls(code, target)?))
            }
            None => is_out_of_line = true,
        }
    }
    if is_out_of_line || copies.is_empty() {
        let exits = places::resolve_point(exit, function, target, Inlines::Never)?;
        copies.extend(exits.into_iter().map(FunctionCopy::OutOfLine));
    }
    Ok(copies)
}

impl Compiler<'_> {
    /// Adds the sites of a point that opens spans.
    pub(super) fn add_openings(
        &mut self,
        pairing: &mut Pairing,
        index: usize,
        spec: &ProbeSpec,
        spots: Vec<Spot>,
    ) -> Result<()> {
        let (first, are_calls) = (self.sites.len(), self.request.spans.until.is_none());
        let opening =
            if are_calls { spots.iter().map(Spot::entry).collect() } else { spots.clone() };
        self.add_sites(index, spec, opening, |site, tables| {
            site.open(pairing, &spec.exprs, tables.as_deref())
        })?;
        let around = Surroundings::of_attach(self.targets, self.request.limits);
        for (site, exit) in self.sites[first..].iter_mut().zip(&spots).filter(|_| are_calls) {
            if let (None, Some(code)) = (&site.error, &exit.code) {
                site.error = close_call(Lowerer::new(around, exit, &mut self.plan), code, site.id)?;
            }
            if site.error.is_some() {
                self.plan.plan_mut().sites.retain(|own| own.owner != site.id);
            }
        }
        Ok(())
    }

    /// Adds the sites of the options, once the probes have theirs.
    pub(super) fn add_ends(&mut self, ends: &Ends, pairing: Option<Pairing>) -> Result<()> {
        if pairing.is_none() && ends.within.is_none() {
            return Ok(());
        }
        let first_closing = self.sites.len();
        if let Some(pairing) = pairing {
            self.add_closings(pairing, &ends.closing)?;
        }
        let turn = |site: &Site| match self.spots[site.owner as usize].kind {
            SiteKind::Return if site.owner as usize >= first_closing => Turn::CloseAtReturn,
            _ if site.owner as usize >= first_closing => Turn::Close,
            SiteKind::Entry => Turn::Entry,
            _ => Turn::Other,
        };
        let mut turns = Vec::from_iter(self.plan.plan_mut().sites.iter().map(turn));
        if let Some((within, spec)) = ends.within.as_ref().zip(self.request.spans.within.as_ref()) {
            self.add_within(within, spec, &mut turns)?;
        }
        let sites = &mut self.plan.plan_mut().sites;
        let mut ordered = Vec::from_iter(turns.into_iter().zip(sites.drain(..)));
        ordered.sort_by_key(|(turn, _)| *turn);
        sites.extend(ordered.into_iter().map(|(_, site)| site));
        Ok(())
    }

    fn add_closings(&mut self, mut pairing: Pairing, closing: &[Spot]) -> Result<()> {
        let (request, openings) = (self.request, self.sites.len());
        let around = Surroundings::of_attach(self.targets, request.limits);
        let label = request.probes.first().map_or("", |spec| &spec.point);
        self.note_all(pairing.take_key_coverage().verdict(label)?);
        let lister = Pairing::lister();
        if let Some(tables) = &mut self.tables {
            let spots =
                if request.spans.outstanding { std::slice::from_ref(&lister) } else { closing };
            tables.settle_signs(around, &pairing.each_kind_at(spots));
        }
        let mut late_values = Vec::new();
        if let Some(until) = &request.spans.until {
            self.add_sites(request.probes.len(), until, closing.to_vec(), |site, tables| {
                site.close(&mut pairing, tables)
            })?;
            self.note_all(pairing.take_key_coverage().verdict(&until.point)?);
            let values = self
                .sites
                .get(openings)
                .map(|site| site.values.iter().skip(request.spans.keys.len()));
            late_values.extend(values.into_iter().flatten().cloned());
        }
        let mut listing = None;
        if request.spans.outstanding {
            let mut coverage = Coverage::default();
            let mut site = SiteCompiler {
                lowerer: Lowerer::new(around, &lister, &mut self.plan),
                coverage: &mut coverage,
                request,
                options: self.options,
                id: 0,
                values: Vec::new(),
                within: None,
                log: None,
            };
            listing = Some(site.list(&mut pairing, self.tables.as_mut())?);
            late_values = site.values;
            self.note_all(coverage.verdict(label)?);
        }
        // An event belongs to the site that opened its span.
        for site in &mut self.sites[..openings] {
            let is_new = |late: &&ValueInfo| site.values.iter().all(|own| own.expr != late.expr);
            let new = Vec::from_iter(late_values.iter().filter(is_new).cloned());
            site.values.extend(
                new.into_iter()
                    .map(|late| ValueInfo { location: "at the span's end".to_owned(), ..late }),
            );
        }
        pairing.finish(&mut self.plan, listing);
        Ok(())
    }

    pub(super) fn note_all(&self, notes: Vec<String>) {
        notes.into_iter().for_each(|note| self.targets.notices.note(note));
    }

    /// Extends `turns` by those of the new sites of the plan.
    fn add_within(
        &mut self,
        within: &Within,
        spec: &ProbeSpec,
        turns: &mut Vec<Turn>,
    ) -> Result<()> {
        let around = Surroundings::of_attach(self.targets, self.request.limits);
        let mut has_landings = false;
        for copy in &within.copies {
            let (id, first) = (self.sites.len() as u32, turns.len());
            let error = within.add_first(around, &mut self.plan, copy, id)?;
            turns.resize(self.plan.plan_mut().sites.len(), Turn::EnterWithin);
            let error = error.or(within.add_last(around, &mut self.plan, copy, id)?);
            turns.resize(self.plan.plan_mut().sites.len(), Turn::LeaveWithin);
            if error.is_some() {
                self.plan.plan_mut().sites.truncate(first);
            } else if !std::mem::replace(&mut has_landings, true) {
                within.add_landings(around, &mut self.plan, id)?;
            }
            turns.resize(self.plan.plan_mut().sites.len(), Turn::EnterWithin);
            let (point, entry) =
                ((self.request.probes.len() + 1, spec.point.clone()), copy.spot().entry());
            self.sites.push(SiteInfo { id, role: Some("within"), error, point, ..entry.info() });
            self.spots.push(entry);
        }
        Ok(())
    }
}
