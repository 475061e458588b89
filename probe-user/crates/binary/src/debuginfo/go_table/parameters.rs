//! A function's parameters, as far as the table and the code tell.
//!
//! For tracebacks, Go 1.17 and later list the scalars of each parameter, with their sizes and their
//! slots in the caller's frame. The list has no types, so it doesn't tell what comes in a register:
//! a float looks like an integer, and an array like a struct. The code does. Before a function grows
//! its stack, it spills each register to its slot. A function that never grows it is judged by what
//! it reads.

use std::ops::Range;

use probe_common::arch::Register;

use super::function::{Data, Function, value_at};
use super::{Format, GoTable};
use crate::arch::abi::{GoPassing, GoReads};
use crate::debuginfo::names::go::is_shaped;
use crate::types::{Body, Kind, Member, Record, Tag, Type};

/// The list's marks. A lower byte is a scalar's slot, and its size follows.
const FIRST_MARK: u8 = 0xf0;
const OPEN: u8 = 0xfe;
const CLOSE: u8 = 0xfd;
/// The runtime's `TraceArgsMaxLen`.
const LONGEST_LIST: u64 = 171;

pub struct GoParameter {
    /// An integer, or a struct of the integers `f0`, `f1` and so on.
    pub ty: Type,
    pub passing: GoPassing,
    /// The offset of its slot among the arguments.
    pub slot: u64,
}

/// The slot and the size of each scalar in a parameter.
type Scalars = Vec<(u64, u8)>;

/// The compiler takes the first parameter of any function with `[` in its name for the dictionary of
/// a generic function, and leaves it out of the list.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Omitted {
    Nothing,
    Dictionary,
    /// One of the source. If the function has a dictionary, that is then the first in the list.
    Parameter {
        has_dictionary: bool,
    },
}

impl GoTable {
    /// The parameters of the function around `address`, if the table lists them. One whose
    /// place is unknown is `None`, and those past the table's limit of ten scalars are missing.
    pub(in crate::debuginfo) fn parameters(
        &self,
        address: u64,
        is_abi0: bool,
    ) -> Option<Vec<Option<GoParameter>>> {
        let function = self.function_at(address)?;
        let Some(start) = self.data(function, Data::ArgumentLayout) else {
            // The compiler writes no list for a function without parameters.
            let has_none = self.header.format >= Format::Go118 && !self.is_assembly(function);
            return has_none.then(Vec::new);
        };
        let end = self.image.section_at(start)?.range.end.min(start.saturating_add(LONGEST_LIST));
        let listed = parse_list(self.image.bytes(&(start..end))?);
        let omitted = omitted(function.name, self.header.format, self.has_function_id(function));
        let has_pointer_receiver = receiver_of(function.name).is_some_and(|it| it.ends_with(')'));
        let passings = match self.code(function).go_spills() {
            _ if is_abi0 => vec![GoPassing::Stack; listed.len()],
            Some(spills) => {
                let passings = listed.iter().map_while(|it| by_spills(it, &spills)).collect();
                self.without_unnamed(function, &listed, passings)
            }
            None => self.by_reads(function, &listed, omitted, has_pointer_receiver),
        };
        let mut all = Vec::from_iter(listed.iter().zip(passings).map(parameter));
        if let Omitted::Parameter { has_dictionary } = omitted {
            let first = GoPassing::integer_registers(self.image.arch).first().copied();
            let receiver = parameter((&vec![(0, 8)], GoPassing::Fields(vec![(0, 8, first)])));
            let replaced = ..usize::from(has_dictionary).min(all.len());
            all.splice(replaced, [receiver.filter(|_| has_pointer_receiver && !is_abi0)]);
        }
        Some(all)
    }

