//! One function's record, and its tables that give a value for each instruction.

use std::ops::Range;

use super::{Format, GoTable, string_at, u32_at};
use crate::arch::MachineCode;
use crate::debuginfo::names::MAX_NAME;

/// The name of a generic function spells out its type arguments.
const LONGEST_NAME: usize = 16 * MAX_NAME;

/// The fields of a record that follow its entry. Each has 32 bits.
#[derive(Clone, Copy)]
pub(super) enum Field {
    Name = 0,
    FrameSizes = 3,
    Files = 4,
    Lines = 5,
    PcDataCount = 6,
    FirstFile = 7,
    /// From Go 1.20 on.
    StartLine = 8,
}

/// The kinds of funcdata, which is what a record points to.
#[derive(Clone, Copy)]
pub(super) enum Data {
    ArgumentPointers = 0,
    InlinedCalls = 3,
    ArgumentLayout = 5,
}

/// The kinds of pcdata, which gives a value for each instruction.
#[derive(Clone, Copy)]
pub(super) enum PcData {
    /// Whether the runtime may preempt a goroutine there, and how that resumes.
    UnsafePoints = 0,
    /// The index of the inlined call that the instruction belongs to, or -1.
    CallIndexes = 2,
}

pub(super) struct Function {
    pub(super) name: &'static str,
    /// Without the padding after it.
    pub(super) range: Range<u64>,
    /// From its first [`Field`] to the end of the table.
    record: &'static [u8],
}

/// Instructions for which a table has one value.
#[derive(Clone)]
pub(super) struct Run {
    pub(super) range: Range<u64>,
    pub(super) value: i32,
}

impl Function {
    /// `None` if it is damaged. It must not start below `lowest`, and its name is taken from `room`.
    pub(super) fn read(
        table: &GoTable,
        index: usize,
        lowest: u64,
        room: &mut usize,
    ) -> Option<Self> {
        let header = &table.header;
        let width = if header.format == Format::Go116 { 8 } else { 4 };
        let entry_at = |offset: usize| match header.format {
            Format::Go116 => {
                table.pointers.at(header.functions_address.checked_add(offset as u64)?)
            }
            _ => table.text.checked_add(u32_at(header.functions, offset)?.into()),
        };
        let listed = 2 * width * index;
        let (start, next) = (entry_at(listed)?, entry_at(listed + 2 * width)?);
        let offset = u32_at(header.functions, listed + width)? as usize;
        // The list and the record each give the entry.
        (entry_at(offset)? == start && start >= lowest).then_some(())?;
        let record = header.functions.get(offset + width..)?;
        let mut function = Self { name: "", range: start..start, record };
        if function.field(Field::FrameSizes) == 0 {
            return Some(function);
        }
        let most = LONGEST_NAME.min(*room);
        let name = string_at(header.names, function.field(Field::Name), most);
        *room -= name.map_or(most, str::len);
        function.name = name?;
        let code = table.image.section_at(start).filter(|section| section.is_code)?;
        function.range.end = next.min(code.range.end);
        table.image.bytes(&function.range)?;
        function.range.end = table.frame_sizes(&function).last()?.range.end;
        Some(function)
    }

    /// 0, which stands for "none", if the record is cut short.
    pub(super) fn field(&self, field: Field) -> u32 {
        u32_at(self.record, 4 * field as usize).unwrap_or(0)
    }
}

impl GoTable {
    pub(super) fn code(&self, function: &Function) -> MachineCode<'static> {
        let bytes = self.image.bytes(&function.range).unwrap_or_default();
        MachineCode { arch: self.image.arch, bytes, address: function.range.start }
    }

    /// Where the record has four single bytes: its `funcID`, flags, padding and count of funcdata.
    /// The offsets of its pcdata follow, then its funcdata.
    fn bytes_offset(&self) -> usize {
        4 * (Field::StartLine as usize + usize::from(self.header.format >= Format::Go120))
    }

    /// Whether it is a wrapper, or one of the few functions that the runtime treats specially.
    pub(super) fn has_function_id(&self, function: &Function) -> bool {
        function.record.get(self.bytes_offset()).is_some_and(|id| *id != 0)
    }

    /// The address of a function's funcdata of one kind.
    pub(super) fn data(&self, function: &Function, kind: Data) -> Option<u64> {
        let count = *function.record.get(self.bytes_offset() + 3)?;
        (count > kind as u8).then_some(())?;
        let list = self.bytes_offset() + 4 + 4 * function.field(Field::PcDataCount) as usize;
        if self.header.format == Format::Go116 {
            let record = self.header.functions.len() - function.record.len();
            let offset = (record + list).next_multiple_of(8) + 8 * kind as usize;
            return self.pointers.at(self.header.functions_address.checked_add(offset as u64)?);
        }
        let offset = u32_at(function.record, list + 4 * kind as usize)?;
        self.function_data.checked_add(offset.into()).filter(|_| offset != u32::MAX)
    }

    pub(super) fn frame_sizes(&self, function: &Function) -> impl Iterator<Item = Run> + use<> {
        self.runs(function, function.field(Field::FrameSizes))
    }

    pub(super) fn pc_data(
        &self,
        function: &Function,
        kind: PcData,
    ) -> impl Iterator<Item = Run> + use<> {
        let is_listed = function.field(Field::PcDataCount) > kind as u32;
        let offset = u32_at(function.record, self.bytes_offset() + 4 + 4 * kind as usize);
        self.runs(function, offset.filter(|_| is_listed).unwrap_or(0))
    }

    /// Decodes a table. It has pairs of LEB128 numbers: the value's change, in zigzag form, and the
    /// length of the run. A change of 0 ends it, except in the first pair.
    pub(super) fn runs(
        &self,
        function: &Function,
        offset: u32,
    ) -> impl Iterator<Item = Run> + use<> {
        let bytes = self.header.pc_tables.get(offset as usize..).filter(|_| offset != 0);
        let mut rest = gimli::EndianSlice::new(bytes.unwrap_or_default(), gimli::LittleEndian);
        let mut number = move || gimli::leb128::read::unsigned(&mut rest).ok();
        let Range { start, end } = function.range;
        let (mut address, mut value, unit) = (start, -1i32, self.header.least_size);
        let next = move || {
            let change = number().filter(|change| *change != 0 || address == start)? as u32;
            value = value.wrapping_add((change >> 1).cast_signed() ^ -(change & 1).cast_signed());
            let range = address..address.checked_add(number()?.checked_mul(unit)?)?;
            address = range.end;
            (!range.is_empty() && range.end <= end).then_some(Run { range, value })
        };
        std::iter::from_fn(next).fuse()
    }

    /// The offset of a file's path, from a value in the function's table of files.
    pub(super) fn file(&self, function: &Function, value: i32) -> Option<u32> {
        let index = function.field(Field::FirstFile) as usize + usize::try_from(value).ok()?;
        u32_at(self.header.package_files, 4 * index)
    }

    pub(super) fn is_assembly(&self, function: &Function) -> bool {
        let first_file = self.runs(function, function.field(Field::Files)).next();
        let path = first_file.and_then(|run| self.path(self.file(function, run.value)?));
        path.is_some_and(|path| path.ends_with(".s"))
    }

    pub(super) fn path(&self, file: u32) -> Option<&'static str> {
        string_at(self.header.files, file, MAX_NAME)
    }
}

/// The value for an address, from the runs of a whole table.
pub(super) fn value_at(runs: &[Run], address: u64) -> Option<i32> {
    let run = runs.get(runs.partition_point(|run| run.range.end <= address))?;
    run.range.contains(&address).then_some(run.value)
}
