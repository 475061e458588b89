//! Turns reads of memory into an event's arguments, within the limits of tracefs.
//!
//! The kernel hides a failed read of a number, but reports that of a string. So beside the numbers
//! go *checks*: strings that are fetched only to learn whether a page can be read.
//!
//! The kernel bounds a string only at 4 KB. In a uprobe that overflows its buffer before Linux 6.12,
//! and in a kprobe it makes the kernel warn once the record is too large for perf. So strings are
//! fetched as arrays, but for one where that is sure to fit, and [`CheckKind`] has checks with a bound.
//!
//! A kernel pointer may lead to a device's registers, so a kprobe fetches no byte between or after
//! its numbers. Only a check may reach further, since the kernel reports no failed read of less than
//! 8 bytes (`process_fetch_insn_bottom`).

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use probe_common::arch::{Arch, Register, SMALLEST_PAGE};
use probe_common::eval::COMM_SIZE;
use probe_common::plan::Side;

use super::address::{Address, Base};
use super::definition::{AnchorNames, argument_text};
use super::features::Features;
use super::needs::Read;

/// The kernel takes 128; one is kept for the probe's number.
pub(super) const MOST_ARGUMENTS: usize = 127;
pub(super) const LONGEST_ARGUMENT: usize = 63;
pub(super) const ARGUMENT_TOO_LONG: &str =
    "the way to it takes more than the 63 characters of an argument";
pub(super) const LONGEST_ARRAY: u32 = 64;
/// The kernel's bound on one fetched string.
pub(super) const LONGEST_STRING: u32 = 4096;
const MOST_POINTERS: usize = 10;
/// The kernel takes lines of 4 KiB; this leaves room for names and the place.
const LONGEST_LINE: usize = 3000;
pub(super) const PADDING_SIZE: usize = 48;
/// The room that a symbol's name and offset are taken to need.
const SYMBOL_ROOM: u32 = 96;
/// A uprobe fetches ranges that lie closer than this as one, where that saves many arguments.
const SMALL_GAP: i64 = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Argument {
    Register(Register),
    /// `count` numbers of `width` bytes each.
    Numbers {
        at: Address,
        width: u32,
        count: u32,
    },
    Text(Address),
    /// Like `Text`, but wanted only for whether it succeeds.
    Check(Address),
    /// A uprobe's check. Its failed reads give zeros, so only zeros are in doubt: this succeeds if
    /// the 8 bytes there are real zeros.
    ZeroCheck(Address),
    /// A kprobe's check: the name of the symbol that the 8 bytes there point to, or else their
    /// value in hex. It succeeds if they can be read.
    SymbolCheck(Address),
    /// A kprobe's check: the 8 bytes there, in a field that the kernel has zeroed first. Any bit
    /// that is set proves the read. An `Echo` of the same address always follows it.
    Word(Address),
    /// The byte at `text_start` plus the word there, also in a zeroed field. If that word is a real
    /// zero, this is the first byte of the kernel's code.
    Echo {
        at: Address,
        text_start: i32,
    },
    /// A constant string. The kernel zeroes as many bytes at the start of an entry's record as its
    /// strings take, so this makes it zero the `Word` and `Echo` fields.
    Padding,
    /// Always the last string, so that it also tells whether the strings ran out of room.
    Comm,
}

impl Argument {
    /// Its bytes in the record's fixed part.
    pub(super) fn size(&self) -> u32 {
        match self {
            Self::Register(_) | Self::Word(_) => 8,
            Self::Numbers { width, count, .. } => width * count,
            Self::Echo { .. } => 1,
            _ => 4,
        }
    }

    /// Its bytes in the whole record, but for those of the traced memory's strings.
    fn usual_room(&self) -> u32 {
        self.size()
            + match self {
                Self::ZeroCheck(_) | Self::Comm => COMM_SIZE as u32,
                Self::SymbolCheck(_) => SYMBOL_ROOM,
                Self::Padding => PADDING_SIZE as u32,
                _ => 0,
            }
    }

