//! The machine's state on one side of an instruction, in terms of its state on the other side.
//!
//! That is what lets a probe stand next to the instruction that its handler was written for.

use iced_x86::{
    Code, FlowControl, Instruction, InstructionInfo, InstructionInfoFactory, Mnemonic, OpAccess,
    OpKind, Register as Operand, UsedMemory,
};
use probe_common::Status;
use probe_common::arch::{Arch, Register, is_kernel_address};
use probe_common::plan::{BinaryOp, Expr, Node, Space, Width};

use super::MachineCode;
use super::hazards::is_repeated;

pub(super) const UNKNOWN: Expr = Expr::Absent(Status::Unsupported);

/// All its expressions are over the state at the probe.
#[derive(Clone, Debug, Default)]
pub struct Shift {
    /// The registers that differ at the handler's place. An absent one can't be known.
    pub registers: Vec<(Register, Expr)>,
    /// The low 32 bits of some registers that can't be known whole.
    pub low_halves: Vec<(Register, Expr)>,
    /// The address and size of the memory that differs. With an absent address, any may.
    pub stores: Vec<(Expr, u64)>,
    /// Control passes the handler's place only where this is true.
    pub guard: Option<Expr>,
}

impl Shift {
    /// For a probe on a jump, and a handler for its target.
    pub fn along_jump(from: u64, to: u64, is_taken: Expr) -> Self {
        let guard = Some(is_taken).filter(|is_taken| is_taken.as_const().is_none());
        Self {
            registers: vec![moved(Register::Ip, to.wrapping_sub(from))],
            guard,
            ..Self::default()
        }
    }

    /// For a probe where a call has returned to, and a handler for its return instruction.
    pub fn after_return(arch: Arch) -> Self {
        let popped = moved(arch.stack_pointer(), arch.pushed_by_call().wrapping_neg());
        Self { registers: vec![popped], ..Self::default() }
    }

    /// The same where the function has several return instructions, and any may have run.
    pub fn after_any_return(arch: Arch) -> Self {
        let mut shift = Self::after_return(arch);
        shift.registers.push((arch.program_counter(), UNKNOWN));
        shift
    }

    /// For a probe on a call, and a handler for the callee's first instruction.
    pub fn before_call(arch: Arch) -> Self {
        // The stack pointer is where it will be once the call has returned.
        Self::after_return(arch)
    }

    /// For a probe on this instruction, and a handler for the next one.
    pub fn predicting(code: MachineCode<'_>) -> Option<Self> {
        let one = plain_instruction(code)?;
        let mut shift = Self::forgetting(&one, 1);
        let target = (one.op0_kind() == OpKind::Register).then(|| one.op0_register());
        if let Some((target, value)) = target.filter(|it| it.size() >= 4).zip(result_of(&one)) {
            let value = value.extend(8 * target.size() as u8, false);
            shift.registers.retain(|(register, _)| Some(*register) != general(target));
            shift.registers.extend(general(target).zip(Some(value)));
        }
        if one.code() == Code::Leaveq {
            let frame = Expr::Register(Register::Bp);
            let saved = Expr::load(Space::User, Width::W64, frame.clone());
            shift.registers.retain(|(register, _)| *register == Register::Ip);
            shift.registers.extend([(Register::Sp, frame.plus(8)), (Register::Bp, saved)]);
        }
        shift.stores = stores_of(&one, &|register| Expr::Register(register));
        Some(shift)
    }

    /// For a probe on the next instruction, and a handler for this one.
    pub fn undoing(code: MachineCode<'_>) -> Option<Self> {
        let one = plain_instruction(code)?;
        let mut shift = Self::forgetting(&one, u64::MAX);
        shift.stores = stores_of(&one, &|register| shift.register(register));
        Some(shift)
    }

    /// Moves the instruction and stack pointers in a direction, 1 or -1, and gives up on all other
    /// registers that the instruction writes.
    fn forgetting(one: &Instruction, direction: u64) -> Self {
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
        Self { registers, ..Self::default() }
    }

