//! Decodes and prints instructions.

use std::collections::BTreeSet;

use probe_common::arch::Register;
use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::{self, InstDecoder, Opcode, Operand};

use super::classes::Class;
use super::{Code, Condition, SIZE, general, immediate};
use crate::arch::walk::Step;
use crate::arch::{Flow, Instruction, Thunk};

const NOP: u32 = 0xd503_201f;
/// `add x16, x16, #N`, without its number.
const STUB_ADD: u32 = 0x9100_0210;
const STUB_AUTHENTICATION: u32 = 0xd503_219f;
/// `br x17`.
const STUB_JUMP: u32 = 0xd61f_0220;

#[derive(Clone, Copy)]
pub(super) struct Decoded {
    pub address: u64,
    pub word: u32,
    /// `Invalid` also for an instruction that the decoder doesn't know, as all of SVE are.
    pub opcode: Opcode,
    pub operands: [Operand; 4],
    /// For the start of a PLT stub, the GOT entry that it jumps through, and its length in bytes.
    pub stub: Option<(u64, u8)>,
}

impl Decoded {
    fn of(word: u32, address: u64) -> Self {
        let known = InstDecoder::default().decode(&mut U8Reader::new(&word.to_le_bytes())).ok();
        let a64::Instruction { opcode, operands } = known.unwrap_or_default();
        Self { address, word, opcode, operands, stub: None }
    }

    /// Whether it is data, or lies in a part of the encoding that has no instructions.
    pub fn is_unallocated(&self) -> bool {
        let group = self.word >> 25 & 0xf;
        let is_matrix = group == 0 && self.word >> 31 == 1;
        self.opcode == Opcode::Invalid && matches!(group, 0 | 1 | 3 | 10 | 11) && !is_matrix
    }

    pub fn is_load_or_store(&self) -> bool {
        Class::LOAD_OR_STORE.has(self.word)
    }

    /// The address that it names by a distance from its own.
    pub fn relative(&self) -> Option<u64> {
        let from = if self.opcode == Opcode::ADRP { self.address & !0xfff } else { self.address };
        self.operands.iter().find_map(|operand| match operand {
            Operand::PCOffset(distance) => Some(from.wrapping_add_signed(*distance)),
            _ => None,
        })
    }

    /// The size of the constant that it loads from beside the code.
    fn literal_size(&self) -> Option<u64> {
        let is_wide_vector = self.word >> 26 == 0b10_0111;
        let size = if is_wide_vector { 16 } else { 4 << (self.word >> 30 & 1) };
        self.relative().filter(|_| self.is_load_or_store()).map(|_| size)
    }

    pub fn summary(&self) -> Instruction {
        let len = self.stub.map_or(SIZE as u8, |(_, len)| len);
        Instruction { address: self.address, len, flow: self.flow(), is_nop: self.word == NOP }
    }

    fn flow(&self) -> Flow {
        use Opcode::{
            B, BL, BLR, BLRAA, BLRAAZ, BLRAB, BLRABZ, BR, BRAA, BRAAZ, BRAB, BRABZ, BRK, DRPS,
            ERET, ERETAA, ERETAB, HLT, RET, RETAA, RETAASPPC, RETAASPPCR, RETAB, RETABSPPC,
            RETABSPPCR, UDF,
        };
        let target = self.relative().unwrap_or(0);
        match self.opcode {
            _ if let Some((slot, _)) = self.stub => Flow::JumpThroughSlot(slot),
            B => Flow::Jump(target),
            BL => Flow::Call(Some(target)),
            BLR | BLRAA | BLRAAZ | BLRAB | BLRABZ => Flow::Call(None),
            BR | BRAA | BRAAZ | BRAB | BRABZ => Flow::IndirectJump,
            RET | RETAA | RETAB | RETAASPPC | RETABSPPC | RETAASPPCR | RETABSPPCR => Flow::Return,
            BRK | HLT | UDF | ERET | ERETAA | ERETAB | DRPS => Flow::Stop,
            _ if let Some(condition) = Condition::of_branch(self) => {
                Flow::Branch { target, condition }
            }
            _ if self.is_unallocated() => Flow::Stop,
            _ => Flow::Next,
        }
    }

