//! An instruction as an [`Operation`].

use probe_common::arch::Register;
use probe_common::plan::{Expr, Space, Width};
use rustc_hash::FxHashSet;
use yaxpeax_arm::armv8::a64::{Opcode, Operand};

use super::classes::is_exclusive;
use super::decode::Decoded;
use super::effects::vectors;
use super::{Code, Condition, general, immediate, is_zero, width};
use crate::arch::effects::{Access, Source};
use crate::arch::{self, Address, Flow, Holder, Input, Instruction, Operation};

/// The numbers in the `brk` of the kernel's `WARN` and `BUG`, and in that of a kprobe.
const ASSERTION: u64 = 0x800;
const KPROBE: u64 = 4;

impl Code<'_> {
    pub fn operations(self) -> Vec<Operation> {
        // An address or a wide number takes several instructions, of which the last gets it whole.
        let references = self.sure_references();
        let joins = FxHashSet::from_iter(references.iter().filter_map(|(it, _)| it.jump_target()));
        let mut numbers = [None; Register::COUNT];
        let complete = |(one, (_, named)): (Decoded, &(Instruction, Option<u64>))| {
            let mut operation = one.operation();
            if joins.contains(&one.address) || operation.instruction.is_call() {
                numbers = [None; _];
            }
            let target = general(one.operands[0]);
            let number = one.constant().or_else(|| one.inserted_in(numbers[target? as usize]?));
            let mask = if width(one.operands[0]) == 4 { u32::MAX.into() } else { u64::MAX };
            for (output, _) in &operation.outputs {
                if let Holder::Register(register) = output {
                    numbers[*register as usize] = number.map(|it| it & mask);
                }
            }
            operation.copies = match (operation.copies, named.map(Address::Fixed), number) {
                (Some(Input::Address(_)), Some(whole), _) => Some(Input::Address(whole)),
                (Some(Input::Held(Holder::Memory(_))), Some(whole), _) => {
                    Some(Input::Held(Holder::Memory(whole)))
                }
                (None, _, Some(number)) => Some(one.widened(number)),
                (own, ..) => own,
            };
            operation
        };
        self.instructions().zip(&references).map(complete).collect()
    }
}

impl Decoded {
    fn operation(&self) -> Operation {
        let (effects, moved) = (self.effects(), self.accesses());
        let (mut outputs, mut inputs) = (Vec::new(), Vec::new());
        for (operand, is_read, is_written) in self.roles() {
            let size = if vectors(operand) == 0 { 8 } else { 16 };
            inputs.extend(holder(operand).filter(|_| is_read));
            outputs.extend(holder(operand).filter(|_| is_written).zip(Some(size)));
        }
        for (_, access) in &moved {
            inputs.extend(access.is_read.then(|| self.memory(access)));
            outputs.extend(access.is_written.then(|| (self.memory(access), access.size as u32)));
        }
        let on_stack = self.addressing().filter(|it| it.base == Register::Sp);
        let stack_step = on_stack.and_then(|it| it.step.flatten()).unwrap_or(0);
        if effects.instruction.flow == Flow::Next {
            for register in effects.writes.among(probe_common::arch::Arch::Arm64.register_list()) {
                let is_listed = outputs.contains(&(Holder::Register(register), 8));
                if !is_listed && (register != Register::Sp || stack_step == 0) {
                    outputs.push((Holder::Register(register), 8));
                }
            }
        }
        let (copies, copied_size, only_if) = match (moved.first(), self.selection()) {
            (Some((_, it)), _) if !it.is_written => {
                (Some(Input::Held(self.memory(it))), it.size, None)
            }
            (Some((from, it)), _) => {
                (input(*from).filter(|_| !it.is_read && !is_exclusive(self.word)), it.size, None)
            }
            (_, Some((from, condition))) => {
                (input(from), width(from), Some(arch::Condition::Arm64(condition)))
            }
            _ => self.copied().map_or((None, 0, None), |(input, size)| (Some(input), size, None)),
        };
        let trap = immediate(self.operands[0]).filter(|_| self.opcode == Opcode::BRK);
        Operation {
            instruction: effects.instruction,
            outputs,
            copies,
            copied_size,
            only_if,
            inputs,
            sets_flags: effects.sets_flags,
            reads_flags: effects.reads_flags,
            stack_step,
            target: self.branch_target(),
            is_assertion: trap == Some(ASSERTION),
            is_breakpoint: trap == Some(KPROBE),
        }
    }

