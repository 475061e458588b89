//! Which binaries a point is looked for in.

use probe_host::notice::NoticeSink;
use std::cell::{Cell, OnceCell, RefCell};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use probe_binary::debuginfo::binary::{Binary, Role};
use probe_binary::debuginfo::debuginfod;
use probe_binary::debuginfo::elf::Elf;
use probe_binary::debuginfo::kernel::Kernel;
use probe_binary::debuginfo::search::Search;
use probe_common::meaning::Flag;
use probe_host::error::{Error, Result};
use rustc_hash::{FxHashMap, FxHashSet};

use super::copies_of_files::Copies;
use super::file_view::identity;
use super::returns::ReturnProbes;
use super::{CodeSpot, FoundFile, Process, SourceLines, Spot};

#[derive(Clone, Debug, Default)]
pub struct TargetOptions {
    /// A program or library, by path or by name. Without it or `module`, the target is the kernel.
    pub binary: Option<String>,
    pub module: Option<String>,
    pub vmlinux: Option<PathBuf>,
    pub debug_dir: Vec<PathBuf>,
    pub source_dir: Vec<PathBuf>,
    /// Files are found as this process sees them.
    pub pid: Option<u32>,
}

/// Opens each binary of a run once.
pub struct Targets {
    pub options: TargetOptions,
    pub process: Process,
    pub return_probes: ReturnProbes,
    /// The compiler prints nothing. Its notes and warnings go here.
    pub notices: NoticeSink,
    kernel: OnceCell<Result<Kernel>>,
    /// The same kernel, but it downloads no debug info for what has BTF.
    btf_kernel: OnceCell<Result<Kernel>>,
    prefers_btf: Cell<bool>,
    has_sought_programs: Cell<bool>,
    lacks_program: Cell<bool>,
    copies: Copies,
    /// The tracepoints whose own arguments some expression reads.
    with_arguments: RefCell<FxHashSet<String>>,
    /// The running kernel's `GFP_*`, once they have been asked for.
    pub(crate) gfp_flags: OnceCell<Vec<Flag>>,
    opened: RefCell<Vec<((u64, u64), &'static Binary)>>,
    /// By whether it is a program and not a module, and by the name that was typed.
    named: RefCell<FxHashMap<(bool, String), &'static Binary>>,
    pub(super) sources: RefCell<FxHashMap<(*const Binary, &'static str), Option<SourceLines>>>,
}

/// Where one point is looked for.
pub struct Target<'a> {
    pub all: &'a Targets,
    main: &'static Binary,
    /// It is the whole kernel, by default and not by choice.
    pub(crate) is_default: bool,
    /// A name was looked for here in vain.
    has_missed: Cell<bool>,
}

impl Targets {
    pub fn new(options: TargetOptions, command: &[OsString], notices: NoticeSink) -> Result<Self> {
        let process = Process::new(options.pid, command)?;
        Ok(Self {
            options,
            process,
            notices,
            return_probes: ReturnProbes::default(),
            kernel: OnceCell::new(),
            btf_kernel: OnceCell::new(),
            prefers_btf: Cell::new(false),
            has_sought_programs: Cell::new(false),
            lacks_program: Cell::new(false),
            copies: Copies::default(),
            with_arguments: RefCell::default(),
            gfp_flags: OnceCell::new(),
            opened: RefCell::default(),
            named: RefCell::default(),
            sources: RefCell::default(),
        })
    }

    pub fn kernel(&self) -> Result<&Kernel> {
        let prefers_btf = self.prefers_btf.get();
        let open =
            || Kernel::open(self.options.vmlinux.as_deref(), &self.options.debug_dir, prefers_btf);
        let kernel = if prefers_btf { &self.btf_kernel } else { &self.kernel };
        kernel.get_or_init(open).as_ref().map_err(Error::clone)
    }

