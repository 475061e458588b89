//! The hidden sites of a watchpoint, which work out what each write has changed.
//!
//! The CPU traps after a write, when the old value is gone. So a *tracker* runs first at each hit,
//! whatever the scope and the filter. It reads the new value, takes the old one from the write before
//! or from a [`Seed`], and leaves both in a row for its CPU. The sites that the user sees read that
//! row. Nothing else can run between them, since the trap has interrupts off.

use probe_common::Status;
use probe_common::plan::Width::W64;
use probe_common::plan::{
    BufferRange, Context, Expr, Fold, HandlerBuilder, LocalId, PlanBuilder, Scoping, Seed, Space,
    Stmt, Table, TableId, Trigger, Trust, Update, Watchpoint, Word,
};
use probe_common::record::UNKNOWN;
use probe_host::error::Result;
use probe_host::sys::cpus;

use super::Installer;
use crate::places::{Watched, WatchedAddress};
use crate::values::{WriteRow, watch_table_name};

/// More processes than this at once get no `old`.
const MAX_PROCESSES: u32 = 4096;
/// How long after another thread's trap our own write can have been read by it.
const LONGEST_TRAP_NS: u64 = 1_000_000;
/// Once two threads were in the tracker together, no lock orders their writes. Most of their races
/// leave no such sign, so `old` is withheld for this long after each.
const DISTRUST_NS: u64 = 100_000_000;

/// The byte offsets in a row of [`Watchpoint::latest`].
const WRITER: u32 = 0;
const WRITTEN_AT: u32 = 8;
const VALUE: u32 = 16;
/// The cells of [`Watchpoint::activity`].
const HITS: u32 = 0;
const RUNNING: u32 = 1;
const DISTRUSTED_UNTIL: u32 = 2;

impl Installer<'_> {
    pub(super) fn add_watch(
        &mut self,
        watched: &Watched,
        mut builder: HandlerBuilder,
        body: Vec<Stmt>,
    ) -> Result<()> {
        let watchpoint = watchpoint(watched, self.plan)?;
        let trigger = Trigger::Watch(Box::new(watchpoint.clone()));
        // Points on one object share its debug registers, and so its tracker.
        if self.plan.plan_mut().sites.iter().all(|site| site.trigger != trigger) {
            let mut tracker = Tracker::new(watched, &watchpoint, self.plan);
            let body = tracker.body();
            self.plan.add_site(
                trigger.clone(),
                self.owner,
                Scoping::Everyone,
                tracker.builder,
                body,
            );
            if !watched.binary.is_user() {
                let mut seeder = Tracker::new(watched, &watchpoint, self.plan);
                let body = seeder.seed_from_kernel();
                self.plan.add_site(
                    Trigger::Started,
                    self.owner,
                    Scoping::Everyone,
                    seeder.builder,
                    body,
                );
            }
        }
        let (row, mut start) = WriteRow::fetch(watched, self.plan, &mut builder);
        start.push(Stmt::when(row.peek(WriteRow::IS_SHOWN, W64).is_zero(), vec![Stmt::Return]));
        // Only COMMAND and its descendants have the watchpoint, so no check for them is needed.
        let is_confined = watched.binary.is_user() && self.scoping != Scoping::Everyone;
        let scoping = if is_confined { Scoping::BeyondCommand } else { self.scoping };
        self.plan.add_site(trigger, self.owner, scoping, builder, [start, body].concat());
        Ok(())
    }
}

fn watchpoint(watched: &Watched, plan: &mut PlanBuilder) -> Result<Watchpoint> {
    let rows =
        if watched.binary.is_user() { MAX_PROCESSES } else { cpus::possible().unwrap_or(1) as u32 };
    let table =
        |role, cells: usize| Table::plain(watch_table_name(watched, role), 8, cells as u32, rows);
    let activity = table("activity", Watchpoint::ACTIVITY_CELLS);
    Ok(Watchpoint {
        memory: watched.memory()?,
        size: watched.size,
        seeds: plan.table(table("seeds", Seed::SIZE / 8)),
        latest: plan.table(table("latest", Watchpoint::LATEST_CELLS)),
        activity: plan.table(Table { max_cells: vec![DISTRUSTED_UNTIL], ..activity }),
    })
}

struct Tracker<'a> {
    watched: &'a Watched,
    tables: &'a Watchpoint,
    writes: TableId,
    builder: HandlerBuilder,
    /// The object's address.
    object: Expr,
    /// The key of this process's rows.
    process: BufferRange,
    seed: BufferRange,
}

