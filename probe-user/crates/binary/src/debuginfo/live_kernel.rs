//! The running kernel's code, from `/proc/kcore`.
//!
//! The kernel patches itself as it starts and runs: static keys, alternatives, thunks. So its file
//! doesn't say which way control goes, and with only BTF there is no file at all.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use object::LittleEndian as LE;
use object::elf::{FileHeader64, PT_LOAD};
use object::read::ReadCache;
use object::read::elf::{FileHeader, ProgramHeader};
use probe_common::arch::SMALLEST_PAGE;
use probe_host::error::{Error, Result};
use probe_host::sys::kallsyms::{self, KernelSymbol};

use super::binary::{Binary, Role};
use super::kernel::Kernel;

/// No function is larger. The size of the last symbol before a gap can be.
const LARGEST_FUNCTION: u64 = 1 << 20;

pub struct LiveKernel {
    /// `None` for a kernel that isn't the running one, whose file is read instead.
    memory: Option<File>,
    /// The addresses of each segment, with its offset in the file.
    segments: Vec<(Range<u64>, u64)>,
    vmlinux: &'static Binary,
    /// How far KASLR has moved vmlinux.
    slide: u64,
    modules: Vec<&'static Binary>,
    /// By address.
    module_functions: Vec<&'static KernelSymbol>,
}

impl LiveKernel {
    pub fn open(kernel: &Kernel) -> Result<Self> {
        if !kernel.is_running() {
            let (segments, modules, module_functions) = Default::default();
            return Ok(Self {
                memory: None,
                segments,
                vmlinux: kernel.vmlinux,
                slide: 0,
                modules,
                module_functions,
            });
        }
        let unreadable = |cause: &dyn std::fmt::Display| {
            Error::system(format!("can't read the kernel's code from /proc/kcore: {cause}"))
                .hint("a path in the kernel needs root, and a kernel that is not locked down")
        };
        let memory = File::open("/proc/kcore").map_err(|cause| unreadable(&cause))?;
        let segments = segments(&memory).map_err(|cause| unreadable(&cause))?;
        let landmark = probe_common::plan::Anchor::TEXT;
        let live = kallsyms::all().iter().find(|it| it.name == landmark && it.address != 0);
        let linked = kernel.vmlinux.symbols().named(landmark).first().copied();
        let (live, linked) =
            live.zip(linked).ok_or_else(|| unreadable(&"its addresses are hidden"))?;
        let in_modules = kallsyms::all().iter().filter(|it| it.is_text && it.module.is_some());
        let mut module_functions = Vec::from_iter(in_modules);
        module_functions.sort_by_key(|symbol| symbol.address);
        Ok(Self {
            memory: Some(memory),
            segments,
            vmlinux: kernel.vmlinux,
            slide: live.address.wrapping_sub(linked.address),
            modules: kernel.loaded_modules().to_vec(),
            module_functions,
        })
    }

    /// The bytes that are now at some link-time addresses, and the address that they run at.
    pub fn code(&self, binary: &Binary, linked: &Range<u64>) -> Option<(Vec<u8>, u64)> {
        let Some(memory) = &self.memory else {
            return Some((binary.code(linked)?.to_vec(), linked.start));
        };
        let start = self.running_address(binary, linked.start)?;
        let (segment, offset) = self.segments.iter().find(|(range, _)| range.contains(&start))?;
        let size = Some(linked.end - linked.start).filter(|size| *size <= LARGEST_FUNCTION)?;
        let mut bytes = vec![0; size as usize];
        memory.read_exact_at(&mut bytes, offset + (start - segment.start)).ok()?;
        Some((bytes, start))
    }

    fn running_address(&self, binary: &Binary, linked: u64) -> Option<u64> {
        if !matches!(binary.role, Role::Module { .. }) {
            return Some(linked.wrapping_add(self.slide));
        }
        if binary.layout().is_none() {
            return Some(linked);
        }
        let symbol = binary.function_symbol(linked)?;
        let is_it = |it: &&&KernelSymbol| {
            it.name == symbol.name && it.module.as_ref() == Some(&binary.name)
        };
        match Vec::from_iter(self.module_functions.iter().filter(is_it))[..] {
            [only] => Some(only.address + (linked - symbol.address)),
            _ => None,
        }
    }

    /// Whether a running address is in the code that an optimised kprobe jumps to.
    pub fn is_kprobe_detour(&self, address: u64) -> bool {
        let below = self.module_functions.partition_point(|symbol| symbol.address <= address);
        let page =
            self.module_functions[..below].last().filter(|it| address - it.address < SMALLEST_PAGE);
        page.is_some_and(|it| it.name == "kprobe_optinsn_page")
    }

    /// The binary that a running address is in, and the link-time address there.
    pub fn locate(&self, address: u64) -> Option<(&'static Binary, u64)> {
        let linked = address.wrapping_sub(self.slide);
        if self.vmlinux.function_symbol(linked).is_some()
            || self.vmlinux.symbols().starting_at(linked).next().is_some()
        {
            return Some((self.vmlinux, linked));
        }
        let below = self.module_functions.partition_point(|symbol| symbol.address <= address);
        let listed = self.module_functions[..below].last()?;
        let module = *self.modules.iter().find(|it| Some(&it.name) == listed.module.as_ref())?;
        let linked = match module.symbols().named(&listed.name)[..] {
            _ if module.layout().is_none() => address,
            [only] => only.address + (address - listed.address),
            _ => return None,
        };
        module.function_symbol(linked).map(|_| (module, linked))
    }
}

fn segments(memory: &File) -> object::Result<Vec<(Range<u64>, u64)>> {
    let cache = ReadCache::new(memory);
    let headers = FileHeader64::<LE>::parse(&cache)?.program_headers(LE, &cache)?;
    let loaded = headers.iter().filter(|header| header.p_type(LE) == PT_LOAD);
    let segment = |it: &object::elf::ProgramHeader64<LE>| {
        (it.p_vaddr(LE)..it.p_vaddr(LE).saturating_add(it.p_memsz(LE)), it.p_offset(LE))
    };
    Ok(loaded.map(segment).collect())
}
