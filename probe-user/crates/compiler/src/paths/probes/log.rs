//! The handlers that keep a thread's log: the traced call opens it, steps add rows, and the
//! call's return copies them to its event.
//!
//! One table has a row for each open log, and another has the rows of all logs. Both are LRU maps, so
//! their memory is fixed. A log keeps its first rows, and the rest of its room is a ring.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::Type;
use probe_common::Status;
use probe_common::path::{PathHeader, StepHeader};
use probe_common::plan::{
    BufferId, BufferRange, Context, Expr, Fold, HandlerBuilder, LocalId, Place, PlanBuilder, Stmt,
    Table, TableId, Update,
    Width::{W32, W64},
    Word,
};
use probe_common::record::{Field, Shape, Slot};
use probe_host::error::{Error, Result};

use crate::installer::call_at_entry;
use crate::paths::analysis::{Signature, Target};
use crate::places::CodeSpot;
use crate::values::{Lowerer, Operand, goroutine_stack_top, guarded};

/// The most bytes that a step takes, with its values.
pub(super) const ROW_SIZE: u32 = 384;
const MAX_LOGS: u32 = 8192;
/// So many logs can be full at one time. Most are far shorter.
const FULL_LOGS: u32 = 48;

/// A key has the thread in two words, and then the number of a row.
const THREAD_SIZE: u32 = 16;
const KEY_SIZE: u32 = THREAD_SIZE + 8;

/// The offsets in the row of an open log.
struct Open;

impl Open {
    const COUNT: u32 = 0;
    /// The identity of the outermost traced call.
    const FRAME: u32 = 8;
    /// When that call began.
    const BEGAN: u32 = 16;
    const SIZE: u32 = 24;
}

/// The offsets in what a traced call carries to its return, which starts with its log's key.
struct Kept;

impl Kept {
    /// What the log's row had for `Open::BEGAN`.
    const LOG_BEGAN: u32 = KEY_SIZE;
    const FIRST: u32 = KEY_SIZE + 8;
    const FRAME: u32 = KEY_SIZE + 16;
    const BEGAN: u32 = KEY_SIZE + 24;
    const SIZE: u32 = KEY_SIZE + 32;
}

#[derive(Clone, Copy)]
pub(super) struct Log {
    open: TableId,
    rows: TableId,
    room: u32,
}

/// What a probe writes in a row's header.
pub(super) struct Entry {
    pub(super) site: u32,
    /// The identity of the call that the probe is in.
    pub(super) frame: Expr,
    pub(super) word: Expr,
    /// Where its values end, if that is known only at run time.
    pub(super) length: Option<Expr>,
}

/// The thread or goroutine whose log some code writes to. In the kernel, each stack has its own.
struct LogOwner {
    identity: [Expr; 2],
    /// A goroutine's stack moves as it grows, so its addresses count from here.
    stack_top: Expr,
}

impl LogOwner {
    fn at(code: &CodeSpot) -> Self {
        /// A kernel stack lies within one block of 32 KB, and an interrupt has a stack of its own.
        const STACK_BITS: u64 = 15;
        let (binary, arch) = (code.binary, code.binary.arch());
        let (thread, stack_top) = (Expr::Context(Context::Thread), Expr::Const(0));
        if !binary.is_user() {
            let stack = Expr::Register(arch.stack_pointer()) >> STACK_BITS;
            return Self { identity: [thread, stack], stack_top };
        }
        if !binary.is_go_at(code.address()) {
            return Self { identity: [thread, Expr::Const(0)], stack_top };
        }
        let goroutine = arch.goroutine(binary.is_go_abi0_at(code.address()));
        Self {
            stack_top: goroutine_stack_top(&goroutine),
            identity: [Expr::Context(Context::Pid), goroutine],
        }
    }

    fn fill(&self, key: BufferRange) -> Vec<Stmt> {
        let [owner, which] = self.identity.clone();
        vec![key.poke(0, W64, owner), key.poke(8, W64, which), key.poke(THREAD_SIZE, W64, 0.into())]
    }
}

impl Log {
    pub(super) fn of(plan: &mut PlanBuilder, room: u32) -> Self {
        let mut table = |name, size: u32, rows| {
            plan.table(Table { evicts: true, ..Table::plain(name, KEY_SIZE, size / 8, rows) })
        };
        let open = table("paths", Open::SIZE, MAX_LOGS);
        Self { open, rows: table("steps", ROW_SIZE, (FULL_LOGS * room).max(MAX_LOGS)), room }
    }

    fn look_up(
        self,
        builder: &mut HandlerBuilder,
        key: BufferRange,
    ) -> (BufferRange, LocalId, Stmt) {
        let (open, found) = (builder.buffer(Open::SIZE), builder.local());
        let (table, key, value) = (self.open, Some(key.buffer), Some(open.buffer));
        (open, found, Stmt::Lookup { table, key, value, found })
    }