    pub(super) fn is_string(&self) -> bool {
        !matches!(self, Self::Register(_) | Self::Numbers { .. }) && !self.needs_zeroed_field()
    }

    fn needs_zeroed_field(&self) -> bool {
        matches!(self, Self::Word(_) | Self::Echo { .. })
    }

    pub(super) fn address(&self) -> Option<&Address> {
        match self {
            Self::Numbers { at, .. }
            | Self::Text(at)
            | Self::Check(at)
            | Self::ZeroCheck(at)
            | Self::SymbolCheck(at)
            | Self::Word(at)
            | Self::Echo { at, .. } => Some(at),
            Self::Register(_) | Self::Padding | Self::Comm => None,
        }
    }

    /// 0 if it reads no memory, and else one more than the pointers on its way.
    pub(super) fn depth(&self) -> usize {
        self.address().map_or(0, |at| at.base.depth() + 1)
    }

    /// Whether the traced memory decides how long the record gets.
    pub(super) fn is_unbounded(&self) -> bool {
        matches!(self, Self::Text(_) | Self::Check(_))
    }
}

/// How a probe learns whether a page can be read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum CheckKind {
    /// In a uprobe, with [`Argument::ZeroCheck`].
    Zeros,
    /// With [`Argument::SymbolCheck`].
    Symbol,
    /// With [`Argument::Word`] and [`Argument::Echo`]. The kernel zeroes nothing for a return probe.
    Echo { text_start: i32 },
    /// With [`Argument::Check`], which has no bound, where the kernel offers nothing else.
    Text,
}

/// What is read through one base.
#[derive(Default)]
struct Object {
    ranges: Vec<Range<i64>>,
    texts: BTreeSet<i64>,
    /// The starts of the strings among the ranges.
    string_starts: BTreeSet<i64>,
}

pub(super) struct Fetcher<'a> {
    pub(super) side: Side,
    pub(super) is_return: bool,
    pub(super) features: Features,
    pub(super) anchors: &'a AnchorNames,
    pub(super) registers: BTreeSet<Register>,
    pub(super) comm: bool,
}

