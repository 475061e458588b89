//! Which CPUs are online. Any of them can be taken offline, CPU 0 too.

use std::io;

pub(crate) fn online() -> io::Result<Vec<u32>> {
    aya::util::online_cpus().map_err(|(_, cause)| cause)
}

/// A CPU to open a perf event on, where it doesn't matter which. The caller's own is online.
pub(crate) fn any_online() -> u32 {
    rustix::thread::sched_getcpu() as u32
}
