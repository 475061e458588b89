//! An instruction as its [`Effects`].

use iced_x86::{
    Instruction, InstructionInfo, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
    Register as Operand, RflagsBits,
};
use probe_common::arch::Register;

use super::decode::summarize;
use super::{Code, general, writes, written};
use crate::arch::effects::{Access, Effects, RegisterSet, Source};

impl<'a> Code<'a> {
    pub fn effects(self) -> Box<dyn Iterator<Item = Effects> + 'a> {
        let mut factory = InstructionInfoFactory::new();
        Box::new(self.instructions().map(move |one| effects_of(&one, factory.info(&one))))
    }
}

fn effects_of(one: &Instruction, info: &InstructionInfo) -> Effects {
    use OpAccess::{Read, ReadCondWrite, ReadWrite, Write};
    let used = |is_wanted: fn(OpAccess) -> bool| {
        info.used_registers()
            .iter()
            .filter(move |it| is_wanted(it.access()))
            .map(|it| it.register())
    };
    let vectors = |all: &mut dyn Iterator<Item = Operand>| {
        all.filter(|it| it.is_vector_register()).fold(0, |bits, it| bits | 1 << it.number())
    };
    let is_push = one.mnemonic() == Mnemonic::Push;
    let reads = used(|it| matches!(it, Read | ReadWrite | ReadCondWrite));
    let operands = (0..one.op_count()).filter(|at| info.op_access(*at) != Write);
    let summed = (one.mnemonic() == Mnemonic::Lea).then(|| one.memory_base());
    let target = general(one.op0_register()).filter(|_| writes(info.op0_access()));
    let accesses = accesses_of(one, info);
    let mut known = Vec::from_iter(target.zip(source_of(one, &accesses)));
    if is_push || one.mnemonic() == Mnemonic::Pop {
        known.push((Register::Sp, Source::Sum(Register::Sp, one.stack_pointer_increment().into())));
    }
    Effects {
        reads: reads.filter(|_| !ignores_operands(one)).filter_map(general).collect(),
        may_read: used(|it| it != Write).filter_map(general).collect(),
        operands: operands
            .map(|at| one.op_register(at))
            .chain(summed)
            .filter_map(general)
            .collect(),
        writes: written(info).filter_map(general).collect(),
        vectors_read: vectors(&mut used(|it| it != Write)),
        vectors_written: vectors(&mut written(info)),
        accesses,
        known,
        address_taken: address_taken(one),
        adds_index: one.memory_index() != Operand::None,
        computed: target
            .filter(|_| !matches!(one.mnemonic(), Mnemonic::Pop | Mnemonic::Xadd | Mnemonic::Xchg)),
        saved: RegisterSet::from_iter(general(one.op0_register()).filter(|_| is_push)),
        is_push,
        is_system_call: one.mnemonic() == Mnemonic::Syscall,
        sets_flags: one.rflags_modified() != 0,
        replaces_flags: one.rflags_modified() & RflagsBits::CF != 0,
        reads_flags: one.rflags_read() != 0,
        instruction: summarize(one),
    }
}

/// Compilers push any register just to align the stack, and the others here set one to all ones.
fn ignores_operands(one: &Instruction) -> bool {
    match one.mnemonic() {
        Mnemonic::Push | Mnemonic::Nop => true,
        Mnemonic::Sbb => one.op0_register() == one.op1_register(),
        Mnemonic::Or => one.try_immediate(1).is_ok_and(|value| value as i32 == -1),
        _ => false,
    }
}

fn is_move(one: &Instruction) -> bool {
    use Operand::{AH, BH, CH, DH};
    let is_high_byte = |register| [AH, BH, CH, DH].contains(&register);
    matches!(one.mnemonic(), Mnemonic::Mov | Mnemonic::Movsx | Mnemonic::Movsxd | Mnemonic::Movzx)
        && !is_high_byte(one.op0_register())
        && !is_high_byte(one.op1_register())
}

fn accesses_of(one: &Instruction, info: &InstructionInfo) -> Vec<Access> {
    let access = |memory: &iced_x86::UsedMemory| Access {
        base: general(memory.base()),
        offset: memory.displacement().cast_signed(),
        is_indexed: memory.index() != Operand::None,
        size: memory.memory_size().size() as u64,
        is_read: memory.access() != OpAccess::Write,
        is_written: writes(memory.access()),
        stored: general(one.op1_register()).filter(|_| is_move(one)),
        is_repeated: one.has_rep_prefix(),
    };
    info.used_memory().iter().map(access).collect()
}

/// What an instruction leaves in its first operand.
fn source_of(one: &Instruction, accesses: &[Access]) -> Option<Source> {
    let moved = |base, by: u64| {
        one.op0_register().is_gpr64().then_some(Source::Sum(general(base)?, by.cast_signed()))
    };
    match one.mnemonic() {
        Mnemonic::Lea if one.memory_index() == Operand::None => {
            moved(one.memory_base(), one.memory_displacement64())
        }
        Mnemonic::Add => moved(one.op0_register(), one.try_immediate(1).ok()?),
        Mnemonic::Sub => moved(one.op0_register(), one.try_immediate(1).ok()?.wrapping_neg()),
        _ if !is_move(one) => None,
        _ if one.op1_kind() == OpKind::Memory => accesses.first().copied().map(Source::Load),
        _ => Some(Source::Copy(general(one.op1_register())?, one.op1_register().size() as u64)),
    }
}

fn address_taken(one: &Instruction) -> Option<(Register, i64)> {
    match one.mnemonic() {
        Mnemonic::Lea => {
            Some((general(one.memory_base())?, one.memory_displacement64().cast_signed()))
        }
        Mnemonic::Mov
            if one.op1_register() == Operand::RSP && one.op0_register() != Operand::RBP =>
        {
            Some((Register::Sp, 0))
        }
        _ => None,
    }
}