    /// A register's value at the handler's place.
    pub fn register(&self, register: Register) -> Expr {
        let changed = self.registers.iter().find(|(changed, _)| *changed == register);
        changed.map_or(Expr::Register(register), |(_, value)| value.clone())
    }

    /// An expression whose low 32 bits are those of a register at the handler's place.
    pub fn low_half(&self, register: Register) -> Expr {
        let half = self.low_halves.iter().find(|(own, _)| *own == register && self.loses(register));
        half.map_or_else(|| self.register(register), |(_, value)| value.clone())
    }

    /// Whether two ranges of memory, each an address and a size, surely don't overlap.
    pub fn are_apart((one, size): (&Expr, u64), (other, other_size): (&Expr, u64)) -> bool {
        let is_only_over = |address: &Expr, wanted| {
            !Node::Expr(address).any(|node| match node {
                Node::Expr(Expr::Register(register)) => *register != wanted,
                Node::Expr(Expr::Const(_) | Expr::SiteConstant(_) | Expr::Binary(..)) => false,
                _ => true,
            })
        };
        let is_on_stack =
            |address: &Expr| address.base_and_offset().0 == Some(&Expr::Register(Register::Sp));
        let ((base, offset), (other_base, other_offset)) =
            (one.base_and_offset(), other.base_and_offset());
        if base == other_base && base != Some(&UNKNOWN) {
            return other_offset.wrapping_sub(offset) >= size
                && offset.wrapping_sub(other_offset) >= other_size;
        }
        // A global's address is a constant, or counts from the instruction pointer.
        (is_on_stack(one) && is_only_over(other, Register::Ip))
            || (is_on_stack(other) && is_only_over(one, Register::Ip))
    }

    /// The identity of the call at the handler's place, where the function has no frame.
    pub fn call(&self) -> Expr {
        self.register(Register::Sp)
    }

    pub fn keeps(&self, register: Register) -> bool {
        self.register(register) == Expr::Register(register)
    }

    pub fn loses_flags(&self) -> bool {
        self.loses(Register::Flags)
    }

    fn loses(&self, register: Register) -> bool {
        self.register(register) == UNKNOWN
    }

    /// How many registers and ranges of memory can't be known. Few handlers read the flags.
    pub fn losses(&self) -> usize {
        let is_lost = |register: &Register| *register != Register::Flags && self.loses(*register);
        Register::all().filter(is_lost).count() + self.stores.len()
    }
}

fn moved(register: Register, distance: u64) -> (Register, Expr) {
    (register, Expr::Register(register).plus(distance))
}

/// The first instruction, if it surely goes on to the next one, and soon.
fn plain_instruction(code: MachineCode<'_>) -> Option<Instruction> {
    let is_plain =
        |one: &Instruction| one.flow_control() == FlowControl::Next && !one.is_privileged();
    code.instructions().next().filter(is_plain)
}

pub(super) fn general(operand: Operand) -> Option<Register> {
    use Register::{Ax, Bp, Bx, Cx, Di, Dx, R8, R9, R10, R11, R12, R13, R14, R15, Si, Sp};
    const BY_NUMBER: [Register; 16] =
        [Ax, Cx, Dx, Bx, Sp, Bp, Si, Di, R8, R9, R10, R11, R12, R13, R14, R15];
    BY_NUMBER.get(operand.full_register().number()).copied().filter(|_| operand.is_gpr())
}

pub(super) fn writes(access: OpAccess) -> bool {
    use OpAccess::{CondWrite, ReadCondWrite, ReadWrite, Write};
    matches!(access, Write | CondWrite | ReadWrite | ReadCondWrite)
}

/// The full registers that an instruction may change.
pub(super) fn written(info: &InstructionInfo) -> impl Iterator<Item = Operand> {
    let used = info.used_registers().iter().filter(|used| writes(used.access()));
    used.map(|used| used.register().full_register())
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
        .assert_eq(&show(Shift::predicting, samples));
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
        "#]].assert_eq(&show(Shift::undoing, samples));
    }
}
