//! `path()`: a file's name, put together from the kernel's directory entries.

use probe_binary::types::Tag;
use probe_common::Status;
use probe_common::plan::{BinaryOp, BufferRange, Expr, LocalId, Space, Stmt, Width, Word};
use probe_host::error::{Error, Result};

use super::CallArgument;
use crate::values::{Lowerer, Operand, Ty, Value, member_path};

/// The most folders and mounts that a path may lead through.
const MAX_STEPS: u32 = 48;
const MAX_NAME: u32 = 256;

impl Lowerer<'_> {
    /// The kernel's own helper for this serves only a few functions, so the walk is done here.
    pub(super) fn path(
        &mut self,
        pointer: &CallArgument<'_>,
        length: Option<&CallArgument<'_>>,
    ) -> Result<Value> {
        let length = length.map_or(Ok(i64::MAX), |length| length.constant(self))?;
        if length < 1 {
            return Err(Error::request("the length of a path must be 1 or more"));
        }
        let max = i64::from(self.around.limits.max_string).min(length) as u32;
        let (text, fill) = self.path_of(&pointer.operand(self)?, max)?;
        Ok(Value::Stored(Ty::Text(max + 1), text, fill))
    }

    /// The room with the path of a `struct file` or a `struct path`, and the steps that fill it.
    pub(in crate::values) fn path_of(
        &mut self,
        of: &Operand,
        max: u32,
    ) -> Result<(BufferRange, Vec<Stmt>)> {
        let mut object = if of.element_type().is_some() { of.dereference()? } else { of.clone() };
        if let Some(member) = object.ty.member("f_path") {
            object = object.field(&member);
        }
        let start = |name| {
            object
                .ty
                .member(name)
                .ok_or_else(|| Error::request("path() takes a `struct file *` or a `struct path`"))
                .and_then(|member| Ok(object.field(&member).number()?.value))
        };
        let offset = |record: &str, path: &str| {
            let ty = self
                .kernel_type(Some(Tag::Struct), record)
                .ok_or_else(|| Error::request("path() needs the kernel's BTF or DWARF"))?;
            Ok::<_, Error>(member_path(&ty, path.split('.'))?.bit_offset / 8)
        };
        let (in_mount, root, parent_mount, mount_point) = (
            offset("mount", "mnt")?,
            offset("mount", "mnt.mnt_root")?,
            offset("mount", "mnt_parent")?,
            offset("mount", "mnt_mountpoint")?,
        );
        let (parent, name) = (offset("dentry", "d_parent")?, offset("dentry", "d_name.name")?);

        let builder = &mut self.builder;
        let [entry, mount, step, depth, is_done, end, length] = builder.locals();
        let (names, part, text) = (
            builder.buffer(MAX_STEPS * 8),
            builder.buffer(MAX_NAME),
            // A name is pasted with all its room, wherever the path has got to.
            builder.buffer(max + 1 + MAX_NAME),
        );
        let field = |of: LocalId, offset| {
            Expr::load(Space::Kernel, Width::W64, Expr::Local(of).plus(offset))
        };
        let is = |local, value| Expr::Local(local).binary(BinaryOp::Eq, value);
        let done = vec![Stmt::Set(is_done, Expr::Const(1)), Stmt::Break];
        let next_mount = vec![
            Stmt::when(is(mount, field(mount, parent_mount)), done.clone()),
            Stmt::Set(entry, field(mount, mount_point)),
            Stmt::Set(mount, field(mount, parent_mount)),
            Stmt::Continue,
        ];
        let climb = vec![
            Stmt::when(is(entry, field(mount, root)), next_mount),
            Stmt::Poke(
                names.indexed(0, Expr::Local(depth).with_const(BinaryOp::Mul, 8)),
                Width::W64,
                field(entry, name),
            ),
            Stmt::Set(depth, Expr::Local(depth).plus(1)),
            // A pipe or a socket is its own parent.
            Stmt::when(is(entry, field(entry, parent)), done),
            Stmt::Set(entry, field(entry, parent)),
        ];
        let outermost_first = Expr::Local(depth)
            .binary(BinaryOp::Sub, Expr::Local(step))
            .with_const(BinaryOp::Sub, 1)
            .with_const(BinaryOp::Mul, 8);
        let descend = vec![
            Stmt::Clear(part.buffer),
            Stmt::ReadString {
                to: part,
                space: Space::Kernel,
                address: Expr::Peek(names.indexed(0, outermost_first), Width::W64),
                length: Some(length),
            },
            Stmt::require((end + length).below(u64::from(max)), Status::Truncated),
            Stmt::Poke(text.indexed(0, end.into()), Width::W8, Expr::Const(b'/'.into())),
            Stmt::Paste { to: text.indexed(1, end.into()), from: part },
            end.set(end + length + 1),
        ];
        let fill = vec![
            Stmt::Set(entry, start("dentry")?),
            Stmt::Set(mount, start("mnt")?.with_const(BinaryOp::Sub, in_mount)),
            Stmt::Set(depth, Expr::Const(0)),
            Stmt::Set(is_done, Expr::Const(0)),
            Stmt::Loop {
                counter: step,
                count: Expr::Const(MAX_STEPS.into()),
                limit: MAX_STEPS,
                is_elastic: false,
                body: climb,
            },
            Stmt::when(Expr::Local(is_done).is_zero(), vec![Stmt::fail(Status::Truncated)]),
            Stmt::Fill(text, b"/".to_vec()),
            Stmt::Set(end, Expr::Const(0)),
            Stmt::Loop {
                counter: step,
                count: Expr::Local(depth),
                limit: MAX_STEPS,
                is_elastic: false,
                body: descend,
            },
        ];
        Ok((text.part(0, Ty::Text(max + 1).size()), fill))
    }
}