    /// The handler of a step. `values` fill the rest of `row`.
    pub(super) fn append(
        self,
        builder: &mut HandlerBuilder,
        code: &CodeSpot,
        row: BufferRange,
        entry: Entry,
        values: Vec<Stmt>,
    ) -> Vec<Stmt> {
        let (log_owner, key) = (LogOwner::at(code), builder.buffer(KEY_SIZE));
        let (open, found, lookup) = self.look_up(builder, key);
        let mut body = log_owner.fill(key);
        body.extend([lookup, Stmt::when(found.equals(0), vec![Stmt::Return])]);
        let top = builder.keep(log_owner.stack_top, &mut body);
        let stack = Expr::Register(code.binary.arch().stack_pointer()) - &top;
        let [count, head] = [open.peek(Open::COUNT, W64), u64::from(self.room / 4).into()];
        let in_ring = (&count - &head) % u64::from(self.room - self.room / 4) + &head;
        let raise =
            Update { cell: u64::from(Open::COUNT / 8).into(), fold: Fold::Add, value: 1.into() };
        let or_zero = |offset, value| {
            Stmt::or_else(vec![row.poke(offset, W64, value)], vec![row.poke(offset, W64, 0.into())])
        };
        body.extend([
            // Above the traced call, an exception or `longjmp` has left the log open.
            Stmt::when(open.peek(Open::FRAME, W64).below(&stack), vec![Stmt::Return]),
            Stmt::Accumulate { table: self.open, key: Some(key.buffer), updates: vec![raise] },
            row.poke(StepHeader::TIME, W64, Expr::Context(Context::Time)),
            row.poke(StepHeader::SITE, W32, builder.site_constant(entry.site.into())),
            row.poke(StepHeader::SEQUENCE, W64, count.clone()),
            row.poke(StepHeader::STACK, W64, stack),
            or_zero(StepHeader::FRAME, entry.frame - &top),
            // Without its word the row isn't stored, and the reader sees a gap.
            row.poke(StepHeader::WORD, W64, entry.word),
        ]);
        body.extend(values);
        let length = entry.length.unwrap_or_else(|| u64::from(builder.size(row.buffer)).into());
        body.extend([
            row.poke(StepHeader::LENGTH, W32, length),
            key.poke(THREAD_SIZE, W64, (&count).below(head).select(count, in_ring)),
            Stmt::Store {
                table: self.rows,
                key: Some(key.buffer),
                value: row.buffer,
                stored: None,
            },
        ]);
        vec![Stmt::or_else(body, Vec::new())]
    }

    /// At the entry of a traced call. One that is inside another shares its log.
    fn open(self, entry: &mut Lowerer<'_>) -> Result<Operand> {
        let code =
            entry.spot.code.as_ref().ok_or_else(|| Error::request("only a function has a path"))?;
        let (log_owner, builder) = (LogOwner::at(code), &mut entry.builder);
        let (kept, key) = (builder.buffer(Kept::SIZE), builder.buffer(KEY_SIZE));
        let (open, found, lookup) = self.look_up(builder, key);
        let mut body = log_owner.fill(key);
        let [frame, now] = [Kept::FRAME, Kept::BEGAN].map(|offset| kept.peek(offset, W64));
        let is_inside = Expr::from(found).and_then((&frame).below(open.peek(Open::FRAME, W64)));
        body.extend([
            kept.poke(Kept::FRAME, W64, call_at_entry(code) - log_owner.stack_top),
            kept.poke(Kept::BEGAN, W64, Expr::Context(Context::Time)),
            lookup,
            Stmt::when(
                is_inside.is_zero(),
                vec![
                    open.poke(Open::COUNT, W64, 0.into()),
                    open.poke(Open::FRAME, W64, frame),
                    open.poke(Open::BEGAN, W64, now),
                    Stmt::Store {
                        table: self.open,
                        key: Some(key.buffer),
                        value: open.buffer,
                        stored: None,
                    },
                ],
            ),
            Stmt::Copy { to: kept.part(0, KEY_SIZE), from: key },
            kept.poke(Kept::LOG_BEGAN, W64, open.peek(Open::BEGAN, W64)),
            kept.poke(Kept::FIRST, W64, open.peek(Open::COUNT, W64)),
        ]);
        let words = Type::integer(64, false).array(Some((Kept::SIZE / 8).into()));
        Ok(Operand::new(words, Location::Buffer(kept, body), entry.pointer_space()))
    }
}

/// The log of a traced call, as its return sees it.
pub(crate) struct RootLog {
    log: Log,
    kept: BufferRange,
    key: BufferRange,
    open: BufferRange,
    /// It holds the reason why the call has no log, or 0.
    status: BufferRange,
    /// The time of the return.
    now: LocalId,
}

