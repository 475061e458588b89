//! Follows the modules that a plan probes or reads, which may be unloaded and loaded again elsewhere.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;

use probe_common::plan::{Anchor, Plan};
use probe_host::error::{Error, Result};
use probe_host::sys::clock::now;
use probe_host::sys::modules;

use super::anchors::section_start;

const CHECK_PERIOD_NS: u64 = 10_000_000;
/// The section that holds a module's `struct module`.
const DESCRIPTOR_SECTION: &str = ".gnu.linkonce.this_module";

/// Where an anchor in a module is now. All is 0 while the module isn't loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Placement {
    pub(super) address: u64,
    /// The address of the module's `struct module`.
    pub(super) descriptor: u64,
    /// It differs for each load, even at the same address.
    load: u64,
}

pub(super) struct ModuleWatch<'a> {
    anchors: &'a [Anchor],
    /// The note with each module's build-id, once it has been seen loaded.
    builds: BTreeMap<String, Option<Vec<u8>>>,
    /// By position among the anchors.
    pub(super) placements: BTreeMap<usize, Placement>,
    pub(super) checked_at: u64,
}

impl<'a> ModuleWatch<'a> {
    pub(super) fn new(anchors: &'a [Anchor]) -> Self {
        Self { anchors, builds: BTreeMap::new(), placements: BTreeMap::new(), checked_at: 0 }
    }

    /// Watches the modules of these sites too.
    pub(super) fn add(&mut self, plan: &Plan) {
        let probed =
            plan.sites.iter().filter_map(|site| site.trigger.kernel_code()?.module.as_deref());
        let read = plan.anchors.iter().filter_map(|anchor| match anchor {
            Anchor::Section { module, .. } => Some(module.as_str()),
            Anchor::Symbol(_) => None,
        });
        for name in probed.chain(read) {
            self.builds.entry(name.to_owned()).or_insert_with(|| modules::build_id_note(name));
        }
    }

    pub(super) fn is_due(&self) -> bool {
        !self.builds.is_empty() && now().saturating_sub(self.checked_at) >= CHECK_PERIOD_NS
    }

    /// Fails if a module has come back as another build, for which the plan's offsets are wrong.
    pub(super) fn check_builds(&mut self) -> Result<()> {
        for (name, known) in &mut self.builds {
            if let Some(build) = modules::build_id_note(name)
                && *known.get_or_insert_with(|| build.clone()) != build
            {
                return Err(Error::system(format!("the module {name} was loaded again from another build, which the probes don't fit"))
                    .hint("start the trace again"));
            }
        }
        Ok(())
    }

    /// Reads the placements anew, and tells whether any has changed.
    pub(super) fn locate(&mut self) -> bool {
        self.checked_at = now();
        let place = |(index, anchor): (usize, &Anchor)| match anchor {
            Anchor::Section { module, name } => {
                Some((index, placement(module, name).unwrap_or_default()))
            }
            Anchor::Symbol(_) => None,
        };
        let placements = self.anchors.iter().enumerate().filter_map(place).collect();
        std::mem::replace(&mut self.placements, placements) != self.placements
    }
}

fn placement(module: &str, section: &str) -> Option<Placement> {
    Some(Placement {
        load: modules::folder(module).join("sections").metadata().ok()?.ino(),
        address: section_start(module, section).ok()?,
        descriptor: section_start(module, DESCRIPTOR_SECTION).ok()?,
    })
}
