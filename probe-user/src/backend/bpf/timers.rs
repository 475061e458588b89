//! Attaches programs to the CPUs' clocks, for `interval:` and `profile:`.

use std::io;
use std::os::fd::BorrowedFd;

use perf_event_open_sys::bindings::{PERF_COUNT_SW_CPU_CLOCK, PERF_TYPE_SOFTWARE, perf_event_attr};
use probe_common::plan::Trigger;

use super::attach::Attacher;
use super::links::Hook;
use crate::sys::cpus;
use crate::sys::perf_event::PerfEvent;

impl Attacher<'_> {
    pub(super) fn attach_timer(
        &mut self,
        program: BorrowedFd<'_>,
        trigger: &Trigger,
    ) -> io::Result<()> {
        let (period_ns, cpus) = match *trigger {
            Trigger::Interval { period_ns } => (period_ns, vec![cpus::any_online()]),
            Trigger::Timer { period_ns } => (period_ns, cpus::online()?),
            _ => return Err(io::ErrorKind::Unsupported.into()),
        };
        for cpu in cpus {
            self.links.add(timer(program, period_ns, cpu)?);
        }
        Ok(())
    }
}

fn timer(program: BorrowedFd<'_>, period_ns: u64, cpu: u32) -> io::Result<Hook> {
    let config = PERF_COUNT_SW_CPU_CLOCK.into();
    let mut attr = perf_event_attr { type_: PERF_TYPE_SOFTWARE, config, ..Default::default() };
    attr.__bindgen_anon_1.sample_period = period_ns;
    attr.set_disabled(1);
    let event = PerfEvent::open(attr, None, Some(cpu))?;
    event.set_program(program)?;
    Ok(Hook::Timer(event))
}
