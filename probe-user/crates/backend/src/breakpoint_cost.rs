//! Timing a uprobe's breakpoint, whose cost differs tenfold between machines and is in no statistic.

use std::ffi::CString;
use std::io;
use std::time::Duration;

use perf_event_open_sys::bindings::perf_event_attr;
use probe_host::sys::idle_function::IdleFunction;
use probe_host::sys::perf_event::PerfEvent;
use rustix::time::{ClockId, clock_gettime};

use crate::bpf::event_source;

const ROUNDS: usize = 9;
const CALLS: u32 = 200;

/// The CPU time of a hit on an instruction that the kernel emulates, or on one that it single-steps.
/// The probe is on code that only this thread has.
pub fn breakpoint_cost(is_emulated: bool) -> io::Result<Duration> {
    let type_ = event_source("uprobe").ok_or_else(|| io::Error::other("no uprobes in perf"))?;
    let function = IdleFunction::load(is_emulated)?;
    let (attr, path) = (perf_event_attr { type_, ..Default::default() }, function.path());
    let event = PerfEvent::open_probe(attr, &CString::new(path)?, 0, Some(0), None)?;
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let mut rounds = [(); ROUNDS].map(|()| {
        let began = cpu_time();
        (0..CALLS).for_each(|_| function.call());
        cpu_time().saturating_sub(began) / CALLS
    });
    if event.count()? == 0 {
        return Err(io::Error::other("the kernel set no breakpoint"));
    }
    rounds.sort_unstable();
    Ok(rounds[ROUNDS / 2])
}
