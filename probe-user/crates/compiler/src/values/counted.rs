//! Go's `string` and Rust's `&str` and `String`: a pointer and a length, with no NUL at the end.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::Type;
use probe_common::plan::{BufferRange, Expr, Stmt};

use super::copying::copy_some;
use super::{Lowerer, Operand};

pub(super) struct Counted {
    bytes: Location,
    pub(super) length: Expr,
}

impl Counted {
    pub(super) fn of(operand: &Operand) -> Option<Self> {
        let (pointer, length) = match operand.ty.record()?.name.as_deref()? {
            "string" => ("str", "len"),
            "&str" | "&mut str" => ("data_ptr", "length"),
            _ => return None,
        };
        let [pointer, length] =
            [pointer, length].map(|name| Some(operand.field(&operand.ty.member(name)?)));
        let (pointer, length) = (pointer?, length?);
        // A C struct may have the same names, but its characters are `char`.
        let is_bytes = pointer.element_type()?.size() == Some(1) && !pointer.is_string();
        is_bytes.then_some(Self {
            bytes: Location::memory(operand.space, pointer.number().ok()?.value),
            length: length.number().ok()?.value,
        })
    }

    /// As `of`, but also for a Rust `String`, which is a struct wherever no text is asked for.
    pub(super) fn text_of(operand: &Operand) -> Option<Self> {
        if operand.ty.record()?.name.as_deref()? != "String" {
            return Self::of(operand);
        }
        let member = |of: &Operand, name| Some(of.field(&of.ty.member(name)?));
        let vector = member(operand, "vec")?;
        let buffer = member(&vector, "buf")?;
        // Newer versions of Rust's library have one more struct around the pointer.
        let pointer = member(&member(&buffer, "inner").unwrap_or(buffer), "ptr")?;
        Some(Self {
            bytes: Location::memory(operand.space, pointer.location.bits(0, 64)),
            length: member(&vector, "len")?.number().ok()?.value,
        })
    }

    /// Copies the text, cut to fit, with zeros after it. An empty one's pointer may be anything.
    pub(super) fn copy_into(&self, to: BufferRange) -> Vec<Stmt> {
        let copy = copy_some(&self.bytes, to.part(0, to.len - 1), self.length.clone());
        vec![Stmt::Fill(to, Vec::new()), Stmt::when(self.length.clone().truth(), copy)]
    }
}

impl Operand {
    pub(crate) fn is_counted_string(&self) -> bool {
        Counted::text_of(self).is_some()
    }
}

impl Lowerer<'_> {
    /// A counted string as C would have it. Any other value stays as it is.
    pub(crate) fn terminated(&mut self, operand: Operand) -> Operand {
        let Some(text) = Counted::text_of(&operand) else { return operand };
        let room = self.builder.buffer(self.around.limits.max_string + 2);
        let location = (operand.location.absence())
            .map_or_else(|| Location::Buffer(room, text.copy_into(room)), Location::Absent);
        Operand::new(Type::char().array(Some(room.len.into())), location, operand.space)
    }
}
