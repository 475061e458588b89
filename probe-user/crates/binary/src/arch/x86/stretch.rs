//! A run of instructions without a branch, executed symbolically.
//!
//! It gives the [`Shift`] between its two ends, in either direction:
//!
//! ```text
//!   sub  $24,%rsp       at the end, the first %sp is %sp + 24
//!   mov  %rdi,%rbx      and the first %di is in %bx
//!   xor  %edi,%edi
//! ```

use iced_x86::{InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register as Operand};
use probe_common::arch::{Arch, Register};
use probe_common::plan::{BinaryOp, Expr, Space, UnaryOp, Width};

use super::shift::address_of;
use super::{Code, general, writes};
use crate::arch::shift::UNKNOWN;
use crate::arch::{Hazard, MachineCode, Shift};

const REGISTERS: usize = Arch::X86_64.register_list().len();

/// A value that takes more nodes than this to compute counts as unknown.
const LARGEST_VALUE: usize = 24;

/// All its expressions are over the state before its first instruction.
#[derive(Clone)]
pub struct Stretch {
    /// Each register's value at its end.
    values: [Expr; REGISTERS],
    stores: Vec<Store>,
    /// At its start, the function addresses its frame through the frame pointer.
    has_frame_pointer: bool,
    /// It follows a pointer, so control may never come to its end.
    pub may_fault: bool,
    /// It writes memory that is not on the stack, which other threads may be waiting for.
    pub writes_shared: bool,
}

#[derive(Clone)]
struct Store {
    address: Expr,
    size: u64,
    value: Expr,
}

impl Stretch {
    pub fn new(has_frame_pointer: bool) -> Self {
        let mut registers = Arch::X86_64.registers().map(Expr::Register);
        let values = std::array::from_fn(|_| registers.next().unwrap_or(UNKNOWN));
        Self { values, stores: vec![], has_frame_pointer, may_fault: false, writes_shared: false }
    }

    /// Adds the code's first instruction. `None` if that may branch, trap or take long, or is not
    /// of x86-64: probes are moved only there.
    pub fn add(&mut self, code: MachineCode<'_>) -> Option<()> {
        use Mnemonic::{Div, Idiv, Wrfsbase};
        let code = Some(Code(code)).filter(|code| code.arch == Arch::X86_64)?;
        let (one, step) = (code.instructions().next()?, code.predicting()?);
        let is_ordinary = matches!(code.hazard(), None | Some(Hazard::Vector | Hazard::LongNop));
        (is_ordinary && !matches!(one.mnemonic(), Div | Idiv | Wrfsbase)).then_some(())?;

        let mut factory = InstructionInfoFactory::new();
        let accesses = factory.info(&one).used_memory().iter();
        let mut stores = Vec::new();
        for used in accesses.filter(|used| used.access() != OpAccess::NoMemAccess) {
            let parts = (used.base(), used.index(), used.scale(), used.displacement());
            let address = address_of(&one, parts, &|register| self.value(register));
            // A global or a thread-local variable. Any other constant may be a null pointer.
            let is_fixed = one.is_ip_rel_memory_operand()
                || (used.segment() == Operand::FS && used.base() == Operand::None);
            let size = used.memory_size().size() as u64;
            let is_flat = size > 0 && !matches!(used.segment(), Operand::FS | Operand::GS);
            let is_private = is_flat && self.is_on_stack(&address);
            self.may_fault |= !is_private && !is_fixed;
            if writes(used.access()) {
                self.writes_shared |= !is_private;
                let address = if is_flat { address } else { UNKNOWN };
                let value = stored_register(&one).map_or(UNKNOWN, |it| self.value(it));
                stores.push(Store { address, size, value });
            }
        }
        let results = step.registers.iter().map(|(register, value)| (register, self.fill(value)));
        for (register, value) in Vec::from_iter(results) {
            let is_simple = value.node_count() <= LARGEST_VALUE;
            self.values[*register as usize] = if is_simple { value } else { UNKNOWN };
        }
        self.stores.extend(stores);
        Some(())
    }

    /// For a probe on its first instruction, and a handler for the one after its last.
    pub fn predicting(&self) -> Shift {
        let registers =
            Arch::X86_64.registers().map(|register| (register, self.value(register))).collect();
        let stores = self.stores.iter().map(|store| (store.address.clone(), store.size)).collect();
        Shift { registers, stores, ..Shift::default() }
    }

