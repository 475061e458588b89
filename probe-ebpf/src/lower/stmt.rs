//! Statements, and the flow between them.

use probe_common::Status;
use probe_common::plan::{BufferId, Counter, Expr, LocalId, Node, Stmt, Width};

use super::{Catch, Lowering};
use crate::asm::Reg::{R0, R1, R2, R3, R4};
use crate::asm::{Cond, Helper, Insn, Reg};
use crate::maps::{Books, MapId};

/// User space polls the ring buffers: a wake-up for each record would triple a hit's cost.
pub(super) const NO_WAKE_UP: i32 = 1;

impl Lowering<'_> {
    /// Claims a scratch slot as late as it can, so that a hit which a filter rejects needs none.
    pub(super) fn block(&mut self, body: &[Stmt]) {
        let had_scratch = self.has_scratch;
        let may_claim = !had_scratch && self.frame.scratch_size > 0;
        let needy: Vec<bool> =
            body.iter().map(|stmt| may_claim && self.needs_scratch(Node::Stmt(stmt))).collect();
        let last_needy = needy.iter().rposition(|needs| *needs);
        for (place, stmt) in body.iter().enumerate() {
            let claims_within = Some(place) == last_needy && self.can_claim_within(stmt);
            if needy[place] && !self.has_scratch && !claims_within {
                self.claim_scratch();
            }
            self.statement(stmt);
        }
        self.has_scratch = had_scratch;
    }

    /// Whether the node, or any within it, needs a scratch slot.
    fn needs_scratch(&self, node: Node<'_>) -> bool {
        node.any(|node| self.node_needs_scratch(node))
    }

    fn node_needs_scratch(&self, node: Node<'_>) -> bool {
        self.frame.needs_scratch(node) || matches!(node, Node::Stmt(stmt) if self.is_callback(stmt))
    }

    /// Whether only the statement's blocks need a scratch slot.
    fn can_claim_within(&self, stmt: &Stmt) -> bool {
        match stmt {
            Stmt::If { condition, .. } => !self.needs_scratch(Node::Expr(condition)),
            Stmt::Try { .. } => !self.node_needs_scratch(Node::Stmt(stmt)),
            _ => false,
        }
    }

    fn statement(&mut self, stmt: &Stmt) {
        match stmt {
            Stmt::Set(local, value) => {
                self.value(R0, value);
                self.set(*local, R0);
            }
            Stmt::Check(value) => self.value(R0, value),
            Stmt::Poke(place, width, value) => self.poke(place, *width, value),
            Stmt::Clear(buffer) => self.zero(self.frame.buffer(*buffer), self.frame.size(*buffer)),
            Stmt::Fill(to, bytes) => self.fill(*to, bytes),
            Stmt::Copy { to, from } => self.copy(self.span(*to), self.span(*from), to.len),
            Stmt::Paste { to, from } => self.paste(to, *from),
            Stmt::Read { to, space, address, length } => {
                self.read(*to, *space, address, length.as_ref());
            }
            Stmt::ReadString { to, space, address, length } => {
                self.read_string(*to, *space, address, *length);
            }
            Stmt::Comm(to) => self.comm(self.span(*to)),
            Stmt::Stack { to, side, length } => self.stack(*to, *side, *length),
            Stmt::UserState { to, top, length } => self.user_state(*to, top, *length),
            Stmt::If { condition, then, otherwise } => self.choose(condition, then, otherwise),
            Stmt::Loop { counter, count, limit, body, .. } if self.is_callback(stmt) => {
                self.long_loop(*counter, count, *limit, body);
            }
            Stmt::Loop { counter, count, limit, body, .. } => {
                self.short_loop(*counter, count, *limit, body);
            }
            Stmt::ForEach { table, key, value, body } => self.for_each(*table, *key, *value, body),
            Stmt::Continue => self.asm.jump(self.loops.last().map_or(self.done, |to| to.0)),
            Stmt::Break => self.asm.jump(self.loops.last().map_or(self.done, |to| to.1)),
            Stmt::Return => self.asm.jump(self.done),
            Stmt::Try { what, body, status, absent } => self.attempt(what, body, *status, absent),
            Stmt::Count(counter) => self.count(*counter),
            Stmt::Uncount(counter) => self.add_to_books(Books::counter(*counter), -1),
            Stmt::Emit { record, length } => self.emit(*record, length.as_ref(), Counter::Lost),
            Stmt::EmitStacks { record, length } => {
                self.emit(*record, length.as_ref(), Counter::LostStacks)
            }
            Stmt::Lookup { table, key, value, found } => self.lookup(*table, *key, *value, *found),
            Stmt::Store { table, key, value, stored } => {
                self.store_row(*table, *key, *value, *stored)
            }
            Stmt::Delete { table, key, found } => self.delete(*table, *key, *found),
            Stmt::Accumulate { table, key, updates } => self.accumulate(*table, *key, updates),
            Stmt::Tally(table, tally) => self.tally(*table, *tally),
            Stmt::Signal { number, to_thread } => {
                self.value(R0, number);
                self.asm.mov(R1, R0);
                self.asm.call(if *to_thread {
                    Helper::SendSignalThread
                } else {
                    Helper::SendSignal
                });
                self.fail_if(Cond::Ne, R0, 0, Status::Unsupported);
            }
        }
    }

    pub(super) fn set(&mut self, local: LocalId, from: Reg) {
        self.store(Width::W64, self.frame.local(local), from);
    }

    pub(super) fn set_constant(&mut self, local: LocalId, value: i32) {
        self.asm.mov(R1, value);
        self.set(local, R1);
    }

    fn choose(&mut self, condition: &Expr, then: &[Stmt], otherwise: &[Stmt]) {
        let (other, end) = (self.asm.label(), self.asm.label());
        self.jump_if(R0, condition, false, other);
        self.block(then);
        self.asm.jump(end);
        self.asm.bind(other);
        self.block(otherwise);
        self.asm.bind(end);
    }

    fn attempt(&mut self, what: &str, body: &[Stmt], status: Option<LocalId>, absent: &[Stmt]) {
        let (label, end) = (self.asm.label(), self.asm.label());
        let logs = self.logs_as.is_some() && !what.is_empty();
        if !what.is_empty() {
            self.asm.note(what);
        }
        self.catches.push(Catch {
            label,
            tells_status: logs || status.is_some(),
            paths: Default::default(),
        });
        self.block(body);
        self.asm.jump(end);
        for (reason, path) in self.catches.pop().into_iter().flat_map(|catch| catch.paths) {
            self.asm.bind(path);
            self.asm.note(reason.name());
            if logs {
                self.log(&format!("{reason}: {what}"));
            }
            if let Some(status) = status {
                self.set_constant(status, reason.code().into());
            }
            self.asm.jump(label);
        }
        self.asm.bind(label);
        self.block(absent);
        self.asm.bind(end);
    }

    fn emit(&mut self, record: BufferId, length: Option<&Expr>, if_lost: Counter) {
        let (size, lost, end) = (self.frame.size(record), self.asm.label(), self.asm.label());
        self.asm.note("send the record");
        if let Some(length) = length {
            self.value(R0, length);
            self.asm.mov(R3, R0);
            self.clamp(R3, size.cast_signed());
        } else {
            self.asm.constant(R3, size.into());
        }
        self.asm.push(Insn::Map(R1, MapId::Records));
        self.input(R2, self.frame.buffer(record), size);
        self.asm.mov(R4, NO_WAKE_UP);
        self.asm.call(Helper::RingbufOutput);
        self.asm.branch(Cond::Ne, R0, 0, lost);
        self.count(Counter::Sent);
        self.asm.jump(end);
        self.asm.bind(lost);
        self.count(if_lost);
        self.asm.bind(end);
    }
}
