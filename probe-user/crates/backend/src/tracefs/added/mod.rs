//! Events that outlive bprobe, for other tools. Their arguments are the values themselves:
//! `origins` finds where those come from, `arguments` spells them, and `drafts` makes lines of them.

mod arguments;
mod drafts;
mod origins;
mod store;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap, HashSet};

pub use drafts::Wanted;
use drafts::{Draft, Drafter};
use probe_common::plan::Plan;
use probe_host::error::{Error, Result};
use probe_host::notice;
use store::OWN_GROUP;
pub use store::Store;

pub use super::definition::LONGEST_EVENT_NAME;
use super::definition::{self, event_identifier};
pub use super::events_file::Event;
use super::events_file::define;
use super::features::Features;
use super::max_active;

/// An event that is yet to be made.
struct Planned<'a> {
    group: String,
    /// Before it was numbered.
    stem: String,
    name: String,
    drafts: Vec<Draft<'a>>,
}

impl Store {
    /// Makes all the events or none, and gives their names. With `keep_going`, a site that the
    /// kernel refuses is only a warning.
    pub fn add(&self, plan: &Plan, sites: &[Wanted], keep_going: bool) -> Result<Vec<String>> {
        let features = Features::of(&self.tracefs)?;
        let mut drafter = Drafter { plan, features, warnings: BTreeSet::new() };
        let mut drafts = Vec::new();
        for wanted in sites {
            drafts.extend(drafter.drafts(wanted)?);
        }
        let events = self.gather(drafts, features)?;

        let mut made = Vec::new();
        let outcome = self.define(&events, features, keep_going, &mut made);
        if let Err(error) = outcome.and_then(|()| self.keep(&made)) {
            self.take_back(&made).unwrap_or_else(|left| notice::warn_about(&left));
            return Err(error);
        }
        if made.is_empty() {
            return Err(Error::system("no site can be probed, so nothing was added"));
        }
        drafter.warnings.iter().for_each(notice::warn);
        Ok(made)
    }

    /// Sites with the same name and arguments share an event, where the kernel can do that.
    fn gather<'a>(&self, drafts: Vec<Draft<'a>>, features: Features) -> Result<Vec<Planned<'a>>> {
        let (mut events, mut taken) = (Vec::<Planned<'_>>::new(), HashSet::new());
        let mut owned = HashMap::new();
        for draft in drafts {
            let Wanted { group: provider, name, .. } = draft.wanted;
            let (mut group, mut stem) = (OWN_GROUP.to_owned(), event_identifier(name));
            if let Some(provider) = provider.as_deref().map(event_identifier) {
                if !owned.contains_key(&provider) {
                    let is_owned =
                        provider.starts_with(OWN_GROUP) || self.kernel_owns(&provider)?;
                    owned.insert(provider.clone(), is_owned);
                }
                if owned[&provider] {
                    stem = event_identifier(&format!("{provider}_{name}"));
                } else {
                    group = provider;
                }
            }
            let is_kin = |event: &&mut Planned<'_>| {
                (&event.group, &event.stem) == (&group, &stem)
                    && event.drafts[0].kinship() == draft.kinship()
            };
            match events.iter_mut().find(is_kin).filter(|_| features.shared_events) {
                Some(event) if event.drafts.iter().any(|other| other.trigger == draft.trigger) => {}
                Some(event) => event.drafts.push(draft),
                None => {
                    let full = definition::unused(&mut taken, &format!("{group}:{stem}"));
                    let name = full[group.len() + 1..].to_owned();
                    if self.exists(&group, &name) {
                        return Err(Error::request(format!("the event {full} exists already"))
                            .hint(format!("pick another --name, or `bprobe del {full}` first")));
                    }
                    events.push(Planned { group, stem, name, drafts: vec![draft] });
                }
            }
        }
        Ok(events)
    }

    fn define(
        &self,
        events: &[Planned<'_>],
        features: Features,
        keep_going: bool,
        made: &mut Vec<String>,
    ) -> Result<()> {
        let sites = events.iter().map(|event| event.drafts.len()).sum();
        let max_active = features.max_active.then(|| max_active(sites));
        for Planned { group, name, drafts, .. } in events {
            let (event, full_name) = (format!("{group}/{name}"), format!("{group}:{name}"));
            for draft in drafts {
                let defined =
                    define(&self.tracefs, draft.trigger, max_active, &event, draft.texts());
                match defined
                    .map_err(|reason| format!("can't add {}: {reason}", draft.wanted.place))
                {
                    Ok(()) if made.last() == Some(&full_name) => {}
                    Ok(()) => made.push(full_name.clone()),
                    Err(refusal) if keep_going => notice::warn(refusal),
                    Err(refusal) if sites == 1 => return Err(Error::system(refusal)),
                    Err(refusal) => {
                        return Err(
                            Error::system(refusal).hint("--keep-going adds the other sites")
                        );
                    }
                }
            }
        }
        Ok(())
    }
}
