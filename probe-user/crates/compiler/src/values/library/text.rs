//! Strings that know their length, and so may hold NULs.

use probe_binary::debuginfo::location::{Location, words};
use probe_binary::types::Type;
use probe_common::Status;
use probe_common::plan::{BufferRange, Expr, Space, Stmt, UnaryOp, Width, Word};

use super::items::MAX_BYTES;
use super::{Tenure, View};
use crate::values::{Form, Lowerer, Operand};
use probe_host::error::Result;

#[derive(Clone)]
pub(in crate::values) struct Text {
    pub(super) data: Expr,
    pub(super) length: Expr,
    /// An array in the object itself, with the condition under which it has the characters.
    pub(super) inline: Option<(Expr, Operand)>,
    /// A NUL must follow the characters.
    pub(super) is_terminated: bool,
    pub(super) invariants: Vec<Expr>,
    pub(super) tenure: Tenure,
}

/// The bytes of a [`Form::Counted`] before its length. They have room for one character more than
/// is shown, so that a cut is seen, and for a NUL.
pub(in crate::values) fn counted_room(max_string: u32) -> u32 {
    (max_string + 2).next_multiple_of(8)
}

impl Text {
    pub(super) fn new(data: Expr, length: Expr, tenure: Tenure) -> Self {
        let invariants = vec![(&length).below(MAX_BYTES)];
        Self { data, length, inline: None, is_terminated: false, invariants, tenure }
    }

    pub(super) fn given(mut self, invariant: Expr) -> Self {
        self.invariants.push(invariant);
        self
    }

    /// Copies as many characters as fit into `room`, which holds zeros.
    fn read_into(&self, room: BufferRange, length: &Expr, space: Space) -> Vec<Stmt> {
        let terminator = u64::from(self.is_terminated);
        let read = Stmt::Read {
            to: room,
            space,
            address: self.data.clone(),
            length: Some(length + terminator),
        };
        // An empty string's pointer may be anything.
        let mut far = vec![Stmt::when((length + terminator).truth(), vec![read])];
        if self.is_terminated {
            let is_ended = Expr::Peek(room.indexed(0, length.clone()), Width::W8).is_zero();
            far.push(Stmt::when(
                length.below(u64::from(room.len)),
                vec![Stmt::require(is_ended, Status::Inconsistent)],
            ));
        }
        let Some((is_inline, array)) = &self.inline else { return far };
        let copy = |(at, width): (u32, Width)| {
            let (start, own) =
                (u64::from(at), array.location.bits(u64::from(at) * 8, width.bits()));
            let mask = (length - start)
                .below(8)
                .select((Expr::Const(1) << ((length - start) * 8)) - 1, u64::MAX.into());
            Stmt::when(start.below(length), vec![room.poke(at, width, own & mask)])
        };
        let near = words(room.len.min(array.ty.size().unwrap_or(0) as u32)).map(copy).collect();
        vec![Stmt::If { condition: is_inline.clone(), then: near, otherwise: far }]
    }
}

impl Operand {
    pub(crate) fn is_library_text(&self) -> bool {
        matches!(View::of(self), Some(View::Text(_)))
    }

    /// A [`Form::Counted`]'s characters and length, and the steps after which they are there.
    pub(in crate::values) fn counted_parts(&self) -> Option<(BufferRange, Expr, Vec<Stmt>)> {
        let (Form::Counted, Location::Buffer(room, fill)) = (&self.form, &self.location) else {
            return None;
        };
        Some((*room, room.peek(self.ty.size()? as u32 - 8, Width::W64), fill.clone()))
    }

    /// The whole length of a [`Form::Counted`].
    pub(in crate::values) fn counted_length(&self) -> Option<Expr> {
        let size = self.ty.size().filter(|_| matches!(self.form, Form::Counted))?;
        Some(self.location.bits((size - 8) * 8, 64))
    }
}

impl Lowerer<'_> {
    /// A library's string as a [`Form::Counted`]. Any other value stays as it is.
    pub(crate) fn counted_text(&mut self, operand: Operand) -> Result<Operand> {
        if !operand.is_library_text() {
            return Ok(operand);
        }
        self.while_alive(&operand, |lowerer, operand| {
            Ok(match lowerer.hold(operand) {
                Some(super::Held { steps, view: View::Text(text), recheck, .. }) => {
                    lowerer.read_text(&text, operand.space, steps, recheck)
                }
                _ => operand.clone(),
            })
        })
    }

    /// So many bytes at an address, as a [`Form::Counted`].
    pub(in crate::values) fn counted_bytes(
        &mut self,
        data: Expr,
        length: Expr,
        space: Space,
    ) -> Operand {
        self.new_counted(space, |lowerer, room, total| {
            let mut steps = Vec::new();
            let length = lowerer.builder.keep(length, &mut steps);
            let address = data.unary(UnaryOp::NonNull);
            let read = Stmt::Read { to: room, space, address, length: Some(length.clone()) };
            steps.extend([
                total.poke(0, Width::W64, length.clone()),
                Stmt::when(length, vec![read]),
            ]);
            steps
        })
    }

    /// Reads the text between two lists of steps.
    pub(super) fn read_text(
        &mut self,
        text: &Text,
        space: Space,
        mut before: Vec<Stmt>,
        after: Vec<Stmt>,
    ) -> Operand {
        self.new_counted(space, |lowerer, room, total| {
            let length = lowerer.builder.keep(text.length.clone(), &mut before);
            before.push(total.poke(0, Width::W64, length.clone()));
            [before, text.read_into(room, &length, space), after].concat()
        })
    }

    /// A [`Form::Counted`] of zeros, whose characters and length `fill` writes.
    pub(super) fn new_counted(
        &mut self,
        space: Space,
        fill: impl FnOnce(&mut Self, BufferRange, BufferRange) -> Vec<Stmt>,
    ) -> Operand {
        let max = self.around.limits.max_string;
        let whole = self.builder.buffer(counted_room(max) + 8);
        let steps = fill(self, whole.part(0, max + 1), whole.part(counted_room(max), 8));
        let location = match crate::values::copying::certain_absence(&steps) {
            Some(status) => Location::Absent(status),
            None => Location::Buffer(whole, [vec![Stmt::Clear(whole.buffer)], steps].concat()),
        };
        Operand::new(Type::char().array(Some(whole.len.into())), location, space)
            .in_form(Form::Counted)
    }
}
