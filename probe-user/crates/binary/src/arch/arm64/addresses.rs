//! The addresses that code names, and the tables of its `switch`es.
//!
//! An address takes two instructions, and a `switch` several, so the code is read in its order with
//! what each register is known to hold:
//!
//! ```text
//!   adrp x1, PAGE                x1 has a page
//!   add  x1, x1, #N              an address
//!   ldrb w0, [x1, w0, uxtw]      x0 has an entry of the table there
//!   adr  x2, BASE
//!   add  x0, x2, w0, sxtb #2     a case
//!   br   x0
//! ```

use probe_common::arch::{Arch, Register};
use rustc_hash::FxHashMap;
use yaxpeax_arm::armv8::a64::{Opcode, Operand, ShiftStyle};

use super::decode::Decoded;
use super::slot_calls::name_slots_of_branches;
use super::{Code, general, immediate};
use crate::arch::effects::RegisterSet;
use crate::arch::{Flow, Instruction, SwitchTable, Taken};

#[derive(Clone, Copy, PartialEq)]
enum Held {
    Page(u64),
    Address(u64),
    /// It was loaded from the table at this address.
    Entry {
        table: u64,
        size: u8,
        is_signed: bool,
    },
    /// The sum of two registers, with its table if it is known to be a case.
    Sum(Option<SwitchTable>),
}

pub(super) struct Reading {
    pub instruction: Instruction,
    /// The address that it completes, or loads a word from.
    pub taken: Option<Taken>,
    pub named: Option<u64>,
    /// For an indirect jump, what it jumps to.
    target: Option<Held>,
    /// For an indirect call or jump, the register that it goes by.
    pub through: Option<Register>,
    pub writes: RegisterSet,
}

/// What a block starts with if nothing falls into it.
#[derive(Clone, Copy, PartialEq)]
enum Guesses {
    /// What the first jump to it had, or nothing.
    None,
    /// The latest address that each register has had. Compilers set one up long before its use, and
    /// a search for all of them must miss none.
    Made,
}

type Registers = [Option<Held>; Register::COUNT];

impl Code<'_> {
    fn readings(self) -> Vec<Reading> {
        self.read(Guesses::Made)
    }

    /// Like [`Self::references`], without any address that rests on a guess.
    pub(super) fn sure_references(self) -> Vec<(Instruction, Option<u64>)> {
        self.read(Guesses::None).into_iter().map(|it| (it.instruction, it.named)).collect()
    }

    fn read(self, guesses: Guesses) -> Vec<Reading> {
        let (mut held, mut latest): (Registers, Registers) = ([None; _], [None; _]);
        let mut at_targets = FxHashMap::default();
        let read = |one: Decoded| {
            let (instruction, result) = (one.summary(), result_of(&one, &held));
            let of = |register: Option<Register>| held[register? as usize];
            let in_page = one.addressing().and_then(|it| match of(Some(it.base))? {
                Held::Page(page) if it.index.is_none() => Some(page.wrapping_add_signed(it.offset)),
                // Go's assembler completes a variable's address in a register of its own.
                Held::Address(address) if (it.base, it.index) == (Register::X27, None) => {
                    Some(address.wrapping_add_signed(it.offset))
                }
                _ => None,
            });
            let taken = match result {
                Some(Held::Address(address)) if one.opcode != Opcode::ORR => {
                    Some(Taken::Relative(address))
                }
                _ => in_page.filter(|_| one.opcode == Opcode::LDR).map(Taken::FromSlot),
            };
            let named = match (&taken, one.stub) {
                (_, Some((slot, _))) => Some(slot),
                (Some(Taken::Relative(address)), _) => Some(*address),
                _ => in_page.or(one.relative().filter(|_| one.opcode != Opcode::ADRP)),
            };
            let target =
                of(general(one.operands[0])).filter(|_| instruction.flow == Flow::IndirectJump);
            let is_indirect = matches!(instruction.flow, Flow::IndirectJump | Flow::Call(None));
            let (through, writes) =
                (general(one.operands[0]).filter(|_| is_indirect), one.effects().writes);
            for register in writes.among(Arch::Arm64.register_list()) {
                held[register as usize] = None;
            }
            if let Some(register) = general(one.operands[0]).filter(|_| result.is_some()) {
                held[register as usize] = result;
                let is_address = matches!(result, Some(Held::Page(_) | Held::Address(_)));
                if is_address && guesses == Guesses::Made {
                    latest[register as usize] = result;
                }
            }
            if let Some(to) = instruction.jump_target().filter(|_| guesses == Guesses::None) {
                keep_common(at_targets.entry(to).or_insert(held), &held);
            }
            match at_targets.remove(&instruction.end()) {
                by_jumps if !instruction.falls_through() => held = by_jumps.unwrap_or(latest),
                Some(by_jumps) => keep_common(&mut held, &by_jumps),
                None => {}
            }
            Reading { instruction, taken, named, target, through, writes }
        };
        let mut all = Vec::from_iter(self.instructions().map(read));
        // The base of a `switch` is code, and no pointer to it gets out.
        for table in Vec::from_iter(tables_of(&all).flatten().filter(|it| it.base != it.address)) {
            let takers =
                all.iter_mut().filter(|it| it.taken.is_some() && it.named == Some(table.base));
            takers.for_each(|it| (it.taken, it.named) = (None, None));
        }
        all
    }

    pub fn references(self, _is_fixed: bool) -> Vec<(Instruction, Option<u64>)> {
        let mut all = self.readings();
        name_slots_of_branches(&mut all);
        all.into_iter().map(|it| (it.instruction, it.named)).collect()
    }

    pub fn addresses_named(self, _is_fixed: bool) -> Vec<u64> {
        let others = self.readings().into_iter().filter(|it| it.instruction.flow == Flow::Next);
        others.filter_map(|it| it.named).collect()
    }

    pub fn addresses_taken(self) -> Vec<Taken> {
        self.readings().into_iter().filter_map(|it| it.taken).collect()
    }

    pub fn switch_jumps(self) -> Vec<u64> {
        let jumps =
            self.readings().into_iter().filter(|it| matches!(it.target, Some(Held::Sum(_))));
        jumps.map(|it| it.instruction.address).collect()
    }

    pub fn switch_tables(self, _is_fixed: bool) -> Option<Vec<SwitchTable>> {
        tables_of(&self.readings()).collect()
    }

    pub fn table_jumps(self) -> Vec<(u64, u64)> {
        let through_table = |it: Reading| match it.target? {
            Held::Entry { table, size: 8, .. } => Some((it.instruction.address, table)),
            _ => None,
        };
        self.readings().into_iter().filter_map(through_table).collect()
    }
}

