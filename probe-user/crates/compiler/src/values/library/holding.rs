//! Reading a library object's own bytes once, and checking them before and after its content is read.

use probe_binary::debuginfo::location::{Location, words};
use probe_binary::types::Kind;
use probe_common::Status;
use probe_common::plan::{Expr, Stmt, Word};

use super::{Tenure, View};
use crate::values::copying::copy_into;
use crate::values::{Lowerer, Operand};

/// A larger object is no header, but holds its content in itself.
const MAX_HEADER: u64 = 128;

/// An object whose members can be used many times at little cost, once `steps` have run.
pub(in crate::values) struct Held {
    /// They end with the check of the view's invariants.
    pub(in crate::values) steps: Vec<Stmt>,
    pub(in crate::values) view: View,
    /// The record that the view is of, where it really is.
    pub(in crate::values) subject: Operand,
    /// Fails if the object has changed since `steps`.
    pub(in crate::values) recheck: Vec<Stmt>,
}

impl Lowerer<'_> {
    /// `None` if it is of no library type.
    pub(in crate::values) fn hold(&mut self, operand: &Operand) -> Option<Held> {
        let is_header =
            matches!(View::of(operand)?, View::Text(_) | View::Items(_) | View::Interface(_));
        let (mut subject, mut steps) = (operand.subject()?, Vec::new());
        // Go's nil map is an empty one.
        let map = matches!(operand.ty.kind(), Kind::Pointer(target) if super::go::is_map(target));
        subject.location = match subject.location {
            Location::Memory(space, _) if map => {
                Location::Memory(space, self.builder.keep(operand.location.bits(0, 64), &mut steps))
            }
            Location::Memory(space, address) => {
                Location::Memory(space, self.builder.keep(address, &mut steps))
            }
            Location::Buffer(range, fill) => {
                steps = fill;
                Location::Buffer(range, Vec::new())
            }
            elsewhere => elsewhere,
        };
        let size = subject.ty.size().filter(|size| is_header && *size <= MAX_HEADER);
        let (mut view, mut recheck) = (View::of(&subject)?, Vec::new());
        if let (Location::Memory(_, address), Some(size)) = (&subject.location, size) {
            let mut snapshot = |steps: &mut Vec<Stmt>| {
                let room = self.builder.buffer(size as u32);
                let read = copy_into(&subject.location, room);
                steps.extend(match map {
                    true => vec![Stmt::Clear(room.buffer), Stmt::when(address.clone(), read)],
                    false => read,
                });
                room
            };
            let first = snapshot(&mut steps);
            let location = Location::Buffer(first, Vec::new());
            view = View::of(&Operand { location, ..subject.clone() })?;
            if view.tenure() == Tenure::Owned {
                let later = snapshot(&mut recheck);
                let changes = words(first.len)
                    .map(|(at, width)| first.peek(at, width) ^ later.peek(at, width));
                let any = changes.fold(Expr::Const(0), |so_far, change| so_far | change);
                recheck.push(Stmt::require(any.equals(0), Status::Inconsistent));
            }
        }
        steps.extend(view.checks());
        Some(Held { steps, view, subject, recheck })
    }
}

impl View {
    /// An invariant is left out if the optimiser has dropped a member that only it needs.
    fn checks(&self) -> impl Iterator<Item = Stmt> {
        let known =
            self.invariants().iter().filter(|it| !matches!(it, Expr::Absent(_) | Expr::Const(1)));
        known.map(|it| Stmt::require(it.clone(), Status::Inconsistent))
    }
}
