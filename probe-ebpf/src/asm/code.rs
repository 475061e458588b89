//! A finished program: its bytes, where they refer to maps, and its listing.

use std::collections::{HashMap, HashSet};
use std::fmt;

use probe_common::plan::Width;

use super::{Insn, Label, Near, Operand, Reg, flow};
use crate::Error;
use crate::maps::MapId;

const SLOT: usize = 8;

// The parts of an opcode.
const LOAD_WIDE: u8 = 0x18;
const LOAD: u8 = 0x61;
const STORE_IMMEDIATE: u8 = 0x62;
const STORE: u8 = 0x63;
const ATOMIC: u8 = 0xdb;
const ALU: u8 = 0x07;
const JUMP: u8 = 0x05;
const FROM_REGISTER: u8 = 0x08;
const NEGATE: u8 = 0x87;
const MOVE_32: u8 = 0xbc;
const TO_BIG_ENDIAN: u8 = 0xdc;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

const FETCH_ADD: i32 = 0x01;
const COMPARE_EXCHANGE: i32 = 0xf1;

// What a wide load's source field says of its constant.
const IS_MAP: u8 = 1;
const IS_MAP_VALUE: u8 = 2;
const IS_BTF_ID: u8 = 3;
const IS_FUNCTION: u8 = 4;
/// A call's source field, where it calls no helper.
const CALLS_FUNCTION: u8 = 1;

#[derive(Clone, Copy, Debug)]
pub struct Function {
    /// The index of its first instruction.
    pub start: u32,
    /// The verifier checks it once, by its type, and not at each call.
    pub is_global: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Code {
    insns: Vec<Insn>,
    bytes: Vec<u8>,
    map_uses: Vec<(usize, MapId)>,
    function_starts: Vec<Function>,
}

impl Code {
    pub(super) fn new(functions: Vec<Vec<Insn>>) -> Result<Self, Error> {
        let slots = flow::label_slots(functions.iter().flatten());
        let mut code = Self::default();
        let callee = |insn: &Insn| match insn {
            Insn::CallFunction(label) => slots.get(label).copied(),
            _ => None,
        };
        let globals: HashSet<usize> = functions.iter().flatten().filter_map(callee).collect();
        for function in functions {
            let start = code.bytes.len() / SLOT;
            let is_global = globals.contains(&start);
            code.function_starts.push(Function { start: start as u32, is_global });
            function.iter().try_for_each(|insn| code.encode(insn, &slots))?;
            code.insns.extend(function);
        }
        Ok(code)
    }

    /// The instructions, with the maps yet to be filled in.
    #[cfg(test)]
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The byte offset of each instruction that names a map.
    pub(crate) fn map_uses(&self) -> &[(usize, MapId)] {
        &self.map_uses
    }

    /// The instructions as the kernel takes them, given each map's file descriptor.
    pub fn linked(&self, descriptor: impl Fn(MapId) -> i32) -> Vec<u8> {
        let mut bytes = self.bytes.clone();
        for (at, map) in &self.map_uses {
            let is_value = matches!(map, MapId::Control | MapId::Scope);
            if is_value {
                bytes.copy_within(at + 4..at + SLOT, at + SLOT + 4);
            }
            bytes[at + 1] |= if is_value { IS_MAP_VALUE } else { IS_MAP } << 4;
            bytes[at + 4..at + SLOT].copy_from_slice(&descriptor(*map).to_le_bytes());
        }
        bytes
    }

    /// The program's own function, then those that it calls or passes to helpers.
    pub fn function_starts(&self) -> &[Function] {
        &self.function_starts
    }

