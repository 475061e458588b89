//! Go's `pclntab`: the table of functions by which the runtime walks stacks. Stripping leaves it.
//!
//! It stands in for what a stripped program lacks, so that no other code needs to know of it:
//!
//! | in place of | it gives |
//! |---|---|
//! | the symbol table | [`GoTable::symbols`] |
//! | DWARF, without variables and types | [`GoTable::as_dwarf`] |
//! | `.debug_frame` | [`GoTable::frame_size`] |
//! | a prototype | [`GoTable::parameters`] |
//!
//! The layouts are those of `pcHeader`, `moduledata` and `_func` in Go's package `runtime`.
//! Functions must lie side by side in the program's code, and each step in a function's tables
//! passes a byte of it. So the size of the code bounds the work, however damaged the table is.

mod as_dwarf;
mod function;
mod inlining;
mod parameters;
mod symbols;

use function::{Function, PcData};
pub use parameters::GoParameter;
use probe_host::notice;
use rustc_hash::FxHashMap;

use super::elf::Elf;

/// The table has a section of its own, unless an external linker has merged that into the last.
const TABLE_SECTIONS: [&str; 3] = [".gopclntab", ".data.rel.ro.gopclntab", ".data.rel.ro"];
const MODULE_SECTIONS: [&str; 2] = [".go.module", ".noptrdata"];

/// The positions of fields in `moduledata`, in words.
const MODULE_NAMES: u64 = 1;
const MODULE_TEXT: u64 = 22;
/// `gofunc` moves from one release to the next, so each of these is tried.
const MODULE_FUNCTION_DATA: std::ops::Range<u64> = 38..48;

/// Functions share a name only with their wrappers and, up to Go 1.20, with other instances.
const MAX_NAME_RATIO: usize = 8;

/// By the release that brought it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Format {
    Go116,
    /// Offsets take the place of pointers.
    Go118,
    /// Functions have the lines of their declarations.
    Go120,
}

pub struct GoTable {
    image: &'static Elf,
    header: Header,
    /// What the functions' entries count from.
    text: u64,
    /// What the offsets of funcdata count from.
    function_data: u64,
    /// By address.
    functions: Vec<Function>,
    pointers: Pointers,
}

/// The parts of the table.
struct Header {
    address: u64,
    format: Format,
    /// The unit in which its tables count the lengths of instructions.
    least_size: u64,
    function_count: usize,
    names: &'static [u8],
    /// For each file of each package, its offset in `files`.
    package_files: &'static [u8],
    files: &'static [u8],
    pc_tables: &'static [u8],
    /// The list of the functions' entries, then their records.
    functions: &'static [u8],
    names_address: u64,
    functions_address: u64,
}

/// Reads pointers. Some linkers give those of a PIE only in relocations, and leave any number in place.
struct Pointers {
    image: &'static Elf,
    relocated: FxHashMap<u64, u64>,
}

impl GoTable {
    /// The error says why the table of this Go program can't be used.
    pub(super) fn read(image: &'static Elf) -> Result<&'static Self, &'static str> {
        let pointers = Pointers::of(image);
        // A program may embed another, so the right table is the one that its runtime points to.
        const MOST_HEADERS: usize = 8;
        let (header, module) = Header::candidates(image)
            .take(MOST_HEADERS)
            .find_map(|header| pointers.module_of(&header).map(|module| (header, module)))
            .ok_or("it is missing, damaged, or not of Go 1.16 or later")?;
        let field = |position: u64| pointers.at(module.wrapping_add(8 * position));
        let text = field(MODULE_TEXT).unwrap_or_default();
        let bases = Vec::from_iter(MODULE_FUNCTION_DATA.filter_map(field));
        let mut table =
            Self { image, header, text, function_data: 0, functions: Vec::new(), pointers };
        let damaged = table.read_functions();
        if table.functions.is_empty() || !table.find_function_data(&bases) {
            return Err("it is damaged, or of a newer Go than bprobe knows");
        }
        if damaged > 0 {
            notice::warn(format_args!(
                "Go's table of functions in {} is damaged, so {damaged} of them are left out",
                image.path.display()
            ));
        }
        Ok(Box::leak(Box::new(table)))
    }

    /// Returns how many are damaged.
    fn read_functions(&mut self) -> usize {
        let mut room = self.header.names.len() * MAX_NAME_RATIO;
        let (mut functions, mut damaged, mut end) = (Vec::new(), 0, 0);
        for index in 0..self.header.function_count {
            match Function::read(self, index, end, &mut room) {
                // The linker lists its own marks and the functions of C, and knows nothing of them.
                Some(function) if function.range.is_empty() => {}
                Some(function) => {
                    end = function.range.end;
                    functions.push(function);
                }
                None => damaged += 1,
            }
        }
        self.functions = functions;
        damaged
    }

    /// Takes the first base from which most of a sample of the inlined calls make sense.
    fn find_function_data(&mut self, bases: &[u64]) -> bool {
        const SAMPLE: usize = 32;
        self.header.format == Format::Go116
            || bases.iter().any(|base| {
                self.function_data = *base;
                let checks = self.functions.iter().filter_map(|it| self.has_sound_inlining(it));
                let checks = Vec::from_iter(checks.take(SAMPLE));
                checks.iter().filter(|is_sound| **is_sound).count() * 4 >= checks.len() * 3
            })
    }

