//! Rewrites a handler to read traced memory less often, since each read is a BPF helper call.

mod filter;
#[cfg(test)]
mod tests;
mod windows;

use probe_common::arch::Arch;
use probe_common::plan::{Counter, Expr, Handler, LocalId, Node, Stmt};

/// The rewritten loads are longer, so a handler with more than these could grow too large to load.
const MOST_LOADS: usize = 128;

pub(crate) fn rewrite(handler: &mut Handler, arch: Arch) {
    let mut loads = 0;
    handler.walk(&mut |node| loads += usize::from(matches!(node, Node::Expr(Expr::Load { .. }))));
    if (2..=MOST_LOADS).contains(&loads) {
        filter::keep_values(handler, end_of_filter(handler));
        // Windows take scratch memory, which a hit that the filter rejects must not pay for.
        windows::read_through(handler, end_of_filter(handler), arch);
        windows::read_stack_through(handler, end_of_filter(handler), arch);
    }
}

fn end_of_filter(handler: &Handler) -> usize {
    let count = handler.body.iter().position(|stmt| *stmt == Stmt::Count(Counter::Hits));
    count.map_or(0, |count| count + 1)
}

fn new_local(count: &mut u32) -> LocalId {
    *count += 1;
    LocalId(*count - 1)
}
