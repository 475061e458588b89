//! An instruction as an [`Operation`].

use iced_x86::{InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register as Operand};
use probe_common::arch::Register;

use super::decode::summarize;
use super::shift::branch_target;
use super::{Condition, general, writes, written};
use crate::arch::{Address, Flow, Holder, Input, Operation};

type Decoded = iced_x86::Instruction;

impl super::Code<'_> {
    pub fn operations(self) -> Vec<Operation> {
        let mut factory = InstructionInfoFactory::new();
        self.instructions().map(|one| Operation::of_x86(&one, &mut factory)).collect()
    }
}

impl Operation {
    fn of_x86(one: &Decoded, factory: &mut InstructionInfoFactory) -> Self {
        let (instruction, info) = (summarize(one), factory.info(one));
        let is_push_or_pop = matches!(one.mnemonic(), Mnemonic::Push | Mnemonic::Pop);
        let stack_step = if is_push_or_pop { one.stack_pointer_increment().into() } else { 0 };
        let (mut outputs, mut inputs) = (Vec::new(), Vec::new());
        for operand in 0..one.op_count() {
            let (Some(holder), access) = (holder(one, operand), info.op_access(operand)) else {
                continue;
            };
            outputs.extend(writes(access).then(|| (holder, size(one, operand))));
            if !matches!(access, OpAccess::Write | OpAccess::NoMemAccess | OpAccess::None) {
                inputs.push(holder);
            }
        }
        if one.mnemonic() == Mnemonic::Push {
            outputs.push((Holder::Memory(Address::Based(Register::Sp, stack_step)), 8));
        } else if !is_push_or_pop && instruction.flow == Flow::Next {
            for register in written(info).filter_map(general) {
                if outputs.iter().all(|(known, _)| *known != Holder::Register(register)) {
                    outputs.push((Holder::Register(register), 8));
                }
            }
        }
        // The kernel leaves its result there, which the decoder doesn't know.
        if one.mnemonic() == Mnemonic::Syscall {
            outputs.insert(0, (Holder::Register(Register::Ax), 8));
        }
        if one.mnemonic() == Mnemonic::Lea {
            let parts = [one.memory_base(), one.memory_index()];
            inputs.extend(parts.into_iter().filter_map(general).map(Holder::Register));
        }
        let is_indirect = matches!(
            instruction.flow,
            Flow::Call(None) | Flow::IndirectJump | Flow::JumpThroughSlot(_)
        );
        Self {
            instruction,
            outputs,
            copies: copied_by(one),
            copied_size: match one.op1_kind() {
                OpKind::Memory => one.memory_size().size() as u64,
                _ => one.op1_register().size() as u64,
            },
            only_if: is_conditional_move(one).then(|| Condition::of(one)),
            inputs,
            sets_flags: one.rflags_modified() != 0,
            reads_flags: one.rflags_read() != 0,
            stack_step,
            target: is_indirect.then(|| branch_target(one)),
            is_breakpoint: one.mnemonic() == Mnemonic::Int3,
            is_assertion: one.mnemonic() == Mnemonic::Ud2,
        }
    }
}

fn is_conditional_move(one: &Decoded) -> bool {
    one.cpuid_features().contains(&iced_x86::CpuidFeature::CMOV)
}

fn holder(one: &Decoded, operand: u32) -> Option<Holder> {
    match (one.op_kind(operand), one.op_register(operand)) {
        (OpKind::Memory, _) => Some(Holder::Memory(address(one))),
        (OpKind::Register, register) if register.is_vector_register() => {
            Some(Holder::Vector(register.number() as u8))
        }
        (OpKind::Register, register) => general(register).map(Holder::Register),
        _ => None,
    }
}

fn size(one: &Decoded, operand: u32) -> u32 {
    match one.op_kind(operand) {
        OpKind::Memory => one.memory_size().size() as u32,
        _ => one.op_register(operand).size().max(8) as u32,
    }
}

fn address(one: &Decoded) -> Address {
    let has_segment = matches!(one.segment_prefix(), Operand::FS | Operand::GS);
    let displacement = one.memory_displacement64();
    match general(one.memory_base()) {
        _ if has_segment || one.memory_index() != Operand::None => Address::Other,
        Some(base) if one.memory_base().is_gpr64() => {
            Address::Based(base, displacement.cast_signed())
        }
        Some(_) => Address::Other,
        None => Address::Fixed(displacement),
    }
}