    fn encode(&mut self, insn: &Insn, slots: &HashMap<Label, usize>) -> Result<(), Error> {
        let next = self.bytes.len() / SLOT + 1;
        let distance = |label| {
            slots.get(label).map(|slot| *slot as i32 - next as i32).ok_or(Error::JumpTooFar)
        };
        let near = |label| i16::try_from(distance(label)?).map_err(|_| Error::JumpTooFar);
        match insn {
            Insn::Alu(op, to, from) => self.with_operand(ALU | *op as u8, *to, *from, 0),
            Insn::Negate(reg) => self.slot(NEGATE, *reg, 0, 0, 0),
            Insn::Low32(reg) => self.slot(MOVE_32, *reg, *reg as u8, 0, 0),
            Insn::Swap(reg, width) => self.slot(TO_BIG_ENDIAN, *reg, 0, 0, width.bits().into()),
            Insn::Wide(reg, value) => self.wide(*reg, 0, *value),
            Insn::Map(reg, map) => self.map(*reg, *map, 0),
            Insn::Control(reg, offset) => self.map(*reg, MapId::Control, *offset),
            Insn::KernelVariable(reg, id) => self.wide(*reg, IS_BTF_ID, (*id).into()),
            Insn::Function(reg, label) => {
                self.wide(*reg, IS_FUNCTION, distance(label)?.cast_unsigned().into());
            }
            Insn::Load(width, to, Near(base, offset)) => {
                self.slot(LOAD | size(*width), *to, *base as u8, *offset, 0);
            }
            Insn::Store(width, Near(base, offset), Operand::Reg(from)) => {
                self.slot(STORE | size(*width), *base, *from as u8, *offset, 0);
            }
            Insn::Store(width, Near(base, offset), Operand::Imm(value)) => {
                self.slot(STORE_IMMEDIATE | size(*width), *base, 0, *offset, *value);
            }
            Insn::AtomicAdd(Near(base, offset), from) => {
                self.slot(ATOMIC, *base, *from as u8, *offset, 0);
            }
            Insn::FetchAdd(Near(base, offset), from) => {
                self.slot(ATOMIC, *base, *from as u8, *offset, FETCH_ADD);
            }
            Insn::CompareExchange(Near(base, offset), from) => {
                self.slot(ATOMIC, *base, *from as u8, *offset, COMPARE_EXCHANGE);
            }
            Insn::Jump(label) => self.slot(JUMP, Reg::R0, 0, near(label)?, 0),
            Insn::Branch(cond, a, b, label) => {
                self.with_operand(JUMP | *cond as u8, *a, *b, near(label)?);
            }
            Insn::Call(helper) => self.slot(CALL, Reg::R0, 0, 0, *helper as i32),
            Insn::CallFunction(label) => {
                self.slot(CALL, Reg::R0, CALLS_FUNCTION, 0, distance(label)?);
            }
            Insn::Exit => self.slot(EXIT, Reg::R0, 0, 0, 0),
            Insn::Label(_)
            | Insn::Note(_)
            | Insn::ReadsStack(..)
            | Insn::WritesStack(..)
            | Insn::PrepareStack => {}
        }
        Ok(())
    }

    fn slot(&mut self, opcode: u8, to: Reg, source: u8, offset: i16, immediate: i32) {
        self.bytes.extend([opcode, to as u8 | source << 4]);
        self.bytes.extend(offset.to_le_bytes());
        self.bytes.extend(immediate.to_le_bytes());
    }

    fn with_operand(&mut self, opcode: u8, to: Reg, from: Operand, offset: i16) {
        match from {
            Operand::Reg(from) => self.slot(opcode | FROM_REGISTER, to, from as u8, offset, 0),
            Operand::Imm(value) => self.slot(opcode, to, 0, offset, value),
        }
    }

    fn wide(&mut self, to: Reg, source: u8, value: u64) {
        self.slot(LOAD_WIDE, to, source, 0, value as i32);
        self.slot(0, Reg::R0, 0, 0, (value >> 32) as i32);
    }

    fn map(&mut self, to: Reg, map: MapId, offset: u32) {
        self.map_uses.push((self.bytes.len(), map));
        self.wide(to, 0, offset.into());
    }
}

fn size(width: Width) -> u8 {
    match width {
        Width::W32 => 0x00,
        Width::W16 => 0x08,
        Width::W8 => 0x10,
        Width::W64 => 0x18,
    }
}

impl fmt::Display for Code {
    /// One instruction a line, numbered as the verifier's log numbers them.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = |insn: &Insn| insn.function().or(insn.target());
        let used: HashSet<Label> = self.insns.iter().filter_map(named).collect();
        let mut slot = 0;
        for insn in &self.insns {
            match insn {
                Insn::Label(label) if used.contains(label) => writeln!(f, "{insn}")?,
                Insn::Note(_) => writeln!(f, "       {insn}")?,
                _ if insn.slots() > 0 => writeln!(f, "{slot:5}  {insn}")?,
                _ => {}
            }
            slot += insn.slots();
        }
        Ok(())
    }
}
