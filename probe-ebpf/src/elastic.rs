//! Shortens the elastic loops of a handler for a kernel without `bpf_loop`, whose verifier walks
//! every turn.

use probe_common::plan::{Handler, Node, NodeMut, Stmt};

/// The verifier's work for all the elastic loops of a handler, in nodes of the plan.
const BUDGET: usize = 40_000;

pub(crate) fn shorten(handler: &mut Handler) {
    let mut loops = 0;
    handler.walk(&mut |node| loops += usize::from(is_elastic(node)));
    for stmt in handler.body.iter_mut().filter(|_| loops > 0) {
        fit(NodeMut::Stmt(stmt), BUDGET / loops);
    }
}

fn is_elastic(node: Node<'_>) -> bool {
    matches!(node, Node::Stmt(Stmt::Loop { is_elastic: true, .. }))
}

/// Each loop may cost `share`. One with others in it takes few turns, to leave them some.
fn fit(mut node: NodeMut<'_>, mut share: usize) {
    if let NodeMut::Stmt(Stmt::Loop { is_elastic: true, limit, body, .. }) = &mut node {
        let turns = share / body.iter().map(Stmt::node_count).sum::<usize>().max(1);
        let has_inner = body.iter().any(|stmt| Node::Stmt(stmt).any(is_elastic));
        let turns = if has_inner { 2 * turns.isqrt() } else { turns };
        *limit = (*limit).min(turns.max(1) as u32);
        share /= *limit as usize;
    }
    node.change_parts(&mut |part| fit(part, share));
}

#[cfg(test)]
mod tests {
    use probe_common::plan::{Counter, Expr, LocalId};

    use super::*;

    #[test]
    fn only_elastic_loops_are_shortened() {
        let turns = |is_elastic| {
            let body = vec![Stmt::Count(Counter::Hits); 100];
            let count = Expr::Const(5000);
            let stmt = Stmt::Loop { counter: LocalId(0), count, limit: 5000, is_elastic, body };
            let mut handler = Handler { locals: 1, buffers: Vec::new(), body: vec![stmt] };
            shorten(&mut handler);
            let [Stmt::Loop { limit, .. }] = handler.body[..] else { panic!("the loop is gone") };
            limit
        };
        assert_eq!([turns(true), turns(false)], [400, 5000]);
    }
}
