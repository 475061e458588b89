//! The table that has a row for each open span.

use probe_common::plan::{
    BinaryOp, BufferId, Context, Counter, Expr, HandlerBuilder, LocalId, Stmt, TableId,
};
use probe_host::error::Result;

use crate::installer::Installer;
use crate::values::{Span, SpanKey};

/// How many spans may be open. The table is an LRU map, so beyond that the oldest are forgotten.
const MAX_OPEN_SPANS: u32 = 65_536;

/// With wide rows, fewer may be open.
const MAX_TABLE_BYTES: u32 = 128 << 20;

/// The clocks are read first of all, so that the probe's own work adds little to a duration. The
/// CPU time ends within the latency, or a stall between the two readings would count in it alone.
pub(super) fn read_clock(span: &Span) -> Vec<Stmt> {
    let now = span.now.map(|now| Stmt::Set(now, Expr::Context(Context::Time)));
    span.cpu_clock.clone().map(|(_, read)| read).into_iter().chain(now).collect()
}

impl Installer<'_> {
    pub(super) fn open_spans(&mut self) -> TableId {
        self.lru_table("calls", MAX_OPEN_SPANS)
    }

    /// Fills the key of this site's row.
    pub(super) fn row_key(
        &self,
        builder: &mut HandlerBuilder,
        key: SpanKey,
        call: Expr,
    ) -> (BufferId, Vec<Stmt>) {
        self.other_row_key(builder, key, call, Expr::Const(0))
    }

    /// The same for a further row of one call. `variant` is below 4, or uses only its upper half.
    pub(super) fn other_row_key(
        &self,
        builder: &mut HandlerBuilder,
        key: SpanKey,
        call: Expr,
        variant: Expr,
    ) -> (BufferId, Vec<Stmt>) {
        const VARIANT_BITS: u64 = 2;
        let purpose = builder.site_constant(u64::from(self.owner) << VARIANT_BITS);
        key.fill(builder, self.arch(), call, purpose.binary(BinaryOp::Or, variant))
    }

    /// Copies a row to the buffer `value`, and sets `found` to whether there is one. Gives its key too.
    fn look_up(
        &mut self,
        builder: &mut HandlerBuilder,
        key: SpanKey,
        call: Expr,
        (value, found): (BufferId, LocalId),
    ) -> (BufferId, Stmt) {
        let ((key, mut steps), table) = (self.row_key(builder, key, call), self.open_spans());
        steps.push(Stmt::Lookup { table, key: Some(key), value: Some(value), found });
        (key, Stmt::or_else(steps, vec![Stmt::Clear(key), Stmt::Set(found, Expr::Const(0))]))
    }

    /// In the opening handler, looks up the row that it is about to overwrite. Gives the key, the
    /// buffer with that row, whether there is one, and the step that fills them.
    pub(super) fn find_earlier_row(
        &mut self,
        span: &mut Span,
        call: Expr,
    ) -> (BufferId, BufferId, Expr, Stmt) {
        let builder = &mut span.carried.builder;
        let (row, found) =
            (builder.buffer(builder.size(span.carried.saved)).buffer, builder.local());
        let (key, lookup) = self.look_up(builder, span.key, call, (row, found));
        (key, row, Expr::Local(found), lookup)
    }

    /// The step of the closing handler that makes the carried values readable.
    pub(super) fn find_row(
        &mut self,
        span: &Span,
        builder: &mut HandlerBuilder,
        call: Expr,
    ) -> (BufferId, Stmt) {
        let found = span.carried.found;
        let (key, find) = self.look_up(builder, span.key, call, (span.carried.restored, found));
        match span.move_stack_pointers(builder) {
            Some(moves) => (key, Stmt::or_else(vec![find, moves], vec![found.set(0)])),
            None => (key, find),
        }
    }

    /// Adds the hidden site that stores a span's row. `more` runs just before the store.
    pub(super) fn add_opening(&mut self, span: &Span, call: Expr, more: Vec<Stmt>) -> Result<()> {
        let (mut builder, saved) = (span.carried.builder.clone(), span.carried.saved);
        let (key, fill) = self.row_key(&mut builder, span.key, call);
        let table = self.open_spans();
        self.limit_rows(table, MAX_TABLE_BYTES / span.carried.size().max(1));
        let store = Stmt::Store { table, key: Some(key), value: saved, stored: None };
        let body = [vec![Stmt::Clear(saved)], fill, span.carried.saving.clone(), more, vec![store]];
        // Where the key can't be had, the span is like one that opened before the run.
        self.add_at(&span.open, builder, vec![Stmt::or_else(body.concat(), Vec::new())])
    }

    /// The same, for a span that counts as `unfinished` until it closes.
    pub(super) fn open_span(&mut self, span: &Span, call: Expr, mut more: Vec<Stmt>) -> Result<()> {
        more.push(Stmt::Count(Counter::Unfinished));
        self.add_opening(span, call, more)
    }

    /// The two steps of a closing handler: one finds the row, and one takes it out of the table.
    pub(super) fn close_span(
        &mut self,
        span: &Span,
        builder: &mut HandlerBuilder,
        call: Expr,
    ) -> (Stmt, Stmt) {
        let (key, find) = self.find_row(span, builder, call);
        let delete = Stmt::Delete { table: self.open_spans(), key, found: None };
        let finish = vec![delete, Stmt::Uncount(Counter::Unfinished)];
        (find, Stmt::when(Expr::Local(span.carried.found), finish))
    }
}