    /// Compiles without the kernel's debug file, a download of hundreds of megabytes, and again
    /// with it if BTF turns out not to be enough.
    pub fn btf_first<T>(
        &self,
        compile: impl Fn() -> Result<T>,
        spots_of: impl Fn(&T) -> &[Spot],
    ) -> Result<T> {
        self.prefers_btf.set(debuginfod::has_servers());
        let outcome = compile();
        if self.btf_kernel.get().is_none() {
            return outcome;
        }
        if let Ok(compiled) = &outcome {
            let sites = spots_of(compiled).iter().filter_map(|spot| spot.code.as_ref());
            let sites =
                sites.filter(|code| !code.binary.is_user() && code.binary.dwarf().is_none());
            let has_prototype = |code: &CodeSpot| {
                code.symbol.zip(code.binary.btf()).is_some_and(|(symbol, btf)| {
                    !symbol.is_clone() && btf.prototypes(symbol.stem()).len() == 1
                })
            };
            // One is enough, since among the many functions of a glob some always lack BTF.
            if sites.clone().any(has_prototype) {
                self.notices.note(
                    "BTF is enough here, so the kernel's debug info is not downloaded and inlined \
                     copies get no probe; `bprobe vars FUNC` fetches it",
                );
                return outcome;
            } else if sites.count() == 0 {
                return outcome;
            }
        }
        self.prefers_btf.set(false);
        self.named.borrow_mut().retain(|_, binary| binary.is_user());
        compile()
    }

    pub(crate) fn want_arguments_of(&self, tracepoint: &str) {
        self.with_arguments.borrow_mut().insert(tracepoint.to_owned());
    }

    pub(crate) fn wants_arguments_of(&self, tracepoint: &str) -> bool {
        self.with_arguments.borrow().contains(tracepoint)
    }

    /// Compiles again if that has shown a need for a tracepoint's arguments, since its sites then
    /// read their fields in another way.
    pub(crate) fn until_settled<T>(&self, compile: impl Fn() -> T) -> T {
        loop {
            let before = self.with_arguments.borrow().len();
            let outcome = compile();
            if self.with_arguments.borrow().len() == before {
                return outcome;
            }
        }
    }

    /// The target that a probe names for itself, or else the one that the options name.
    pub fn select(&self, binary: Option<&str>, module: Option<&str>) -> Result<Target<'_>> {
        let (binary, module) = match (binary, module) {
            (None, None) => (self.options.binary.as_deref(), self.options.module.as_deref()),
            own => own,
        };
        let Some(name) = binary.or(module) else { return self.whole_kernel() };
        self.has_sought_programs.update(|before| before || binary.is_some());
        let key = (binary.is_some(), name.to_owned());
        let known = self.named.borrow().get(&key).copied();
        let main = match (known, binary) {
            (Some(known), _) => known,
            (None, Some(_)) => {
                let file = self.process.find(name, self.notices);
                let is_there = file.as_ref().is_ok_and(|file| file.reachable.exists());
                self.lacks_program.update(|before| before || !is_there);
                self.open_file(&file?, true)?
            }
            (None, None) => self.kernel()?.module(name)?,
        };
        self.named.borrow_mut().insert(key, main);
        Ok(Target { all: self, main, is_default: false, has_missed: Cell::default() })
    }

    /// Whether the options name no program and no module.
    pub(crate) fn has_default(&self) -> bool {
        self.options.binary.is_none() && self.options.module.is_none()
    }

    /// Whether some point was looked for in a program, whatever came of it.
    pub fn has_sought_programs(&self) -> bool {
        self.has_sought_programs.get()
    }

    /// Whether some program that was named is not there.
    pub fn lacks_program(&self) -> bool {
        self.lacks_program.get()
    }

    /// The programs and libraries that points were looked for in, by the names that were typed.
    pub fn programs(&self) -> Vec<(String, &'static Binary)> {
        let named = self.named.borrow();
        let programs = named.iter().filter(|((is_program, _), _)| *is_program);
        programs.map(|((_, name), binary)| (name.clone(), *binary)).collect()
    }

    /// From now on, `name` stands for this binary.
    pub fn rebind(&self, name: &str, binary: &'static Binary) {
        self.named.borrow_mut().insert((true, name.to_owned()), binary);
    }