impl<'a> Tracker<'a> {
    fn new(watched: &'a Watched, tables: &'a Watchpoint, plan: &mut PlanBuilder) -> Self {
        let base = match &watched.address {
            WatchedAddress::Anchored(anchor, _) => Expr::Anchor(plan.anchor(anchor.clone())),
            WatchedAddress::Linked(_) => watched.load_bias(),
            WatchedAddress::Absolute(_) => Expr::Const(0),
        };
        let mut builder = HandlerBuilder::default();
        let (process, seed) = (builder.buffer(8), builder.buffer(Seed::SIZE as u32));
        let (writes, object) = (WriteRow::table(watched, plan), base + watched.address.offset());
        Self { watched, tables, writes, builder, object, process, seed }
    }

    fn read_object(&self, into: BufferRange, offset: u32) -> Stmt {
        let space = if self.watched.binary.is_user() { Space::User } else { Space::Kernel };
        let to = into.part(offset, self.watched.size);
        Stmt::Read { to, space, address: self.object.clone(), length: None }
    }

    /// Fills a buffer with a table's row, or with zeros.
    fn look_up(
        &mut self,
        table: TableId,
        key: BufferRange,
        row: BufferRange,
    ) -> (LocalId, [Stmt; 2]) {
        let (found, key) = (self.builder.local(), Some(key.buffer));
        (
            found,
            [Stmt::Clear(row.buffer), Stmt::Lookup { table, key, value: Some(row.buffer), found }],
        )
    }

    /// User space can't read the kernel's memory, so a site of its own makes the seed.
    fn seed_from_kernel(&mut self) -> Vec<Stmt> {
        let steps = vec![
            Stmt::Clear(self.process.buffer),
            Stmt::Clear(self.seed.buffer),
            self.seed.poke(Seed::ADDRESS, W64, self.object.clone()),
            self.seed.poke(Seed::TRUST, W64, Expr::Const(Trust::Sampled as u64)),
            self.read_object(self.seed, Seed::VALUE),
            store(self.tables.seeds, self.process, self.seed),
        ];
        vec![Stmt::or_else(steps, Vec::new())]
    }

    fn body(&mut self) -> Vec<Stmt> {
        let (cpu, write) = (self.builder.buffer(8), self.builder.buffer(WriteRow::SIZE));
        let is_user = self.watched.binary.is_user();
        let mut steps = vec![match is_user {
            true => self.process.poke_id(0, W64, Some(Context::Pid)),
            false => Stmt::Clear(self.process.buffer),
        }];
        steps.extend(self.skip_second_piece(cpu, write));
        let (has_seed, find_seed) = self.look_up(self.tables.seeds, self.process, self.seed);
        steps.extend(find_seed);
        let is_elsewhere = self.seed.peek(Seed::ADDRESS, W64).differs_from(self.object.clone());
        steps.push(Stmt::require(
            (Expr::Local(has_seed) & is_elsewhere).is_zero(),
            Status::Undefined,
        ));
        steps.extend(self.compare_with_latest(write));
        let counter = Expr::Register(self.watched.binary.arch().program_counter());
        let [start, end] = [Seed::LOADER_START, Seed::LOADER_END].map(|at| self.seed.peek(at, W64));
        let is_by_loader = (counter - &start).below(end - start);
        steps.push(write.poke(WriteRow::IS_SHOWN, W64, is_by_loader.is_zero()));
        vec![
            cpu.poke(0, W64, Expr::Context(Context::Cpu)),
            Stmt::Clear(write.buffer),
            // An absence leaves the hit as one that is not shown.
            Stmt::or_else(steps, Vec::new()),
            store(self.writes, cpu, write),
        ]
    }

    /// A write that spans several debug registers runs the handler for each. Those runs have equal
    /// registers, which no two writes to different addresses have.
    fn skip_second_piece(&mut self, cpu: BufferRange, write: BufferRange) -> Vec<Stmt> {
        let Watched { binary, address, size, .. } = self.watched;
        if binary.arch().watched_pieces(address.offset(), *size).len() == 1 {
            return Vec::new();
        }
        let before = self.builder.buffer(WriteRow::SIZE);
        let mut steps = Vec::from(self.look_up(self.writes, cpu, before).1);
        let [hash, piece, seen] = self.builder.locals();
        steps.push(hash.set(Expr::Context(Context::Thread)));
        steps.extend(binary.arch().registers().map(|register| {
            hash.set((Expr::Local(hash) ^ Expr::Register(register)) * 0x9e37_79b9_7f4a_7c15)
        }));
        let pieces = before.peek(WriteRow::PIECES, W64);
        let is_same_trap =
            before.peek(WriteRow::REGISTERS, W64).equals(hash) & (pieces.clone() & piece).is_zero();
        steps.extend([
            piece.set(Expr::Const(1) << (Expr::Context(Context::WatchedAddress) - &self.object)),
            seen.set(is_same_trap.select(pieces, Expr::Const(0))),
            write.poke(WriteRow::REGISTERS, W64, hash.into()),
            write.poke(WriteRow::PIECES, W64, Expr::Local(seen) | piece),
            Stmt::require(Expr::Local(seen).is_zero(), Status::Undefined),
        ]);
        steps
    }

