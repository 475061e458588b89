//! Carries a run over to the CPUs that come online during it.

use probe_common::plan::Counter;
use probe_host::error::{Doing, Result};
use probe_host::notice;

use super::reader::{HIT_LANE, TASK_LANE};
use super::run::Run;

impl Run<'_> {
    /// The hits of kprobes and uprobes on a CPU that had no events yet show when the books are
    /// closed, since tracefs counts them on all CPUs.
    pub(super) fn follow_cpus(&mut self) -> Result<()> {
        let Self { rings, reader, has_uncounted_misses, .. } = self;
        let outcome = rings.follow_cpus(|arrival| {
            let (cpu, mut missed_ticks) = (arrival.cpu, 0);
            if let Some(stream) = &mut reader.credentials {
                stream.events.open_on(cpu, arrival.outputs[TASK_LANE], true)?;
            }
            for stream in &mut reader.streams {
                stream.events.open_on(cpu, arrival.outputs[HIT_LANE], true)?;
                match stream.events.recipe.period_ns {
                    Some(period_ns) => missed_ticks += arrival.unseen_ns / period_ns.max(1),
                    None if stream.events.recipe.is_profiled => {}
                    None => {
                        *has_uncounted_misses = true;
                        notice::warn_once(format!(
                            "CPU {cpu} came online, and tracefs has no count of the tracepoints and counters that fired there before bprobe noticed"
                        ));
                    }
                }
            }
            reader.evaluator.count(Counter::Missed, missed_ticks);
            reader.tasks.note_lost_records();
            reader.index_events(0)
        });
        outcome.doing(|| "trace a CPU that came online")
    }
}