    fn text(&self) -> String {
        let text = a64::Instruction { opcode: self.opcode, operands: self.operands }.to_string();
        match (text.split_once('$'), self.relative()) {
            _ if self.opcode == Opcode::Invalid => format!(".inst {:#010x}", self.word),
            _ if self.word & !0xc0 == 0xd503_241f => {
                ["bti", "bti c", "bti j", "bti jc"][(self.word >> 6 & 3) as usize].into()
            }
            (Some((start, _)), Some(target)) => format!("{start}{target:#x}"),
            _ => text,
        }
    }
}

impl<'a> Code<'a> {
    pub(super) fn words(self) -> impl Iterator<Item = (u64, u32)> + 'a {
        let words = self.0.bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes);
        (0..).map(move |at| self.address.wrapping_add(SIZE * at)).zip(words)
    }

    /// A constant that an earlier instruction loads is data, whatever it looks like. The jump of a PLT
    /// stub is one instruction, as it is on x86-64.
    pub(super) fn instructions(self) -> impl Iterator<Item = Decoded> + 'a {
        let (mut words, mut literals) = (self.words(), BTreeSet::new());
        std::iter::from_fn(move || {
            let (address, word) = words.next()?;
            let mut one = Decoded::of(if literals.remove(&address) { 0 } else { word }, address);
            if let Some((start, size)) = one.relative().zip(one.literal_size()) {
                literals.extend((0..size / SIZE).map(|at| start.wrapping_add(SIZE * at)));
            }
            one.stub = self.stub_at(&one);
            one.stub.iter().for_each(|(_, len)| _ = words.nth(usize::from(*len) / 4 - 2));
            Some(one)
        })
    }

    /// `adrp x16, PAGE; ldr x17, [x16, #N]; add x16, x16, #N; br x17`
    fn stub_at(self, first: &Decoded) -> Option<(u64, u8)> {
        (first.opcode == Opcode::ADRP && general(first.operands[0]) == Some(Register::X16))
            .then_some(())?;
        let mut words = Self(self.starting_at(first.address)).words().skip(2);
        let (address, add) = words.next().filter(|(_, word)| word & 0xffc0_03ff == STUB_ADD)?;
        let (last, jump) = words.find(|(_, word)| *word != STUB_AUTHENTICATION)?;
        let slot =
            first.relative()?.wrapping_add(immediate(Decoded::of(add, address).operands[2])?);
        let len = u8::try_from(last.wrapping_sub(first.address) + SIZE).ok()?;
        (jump == STUB_JUMP).then_some((slot, len))
    }

    pub fn decode(self) -> Vec<Instruction> {
        self.instructions().map(|one| one.summary()).collect()
    }

    pub fn steps(self) -> Box<dyn Iterator<Item = Step> + 'a> {
        Box::new(
            self.instructions().map(|one| (!one.is_unallocated()).then(|| (one.summary(), None))),
        )
    }

    pub fn disassemble(self) -> Vec<(u64, String)> {
        self.words().map(|(address, word)| (address, Decoded::of(word, address).text())).collect()
    }

    pub fn mnemonic(self) -> String {
        let text = self.instructions().next().map(|one| one.text()).unwrap_or_default();
        text.split(' ').next().unwrap_or_default().to_owned()
    }

    pub fn calls_of(self, function: u64) -> Vec<u64> {
        let is_call = |(address, word): &(u64, u32)| {
            let distance = (word << 6).cast_signed() >> 4;
            word >> 26 == 0b10_0101 && address.wrapping_add_signed(distance.into()) == function
        };
        self.words().filter(is_call).map(|(address, _)| address.wrapping_add(SIZE)).collect()
    }

    pub fn looks_like_entry(self) -> bool {
        false
    }

    /// arm64 has no retpolines.
    pub fn thunk(self) -> Option<Thunk> {
        None
    }
}
