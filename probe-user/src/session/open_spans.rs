//! Reading the table of open spans, for `--outstanding` and for the books.

use probe_backend::{Backend, Batch};
use probe_common::eval::{Evaluator, MemoryMachine};
use probe_common::plan::{Context, Counter, OpenSpans, Space};
use probe_host::error::Result;
use probe_host::sys::clock::now;
use probe_output::SpanLosses;

use super::pipeline::Pipeline;

impl Pipeline<'_> {
    /// Whether the run shows the open spans, and not the closed ones.
    pub(super) fn is_listing(&self) -> bool {
        self.plan.open_spans.as_ref().is_some_and(|spans| spans.listing.is_some())
    }

    /// Makes a hit of each span that is open now, the oldest first. Their age is that at the
    /// moment at which the probes stopped, if they have.
    pub(super) fn list_open_spans(
        &mut self,
        backend: &mut dyn Backend,
        out: &mut Vec<u8>,
        stopped_at: Option<u64>,
    ) -> Result<()> {
        let plan = self.plan;
        let Some(OpenSpans { table, listing: Some((handler, constants)) }) = &plan.open_spans
        else {
            return Ok(());
        };
        // This switches no table, but tracefs first runs the handlers of all hits so far.
        backend.rotate(&[])?;
        let (mut rows, time) = (backend.read(*table)?.rows, stopped_at.unwrap_or_else(now));
        rows.sort_by_key(|(_, cells)| cells.get(OpenSpans::START).copied());
        // The stacks of the newest spans may still be in the buffer.
        self.catch_up(backend, out)?;
        let (mut evaluator, mut batch) = (Evaluator::new(plan), Batch::default());
        let mut machine =
            MemoryMachine { context: [(Context::Time, time)].into(), ..MemoryMachine::default() };
        for (_, cells) in rows {
            let row = cells.into_iter().flat_map(u64::to_ne_bytes).collect();
            machine.memory = vec![(Space::Record, 0, row)];
            evaluator.run_handler(handler, constants, &machine, &mut |record| batch.push(record));
        }
        for counter in Counter::ALL {
            self.books.listed[counter as usize] += evaluator.counter(counter);
        }
        if self.is_stream() {
            self.printer.open_spans(out, evaluator.counter(Counter::Hits), time);
        }
        self.take_batch(&batch, backend, out)
    }

    /// Once the probes have stopped, lists the open spans a last time and enters the losses.
    pub(super) fn conclude_spans(
        &mut self,
        backend: &mut dyn Backend,
        out: &mut Vec<u8>,
        stopped_at: u64,
    ) -> Result<()> {
        let Some(spans) = &self.plan.open_spans else { return Ok(()) };
        self.list_open_spans(backend, out, Some(stopped_at))?;
        let table = backend.read(spans.table)?;
        self.books.spans = Some(SpanLosses {
            dropped: table.dropped,
            keyless: table.unreadable,
            stackless: backend.counter(Counter::LostStacks)?.unwrap_or(0),
        });
        Ok(())
    }
}
