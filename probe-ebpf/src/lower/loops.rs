//! Loops. A loop is inline if the verifier can afford to walk every iteration. Otherwise its body
//! becomes a callback of `bpf_loop`.

use probe_common::plan::Width::W64;
use probe_common::plan::{BufferId, Expr, LocalId, Stmt, TableId};

use super::{Lowering, RowLookup};
use crate::Error;
use crate::asm::Reg::{R0, R1, R2, R3, R4};
use crate::asm::{Cond, Helper, Insn, Label, Near, Reg};
use crate::frame::{Fixed, Memory, ScratchHeader};
use crate::maps::MapId;

/// The most turns that `bpf_loop` takes.
const MOST_TURNS: u32 = 1 << 23;
/// No more frames than this fit in the stack, even where the kernel rounds them least.
const MOST_FRAMES: u32 = 6;
/// The kernel rounds each function's stack up to this.
const FRAME_ALIGN: u32 = 32;

/// A loop's body as a function.
struct Callback {
    name: Label,
    /// The labels in its caller that the body may jump to. The callback picks one by storing its
    /// position in this list, counted from 1.
    escapes: Vec<Label>,
}

impl Lowering<'_> {
    pub(super) fn short_loop(&mut self, counter: LocalId, count: &Expr, limit: u32, body: &[Stmt]) {
        let (next, end) = (self.asm.label(), self.asm.label());
        self.scoped(|this| {
            let (limit, count) = match count.as_const() {
                Some(count) => (count.min(limit.into()) as u32, None),
                None => {
                    this.value(R0, count);
                    (limit, Some(this.keep(R0)))
                }
            };
            if limit == 0 {
                return;
            }
            this.repeat(limit, |this, turn| {
                this.recall(R0, turn);
                if let Some(count) = count {
                    // The way out comes first, so that the verifier has few branches pending.
                    let within = this.asm.label();
                    this.recall(R1, count);
                    this.asm.branch(Cond::Lt, R0, R1, within);
                    this.asm.jump(end);
                    this.asm.bind(within);
                }
                this.set(counter, R0);
                this.loop_body(body, next, end);
            });
        });
        self.asm.bind(end);
    }

    fn loop_body(&mut self, body: &[Stmt], next: Label, end: Label) {
        self.loops.push((next, end));
        self.block(body);
        self.loops.pop();
        self.asm.bind(next);
    }

    pub(super) fn long_loop(&mut self, counter: LocalId, count: &Expr, limit: u32, body: &[Stmt]) {
        let end = self.asm.label();
        let callback = self.callback(R2, body, end, |this| {
            this.asm.push(Insn::Low32(R1));
            this.set(counter, R1);
        });
        self.value(R0, count);
        // Some kernels fail on a call whose callback they know never to run.
        self.asm.branch(Cond::Eq, R0, 0, end);
        self.asm.mov(R1, R0);
        self.clamp(R1, limit.min(MOST_TURNS).cast_signed());
        self.call_back(Helper::Loop, &callback);
        self.asm.bind(end);
    }

    pub(super) fn for_each(&mut self, id: TableId, key: BufferId, value: BufferId, body: &[Stmt]) {
        if !self.shared.target.features.for_each {
            return self.give_up(Error::NoForEach);
        }
        let table = self.shared.plan.table(id);
        let end = self.asm.label();
        let callback = self.callback(R4, body, end, |this| {
            let at_r0 = Memory { base: R0, offset: 0 };
            this.scoped(|this| {
                let row = this.keep(R3);
                this.asm.mov(R0, R2);
                this.copy(this.frame.buffer(key), at_r0, table.key_size);
                this.recall(R0, row);
            });
            this.copy(this.frame.buffer(value), at_r0, table.value_size());
        });
        // The verifier wants each call to name one map.
        if table.rotates {
            let first = self.asm.label();
            self.generation(R1, id);
            self.asm.branch(Cond::Eq, R1, 0, first);
            self.asm.push(Insn::Map(R1, MapId::Table(id, 1)));
            self.call_back(Helper::ForEachMapElem, &callback);
            self.asm.jump(end);
            self.asm.bind(first);
        }
        self.asm.push(Insn::Map(R1, MapId::Table(id, 0)));
        self.call_back(Helper::ForEachMapElem, &callback);
        self.asm.bind(end);
    }

    /// Writes a function that takes over its caller's state, which it finds by the register
    /// `caller`. Locals and buffers are in scratch memory, so both functions see them.
    fn callback(
        &mut self,
        caller: Reg,
        body: &[Stmt],
        end: Label,
        start: impl FnOnce(&mut Self),
    ) -> Callback {
        let outer = (self.temporaries, self.stack_above);
        self.stack_above += (self.frame.stack_size + 8 * outer.0).next_multiple_of(FRAME_ALIGN);
        self.temporaries = 0;
        self.callbacks += 1;
        if self.callbacks >= MOST_FRAMES {
            self.give_up(Error::LoopsTooDeep);
        }
        self.asm.begin_callback();
        let inherited = |slot: Near| Near(caller, slot.1 + Fixed::SIZE as i16);
        for (reg, slot) in Fixed::SAVED {
            self.asm.load(W64, reg, inherited(slot));
        }
        let has_row = self.routine.row != RowLookup::None;
        let slots = [
            (Fixed::IDS, self.has_ids),
            (Fixed::GENERATION, self.has_generation),
            (Fixed::ROW, has_row),
        ];
        for (slot, _) in slots.into_iter().filter(|(_, is_filled)| *is_filled) {
            self.asm.load(W64, R0, inherited(slot));
            self.asm.store(W64, slot, R0);
        }
        start(self);
        let next = self.asm.label();
        self.loop_body(body, next, end);
        self.asm.exit(0);
        let escapes = self.asm.divert_escapes();
        for (number, path) in (1..).zip(escapes.values()) {
            self.asm.bind(*path);
            self.asm.store(W64, ScratchHeader::ESCAPE, number);
            self.asm.exit(1);
        }
        (self.temporaries, self.stack_above) = outer;
        self.callbacks -= 1;
        let escapes = escapes.into_keys().collect();
        Callback { name: self.asm.end_callback(), escapes }
    }

    /// Calls a looping helper whose first argument is in `r1`, then goes where the callback asks.
    fn call_back(&mut self, helper: Helper, callback: &Callback) {
        for (reg, slot) in Fixed::SAVED {
            self.asm.store(W64, slot, reg);
        }
        self.asm.store(W64, ScratchHeader::ESCAPE, 0);
        self.asm.push(Insn::Function(R2, callback.name));
        self.address(R3, Near(Reg::R10, -(Fixed::SIZE as i16)));
        self.asm.mov(R4, 0);
        self.asm.call(helper);
        self.asm.load(W64, R0, ScratchHeader::ESCAPE);
        // Clear the choice, so that an outer loop does not act on it too.
        self.asm.store(W64, ScratchHeader::ESCAPE, 0);
        for (number, target) in (1..).zip(&callback.escapes) {
            self.asm.branch(Cond::Eq, R0, number, *target);
        }
    }
}
