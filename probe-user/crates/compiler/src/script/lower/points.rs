//! The sites of a script's probes.

use std::hash::Hash;
use std::path::PathBuf;

use probe_common::arch::is_kernel_address;
use probe_common::plan::Trigger;
use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result};
use rustc_hash::FxHashSet;

use super::Options;
use crate::compile::check_site_count;
use crate::lang::ast::Mark;
use crate::lang::glob::Glob;
use crate::lang::literal::script_integer;
use crate::lang::point::{Point, StaticKind};
use crate::places::{self, Inlines, Source, Spot, Targets};
use crate::points;
use crate::script::ast::{AttachPoint, Config, MissingProbes, Probe, Script};

pub(super) struct ScriptSite<'a> {
    pub(super) probe: &'a Probe,
    pub(super) attach_point: &'a AttachPoint,
    pub(super) mark: &'a Mark,
    /// Numbers the script's attach points.
    pub(super) point: usize,
    pub(super) spot: Spot,
}

pub(super) fn resolve<'a>(
    script: &'a Script,
    targets: &Targets,
    options: Options,
) -> Result<Vec<ScriptSite<'a>>> {
    let missing_probes = match script.config.missing_probes {
        MissingProbes::Error if options.keep_going => MissingProbes::Warn,
        chosen => chosen,
    };
    let (mut sites, mut point, mut first_miss) = (Vec::new(), 0, None);
    for probe in &script.probes {
        let (own, mut empty_glob) = (sites.len(), None);
        // Two points of one probe may name the same place.
        let mut known = FxHashSet::default();
        for (attach_point, mark) in &probe.points {
            point += 1;
            let found = match spots(attach_point, mark, &script.config, targets) {
                Ok(found) => found,
                Err(error) => {
                    let blamed = || mark.blame(error.clone().unmarked());
                    first_miss.get_or_insert_with(blamed);
                    match missing_probes {
                        MissingProbes::Ignore => {}
                        MissingProbes::Warn => targets.notices.skipped(blamed()),
                        MissingProbes::Error if mark.text().contains('*') => {
                            empty_glob.get_or_insert_with(blamed);
                        }
                        MissingProbes::Error => return Err(blamed()),
                    }
                    continue;
                }
            };
            let is_new = |spot: &Spot| place(spot).is_none_or(|it| !known.contains(&it));
            let new: Vec<Spot> = found.into_iter().filter(is_new).collect();
            known.extend(new.iter().filter_map(place));
            let site = |spot| ScriptSite { probe, attach_point, mark, point, spot };
            sites.extend(new.into_iter().map(site));
            check_site_count(sites.len(), options.max_sites)?;
        }
        empty_glob.filter(|_| sites.len() == own).map_or(Ok(()), Err)?;
    }
    if sites.is_empty() {
        return Err(
            first_miss.unwrap_or_else(|| Error::request("no point of the script has a site"))
        );
    }
    Ok(sites)
}

/// What is equal for two spots at one instruction.
fn place(spot: &Spot) -> Option<impl Hash + Eq + use<>> {
    let code = spot.code.as_ref().filter(|code| code.address() != 0)?;
    Some((std::ptr::from_ref(code.binary), code.position, spot.kind.name()))
}

/// A point whose binary is a wildcard has the spots of each file that has any.
pub(super) fn spots(
    point: &AttachPoint,
    mark: &Mark,
    config: &Config,
    targets: &Targets,
) -> Result<Vec<Spot>> {
    let mut point = point.clone();
    let is_marker = matches!(point, AttachPoint::Marker { .. });
    let has_process = || targets.has_default() && !targets.process.files().is_empty();
    let files = match point.binary_mut() {
        Some(Some(pattern)) if pattern.contains('*') => files_matching(pattern),
        Some(None) if has_process() => {
            targets.process.files().iter().map(|it| it.path.clone()).collect()
        }
        Some(None)
            if targets.has_default()
                && let Some(name) = &config.default_binary =>
        {
            vec![name.into()]
        }
        Some(None) if targets.has_default() && !is_marker => {
            return Err(Error::request("this uprobe names no program")
                .hint("write `uprobe:BINARY:FUNCTION`, or give -p, -x or a COMMAND"));
        }
        _ => return spots_in_one(&point, mark, targets),
    };
    let (mut all, mut errors) = (Vec::new(), Vec::new());
    for file in files {
        point.binary_mut().into_iter().for_each(|it| *it = Some(file.display().to_string()));
        match spots_in_one(&point, mark, targets) {
            Ok(found) => all.extend(found),
            Err(error) => errors.push((file, error)),
        }
    }
    if all.is_empty() {
        let telling = errors.into_iter().map(|(_, error)| error).min_by_key(Error::is_miss);
        return Err(telling.unwrap_or_else(|| Error::request("no file matches this binary")));
    }
    for (file, error) in errors.iter().filter(|(_, error)| !error.is_miss()) {
        let (text, file, reason) = (mark.label(), file.display(), error.message());
        targets.notices.warn(format!("`{text}` leaves out {file}: {reason}"));
    }
    Ok(all)
}