    pub(crate) fn whole_kernel(&self) -> Result<Target<'_>> {
        Ok(Target {
            all: self,
            main: self.kernel()?.vmlinux,
            is_default: true,
            has_missed: Cell::default(),
        })
    }

    /// A site's own binary; for the kernel's, all of the kernel.
    pub fn around(&self, binary: &'static Binary) -> Target<'_> {
        let vmlinux = self.kernel().ok().filter(|_| !binary.is_user()).map(|kernel| kernel.vmlinux);
        let (main, is_default) = (vmlinux.unwrap_or(binary), vmlinux.is_some());
        Target { all: self, main, is_default, has_missed: Cell::default() }
    }

    /// A binary that was opened while its file was still there.
    pub fn opened_before(&self, path: &Path, inode: u64) -> Option<&'static Binary> {
        self.opened
            .borrow()
            .iter()
            .find(|((_, own), binary)| *own == inode && Path::new(&binary.name) == path)
            .map(|(_, binary)| *binary)
            .or_else(|| self.copies.found_before(path, inode))
    }

    /// The binary with this device and inode.
    pub(crate) fn opened_as(&self, identity: (u64, u64)) -> Option<&'static Binary> {
        let opened = self.opened.borrow();
        let mut all = opened.iter().map(|(_, binary)| *binary);
        all.find(|binary| binary.image.is_some_and(|image| image.identity == identity))
    }

    pub(crate) fn opened_by_name(&self, name: &str) -> Option<&'static Binary> {
        self.opened.borrow().iter().map(|(_, binary)| *binary).rfind(|binary| binary.name == name)
    }

    /// The files that a binary is known to share a process with, itself included.
    pub(crate) fn linked_with(&self, binary: &Binary) -> Vec<&'static Binary> {
        let files = binary.image.map(|image| self.process.files_of_program(&image.path));
        files.iter().flatten().filter_map(|file| self.open(file).ok()).collect()
    }

    /// Opens a binary that the user didn't name.
    pub fn open(&self, file: &FoundFile) -> Result<&'static Binary> {
        self.open_file(file, false)
    }

    /// Opens a binary only to name its addresses, for which any copy of it will do. Each container
    /// has its own copy of a file, and what is opened stays mapped until the end.
    pub fn open_any_copy(&self, file: &FoundFile) -> Result<&'static Binary> {
        let original = self.copies.original_of(file, &self.opened.borrow());
        original.map_or_else(|| self.open(file), Ok)
    }

    pub fn open_file(&self, file: &FoundFile, may_download: bool) -> Result<&'static Binary> {
        let identity = identity(&file.reachable);
        if let Some((_, binary)) =
            self.opened.borrow().iter().find(|(other, _)| Some(*other) == identity)
        {
            return Ok(binary);
        }
        let image = Elf::open(&file.reachable)?;
        if image.is_relocatable() {
            return Err(Error::request(format!(
                "{} is an object file or a kernel module",
                file.path.display()
            ))
            .hint("name a module with -m"));
        }
        let search = Search {
            path: file.path.clone(),
            root: file.root.clone(),
            folders: self.options.debug_dir.clone(),
            may_download,
            ..Search::default()
        };
        let binary = Binary::new(
            Role::User { path: file.reachable.clone() },
            file.path.display().to_string(),
            Some(image),
            search,
        );
        self.opened.borrow_mut().extend(identity.map(|identity| (identity, binary)));
        Ok(binary)
    }
}

impl Target<'_> {
    pub fn main(&self) -> &'static Binary {
        self.main
    }

    pub fn binaries(&self) -> Vec<&'static Binary> {
        let kernel = self.is_default.then(|| self.all.kernel().ok()).flatten();
        [self.main]
            .into_iter()
            .chain(kernel.into_iter().flat_map(Kernel::loaded_modules).copied())
            .collect()
    }

    pub fn describe(&self) -> &str {
        if self.is_default { "the kernel or its loaded modules" } else { &self.main.name }
    }

    pub(crate) fn has_missed(&self) -> bool {
        self.has_missed.get()
    }

    /// Adds to an error about a name that wasn't found where else it may be.
    pub fn explain_miss(&self, mut error: Error) -> Error {
        self.has_missed.set(true);
        if self.is_default {
            error = match self.all.process.program() {
                Some(program) => {
                    error.hint(format!("if it is in the program, add `-x {}`", program.display()))
                }
                None => error.hint(
                    "name a program or library with -x, or a module that isn't loaded with -m",
                ),
            };
        }
        self.main.explain_missing_dwarf(error.into_miss())
    }
}
