//! The part of a key that says who is running.

use probe_binary::debuginfo::binary::Binary;
use probe_common::plan::{BufferRange, Context, Expr, Stmt, Width};

use crate::places::Spot;
use crate::values::Lowerer;

#[derive(Clone, Copy)]
pub(crate) enum Runner {
    Thread,
    /// A goroutine of this program.
    Goroutine(&'static Binary),
}

impl Runner {
    pub(crate) const SIZE: u32 = 16;

    /// A goroutine if all the spots are in the Go code of one program.
    pub(crate) fn at<'a>(mut spots: impl Iterator<Item = &'a Spot>) -> Self {
        let go_program = |spot: &Spot| {
            let code = spot.code.as_ref().filter(|_| spot.is_in_user_space())?;
            code.binary.is_go_at(code.address()).then_some(code.binary)
        };
        let first = spots.next().and_then(go_program);
        let is_same = |first, spot| go_program(spot).is_some_and(|it| std::ptr::eq(it, first));
        first
            .filter(|first| spots.all(|spot| is_same(*first, spot)))
            .map_or(Self::Thread, Self::Goroutine)
    }

    /// Fills [`Self::SIZE`] bytes. The kernel soon gives a dead thread's address to a
    /// new one, and the idle tasks share their id, so a thread goes by both.
    pub(crate) fn fill(self, lowerer: &mut Lowerer<'_>, key: BufferRange) -> Vec<Stmt> {
        let (id, own) = match self {
            Self::Thread => (Context::Tid, Expr::Context(Context::Thread)),
            Self::Goroutine(program) => (Context::Pid, lowerer.running_goroutine(program).1),
        };
        vec![key.poke_id(0, Width::W64, Some(id)), key.poke(8, Width::W64, own)]
    }
}