    /// Fills in the old and the new value with their statuses, and remembers the new one.
    fn compare_with_latest(&mut self, write: BufferRange) -> Vec<Stmt> {
        let (process, seed, tables) = (self.process, self.seed, self.tables);
        let latest = self.builder.buffer(8 * Watchpoint::LATEST_CELLS as u32);
        let activity = self.builder.buffer(8 * Watchpoint::ACTIVITY_CELLS as u32);
        let (has_latest, find_latest) = self.look_up(tables.latest, process, latest);
        let (_, find_activity) = self.look_up(tables.activity, process, activity);
        let [now, is_unchanged, was_overtaken, is_crowded] = self.builder.locals();
        let cell = |cell: u32| activity.peek(8 * cell, W64);
        let update =
            |cell: u32, fold, value| Update { cell: Expr::Const(cell.into()), fold, value };
        let tally = |updates| Stmt::Accumulate {
            table: tables.activity,
            key: Some(process.buffer),
            updates,
        };
        let value_at = |row: BufferRange, offset| row.part(offset, Watchpoint::MAX_SIZE);
        let copy_old = |from| vec![Stmt::Copy { to: value_at(write, WriteRow::OLD), from }];
        let status = |status: Status| Expr::Const(status.code().into());
        let thread = || Expr::Context(Context::Thread);

        let words = (0..self.watched.size).step_by(8);
        let changes = words
            .map(|at| write.peek(WriteRow::OLD + at, W64) ^ write.peek(WriteRow::NEW + at, W64));
        let changes = changes.fold(Expr::Const(0), |all, word| all | word);
        let follows_other_thread = latest.peek(WRITER, W64).differs_from(thread())
            & (Expr::Local(now) - latest.peek(WRITTEN_AT, W64)).below(LONGEST_TRAP_NS);
        let remember = vec![
            self.read_object(write, WriteRow::NEW),
            is_unchanged.set(changes.is_zero()),
            was_overtaken.set(follows_other_thread & is_unchanged),
            latest.poke(WRITER, W64, thread()),
            latest.poke(WRITTEN_AT, W64, now.into()),
            Stmt::Copy { to: value_at(latest, VALUE), from: value_at(write, WriteRow::NEW) },
            store(tables.latest, process, latest),
        ];
        let unreadable = vec![
            write.poke(WriteRow::NEW_STATUS, W64, status(Status::Fault)),
            Stmt::Delete { table: tables.latest, key: process.buffer, found: None },
        ];

        let trust = || seed.peek(Seed::TRUST, W64);
        let seed_holds = cell(HITS).equals(1)
            & (trust().equals(Trust::Initial as u64)
                | (trust().equals(Trust::Sampled as u64) & Expr::Local(is_unchanged).is_zero()));
        let is_known = (seed_holds | has_latest)
            & cell(HITS).truth()
            & process.peek(0, W64).differs_from(u64::from(UNKNOWN));
        let is_raced = now.below(cell(DISTRUSTED_UNTIL)) | is_crowded | was_overtaken;
        let old_status = is_raced.select(
            status(Status::Inconsistent),
            is_known.select(Expr::Const(0), status(Status::Undefined)),
        );
        let distrust =
            Expr::Local(is_crowded).select(Expr::Local(now) + DISTRUST_NS, Expr::Const(0));

        let mut steps =
            vec![tally([HITS, RUNNING].map(|it| update(it, Fold::Add, Expr::Const(1))).into())];
        steps.extend(find_latest);
        steps.extend([
            Stmt::If {
                condition: has_latest.into(),
                then: copy_old(value_at(latest, VALUE)),
                otherwise: copy_old(value_at(seed, Seed::VALUE)),
            },
            now.set(Expr::Context(Context::Time)),
            is_unchanged.set(1),
            was_overtaken.set(0),
            Stmt::or_else(remember, unreadable),
        ]);
        steps.extend(find_activity);
        steps.extend([
            is_crowded.set(Expr::Const(1).below(cell(RUNNING))),
            tally(vec![
                update(DISTRUSTED_UNTIL, Fold::Max, distrust),
                update(RUNNING, Fold::Add, Expr::Const(1u64.wrapping_neg())),
            ]),
            write.poke(WriteRow::OLD_STATUS, W64, old_status),
        ]);
        steps
    }
}

fn store(table: TableId, key: BufferRange, row: BufferRange) -> Stmt {
    Stmt::Store { table, key: Some(key.buffer), value: row.buffer, stored: None }
}
