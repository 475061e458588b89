//! What perf can do with cgroups. It goes by a controller of its own, which follows version 2 only
//! once some other controller has been enabled there.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use perf_event_open_sys::bindings::PERF_SAMPLE_CGROUP;
use probe_host::error::{Doing, Error, Result};
use probe_host::sys::perf_event::{PerfEvent, dummy};
use probe_host::sys::perf_record::for_ring;
use probe_host::sys::{cgroups, cpus};

/// Opens a cgroup that events can be kept to.
pub(super) fn open(path: &Path) -> Result<File> {
    let cgroup = File::open(path).doing(|| format!("open the cgroup {}", path.display()))?;
    let cpu = cpus::current();
    PerfEvent::open_in_cgroup(for_ring(dummy()), cgroup.as_fd(), cpu).map_err(|cause| {
        Error::system(format!("tracefs can't keep to `--cgroup`: perf doesn't know it ({cause})"))
            .hint("enable any controller, as with `echo +pids > /sys/fs/cgroup/cgroup.subtree_control`")
            .hint("or narrow it with `-p` or `--comm`")
    })?;
    Ok(cgroup)
}

/// Whether a sample can tell its task's cgroup. Where perf doesn't follow, it names the root for all.
pub(super) fn samples_have_ids() -> bool {
    let has_controllers = |root: &PathBuf| {
        fs::read_to_string(root.join("cgroup.subtree_control"))
            .is_ok_and(|enabled| !enabled.trim().is_empty())
    };
    let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let in_version_1 = own
        .lines()
        .filter_map(|line| line.split(':').nth(1))
        .any(|names| names.contains("perf_event"));
    let mut attr = for_ring(dummy());
    attr.sample_type |= u64::from(PERF_SAMPLE_CGROUP);
    cgroups::roots().iter().any(has_controllers)
        && !in_version_1
        && PerfEvent::open(attr, Some(0), None).is_ok()
}
