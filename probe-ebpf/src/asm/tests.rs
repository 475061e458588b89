//! The assembler's encoding and its passes.

use super::Reg::{R0, R1, R2, R10};
use super::*;
use crate::maps::MapId;

fn assemble(write: impl FnOnce(&mut Assembler)) -> Code {
    let mut asm = Assembler::default();
    write(&mut asm);
    asm.finish().unwrap()
}

fn slots(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().map(|slot| u64::from_be_bytes(*slot)).collect()
}

#[test]
fn instructions_have_the_standard_encoding() {
    let code = assemble(|asm| {
        let end = asm.label();
        asm.load(Width::W16, R2, Near(R1, 112));
        asm.branch(Cond::SignedLt, R2, -1, end);
        asm.constant(R0, 0x1122_3344_5566_7788);
        asm.push(Insn::AtomicAdd(Near(R1, -8), R2));
        asm.bind(end);
        asm.exit(0);
    });
    let expected = [
        0x6912_7000_0000_0000,
        0xc502_0300_ffff_ffff,
        0x1800_0000_8877_6655,
        0x0000_0000_4433_2211,
        0xdb21_f8ff_0000_0000,
        0xb700_0000_0000_0000,
        0x9500_0000_0000_0000,
    ];
    assert_eq!(slots(code.bytes()), expected);
}

#[test]
fn linking_fills_in_maps_and_their_values() {
    let code = assemble(|asm| {
        asm.push(Insn::Map(R1, MapId::Books));
        asm.push(Insn::Control(R2, 16));
    });
    let linked = code.linked(|map| if map == MapId::Books { 7 } else { 9 });
    assert_eq!(slots(&linked), [0x1811_0000_0700_0000, 0, 0x1822_0000_0900_0000, 0x1000_0000]);
}

#[test]
fn dead_code_and_its_callbacks_are_dropped() {
    let code = assemble(|asm| {
        let end = asm.label();
        asm.jump(end);
        asm.begin_callback();
        asm.exit(1);
        let callback = asm.end_callback();
        asm.push(Insn::Function(R2, callback));
        asm.bind(end);
        asm.call(Helper::KtimeGetNs);
        asm.push(Insn::Exit);
    });
    assert_eq!(code.to_string(), "    0  call bpf_ktime_get_ns\n    1  exit\n");
}

#[test]
fn only_slots_that_a_path_leaves_unwritten_are_zeroed() {
    let code = assemble(|asm| {
        let join = asm.label();
        asm.push(Insn::PrepareStack);
        asm.store(Width::W64, Near(R10, -8), R1);
        asm.store(Width::W32, Near(R10, -24), R1);
        asm.branch(Cond::Eq, R1, 0, join);
        asm.store(Width::W64, Near(R10, -16), R1);
        asm.bind(join);
        asm.push(Insn::ReadsStack(-24, 24));
        asm.exit(0);
    });
    let listing = code.to_string();
    let zeroed = |offset: u8| listing.contains(&format!("(r10 - {offset}) = 0"));
    assert_eq!([8, 16, 24].map(zeroed), [false, true, true]);
}

#[test]
fn a_long_jump_reaches_its_target_over_bridges() {
    let code = assemble(|asm| {
        let end = asm.label();
        asm.branch(Cond::Eq, R1, 0, end);
        (0..100_000).for_each(|_| asm.alu(Alu::Add, R1, 1));
        asm.bind(end);
        asm.push(Insn::Exit);
    });
    let slots = code.bytes().as_chunks::<8>().0;
    let mut place = 0;
    while matches!(slots[place][0], 0x05 | 0x15) {
        place += 1 + usize::from(u16::from_le_bytes([slots[place][2], slots[place][3]]));
    }
    assert_eq!(place, slots.len() - 1);
}