impl RootLog {
    /// Makes the entry open a log, and gives the steps with which the return closes it. They must
    /// run before the filter.
    pub(crate) fn new(lowerer: &mut Lowerer<'_>, room: u32) -> Result<(Self, Vec<Stmt>)> {
        let log = Log::of(lowerer.plan, room);
        let Location::Buffer(kept, mut body) =
            lowerer.carry_from_entry("path", |entry| log.open(entry))?.location
        else {
            return Err(Error::request("this function's entry can't start a path"));
        };
        let fresh = lowerer.builder.local();
        let now = *lowerer.span()?.now.get_or_insert(fresh);
        let builder = &mut lowerer.builder;
        let (key, status) = (builder.buffer(KEY_SIZE), builder.buffer(1));
        let (open, found, lookup) = log.look_up(builder, key);
        let is_same = open.peek(Open::BEGAN, W64).equals(kept.peek(Kept::LOG_BEGAN, W64));
        let is_outermost = open.peek(Open::FRAME, W64).equals(kept.peek(Kept::FRAME, W64));
        body.extend([
            Stmt::Copy { to: key, from: kept.part(0, KEY_SIZE) },
            lookup,
            // Another fiber of the thread has begun a log of its own, or the table was full.
            Stmt::require(Expr::from(found).and_then(is_same), Status::NoEntry),
            Stmt::when(
                is_outermost,
                vec![Stmt::Delete { table: log.open, key: key.buffer, found: None }],
            ),
        ]);
        let close = vec![
            Stmt::Clear(open.buffer),
            Stmt::Clear(key.buffer),
            guarded(builder, "path", body, status),
        ];
        Ok((Self { log, kept, key, open, status, now }, close))
    }

    /// Gives the field that describes the path, and the steps that fill it.
    pub(crate) fn describe(
        &self,
        lowerer: &mut Lowerer<'_>,
        record: BufferId,
    ) -> (Field, BufferRange, Vec<Stmt>) {
        let verdict = lowerer
            .spot
            .code
            .as_ref()
            .and_then(|code| Signature::of(Target::around(code), lowerer.around).verdict);
        let word = verdict
            .and_then(|it| it.word(lowerer).ok())
            .unwrap_or(Expr::Register(lowerer.arch().result_register()));
        let header = lowerer.builder.extend(record, PathHeader::SIZE, 8);
        let status = lowerer.builder.extend(record, 1, 1);
        let copy = |to, from| header.poke(to, W64, self.kept.peek(from, W64));
        let body = vec![
            Stmt::Copy { to: status, from: self.status },
            copy(PathHeader::FIRST, Kept::FIRST),
            copy(PathHeader::FRAME, Kept::FRAME),
            copy(PathHeader::BEGAN, Kept::BEGAN),
            header.poke(PathHeader::ENDED, W64, self.now.into()),
            header.poke(PathHeader::NEXT, W64, self.open.peek(Open::COUNT, W64)),
            Stmt::or_else(
                vec![header.poke(PathHeader::WORD, W64, word)],
                vec![header.poke(PathHeader::WORD, W64, 0.into())],
            ),
        ];
        let slot = Slot { offset: header.offset, status: Some(status.offset), shape: Shape::Path };
        (Field { name: "path".into(), slot }, header, body)
    }

    /// Copies the rows to where the record has ended so far, and gives its new end.
    pub(crate) fn copy_rows(
        &self,
        builder: &mut HandlerBuilder,
        header: BufferRange,
        end: Option<Expr>,
    ) -> (Vec<Stmt>, Expr) {
        let Log { rows, room, .. } = self.log;
        let end = end.unwrap_or_else(|| u64::from(builder.size(header.buffer)).into());
        builder.extend(header.buffer, room * ROW_SIZE, 8);
        let ([cursor, counter, found], row) = (builder.locals(), builder.buffer(ROW_SIZE));
        let to = Place { buffer: header.buffer, offset: 0, index: Some(Box::new(cursor.into())) };
        let is_own =
            header.peek(PathHeader::FIRST, W64).at_most(row.peek(StepHeader::SEQUENCE, W64));
        let turn = vec![
            self.key.poke(THREAD_SIZE, W64, counter.into()),
            Stmt::Lookup {
                table: rows,
                key: Some(self.key.buffer),
                value: Some(row.buffer),
                found,
            },
            Stmt::when(
                Expr::from(found).and_then(is_own),
                vec![
                    Stmt::Paste { to, from: row },
                    cursor.set(cursor + row.peek(StepHeader::LENGTH, W32)),
                ],
            ),
        ];
        let count = header.peek(PathHeader::NEXT, W64);
        let all = Stmt::Loop { counter, count, limit: room, is_elastic: false, body: turn };
        let body = vec![
            cursor.set(end),
            header.poke(PathHeader::START, W64, cursor.into()),
            Stmt::or_else(vec![all], Vec::new()),
            header.poke(PathHeader::END, W64, cursor.into()),
        ];
        (body, cursor.into())
    }
}
