//! The memory that one record shows, and how much of it can be believed.

use std::ops::Range;

use probe_common::Status;
use probe_common::arch::{Register, SMALLEST_PAGE};
use probe_common::eval::COMM_SIZE;
use probe_common::eval::padded_comm;
use probe_common::plan::Side;
use probe_common::record::until_nul;
use probe_host::sys::perf_record::Cursor;
use rustc_hash::FxHashMap;

use super::address::{Address, Base};
use super::fetch::Argument;

/// What Linux 6.1 to 6.4 put in place of a string that a kprobe couldn't read.
const FAULT_TEXT: &[u8] = b"(fault)\0";
/// The kernel cuts a string at about this length.
const LONGEST_TEXT: usize = 4095;

/// It is loaded anew for each record, and keeps its allocations.
#[derive(Debug, Default)]
pub(super) struct Snapshot {
    record: Vec<u8>,
    pub(super) registers: FxHashMap<Register, u64>,
    pub(super) comm: Option<[u8; COMM_SIZE]>,
    /// Where each string argument's text is in the record; empty if it failed.
    texts: Vec<Range<usize>>,
    stretches: Vec<Stretch>,
    /// The numbers of the pages that could be read, and of those where a check failed.
    readable: Vec<u64>,
    faulted: Vec<u64>,
}

#[derive(Debug)]
struct Stretch {
    address: u64,
    /// In the record.
    bytes: Range<usize>,
    /// So many bytes are read, or fail, as one.
    unit: u64,
    /// But of a unit that runs into a hole, the bytes before the hole are there.
    keeps_start: bool,
}

/// Where a probe's arguments are in its records.
pub(super) struct Layout<'a> {
    pub(super) side: Side,
    pub(super) arguments: &'a [Argument],
    pub(super) start: usize,
    /// See [`probe_common::arch::Arch::copies_up_to_hole`].
    pub(super) copies_up_to_hole: bool,
}

impl Layout<'_> {
    /// Each argument, with its bytes in a record.
    fn fields(&self) -> impl Iterator<Item = (&Argument, Range<usize>)> {
        self.arguments.iter().scan(self.start, |end, argument| {
            let start = std::mem::replace(end, *end + argument.size() as usize);
            Some((argument, start..*end))
        })
    }
}

impl Snapshot {
    pub(super) fn clear(&mut self) {
        self.registers.clear();
        self.comm = None;
        self.stretches.clear();
        self.readable.clear();
        self.faulted.clear();
    }

    /// Takes in a record, after `clear` and with the instruction pointer set.
    pub(super) fn load(&mut self, record: &[u8], layout: &Layout<'_>, anchors: &[u64]) {
        self.record.clear();
        self.record.extend_from_slice(record);
        if layout.fields().any(|(_, bytes)| bytes.end > record.len()) {
            return;
        }
        self.find_texts(layout);
        // A very long string gets no room of its own, and takes that of the strings after it.
        let mut cut_at = None;
        if let (Some(Argument::Comm), Some(comm)) = (layout.arguments.last(), self.texts.last()) {
            cut_at = comm.is_empty().then_some(comm.start);
            self.comm = cut_at.is_none().then(|| padded_comm(until_nul(&record[comm.clone()])));
        }
        // An address is known only once the pointers on the way to it are.
        let deepest = layout.arguments.iter().map(Argument::depth).max().unwrap_or(0);
        for depth in 0..=deepest {
            let mut strings = 0;
            for (argument, bytes) in layout.fields() {
                let text = self.texts.get(strings).cloned().unwrap_or_default();
                strings += usize::from(argument.is_string());
                if argument.depth() != depth {
                    continue;
                }
                if let Argument::Register(register) = argument {
                    self.registers
                        .extend(Some(*register).zip(Cursor(&record[bytes.clone()]).u64()));
                }
                let Some(address) = argument.address().and_then(|at| self.resolve(at, anchors))
                else {
                    continue;
                };
                let is_cut = cut_at == Some(text.end);
                match argument {
                    Argument::Numbers { width, count, .. } => {
                        self.add_numbers(layout, address, bytes, *width, *count);
                    }
                    Argument::Word(_) => {
                        let last_set = record[bytes].iter().rposition(|byte| *byte != 0);
                        last_set.into_iter().for_each(|last| self.prove(address, last as u64 + 1));
                    }
                    // After a word that was not zero it may fail too, but then the page is proven.
                    Argument::Echo { .. } if record[bytes.start] == 0 => self.fail_word(address),
                    Argument::Echo { .. } => self.prove(address, 8),
                    Argument::SymbolCheck(_) if text.is_empty() && !is_cut => {
                        self.fail_word(address)
                    }
                    _ if text.is_empty() || record[text.clone()] == *FAULT_TEXT => {
                        self.faulted.extend((!is_cut).then_some(address / SMALLEST_PAGE));
                    }
                    Argument::ZeroCheck(_) | Argument::SymbolCheck(_) => self.prove(address, 8),
                    _ => self.add_text(address, text, is_cut),
                }
            }
        }
    }

