//! The [`Shift`] across one instruction.

use iced_x86::{
    Code as Opcode, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind,
    Register as Operand, UsedMemory,
};
use probe_common::arch::{Register, is_kernel_address};
use probe_common::plan::{BinaryOp, Expr, Space, Width};

use super::hazards::is_repeated;
use super::{Code, general, writes, written};
use crate::arch::shift::{Shift, UNKNOWN, moved};

impl Code<'_> {
    pub fn predicting(self) -> Option<Shift> {
        let one = plain_instruction(self)?;
        let mut shift = Self::forgetting(&one, 1);
        let target = (one.op0_kind() == OpKind::Register).then(|| one.op0_register());
        if let Some((target, value)) = target.filter(|it| it.size() >= 4).zip(result_of(&one)) {
            let value = value.extend(8 * target.size() as u8, false);
            shift.registers.retain(|(register, _)| Some(*register) != general(target));
            shift.registers.extend(general(target).zip(Some(value)));
        }
        if one.code() == Opcode::Leaveq {
            let frame = Expr::Register(Register::Bp);
            let saved = Expr::load(Space::User, Width::W64, frame.clone());
            shift.registers.retain(|(register, _)| *register == Register::Ip);
            shift.registers.extend([(Register::Sp, frame.plus(8)), (Register::Bp, saved)]);
        }
        shift.stores = stores_of(&one, &|register| Expr::Register(register));
        Some(shift)
    }

    pub fn undoing(self) -> Option<Shift> {
        let one = plain_instruction(self)?;
        let mut shift = Self::forgetting(&one, u64::MAX);
        shift.stores = stores_of(&one, &|register| shift.register(register));
        Some(shift)
    }

    /// Moves the instruction and stack pointers in a direction, 1 or -1, and gives up on all other
    /// registers that the instruction writes.
    fn forgetting(one: &Instruction, direction: u64) -> Shift {
        let mut registers = vec![moved(Register::Ip, direction.wrapping_mul(one.len() as u64))];
        let pushed = i64::from(one.stack_pointer_increment()).cast_unsigned();
        registers
            .extend((pushed != 0).then(|| moved(Register::Sp, direction.wrapping_mul(pushed))));
        registers.extend((one.rflags_modified() != 0).then_some((Register::Flags, UNKNOWN)));
        for register in written(InstructionInfoFactory::new().info(one)).filter_map(general) {
            if registers.iter().all(|(known, _)| *known != register) {
                registers.push((register, UNKNOWN));
            }
        }
        Shift { registers, ..Shift::default() }
    }
}

/// The first instruction, if it surely goes on to the next one, and soon.
fn plain_instruction(code: Code<'_>) -> Option<Instruction> {
    let is_plain =
        |one: &Instruction| one.flow_control() == FlowControl::Next && !one.is_privileged();
    code.instructions().next().filter(is_plain)
}

/// Where an indirect call or jump is about to lead.
pub(super) fn branch_target(one: &Instruction) -> Expr {
    if one.op0_kind() == OpKind::Register {
        return general(one.op0_register()).map_or(UNKNOWN, Expr::Register);
    }
    let parts = (
        one.memory_base(),
        one.memory_index(),
        one.memory_index_scale(),
        one.memory_displacement64(),
    );
    let space = if is_kernel_address(one.ip()) { Space::Kernel } else { Space::User };
    match one.segment_prefix() {
        Operand::FS | Operand::GS => UNKNOWN,
        _ => Expr::load(space, Width::W64, address_of(one, parts, &Expr::Register)),
    }
}

/// What one of the simple instructions that set up arguments writes to its first operand.
fn result_of(one: &Instruction) -> Option<Expr> {
    const HIGH_BYTES: [Operand; 4] = [Operand::AH, Operand::BH, Operand::CH, Operand::DH];
    let whole = |operand: Operand| general(operand).filter(|_| operand.size() >= 4);
    let address = || {
        let (base, index) = (one.memory_base(), one.memory_index());
        let parts = (base, index, one.memory_index_scale(), one.memory_displacement64());
        address_of(one, parts, &Expr::Register)
    };
    let source = || match one.op1_kind() {
        OpKind::Register if HIGH_BYTES.contains(&one.op1_register()) => None,
        OpKind::Register => general(one.op1_register()).map(Expr::Register),
        OpKind::Memory if !one.has_segment_prefix() => {
            let width = Width::from_bytes(one.memory_size().size() as u64)?;
            Some(Expr::load(Space::User, width, address()))
        }
        _ => one.try_immediate(1).ok().map(Expr::Const),
    };
    let source_bits = || match one.op1_kind() {
        OpKind::Register => 8 * one.op1_register().size() as u8,
        _ => 8 * one.memory_size().size() as u8,
    };
    let target = || whole(one.op0_register()).map(Expr::Register);
    match one.mnemonic() {
        Mnemonic::Mov => source(),
        Mnemonic::Movsxd | Mnemonic::Movsx => Some(source()?.extend(source_bits(), true)),
        Mnemonic::Movzx => Some(source()?.extend(source_bits(), false)),
        Mnemonic::Pop => Some(Expr::load(Space::User, Width::W64, Expr::Register(Register::Sp))),
        Mnemonic::Lea => Some(address()),
        Mnemonic::Xor if one.op1_register() == one.op0_register() => Some(Expr::Const(0)),
        Mnemonic::Add => Some(target()?.binary(BinaryOp::Add, source()?)),
        Mnemonic::Sub => Some(target()?.binary(BinaryOp::Sub, source()?)),
        Mnemonic::And => Some(target()?.binary(BinaryOp::And, source()?)),
        Mnemonic::Or => Some(target()?.binary(BinaryOp::Or, source()?)),
        Mnemonic::Xor => Some(target()?.binary(BinaryOp::Xor, source()?)),
        Mnemonic::Inc => Some(target()?.plus(1)),
        Mnemonic::Dec => Some(target()?.plus(u64::MAX)),
        _ => None,
    }
}

