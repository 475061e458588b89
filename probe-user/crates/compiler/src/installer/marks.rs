//! Leaving out the hits of a site that came by way of certain branches.
//!
//! A hidden site on such a branch marks the frame that it leads to. The site takes the mark away,
//! and skips that hit.

use probe_binary::arch::Instruction;
use probe_binary::debuginfo::binary::Binary;
use probe_common::arch::Arch;
use probe_common::plan::{BufferId, Expr, HandlerBuilder, Stmt, TableId};
use probe_host::error::Result;

use super::call_identity::call_after;
use super::{At, Installer};
use crate::values::SpanKey;

/// Most marks last for a few instructions. One for a return lasts as long as its call.
const MAX_MARKS: u32 = 16_384;

/// An instruction that can lead to the site.
pub(super) struct Way {
    pub(super) address: u64,
    pub(super) is_taken: Expr,
    /// The key of the mark: the call identity or CFA that the site will compute on this path.
    pub(super) frame: Expr,
}

impl Way {
    /// A call of the site's function, or a jump to it.
    pub(super) fn by(arch: Arch, branch: &Instruction) -> Self {
        let frame = call_after(arch, branch);
        Self { address: branch.address, is_taken: branch.is_taken(), frame }
    }
}

/// The marks for one site.
pub(super) struct Mark<'a> {
    binary: &'a Binary,
    address: u64,
    id: u64,
}

impl<'a> Mark<'a> {
    pub(super) fn new(installer: &mut Installer<'_>, binary: &'a Binary, address: u64) -> Self {
        Self { binary, address, id: installer.plan.unique_number() }
    }

    pub(super) fn set_at(&self, installer: &mut Installer<'_>, way: Way) -> Result<()> {
        self.watch(installer, way, |builder, table, key| {
            let value = builder.buffer(8).buffer;
            vec![Stmt::Clear(value), Stmt::Store { table, key: Some(key), value, stored: None }]
        })
    }

    /// For the other branches, where an exception or `longjmp` may have left a mark behind.
    pub(super) fn clear_at(&self, installer: &mut Installer<'_>, way: Way) -> Result<()> {
        self.watch(installer, way, |_, table, key| vec![Stmt::Delete { table, key, found: None }])
    }

    /// The steps that end a handler if its frame is marked.
    pub(super) fn skip(
        &self,
        installer: &mut Installer<'_>,
        builder: &mut HandlerBuilder,
        frame: Expr,
    ) -> Vec<Stmt> {
        let ((key, mut steps), is_marked) = (self.key(builder, frame), builder.local());
        steps.extend([
            Stmt::Delete { table: table(installer), key, found: Some(is_marked) },
            Stmt::when(Expr::Local(is_marked), vec![Stmt::Return]),
        ]);
        vec![Stmt::or_else(steps, Vec::new())]
    }

    fn watch(
        &self,
        installer: &mut Installer<'_>,
        way: Way,
        change: impl FnOnce(&mut HandlerBuilder, TableId, BufferId) -> Vec<Stmt>,
    ) -> Result<()> {
        let mut builder = HandlerBuilder::default();
        let (key, mut steps) = self.key(&mut builder, way.frame);
        steps.extend(change(&mut builder, table(installer), key));
        let body = vec![Stmt::or_else(vec![Stmt::when(way.is_taken, steps)], Vec::new())];
        installer.add_uprobe(At::instruction(self.binary, way.address), builder, body)
    }

    fn key(&self, builder: &mut HandlerBuilder, frame: Expr) -> (BufferId, Vec<Stmt>) {
        let purpose = builder.site_constant(self.id);
        SpanKey::of_calls(self.binary, self.address).fill(
            builder,
            self.binary.arch(),
            frame,
            purpose,
        )
    }
}

fn table(installer: &mut Installer<'_>) -> TableId {
    installer.lru_table("marks", MAX_MARKS)
}
