//! The sites of a script's probes.

use probe_common::plan::Trigger;

use super::Options;
use crate::error::{Error, Result};
use crate::notice;
use crate::places::{self, Inlines, Source, Spot, Targets};
use crate::script::ast::{AttachPoint, CodeProvider, Mark, MissingProbes, Probe, Script};
use crate::site_info::SiteKind;

pub(super) struct ScriptSite<'a> {
    pub(super) probe: &'a Probe,
    pub(super) attach_point: &'a AttachPoint,
    pub(super) mark: &'a Mark,
    /// Numbers the script's attach points.
    pub(super) point: usize,
    pub(super) spot: Spot,
    /// For the kinds of site that only scripts have.
    pub(super) trigger: Option<Trigger>,
}

pub(super) fn resolve<'a>(
    script: &'a Script,
    targets: &Targets,
    options: Options,
) -> Result<Vec<ScriptSite<'a>>> {
    let (mut sites, mut point, mut first_miss) = (Vec::<ScriptSite<'a>>::new(), 0, None);
    for probe in &script.probes {
        let (own, mut empty_glob) = (sites.len(), None);
        for (attach_point, mark) in &probe.points {
            point += 1;
            let found = match spots(attach_point, mark, targets)
                .map_err(|error| mark.blame(error.unmarked()))
            {
                Ok(found) => found,
                Err(error) => {
                    first_miss.get_or_insert_with(|| error.clone());
                    match script.config.missing_probes {
                        MissingProbes::Ignore => {}
                        MissingProbes::Error
                            if !options.keep_going && mark.text().contains('*') =>
                        {
                            empty_glob = Some(error)
                        }
                        MissingProbes::Error if !options.keep_going => return Err(error),
                        MissingProbes::Error | MissingProbes::Warn => notice::warn_about(&error),
                    }
                    continue;
                }
            };
            // Two points of one probe may name the same place.
            let place = |spot: &Spot| {
                spot.code
                    .as_ref()
                    .filter(|code| code.address() != 0)
                    .map(|code| (std::ptr::from_ref(code.binary), code.position, spot.kind.name()))
            };
            let known: rustc_hash::FxHashSet<_> =
                sites[own..].iter().filter_map(|site| place(&site.spot)).collect();
            let new = found
                .into_iter()
                .filter(|(spot, _)| place(spot).is_none_or(|place| !known.contains(&place)));
            sites.extend(new.map(|(spot, trigger)| ScriptSite {
                probe,
                attach_point,
                mark,
                point,
                spot,
                trigger,
            }));
        }
        empty_glob.filter(|_| sites.len() == own).map_or(Ok(()), Err)?;
    }
    if sites.is_empty() {
        return Err(first_miss.unwrap_or_else(|| {
            Error::request("the script has no probe")
                .hint("write one such as `begin { printf(\"hello\\n\"); }`")
        }));
    }
    if sites.len() > options.max_sites {
        return Err(Error::request(format!(
            "that is {} sites, and a run may have {}",
            sites.len(),
            options.max_sites
        ))
        .hint("narrow the probes, or raise --max-sites"));
    }
    Ok(sites)
}

fn spots(
    point: &AttachPoint,
    mark: &Mark,
    targets: &Targets,
) -> Result<Vec<(Spot, Option<Trigger>)>> {
    let alone = |kind, period_ns, trigger| {
        Ok(vec![(
            Spot {
                probe: mark.text().to_owned(),
                kind,
                source: Source::Timer { period_ns },
                code: None,
            },
            trigger,
        )])
    };
    let (target, text, prefix) = match point {
        AttachPoint::Begin => return alone(SiteKind::Timer, 0, Some(Trigger::Begin)),
        AttachPoint::End => return alone(SiteKind::Timer, 0, Some(Trigger::End)),
        AttachPoint::Interval { period_ns } => {
            return alone(
                SiteKind::Timer,
                *period_ns,
                Some(Trigger::Interval { period_ns: *period_ns }),
            );
        }
        AttachPoint::Profile { period_ns } => return alone(SiteKind::Timer, *period_ns, None),
        AttachPoint::RawTracepoint { name } => {
            let raw = |spot: Spot| {
                let Source::Tracepoint { group, name, .. } = &spot.source else { return None };
                let source = Source::Tracepoint {
                    group: group.clone(),
                    name: name.clone(),
                    fields: [].into(),
                };
                // The events of single system calls are made from the two raw ones.
                (group != "syscalls").then(|| {
                    (
                        Spot { probe: format!("rawtracepoint:{name}"), source, ..spot.clone() },
                        Some(Trigger::RawTracepoint { name: name.clone() }),
                    )
                })
            };
            return Ok(places::resolve(
                &format!("tracepoint:*:{name}"),
                &targets.whole_kernel()?,
                Inlines::Default,
            )?
            .into_iter()
            .filter_map(raw)
            .collect());
        }
        AttachPoint::Tracepoint { group, name } => {
            (targets.whole_kernel()?, format!("tracepoint:{group}:{name}"), "tracepoint".to_owned())
        }
        AttachPoint::Marker { binary, provider, name } => {
            let binary = binary.as_deref().filter(|binary| !["", "*"].contains(binary));
            (
                targets.select(binary, None)?,
                format!("%{provider}:{name}"),
                format!("usdt:{}", binary.unwrap_or_default()),
            )
        }
        AttachPoint::Code { provider, binary, module, point } => {
            let (name, is_return) = match provider {
                CodeProvider::Kprobe => ("kprobe", false),
                CodeProvider::Kretprobe => ("kretprobe", true),
                CodeProvider::Uprobe => ("uprobe", false),
                CodeProvider::Uretprobe => ("uretprobe", true),
                CodeProvider::Fentry => ("fentry", false),
                CodeProvider::Fexit => ("fexit", true),
            };
            let module = module.as_deref().filter(|module| !["vmlinux", "*"].contains(module));
            let target = if binary.is_none() && module.is_none() && !name.starts_with('u') {
                targets.whole_kernel()?
            } else {
                targets.select(binary.as_deref(), module)?
            };
            let prefix = [Some(name), binary.as_deref(), module]
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join(":");
            (target, format!("{point}{}", if is_return { "%return" } else { "" }), prefix)
        }
    };
    let named = |spot: Spot| {
        let own = spot
            .probe
            .trim_start_matches('%')
            .trim_start_matches("tracepoint:")
            .trim_end_matches("%return");
        (Spot { probe: format!("{prefix}:{own}"), ..spot.clone() }, None)
    };
    Ok(places::resolve(&text, &target, Inlines::Default)?.into_iter().map(named).collect())
}
