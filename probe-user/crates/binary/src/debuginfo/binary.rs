//! A program, a library, the kernel or a module, with all that is known about it.

use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::path::PathBuf;

use probe_common::arch::Arch;
use probe_host::error::Error;
use probe_host::notice;
use probe_host::sys::kallsyms;

use super::btf::Btf;
use super::dwarf::{Dwarf, Files, Language, Scope, disjoint};
use super::elf::{DynamicSymbols, Elf};
use super::frames::Frames;
use super::go_table::{GoParameter, GoTable};
use super::references::References;
use super::search::{Found, Search};
use super::symbols::{Symbol, Symbols};
use crate::arch::{self, Flow, Instruction, MachineCode};

#[derive(Clone)]
pub enum Role {
    /// `path` is what to give the kernel to probe it.
    User {
        path: PathBuf,
    },
    Kernel {
        is_running: bool,
    },
    Module {
        kernel: &'static Binary,
        is_loaded: bool,
    },
}

/// Each source of facts is opened when it is first asked for. Addresses are link-time addresses,
/// before ASLR.
pub struct Binary {
    pub role: Role,
    /// A path, `vmlinux`, or a module's name.
    pub name: String,
    /// The file that runs, if there is one to read.
    pub image: Option<&'static Elf>,
    search: Search,
    found: OnceCell<Found>,
    go_table: OnceCell<Result<&'static GoTable, &'static str>>,
    go_dwarf: OnceCell<Option<&'static Dwarf>>,
    symbols: OnceCell<Symbols>,
    btf: OnceCell<Option<&'static Btf>>,
    frames: OnceCell<Frames>,
    references: OnceCell<References>,
    dynamic_symbols: OnceCell<DynamicSymbols>,
    restartable_sequences: OnceCell<Vec<Range<u64>>>,
    /// The function that was decoded last, with its extent. Each of its lines may ask for it again.
    latest_decoded: RefCell<(Vec<Range<u64>>, Vec<Instruction>)>,
}

