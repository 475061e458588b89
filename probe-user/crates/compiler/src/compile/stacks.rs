//! Call stacks in records and in keys.

use probe_binary::arch::{self, MachineCode};
use probe_common::Status;
use probe_common::plan::PlanBuilder;
use probe_common::plan::{
    BinaryOp, BufferId, BufferRange, Context, Expr, LocalId, Side, Stmt, Table, Width, Word,
};
use probe_common::record::{Field, Header, Layout, Purpose, Shape, Slot, StackForm, StackHeader};
use probe_common::site_info::SiteKind;
use probe_common::stack::StackView;
use probe_host::error::Result;

use super::request::Unwind;
use super::site::SiteCompiler;
use crate::places::Source;
use crate::values::{Lowerer, goroutine_stack_top, guarded};

/// The kernel follows no more frames than this.
const ADDRESSES_SIZE: u32 = 127 * 8;
/// How much of a user stack is copied for unwinding.
const USER_STATE_SIZE: u32 = 32 << 10;
const MAX_REMEMBERED_SITES: u32 = 4096;

#[derive(Default)]
pub(super) struct Stacks {
    pub(super) fields: Vec<Field>,
    pub(super) body: Vec<Stmt>,
    /// Where the record ends, if the last stack leaves room unused.
    pub(super) end: Option<Expr>,
}

pub(super) fn field_name(side: Side) -> String {
    if side == Side::Kernel { "kstack" } else { "ustack" }.to_owned()
}

/// The id of a record with stacks. No thread sends two in one nanosecond, and the factor keeps
/// threads apart.
pub(super) fn new_stack_id() -> Expr {
    Expr::Context(Context::Thread) * 0x9e37_79b9_7f4a_7c15 + Expr::Context(Context::Time)
}

impl SiteCompiler<'_> {
    /// Appends the stacks to a record.
    pub(super) fn stacks(&mut self, record: BufferId) -> Result<Stacks> {
        let mut stacks = Stacks::default();
        for side in self.request.stack_sides(self.lowerer.spot) {
            let (form, size) = match (side, self.request.unwind) {
                (Side::User, Unwind::Dwarf) => (StackForm::UserState, USER_STATE_SIZE),
                _ => (StackForm::Addresses(side), ADDRESSES_SIZE),
            };
            let builder = &mut self.lowerer.builder;
            let (status, range, length) = (
                builder.extend(record, 1, 1),
                builder.extend(record, StackHeader::SIZE + size, 8),
                builder.local(),
            );
            let steps = StackWriter { lowerer: &mut self.lowerer, site: self.id }
                .write_stack(form, range, length);
            stacks.body.extend([
                Stmt::Set(length, Expr::Const(0)),
                guarded(&mut self.lowerer.builder, "--stack", steps, status),
            ]);
            stacks.fields.push(Field {
                name: field_name(side),
                slot: Slot {
                    offset: range.offset,
                    status: Some(status.offset),
                    shape: Shape::Stack { form, size },
                },
            });
            stacks.end = Some(Expr::Local(length).plus((range.offset + StackHeader::SIZE).into()));
        }
        Ok(stacks)
    }

    /// Appends the stacks' ids to a key.
    pub(super) fn interned_stacks(
        &mut self,
        key: BufferId,
        max_keys: u32,
        if_full: &[Stmt],
    ) -> Stacks {
        let mut stacks = Stacks::default();
        for side in self.request.stack_sides(self.lowerer.spot) {
            // With intervals, the stacks of long-gone rows must make room.
            let evicts = self.options.has_intervals;
            let shape = interned_shape(
                self.lowerer.plan,
                side,
                max_keys << u32::from(evicts),
                evicts,
                StackView::default(),
            );
            let id = StackWriter { lowerer: &mut self.lowerer, site: self.id }
                .intern(&shape, if_full.to_vec());
            let builder = &mut self.lowerer.builder;
            let (status, slot) = (builder.extend(key, 1, 1), builder.extend(key, 8, 8));
            stacks.body.push(guarded(
                builder,
                "--stack",
                vec![slot.poke(0, Width::W64, id)],
                status,
            ));
            let slot = Slot { offset: slot.offset, status: Some(status.offset), shape };
            stacks.fields.push(Field { name: field_name(side), slot });
        }
        stacks
    }
}

/// The shape of a stack that is kept once, in a table of its own, under its 64-bit hash.
/// The kernel's own stack maps have short ids that collide.
pub(crate) fn interned_shape(
    plan: &mut PlanBuilder,
    side: Side,
    max_keys: u32,
    evicts: bool,
    view: StackView,
) -> Shape {
    let table = Table { evicts, ..Table::plain(field_name(side), 8, 0, max_keys) };
    Shape::InternedStack {
        form: StackForm::Addresses(side),
        size: ADDRESSES_SIZE,
        table: plan.table(table),
        view,
    }
}

