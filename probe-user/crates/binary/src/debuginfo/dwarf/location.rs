//! Choosing, from a variable's location list, the description that holds at one position.

use std::ops::Range;

use gimli::constants as dw;
use gimli::{AttributeValue, Expression, Operation, RawLocListEntry, Reader as _};
use probe_common::arch::{Arch, Register};
use probe_common::plan::Expr;

use super::{Die, Scope, SectionBytes, Unit};
use crate::arch::abi;
use crate::debuginfo::location::Location;
use crate::types::Kind;

/// A location view. One address can stand for several steps of the source, between which variables
/// change. gcc numbers those steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum View {
    Step(u32),
    /// Just before the instruction runs.
    Last,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position {
    pub address: u64,
    pub view: View,
}

/// What DWARF says about a variable's place.
#[derive(Clone)]
pub enum Description {
    Known(Location),
    Expression { unit: &'static Unit, expression: Expression<SectionBytes>, is_from_list: bool },
}

impl Description {
    pub fn is_readable(&self) -> bool {
        !matches!(self, Self::Known(Location::Absent(_)))
    }

    pub fn is_from_list(&self) -> bool {
        matches!(self, Self::Expression { is_from_list: true, .. })
    }

    /// It relies on the stack frame, which the function's prologue has to set up first.
    pub fn needs_frame(&self) -> bool {
        self.operations().any(|operation| match operation {
            Operation::FrameOffset { .. } | Operation::CallFrameCFA => true,
            Operation::RegisterOffset { register, .. } => {
                let arch = self.arch();
                arch.dwarf_register(register.0)
                    .is_some_and(|it| it == arch.stack_pointer() || it == arch.frame_pointer())
            }
            _ => false,
        })
    }

    /// It is just what a register held when the function was entered.
    pub fn is_entry_value(&self) -> bool {
        matches!(
            Vec::from_iter(self.operations())[..],
            [Operation::EntryValue { .. }, Operation::StackValue]
        )
    }

    /// It is computed, and is in no register or memory as it stands.
    pub fn is_computed(&self) -> bool {
        (self.operations())
            .any(|it| matches!(it, Operation::StackValue | Operation::ImplicitValue { .. }))
    }

    /// It lies at or above the CFA, where the caller has put it.
    pub fn is_in_callers_frame(&self, scope: Scope) -> bool {
        scope.frame_base(None).is_some_and(|base| base.call_frame_offset() == Some(0))
            && matches!(
                self.operations().next(),
                Some(Operation::FrameOffset { offset: 0.. } | Operation::CallFrameCFA)
            )
    }

    /// It has static or thread-local storage.
    pub fn is_static(&self) -> bool {
        let is_fixed = |operation: &Operation<SectionBytes>| {
            matches!(
                operation,
                Operation::Address { .. } | Operation::AddressIndex { .. } | Operation::TLS
            )
        };
        !self.is_from_list() && self.operations().last().as_ref().is_some_and(is_fixed)
    }

    /// The link-time address of a plain global.
    pub(super) fn static_address(&self) -> Option<u64> {
        match (self, &self.operations().collect::<Vec<_>>()[..]) {
            (_, [Operation::Address { address }]) => Some(*address),
            (Self::Expression { unit, .. }, [Operation::AddressIndex { index }]) => {
                unit.raw().address(*index).ok()
            }
            _ => None,
        }
    }

    /// It is just this register.
    pub fn register(&self) -> Option<Register> {
        match self.operations().collect::<Vec<_>>()[..] {
            [Operation::Register { register }] => self.arch().dwarf_register(register.0),
            _ => None,
        }
    }

    /// The general registers that hold it or its pieces.
    pub fn registers(&self) -> Vec<Register> {
        let named = |operation| match operation {
            Operation::Register { register } => self.arch().dwarf_register(register.0),
            _ => None,
        };
        self.operations().filter_map(named).collect()
    }

    /// The general registers that hold whole pieces of it, each with the piece's offset.
    pub fn register_pieces(&self) -> Vec<(u64, Register)> {
        let (operations, mut end) = (Vec::from_iter(self.operations()), 0u64);
        let pieces = operations.split_inclusive(|it| matches!(it, Operation::Piece { .. }));
        let in_register = |piece: &[Operation<SectionBytes>]| {
            let Some(Operation::Piece { size_in_bits, .. }) = piece.last() else { return None };
            let start = end;
            end = end.saturating_add(*size_in_bits);
            let [Operation::Register { register }, _] = piece else { return None };
            Some((start / 8, self.arch().dwarf_register(register.0)?))
        };
        pieces.filter_map(in_register).collect()
    }

