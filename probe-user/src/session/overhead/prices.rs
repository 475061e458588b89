//! What one firing of a plan's probes costs on this machine.

use std::os::unix::fs::FileExt;

use probe_backend::{Work, breakpoint_cost};
use probe_binary::arch::{LONGEST_INSTRUCTION, MachineCode};
use probe_common::arch::Arch;
use probe_common::plan::{Plan, Trigger, UserCode};
use probe_host::error::{Error, Result};
use probe_host::sys::cpu_time::CpuTime;
use probe_host::sys::regular_file;

/// A probe in the kernel needs no change of mode. This is its price in emulated breakpoints.
const KERNEL_PROBE: f64 = 0.25;
/// The same for a handler whose time the kernel doesn't tell, or for the record that tracefs writes.
const UNTIMED_HANDLER: f64 = 1.0;
/// The way into the kernel and back counts as user time, so a hit costs more than its system time:
/// up to one and a half times as much, where it was measured.
const BEYOND_SYSTEM_TIME: f64 = 2.0;

/// In nanoseconds.
pub(super) struct Prices {
    /// That of the dearest site, since the back ends count the firings of all sites together.
    trap: f64,
    untimed_handler: f64,
    /// An interrupt is not counted as the system time of the task that it stops.
    has_interrupts: bool,
}

impl Prices {
    pub(super) fn measure(plan: &Plan) -> Result<Self> {
        let time = |is_emulated| {
            breakpoint_cost(is_emulated).map(|cost| cost.as_nanos() as f64).map_err(|cause| {
                Error::system(format!("--max-overhead can't time a breakpoint here: {cause}"))
                    .hint("that takes root and a kernel with uprobes; else bound the run with -d")
            })
        };
        let triggers = || plan.sites.iter().map(|site| &site.trigger);
        let has_interrupts = triggers().any(Trigger::is_sampled);
        let emulated = time(true)?;
        // Without any site yet, the code that will be probed is not known.
        let trap = if plan.sites.is_empty() || triggers().any(takes_debug_trap) {
            time(false)?
        } else if has_interrupts || triggers().any(Trigger::in_user_space) {
            emulated
        } else {
            emulated * KERNEL_PROBE
        };
        Ok(Self { trap, untimed_handler: emulated * UNTIMED_HANDLER, has_interrupts })
    }

    /// The part of this CPU time that the work took, from 0 to 1.
    pub(super) fn share(&self, work: Work, time: CpuTime) -> f64 {
        let firings = work.firings as f64;
        let handlers = match work.handler_time {
            // The programs also ran for tasks outside the scope.
            Some(all) => all as f64 * firings / (firings + work.passed_by as f64).max(1.0),
            None => firings * self.untimed_handler,
        };
        let total = time.total as f64;
        let most = if self.has_interrupts {
            total
        } else {
            total.min(time.system as f64 * BEYOND_SYSTEM_TIME)
        };
        (firings * self.trap + handlers).min(most) / total.max(1.0)
    }
}

/// Whether it is a watchpoint, or a uprobe that the kernel single-steps.
fn takes_debug_trap(trigger: &Trigger) -> bool {
    matches!(trigger, Trigger::Watch(_))
        || trigger.user_code().is_some_and(|(code, _)| is_emulated(code) != Some(true))
}

fn is_emulated(code: &UserCode) -> Option<bool> {
    let mut bytes = [0; LONGEST_INSTRUCTION as usize];
    let length = regular_file::open(&code.path).ok()?.0.read_at(&mut bytes, code.offset).ok()?;
    Some(MachineCode { arch: Arch::HOST, bytes: &bytes[..length], address: 0 }.is_emulated())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_the_traps_and_the_handlers_up_to_the_system_time() {
        let prices = Prices { trap: 100.0, untimed_handler: 50.0, has_interrupts: false };
        let share = |prices: &Prices, passed_by, handler_time, system| {
            let work = Work { firings: 10, passed_by, handler_time };
            prices.share(work, CpuTime { total: 10_000, system })
        };
        assert_eq!(share(&prices, 0, None, 9000), 0.15);
        assert_eq!(share(&prices, 0, Some(2000), 9000), 0.3);
        assert_eq!(share(&prices, 30, Some(4000), 9000), 0.2);
        assert_eq!(share(&prices, 0, None, 500), 0.1);
        assert_eq!(share(&Prices { has_interrupts: true, ..prices }, 0, None, 500), 0.15);
    }
}