    /// Older compilers don't spill parameters that have no names, so those seem to be on the stack.
    /// Past the receiver, either all have names or none. One that is spilled or read has a name.
    fn without_unnamed(
        &self,
        function: &Function,
        listed: &[Scalars],
        mut passings: Vec<GoPassing>,
    ) -> Vec<GoPassing> {
        let is_spilled = |passing: &GoPassing| *passing != GoPassing::Stack;
        let sure = usize::from(passings.first().is_some_and(is_spilled));
        if passings.len() > sure && !passings[sure..].iter().any(is_spilled) {
            let read = self.reads(function).slots;
            let mut slots = listed[sure..].iter().filter_map(extent);
            if !slots.any(|own| read.iter().any(|slot| own.contains(slot))) {
                passings.truncate(sure);
            }
        }
        passings
    }

    pub(super) fn reads(&self, function: &Function) -> GoReads {
        let sizes = Vec::from_iter(self.frame_sizes(function));
        self.code(function).go_reads(|at| value_at(&sizes, at).unwrap_or(0).into())
    }

    /// Hands out the integer registers in order, as far as nothing in the code speaks against that.
    fn by_reads(
        &self,
        function: &Function,
        listed: &[Scalars],
        omitted: Omitted,
        has_pointer_receiver: bool,
    ) -> Vec<GoPassing> {
        let reads = self.reads(function);
        let mut free = GoPassing::integer_registers(self.image.arch);
        match omitted {
            Omitted::Nothing => {}
            Omitted::Parameter { .. } if !has_pointer_receiver => return Vec::new(),
            _ => free = &free[1..],
        }
        let (all, mut highest) = (GoPassing::integer_registers(self.image.arch).len(), 0);
        let may_be_float = |(position, scalars): (usize, &Scalars)| {
            let is_receiver = position == 0 && has_pointer_receiver && omitted == Omitted::Nothing;
            !is_receiver && scalars.iter().any(|(_, size)| *size >= 4)
        };
        let pass = |(position, scalars): (usize, &Scalars)| {
            let Some(slots) = extent(scalars) else { return Some(GoPassing::Stack) };
            // The slots of what comes on the stack lie below all the spill slots.
            let is_below = slots.start < highest;
            if is_below || reads.slots.iter().any(|slot| slots.contains(slot)) {
                return Some(GoPassing::Stack);
            }
            (!(may_be_float((position, scalars)) && reads.takes_float)).then_some(())?;
            let Some(taken) = free.split_off(..scalars.len()) else {
                return Some(GoPassing::Stack);
            };
            highest = slots.start;
            Some(in_registers(scalars, taken.iter().copied().map(Some)))
        };
        let mut passings = Vec::from_iter(listed.iter().enumerate().map_while(pass));
        // A float that the function ignores would move the later integers to earlier registers.
        if all - free.len() > reads.integers {
            passings
                .truncate(listed.iter().enumerate().position(may_be_float).unwrap_or(listed.len()));
        }
        passings
    }
}

/// The parameters up to the first that the list cuts short.
fn parse_list(bytes: &[u8]) -> Vec<Scalars> {
    let (mut all, mut scalars, mut depth) = (Vec::new(), Scalars::new(), 0u32);
    let mut bytes = bytes.iter().copied();
    while let Some(byte) = bytes.next() {
        let end = extent(&scalars).map_or(0, |slots| slots.end);
        match byte {
            OPEN => depth += 1,
            CLOSE if depth > 0 => depth -= 1,
            ..FIRST_MARK if u64::from(byte) >= end => match bytes.next() {
                Some(size @ (1 | 2 | 4 | 8)) => scalars.push((byte.into(), size)),
                _ => break,
            },
            _ => break,
        }
        if depth == 0 {
            all.push(std::mem::take(&mut scalars));
        }
    }
    all
}

fn extent(scalars: &Scalars) -> Option<Range<u64>> {
    let (last, size) = scalars.last()?;
    Some(scalars.first()?.0..last + u64::from(*size))
}

/// A value is in registers as a whole, or not at all.
fn by_spills(scalars: &Scalars, spills: &[(u64, Option<Register>)]) -> Option<GoPassing> {
    let spill = |(slot, _): &(u64, u8)| spills.iter().find(|(to, _)| to == slot);
    let registers = Vec::from_iter(scalars.iter().filter_map(spill).map(|(_, from)| *from));
    match registers.len() {
        0 => Some(GoPassing::Stack),
        count => (count == scalars.len()).then(|| in_registers(scalars, registers.into_iter())),
    }
}