/// `before` gives a register's value before the instruction.
pub(super) fn address_of(
    one: &Instruction,
    (base, index, scale, displacement): (Operand, Operand, u32, u64),
    before: &dyn Fn(Register) -> Expr,
) -> Expr {
    // The decoder has added the address of the link, and the loader may have moved the code.
    if one.is_ip_rel_memory_operand() && displacement == one.ip_rel_memory_address() {
        return before(Register::Ip).plus(displacement.wrapping_sub(one.ip()));
    }
    let value = |operand: Operand| match general(operand) {
        _ if operand == Operand::None => Expr::Const(0),
        Some(register) if operand.is_gpr64() => before(register),
        _ => UNKNOWN,
    };
    let scaled = value(index).with_const(BinaryOp::Mul, scale.into());
    value(base).binary(BinaryOp::Add, scaled).plus(displacement)
}

fn stores_of(one: &Instruction, before: &dyn Fn(Register) -> Expr) -> Vec<(Expr, u64)> {
    let store = |used: &UsedMemory| {
        let size = used.memory_size().size() as u64;
        if size == 0 || is_repeated(one) || matches!(used.segment(), Operand::FS | Operand::GS) {
            return (UNKNOWN, 0);
        }
        let parts = (used.base(), used.index(), used.scale(), used.displacement());
        (address_of(one, parts, before), size)
    };
    let mut factory = InstructionInfoFactory::new();
    factory.info(one).used_memory().iter().filter(|used| writes(used.access())).map(store).collect()
}

#[cfg(test)]
mod tests {
    use crate::arch::MachineCode;
    use expect_test::expect;

    use super::*;

    fn show(make: fn(MachineCode<'_>) -> Option<Shift>, samples: &str) -> String {
        let line = |sample| {
            let bytes = hex::decode(sample).unwrap();
            let text = &MachineCode::at(&bytes, 0x1000).disassemble()[0].1;
            let Some(shift) = make(MachineCode::at(&bytes, 0x1000)) else {
                return format!("{text}: none\n");
            };
            let registers = shift.registers.iter().map(|(name, value)| format!("{name}={value}"));
            let stores = shift.stores.iter().map(|(at, size)| format!("{size} at {at}"));
            format!("{text}: {}\n", registers.chain(stores).collect::<Vec<_>>().join("; "))
        };
        samples.split_whitespace().map(line).collect()
    }

    #[test]
    fn simple_results_are_predicted() {
        let samples = "b822000000 31c0 488d3d10000000 488b7708 4883ec18 53 f7d8 b001 0f05";
        expect![[r#"
            mov    $0x22,%eax: %ip=%ip + 5; %ax=34
            xor    %eax,%eax: %ip=%ip + 2; %flags=<unsupported>; %ax=0
            lea    0x10(%rip),%rdi: %ip=%ip + 7; %di=%ip + 23
            mov    8(%rdi),%rsi: %ip=%ip + 4; %si=u64[%di + 8]
            sub    $0x18,%rsp: %ip=%ip + 4; %flags=<unsupported>; %sp=%sp - 24
            push   %rbx: %ip=%ip + 1; %sp=%sp - 8; 8 at %sp - 8
            neg    %eax: %ip=%ip + 2; %flags=<unsupported>; %ax=<unsupported>
            mov    $1,%al: %ip=%ip + 2; %ax=<unsupported>
            syscall: none
        "#]]
        .assert_eq(&show(|it| it.predicting(), samples));
    }

    #[test]
    fn what_an_instruction_overwrote_is_lost() {
        let samples = "c5f877 f0ff4708 f048ff0510000000 f00fc107 f3aa 9c 0f05";
        expect![[r#"
            vzeroupper: %ip=%ip - 3
            lock incl 8(%rdi): %ip=%ip - 4; %flags=<unsupported>; 4 at %di + 8
            lock incq 0x10(%rip): %ip=%ip - 8; %flags=<unsupported>; 8 at %ip + 16
            lock xadd %eax,(%rdi): %ip=%ip - 4; %flags=<unsupported>; %ax=<unsupported>; 4 at %di
            rep stos %al,(%rdi): %ip=%ip - 2; %cx=<unsupported>; %di=<unsupported>; 0 at <unsupported>
            pushf: %ip=%ip - 1; %sp=%sp + 8; 8 at %sp
            syscall: none
        "#]].assert_eq(&show(|it| it.undoing(), samples));
    }
}
