//! Finds the registers and memory that a handler may read, by abstract interpretation. tracefs must
//! fetch them at the hit, since the handler runs later, in user space.

use std::collections::{BTreeMap, BTreeSet};

use probe_common::arch::Register;
use probe_common::plan::{
    BufferId, BufferRange, Context, Counter, Expr, LocalId, Place, Plan, Side, Site, Space, Stmt,
    Width,
};

use super::address::{Address, Base, Guess};

/// How often a loop's body is looked at, and so how far a list can be followed.
const LOOP_ROUNDS: usize = 8;
/// How many entries of a container are fetched, and how many of one within another.
const ENTRIES_BY_DEPTH: [usize; 2] = [8, 2];

/// Everything that the handlers of one probe may read at a hit.
#[derive(Debug, Default)]
pub(super) struct Needs<'a> {
    /// In the order of the handlers, so a filter's come first.
    pub(super) uses: Vec<(Purpose<'a>, Use)>,
    /// The user's expression for each register or address whose value is recorded unchanged.
    pub(super) register_names: BTreeMap<Register, &'a str>,
    pub(super) memory_names: BTreeMap<Address, &'a str>,
    /// Each value that the user named, with its site's owner.
    pub(super) values: BTreeSet<(u32, &'a str)>,
    pub(super) comm: bool,
    pub(super) stacks: BTreeSet<Side>,
    /// How many bytes of registers and user stack to copy.
    pub(super) user_state: u32,
}

/// What something is needed for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Purpose<'a> {
    pub(super) owner: u32,
    /// The user's text; it may be empty.
    pub(super) what: &'a str,
    pub(super) is_filter: bool,
    /// It has a status of its own within a larger value, as a struct's string has.
    pub(super) is_part: bool,
    /// It is for the entry of a container with this number, counted from 1; otherwise 0.
    pub(super) entry: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Use {
    Register(Register),
    Context(Context),
    Memory(Read),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Read {
    pub(super) space: Space,
    pub(super) address: Guess,
    pub(super) len: u32,
    pub(super) is_string: bool,
}

impl<'a> Needs<'a> {
    pub(super) fn add(&mut self, plan: &'a Plan, site: &'a Site) {
        let handler = plan.handler(site.handler);
        let mut survey = Survey {
            needs: self,
            constants: &site.constants,
            purpose: Purpose {
                owner: site.owner,
                what: "",
                is_filter: false,
                is_part: false,
                entry: 0,
            },
            locals: vec![Guess::default(); handler.locals as usize],
            writes: Vec::new(),
            latest: None,
            has_changed: false,
            loop_depth: 0,
            entries: None,
        };
        survey.block(&handler.body);
    }

    pub(super) fn uses_context(&self, context: Context) -> bool {
        self.uses.iter().any(|(_, used)| *used == Use::Context(context))
    }
}

/// What was put in a part of a buffer, as far as it can hold a pointer.
enum Content {
    Value(Guess),
    CopyOf(Guess),
    Unknown,
}

/// One pass over a handler that takes every branch. A local's guess is the union of its assignments.
struct Survey<'n, 'a> {
    needs: &'n mut Needs<'a>,
    constants: &'a [u64],
    purpose: Purpose<'a>,
    locals: Vec<Guess>,
    writes: Vec<(BufferRange, Content)>,
    /// The register or memory that was read last, if nothing has been computed since.
    latest: Option<Use>,
    has_changed: bool,
    loop_depth: usize,
    /// Within an elastic loop, how many of its turns are fetched for.
    entries: Option<usize>,
}

impl<'a> Survey<'_, 'a> {
    fn block(&mut self, body: &'a [Stmt]) {
        body.iter().for_each(|stmt| self.stmt(stmt));
    }

    fn stmt(&mut self, stmt: &'a Stmt) {
        match stmt {
            Stmt::Set(local, value) => {
                let value = self.expr(value);
                self.set(*local, value);
            }
            Stmt::Check(value) => drop(self.expr(value)),
            Stmt::Poke(place, width, value) => {
                let value = self.expr(value);
                self.name_latest();
                if let Some(range) = self.place(place, *width) {
                    self.writes.push((range, Content::Value(value)));
                }
            }
            Stmt::Read { to, space, address, length } => {
                let address = self.expr(address);
                let most = length.as_ref().and_then(|length| self.expr(length).greatest());
                let len = most.unwrap_or(u64::MAX).min(to.len.into()) as u32;
                self.writes.push((*to, self.copy_of(*space, &address)));
                self.read(Read { space: *space, address, len, is_string: false });
                self.name_latest();
            }
            Stmt::ReadString { to, space, address, length } => {
                let (address, len) = (self.expr(address), to.len.saturating_sub(1));
                self.read(Read { space: *space, address, len, is_string: true });
                self.name_latest();
                self.forget(*length);
            }
            Stmt::Copy { to, .. } => self.writes.push((*to, Content::Unknown)),
            Stmt::Paste { to, .. } => to.index.iter().for_each(|index| drop(self.expr(index))),
            Stmt::Comm(_) => self.needs.comm = true,
            Stmt::Stack { side, length, .. } => {
                self.needs.stacks.insert(*side);
                self.forget(Some(*length));
            }
            Stmt::UserState { to, length, .. } => {
                self.needs.user_state = self.needs.user_state.max(to.len);
                self.forget(Some(*length));
            }
            Stmt::If { condition, then, otherwise } => {
                self.expr(condition);
                self.block(then);
                self.block(otherwise);
            }
            Stmt::Loop { counter, is_elastic: true, body, .. } => {
                let entries = ENTRIES_BY_DEPTH[usize::from(self.entries.is_some())];
                let outer = self.entries.replace(entries);
                self.set(*counter, Guess::below(entries as u64));
                self.repeat(body, entries);
                self.entries = outer;
            }
            Stmt::Loop { counter, count, limit, body, .. } => {
                let turns = self.expr(count).greatest().unwrap_or(u64::MAX).min((*limit).into());
                self.set(*counter, Guess::below(turns));
                self.repeat(body, turns as usize);
            }
            Stmt::ForEach { key, value, body, .. } => {
                self.overwrite(*key);
                self.overwrite(*value);
                self.block(body);
            }
            Stmt::Try { what, status, absent, .. } if what == Stmt::OPTIONAL => {
                self.forget(*status);
                self.block(absent);
            }
            Stmt::Try { what, body, status, absent } => {
                let outer = self.purpose;
                if !what.is_empty() {
                    self.purpose.what = what;
                    self.purpose.is_part = !outer.what.is_empty();
                    self.needs.values.insert((outer.owner, what));
                }
                self.purpose.is_filter |= absent.contains(&Stmt::Count(Counter::Undecided));
                self.latest = None;
                self.block(body);
                self.purpose = outer;
                self.forget(*status);
                self.block(absent);
            }
            Stmt::Emit { length, .. } | Stmt::EmitStacks { length, .. } => {
                length.iter().for_each(|length| drop(self.expr(length)))
            }
            Stmt::Lookup { value, found, .. } => {
                value.iter().for_each(|value| self.overwrite(*value));
                self.forget(Some(*found));
            }
            Stmt::Store { stored: flag, .. } | Stmt::Delete { found: flag, .. } => {
                self.forget(*flag);
            }
            Stmt::Accumulate { updates, .. } => {
                for update in updates {
                    self.expr(&update.cell);
                    self.expr(&update.value);
                }
            }
            Stmt::Clear(_)
            | Stmt::Fill(..)
            | Stmt::Break
            | Stmt::Continue
            | Stmt::Return
            | Stmt::Count(_)
            | Stmt::Uncount(_)
            | Stmt::Signal { .. }
            | Stmt::Tally(..) => {}
        }
    }

    fn expr(&mut self, expr: &'a Expr) -> Guess {
        match expr {
            Expr::Const(value) => Guess::constant(*value),
            Expr::Absent(_) => Guess::default(),
            Expr::Local(local) => self.locals[local.index()].clone(),
            Expr::SiteConstant(index) => Guess::constant(self.constants[*index as usize]),
            Expr::Anchor(anchor) => Guess::of(Base::Anchor(*anchor)),
            Expr::Register(register) => {
                self.note(Use::Register(*register));
                Guess::of(Base::Register(*register))
            }
            Expr::Context(context) => {
                self.note(Use::Context(*context));
                Guess::unknown()
            }
            Expr::Load { space, width, address } => {
                let address = self.expr(address);
                let is_pointer = *width == Width::W64 && *space != Space::Record;
                let value = if is_pointer { address.word() } else { Guess::unknown() };
                self.read(Read { space: *space, address, len: width.bytes(), is_string: false });
                value
            }
            Expr::Peek(place, width) => {
                let range = self.place(place, *width);
                range.and_then(|range| self.word_in(range)).unwrap_or_else(Guess::unknown)
            }
            Expr::Unary(op, value) => self.expr(value).unary(*op),
            Expr::Binary(op, a, b) => {
                let value = self.expr(a).binary(*op, &self.expr(b));
                self.latest = None;
                value
            }
            Expr::Select { condition, then, otherwise } => {
                self.expr(condition);
                let mut value = self.expr(then);
                value.include(self.expr(otherwise));
                self.latest = None;
                value
            }
            Expr::Block(body, value) => {
                self.block(body);
                self.expr(value)
            }
        }
    }

    fn repeat(&mut self, body: &'a [Stmt], turns: usize) {
        let rounds = if self.loop_depth < 2 { LOOP_ROUNDS } else { 1 };
        let mut any_changed = self.has_changed;
        self.loop_depth += 1;
        for _ in 0..rounds.min(turns) {
            self.has_changed = false;
            self.block(body);
            any_changed |= self.has_changed;
            if !self.has_changed {
                break;
            }
        }
        self.loop_depth -= 1;
        self.has_changed = any_changed;
    }

    fn set(&mut self, local: LocalId, value: Guess) {
        let guess = &mut self.locals[local.index()];
        self.has_changed |= match self.entries {
            // The candidates of a walk through a tree would multiply with each round.
            Some(_) => guess.include_nearest(value, ENTRIES_BY_DEPTH[0] + 1),
            None => guess.include(value),
        };
    }

    fn forget(&mut self, local: Option<LocalId>) {
        local.into_iter().for_each(|local| self.set(local, Guess::unknown()));
    }

    fn overwrite(&mut self, buffer: BufferId) {
        self.writes.push((BufferRange { buffer, offset: 0, len: u32::MAX }, Content::Unknown));
    }

    fn copy_of(&self, space: Space, address: &Guess) -> Content {
        if space == Space::Record { Content::Unknown } else { Content::CopyOf(address.clone()) }
    }

    /// The bytes that a place stands for, if that is known beforehand.
    fn place(&mut self, place: &'a Place, width: Width) -> Option<BufferRange> {
        if let Some(index) = &place.index {
            self.expr(index);
            return None;
        }
        Some(BufferRange { buffer: place.buffer, offset: place.offset, len: width.bytes() })
    }

    fn word_in(&self, range: BufferRange) -> Option<Guess> {
        let (written, content) = self.writes.iter().rfind(|(written, _)| {
            written.buffer == range.buffer
                && range.offset.wrapping_sub(written.offset) < written.len
        })?;
        let distance = range.offset - written.offset;
        match content {
            _ if range.len != 8 || written.len - distance < 8 => None,
            Content::Value(value) => Some(value.clone()),
            Content::CopyOf(start) => Some(start.map(|at| Some(at.plus(distance.into()))).word()),
            Content::Unknown => None,
        }
    }

    fn read(&mut self, read: Read) {
        if read.space == Space::Record || read.len == 0 {
            return;
        }
        if self.entries.is_none() || read.address.candidates.is_empty() {
            return self.note(Use::Memory(read));
        }
        // Each entry is asked for by itself, so that the first ones fit where all would not.
        for (entry, address) in (1..).zip(read.address.nearest_first().take(ENTRIES_BY_DEPTH[0])) {
            let address = [Some(address)].into_iter().collect();
            let outer = std::mem::replace(&mut self.purpose.entry, entry);
            self.note(Use::Memory(Read { address, ..read }));
            self.purpose.entry = outer;
        }
        self.latest = None;
    }

    fn note(&mut self, used: Use) {
        let entry = (self.purpose, used);
        if !self.needs.uses.contains(&entry) {
            self.needs.uses.push(entry.clone());
        }
        self.latest = Some(entry.1);
    }

    fn name_latest(&mut self) {
        let what = self.purpose.what;
        match self.latest.take().filter(|_| !what.is_empty()) {
            Some(Use::Register(register)) => {
                self.needs.register_names.entry(register).or_insert(what);
            }
            Some(Use::Memory(mut read)) => {
                if let Some(address) = read.address.candidates.pop_first() {
                    self.needs.memory_names.entry(address).or_insert(what);
                }
            }
            Some(Use::Context(_)) | None => {}
        }
    }
}
