//! Which registers and slots hold an address in a function's own frame. Compilers reach a large
//! frame through such registers, since an instruction has room for only a short offset.
//!
//! This is one pass in the order of the code, so where paths join it knows only one of them.

use probe_common::arch::{Arch, Register};
use rustc_hash::FxHashMap;

use super::Flow;
use super::effects::{Access, Effects, Source};

/// A place in the frame: an offset from the CFA or, where that can't be told, from a register.
pub type StackSlot = (Option<Register>, i64);

/// For the address of an instruction, the register that the CFI counts the CFA from, and the distance.
pub type CfaRule<'a> = &'a dyn Fn(u64) -> Option<(Register, i64)>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Keeper {
    Register(Register),
    Slot(StackSlot),
}

pub struct FrameAddresses {
    arch: Arch,
    /// Each value that a keeper gets, with the first instruction that sees it.
    changes: FxHashMap<Keeper, Vec<(u64, Option<StackSlot>)>>,
    /// For the target of each jump so far, the address of that jump.
    jumps: FxHashMap<u64, u64>,
    last_branch: u64,
}

impl FrameAddresses {
    pub(super) fn starting_at(arch: Arch, start: u64, cfa: CfaRule<'_>) -> Self {
        let (changes, jumps) = Default::default();
        let mut own = Self { arch, changes, jumps, last_branch: start };
        if let Some((register, distance)) = cfa(start) {
            own.set(Keeper::Register(register), start, Some((None, distance.wrapping_neg())));
        }
        own
    }

    /// The place that a register and an offset lead to before the instruction at `address`.
    pub fn slot(
        &self,
        (base, offset): (Register, i64),
        address: u64,
        cfa: CfaRule<'_>,
    ) -> Option<StackSlot> {
        let is_anchor = base == self.arch.stack_pointer() || base == self.arch.frame_pointer();
        let start = match cfa(address) {
            Some((register, distance)) if register == base => Some((None, distance.wrapping_neg())),
            _ => self.held(Keeper::Register(base), address),
        };
        Some(offset_by(start.or(is_anchor.then_some((Some(base), 0)))?, offset))
    }

    /// The same for an address that has been spilled to a slot.
    pub fn via_spilled(&self, spilled: StackSlot, offset: i64, address: u64) -> Option<StackSlot> {
        Some(offset_by(self.held(Keeper::Slot(spilled), address)?, offset))
    }

    pub(super) fn accessed(
        &self,
        it: &Access,
        address: u64,
        cfa: CfaRule<'_>,
    ) -> Option<StackSlot> {
        self.slot((it.base.filter(|_| !it.is_indexed)?, it.offset), address, cfa)
    }

    /// Takes in the next instruction.
    pub(super) fn step(&mut self, one: &Effects, cfa: CfaRule<'_>) {
        let (here, next) = (one.instruction.address, one.instruction.end());
        let stack_pointer = self.arch.stack_pointer();
        let value = |target: Register, source: &Source| match *source {
            // The CFI may tell of a prologue's steps only at its end.
            Source::Sum(base, by) if (target, base) == (stack_pointer, stack_pointer) => {
                Some(offset_by(self.held(Keeper::Register(base), here)?, by))
            }
            Source::Sum(base, by) => self.slot((base, by), here, cfa),
            Source::Copy(base, 8) => self.slot((base, 0), here, cfa),
            Source::Load(it) if it.size == 8 => {
                self.via_spilled(self.accessed(&it, here, cfa)?, 0, here)
            }
            _ => None,
        };
        // The address of an over-aligned variable is rounded. All its uses are then off alike.
        let rounded = |target: Register| {
            let mut operands = one.operands.among(self.arch.register_list());
            let only = operands.next().filter(|_| operands.next().is_none())?;
            (target != stack_pointer && one.accesses.is_empty() && !one.adds_index).then_some(())?;
            self.held(Keeper::Register(only), here)
        };
        let mut changes = Vec::new();
        for register in one.writes.among(self.arch.register_list()) {
            let known = one.known.iter().find(|(own, _)| *own == register);
            let new = known.map_or_else(|| rounded(register), |it| value(register, &it.1));
            changes.push((Keeper::Register(register), new));
        }
        for store in one.accesses.iter().filter(|it| it.is_written) {
            let stored = store.stored.filter(|_| store.size == 8);
            let stored = stored.and_then(|register| self.slot((register, 0), here, cfa));
            changes.extend(self.accessed(store, here, cfa).map(|it| (Keeper::Slot(it), stored)));
        }
        if one.instruction.is_call() {
            // The callee pops what the call has pushed.
            changes.clear();
            // gcc keeps addresses in the other scratch registers across a callee that it knows.
            let lost = self.arch.argument_registers().iter().copied();
            let lost = lost.chain([self.arch.result_register()]);
            changes.extend(lost.map(|register| (Keeper::Register(register), None)));
        }
        self.jumps.extend(one.instruction.jump_target().map(|target| (target, here)));
        if one.instruction.is_conditional() {
            self.last_branch = here;
        }
        if !one.instruction.falls_through() {
            // The next instruction is reached by a jump, so an epilogue before it has not run.
            let is_past_epilogue = cfa(here) != cfa(next) || one.instruction.flow == Flow::Return;
            let nearest = if is_past_epilogue { self.last_branch } else { here };
            let from = self.jumps.get(&next).copied().unwrap_or(nearest);
            let registers = self.arch.registers().map(Keeper::Register);
            changes = registers.map(|keeper| (keeper, self.held(keeper, from))).collect();
        }
        changes.into_iter().for_each(|(keeper, value)| self.set(keeper, next, value));
    }

    fn held(&self, keeper: Keeper, address: u64) -> Option<StackSlot> {
        let changes = self.changes.get(&keeper)?;
        changes[..changes.partition_point(|(from, _)| *from <= address)].last()?.1
    }

    fn set(&mut self, keeper: Keeper, from: u64, value: Option<StackSlot>) {
        if self.held(keeper, from) != value {
            self.changes.entry(keeper).or_default().push((from, value));
        }
    }
}

fn offset_by((base, start): StackSlot, offset: i64) -> StackSlot {
    (base, start.wrapping_add(offset))
}
