//! The links that aya can't make: with a kprobe's cookie, and to many probes at once.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use super::bpf::{AttachType, address, create, info};

const RAW_TRACEPOINT_OPEN: u32 = 17;
const LINK_CREATE: u32 = 28;
const ITER_CREATE: u32 = 33;
const AT_RETURN: u64 = 1;

// The words of `struct bpf_link_info` that count missed hits. A kernel whose struct reaches
// `KPROBE_MISSED` (Linux 6.7) fills in both. An older one has room for `MULTI_MISSED`, but leaves
// it 0.
const MULTI_MISSED: usize = 4;
const KPROBE_MISSED: usize = 6;

/// Keeps a program attached.
#[derive(Debug)]
pub struct Link(OwnedFd);

/// One probe of a uprobe multi-link.
#[derive(Clone, Copy)]
pub struct Uprobe {
    pub offset: u64,
    /// The file offset of a marker's semaphore, or 0.
    pub semaphore: u64,
    pub cookie: u64,
}

#[repr(C)]
struct Attr<const WORDS: usize> {
    program: i32,
    target: i32,
    attach_type: u32,
    flags: u32,
    /// What follows depends on the attach type.
    words: [u64; WORDS],
}

/// Two 32-bit fields as the word that they take.
fn halves(first: u64, second: u64) -> u64 {
    first | second << 32
}

impl Link {
    /// # Safety
    /// The addresses among `words` must be valid for the attach type.
    unsafe fn create<const WORDS: usize>(
        program: BorrowedFd<'_>,
        target: Option<BorrowedFd<'_>>,
        attach_type: AttachType,
        words: [u64; WORDS],
    ) -> io::Result<Self> {
        let (program, target) = (program.as_raw_fd(), target.map_or(0, |fd| fd.as_raw_fd()));
        let mut attr = Attr { program, target, attach_type: attach_type as u32, flags: 0, words };
        // SAFETY: by this function's contract.
        unsafe { create(LINK_CREATE, &mut attr) }.map(Self)
    }

    pub fn perf_event(
        program: BorrowedFd<'_>,
        event: BorrowedFd<'_>,
        cookie: u64,
    ) -> io::Result<Self> {
        // SAFETY: there is no address.
        unsafe { Self::create(program, Some(event), AttachType::PerfEvent, [cookie]) }
    }

    /// Links a program to the iterator that it was loaded for.
    pub fn iterator(program: BorrowedFd<'_>) -> io::Result<Self> {
        // SAFETY: there is no address.
        unsafe { Self::create(program, None, AttachType::Iterator, []) }
    }

    /// Has an iterator's program visit each of its objects.
    pub fn iterate(&self) -> io::Result<()> {
        // SAFETY: the attribute is a descriptor and flags, with no address.
        let visit = unsafe { create(ITER_CREATE, &mut [self.0.as_raw_fd(), 0]) }?;
        let mut visit = std::fs::File::from(visit);
        loop {
            match io::copy(&mut visit, &mut io::sink()) {
                // The kernel pauses after each million objects.
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return outcome.map(drop),
            }
        }
    }

    /// Without a name, links an fentry or fexit program to the function that it was loaded for.
    pub fn raw_tracepoint(program: BorrowedFd<'_>, name: Option<&str>) -> io::Result<Self> {
        let name = name.map(CString::new).transpose()?;
        let name_address = name.as_ref().map_or(0, |name| address(name.as_bytes_with_nul()));
        let mut attr = [name_address, program.as_raw_fd().cast_unsigned().into()];
        // SAFETY: the one address is null, or that of a string that outlives the call.
        unsafe { create(RAW_TRACEPOINT_OPEN, &mut attr) }.map(Self)
    }

    /// Each function comes with its cookie.
    pub fn kprobes(
        program: BorrowedFd<'_>,
        functions: &[(&str, u64)],
        at_return: bool,
    ) -> io::Result<Self> {
        let names: Vec<CString> =
            functions.iter().map(|(name, _)| CString::new(*name)).collect::<Result<_, _>>()?;
        let symbols: Vec<u64> =
            names.iter().map(|name| address(name.as_bytes_with_nul())).collect();
        let cookies: Vec<u64> = functions.iter().map(|(_, cookie)| *cookie).collect();
        let flags = if at_return { AT_RETURN } else { 0 };
        let words = [halves(flags, symbols.len() as u64), address(&symbols), 0, address(&cookies)];
        // SAFETY: both arrays have the stated length, and they and the strings outlive the call.
        unsafe { Self::create(program, None, AttachType::KprobeMulti, words) }
    }

    /// Whether the kernel has kprobe multi-links. The trial passes a bad address for the list of
    /// names. A kernel that has them reads the list and fails with EFAULT; others fail before that.
    pub fn has_kprobes(program: BorrowedFd<'_>) -> bool {
        let unmapped = 1;
        // SAFETY: the kernel only reads there, and checks the address.
        let tried = unsafe {
            Self::create(program, None, AttachType::KprobeMulti, [halves(0, 1), unmapped, 0, 0])
        };
        tried.is_err_and(|cause| cause.raw_os_error() == Some(libc::EFAULT))
    }

    pub fn uprobes(
        program: BorrowedFd<'_>,
        path: &CStr,
        probes: &[Uprobe],
        at_return: bool,
        pid: Option<u32>,
    ) -> io::Result<Self> {
        let column = |field: fn(&Uprobe) -> u64| probes.iter().map(field).collect::<Vec<u64>>();
        let columns = [column(|p| p.offset), column(|p| p.semaphore), column(|p| p.cookie)];
        let words = [
            address(path.to_bytes_with_nul()),
            address(&columns[0]),
            address(&columns[1]),
            address(&columns[2]),
            halves(probes.len() as u64, if at_return { AT_RETURN } else { 0 }),
            pid.unwrap_or(0).into(),
        ];
        // SAFETY: the arrays have the stated length, and they and the path outlive the call.
        unsafe { Self::create(program, None, AttachType::UprobeMulti, words) }
    }

    /// The hits that the kernel missed on this link to one kprobe, if it reports them.
    pub fn kprobe_missed(&self) -> Option<u64> {
        info(self.0.as_fd()).ok()?.get(KPROBE_MISSED).copied()
    }

    /// The same for a kprobe multi-link.
    pub fn kprobes_missed(&self) -> Option<u64> {
        let words = info(self.0.as_fd()).ok()?;
        words.get(KPROBE_MISSED).and(words.get(MULTI_MISSED)).copied()
    }
}