fn in_registers(scalars: &Scalars, registers: impl Iterator<Item = Option<Register>>) -> GoPassing {
    let start = extent(scalars).map_or(0, |slots| slots.start);
    let fields = scalars.iter().zip(registers);
    GoPassing::Fields(fields.map(|((slot, size), from)| (slot - start, *size, from)).collect())
}

fn parameter((scalars, passing): (&Scalars, GoPassing)) -> Option<GoParameter> {
    let slots = extent(scalars)?;
    // The usual types of each size are `bool` or `byte`, `uint16`, `int32` and `int`.
    let integer = |size: u8| Type::integer(size * 8, size >= 4);
    let member = |(position, (slot, size)): (usize, &(u64, u8))| Member {
        name: Some(format!("f{position}")),
        ty: integer(*size),
        bit_offset: (slot - slots.start) * 8,
        bits: None,
    };
    let ty = match scalars[..] {
        [(_, size)] => integer(size),
        _ => {
            let members = scalars.iter().enumerate().map(member).collect();
            let body = Body::plain(slots.end - slots.start, members);
            Kind::Record(Record::new(Tag::Struct, None, || Some(body))).into()
        }
    };
    Some(GoParameter { ty, passing, slot: slots.start })
}

/// For a name such as `main.(*List[int]).Push`, the part before the method.
/// It also takes a plain function for a method of its package.
fn receiver_of(name: &str) -> Option<&str> {
    let (owner, last) = name.rsplit_once('.')?;
    let stem = last.trim_end_matches(|c: char| c.is_ascii_digit());
    let is_closure = stem != last && ["", "func", "gowrap", "deferwrap"].contains(&stem);
    (!is_closure && !last.contains(['-', ']', '·'])).then_some(owner)
}

fn omitted(name: &str, format: Format, is_wrapper: bool) -> Omitted {
    if format == Format::Go116 || !name.contains('[') {
        return Omitted::Nothing;
    }
    // The code that instances share is named by their shapes, which Go 1.20 and older abbreviate.
    let is_shared =
        !is_wrapper && !name.starts_with("type:") && !name.starts_with("type.") && is_shaped(name);
    let is_method = receiver_of(name).is_some();
    // From Go 1.20 on, a method's dictionary comes after its receiver.
    if is_shared && (name.ends_with(']') || (is_method && format < Format::Go120)) {
        return Omitted::Dictionary;
    }
    Omitted::Parameter { has_dictionary: is_shared && is_method }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_ends_before_the_parameter_that_it_cuts() {
        let (end, more) = (0xff, 0xfc);
        let list = [0, 1, OPEN, 8, 8, OPEN, 16, 4, CLOSE, CLOSE, OPEN, CLOSE, end, 24, 8];
        assert_eq!(parse_list(&list), [vec![(0, 1)], vec![(8, 8), (16, 4)], vec![]]);
        assert_eq!(parse_list(&[0, 8, OPEN, 8, 8, more, CLOSE, end]), [vec![(0, 8)]]);
        assert!(parse_list(&[OPEN, 8, 8, 0, 8, CLOSE, end]).is_empty());
    }

    #[test]
    fn a_name_tells_which_parameter_the_list_lacks() {
        let real = |has_dictionary| Omitted::Parameter { has_dictionary };
        for (name, format, expected) in [
            ("main.(*List).Push", Format::Go120, Omitted::Nothing),
            ("main.Map[go.shape.int]", Format::Go120, Omitted::Dictionary),
            ("main.Map[...]", Format::Go118, Omitted::Dictionary),
            ("main.Map[int]", Format::Go120, real(false)),
            ("main.Map[go.shape.int].func1", Format::Go120, real(false)),
            ("main.(*List[go.shape.int]).Push", Format::Go120, real(true)),
            ("main.(*List[...]).Push", Format::Go118, Omitted::Dictionary),
            ("type..eq.[...]string", Format::Go118, real(false)),
        ] {
            assert_eq!(omitted(name, format, false), expected, "{name}");
        }
    }
}
