//! Decoding stacks: those within a record, and those that it refers to by id.

use probe_common::Status;
use probe_common::plan::{Snapshot, TableId};
use probe_common::record::{Shape, Slot, StackHeader};
use probe_common::stack::{Moment, RawStack, Stack};
use probe_host::error::Result;
use rustc_hash::FxHashMap;

use super::Decoder;
use super::numbers::{id_at, status_of, u32_at, u64_at};

/// Reads one of the plan's tables from the back end.
pub type ReadTable<'a> = &'a mut dyn FnMut(TableId) -> Result<Snapshot>;

/// A cache of the tables in which handlers intern stacks.
#[derive(Default)]
pub(super) struct InternedStacks {
    tables: FxHashMap<TableId, FxHashMap<u64, Vec<u64>>>,
    /// The tables that were read after the present records were written.
    pub(super) up_to_date: Vec<TableId>,
    /// A table that lacked a stack, and may have it by now.
    missed: Option<TableId>,
}

impl InternedStacks {
    fn get(&mut self, table: TableId, id: u64) -> Option<&[u8]> {
        let cells = self.tables.get(&table).and_then(|stacks| stacks.get(&id));
        if cells.is_none() && !self.up_to_date.contains(&table) {
            self.missed = Some(table);
        }
        Some(bytemuck::cast_slice(cells?))
    }
}

impl Decoder<'_> {
    /// Runs `decode`. After a miss in the cache of stacks, reads that table and runs it again.
    #[inline]
    pub(crate) fn fetching_stacks<T>(
        &mut self,
        read_table: ReadTable<'_>,
        mut decode: impl FnMut(&mut Self) -> T,
    ) -> Result<T> {
        loop {
            let decoded = decode(self);
            let Some(table) = self.interned.missed.take() else { return Ok(decoded) };
            let rows = read_table(table)?.rows.into_iter();
            let stacks = rows.filter_map(|(key, cells)| Some((u64_at(&key, 0)?, cells)));
            self.interned.tables.insert(table, stacks.collect());
            self.interned.up_to_date.push(table);
        }
    }

    pub(super) fn stack(&mut self, slot: &Slot, bytes: &[u8], time: Option<u64>) -> Stack {
        let stack = self.symbolized(slot, bytes, time);
        let stack =
            stack.unwrap_or_else(|status| Stack { status: Some(status), ..Stack::default() });
        match slot.shape {
            Shape::InternedStack { view, .. } | Shape::SentStack(_, view) => stack.viewed(view),
            _ => stack,
        }
    }

    fn symbolized(
        &mut self,
        slot: &Slot,
        bytes: &[u8],
        time: Option<u64>,
    ) -> Result<Stack, Status> {
        status_of(slot, bytes).map_or(Ok(()), Err)?;
        let own = bytes.get(slot.offset as usize..).unwrap_or_default();
        let (own, form, size) = match slot.shape {
            Shape::Stack { form, size } => (own, form, size),
            Shape::InternedStack { form, size, table, .. } => {
                // A stack is missing from its table if that was full.
                let kept = u64_at(own, 0).and_then(|id| self.interned.get(table, id));
                (kept.ok_or(Status::Truncated)?, form, size)
            }
            Shape::SentStack(side, _) => {
                let sent = u64_at(own, 0).and_then(|id| self.sent_stacks.get(id)?.of(side));
                return sent.cloned().ok_or(Status::Truncated);
            }
            _ => return Err(Status::Unsupported),
        };
        let raw = || {
            let length = u32_at(own, StackHeader::LENGTH)?.min(size);
            Some(RawStack {
                site: u32_at(own, StackHeader::SITE)?,
                moment: Moment { pid: id_at(own, StackHeader::PID), time },
                form,
                bytes: own.get(StackHeader::SIZE as usize..)?.get(..length as usize)?,
                exit: u64_at(own, StackHeader::EXIT).filter(|address| *address != 0),
                is_full: length == size,
            })
        };
        Ok(self.symbolizer.stack(&raw().ok_or(Status::Fault)?))
    }
}