    /// The general registers whose present values it is made from, in any way.
    pub fn registers_read(&self) -> impl Iterator<Item = Register> {
        self.operations().filter_map(|operation| match operation {
            Operation::Register { register } | Operation::RegisterOffset { register, .. } => {
                self.arch().dwarf_register(register.0)
            }
            _ => None,
        })
    }

    /// It is just the memory at an offset from a register or, without one, from the CFA.
    pub fn slot(&self, scope: Scope) -> Option<(Option<Register>, i64)> {
        match self.operations().collect::<Vec<_>>()[..] {
            [Operation::CallFrameCFA] => Some((None, 0)),
            [Operation::RegisterOffset { register, offset, .. }] => {
                Some((Some(self.arch().dwarf_register(register.0)?), offset))
            }
            [Operation::FrameOffset { offset }] => {
                let base = scope.frame_base(None)?;
                match base.call_frame_offset() {
                    Some(distance) => Some((None, offset.checked_add(distance)?)),
                    None => Some((Some(base.register()?), offset)),
                }
            }
            _ => None,
        }
    }

    /// LLVM counts from a fixed distance below the CFA in a function that pushes arguments.
    fn call_frame_offset(&self) -> Option<i64> {
        match self.operations().collect::<Vec<_>>()[..] {
            [Operation::CallFrameCFA] => Some(0),
            [Operation::CallFrameCFA, Operation::SignedConstant { value }, Operation::Plus] => {
                Some(value)
            }
            _ => None,
        }
    }

    fn arch(&self) -> Arch {
        match self {
            Self::Expression { unit, .. } => unit.arch(),
            Self::Known(_) => Arch::default(),
        }
    }

    fn operations(&self) -> impl Iterator<Item = Operation<SectionBytes>> {
        let operations = match self {
            Self::Known(_) => None,
            Self::Expression { unit, expression, .. } => {
                Some(expression.operations(unit.raw().encoding()))
            }
        };
        operations.into_iter().flatten().map_while(Result::ok)
    }
}

impl Scope {
    /// What `DW_OP_fbreg` counts from in its function.
    pub(super) fn frame_base(self, position: Option<Position>) -> Option<Description> {
        self.function().die()?.describe_attribute(dw::DW_AT_frame_base, position)
    }
}

impl Die {
    /// Where the variable is at a position. A global needs none.
    pub fn describe(&self, position: Option<Position>) -> Description {
        let Some(die) = self.lineage().find(|die| {
            die.entry.has_attr(dw::DW_AT_location) || die.entry.has_attr(dw::DW_AT_const_value)
        }) else {
            return Description::Known(Location::OPTIMIZED_OUT);
        };
        let described = die
            .describe_attribute(dw::DW_AT_location, position)
            .or_else(|| Some(Description::Known(die.constant()?)));
        described.unwrap_or(Description::Known(Location::OPTIMIZED_OUT))
    }

    fn describe_attribute(
        &self,
        name: gimli::DwAt,
        position: Option<Position>,
    ) -> Option<Description> {
        let value = self.own(name)?;
        let (expression, is_from_list) = match value.exprloc_value() {
            Some(expression) => (expression, false),
            None => {
                let position = self.as_described(position?);
                (self.list(value).into_iter().find(|(range, _)| range.contains(&position))?.1, true)
            }
        };
        Some(Description::Expression { unit: self.unit, expression, is_from_list })
    }

    fn as_described(&self, position: Position) -> Position {
        Position { address: self.unit.past_patch_area(position.address), ..position }
    }

    pub fn stays_in_memory(&self) -> bool {
        let description = self.describe(None);
        description.needs_frame() || description.is_static()
    }

