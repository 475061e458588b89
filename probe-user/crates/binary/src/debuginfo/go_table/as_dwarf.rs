//! The table's functions, inlined calls and lines, written as DWARF 4.
//!
//! It is written as a stream. gimli's writer would first build all the entries in memory.

use std::collections::BTreeMap;
use std::ops::Range;

use gimli::SectionId;
use gimli::constants as dw;
use probe_host::notice;
use rustc_hash::FxHashMap;

use super::GoTable;
use super::function::{Field, Function, Run, value_at};
use super::inlining::{Instance, ROOT};
use crate::debuginfo::elf::MadeSections;

/// A unit's line table is parsed as a whole, so small units keep a lookup cheap.
const FUNCTIONS_PER_UNIT: usize = 128;
const VERSION: u16 = 4;
/// The table doesn't say whether the code was optimised, so it is taken to be.
const PRODUCER: &str = "Go pclntab";

/// The codes of the abbreviations.
const UNIT: u8 = 1;
const FUNCTION: u8 = 2;
const INLINED_CALL: u8 = 3;

type Attributes = &'static [(dw::DwAt, dw::DwForm)];

const ABBREVIATIONS: [(u8, dw::DwTag, Attributes); 3] = [
    (
        UNIT,
        dw::DW_TAG_compile_unit,
        &[
            (dw::DW_AT_producer, dw::DW_FORM_string),
            (dw::DW_AT_language, dw::DW_FORM_udata),
            (dw::DW_AT_stmt_list, dw::DW_FORM_sec_offset),
        ],
    ),
    (
        FUNCTION,
        dw::DW_TAG_subprogram,
        &[
            (dw::DW_AT_name, dw::DW_FORM_strp),
            (dw::DW_AT_decl_file, dw::DW_FORM_udata),
            (dw::DW_AT_decl_line, dw::DW_FORM_udata),
            (dw::DW_AT_low_pc, dw::DW_FORM_addr),
            (dw::DW_AT_high_pc, dw::DW_FORM_udata),
        ],
    ),
    (
        INLINED_CALL,
        dw::DW_TAG_inlined_subroutine,
        &[
            (dw::DW_AT_name, dw::DW_FORM_strp),
            (dw::DW_AT_decl_file, dw::DW_FORM_udata),
            (dw::DW_AT_decl_line, dw::DW_FORM_udata),
            (dw::DW_AT_call_file, dw::DW_FORM_udata),
            (dw::DW_AT_call_line, dw::DW_FORM_udata),
            (dw::DW_AT_ranges, dw::DW_FORM_sec_offset),
        ],
    ),
];

struct Writer<'a> {
    table: &'a GoTable,
    info: Bytes,
    lines: Bytes,
    ranges: Bytes,
    unit: UnitLines,
    /// How many more bytes of paths may be written. Each unit repeats those that it uses.
    room: usize,
    damaged: usize,
}

/// The line table of the unit that is being written.
#[derive(Default)]
struct UnitLines {
    /// The DWARF number for each of the table's files. It is 0 for one that can't be read.
    numbers: FxHashMap<u32, u64>,
    paths: Vec<&'static str>,
    program: Bytes,
}

/// Instructions of one line. A line of 0 is unknown.
#[derive(Clone, Copy, Default)]
struct Row {
    address: u64,
    file: u64,
    line: u32,
}

impl GoTable {
    pub(in crate::debuginfo) fn as_dwarf(&self) -> MadeSections {
        let (info, lines, ranges, unit) = Default::default();
        let room = self.image.file.data().len();
        let mut writer = Writer { table: self, info, lines, ranges, unit, room, damaged: 0 };
        self.functions.chunks(FUNCTIONS_PER_UNIT).for_each(|functions| writer.unit(functions));
        if writer.damaged > 0 {
            notice::warn(format_args!(
                "Go's table of functions in {} is damaged, so {} of them have no lines",
                self.image.path.display(),
                writer.damaged
            ));
        }
        vec![
            (SectionId::DebugInfo.name(), writer.info.0.leak()),
            (SectionId::DebugLine.name(), writer.lines.0.leak()),
            (SectionId::DebugRanges.name(), writer.ranges.0.leak()),
            (SectionId::DebugAbbrev.name(), abbreviations().0.leak()),
            (SectionId::DebugStr.name(), self.header.names),
        ]
    }
}

fn abbreviations() -> Bytes {
    let mut out = Bytes::default();
    for (code, tag, attributes) in ABBREVIATIONS {
        out.byte(code).unsigned(tag.0).byte(dw::DW_CHILDREN_yes.0);
        for (name, form) in attributes {
            out.unsigned(name.0).unsigned(form.0);
        }
        out.bytes(&[0, 0]);
    }
    out.byte(0);
    out
}

