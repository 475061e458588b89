//! `kstack` and `ustack`. A script holds a stack as an id.
//!
//! The kernel gives equal stacks equal ids, but it can only follow frame pointers. So a user stack
//! is copied and sent to be unwound, under a new id each time. A map with such an id in its key
//! then lives in user space, where it can be filled and printed. If the script does more with it,
//! all its stacks go by frame pointers.

use std::num::NonZeroU32;

use probe_common::Status;
use probe_common::plan::{BufferId, BufferRange, Expr, PlanBuilder, Side, Stmt, Width, Word};
use probe_common::record::{Field, Layout, Purpose, Shape, StackHeader};
use probe_common::script::Action;
use probe_common::stack::{StackMode, StackView};
use probe_host::error::{Error, Result};

use super::{Handler, Program};
use crate::compile::{StackWriter, Unwind, interned_shape};
use crate::lang::ast::{self, ExprKind};
use crate::script::syntax::stack_mode;
use crate::values::{FrontEnd, Ty, Value};

impl Program<'_> {
    fn stack_shape(&self, plan: &mut PlanBuilder, side: Side, view: StackView) -> Shape {
        const STACKS: u32 = 10_240;
        interned_shape(plan, side, self.max_keys.max(STACKS), false, view)
    }

    /// Makes a stack's shape name this round's table, and a string's mark what is too long.
    pub(super) fn current_shape(&self, plan: &mut PlanBuilder, shape: &Shape) -> Shape {
        match *shape {
            Shape::InternedStack { form, view, .. } => self.stack_shape(plan, form.side(), view),
            Shape::String { size, max } => Shape::String { size, max: max.min(self.max_string) },
            _ => shape.clone(),
        }
    }
}

impl Handler<'_> {
    /// The arguments are `[MODE][, DEPTH]`.
    pub(super) fn stack(&mut self, side: Side, arguments: &[ast::Expr]) -> Result<Value> {
        let view = self.stack_view(arguments)?;
        let mut writer = StackWriter { lowerer: &mut self.lowerer, site: self.id };
        if side == Side::User && self.inference.unwind == Unwind::Dwarf {
            return Ok(Value::Word(
                Ty::Shown(Shape::SentStack(side, view)),
                writer.send_user_stack(),
            ));
        }
        let shape = self.program.stack_shape(writer.lowerer.plan, side, view);
        let id = writer.intern(&shape, vec![Stmt::fail(Status::Truncated)]);
        Ok(Value::Word(Ty::Shown(shape), id))
    }

    fn stack_view(&mut self, arguments: &[ast::Expr]) -> Result<StackView> {
        let config = &self.program.script.config;
        let (mode, rest) = match arguments {
            [ast::Expr { kind: ExprKind::Name(word), mark }, rest @ ..]
                if !rest.is_empty() || self.program.definitions.enumerator(word).is_none() =>
            {
                (stack_mode(word).map_err(|error| mark.blame(error))?, rest)
            }
            _ => (config.stack_mode, arguments),
        };
        let depth = match rest {
            [] => None,
            [depth] => {
                let count = u32::try_from(self.constant(depth)?).ok().and_then(NonZeroU32::new);
                Some(count.ok_or_else(|| {
                    depth.mark.blame(Error::request("a stack's depth is 1 or more"))
                })?)
            }
            _ => {
                return Err(Error::request(
                    "a stack takes a mode and a depth, as in `kstack(perf, 3)`",
                ));
            }
        };
        let mode =
            if mode == StackMode::Names && config.shows_lines { StackMode::Lines } else { mode };
        Ok(StackView { depth, mode })
    }

    /// Tells without lowering the expression.
    pub(super) fn is_stack(&self, expr: &ast::Expr) -> bool {
        match &expr.kind {
            ExprKind::Name(name) | ExprKind::Call { name, .. } => {
                ["kstack", "ustack", "dw_ustack"].contains(&name.as_str())
            }
            ExprKind::Variable(name) => {
                matches!(self.type_of_variable(name), Some(Ty::Shown(it)) if it.stack_side().is_some())
            }
            _ => false,
        }
    }

    /// `len(STACK)`: how many addresses it has.
    pub(super) fn depth_of(&mut self, stack: &ast::Expr) -> Result<Value> {
        let stack = match self.value(stack)? {
            Value::Word(Ty::Shown(shape), id) => {
                Some((self.program.current_shape(self.lowerer.plan, &shape), id))
            }
            _ => None,
        };
        let Some((Shape::InternedStack { table, size, view, .. }, id)) = stack else {
            self.inference.needs_stack_ids = Some("takes its length".into());
            return Ok(Value::Word(Ty::I64, Expr::Absent(Status::Unsupported)));
        };
        let builder = &mut self.lowerer.builder;
        let (key, row, found) =
            (builder.buffer(8), builder.buffer(StackHeader::SIZE + size), builder.local());
        let steps = vec![
            key.poke(0, Width::W64, id),
            Stmt::Lookup { table, key: Some(key.buffer), value: Some(row.buffer), found },
            Stmt::require(found.into(), Status::Truncated),
        ];
        // The second address is 0 where it was kept free for a caller that the kernel has found itself.
        let count = row.peek(StackHeader::LENGTH, Width::W32) / 8;
        let has_gap = row.peek(StackHeader::SIZE + 8, Width::W64).is_zero() & 1u64.below(&count);
        let most = view.depth.map_or(u32::MAX, NonZeroU32::get);
        Ok(Value::Word(Ty::I64, (count - has_gap).capped_at(u64::from(most)).after(steps)))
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
