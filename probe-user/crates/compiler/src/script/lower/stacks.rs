//! `kstack` and `ustack`. A script holds a stack as its id in a table.

use probe_common::Status;
use probe_common::plan::{PlanBuilder, Side, Stmt};
use probe_common::record::Shape;

use super::{Handler, Program};
use crate::compile::{StackWriter, interned_shape};
use crate::values::{Ty, Value};

impl Program<'_> {
    fn stack_shape(&self, plan: &mut PlanBuilder, side: Side) -> Shape {
        const STACKS: u32 = 10_240;
        interned_shape(plan, side, self.max_keys.max(STACKS), false)
    }

    /// Makes a stack's shape name this round's table.
    pub(super) fn current_shape(&self, plan: &mut PlanBuilder, shape: &Shape) -> Shape {
        if let Shape::InternedStack { form, .. } = shape {
            self.stack_shape(plan, form.side())
        } else {
            shape.clone()
        }
    }
}

impl Handler<'_> {
    pub(super) fn stack(&mut self, side: Side) -> Value {
        let shape = self.program.stack_shape(self.lowerer.plan, side);
        let id = StackWriter { lowerer: &mut self.lowerer, site: self.id }
            .intern(&shape, vec![Stmt::fail(Status::Truncated)]);
        Value::Word(Ty::Shown(shape), id)
    }
}