impl Writer<'_> {
    fn unit(&mut self, functions: &[Function]) {
        const ADDRESS_SIZE: u8 = 8;
        let length = self.info.begin_length();
        self.info.bytes(&VERSION.to_le_bytes()).offset(0).byte(ADDRESS_SIZE);
        self.info.byte(UNIT).string(PRODUCER).unsigned(dw::DW_LANG_Go.0).offset(self.lines.0.len());
        for function in functions {
            // Without its inlined calls, a function's lines would be given to the wrong function.
            let Some(instances) = self.table.instances(function) else {
                self.damaged += 1;
                continue;
            };
            let rows = self.rows(function);
            self.unit.add_sequence(&rows, &function.range);
            self.instance(function, &instances, ROOT, &rows);
        }
        self.info.byte(0).end_length(length);
        std::mem::take(&mut self.unit).write(&mut self.lines);
    }

    /// Joins the function's table of files with its table of lines.
    fn rows(&mut self, function: &Function) -> Vec<Row> {
        let table = self.table;
        let runs = |field| Vec::from_iter(table.runs(function, function.field(field)));
        let (mut files, lines) = (runs(Field::Files), runs(Field::Lines));
        for run in &mut files {
            let file = table.file(function, run.value);
            run.value = file.map_or(0, |file| self.file_number(file)) as i32;
        }
        let ends = files.iter().chain(&lines).map(|run| run.range.end);
        let mut starts = Vec::from_iter(ends.chain([function.range.start]));
        starts.sort_unstable();
        starts.dedup();
        starts.pop_if(|last| *last == function.range.end);
        let row = |address| {
            let at = |runs: &[Run]| u32::try_from(value_at(runs, address)?).ok();
            let (file, line) = at(&files).zip(at(&lines)).unwrap_or_default();
            Row { address, file: file.into(), line }
        };
        starts.into_iter().map(row).collect()
    }

    fn file_number(&mut self, file: u32) -> u64 {
        *self.unit.numbers.entry(file).or_insert_with(|| {
            let Some(path) = self.table.path(file).filter(|it| it.len() <= self.room) else {
                return 0;
            };
            self.room -= path.len();
            self.unit.paths.push(path);
            self.unit.paths.len() as u64
        })
    }

    fn instance(
        &mut self,
        function: &Function,
        all: &BTreeMap<i32, Instance>,
        index: i32,
        rows: &[Row],
    ) {
        let Some(instance) = all.get(&index) else { return };
        let from = |address: u64| {
            &rows[rows.partition_point(|row| row.address <= address).saturating_sub(1)..]
        };
        let within = |range: &Range<u64>| {
            let end = range.end;
            from(range.start).iter().take_while(move |row| row.address < end)
        };
        let mut own = instance.own_ranges.iter().flat_map(within);
        let first = own.find(|row| row.line > 0).copied().unwrap_or_default();
        // Before Go 1.20, the line of its first instruction has to stand for its declaration.
        let line = instance.start_line.unwrap_or(first.line);
        self.info.byte(if index == ROOT { FUNCTION } else { INLINED_CALL });
        self.info.offset(instance.name as usize).unsigned(first.file).unsigned(line);
        if index == ROOT {
            let Range { start, end } = function.range;
            self.info.address(start).unsigned(end - start);
        } else {
            let call = from(instance.call).first().copied().unwrap_or_default();
            self.info.unsigned(call.file).unsigned(call.line).offset(self.ranges.0.len());
            for range in instance.ranges.iter().chain([&(0..0)]) {
                self.ranges.address(range.start).address(range.end);
            }
        }
        instance.children.iter().for_each(|child| self.instance(function, all, *child, rows));
        self.info.byte(0);
    }
}

impl UnitLines {
    /// The table doesn't say where statements start, so each row counts as the start of one.
    fn add_sequence(&mut self, rows: &[Row], range: &Range<u64>) {
        let out = &mut self.program;
        out.bytes(&[0, 9, dw::DW_LNE_set_address.0]).address(range.start);
        let mut last = Row { address: range.start, file: 1, line: 1 };
        for row in rows {
            if row.file != last.file {
                out.byte(dw::DW_LNS_set_file.0).unsigned(row.file);
            }
            out.byte(dw::DW_LNS_advance_pc.0).unsigned(row.address - last.address);
            out.byte(dw::DW_LNS_advance_line.0).signed(i64::from(row.line) - i64::from(last.line));
            out.byte(dw::DW_LNS_copy.0);
            last = *row;
        }
        out.byte(dw::DW_LNS_advance_pc.0).unsigned(range.end - last.address);
        out.bytes(&[0, 1, dw::DW_LNE_end_sequence.0]);
    }

    fn write(self, out: &mut Bytes) {
        /// The least size of an instruction, its operations, `default_is_stmt`, then `line_base`,
        /// `line_range` and `opcode_base` for the special opcodes, which aren't used.
        const ENCODING: [u8; 6] = [1, 1, 1, 0, 1, 5];
        /// How many operands the standard opcodes have, up to `DW_LNS_set_file`.
        const OPERANDS: [u8; 4] = [0, 1, 1, 1];
        let length = out.begin_length();
        let header_length = out.bytes(&VERSION.to_le_bytes()).begin_length();
        // The list of folders is empty, and files have no folder, time or size.
        out.bytes(&ENCODING).bytes(&OPERANDS).byte(0);
        for path in self.paths {
            out.string(path).bytes(&[0, 0, 0]);
        }
        out.byte(0).end_length(header_length);
        out.bytes(&self.program.0).end_length(length);
    }
}

#[derive(Default)]
struct Bytes(Vec<u8>);

impl Bytes {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn byte(&mut self, byte: u8) -> &mut Self {
        self.0.push(byte);
        self
    }

    fn string(&mut self, text: &str) -> &mut Self {
        self.bytes(text.as_bytes()).byte(0)
    }

    fn address(&mut self, address: u64) -> &mut Self {
        self.bytes(&address.to_le_bytes())
    }

    fn offset(&mut self, offset: usize) -> &mut Self {
        self.bytes(&(offset as u32).to_le_bytes())
    }

    fn unsigned(&mut self, number: impl Into<u64>) -> &mut Self {
        self.bytes(gimli::leb128::write::Leb128::unsigned(number.into()).bytes())
    }

    fn signed(&mut self, number: i64) -> &mut Self {
        self.bytes(gimli::leb128::write::Leb128::signed(number).bytes())
    }

    /// Leaves room for the length of what follows, and returns where that starts.
    fn begin_length(&mut self) -> usize {
        self.offset(0).0.len()
    }

    fn end_length(&mut self, start: usize) {
        let length = (self.0.len() - start) as u32;
        self.0[start - 4..start].copy_from_slice(&length.to_le_bytes());
    }
}