    fn memory(&self, access: &Access) -> Holder {
        Holder::Memory(match access.base {
            Some(base) if !access.is_indexed => Address::Based(base, access.offset),
            Some(_) => Address::Other,
            None => self.relative().map_or(Address::Other, Address::Fixed),
        })
    }

    /// What it moves into a register, and how many bytes of that.
    fn copied(&self) -> Option<(Input, u64)> {
        let [target, first, ..] = self.operands;
        match self.source() {
            Some(Source::Copy(register, size)) => {
                Some((Input::Held(Holder::Register(register)), size))
            }
            Some(Source::Sum(base, by)) => Some((Input::Address(Address::Based(base, by)), 8)),
            _ if self.opcode == Opcode::FMOV => {
                input(first).map(|it| (it, width(target).min(width(first))))
            }
            _ => Some((self.widened(self.constant()?), 0)),
        }
    }

    fn widened(&self, number: u64) -> Input {
        let is_narrow = width(self.operands[0]) == 4;
        Input::Constant(if is_narrow { i64::from(number as i32).cast_unsigned() } else { number })
    }

    /// What a `movk` makes of the number that its register had.
    fn inserted_in(&self, before: u64) -> Option<u64> {
        let Operand::ImmShift(part, shift) = self.operands[1] else { return None };
        (self.opcode == Opcode::MOVK)
            .then(|| before & !(0xffff << shift) | u64::from(part) << shift)
    }

    /// The number that it moves into its first operand. A 32-bit one may have any upper bits.
    pub fn constant(&self) -> Option<u64> {
        let [_, first, second, _] = self.operands;
        match self.opcode {
            Opcode::MOVZ => immediate(first),
            Opcode::MOVN => immediate(first).map(|number| !number),
            Opcode::MOVI => immediate(first).filter(|number| *number == 0),
            Opcode::ORR if is_zero(first) => immediate(second),
            _ => None,
        }
    }

    /// For a `csel` that keeps its target in one case: what it copies in the other, and when.
    fn selection(&self) -> Option<(Operand, Condition)> {
        let [target, first, second, Operand::ConditionCode(code)] = self.operands else {
            return None;
        };
        match self.opcode {
            Opcode::CSEL if second == target => Some((first, Condition::Flags(code))),
            Opcode::CSEL if first == target => Some((second, Condition::Flags(code ^ 1))),
            _ => None,
        }
    }

    /// Where an indirect call or jump is about to lead.
    fn branch_target(&self) -> Option<Expr> {
        match self.summary().flow {
            Flow::Call(None) | Flow::IndirectJump => general(self.operands[0]).map(Expr::Register),
            Flow::JumpThroughSlot(slot) => {
                let address = Expr::Register(Register::Pc).plus(slot.wrapping_sub(self.address));
                Some(Expr::load(Space::User, Width::W64, address))
            }
            _ => None,
        }
    }
}

fn holder(operand: Operand) -> Option<Holder> {
    let vector =
        || Some(vectors(operand)).filter(|bits| *bits != 0).map(|bits| bits.trailing_zeros() as u8);
    general(operand).map(Holder::Register).or_else(|| vector().map(Holder::Vector))
}

fn input(operand: Operand) -> Option<Input> {
    if is_zero(operand) { Some(Input::Constant(0)) } else { holder(operand).map(Input::Held) }
}