    /// For a probe after its last instruction, and a handler for its first. With `is_entry`,
    /// nothing lives below the first stack pointer, so no handler misses what is stored there.
    pub fn undoing(&self, is_entry: bool) -> Shift {
        let mut shift = Shift {
            registers: Arch::X86_64.registers().map(|register| (register, UNKNOWN)).collect(),
            ..Shift::default()
        };
        let ends = || Arch::X86_64.registers().map(|it| (self.value(it), Expr::Register(it)));
        // A register that is unchanged needs no copy, and a copy in memory is the last resort.
        ends()
            .filter(|(value, end)| value == end)
            .for_each(|(it, end)| solve(&mut shift, &it, end));
        for _ in 0..2 {
            ends().for_each(|(value, end)| solve(&mut shift, &value, end));
        }
        for (position, store) in self.stores.iter().enumerate() {
            let is_kept = self.stores[position + 1..].iter().all(|later| later.spares(store));
            if is_kept && self.is_on_stack(&store.address) && store.size >= 4 {
                let width = Width::from_bytes(store.size).unwrap_or(Width::W64);
                let copy = Expr::load(Space::User, width, at_end(&shift, &store.address));
                solve(&mut shift, &store.value.clone().extend(width.bits(), false), copy);
            }
        }
        let is_dead = |store: &Store| match store.address.base_and_offset() {
            (Some(Expr::Register(Register::Sp)), offset) => {
                is_entry && offset.wrapping_add(store.size).cast_signed() <= 0
            }
            _ => false,
        };
        let live = self.stores.iter().filter(|store| !is_dead(store));
        shift.stores = live.map(|store| (at_end(&shift, &store.address), store.size)).collect();
        shift
    }

    fn value(&self, register: Register) -> Expr {
        self.values[register as usize].clone()
    }

    fn is_on_stack(&self, address: &Expr) -> bool {
        match address.base_and_offset().0 {
            Some(Expr::Register(Register::Sp)) => true,
            Some(Expr::Register(Register::Bp)) => self.has_frame_pointer,
            _ => false,
        }
    }

    /// Puts an expression over the state at the end in terms of that at the start. Another thread
    /// may write any memory but the stack between a probe and a load, so such a value is unknown.
    fn fill(&self, expr: &Expr) -> Expr {
        replace_leaves(expr, &|leaf| match leaf {
            Expr::Register(register) => self.value(*register),
            Expr::Load { space, width, address } => {
                let (address, size) = (self.fill(address), width.bytes().into());
                let read = Store { address, size, value: UNKNOWN };
                let is_unchanged = self.stores.iter().all(|store| store.spares(&read));
                let is_known = is_unchanged && self.is_on_stack(&read.address);
                if is_known { Expr::load(*space, *width, read.address) } else { UNKNOWN }
            }
            other => other.clone(),
        })
    }
}

impl Store {
    fn spares(&self, other: &Self) -> bool {
        Shift::are_apart((&self.address, self.size), (&other.address, other.size))
    }
}

fn stored_register(one: &iced_x86::Instruction) -> Option<Register> {
    let source = match one.mnemonic() {
        Mnemonic::Mov if one.op1_kind() == OpKind::Register => one.op1_register(),
        Mnemonic::Push if one.op0_kind() == OpKind::Register => one.op0_register(),
        _ => return None,
    };
    general(source).filter(|_| source.size() >= 4)
}

/// Learns a first value from the fact that `value`, over the state at the start, equals `end`.
fn solve(shift: &mut Shift, value: &Expr, end: Expr) {
    solve_bits(shift, value, end, false);
}

/// With `is_low_half`, the two agree only in their low 32 bits.
fn solve_bits(shift: &mut Shift, value: &Expr, end: Expr, is_low_half: bool) {
    use BinaryOp::{Add, Sub, Xor};
    match value {
        _ if end == UNKNOWN => {}
        Expr::Register(register) if shift.register(*register) != UNKNOWN => {}
        Expr::Register(register) if !is_low_half => shift.registers[*register as usize].1 = end,
        Expr::Register(register) => shift.low_halves.push((*register, end)),
        Expr::Unary(UnaryOp::ZeroExtend(32) | UnaryOp::SignExtend(32), inner) => {
            solve_bits(shift, inner, end, true);
        }
        Expr::Binary(op @ (Add | Sub | Xor), left, right) => {
            let inverse = match op {
                Add => Sub,
                Sub => Add,
                _ => Xor,
            };
            let right = at_end(shift, right);
            solve_bits(shift, left, end.binary(inverse, right), is_low_half);
        }
        _ => {}
    }
}

/// An expression over the state at the start, as far as it is known at the end.
fn at_end(shift: &Shift, expr: &Expr) -> Expr {
    replace_leaves(expr, &|leaf| match leaf {
        Expr::Register(register) => shift.register(*register),
        Expr::Const(_) => leaf.clone(),
        _ => UNKNOWN,
    })
}

