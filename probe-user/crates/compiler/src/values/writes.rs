//! `old` and `new` at a watchpoint, from the row in which its tracker leaves them.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::Type;
use probe_common::Status;
use probe_common::plan::Width::W64;
use probe_common::plan::{
    BufferRange, Context, Expr, HandlerBuilder, PlanBuilder, Stmt, Table, TableId, Watchpoint, Word,
};
use probe_host::sys::cpus;

use super::{Form, Lowerer, Operand};
use crate::places::Watched;

/// The byte offsets in the row that describes the write which a CPU has trapped on.
pub(crate) struct WriteRow;

impl WriteRow {
    pub(crate) const IS_SHOWN: u32 = 0;
    pub(crate) const OLD_STATUS: u32 = 8;
    pub(crate) const NEW_STATUS: u32 = 16;
    /// A hash of the thread's registers.
    pub(crate) const REGISTERS: u32 = 24;
    /// A bit for each debug register that has reported this write, by its offset in the object.
    pub(crate) const PIECES: u32 = 32;
    pub(crate) const OLD: u32 = 40;
    pub(crate) const NEW: u32 = Self::OLD + Watchpoint::MAX_SIZE;
    pub(crate) const SIZE: u32 = Self::NEW + Watchpoint::MAX_SIZE;

    pub(crate) fn table(watched: &Watched, plan: &mut PlanBuilder) -> TableId {
        let cpus = cpus::possible().unwrap_or(1) as u32;
        plan.table(Table::plain(watch_table_name(watched, "write"), 8, Self::SIZE / 8, cpus))
    }

    /// A buffer, and the statements that copy this CPU's row into it.
    pub(crate) fn fetch(
        watched: &Watched,
        plan: &mut PlanBuilder,
        builder: &mut HandlerBuilder,
    ) -> (BufferRange, Vec<Stmt>) {
        let (cpu, row, found) = (builder.buffer(8), builder.buffer(Self::SIZE), builder.local());
        let table = Self::table(watched, plan);
        let steps = vec![
            cpu.poke(0, W64, Expr::Context(Context::Cpu)),
            Stmt::Clear(row.buffer),
            Stmt::Lookup { table, key: Some(cpu.buffer), value: Some(row.buffer), found },
        ];
        (row, steps)
    }
}

/// Points on the same bytes get the same tables.
pub(crate) fn watch_table_name(watched: &Watched, role: &str) -> String {
    format!("{role} of {} bytes at {:x?} in {}", watched.size, watched.address, watched.binary.name)
}

pub(super) fn names_and_types(watched: &Watched) -> Vec<(String, Type)> {
    let names = ["old", "new"].into_iter().filter(|_| watched.size > 0);
    names.map(|name| (name.to_owned(), watched.ty.clone())).collect()
}

impl Lowerer<'_> {
    /// `old` at position 0, and `new` at 1.
    pub(super) fn written_value(&mut self, watched: &Watched, position: usize) -> Option<Operand> {
        let (status, value, absences): (_, _, &[Status]) = match position {
            0 => (WriteRow::OLD_STATUS, WriteRow::OLD, &[Status::Undefined, Status::Inconsistent]),
            1 => (WriteRow::NEW_STATUS, WriteRow::NEW, &[Status::Fault]),
            _ => return None,
        };
        let (row, mut fill) = WriteRow::fetch(watched, self.plan, &mut self.builder);
        fill.extend(absences.iter().map(|absence| {
            Stmt::require(row.peek(status, W64).differs_from(u64::from(absence.code())), *absence)
        }));
        let location = Location::Buffer(row.part(value, watched.size), fill);
        let operand = Operand::new(watched.ty.clone(), location, self.pointer_space());
        // A container is written a word at a time, and what it held before may be freed by now.
        let is_container = watched.size > 8 && operand.holds_library_type();
        Some(if is_container { operand.in_form(Form::Raw) } else { operand })
    }
}