pub struct StackWriter<'a, 'b> {
    pub lowerer: &'a mut Lowerer<'b>,
    pub site: u32,
}

impl StackWriter<'_, '_> {
    /// The id of the present stack, in the table of an `interned_shape`.
    pub(crate) fn intern(&mut self, shape: &Shape, if_full: Vec<Stmt>) -> Expr {
        let Shape::InternedStack { form, size, table, view } = *shape else {
            return Expr::Absent(Status::Unsupported);
        };
        let builder = &mut self.lowerer.builder;
        let (stack, id) = (builder.buffer(StackHeader::SIZE + size), builder.buffer(8));
        let [length, word, hash, is_kept] = std::array::from_fn(|_| builder.local());
        let next = Expr::Peek(
            stack.indexed(0, Expr::Local(word).with_const(BinaryOp::Shl, 3)),
            Width::W64,
        );
        let mix = vec![
            Stmt::Set(
                hash,
                Expr::Local(hash)
                    .binary(BinaryOp::Xor, next)
                    .with_const(BinaryOp::Mul, 0x9e37_79b9_7f4a_7c15),
            ),
            Stmt::Set(
                hash,
                Expr::Local(hash).binary(
                    BinaryOp::Xor,
                    Expr::Local(hash).with_const(BinaryOp::Shr { signed: false }, 29),
                ),
            ),
        ];
        let words = Expr::Local(length)
            .plus(StackHeader::SIZE.into())
            .with_const(BinaryOp::Shr { signed: false }, 3);
        let keep =
            Stmt::Store { table, key: Some(id.buffer), value: stack.buffer, stored: Some(is_kept) };
        let mut steps = self.write_stack(form, stack, length);
        steps.extend(view.depth.into_iter().flat_map(|it| self.cut(form, stack, length, it.get())));
        steps.extend([
            Stmt::Set(hash, Expr::Const(1)),
            Stmt::Loop {
                counter: word,
                count: words,
                limit: stack.len / 8,
                is_elastic: false,
                body: mix,
            },
            id.poke(0, Width::W64, Expr::Local(hash)),
            Stmt::Lookup { table, key: Some(id.buffer), value: None, found: is_kept },
            Stmt::when(
                Expr::Local(is_kept).is_zero(),
                vec![keep, Stmt::when(Expr::Local(is_kept).is_zero(), if_full)],
            ),
        ]);
        Expr::Local(hash).after(steps)
    }

    /// Shortens a stack to the addresses that so many frames take, so that stacks which differ only
    /// beyond them get one id.
    fn cut(&self, form: StackForm, stack: BufferRange, length: LocalId, depth: u32) -> [Stmt; 2] {
        let mut addresses = Expr::Const(depth.into());
        if form.side() == Side::User {
            // The function that returns is not shown, and nor is the 0 of `with_caller`.
            let has_own_frame = matches!(self.lowerer.spot.source, Source::Return(Some(_)));
            let has_gap = stack.peek(StackHeader::SIZE + 8, Width::W64).is_zero();
            addresses = addresses.plus(has_own_frame.into()) + has_gap;
        }
        let room = addresses * 8;
        [
            length.set(room.clone().at_most(length).select(room, length.into())),
            stack.poke(StackHeader::LENGTH, Width::W64, length.into()),
        ]
    }

    /// Until a function has set its frame pointer, the kernel's walk by frame pointers skips its
    /// caller. This inserts the return address after the site's own address, or a 0 if the kernel
    /// has already added it.
    fn with_caller(&mut self, side: Side, to: BufferRange, length: LocalId) -> Vec<Stmt> {
        let mut body = vec![Stmt::Stack { to: to.part(8, to.len - 8), side, length }];
        let caller = self.lowerer.return_address();
        let caller = self.lowerer.builder.keep(caller, &mut body);
        let is_missing = self.lacks_caller(to.peek(16, Width::W64), caller.clone(), &mut body);
        body.extend([
            to.poke(0, Width::W64, to.peek(8, Width::W64)),
            to.poke(8, Width::W64, is_missing.select(caller, Expr::Const(0))),
            Stmt::Set(length, Expr::Local(length).plus(8)),
        ]);
        body
    }

