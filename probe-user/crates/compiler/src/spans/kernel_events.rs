//! The spans of the kernel's static points: a system call, and a tracepoint with its arguments.

use probe_common::plan::{Expr, HandlerBuilder, Stmt, Word};
use probe_host::error::Result;

use super::rows::read_clock;
use crate::installer::Installer;
use crate::values::Span;

/// A thread is in one at a time, so the key needs no identity of the call.
const ONLY_CALL: Expr = Expr::Const(0);

impl Installer<'_> {
    /// An end without a start is no event. That is a call from before the run, or a child's return
    /// from its parent's `fork`.
    pub(super) fn add_syscall(
        &mut self,
        span: &Span,
        mut builder: HandlerBuilder,
        body: Vec<Stmt>,
    ) -> Result<()> {
        self.open_span(span, ONLY_CALL, Vec::new())?;
        let (find, take) = self.close_span(span, &mut builder, ONLY_CALL);
        let unless_begun = Stmt::when(span.carried.found.equals(0), vec![Stmt::Return]);
        let steps = [read_clock(span), vec![find, unless_begun, take], body];
        self.add_at(&span.close, builder, steps.concat())
    }

    /// The span opens at an ordinary tracepoint, and closes at its raw twin within the same hit.
    pub(super) fn add_with_fields(
        &mut self,
        span: &Span,
        builder: HandlerBuilder,
        body: Vec<Stmt>,
    ) -> Result<()> {
        self.counts_calls = false;
        super::add_both_ends(self, span, [ONLY_CALL; 2], builder, body)
    }
}
