//! The encodings in these tests are those that the GNU assembler gives.

use expect_test::expect;
use probe_common::arch::{Arch, Register};
use probe_common::plan::Expr;
use probe_testing::seeded;
use proptest::prelude::*;

use super::Condition;
use crate::arch::abi::tests::{check_on, class, float, long, record};
use crate::arch::{
    Address, DataFlow, Flow, Input, MachineCode, Place, Prologue, Shift, ThreadOffset,
};
use crate::types::{Passed, Type};

fn code(words: &str) -> MachineCode<'static> {
    let bytes =
        words.split_whitespace().flat_map(|it| u32::from_str_radix(it, 16).unwrap().to_le_bytes());
    MachineCode { arch: Arch::Arm64, bytes: Vec::from_iter(bytes).leak(), address: 0x1000 }
}

/// A line for each instruction by itself.
fn table(words: &str, show: impl Fn(MachineCode<'_>) -> String) -> String {
    let line = |word| format!("{}: {}\n", code(word).disassemble()[0].1, show(code(word)));
    words.split_whitespace().map(line).collect()
}

#[test]
fn flows_and_hazards() {
    let words = "d503245f d503233f d50323bf d65f03c0 d65f0bff 94000004 d63f0020 d71f0822 54ffffc1 b7f80040 \
                 d4000001 d4210000 58000040 c85ffc20 88dffc20 f8e00041 d53bd040 d51bd040 d503203f a400a000 02000000";
    let show = |it: MachineCode<'_>| format!("{:x?} {:?}", it.decode()[0].flow, it.hazard());
    expect![[r#"
        bti c: Next None
        paciasp: Next None
        autiasp: Next Some(Authentication)
        ret: Return None
        retaa: Return Some(Authentication)
        bl 0x1010: Call(Some(1010)) None
        blr x1: Call(None) None
        braa x1, x2: IndirectJump Some(Authentication)
        b.ne 0xff8: Branch { target: ff8, condition: Arm64(Flags(1)) } None
        tbnz x0, #0x3f, 0x1008: Branch { target: 1008, condition: Arm64(Bits { register: Some(X0), mask: 8000000000000000, is_any: true }) } None
        svc #0x0: Next Some(SystemCall)
        brk #0x800: Stop Some(Opcode)
        ldr x0, 0x1008: Next Some(LiteralLoad)
        ldaxr x0, [x1]: Next Some(Exclusive)
        ldar w0, [x1]: Next Some(Exclusive)
        ldaddal x0, x1, [x2]: Next None
        mrs x0, tpidr_el0: Next None
        msr tpidr_el0, x0: Next Some(SystemInstruction)
        yield: Next Some(SystemInstruction)
        .inst 0xa400a000: Next None
        .inst 0x02000000: Stop Some(Opcode)
    "#]].assert_eq(&table(words, show));
}

#[test]
fn nothing_between_an_exclusive_load_and_its_store_takes_a_probe() {
    let inside = |all: MachineCode<'_>| {
        Vec::from_iter(all.decode().iter().map(|one| all.is_in_exclusive_section(one.address)))
    };
    // nop; ldaxr x0,[x1]; add x0,x0,#1; stlxr w2,x0,[x1]; cbnz w2,.-12; ret
    let straight = code("d503201f c85ffc20 91000400 c802fc20 35ffffa2 d65f03c0");
    assert_eq!(inside(straight), [false, false, true, false, false, false]);
    // ldaxr x0,[x1]; nop; cbz w0,.+12; clrex; b .-16; stlxr w2,x0,[x1]
    let forked = code("c85ffc20 d503201f 34000060 d5033f5f 17fffffc c802fc20");
    assert_eq!(inside(forked), [false, true, true, false, false, false]);
}

#[test]
fn operations() {
    let words = "a9be7bfd a8c27bfd 128002a0 2a0103e0 93407c00 910043e0 b9000bff 38c01c20 1a800020 1a9f07e0 \
                 7100041f f8e00041 c802fc20 ad410400 d4000001";
    let show = |it: MachineCode<'_>| {
        let one = it.operations().remove(0);
        format!("{:?} = {:x?}, stack {}", one.outputs, one.copies, one.stack_step)
    };
    expect![[r#"
        stp x29, x30, [sp, #-0x20]!: [(Memory(Based(Sp, -32)), 8), (Memory(Based(Sp, -24)), 8)] = Some(Held(Register(X29))), stack -32
        ldp x29, x30, [sp], #0x20: [(Register(X29), 8), (Register(X30), 8)] = Some(Held(Memory(Based(Sp, 0)))), stack 32
        mov w0, #0xffffffea: [(Register(X0), 8)] = Some(Constant(ffffffffffffffea)), stack 0
        mov w0, w1: [(Register(X0), 8)] = Some(Held(Register(X1))), stack 0
        sxtw x0, w0: [(Register(X0), 8)] = Some(Held(Register(X0))), stack 0
        add x0, sp, #0x10: [(Register(X0), 8)] = Some(Address(Based(Sp, 10))), stack 0
        str wzr, [sp, #0x8]: [(Memory(Based(Sp, 8)), 4)] = Some(Constant(0)), stack 0
        ldrsb w0, [x1, #0x1]!: [(Register(X0), 8), (Register(X1), 8)] = Some(Held(Memory(Based(X1, 1)))), stack 0
        csel w0, w1, w0, eq: [(Register(X0), 8)] = Some(Held(Register(X1))), stack 0
        cset w0, ne: [(Register(X0), 8)] = None, stack 0
        cmp w0, #0x1: [] = None, stack 0
        ldaddal x0, x1, [x2]: [(Register(X1), 8), (Memory(Based(X2, 0)), 8)] = None, stack 0
        stlxr w2, x0, [x1]: [(Register(X2), 8), (Memory(Based(X1, 0)), 8)] = None, stack 0
        ldp q0, q1, [x0, #0x20]: [(Vector(0), 16), (Vector(1), 16)] = Some(Held(Memory(Based(X0, 20)))), stack 0
        svc #0x0: [(Register(X0), 8)] = None, stack 0
    "#]].assert_eq(&table(words, show));
}

#[test]
fn shifts() {
    let text = |shift: Option<Shift>| {
        let Some(shift) = shift else { return "none".into() };
        let registers =
            shift.registers.iter().skip(1).map(|(name, value)| format!("{name}={value}"));
        let stores = shift.stores.iter().map(|(at, size)| format!("{size} at {at}"));
        Vec::from_iter(registers.chain(stores)).join("; ")
    };
    let words = "a8c27bfd a9be7bfd 128002a0 38c01c20 8b0b094a f0000000 d50323bf 88dffc20 9b020c20 d4000001 \
                 f2a00020 b3781c20 d37df000 93407c00";
    let show = |it: MachineCode<'_>| format!("{} | {}", text(it.predicting()), text(it.undoing()));
    expect![[r#"
        ldp x29, x30, [sp], #0x20: %x29=u64[%sp]; %x30=u64[%sp + 8]; %sp=%sp + 32 | %x29=<unsupported>; %x30=<unsupported>; %sp=%sp - 32
        stp x29, x30, [sp, #-0x20]!: %sp=%sp - 32; 8 at %sp - 32; 8 at %sp - 24 | %sp=%sp + 32; 8 at %sp; 8 at %sp + 8
        mov w0, #0xffffffea: %x0=0xffffffea | %x0=<unsupported>
        ldrsb w0, [x1, #0x1]!: %x0=u32(s8[%x1 + 1]); %x1=%x1 + 1 | %x0=<unsupported>; %x1=%x1 - 1
        add x10, x10, x11, lsl #2: %x10=%x10 + (%x11 << 2) | %x10=<unsupported>
        adrp x0, 0x4000: %x0=%pc + 12288 | %x0=<unsupported>
        autiasp:  | 
        ldar w0, [x1]: %x0=u32[%x1] | %x0=<unsupported>
        madd x0, x1, x2, x3: %x0=<unsupported> | %x0=<unsupported>
        svc #0x0: none | none
        movk x0, #0x1, lsl #16: %x0=(%x0 & 0xffffffff0000ffff) | 0x10000 | %x0=<unsupported>
        bfi x0, x1, #0x8, #0x8: %x0=(%x0 & -65281) | (u8(%x1) << 8) | %x0=<unsupported>
        lsl x0, x0, #0x3: %x0=u61(%x0) << 3 | %x0=<unsupported>
        sxtw x0, w0: %x0=s32(%x0) | %x0=<unsupported>
    "#]].assert_eq(&table(words, show));
}

#[test]
fn conditions_agree_with_arithmetic() {
    let values = [i8::MIN, -2, -1, 0, 1, 2, i8::MAX];
    for (a, b) in values.into_iter().flat_map(|a| values.map(|b| (a, b))) {
        let (difference, overflow) = a.overflowing_sub(b);
        let carry = a.cast_unsigned() >= b.cast_unsigned();
        let flags = [difference < 0, a == b, carry, overflow]
            .into_iter()
            .fold(0, |all, it| all << 1 | u64::from(it));
        let expected = [a == b, carry, difference < 0, overflow, carry && a != b, a >= b, a > b];
        for (number, expected) in (0..).zip(expected.into_iter().flat_map(|it| [it, !it])) {
            let holds = Condition::Flags(number).holds_with(|_| Expr::Const(flags << 28));
            assert_eq!(holds, Expr::Const(expected.into()), "{number} {a} {b}");
        }
    }
}

#[test]
fn a_stub_is_one_jump_and_a_literal_is_no_instruction() {
    // bti c; adrp x16,.+0x3000; ldr x17,[x16,#24]; add x16,x16,#24; br x17
    let stub = code("d503245f f0000010 f9400e11 91006210 d61f0220").decode();
    assert_eq!(
        (stub.len(), stub[1].flow, stub[1].end()),
        (2, Flow::JumpThroughSlot(0x4018), 0x1014)
    );
    // ldr w0,.+8; ret; and a number that reads as `ret`
    assert_eq!(code("18000040 d65f03c0 d65f03c0").decode()[2].flow, Flow::Stop);
}

#[test]
fn a_switch_leads_to_its_cases() {
    // adrp x1,.+0x3000; add x1,x1,#16; ldrb w0,[x1,w0,uxtw]; adr x1,.+12; add x0,x1,w0,sxtb #2; br x0
    let switch = code("f0000001 91004021 38604820 10000061 8b208820 d61f0000");
    assert_eq!(
        (switch.switch_jumps(), switch.addresses_named(false)),
        (vec![0x1014], vec![0x4010])
    );
    let table = switch.switch_tables(false).unwrap()[0];
    let read = |bytes: &std::ops::Range<u64>| {
        [2, 0xff].get(bytes.start as usize - 0x4010..bytes.end as usize - 0x4010)
    };
    assert_eq!([0, 1, 2].map(|index| table.case(index, read)), [Some(0x1020), Some(0x1014), None]);
    assert_eq!(code("8b000020 d61f0000").switch_tables(false), None);
}

#[test]
fn a_call_names_the_slot_that_every_way_to_it_has_loaded() {
    let named_by_call = |words| code(words).references(false)[2].1;
    // adrp x19, PAGE; ldr x19,[x19,#16]; 1: blr x19; cbnz w0, 1b
    assert_eq!(named_by_call("f0000013 f9400a73 d63f0260 35ffffe0"), Some(0x4010));
    // The loop also has mov x19,x0.
    assert_eq!(named_by_call("f0000013 f9400a73 d63f0260 aa0003f3 35ffffc0"), None);
    // The same through x1, which the first call may change.
    assert_eq!(named_by_call("f0000001 f9400821 d63f0020 35ffffe0"), None);
}

#[test]
fn only_an_unread_write_just_before_a_call_prepares_its_argument() {
    let prepares =
        |before_bl| code(&format!("{before_bl} 94000004")).prepares_argument(Register::X1);
    // mov x1,#0; mov x19,x2
    assert!(prepares("d2800001 aa0203f3"));
    // mov x1,#0; mov x19,x1
    assert!(!prepares("d2800001 aa0103f3"));
    // mov x1,#0; bl; mov x19,x2
    assert!(!prepares("d2800001 94000004 aa0203f3"));
}

#[test]
fn arguments_are_followed_through_a_prologue() {
    // stp x29,x30,[sp,#-32]!; mov x29,sp; stp x0,x1,[sp,#16]; mov x19,x2; ldr x0,[sp,#32]; mov x1,#0; bl
    let start = code("a9be7bfd 910003fd a90107e0 aa0203f3 f94013e0 d2800001 94000004");
    let (flow, [x1, x2, x3]) = (DataFlow::of(start), [Register::X1, Register::X2, Register::X3]);
    let holders = [x1, x2].map(|it| flow.holder_of(Place::Register(it), 8, 0x1018));
    assert_eq!(holders, [Some(Place::Stack(-8)), Some(Place::Register(x2))]);
    assert_eq!(flow.argument_in(Register::X0, 0x1018), Some(Place::Stack(0)));
    let prologue = Prologue::of(start);
    assert_eq!([x1, x2, x3].map(|it| prologue.takes(it)), [true, true, false]);
    assert!(prologue.loads(0) && !prologue.loads(8));
}

#[test]
fn the_ways_to_return_a_thread_local_address() {
    // adrp x0,.+0x3000; ldr x0,[x0,#8]; mrs x1,tpidr_el0; add x0,x1,x0; ret
    let of_glibc = code("f0000000 f9400400 d53bd041 8b000020 d65f03c0");
    assert_eq!(of_glibc.thread_offset_returned(), Some(ThreadOffset::InGotEntry(0x4008)));
    // mrs x0,tpidr_el0; sub x0,x0,#164; ret
    let of_musl = code("d53bd040 d1029000 d65f03c0");
    assert_eq!(
        of_musl.thread_offset_returned(),
        Some(ThreadOffset::Constant(164u64.wrapping_neg()))
    );
    assert_eq!(code("f9400400 d65f03c0").thread_offset_returned(), None);
}

#[test]
fn the_calling_convention() {
    let check =
        |returns, takes: &[&Type], expected| check_on(Arch::Arm64, returns, takes, expected);
    let (l, d, wide) = (&long(), &float("double", 8), &Type::integer(128, true));
    check(wide, &[l, d, wide, l, l, l, wide, l], "x0 sse x2:x3 x4 x5 x6 sp+0 sp+16 -> x0:x1");
    let (mixed, floats) = (&record(16, &[(0, d), (8, l)]), &record(24, &[(0, &d.array(Some(3)))]));
    check(
        mixed,
        &[floats, mixed, floats, floats, d],
        "sse:sse:sse x0:x1 sse:sse:sse sp+0 sp+24 -> x0:x1",
    );
    let (large, owner) =
        (&record(24, &[(0, &l.array(Some(3)))]), &class(8, &[(0, d)], Passed::ByReference));
    check(large, &[large, owner, &record(0, &[]), &record(1, &[]), l], "*x0 *x1  x2 x3 -> *x8");
    let unknown = &Type::opaque("x");
    check(unknown, &[l, unknown, l], "x0 ? ? -> ?");
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn any_words_are_read_alike_in_every_way(words: [u32; 8]) {
        let bytes = words.map(u32::to_le_bytes);
        let code = MachineCode { arch: Arch::Arm64, bytes: bytes.as_flattened(), address: 0x1000 };
        let instructions = code.decode();
        prop_assert_eq!(instructions.last().map(|one| one.end()), Some(0x1020));
        prop_assert_eq!(code.disassemble().len(), words.len());
        prop_assert_eq!(Vec::from_iter(code.references(false).into_iter().map(|it| it.0)), &instructions[..]);
        prop_assert_eq!(Vec::from_iter(code.operations().into_iter().map(|it| it.instruction)), &instructions[..]);
        // The kernel steps no branch.
        let is_stepped = code.hazard().is_none() && !code.is_emulated();
        prop_assert!(!is_stepped || instructions[0].flow == Flow::Next);
        prop_assert_eq!(code.predicting().is_some(), code.undoing().is_some());
    }
}

#[test]
fn the_last_instruction_of_a_number_or_an_address_has_it_whole() {
    // mov x8, #2; movk x8, #0x8000, lsl #48; adrp x0, 0x1000; add x0, x0, #0x10
    let operations = code("d2800048 f2f00008 90000000 91004000").operations();
    assert!(matches!(operations[1].copies, Some(Input::Constant(0x8000_0000_0000_0002))));
    assert!(matches!(operations[3].copies, Some(Input::Address(Address::Fixed(0x1010)))));
}

#[test]
fn stores_are_followed_through_copies_of_a_frame_address() {
    // sub sp, sp, #0x400; add x24, sp, #0x300; str x24, [sp, #8]; ldr x9, [sp, #8]; str x0, [x9, #64]
    let function = code("d11003ff 910c03f8 f90007f8 f94007e9 f9002120");
    let at_entry_only = |address| (address == 0x1000).then_some((Register::Sp, 0));
    let (accesses, _) = function.stack_accesses(&at_entry_only);
    assert_eq!(accesses.last().map(|it| (it.address, it.slot)), Some((0x1010, (None, -0xc0))));
}
