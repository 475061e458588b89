//! `kstack` and `ustack`. A script holds a stack as an id.
//!
//! The kernel gives equal stacks equal ids, but it can only follow frame pointers. So a user stack
//! is copied and sent to be unwound, under a new id each time. A map with such an id in its key
//! then lives in user space, where it can be filled and printed. If the script does more with it,
//! all its stacks go by frame pointers.

use probe_common::Status;
use probe_common::plan::{BufferId, BufferRange, Expr, PlanBuilder, Side, Stmt, Width};
use probe_common::record::{Field, Layout, Purpose, Shape};
use probe_common::script::Action;
use probe_host::error::Result;

use super::{Handler, Program};
use crate::compile::{StackWriter, Unwind, interned_shape};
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
        let mut writer = StackWriter { lowerer: &mut self.lowerer, site: self.id };
        if side == Side::User && self.inference.unwind == Unwind::Dwarf {
            return Value::Word(Ty::Shown(Shape::SentStack(side)), writer.send_user_stack());
        }
        let shape = self.program.stack_shape(writer.lowerer.plan, side);
        let id = writer.intern(&shape, vec![Stmt::fail(Status::Truncated)]);
        Value::Word(Ty::Shown(shape), id)
    }

    /// Notes that a handler reads or sets the rows of a map, which must then be in the kernel.
    pub(super) fn require_in_kernel(&mut self, name: &str) -> Result<()> {
        if self.map_type(name)?.is_in_user_space() {
            self.inference.needs_stack_ids = Some(format!("reads or sets rows of `{name}` by it"));
        }
        Ok(())
    }

    /// Sends a key and an input to a map that lives in user space.
    pub(super) fn send_sample(
        &mut self,
        name: &str,
        key: BufferId,
        input: Expr,
    ) -> Result<Vec<Stmt>> {
        const INPUT: u32 = 8;
        let (index, ty) = (self.map_index(name)?, self.map_type(name)?.clone());
        let action = Action::Measure { index, max_keys: ty.max_keys(name, self.program) };
        let slot = Ty::U64.slot(INPUT, &mut Shape::clone);
        let fields = vec![Field { name: "input".into(), slot }];
        let layout = self.lowerer.plan.layout(Layout { purpose: Purpose::Action(action), fields });
        let record = self.lowerer.builder.buffer(Action::KEY + ty.key_size());
        let to = record.part(Action::KEY, ty.key_size());
        Ok(vec![
            record.poke(0, Width::W64, Expr::Const(layout.0.into())),
            record.poke(INPUT, Width::W64, input),
            Stmt::Copy { to, from: BufferRange { buffer: key, offset: 0, ..to } },
            Stmt::Emit { record: record.buffer, length: None },
        ])
    }
}