fn replace_leaves(expr: &Expr, replace: &dyn Fn(&Expr) -> Expr) -> Expr {
    match expr {
        Expr::Unary(op, inner) => replace_leaves(inner, replace).unary(*op),
        Expr::Binary(op, left, right) => {
            replace_leaves(left, replace).binary(*op, replace_leaves(right, replace))
        }
        leaf => replace(leaf),
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use probe_testing::seeded;
    use proptest::prelude::*;

    use super::*;

    fn stretch(code: &str) -> Option<Stretch> {
        let (bytes, mut stretch) =
            (hex::decode(code.replace(' ', "")).unwrap(), Stretch::new(true));
        let code = MachineCode::at(&bytes, 0x1000);
        code.decode().iter().try_for_each(|one| stretch.add(code.starting_at(one.address)))?;
        Some(stretch)
    }

    fn show(shift: Shift) -> String {
        let changed = shift.registers.iter().filter(|(name, it)| *it != Expr::Register(*name));
        let halves = shift.low_halves.iter().take(1).map(|(name, it)| format!("low {name}={it}"));
        let stores = shift.stores.iter().map(|(at, size)| format!("{size} at {at}"));
        let all = changed.map(|(name, value)| format!("{name}={value}")).chain(halves);
        all.chain(stores).collect::<Vec<_>>().join("; ") + "\n"
    }

    #[test]
    fn overwritten_registers_are_found_in_their_copies() {
        let samples = [
            // sub $24,%rsp; mov %rdi,%rbx; xor %edi,%edi
            "4883ec18 4889fb 31ff",
            // mov %edi,%eax; mov $1,%edi
            "89f8 bf01000000",
            // sub $8,%rsp; mov %rsi,(%rsp); xor %esi,%esi
            "4883ec08 48893424 31f6",
            // add %rax,%rbp; mov %rax,8(%rsp)
            "4801c5 4889442408",
        ];
        expect![[r#"
            %bx=<unsupported>; %di=%bx; %sp=%sp + 24; %ip=%ip - 9; %flags=<unsupported>
            %ax=<unsupported>; %di=<unsupported>; %ip=%ip - 7; low %di=%ax
            %si=u64[%sp]; %sp=%sp + 8; %ip=%ip - 10; %flags=<unsupported>
            %bp=%bp - %ax; %ip=%ip - 8; %flags=<unsupported>; 8 at %sp + 8
        "#]]
        .assert_eq(&samples.map(|it| show(stretch(it).unwrap().undoing(true))).concat());
    }

    #[test]
    fn an_epilogue_is_predicted() {
        // add $8,%rsp; lea 1(%rbx),%eax; pop %rbx. Then: mov -4(%rbp),%eax; leave
        let samples = ["4883c408 8d4301 5b", "8b45fc c9"];
        expect![[r#"
            %ax=u32(%bx + 1); %bx=u64[%sp + 8]; %sp=%sp + 16; %ip=%ip + 8; %flags=<unsupported>
            %ax=u32[%bp - 4]; %bp=u64[%bp]; %sp=%bp + 8; %ip=%ip + 4
        "#]]
        .assert_eq(&samples.map(|it| show(stretch(it).unwrap().predicting())).concat());
    }

    #[test]
    fn what_others_could_notice_is_told() {
        let effects = |code| stretch(code).map(|it| (it.may_fault, it.writes_shared));
        // A load of the stack protector, one through a pointer, a global's store, and a division.
        let samples = ["64488b042528000000", "488b07", "890500010000", "48f7f6"];
        let expected = [Some((false, false)), Some((true, false)), Some((false, true)), None];
        assert_eq!(samples.map(effects), expected);
        // xor %eax,%eax; mov (%rax),%rax
        assert_eq!(effects("31c0 488b00"), Some((true, false)));
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn undoing_a_prediction_gives_the_first_values(
            picks in prop::collection::vec((0..7usize, 0..4u8, 0..4u8), 1..6),
            first: [u64; REGISTERS],
        ) {
            // mov, add, sub and xor on 64 bits, and the first three on 32.
            const OPCODES: [&str; 7] = ["4889", "4801", "4829", "4831", "89", "01", "29"];
            let encode = |(op, to, from): &(usize, u8, u8)| {
                format!("{}{:02x}", OPCODES[*op], 0xc0 | from << 3 | to)
            };
            let stretch = stretch(&picks.iter().map(encode).collect::<String>()).unwrap();
            let evaluate = |expr: &Expr, state: &dyn Fn(Register) -> Expr| {
                replace_leaves(expr, &|leaf| match leaf {
                    Expr::Register(register) => state(*register),
                    other => other.clone(),
                })
            };
            let at_start = |register| Expr::Const(first[register as usize]);
            let at_end = |register| evaluate(&stretch.value(register), &at_start);
            let Shift { registers, low_halves, .. } = stretch.undoing(false);
            for (bits, known) in [(64, registers), (32, low_halves)] {
                for (register, value) in known {
                    let found = evaluate(&value, &at_end).extend(bits, false);
                    prop_assert!(found == UNKNOWN || found == at_start(register).extend(bits, false));
                }
            }
        }
    }
}