    fn constant(&self) -> Option<Location> {
        let value = self.own(dw::DW_AT_const_value)?;
        // Where clang knows one member of a struct, it may give that number as the whole.
        let has_members = || abi::scalars(&self.type_of()).is_none_or(|all| all.len() > 1);
        if !self.unit.is_from_gcc && !matches!(value, AttributeValue::Block(_)) && has_members() {
            return None;
        }
        Some(match value {
            AttributeValue::Block(bytes) => Location::Constant(bytes.slice().into()),
            AttributeValue::Data16(number) => Location::Constant(number.to_le_bytes().into()),
            AttributeValue::Sdata(number) => {
                Location::Constant(i128::from(number).to_le_bytes().into())
            }
            value => match value.udata_value() {
                Some(number) if self.type_of().size() > Some(8) => {
                    Location::Constant(u128::from(number).to_le_bytes().into())
                }
                Some(number) => Location::Word(Expr::Const(number)),
                None => {
                    let text = Location::Constant(
                        [self.unit.raw().attr_string(value).ok()?.slice(), &[0]].concat().into(),
                    );
                    if matches!(self.type_of().kind(), Kind::Pointer(_)) {
                        Location::PointerTo(Box::new(text))
                    } else {
                        text
                    }
                }
            },
        })
    }

    /// The first later view of the same address at which the variable has a location.
    pub fn first_view_from(&self, position: Position) -> Option<View> {
        let position = self.as_described(position);
        let starts =
            self.list(self.own(dw::DW_AT_location)?).into_iter().map(|(range, _)| range.start);
        starts
            .filter(|start| start.address == position.address && *start > position)
            .min()
            .map(|start| start.view)
    }

    /// The position from which the variable has been where it is at this position.
    pub fn placed_since(&self, position: Position) -> Option<Position> {
        let mut entries = self.list(self.own(dw::DW_AT_location)?).into_iter();
        entries.find(|(range, _)| range.contains(&position)).map(|(range, _)| range.start)
    }

    /// The first position in the variable's location list, if it has one.
    pub fn first_placed(&self) -> Option<Position> {
        self.list(self.own(dw::DW_AT_location)?).into_iter().map(|(range, _)| range.start).min()
    }

    /// The entries of a location list. One that holds everywhere else comes last.
    fn list(
        &self,
        list: AttributeValue<SectionBytes>,
    ) -> Vec<(Range<Position>, Expression<SectionBytes>)> {
        let unit = self.unit.raw();
        let Some(mut entries) = unit
            .attr_locations_offset(list)
            .ok()
            .flatten()
            .and_then(|offset| unit.raw_locations(offset).ok())
        else {
            return Vec::new();
        };
        let mut views = self.views();
        let (mut base, mut found, mut default) = (unit.low_pc, Vec::new(), None);
        let indexed = |index| unit.address(index).unwrap_or(u64::MAX);
        while let Ok(Some(entry)) = entries.next() {
            let (begin, end, expression) = match entry {
                RawLocListEntry::BaseAddress { addr } => {
                    base = addr;
                    continue;
                }
                RawLocListEntry::BaseAddressx { addr } => {
                    base = indexed(addr);
                    continue;
                }
                RawLocListEntry::DefaultLocation { data } => {
                    let everywhere = Position { address: 0, view: View::Step(0) }..Position {
                        address: u64::MAX,
                        view: View::Last,
                    };
                    default = Some((everywhere, data));
                    continue;
                }
                RawLocListEntry::AddressOrOffsetPair { begin, end, data }
                | RawLocListEntry::OffsetPair { begin, end, data } => {
                    (base.saturating_add(begin), base.saturating_add(end), data)
                }
                RawLocListEntry::StartEnd { begin, end, data } => (begin, end, data),
                RawLocListEntry::StartLength { begin, length, data } => {
                    (begin, begin.saturating_add(length), data)
                }
                RawLocListEntry::StartxEndx { begin, end, data } => {
                    (indexed(begin), indexed(end), data)
                }
                RawLocListEntry::StartxLength { begin, length, data } => {
                    (indexed(begin), indexed(begin).saturating_add(length), data)
                }
            };
            let mut bound = |address| {
                let view = views.as_mut().and_then(|views| views.read_uleb128().ok()).unwrap_or(0);
                Position { address, view: View::Step(view as u32) }
            };
            found.push((bound(begin)..bound(end), expression));
        }
        found.extend(default);
        found
    }

    /// gcc lists a pair of views for each entry of the location list.
    fn views(&self) -> Option<SectionBytes> {
        let offset = self.entry.attr(dw::DW_AT_GNU_locviews)?.offset_value()?;
        let mut views = self.unit.location_lists();
        // In split DWARF 5, the offset counts from the end of the section's header.
        let header = if self.unit.is_split() { self.unit.raw().loclists_base.0 } else { 0 };
        views.skip(offset.checked_add(header)?).ok()?;
        Some(views)
    }
}
