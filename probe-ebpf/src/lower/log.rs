//! Logs a program's steps, as records in aya-log's format.

use probe_common::plan::Width;

use super::Lowering;
use super::stmt::NO_WAKE_UP;
use crate::asm::Reg::{R0, R1, R2, R3};
use crate::asm::{Cond, Helper, Insn};
use crate::frame::Memory;
use crate::maps::MapId;

// The tags of a record's header.
const TARGET: u8 = 0;
const LEVEL: u8 = 1;
const MODULE: u8 = 2;
const FILE: u8 = 3;
const LINE: u8 = 4;
const ARGUMENTS: u8 = 5;
// The tags of its arguments.
const U32: u8 = 8;
const TEXT: u8 = 20;

const DEBUG: u8 = 4;
const LONGEST_TEXT: usize = 160;

/// A record that reads `site N: TEXT`, and the offset of N in it.
fn record(text: &str) -> (Vec<u8>, u32) {
    let mut bytes = vec![0; 2];
    let mut item = |tag: u8, value: &[u8]| {
        bytes.push(tag);
        bytes.extend((value.len() as u16).to_le_bytes());
        bytes.extend(value);
        (bytes.len() - value.len()) as u32
    };
    item(TARGET, b"");
    item(LEVEL, &[DEBUG]);
    item(MODULE, b"");
    item(FILE, b"");
    item(LINE, &0u32.to_le_bytes());
    item(ARGUMENTS, &3u32.to_le_bytes());
    item(TEXT, b"site ");
    let site = item(U32, &[0; 4]);
    item(TEXT, format!(": {}", &text[..text.floor_char_boundary(LONGEST_TEXT)]).as_bytes());
    let size = (bytes.len() as u16).to_le_bytes();
    bytes[..2].copy_from_slice(&size);
    (bytes, site)
}

impl Lowering<'_> {
    pub(super) fn log(&mut self, text: &str) {
        let Some(site) = self.logs_as else { return };
        let (bytes, site_offset) = record(text);
        let (size, full) = (bytes.len() as u32, self.asm.label());
        let reserved = Memory { base: R0, offset: 0 };
        self.asm.note(format!("log: {text}"));
        self.asm.push(Insn::Map(R1, MapId::Logs));
        self.asm.constant(R2, size.into());
        self.asm.mov(R3, 0);
        self.asm.call(Helper::RingbufReserve);
        self.asm.branch(Cond::Eq, R0, 0, full);
        self.write_bytes(reserved, &bytes);
        self.site_constant(R1, site);
        self.store(Width::W32, reserved.plus(site_offset), R1);
        self.asm.mov(R1, R0);
        self.asm.mov(R2, NO_WAKE_UP);
        self.asm.call(Helper::RingbufSubmit);
        self.asm.bind(full);
    }
}