impl Binary {
    pub fn new(
        role: Role,
        name: String,
        image: Option<&'static Elf>,
        mut search: Search,
    ) -> &'static Self {
        search.build_id = search.build_id.or_else(|| image?.build_id());
        let (found, symbols, btf, frames, references, dynamic_symbols, restartable_sequences) =
            Default::default();
        Box::leak(Box::new(Self {
            role,
            name,
            image,
            search,
            found,
            go_table: OnceCell::new(),
            go_dwarf: OnceCell::new(),
            symbols,
            btf,
            frames,
            references,
            dynamic_symbols,
            restartable_sequences,
            latest_decoded: RefCell::default(),
        }))
    }

    /// A kernel of which there is no file to read is the running one.
    pub fn arch(&self) -> Arch {
        self.image.map_or(Arch::HOST, |image| image.arch)
    }

    pub fn is_user(&self) -> bool {
        matches!(self.role, Role::User { .. })
    }

    pub fn is_go(&self) -> bool {
        self.image.is_some_and(|image| image.is_go())
    }

    /// Whether the code here is Go's, and not the C that cgo links with it.
    pub fn is_go_at(&self, address: u64) -> bool {
        self.is_go()
            && match self.function_at(address) {
                Some(function) => function.source_unit().language == Language::Go,
                None => match self.function_symbol(address) {
                    Some(symbol) => symbol.stem().contains('.'),
                    None => self.dwarf().is_none(),
                },
            }
    }

    /// Whether the Go code here passes all values on the stack (ABI0). Assembly does, and so did all
    /// code before Go 1.17, whose linker began to mark such functions.
    pub fn is_go_abi0_at(&self, address: u64) -> bool {
        let has = |name| !self.symbols().named(name).is_empty();
        self.function_symbol(address).is_some_and(|symbol| symbol.name.ends_with(".abi0"))
            || (has("runtime.systemstack")
                && !has("runtime.systemstack.abi0")
                && !has("runtime.args.abi0"))
    }

    /// Where a kernel's `.text` was linked. Its running address tells how far the kernel has moved.
    pub fn linked_text_start(&self) -> Option<u64> {
        Some(self.layout()?.section_named(".text")?.range.start)
    }

    pub fn build_id(&self) -> Option<&'static [u8]> {
        self.search.build_id
    }

    fn found(&self) -> &Found {
        self.found.get_or_init(|| self.search.run(self.image))
    }

    /// The debug info that can be found without a download.
    pub fn found_locally(&self) -> Found {
        Search { may_download: false, ..self.search.clone() }.run(self.image)
    }

    /// A stripped Go program has DWARF too, which is made from its table and has only lines.
    pub fn dwarf(&self) -> Option<&'static Dwarf> {
        let of_go_table = || {
            let main = self.image?;
            main.add_made_sections(self.go_table()?.as_dwarf());
            let (binary, more_folders) = Default::default();
            Some(Dwarf::new(Files { main, supplement: None, binary, more_folders }))
        };
        self.found().dwarf.or_else(|| *self.go_dwarf.get_or_init(of_go_table))
    }

    /// Whether it has the DWARF that its compiler wrote, with variables and types.
    pub fn has_full_dwarf(&self) -> bool {
        self.found().dwarf.is_some()
    }

    /// It is read only when the DWARF or the symbols lack something, or for [`Self::go_may_run_again`].
    fn go_table(&self) -> Option<&'static GoTable> {
        let image = self.image.filter(|image| image.is_go())?;
        self.go_table.get_or_init(|| GoTable::read(image)).ok()
    }

    fn go_table_for_dwarf(&self) -> Option<&'static GoTable> {
        (!self.has_full_dwarf()).then(|| self.go_table())?
    }

    /// A Go function's parameters by position, without their types. See [`GoTable::parameters`].
    pub fn go_parameters(&self, address: u64) -> Option<Vec<Option<GoParameter>>> {
        self.go_table()?.parameters(address, self.is_go_abi0_at(address))
    }

    /// Whether Go's runtime may run an instruction twice. See [`GoTable::may_run_again`].
    pub fn go_may_run_again(&self, address: u64) -> bool {
        self.arch().go_restarts_sequences()
            && self.go_table().is_some_and(|table| table.may_run_again(address))
    }

    pub fn debug_file(&self) -> Option<&'static Elf> {
        self.found().file
    }

    /// The file that tells where the sections are.
    pub fn layout(&self) -> Option<&'static Elf> {
        self.image.or_else(|| self.debug_file())
    }

    pub fn symbols(&self) -> &Symbols {
        self.symbols.get_or_init(|| {
            let files: Vec<_> = self.image.into_iter().chain(self.debug_file()).collect();
            if !files.is_empty() {
                let of_go_table = || self.go_table().map(GoTable::symbols).unwrap_or_default();
                return Symbols::of_files(&files, of_go_table);
            }
            let module = matches!(self.role, Role::Module { .. }).then_some(self.name.as_str());
            Symbols::of_kallsyms(
                kallsyms::all().iter().filter(|symbol| symbol.module.as_deref() == module),
            )
        })
    }

    pub fn btf(&self) -> Option<&'static Btf> {
        *self.btf.get_or_init(|| {
            let (base, is_live) = match self.role {
                _ if probe_host::sys::is_withheld("btf") => return None,
                Role::User { .. } => return None,
                Role::Kernel { is_running } => (None, is_running),
                Role::Module { kernel, is_loaded } => (Some(kernel.btf()?), is_loaded),
            };
            let live = is_live
                .then(|| std::fs::read(format!("/sys/kernel/btf/{}", self.name)).ok())
                .flatten();
            // With `.BTF.base`, the file's ids are not those of this kernel.
            let in_file = || {
                self.layout()
                    .filter(|file| !file.has_section(".BTF.base"))
                    .map(|file| file.section_data(".BTF"))
            };
            let bytes = live.map(|bytes| &*bytes.leak()).or_else(in_file)?;
            let parsed = (!bytes.is_empty()).then(|| Btf::parse(bytes, base))?;
            parsed
                .inspect_err(|error| notice::warn_about(&error.clone().in_origin(&self.name)))
                .ok()
        })
    }

    pub fn frames(&self) -> &Frames {
        self.frames.get_or_init(|| {
            Frames::read(self.arch(), self.image, self.debug_file(), self.go_table_for_dwarf())
        })
    }

    /// The first use decodes all of the code.
    pub fn references(&self) -> &References {
        self.references.get_or_init(|| References::of(self))
    }

    pub fn dynamic_symbols(&self) -> &DynamicSymbols {
        self.dynamic_symbols
            .get_or_init(|| self.image.map(Elf::dynamic_symbols).unwrap_or_default())
    }

    pub fn restartable_sequences(&self) -> &[Range<u64>] {
        (self.restartable_sequences)
            .get_or_init(|| self.image.map(Elf::restartable_sequences).unwrap_or_default())
    }

    /// The address as `nm` prints it. The kernel hides its addresses from most users.
    pub fn shown_address(&self, address: u64) -> Option<u64> {
        match self.layout() {
            Some(file) if file.is_relocatable() => Some(address & u64::from(u32::MAX)),
            Some(_) => Some(address),
            None => (address != 0).then_some(address),
        }
    }

    pub fn is_code(&self, address: u64) -> bool {
        self.layout()
            .is_none_or(|file| file.section_at(address).is_some_and(|section| section.is_code))
    }

    pub fn function_at(&self, address: u64) -> Option<Scope> {
        self.dwarf()?.functions_at(address).next()
    }

    /// Whether DWARF says that a compiler made the code here, and no assembler.
    pub fn is_compiled(&self, address: u64) -> bool {
        let language = self.function_at(address).map(|function| function.source_unit().language);
        language.is_some_and(|language| !matches!(language, Language::Other))
    }

    pub fn function_symbol(&self, address: u64) -> Option<Symbol> {
        self.symbols().containing(address).filter(|symbol| symbol.is_function())
    }

    /// The addresses of the out-of-line function around `address`, its cold part included.
    pub fn extent(&self, address: u64) -> Vec<Range<u64>> {
        if let Some(function) = self.function_at(address) {
            return disjoint(function.ranges().collect());
        }
        let mut pieces = Vec::from_iter(self.piece_at(address));
        if let Some(symbol) = self.sized_function_symbol(address) {
            let is_its_cold_part = |other: &&Symbol| {
                other.name.strip_prefix(symbol.name).is_some_and(|rest| rest.starts_with(".cold"))
            };
            let relatives = self.symbols().with_stem(symbol.stem());
            pieces.extend(relatives.iter().filter(is_its_cold_part).map(Symbol::range));
        }
        disjoint(pieces)
    }

    fn sized_function_symbol(&self, address: u64) -> Option<Symbol> {
        self.function_symbol(address).filter(|symbol| symbol.size > 0)
    }

    /// The contiguous part of a function that holds `address`. Unlike [`Self::extent`], this reads
    /// no DWARF. A PLT counts as one function.
    pub fn piece_at(&self, address: u64) -> Option<Range<u64>> {
        let of_symbol = self.sized_function_symbol(address).map(|symbol| symbol.range());
        let plt = || Some(self.image?.plt_at(address)?.range.clone());
        of_symbol.or_else(|| self.frames().extent(address)).or_else(plt)
    }

    /// Up to `most` bytes from an address on; fewer at the end of its section.
    pub fn code_from(&self, address: u64, most: u64) -> MachineCode<'static> {
        let section = self.layout().and_then(|file| file.section_at(address));
        let end = section.map_or(address, |it| it.range.end.min(address.saturating_add(most)));
        self.machine_code(&(address..end))
    }

    /// What starts at this address, which must be known to start an instruction.
    pub fn instruction_at(&self, address: u64) -> Option<Instruction> {
        self.code_from(address, arch::LONGEST_INSTRUCTION).decode().first().copied()
    }

    /// The code or the GOT entry that a call or a jump names.
    pub fn target_of(&self, branch: &Instruction) -> Option<u64> {
        let code = self.code_from(branch.address, branch.len.into());
        let (_, target) = code.references(false).pop()?;
        target.filter(|_| branch.flow != Flow::Next)
    }

    pub fn thunk_at(&self, address: u64) -> Option<arch::Thunk> {
        self.code_from(address, arch::LONGEST_THUNK).thunk()
    }

    pub fn is_stub(&self, address: u64) -> bool {
        self.image.is_some_and(|image| image.plt_at(address).is_some())
    }

    pub fn code(&self, range: &Range<u64>) -> Option<&'static [u8]> {
        self.image.and_then(|image| image.bytes(range)).or_else(|| self.debug_file()?.bytes(range))
    }

    /// The code at these addresses. It is empty if no file has it.
    pub fn machine_code(&self, range: &Range<u64>) -> MachineCode<'static> {
        let bytes = self.code(range).unwrap_or_default();
        MachineCode { arch: self.arch(), bytes, address: range.start }
    }

    /// The addresses that the code in this range reads or takes.
    pub fn addresses_named(&self, range: &Range<u64>) -> Vec<u64> {
        self.machine_code(range).addresses_named(self.image.is_some_and(Elf::is_at_fixed_address))
    }

    /// The instructions of the function around `address`; none if its code can't be read.
    pub fn instructions(&self, address: u64) -> Vec<Instruction> {
        let (extent, mut latest) = (self.extent(address), self.latest_decoded.borrow_mut());
        if latest.0 != extent {
            let code = extent.iter().flat_map(|range| self.machine_code(range).decode()).collect();
            *latest = (extent, code);
        }
        latest.1.clone()
    }

    /// The GOT entry that a PLT stub jumps through.
    pub fn slot_of_stub(&self, stub: u64) -> Option<u64> {
        const LONGEST_STUB: u64 = 24;
        let code = self.is_stub(stub).then(|| self.code_from(stub, LONGEST_STUB).decode())?;
        match code.iter().find(|instruction| instruction.flow != Flow::Next)?.flow {
            Flow::JumpThroughSlot(slot) => Some(slot),
            _ => None,
        }
    }

    /// The GOT entry that a branch to `target` goes through, by way of a PLT stub or directly.
    pub fn got_entry_of(&self, target: u64) -> Option<u64> {
        self.slot_of_stub(target).or_else(|| self.image?.is_in_got(target).then_some(target))
    }

    /// Adds to an error what is missing of the debug info, and how to get it.
    pub fn explain_missing_dwarf(&self, mut error: Error) -> Error {
        if let Some(dwarf) = self.found().dwarf {
            let missing = dwarf.missing_files();
            return missing.iter().take(3).fold(error, |error, file| {
                error.hint(format!(
                    "{file} is missing or from another build; name its folder with --debug-dir"
                ))
            });
        }
        if let Some(Err(problem)) = self.go_table.get() {
            error = error.hint(format!("Go's table of functions can't be used: {problem}"));
        }
        for problem in &self.found().problems {
            error = error.hint(problem);
        }
        error.hint(format!(
            "{} has no DWARF debug info: {}",
            self.name,
            super::advice::how_to_get_dwarf(self)
        ))
    }
}
