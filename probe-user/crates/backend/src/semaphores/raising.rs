//! A back end, together with the semaphores that bprobe raises for it.

use probe_common::plan::{Counter, Reset, Snapshot, TableId};
use probe_host::error::Result;

use super::Semaphores;
use crate::{Backend, Batch, Refusal};

pub struct Raising<'a> {
    pub(crate) semaphores: Semaphores,
    pub backend: Box<dyn Backend + 'a>,
}

impl Backend for Raising<'_> {
    fn name(&self) -> &'static str {
        self.backend.name()
    }

    fn refusals(&self) -> &[Refusal] {
        self.backend.refusals()
    }

    fn start(&mut self) -> Result<()> {
        self.backend.start()
    }

    fn drain(&mut self, batch: &mut Batch) -> Result<()> {
        self.backend.drain(batch)
    }

    fn stop(&mut self) -> Result<()> {
        self.backend.stop()
    }

    fn finish(&mut self) -> Result<()> {
        self.backend.finish()
    }

    fn rotate(&mut self, tables: &[TableId]) -> Result<()> {
        self.backend.rotate(tables)
    }

    fn settled_hits(&mut self) -> Result<u64> {
        self.backend.settled_hits()
    }

    fn take(&mut self, table: TableId, reset: Reset) -> Result<Snapshot> {
        self.backend.take(table, reset)
    }

    fn read(&mut self, table: TableId) -> Result<Snapshot> {
        self.backend.read(table)
    }

    fn counter(&mut self, counter: Counter) -> Result<Option<u64>> {
        let is_unknown = counter == Counter::Missed && self.semaphores.may_have_missed();
        Ok(self.backend.counter(counter)?.filter(|count| *count > 0 || !is_unknown))
    }
}