    /// Newer kernels add the caller, but only at an instruction that looks like a function's first.
    /// Whether this kernel did shows in the chain's `second` address, except in a recursion, where
    /// that equals the caller either way. So a table remembers the sites at which the two have once
    /// differed.
    fn lacks_caller(&mut self, second: Expr, caller: Expr, body: &mut Vec<Stmt>) -> Expr {
        let spot = self.lowerer.spot;
        let code = spot.code.as_ref().filter(|_| spot.kind != SiteKind::Return);
        let first =
            code.map(|code| code.binary.code_from(code.address(), arch::LONGEST_INSTRUCTION));
        if !first.is_some_and(MachineCode::looks_like_entry) {
            return Expr::Const(1);
        }
        let table =
            Table { evicts: true, ..Table::plain("lacks_caller", 8, 1, MAX_REMEMBERED_SITES) };
        let table = self.lowerer.plan.table(table);
        let builder = &mut self.lowerer.builder;
        let (site, value, lacks) = (builder.buffer(8), builder.buffer(8).buffer, builder.local());
        let key = Some(site.buffer);
        body.extend([
            site.poke(0, Width::W64, builder.site_constant(self.site.into())),
            Stmt::Lookup { table, key, value: None, found: lacks },
            Stmt::when(
                Expr::Local(lacks).is_zero().and_then(second.binary(BinaryOp::Ne, caller)),
                vec![
                    Stmt::Store { table, key, value, stored: None },
                    Stmt::Set(lacks, Expr::Const(1)),
                ],
            ),
        ]);
        Expr::Local(lacks)
    }

    /// Where the stack ends in Go code, which only its runtime knows. Elsewhere it is 0.
    fn goroutine_top(&mut self, body: &mut Vec<Stmt>) -> Expr {
        let code = self.lowerer.spot.code.as_ref();
        let Some(code) = code.filter(|code| code.binary.is_go_at(code.address())) else {
            return Expr::Const(0);
        };
        let goroutine = code.binary.arch().goroutine(code.binary.is_go_abi0_at(code.address()));
        let top = self.lowerer.builder.local();
        body.push(Stmt::Try {
            what: Stmt::OPTIONAL.into(),
            body: vec![top.set(goroutine_stack_top(&goroutine))],
            status: None,
            absent: vec![top.set(0)],
        });
        top.into()
    }

    /// Sends a copy of the user stack in a record of its own, and gives that record's id. A kernel
    /// thread's is empty.
    pub(crate) fn send_user_stack(&mut self) -> Expr {
        let (form, size) = (StackForm::UserState, USER_STATE_SIZE);
        let builder = &mut self.lowerer.builder;
        let (header, [id, length]) = (builder.buffer(Header::SIZE + 8), builder.locals());
        let (record, site) = (header.buffer, builder.site_constant(self.site.into()));
        let range = builder.extend(record, StackHeader::SIZE + size, 8);
        let slot = Slot { offset: range.offset, status: None, shape: Shape::Stack { form, size } };
        let fields = vec![Field { name: field_name(Side::User), slot }];
        let layout = self.lowerer.plan.layout(Layout { purpose: Purpose::Stacks, fields });
        let end = Expr::Local(length).plus((range.offset + StackHeader::SIZE).into());
        Expr::Local(id).after(vec![
            id.set(new_stack_id()),
            length.set(0),
            Stmt::Fill(header.part(0, range.offset + StackHeader::SIZE), Vec::new()),
            header.poke(Header::LAYOUT, Width::W32, Expr::Const(layout.0.into())),
            header.poke(Header::SITE, Width::W32, site),
            header.poke(Header::TIME, Width::W64, Expr::Context(Context::Time)),
            header.poke(Header::SIZE, Width::W64, id.into()),
            Stmt::or_else(self.write_stack(form, range, length), vec![length.set(0)]),
            Stmt::EmitStacks { record, length: Some(end) },
        ])
    }

    fn write_stack(&mut self, form: StackForm, range: BufferRange, length: LocalId) -> Vec<Stmt> {
        let to = range.part(StackHeader::SIZE, range.len - StackHeader::SIZE);
        let pid = (form.side() == Side::User).then_some(Context::Pid);
        let mut body = vec![range.poke_id(StackHeader::PID, Width::W32, pid)];
        body.push(range.poke(
            StackHeader::SITE,
            Width::W32,
            self.lowerer.builder.site_constant(self.site.into()),
        ));
        let exit = match self.lowerer.spot.source {
            Source::Return(Some(_)) => Expr::Register(self.lowerer.arch().program_counter()),
            _ => Expr::Const(0),
        };
        body.push(range.poke(StackHeader::EXIT, Width::W64, exit));
        match form {
            StackForm::Addresses(side) if self.lowerer.has_no_frame_pointer(side) => {
                body.extend(self.with_caller(side, to, length))
            }
            StackForm::Addresses(side) => {
                body.push(Stmt::Stack { to, side, length });
                let first = (side == Side::Kernel).then(|| self.lowerer.first_frame_at_return());
                body.extend(first.flatten().map(|caller| to.poke(0, Width::W64, caller)));
            }
            StackForm::UserState => {
                let top = self.goroutine_top(&mut body);
                body.push(Stmt::UserState { to, top, length });
            }
        }
        body.push(range.poke(StackHeader::LENGTH, Width::W64, Expr::Local(length)));
        body
    }
}