    fn function_at(&self, address: u64) -> Option<&Function> {
        let before = self.functions.partition_point(|function| function.range.start <= address);
        self.functions[..before].last().filter(|function| function.range.contains(&address))
    }

    /// How far the function around `address` has moved the stack pointer since its entry.
    pub(super) fn frame_size(&self, address: u64) -> Option<u32> {
        let mut sizes = self.frame_sizes(self.function_at(address)?);
        sizes.find(|run| run.range.contains(&address))?.value.try_into().ok()
    }

    /// Whether Go may run this instruction twice. The assembler expands some instructions to a
    /// sequence, and a goroutine that is preempted within one resumes at its start. Once the last
    /// instruction has run, it is past that.
    pub(super) fn may_run_again(&self, address: u64) -> bool {
        /// Two values take turns, so that sequences in a row stay apart.
        const RESTART: [i32; 2] = [-3, -4];
        /// In bytes. The runtime takes a longer one for a damaged table too.
        const LONGEST_SEQUENCE: u64 = 24;
        let Some(function) = self.function_at(address) else { return false };
        let mut runs = self.pc_data(function, PcData::UnsafePoints);
        let is_marked = runs.find(|run| run.range.contains(&address)).is_some_and(|run| {
            RESTART.contains(&run.value)
                && run.range.end - run.range.start <= LONGEST_SEQUENCE
                && run.range.end - address > self.header.least_size
        });
        // Assembly has the marks too, but is never preempted.
        is_marked && !self.is_assembly(function)
    }
}

impl Header {
    fn candidates(image: &'static Elf) -> impl Iterator<Item = Self> {
        sections(image, &TABLE_SECTIONS).flat_map(|(start, bytes)| {
            let offsets = (0..bytes.len()).step_by(8);
            offsets.filter_map(move |at| Self::parse(start + at as u64, &bytes[at..]))
        })
    }

    fn parse(address: u64, bytes: &'static [u8]) -> Option<Self> {
        // The magic number, padding, the least size of an instruction, and the size of a pointer.
        let format = match bytes.first_chunk()? {
            [0xfa, 0xff, 0xff, 0xff, 0, 0, 1 | 4, 8] => Format::Go116,
            [0xf0, 0xff, 0xff, 0xff, 0, 0, 1 | 4, 8] => Format::Go118,
            [0xf1, 0xff, 0xff, 0xff, 0, 0, 1 | 4, 8] => Format::Go120,
            _ => return None,
        };
        let word = |at: usize| Some(usize::from_le_bytes(*bytes.as_chunks().0.get(at)?));
        let first = if format == Format::Go116 { 3 } else { 4 };
        let part = |at: usize| bytes.get(word(first + at)?..word(first + at + 1)?);
        let functions = bytes.get(word(first + 4)?..)?;
        Some(Self {
            address,
            format,
            least_size: (*bytes.get(6)?).into(),
            function_count: word(1).filter(|count| *count < functions.len() / 8)?,
            names: part(0)?,
            package_files: part(1)?,
            files: part(2)?,
            pc_tables: part(3)?,
            functions,
            names_address: address + word(first)? as u64,
            functions_address: address + word(first + 4)? as u64,
        })
    }
}

impl Pointers {
    fn of(image: &'static Elf) -> Self {
        let relocated = image.bindings().filter_map(|(at, to)| Some((at, to.address?))).collect();
        Self { image, relocated }
    }

    /// `None` for a null pointer.
    fn at(&self, address: u64) -> Option<u64> {
        let in_place = || self.image.word(address).filter(|word| *word != 0);
        self.relocated.get(&address).copied().or_else(in_place)
    }

    /// The address of the `moduledata` that belongs to a table. It starts with pointers to that.
    fn module_of(&self, header: &Header) -> Option<u64> {
        let words = sections(self.image, &MODULE_SECTIONS).flat_map(|(start, bytes)| {
            let words = bytes.as_chunks().0.iter().enumerate();
            words.map(move |(at, word)| (start + 8 * at as u64, u64::from_le_bytes(*word)))
        });
        let mut all = words.chain(self.relocated.iter().map(|(at, to)| (*at, *to)));
        let has_names =
            |at: u64| self.at(at.wrapping_add(8 * MODULE_NAMES)) == Some(header.names_address);
        all.find(|(at, to)| *to == header.address && has_names(*at)).map(|(at, _)| at)
    }
}

/// The address and the content of each of these sections that the file has.
fn sections(
    image: &'static Elf,
    names: &'static [&str],
) -> impl Iterator<Item = (u64, &'static [u8])> {
    let ranges = names.iter().filter_map(|name| Some(&image.section_named(name)?.range));
    ranges.filter_map(|range| Some((range.start, image.bytes(range)?)))
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_le_bytes)
}

/// Whether one of a list of NUL-terminated strings starts at this offset.
fn starts_string(strings: &[u8], offset: u32) -> bool {
    let offset = offset as usize;
    strings.get(offset).is_some_and(|first| *first != 0)
        && offset.checked_sub(1).is_none_or(|before| strings[before] == 0)
}

/// The string at an offset, if it ends within `most` bytes.
fn string_at(strings: &'static [u8], offset: u32, most: usize) -> Option<&'static str> {
    let rest = strings.get(offset as usize..).filter(|_| starts_string(strings, offset))?;
    std::ffi::CStr::from_bytes_until_nul(&rest[..rest.len().min(most)]).ok()?.to_str().ok()
}
