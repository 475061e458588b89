//! The `bpf` system call, and loading programs. aya can't load those for multi-links or with
//! callbacks, so all of them are loaded here.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use probe_ebpf::Function;

const PROG_LOAD: u32 = 5;
const PROG_TEST_RUN: u32 = 10;
const OBJ_GET_INFO_BY_FD: u32 = 15;
const BTF_LOAD: u32 = 18;

const SLEEPABLE: u32 = 1 << 4;
const LOG_SIZE: usize = 16 << 20;
/// The words of `struct bpf_prog_info` with the runs' time and number, and the runs skipped to prevent recursion.
const RUN_TIME: usize = 24;
const RUN_COUNT: usize = 25;
const RECURSION_MISSES: usize = 26;

/// # Safety
/// `attr` must have the command's layout, without padding. Each address in it must be valid for
/// all that the command reads or writes there.
pub(super) unsafe fn call<T>(command: u32, attr: &mut T) -> io::Result<i32> {
    // SAFETY: by this function's contract.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attr, size_of::<T>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

/// # Safety
/// As for [`call`], with a command that gives a new descriptor.
pub(super) unsafe fn create<T>(command: u32, attr: &mut T) -> io::Result<OwnedFd> {
    // SAFETY: by this function's contract; nothing else owns the descriptor.
    unsafe { call(command, attr).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// The address of a slice as the kernel takes it: null for an empty one.
pub(super) fn address<T>(items: &[T]) -> u64 {
    if items.is_empty() { 0 } else { items.as_ptr().expose_provenance() as u64 }
}

pub(super) fn address_mut<T>(items: &mut [T]) -> u64 {
    if items.is_empty() { 0 } else { items.as_mut_ptr().expose_provenance() as u64 }
}

/// The words of a program's or link's info struct, as many as this kernel has.
pub(super) fn info(object: BorrowedFd<'_>) -> io::Result<Vec<u64>> {
    #[repr(C)]
    struct Attr {
        fd: i32,
        size: u32,
        info: u64,
    }
    let mut words = vec![0u64; RECURSION_MISSES + 1];
    let size = size_of_val(words.as_slice()) as u32;
    let mut attr = Attr { fd: object.as_raw_fd(), size, info: address_mut(&mut words) };
    // SAFETY: the buffer has the stated size, and its zeros ask for no further arrays.
    unsafe { call(OBJ_GET_INFO_BY_FD, &mut attr) }?;
    words.truncate(attr.size as usize / 8);
    Ok(words)
}

/// How often the kernel skipped a program because one was running already, if it counts that.
pub fn recursion_misses(program: BorrowedFd<'_>) -> Option<u64> {
    info(program).ok()?.get(RECURSION_MISSES).copied()
}

/// How often a program has run while BPF statistics were on.
pub fn run_count(program: BorrowedFd<'_>) -> io::Result<u64> {
    info(program)?.get(RUN_COUNT).copied().ok_or_else(|| io::ErrorKind::Unsupported.into())
}

/// How many nanoseconds those runs took.
pub fn run_time(program: BorrowedFd<'_>) -> io::Result<u64> {
    info(program)?.get(RUN_TIME).copied().ok_or_else(|| io::ErrorKind::Unsupported.into())
}

/// Runs a raw tracepoint's program once, in this thread.
pub fn run_once(program: BorrowedFd<'_>) -> io::Result<()> {
    // The kernel writes its results to the fields after the descriptor.
    let mut attr = [0i32; 20];
    attr[0] = program.as_raw_fd();
    // SAFETY: the attribute is whole, and has no address.
    unsafe { call(PROG_TEST_RUN, &mut attr) }.map(drop)
}

/// The values are the kernel's.
#[derive(Clone, Copy, Debug)]
pub enum ProgramType {
    /// Uprobes have this type too.
    Kprobe = 2,
    Tracepoint = 5,
    PerfEvent = 7,
    RawTracepoint = 17,
    /// fentry, fexit and iterators.
    Tracing = 26,
}

/// The values are the kernel's.
#[derive(Clone, Copy, Debug)]
pub enum AttachType {
    None = 0,
    Fentry = 24,
    Fexit = 25,
    Iterator = 28,
    PerfEvent = 41,
    KprobeMulti = 42,
    UprobeMulti = 48,
}

pub struct Load<'a> {
    pub name: &'a str,
    pub program_type: ProgramType,
    pub attach_type: AttachType,
    /// For fentry, fexit and iterators, the function's id in the kernel's BTF. Otherwise it is 0.
    pub attach_btf_id: u32,
    pub sleepable: bool,
    pub instructions: &'a [u8],
    /// The kernel is told of them only if the program has more than one function.
    pub function_starts: &'a [Function],
}

/// Why the kernel would not load a program.
#[derive(Debug)]
pub struct Rejection {
    pub cause: io::Error,
    pub log: String,
}

#[repr(C)]
#[derive(Default)]
struct LoadAttr {
    program_type: u32,
    instruction_count: u32,
    instructions: u64,
    license: u64,
    log_level: u32,
    log_size: u32,
    log: u64,
    kernel_version: u32,
    flags: u32,
    name: [u8; 16],
    interface: u32,
    attach_type: u32,
    btf: i32,
    function_size: u32,
    functions: u64,
    function_count: u32,
    line_size: u32,
    lines: u64,
    line_count: u32,
    attach_btf_id: u32,
}

impl Load<'_> {
    pub fn load(&self) -> io::Result<OwnedFd> {
        self.load_with_log(&mut [])
    }

    /// The verifier's log slows it down, so only a second try asks for that.
    pub fn load_or_explain(&self) -> Result<OwnedFd, Rejection> {
        self.load().map_err(|cause| {
            let mut log = vec![0; LOG_SIZE];
            drop(self.load_with_log(&mut log));
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
            Rejection { cause, log: log.to_string_lossy().into_owned() }
        })
    }

    fn load_with_log(&self, log: &mut [u8]) -> io::Result<OwnedFd> {
        let btf = (self.function_starts.len() > 1).then(load_function_btf).transpose()?;
        let with_type = |it: &Function| [it.start, if it.is_global { GLOBAL } else { STATIC }];
        let functions: Vec<[u32; 2]> = match btf {
            Some(_) => self.function_starts.iter().map(with_type).collect(),
            None => Vec::new(),
        };
        let mut attr = LoadAttr {
            program_type: self.program_type as u32,
            instruction_count: (self.instructions.len() / 8) as u32,
            instructions: address(self.instructions),
            license: address(probe_ebpf::LICENSE.to_bytes_with_nul()),
            log_level: u32::from(!log.is_empty()),
            log_size: log.len() as u32,
            log: address_mut(log),
            flags: if self.sleepable { SLEEPABLE } else { 0 },
            attach_type: self.attach_type as u32,
            btf: btf.as_ref().map_or(0, |btf| btf.as_fd().as_raw_fd()),
            function_size: size_of::<[u32; 2]>() as u32,
            functions: address(&functions),
            function_count: functions.len() as u32,
            attach_btf_id: self.attach_btf_id,
            ..LoadAttr::default()
        };
        attr.name[..15].iter_mut().zip(self.name.bytes()).for_each(|(to, byte)| *to = byte);
        // SAFETY: each address is that of a slice that outlives the call, with its own length.
        despite_signals(|| unsafe { create(PROG_LOAD, &mut attr) })
    }
}

/// The verifier gives up with EAGAIN when any signal comes, even that of Ctrl-Z.
fn despite_signals<T>(mut load: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    const TRIES: u32 = 16;
    for _ in 1..TRIES {
        match load() {
            Err(cause) if cause.raw_os_error() == Some(libc::EAGAIN) => {}
            outcome => return outcome,
        }
    }
    load()
}

/// The ids of the two functions in our BTF.
const STATIC: u32 = 2;
const GLOBAL: u32 = 5;

/// The kernel takes several functions only with a type for each. For a callback any will do:
/// `static void bprobe()`. A global function is checked against `long bprobe(long, long)`.
fn load_function_btf() -> io::Result<OwnedFd> {
    const INTEGER: u32 = 1 << 24;
    const FUNCTION: u32 = 12 << 24;
    const PROTOTYPE: u32 = 13 << 24;
    const IS_GLOBAL: u32 = 1;
    const NAMES: &[u8] = b"\0bprobe\0";
    let (name, void_prototype, long, long_prototype) = (1, 1, 3, 4);
    #[rustfmt::skip]
    let types = [
        0, PROTOTYPE, 0,
        name, FUNCTION, void_prototype,
        name, INTEGER, 8, 64,
        0, PROTOTYPE | 2, long, name, long, name, long,
        name, FUNCTION | IS_GLOBAL, long_prototype,
    ];
    let size = size_of_val(&types) as u32;
    // Magic and version, the header's size, then the offset and size of the types and the names.
    let header = [0x0001_eb9f, 24, 0, size, size, NAMES.len() as u32];
    let blob = [bytemuck::bytes_of(&header), bytemuck::bytes_of(&types), NAMES].concat();
    #[repr(C)]
    struct Attr {
        btf: u64,
        log: u64,
        size: u32,
        log_size: u32,
    }
    let mut attr = Attr { btf: address(&blob), log: 0, size: blob.len() as u32, log_size: 0 };
    // SAFETY: the one address is that of `blob`, with its length.
    unsafe { create(BTF_LOAD, &mut attr) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_interrupted_load_is_tried_again() {
        let outcome = |errors: &[i32]| {
            let mut errors = errors.iter().copied().map(io::Error::from_raw_os_error);
            let outcome = despite_signals(|| errors.next().map_or(Ok(()), Err));
            outcome.err().and_then(|cause| cause.raw_os_error())
        };
        assert_eq!(outcome(&[libc::EAGAIN; 3]), None);
        assert_eq!(outcome(&[libc::EAGAIN, libc::EINVAL]), Some(libc::EINVAL));
        assert_eq!(outcome(&[libc::EAGAIN; 99]), Some(libc::EAGAIN));
    }
}
