//! Notices when a probed file is replaced by a new build, as a deployment or a linker does it.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant, SystemTime};

use probe_backend::{Backend, Scope};
use probe_compiler::places::FoundFile;
use probe_host::error::Result;
use probe_host::notice;
use probe_host::sys::maps;

use super::files::{Files, Inode};

const CHECK_PERIOD: Duration = Duration::from_millis(50);
/// There can be thousands of containers, and few ever change their files.
const CONTAINER_CHECK_PERIOD: Duration = Duration::from_millis(500);

/// It changes while a file is being written.
type Stamp = (Inode, u64, Option<SystemTime>);

pub(super) struct Rebuilds {
    /// The process whose view of the files counts.
    viewer: Option<u32>,
    /// The key of that process's container, if the scope goes by containers.
    container: Option<String>,
    /// One for each program.
    places: Vec<Place>,
    last_check: Instant,
}

struct Place {
    stamp: Option<Stamp>,
    /// The file is new, and is probed once it has stayed the same for a period.
    is_pending: bool,
}

fn stamp_of(file: &FoundFile) -> Option<Stamp> {
    let metadata = file.reachable.metadata().ok()?;
    Some((Inode::of(&file.reachable, &metadata), metadata.len(), metadata.modified().ok()))
}

impl Rebuilds {
    pub(super) fn new(
        files: &Files<'_>,
        scope: &Scope,
        viewer: Option<u32>,
        container: Option<String>,
    ) -> Self {
        let stamps = files.programs.iter().map(|it| it.seen_by(viewer).as_ref().and_then(stamp_of));
        // A process may run an old build already, while the children that it starts get the new one.
        let places = stamps.map(|stamp| Place { stamp, is_pending: scope.children }).collect();
        Self { viewer, container, places, last_check: Instant::now() }
    }

    pub(super) fn follow(
        &mut self,
        files: &mut Files<'_>,
        backend: &mut dyn Backend,
    ) -> Result<()> {
        let period = if self.container.is_some() { CONTAINER_CHECK_PERIOD } else { CHECK_PERIOD };
        if self.last_check.elapsed() < period {
            return Ok(());
        }
        self.last_check = Instant::now();
        for (program, place) in self.places.iter_mut().enumerate() {
            let file = files.programs[program].seen_by(self.viewer);
            let stamp = file.as_ref().and_then(stamp_of);
            let has_changed = std::mem::replace(&mut place.stamp, stamp) != stamp;
            let has_settled = std::mem::replace(&mut place.is_pending, has_changed) && !has_changed;
            let (Some(file), Some((inode, ..))) = (file, stamp) else { continue };
            if has_changed {
                files.refuse_overwritten(inode, &file)?;
            }
            let is_new = !files.is_probed(inode);
            if has_settled
                && files.probe(program, &file, self.container.as_deref(), backend)
                && is_new
            {
                let news = format!(
                    "{} was replaced, and the new build is traced too",
                    file.path.display()
                );
                match may_have_run(&file, backend.scope()) {
                    true => files.note_gap(format!("{news}; its hits until now are missing")),
                    false => notice::note(news),
                }
            }
        }
        Ok(())
    }

    /// Call it at the end. A build that came too late to be probed is a gap too.
    pub(super) fn conclude(&self, files: &mut Files<'_>, scope: &Scope) {
        for (program, place) in self.places.iter().enumerate() {
            if let Some(file) = files.programs[program].seen_by(self.viewer)
                && let Some(stamp) = stamp_of(&file)
                && (place.is_pending || place.stamp != Some(stamp))
                && !files.is_probed(stamp.0)
                && may_have_run(&file, scope)
            {
                let path = file.path.display();
                files.note_gap(format!(
                    "{path} was replaced just before the end; the new build's hits are missing"
                ));
            }
        }
    }
}

/// Only for a fixed set of processes can it be told that none has.
fn may_have_run(file: &FoundFile, scope: &Scope) -> bool {
    let inode = file.reachable.metadata().ok().map(|metadata| metadata.ino());
    let has_it = |pid: &u32| maps::executable(*pid).iter().any(|it| Some(it.inode) == inode);
    scope.children || scope.pids.as_ref().is_none_or(|pids| pids.iter().any(has_it))
}