    /// A word that lies in two pages doesn't tell which of them failed.
    fn fail_word(&mut self, address: u64) {
        self.faulted.extend(
            (address % SMALLEST_PAGE <= SMALLEST_PAGE - 8).then_some(address / SMALLEST_PAGE),
        );
    }

    fn find_texts(&mut self, layout: &Layout<'_>) {
        self.texts.clear();
        for (_, field) in layout.fields().filter(|(argument, _)| argument.is_string()) {
            let text = text_at(&self.record, field.start);
            // Where a pointer on the way fails, Linux 6.5 and later leave a length in the field.
            // That the next string starts at the same place tells that there is no text.
            if let Some(before) = self.texts.last_mut() {
                before.end = before.end.min(text.start).max(before.start);
            }
            self.texts.push(text);
        }
    }

    fn add_numbers(
        &mut self,
        layout: &Layout<'_>,
        address: u64,
        bytes: Range<usize>,
        width: u32,
        count: u32,
    ) {
        if layout.side == Side::User {
            // A uprobe gives zeros for the bytes that it can't read, so any other byte
            // proves its page, and in one number also the page before.
            let in_first_page = bytes.len().min((SMALLEST_PAGE - address % SMALLEST_PAGE) as usize);
            let (first, second) = self.record[bytes.clone()].split_at(in_first_page);
            let [first, second] = [first, second].map(|part| part.iter().any(|byte| *byte != 0));
            let page = address / SMALLEST_PAGE;
            self.readable.extend((first || (second && count == 1)).then_some(page));
            self.readable.extend(second.then_some(page + 1));
        }
        // Kernels that are too old for arrays may stop short of the hole on any architecture.
        let keeps_start = layout.side == Side::User && layout.copies_up_to_hole && count > 1;
        self.stretches.push(Stretch { address, bytes, unit: width.into(), keeps_start });
    }

    fn add_text(&mut self, address: u64, mut text: Range<usize>, is_cut: bool) {
        if is_cut || text.len() >= LONGEST_TEXT {
            // The last byte is a NUL of the kernel's making.
            text.end -= 1;
        }
        self.prove(address, text.len().max(1) as u64);
        self.stretches.push(Stretch { address, bytes: text, unit: 1, keeps_start: false });
    }

    fn prove(&mut self, address: u64, len: u64) {
        self.readable
            .extend(address / SMALLEST_PAGE..=address.saturating_add(len - 1) / SMALLEST_PAGE);
    }

    fn resolve(&self, address: &Address, anchors: &[u64]) -> Option<u64> {
        let base = match &address.base {
            Base::Zero => 0,
            Base::Register(register) => *self.registers.get(register)?,
            Base::Anchor(anchor) => {
                *anchors.get(anchor.index()).filter(|address| **address != 0)?
            }
            Base::Word(pointer) => {
                let mut word = [0; 8];
                self.read(self.resolve(pointer, anchors)?, &mut word).ok()?;
                u64::from_le_bytes(word)
            }
        };
        Some(base.wrapping_add_signed(address.offset))
    }

    pub(super) fn read(&self, mut address: u64, mut into: &mut [u8]) -> Result<(), Status> {
        while !into.is_empty() {
            let known = self.known_from(address)?;
            let (filled, rest) = into.split_at_mut(known.len().min(into.len()));
            filled.copy_from_slice(&known[..filled.len()]);
            (address, into) = (address.wrapping_add(filled.len() as u64), rest);
        }
        Ok(())
    }

    /// One byte or more from this address on, or why the record doesn't have it.
    pub(super) fn known_from(&self, address: u64) -> Result<&[u8], Status> {
        let known = self.stretches.iter().find_map(|stretch| self.known_in(stretch, address));
        known.ok_or_else(|| {
            let page = address / SMALLEST_PAGE;
            let failed = self.faulted.contains(&page) && !self.readable.contains(&page);
            if failed || page == 0 { Status::Fault } else { Status::Unsupported }
        })
    }

    fn known_in(&self, stretch: &Stretch, address: u64) -> Option<&[u8]> {
        let bytes = &self.record[stretch.bytes.clone()];
        let skipped = address.checked_sub(stretch.address).filter(|n| *n < bytes.len() as u64)?;
        let first_page = (address - skipped % stretch.unit) / SMALLEST_PAGE;
        let end_page = (first_page..).find(|page| !self.readable.contains(page))?;
        let readable = end_page.saturating_mul(SMALLEST_PAGE).saturating_sub(stretch.address);
        let spoilt = if stretch.keeps_start { 0 } else { readable % stretch.unit };
        let end = (readable - spoilt).min(bytes.len() as u64);
        bytes.get(skipped as usize..end as usize).filter(|known| !known.is_empty())
    }
}

/// Where the string that a field points to lies in the record, with its NUL. Empty if it failed.
fn text_at(record: &[u8], field: usize) -> Range<usize> {
    let location = record.get(field..).and_then(|rest| Cursor(rest).u32()).unwrap_or(0) as usize;
    let (start, len) = (location & 0xffff, location >> 16);
    if start + len <= record.len() { start..start + len } else { 0..0 }
}