/// Where two ways join, only what both agree on is known.
fn keep_common(registers: &mut Registers, others: &Registers) {
    for (own, other) in registers.iter_mut().zip(others) {
        own.take_if(|own| Some(*own) != *other);
    }
}

fn tables_of(readings: &[Reading]) -> impl Iterator<Item = Option<SwitchTable>> {
    readings
        .iter()
        .filter_map(|it| if let Some(Held::Sum(table)) = it.target { Some(table) } else { None })
}

/// What an instruction leaves in its first operand.
fn result_of(one: &Decoded, held: &Registers) -> Option<Held> {
    use Opcode::{ADD, ADR, ADRP, LDR, LDRB, LDRH, LDRSB, LDRSH, LDRSW, ORR};
    let [_, first, second, _] = one.operands;
    let of = |operand| held[general(operand)? as usize];
    match (one.opcode, of(first), second) {
        (ADRP, ..) => one.relative().map(Held::Page),
        (ADR, ..) => one.relative().map(Held::Address),
        (ORR, ..) if one.source().is_some() => of(second),
        (ADD, base, Operand::RegShift(style, shift, ..)) => {
            Some(Held::Sum(match (base, of(second)) {
                (Some(Held::Address(base)), Some(Held::Entry { table, size, is_signed })) => {
                    let is_signed = is_signed
                        || matches!(style, ShiftStyle::SXTB | ShiftStyle::SXTH | ShiftStyle::SXTW);
                    Some(SwitchTable { address: table, entry_size: size, is_signed, shift, base })
                }
                _ => None,
            }))
        }
        (ADD, Some(Held::Page(page)), _) => {
            Some(Held::Address(page.wrapping_add(immediate(second)?)))
        }
        (LDR | LDRB | LDRH | LDRSB | LDRSH | LDRSW, ..) => {
            let (_, access) =
                one.accesses().pop().filter(|(_, it)| it.is_indexed && it.size <= 8)?;
            let Held::Address(table) = held[access.base? as usize]? else { return None };
            let is_signed = matches!(one.opcode, LDRSB | LDRSH | LDRSW);
            Some(Held::Entry { table, size: access.size as u8, is_signed })
        }
        _ => None,
    }
}
