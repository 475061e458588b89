//! What a function's first instructions do with its registers and its frame.

use std::ops::Range;

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind};
use probe_common::arch::{Arch, Register};

use super::MachineCode;
use super::shift::{general, writes, written};

type Hardware = iced_x86::Register;

/// The effects of the code up to the first call, jump or return. Offsets count from the CFA.
#[derive(Default)]
pub struct Prologue {
    /// The registers that it reads while they still hold what the caller put there.
    inputs: Vec<Hardware>,
    written: Vec<Hardware>,
    /// The registers that it pushes while they still hold that.
    pushed: Vec<Hardware>,
    /// The registers that point into the frame.
    pointers: Vec<(Hardware, i64)>,
    loaded: Vec<Range<i64>>,
    stored: Vec<Range<i64>>,
    has_unknown_stores: bool,
}

impl Prologue {
    /// `code` starts at the function's entry.
    pub fn of(code: MachineCode<'_>) -> Self {
        let mut prologue = Self { pointers: vec![(Hardware::RSP, -8)], ..Self::default() };
        let mut factory = InstructionInfoFactory::new();
        for instruction in code.instructions() {
            match instruction.flow_control() {
                FlowControl::Next | FlowControl::ConditionalBranch => {
                    prologue.step(&instruction, &mut factory);
                }
                _ => {
                    prologue.has_unknown_stores = true;
                    break;
                }
            }
        }
        prologue
    }

    /// Whether it uses the value that the caller left in an argument register.
    pub fn takes(&self, register: Register) -> bool {
        Arch::X86_64.argument_registers().contains(&register)
            && self.inputs.iter().any(|input| general(*input) == Some(register))
    }

    /// Whether it replaces what the caller left in a register without a look at it.
    pub fn discards(&self, register: Register) -> bool {
        let is_it = |own: &Hardware| general(*own) == Some(register);
        self.written.iter().any(is_it) && !self.inputs.iter().chain(&self.pushed).any(is_it)
    }

    /// Only under Microsoft's convention must a function preserve %rsi and %rdi, but not %rcx.
    /// `saved` gives the registers that the CFI lists, which few functions need to have read.
    pub(crate) fn saves_as_microsoft(&self, saved: impl FnOnce() -> Vec<Register>) -> bool {
        let is_kept = |register: &Register| matches!(register, Register::Si | Register::Di);
        self.pushed.iter().filter_map(|own| general(*own)).any(|it| is_kept(&it)) && {
            let saved = saved();
            saved.iter().any(is_kept) && !saved.contains(&Register::Cx)
        }
    }

    pub fn loads(&self, offset: i64) -> bool {
        self.loaded.iter().any(|range| range.contains(&offset))
    }

    /// False only if it is sure to have left all of these bytes alone.
    pub(crate) fn may_store(&self, bytes: Range<i64>) -> bool {
        self.has_unknown_stores
            || self.stored.iter().any(|range| range.start < bytes.end && bytes.start < range.end)
    }

    fn pointer(&self, register: Hardware, plus: u64) -> Option<i64> {
        let (_, offset) = self.pointers.iter().find(|(own, _)| *own == register)?;
        Some(offset.wrapping_add(plus.cast_signed()))
    }

    fn step(&mut self, instruction: &Instruction, factory: &mut InstructionInfoFactory) {
        let info = factory.info(instruction);
        for memory in info.used_memory() {
            let size = memory.memory_size().size() as i64;
            let start = self.pointer(memory.base(), memory.displacement());
            match start.filter(|_| memory.index() == Hardware::None && size > 0) {
                Some(start) if writes(memory.access()) => {
                    self.stored.push(start..start.saturating_add(size));
                }
                Some(start) => self.loaded.push(start..start.saturating_add(size)),
                None => self.has_unknown_stores |= writes(memory.access()),
            }
        }
        let pointer = self.new_pointer(instruction);
        // Compilers push any register just to align the stack.
        let is_use = instruction.mnemonic() != Mnemonic::Push;
        for used in info.used_registers() {
            let register = used.register().full_register();
            let is_read = matches!(used.access(), OpAccess::Read | OpAccess::ReadWrite);
            if is_read && !self.written.contains(&register) {
                if is_use { &mut self.inputs } else { &mut self.pushed }.push(register);
            }
        }
        for register in written(info) {
            self.written.push(register);
            self.pointers.retain(|(own, _)| *own != register);
        }
        self.pointers.extend(pointer);
    }

    /// The register that the instruction points into the frame, and where.
    fn new_pointer(&self, instruction: &Instruction) -> Option<(Hardware, i64)> {
        let target = instruction.op0_register();
        let (target, source, plus) = match instruction.mnemonic() {
            Mnemonic::Push | Mnemonic::Pop => {
                let step = i64::from(instruction.stack_pointer_increment());
                (Hardware::RSP, Hardware::RSP, step.cast_unsigned())
            }
            _ if instruction.op0_kind() != OpKind::Register => return None,
            Mnemonic::Mov => (target, instruction.op1_register(), 0),
            Mnemonic::Add => (target, target, instruction.try_immediate(1).ok()?),
            Mnemonic::Sub => (target, target, instruction.try_immediate(1).ok()?.wrapping_neg()),
            Mnemonic::Lea if instruction.memory_index() == Hardware::None => {
                (target, instruction.memory_base(), instruction.memory_displacement64())
            }
            _ => return None,
        };
        Some((target, self.pointer(source, plus)?))
    }
}
