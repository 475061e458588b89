//! Walks through search trees in the order of their keys. They climb by the links to parents, and so
//! need no stack.

use probe_binary::types::Type;
use probe_common::plan::{Expr, HandlerBuilder, Space, Stmt, Word};

use super::{Cursor, Node, Walk, detour, expect};
use crate::values::Operand;
use crate::values::library::paths::{find, load_word};

/// `std::map` and `std::set`. The numbers are the offsets of a node's links.
pub(in crate::values::library) struct RedBlackTree {
    pub(in crate::values::library) leftmost: Expr,
    pub(in crate::values::library) left: u64,
    pub(in crate::values::library) right: u64,
    pub(in crate::values::library) parent: u64,
    pub(in crate::values::library) node: Node,
}

impl Walk for RedBlackTree {
    fn cursor(&self, builder: &mut HandlerBuilder) -> Cursor {
        const DESCENDING: u64 = 0;
        const VISITED: u64 = 1;
        const CLIMBING: u64 = 2;
        let [node, other, state] = builder.locals();
        let link = |offset| load_word(self.node.space, node + offset);
        let leave = vec![
            other.set(link(self.right)),
            detour(other, vec![node.set(other), state.set(DESCENDING)]),
            state.set(CLIMBING),
        ];
        let descend = vec![other.set(link(self.left)), detour(other, vec![node.set(other)])];
        // A parent comes next only after its left child.
        let climb = vec![
            other.set(node),
            node.set(link(self.parent)),
            detour(link(self.left).differs_from(other), Vec::new()),
        ];
        let step = vec![
            expect(node),
            Stmt::when(state.equals(VISITED), leave),
            Stmt::If { condition: state.equals(DESCENDING), then: descend, otherwise: climb },
            state.set(VISITED),
        ];
        let start = vec![node.set(&self.leftmost), state.set(DESCENDING)];
        Cursor { start, step, entry: self.node.entry(&node.into()) }
    }

    fn turns(&self, entries: u32) -> u32 {
        3 * entries + 64
    }
}

/// Rust's `BTreeMap`. An inner node is a leaf with an array of edges after it.
pub(in crate::values::library) struct BTree {
    root: Expr,
    height: Expr,
    leaf: Type,
    edges: u64,
    /// The type and the offset of the array of keys, and in a map of that of values.
    columns: Vec<(Type, u64)>,
    space: Space,
}

impl BTree {
    pub(in crate::values::library) fn new(
        root: Expr,
        height: Expr,
        leaf: &Type,
        edges: u64,
        columns: Vec<(Type, u64)>,
        space: Space,
    ) -> Option<Self> {
        let has_all = ["parent", "parent_idx", "len"].iter().all(|name| find(leaf, name).is_some())
            && columns.iter().all(|(ty, _)| ty.size().is_some());
        has_all.then(|| Self { root, height, leaf: leaf.clone(), edges, columns, space })
    }
}

impl Walk for BTree {
    fn cursor(&self, builder: &mut HandlerBuilder) -> Cursor {
        let [node, height, next, current, is_descending] = builder.locals();
        let leaf = Operand::at(self.leaf.clone(), node.into(), self.space);
        let number = |name| leaf.get(name).map_or(0.into(), |it| it.location.bits(0, 16));
        let edge = load_word(self.space, node + next * 8 + self.edges);
        let climb = vec![
            next.set(number("parent_idx")),
            node.set(leaf.word("parent").unwrap_or(0.into())),
            height.set(height + 1),
            is_descending.set(0),
        ];
        let step = vec![
            expect(node),
            detour(
                Expr::from(is_descending).and_then(height.into()),
                vec![node.set(edge), next.set(0), height.set(height - 1)],
            ),
            detour(number("len").at_most(next), climb),
            current.set(next),
            next.set(next + 1),
            is_descending.set(1),
        ];
        let cell = |(ty, offset): &(Type, u64)| {
            Operand::at(ty.clone(), node + current * ty.size().unwrap_or(0) + *offset, self.space)
        };
        let start =
            vec![node.set(&self.root), height.set(&self.height), next.set(0), is_descending.set(1)];
        Cursor { start, step, entry: self.columns.iter().map(cell).collect() }
    }

    fn turns(&self, entries: u32) -> u32 {
        2 * entries + 32
    }
}
