//! From a plan's sites to the events that stand for them, before anything is made.

use std::collections::{BTreeSet, HashSet};

use probe_common::plan::{Plan, Side, Trigger};
use probe_common::record::Shape;
use probe_host::error::{Error, Result};

use super::arguments::{Lack, Speller, Typed};
use super::origins::Origins;
use crate::semaphore_flags::layout::Layouts;
use crate::tracefs::definition::{RESERVED_NAMES, identifier, unused};
use crate::tracefs::features::Features;
use crate::tracefs::fetch::MOST_ARGUMENTS;
use crate::tracefs::probe::obstacle;

/// A site that the user sees.
pub struct Wanted {
    pub owner: u32,
    /// For messages.
    pub place: String,
    /// A marker's provider.
    pub group: Option<String>,
    pub name: String,
    pub is_return: bool,
    /// If set, only these of the plan's probes are used, and each of their hits is one of the site.
    pub triggers: Option<Vec<Trigger>>,
    /// The values that the user didn't name, which may be left out.
    pub optional: Vec<String>,
}

/// One line of a definition.
pub(super) struct Draft<'a> {
    pub(super) wanted: &'a Wanted,
    pub(super) trigger: &'a Trigger,
    /// With their names in the event.
    pub(super) arguments: Vec<(String, Typed)>,
}

impl Draft<'_> {
    /// What the probes of one event must have in common.
    pub(super) fn kinship(&self) -> (Option<Side>, bool, Vec<(&str, &str)>) {
        let types = self.arguments.iter().map(|(name, typed)| (name.as_str(), typed.ty.as_str()));
        (self.trigger.side(), self.trigger.is_return(), types.collect())
    }

    pub(super) fn texts(&self) -> impl Iterator<Item = (String, String)> {
        let text = |typed: &Typed| format!("{}:{}", typed.source, typed.ty);
        self.arguments.iter().map(move |(name, typed)| (name.clone(), text(typed)))
    }
}

pub(super) struct Drafter<'a> {
    pub(super) plan: &'a Plan,
    pub(super) features: Features,
    pub(super) warnings: BTreeSet<String>,
}

impl<'a> Drafter<'a> {
    pub(super) fn drafts(&mut self, wanted: &'a Wanted) -> Result<Vec<Draft<'a>>> {
        let refuse = |cause: &str| Error::request(format!("can't add {}: {cause}", wanted.place));
        let mut drafts: Vec<Draft<'_>> = Vec::new();
        let mut layouts = Layouts::default();
        for site in self.plan.sites.iter().filter(|site| site.owner == wanted.owner) {
            let trigger = &site.trigger;
            if wanted.triggers.as_ref().is_some_and(|chosen| !chosen.contains(trigger)) {
                continue;
            }
            let side = match (trigger.side(), trigger) {
                (Some(side), _) => side,
                (_, Trigger::Tracepoint { .. }) => {
                    return Err(refuse("a tracepoint is an event already")
                        .hint("give its name to `perf record -e` or `trace-cmd record -e`"));
                }
                _ => return Err(refuse("only a place in code can be an event")),
            };
            if let Some(cause) = obstacle(trigger, self.features) {
                return Err(refuse(cause));
            }
            if layouts.aliased_semaphore(trigger).is_some() {
                return Err(refuse("two segments map this marker's page of the file, so the kernel would raise the wrong semaphore")
                    .hint("`bprobe attach` raises the right one; so does the kernel if GNU ld links the file"));
            }
            let is_new = drafts.iter().all(|draft| draft.trigger != trigger);
            let Some(origins) = Origins::of(self.plan, site).filter(|_| is_new) else { continue };
            match (origins.skips_hits && wanted.triggers.is_none(), wanted.is_return) {
                (true, true) => {
                    return Err(refuse("it returns through code that other functions share")
                        .hint("`bprobe attach` can tell its returns from theirs"));
                }
                (true, false) => self.warn(format!(
                    "the first instruction of {} heads a loop, so the event fires on each turn",
                    wanted.place
                )),
                (false, _) => {}
            }
            let speller = Speller {
                origins: &origins,
                anchors: &self.plan.anchors,
                features: self.features,
                side,
                is_return: trigger.is_return(),
            };
            let arguments = self.arguments(wanted, &speller)?;
            let size: u32 = arguments.iter().map(|(_, typed)| typed.size).sum();
            if arguments.len() > MOST_ARGUMENTS || size > self.features.room_for_numbers() {
                return Err(refuse("its values don't fit in one event").hint("pick members"));
            }
            drafts.push(Draft { wanted, trigger, arguments });
        }
        if wanted.triggers.as_ref().is_some_and(|chosen| chosen.len() != drafts.len()) {
            return Err(refuse("an instruction that it returns to can't take a probe")
                .hint("trace it with `bprobe attach`"));
        }
        Ok(drafts)
    }

    fn arguments(
        &mut self,
        wanted: &Wanted,
        speller: &Speller<'_>,
    ) -> Result<Vec<(String, Typed)>> {
        let layout = speller.origins.layout.map(|id| &self.plan.layouts[id.index()]);
        let mut taken: HashSet<String> = RESERVED_NAMES.map(str::to_owned).into();
        let mut arguments = Vec::new();
        let mut room_for_strings = self.features.room_for_strings(speller.side);
        for field in layout.iter().flat_map(|layout| &layout.fields) {
            let name = &field.name;
            let value = speller.value(name, &field.slot);
            match value.and_then(|all| self.bound_strings(all, &mut room_for_strings)) {
                Ok(all) => arguments.extend(
                    all.into_iter()
                        .map(|typed| (unused(&mut taken, &identifier(&typed.path)), typed)),
                ),
                // A named value that no site has was refused before.
                Err(_) if matches!(field.slot.shape, Shape::Absent(_)) => {
                    self.warn(format!("`{name}` is left out at the sites that don't have it"));
                }
                Err((part, cause)) if wanted.optional.contains(name) => {
                    self.warn(format!(
                        "`{name}` is left out where tracefs can't fetch `{part}`: {cause}"
                    ));
                }
                Err((part, cause)) => {
                    let place = &wanted.place;
                    return Err(Error::request(format!(
                        "tracefs can't fetch `{part}` at {place}: {cause}"
                    ))
                    .hint("leave it out, or trace it with `bprobe attach`"));
                }
            }
        }
        Ok(arguments)
    }

    /// The kernel bounds a string only at 4 KB, so each that the record has no room for becomes an array.
    fn bound_strings(&mut self, all: Vec<Typed>, room: &mut usize) -> Result<Vec<Typed>, Lack> {
        let bound = |typed: Typed| {
            if !typed.is_unbounded() {
                return Ok(typed);
            }
            if let Some(left) = room.checked_sub(1) {
                *room = left;
                return Ok(typed);
            }
            let path = typed.path.clone();
            let array = typed.bounded(self.features).map_err(|cause| (path.clone(), cause))?;
            self.warn(format!(
                "`{path}` is an array of the string's first {} bytes, since a long `string` would overflow a buffer of the kernel",
                array.size
            ));
            Ok(array)
        };
        all.into_iter().map(bound).collect()
    }

    fn warn(&mut self, warning: String) {
        self.warnings.insert(warning);
    }
}
