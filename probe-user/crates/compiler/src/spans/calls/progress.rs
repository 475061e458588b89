//! The state that follows a call through tail calls. `tail_calls.rs` has the state diagram.

use probe_common::plan::{BinaryOp, BufferId, BufferRange, Counter, Expr, Stmt, Width};

/// How far a call has come.
#[derive(Clone, Copy)]
pub(super) enum Stage {
    /// It is in the function itself. A row of zeros means this, for a call older than the run.
    Own,
    /// It has jumped to a function whose returns are probed.
    Jumping,
    /// It has passed the entry of the function that it jumped to.
    Arrived,
    /// It has jumped back to the start of the function, where another call begins.
    Reentering,
    /// It has jumped to code whose returns are not probed.
    Away,
    /// Its return has been reported. The row stays so that the probe at the return address
    /// doesn't report it again.
    Ended,
}

/// The counter that includes this call for now. The call is subtracted when its return is seen.
#[derive(Clone, Copy)]
pub(super) enum Counted {
    Nowhere,
    Unfinished,
    /// It may return where no probe is.
    Missed,
}

/// What a call's row has beside the values from its entry.
#[derive(Clone, Copy)]
pub(super) struct CallRow(pub(super) BufferRange);

impl CallRow {
    pub(super) const SIZE: u32 = 16;
    pub(super) const RETURN_ADDRESS: u32 = 0;
    pub(super) const STAGE: u32 = 8;
    pub(super) const COUNTED: u32 = 9;
    /// It is 1 if the entry's probe made the row, which then holds the entry values.
    pub(super) const HAS_ENTRY: u32 = 10;
    /// How many later calls this one has led to by tail calls. They share its return.
    pub(super) const INNER_CALLS: u32 = 11;

    pub(super) fn in_buffer(self, buffer: BufferId) -> Self {
        Self(BufferRange { buffer, ..self.0 })
    }

    pub(super) fn byte(self, field: u32) -> Expr {
        self.0.peek(field, Width::W8)
    }

    pub(super) fn set(self, field: u32, value: u8) -> Stmt {
        self.0.poke(field, Width::W8, Expr::Const(value.into()))
    }

    pub(super) fn is_at(self, stages: &[Stage]) -> Expr {
        let is_at = |stage: &Stage| self.byte(Self::STAGE).with_const(BinaryOp::Eq, *stage as u64);
        stages.iter().map(is_at).fold(Expr::Const(0), |any, one| any.binary(BinaryOp::Or, one))
    }

    pub(super) fn is_counted(self, counted: Counted) -> Expr {
        self.byte(Self::COUNTED).with_const(BinaryOp::Eq, counted as u64)
    }

    pub(super) fn returns_to(self, address: Expr) -> Expr {
        self.0.peek(Self::RETURN_ADDRESS, Width::W64).binary(BinaryOp::Eq, address)
    }

    pub(super) fn keep_return_address(self, address: Expr) -> Stmt {
        Stmt::or_else(vec![self.0.poke(Self::RETURN_ADDRESS, Width::W64, address)], vec![])
    }

    /// Moves the call to another counter.
    pub(super) fn count_as(self, counted: Counted) -> Vec<Stmt> {
        let counters =
            [(Counted::Unfinished, Counter::Unfinished), (Counted::Missed, Counter::Missed)];
        let leave = |(old, counter)| Stmt::when(self.is_counted(old), vec![Stmt::Uncount(counter)]);
        let join = counters.iter().find(|(new, _)| *new as u8 == counted as u8);
        let join = join.map(|(_, counter)| Stmt::Count(*counter));
        counters
            .into_iter()
            .map(leave)
            .chain(join)
            .chain([self.set(Self::COUNTED, counted as u8)])
            .collect()
    }
}
