//! What ELF files and their dynamic loaders do differently on each architecture.

use gimli::Operation::{self, RegisterOffset, UnsignedConstant};
use object::{Architecture, elf};
use probe_common::arch::Arch;

use super::{MachineCode, arm64};

/// The size of the `endbr64` or `bti` that may come before the jump in a PLT stub.
pub const STUB_PREFIX: u64 = 4;

/// Every PLT stub starts at a multiple of this.
pub(crate) const STUB_ALIGNMENT: usize = 8;

/// On arm64, the size of the code for lazy binding with which `.plt` starts.
pub(crate) const PLT_HEADER: u64 = 32;

/// `None` for a machine that bprobe is not ported to.
pub(crate) fn arch_of(machine: Architecture) -> Option<Arch> {
    match machine {
        Architecture::X86_64 => Some(Arch::X86_64),
        Architecture::Aarch64 => Some(Arch::Arm64),
        _ => None,
    }
}

/// The dialect of its call frame information.
pub(crate) fn cfi_vendor(arch: Arch) -> gimli::Vendor {
    match arch {
        Arch::X86_64 => gimli::Vendor::Default,
        Arch::Arm64 => gimli::Vendor::AArch64,
    }
}

/// What a dynamic relocation makes the loader write.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Relocation {
    /// A symbol's address, in a GOT entry.
    GlobalData,
    /// The address that an IFUNC resolver returns.
    Resolver,
    /// A thread-local variable's offset from the thread pointer.
    TlsOffset,
    /// A file's index in the DTV.
    TlsModule,
    TlsDescriptor,
}

impl Relocation {
    pub(crate) fn of(arch: Arch, r_type: u32) -> Option<Self> {
        Some(match (arch, r_type) {
            (Arch::X86_64, elf::R_X86_64_GLOB_DAT) => Self::GlobalData,
            (Arch::X86_64, elf::R_X86_64_IRELATIVE) => Self::Resolver,
            (Arch::X86_64, elf::R_X86_64_TPOFF64) => Self::TlsOffset,
            (Arch::X86_64, elf::R_X86_64_DTPMOD64) => Self::TlsModule,
            (Arch::X86_64, elf::R_X86_64_TLSDESC) => Self::TlsDescriptor,
            (Arch::Arm64, elf::R_AARCH64_GLOB_DAT) => Self::GlobalData,
            (Arch::Arm64, elf::R_AARCH64_IRELATIVE) => Self::Resolver,
            (Arch::Arm64, elf::R_AARCH64_TLS_TPREL) => Self::TlsOffset,
            (Arch::Arm64, elf::R_AARCH64_TLS_DTPMOD) => Self::TlsModule,
            (Arch::Arm64, elf::R_AARCH64_TLSDESC) => Self::TlsDescriptor,
            _ => return None,
        })
    }
}

/// The CFA's offset from the stack pointer at `address`, if this is the CFI expression that linkers
/// write for the PLT. Each stub has 16 bytes, and pushes a word part of the way through them.
pub(crate) fn cfa_in_plt<R: gimli::Reader>(
    expression: &[Operation<R>],
    address: u64,
) -> Option<i64> {
    match *expression {
        [
            RegisterOffset { offset, .. },
            RegisterOffset { .. },
            UnsignedConstant { value: 15 },
            _,
            UnsignedConstant { value: pushed },
            ..,
        ] => Some(offset.wrapping_add(if address % 16 >= pushed { 8 } else { 0 })),
        _ => None,
    }
}

/// Where the kernel has saved the interrupted registers, from the stack pointer at a signal's trampoline.
pub struct SignalFrame {
    pub frame_pointer: i64,
    pub link_register: i64,
    pub stack_pointer: i64,
    pub program_counter: i64,
}

impl SignalFrame {
    /// arm64's. On x86-64 the C library's CFI describes it.
    pub const WITH_LINK_REGISTER: Self =
        Self { frame_pointer: 544, link_register: 552, stack_pointer: 560, program_counter: 568 };

    /// `None` unless the code is such a trampoline.
    pub(crate) fn after(code: MachineCode<'_>) -> Option<Self> {
        (code.arch == Arch::Arm64 && code.bytes.starts_with(&arm64::SIGNAL_TRAMPOLINE))
            .then_some(Self::WITH_LINK_REGISTER)
    }
}

/// Where the dynamic loaders and their files usually are.
pub struct Loaders {
    pub glibc: &'static str,
    pub glibc_folders: &'static [&'static str],
    /// The flags of a library's entry in `ld.so.cache`.
    pub cache_flags: usize,
    pub musl: &'static str,
    /// The file that lists musl's folders, below its prefix.
    pub musl_config: &'static str,
}

impl Loaders {
    pub const fn of(arch: Arch) -> Self {
        match arch {
            Arch::X86_64 => Self {
                glibc: "/lib64/ld-linux-x86-64.so.2",
                glibc_folders: &[
                    "/lib/x86_64-linux-gnu",
                    "/usr/lib/x86_64-linux-gnu",
                    "/lib64",
                    "/usr/lib64",
                    "/lib",
                    "/usr/lib",
                ],
                cache_flags: 0x0303,
                musl: "/lib/ld-musl-x86_64.so.1",
                musl_config: "etc/ld-musl-x86_64.path",
            },
            Arch::Arm64 => Self {
                glibc: "/lib/ld-linux-aarch64.so.1",
                glibc_folders: &[
                    "/lib/aarch64-linux-gnu",
                    "/usr/lib/aarch64-linux-gnu",
                    "/lib64",
                    "/usr/lib64",
                    "/lib",
                    "/usr/lib",
                ],
                cache_flags: 0x0a03,
                musl: "/lib/ld-musl-aarch64.so.1",
                musl_config: "etc/ld-musl-aarch64.path",
            },
        }
    }
}