fn copied_by(one: &Decoded) -> Option<Input> {
    use Mnemonic::{
        Add, And, Cdqe, Dec, Inc, Lea, Mov, Movaps, Movd, Movdqa, Movdqu, Movq, Movsx, Movsxd,
        Movups, Movzx, Or, Pop, Push, Pxor, Sub, Vmovaps, Vmovdqa, Vmovdqu, Vmovups, Xor, Xorps,
    };
    let immediate = |operand| {
        let value = one.try_immediate(operand).ok()?;
        let is_narrow = one.op_kind(operand) == OpKind::Immediate32;
        Some(if is_narrow { i64::from(value as i32).cast_unsigned() } else { value })
    };
    let input =
        |operand| holder(one, operand).map(Input::Held).or(immediate(operand).map(Input::Constant));
    let moved = |by: u64| {
        let base = general(one.op0_register()).filter(|_| one.op0_register().is_gpr64())?;
        Some(Input::Address(Address::Based(base, by.cast_signed())))
    };
    let has_one_register =
        one.op1_kind() == OpKind::Register && one.op0_register() == one.op1_register();
    match one.mnemonic() {
        Mov | Movzx | Movsx | Movsxd | Movq | Movd | Movups | Movaps | Movdqu | Movdqa
        | Vmovups | Vmovaps | Vmovdqu | Vmovdqa => input(1),
        _ if is_conditional_move(one) => input(1),
        Cdqe => Some(Input::Held(Holder::Register(Register::Ax))),
        Push => input(0),
        Pop => Some(Input::Held(Holder::Memory(Address::Based(Register::Sp, 0)))),
        Lea => Some(Input::Address(address(one))),
        Xor | Xorps | Pxor | Sub if has_one_register => Some(Input::Constant(0)),
        Or if immediate(1).is_some_and(|all| all as i32 == -1) => Some(Input::Constant(u64::MAX)),
        // This is how a `bool` is cleaned of its other bits.
        And if immediate(1) == Some(1) && one.op0_register().is_gpr8() => input(0),
        Inc => moved(1),
        Dec => moved(u64::MAX),
        Add => moved(immediate(1)?),
        Sub => moved(immediate(1)?.wrapping_neg()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use crate::arch::MachineCode;
    use expect_test::expect;

    use super::*;

    #[test]
    fn copies_and_their_sources() {
        let code = "b8eaffffff 31c0 4898 8b4704 0f4fc2 53 4883ec18 0f1107 3b0500100000 ff5010";
        let bytes = hex::decode(code.replace(' ', "")).unwrap();
        let code = MachineCode::at(&bytes, 0);
        let line = |((_, text), it): ((u64, String), Operation)| {
            let target = it.target.map(|target| format!(" to {target}")).unwrap_or_default();
            format!("{text}: {:?} = {:x?}{target}\n", it.outputs.first(), it.copies)
        };
        let lines: String =
            code.disassemble().into_iter().zip(code.operations()).map(line).collect();
        expect![[r#"
            mov    $0xffffffea,%eax: Some((Register(Ax), 8)) = Some(Constant(ffffffffffffffea))
            xor    %eax,%eax: Some((Register(Ax), 8)) = Some(Constant(0))
            cltq: Some((Register(Ax), 8)) = Some(Held(Register(Ax)))
            mov    4(%rdi),%eax: Some((Register(Ax), 8)) = Some(Held(Memory(Based(Di, 4))))
            cmovg  %edx,%eax: Some((Register(Ax), 8)) = Some(Held(Register(Dx)))
            push   %rbx: Some((Memory(Based(Sp, -8)), 8)) = Some(Held(Register(Bx)))
            sub    $0x18,%rsp: Some((Register(Sp), 8)) = Some(Address(Based(Sp, ffffffffffffffe8)))
            movups %xmm0,(%rdi): Some((Memory(Based(Di, 0)), 16)) = Some(Held(Vector(0)))
            cmp    0x1000(%rip),%eax: None = None
            callq  *0x10(%rax): None = None to u64[%ax + 16]
        "#]]
        .assert_eq(&lines);
    }
}
