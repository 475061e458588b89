//! `path()`: a file's name, put together from the kernel's directory entries.

use probe_binary::types::Tag;
use probe_common::Status;
use probe_common::meaning::OpenFile;
use probe_common::plan::{BinaryOp, BufferRange, Expr, LocalId, Space, Stmt, Width, Word};
use probe_host::error::{Error, Result};

use super::CallArgument;
use crate::values::{Lowerer, Operand, Ty, Value, member_path};

/// The most folders and mounts that a path may lead through.
const MAX_STEPS: u32 = 48;
const MAX_NAME: u32 = 256;
const MAX_DIGITS: u32 = 20;
const TMPFS_MAGIC: u64 = 0x0102_1994;
const ANONYMOUS: &str = "anon_inode:";

/// The `struct path` of a `struct file`, or else the object itself.
fn path_in(of: &Operand) -> Result<Operand> {
    let object = if of.element_type().is_some() { of.dereference()? } else { of.clone() };
    Ok(object.ty.member("f_path").map_or_else(|| object.clone(), |it| object.field(&it)))
}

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
        let of = pointer.operand(self)?;
        let (text, mut fill) = self.path_of(&of, max)?;
        fill.push(self.name_without_path(&path_in(&of)?, text, max)?);
        Ok(Value::Stored(Ty::Text(max + 1), text, fill))
    }

    /// A pipe, a socket and the like are in no folder, and the kernel makes up their names.
    fn name_without_path(&mut self, path: &Operand, text: BufferRange, max: u32) -> Result<Stmt> {
        let [magic, rest, step, end, digits] = self.builder.locals();
        let name = self.builder.buffer(text.len.max(MAX_NAME));
        let (entry, inode) = (path.number_at("dentry")?, path.number_at("dentry.d_inode.i_ino")?);
        let shorten = rest.set(Expr::from(rest).with_const(BinaryOp::Div { signed: false }, 10));
        let digit =
            Expr::from(rest).with_const(BinaryOp::Rem { signed: false }, 10).plus(b'0'.into());
        let repeat = |count, body| Stmt::Loop {
            counter: step,
            count,
            limit: MAX_DIGITS,
            is_elastic: false,
            body,
        };
        let place = Expr::from(end).binary(BinaryOp::Sub, step.into()).with_const(BinaryOp::Sub, 2);
        let last = Expr::from(end).with_const(BinaryOp::Sub, 1);
        let numbered = |start: &str| {
            let count = vec![
                digits.set(Expr::from(digits).plus(1)),
                shorten.clone(),
                Stmt::when(Expr::from(rest).is_zero(), vec![Stmt::Break]),
            ];
            let write = vec![
                Stmt::Poke(name.indexed(0, place.clone()), Width::W8, digit.clone()),
                shorten.clone(),
            ];
            vec![
                Stmt::Fill(name, start.into()),
                digits.set(Expr::Const(0)),
                rest.set(inode.clone()),
                repeat(Expr::Const(MAX_DIGITS.into()), count),
                end.set(Expr::from(digits).plus(start.len() as u64 + 1)),
                rest.set(inode.clone()),
                repeat(digits.into(), write),
                Stmt::Poke(name.indexed(0, last.clone()), Width::W8, Expr::Const(b']'.into())),
            ]
        };
        let start = ANONYMOUS.len() as u32;
        let anonymous = vec![
            Stmt::Fill(name, ANONYMOUS.into()),
            Stmt::ReadString {
                to: name.part(start, name.len - start),
                space: Space::Kernel,
                address: path.number_at("dentry.d_name.name")?,
                length: Some(end),
            },
            end.set(Expr::from(end).plus(start.into())),
        ];
        let is = |number| Expr::from(magic).equals(number);
        let rename = vec![
            end.set(Expr::Const(0)),
            Stmt::when(is(OpenFile::PIPE_MAGIC), numbered("pipe:[")),
            Stmt::when(is(OpenFile::SOCKET_MAGIC), numbered("socket:[")),
            Stmt::when(is(OpenFile::ANONYMOUS_MAGIC), anonymous),
            Stmt::when(Expr::from(end).is_zero(), vec![Stmt::fail(Status::Unsupported)]),
            Stmt::require(Expr::from(end).below(u64::from(max) + 1), Status::Truncated),
            Stmt::Copy { to: text, from: name.part(0, text.len) },
        ];
        // The name of a memfd is made up too, but reads like the path that was found.
        let unless_memory = vec![
            magic.set(path.number_at("dentry.d_sb.s_magic")?),
            Stmt::when(is(TMPFS_MAGIC).is_zero(), rename),
        ];
        let is_root = entry.clone().equals(path.number_at("mnt.mnt_root")?);
        let has_no_parent = entry.equals(path.number_at("dentry.d_parent")?);
        Ok(Stmt::when(has_no_parent.binary(BinaryOp::And, is_root.is_zero()), unless_memory))
    }

    /// The room with the path of a `struct file` or a `struct path`, and the steps that fill it.
    pub(in crate::values) fn path_of(
        &mut self,
        of: &Operand,
        max: u32,
    ) -> Result<(BufferRange, Vec<Stmt>)> {
        let object = path_in(of)?;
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

        let is_root = start("dentry")?.equals(object.number_at("mnt.mnt_root")?);
        let is_unhashed = object.number_at("dentry.d_hash.pprev")?.is_zero();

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
        let mark = OpenFile::DELETED;
        let mark_deleted = vec![
            Stmt::require(
                Expr::from(end).plus(mark.len() as u64).below(u64::from(max) + 1),
                Status::Truncated,
            ),
            Stmt::Fill(part, mark.into()),
            Stmt::Paste { to: text.indexed(0, end.into()), from: part },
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
            Stmt::when(is_unhashed.binary(BinaryOp::And, is_root.is_zero()), mark_deleted),
        ];
        Ok((text.part(0, Ty::Text(max + 1).size()), fill))
    }
}