/// Only the last part of the path can have a `*`.
fn files_matching(pattern: &str) -> Vec<PathBuf> {
    let (folder, name) = pattern.rsplit_once('/').unwrap_or((".", pattern));
    let (entries, glob) = (std::fs::read_dir(format!("{folder}/")), Glob::new(name));
    let matching = entries
        .into_iter()
        .flatten()
        .flatten()
        .filter(|it| glob.matches(&it.file_name().to_string_lossy()));
    let mut files = Vec::from_iter(matching.map(|it| it.path()).filter(|path| path.is_file()));
    files.sort();
    files
}

fn spots_in_one(point: &AttachPoint, mark: &Mark, targets: &Targets) -> Result<Vec<Spot>> {
    let single = |kind, trigger| Ok(vec![Spot::of_trigger(mark.label(), kind, trigger)]);
    let of_static = |kind, provider: &str, name: &str| {
        let point =
            Point::Static { kind: Some(kind), provider: provider.into(), name: name.into() };
        (point, format!("{provider}:{name}"))
    };
    // `within` is the binary or the module, which is part of each site's name.
    let (target, (place, label), within) = match point {
        AttachPoint::Begin => return single(SiteKind::Begin, Trigger::Begin),
        AttachPoint::End => return single(SiteKind::End, Trigger::End),
        &AttachPoint::Interval { period_ns } => {
            return single(SiteKind::Interval, Trigger::Interval { period_ns });
        }
        &AttachPoint::Profile { period_ns } => {
            return single(SiteKind::Timer, Trigger::Timer { period_ns });
        }
        &AttachPoint::Iterator { name } => {
            return single(SiteKind::Iterator, Trigger::Iterator { name: name.into() });
        }
        &AttachPoint::Counter(counter) => return Ok(vec![Spot::of_counter(mark.label(), counter)]),
        AttachPoint::Watch { binary, object } => {
            // As in bpftrace, a user address needs no more than the process.
            let address = object.split(':').next().and_then(script_integer);
            let is_users = address.is_some_and(|it| !is_kernel_address(it));
            let program = targets.process.program().filter(|_| is_users);
            let program = program.as_deref().and_then(|path| path.to_str());
            let named = binary.as_deref().or(targets.options.binary.as_deref());
            let (target, point) =
                (targets.select(named.or(program), None)?, Point::Watch(object.clone()));
            return points::resolve_point(point, &mark.label(), &target, Inlines::Default);
        }
        AttachPoint::RawTracepoint { name } => {
            let (point, label) = of_static(StaticKind::Tracepoint, "*", name);
            let events =
                places::resolve_point(point, &label, &targets.whole_kernel()?, Inlines::Default)?;
            return Ok(events.into_iter().filter_map(raw_tracepoint).collect());
        }
        AttachPoint::Syscall { name } => {
            let (point, kernel) = (Point::Syscall(name.clone()), targets.whole_kernel()?);
            return places::resolve_point(point, &mark.label(), &kernel, Inlines::Default);
        }
        AttachPoint::Tracepoint { group, name } => {
            (targets.whole_kernel()?, of_static(StaticKind::Tracepoint, group, name), None)
        }
        AttachPoint::Marker { binary, provider, name } => {
            let (binary, marker) =
                (binary.as_deref(), of_static(StaticKind::Marker, provider, name));
            (targets.select(binary, None)?, marker, binary.or(Some("")))
        }
        AttachPoint::Code { provider, binary, module, point } => {
            let module = module.as_deref().filter(|module| *module != "vmlinux");
            let target = match module {
                None if provider.is_in_kernel() => targets.whole_kernel()?,
                _ => targets.select(binary.as_deref(), module)?,
            };
            let place = Point::parse(point)?.star_as_lines();
            let place = if provider.is_return() { place.at_return()? } else { place };
            (target, (place, point.clone()), binary.as_deref().or(module))
        }
    };
    let named = |spot: Spot| {
        let parts = [Some(point.kind()), within, Some(spot.probe.as_str())];
        let probe = parts.into_iter().flatten().collect::<Vec<_>>().join(":");
        Spot { probe, ..spot }
    };
    Ok(places::resolve_point(place, &label, &target, Inlines::Default)?
        .into_iter()
        .map(named)
        .collect())
}

fn raw_tracepoint(event: Spot) -> Option<Spot> {
    let Source::Tracepoint { group, name, .. } = event.source else { return None };
    // The events of single system calls are made from the two raw ones.
    if group == "syscalls" {
        return None;
    }
    let probe = format!("rawtracepoint:{name}");
    Some(Spot::of_trigger(probe, event.kind, Trigger::RawTracepoint { name }))
}