impl Fetcher<'_> {
    fn check_kind(&self) -> CheckKind {
        let features = self.features;
        match features.text_start {
            _ if self.side == Side::User => CheckKind::Zeros,
            _ if features.symbol_strings => CheckKind::Symbol,
            // Constant strings came with shared events.
            Some(text_start) if features.shared_events && !self.is_return => {
                CheckKind::Echo { text_start }
            }
            _ => CheckKind::Text,
        }
    }

    /// The arguments for these reads, or the limit in the way.
    pub(super) fn arguments(&self, reads: &[&Read]) -> Result<Vec<Argument>, &'static str> {
        let mut objects = BTreeMap::new();
        for read in reads {
            self.add_read(&mut objects, read)?;
        }
        let mut objects: Vec<_> = objects.into_iter().collect();
        objects.sort_by_key(|(base, _)| base.depth());

        // The record's header has the instruction pointer.
        let registers =
            self.registers.iter().filter(|register| **register != Arch::HOST.program_counter());
        let mut arguments: Vec<_> = registers.copied().map(Argument::Register).collect();
        for (base, object) in objects {
            let ranges = joined(object.ranges, 0);
            for range in &ranges {
                let has_string = object.string_starts.range(range.clone()).next().is_some();
                self.add_numbers(&mut arguments, &base, range, has_string);
            }
            arguments.extend(object.texts.iter().map(|offset| Argument::Text(base.at(*offset))));
            let mut points = self.check_points(&ranges);
            if matches!(self.check_kind(), CheckKind::Symbol | CheckKind::Echo { .. }) {
                // These read a whole word, which must not reach past the end of a mapping. An aligned
                // one doesn't, and a string, which may start anywhere, gets a second one before it.
                let wanted = joined(ranges, 1);
                points.iter_mut().for_each(|point| *point = word_around(*point, &wanted));
                points.extend(object.string_starts.iter().map(|start| start - 7));
                points.sort_unstable();
                points.dedup();
            }
            for offset in points {
                self.add_check(&mut arguments, base.at(offset));
            }
        }
        arguments.sort_by_key(|argument| !argument.needs_zeroed_field());
        let zeroed: u32 =
            arguments.iter().filter(|it| it.needs_zeroed_field()).map(Argument::size).sum();
        if zeroed > 0 {
            // The probe's number may come before them.
            let paddings = (zeroed as usize + size_of::<u32>()).div_ceil(PADDING_SIZE);
            arguments.extend(std::iter::repeat_n(Argument::Padding, paddings));
        }
        let has_strings = arguments.iter().any(Argument::is_string);
        if self.features.has_comm(self.side) && (self.comm || has_strings) {
            arguments.push(Argument::Comm);
        }
        self.within_limits(&arguments)?;
        Ok(arguments)
    }

    fn add_read(
        &self,
        objects: &mut BTreeMap<Base, Object>,
        read: &Read,
    ) -> Result<(), &'static str> {
        // The start of a string is worth having even where all of it can't fit.
        let most = if read.is_string { self.features.room_for_numbers() / 2 } else { u32::MAX };
        let mut ranges: BTreeMap<&Base, Vec<Range<i64>>> = BTreeMap::new();
        for address in &read.address.candidates {
            if address.as_constant().is_some_and(|address| address < SMALLEST_PAGE) {
                continue;
            }
            self.add_pointers(objects, address)?;
            let texts: usize = objects.values().map(|object| object.texts.len()).sum();
            let has_room = texts < self.features.room_for_strings(self.side);
            let object = objects.entry(address.base.clone()).or_default();
            // An array is no safer than a string where its check is one.
            let is_text = object.texts.contains(&address.offset)
                || has_room
                || self.check_kind() == CheckKind::Text;
            if read.is_string && is_text {
                object.texts.insert(address.offset);
            } else {
                object.string_starts.extend(read.is_string.then_some(address.offset));
                let end = address.offset.saturating_add(read.len.min(most).into());
                ranges.entry(&address.base).or_default().push(address.offset..end);
            }
        }
        let gap = if self.side == Side::User { SMALL_GAP } else { 1 };
        for (base, ranges) in ranges {
            objects.entry(base.clone()).or_default().ranges.extend(joined(ranges, gap));
        }
        Ok(())
    }

    /// Adds the pointers on the way to an address: its memory is of no use without knowing where it is.
    fn add_pointers(
        &self,
        objects: &mut BTreeMap<Base, Object>,
        address: &Address,
    ) -> Result<(), &'static str> {
        match &address.base {
            Base::Zero => Ok(()),
            // In a kprobe it is one byte too far, or in a trampoline.
            Base::Register(register)
                if *register == Arch::HOST.program_counter() && self.side == Side::Kernel =>
            {
                Err("a kprobe can't read relative to the program counter")
            }
            _ if address.offset.unsigned_abs() >= 0x7fff_0000 => {
                Err("its offset takes more than 32 bits")
            }
            base if base.depth() > MOST_POINTERS => Err("it lies behind more than 10 pointers"),
            Base::Register(_) | Base::Anchor(_) => Ok(()),
            Base::Word(pointer) => {
                let range = pointer.offset..pointer.offset.saturating_add(8);
                objects.entry(pointer.base.clone()).or_default().ranges.push(range);
                self.add_pointers(objects, pointer)
            }
        }
    }

    fn add_numbers(
        &self,
        arguments: &mut Vec<Argument>,
        base: &Base,
        range: &Range<i64>,
        has_string: bool,
    ) {
        let len = length(range);
        // Where an element fails as a whole, small ones save more at a page's end.
        let fails_whole = self.side == Side::Kernel || !self.features.copies_up_to_hole;
        let may_meet_hole = self.side == Side::Kernel || has_string;
        let bytewise = fails_whole && may_meet_hole && self.features.arrays && len <= 320;
        let width = match len {
            1 | 2 | 4 | 8 => len,
            _ if bytewise => 1,
            _ => 8,
        };
        let most = if self.features.arrays { LONGEST_ARRAY } else { 1 };
        let total = if fails_whole { len / width } else { len.div_ceil(width) };
        for first in (0..total).step_by(most as usize).take(MOST_ARGUMENTS + 1) {
            let at = base.at(range.start).plus((first * width).into());
            arguments.push(Argument::Numbers { at, width, count: most.min(total - first) });
        }
        // The bytes that are left over, after the last whole element.
        let mut done = total.saturating_mul(width);
        while done < len {
            let (at, width) = (base.at(range.start).plus(done.into()), 1 << (len - done).ilog2());
            arguments.push(Argument::Numbers { at, width, count: 1 });
            done += width;
        }
    }

    /// Few offsets, but one in each page that the ranges touch, wherever the object lies.
    fn check_points(&self, ranges: &[Range<i64>]) -> Vec<i64> {
        let mut points: Vec<i64> = Vec::new();
        for range in ranges {
            let last = (length(range) > 8).then(|| range.end - 1);
            for point in std::iter::once(range.start).chain(last) {
                // What lies between two points less than a page apart shares a page with one of them.
                if let [.., before, _] = points[..]
                    && point.abs_diff(before) < SMALLEST_PAGE - 8
                {
                    points.pop();
                }
                points.push(point);
            }
        }
        points
    }

    fn add_check(&self, arguments: &mut Vec<Argument>, at: Address) {
        match self.check_kind() {
            CheckKind::Symbol => arguments.push(Argument::SymbolCheck(at)),
            CheckKind::Echo { text_start } => {
                arguments.extend([Argument::Word(at.clone()), Argument::Echo { at, text_start }])
            }
            CheckKind::Text => arguments.push(Argument::Check(at)),
            CheckKind::Zeros => {
                // The kernel follows a word that is not zero, so it must not line up with a pointer.
                let at = at.base.at(at.offset | 1);
                arguments.push(Argument::Numbers { at: at.clone(), width: 8, count: 1 });
                arguments
                    .extend(self.features.has_comm(self.side).then_some(Argument::ZeroCheck(at)));
            }
        }
    }

    fn within_limits(&self, arguments: &[Argument]) -> Result<(), &'static str> {
        if arguments.len() > MOST_ARGUMENTS {
            return Err("an event has room for only 128 arguments");
        }
        if arguments.iter().map(Argument::usual_room).sum::<u32>()
            > self.features.room_for_numbers()
        {
            return Err("it doesn't fit in the event's record");
        }
        let lengths = arguments.iter().map(|argument| argument_text(argument, self.anchors).len());
        if lengths.clone().any(|length| length > LONGEST_ARGUMENT) {
            return Err(ARGUMENT_TOO_LONG);
        }
        if lengths.sum::<usize>() > LONGEST_LINE {
            return Err("the event's definition would be too long");
        }
        Ok(())
    }
}

/// The start of a word that holds `point`: within the wanted bytes if 8 of them lie together there,
/// and else the aligned one.
fn word_around(point: i64, wanted: &[Range<i64>]) -> i64 {
    let aligned = point & !7;
    let around = wanted.iter().find(|range| range.contains(&point) && length(range) >= 8);
    around.map_or(aligned, |range| aligned.clamp(range.start, range.end - 8))
}

fn length(range: &Range<i64>) -> u32 {
    u32::try_from(range.end.abs_diff(range.start)).unwrap_or(u32::MAX)
}

/// Sorts ranges, and joins those that have less than `gap` bytes between them. With 0, numbers
/// that only touch stay apart, each an argument that can bear its name.
fn joined(mut ranges: Vec<Range<i64>>, gap: i64) -> Vec<Range<i64>> {
    ranges.sort_by_key(|range| (range.start, range.end));
    ranges.dedup_by(|next, range| {
        let is_near = next.start < range.end.saturating_add(gap);
        if is_near {
            range.end = range.end.max(next.end);
        }
        is_near
    });
    ranges
}
