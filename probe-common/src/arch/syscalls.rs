//! The system calls of the architecture's own ABI, and of its 32-bit one.

use syscalls::{aarch64, arm, x86, x86_64};

use super::Arch;

/// A system call by its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SyscallId {
    /// `None` stands for all the numbers that have no name.
    pub number: Option<u16>,
    /// It belongs to the 32-bit ABI.
    pub is_compat: bool,
}

impl SyscallId {
    /// No number with a name is as large as the last of so many.
    pub const NUMBERS: u16 = 1024;
}

impl Arch {
    pub fn syscall_name(self, number: u64, is_compat: bool) -> Option<&'static str> {
        let number = usize::try_from(number).ok()?;
        let name = match (self, is_compat) {
            (Self::X86_64, true) => x86::Sysno::new(number)?.name(),
            (Self::X86_64, false) => x86_64::Sysno::new(number)?.name(),
            (Self::Arm64, true) => arm::Sysno::new(number)?.name(),
            // The table has the numbers that only 32-bit architectures give out, and an older name.
            (Self::Arm64, false) => match aarch64::Sysno::new(number)?.name() {
                "fstatat" => "newfstatat",
                name => Some(name).filter(|name| !name.ends_with("time64"))?,
            },
        };
        Some(name.trim_start_matches("r#"))
    }

    /// All the calls that have a name, the architecture's own first.
    pub fn syscalls(self) -> impl Iterator<Item = (&'static str, SyscallId)> {
        [false, true].into_iter().flat_map(move |is_compat| {
            (0..SyscallId::NUMBERS).filter_map(move |number| {
                let name = self.syscall_name(number.into(), is_compat)?;
                Some((name, SyscallId { number: Some(number), is_compat }))
            })
        })
    }

    /// The member of `struct task_struct`, and the bit of it, that is set during a 32-bit call. On
    /// x86-64, a 64-bit program can make one too.
    pub const fn compat_call_flag(self) -> (&'static str, u32) {
        match self {
            Self::X86_64 => ("thread_info.status", 2),
            Self::Arm64 => ("thread_info.flags", 1 << 22),
        }
    }

    /// The first of the two registers that a 64-bit parameter of a 32-bit call takes, if `free` is next.
    pub const fn compat_pair_start(self, free: u8) -> u8 {
        match self {
            Self::X86_64 => free,
            Self::Arm64 => free.next_multiple_of(2),
        }
    }

    /// The calls that the kernel may report at the end of an exec that succeeded, whichever began it.
    pub fn syscalls_after_exec(self) -> impl Iterator<Item = SyscallId> {
        self.syscalls().filter(|(name, _)| *name == "execve").map(|(_, call)| call)
    }

    /// The parameters of a 32-bit call, as C declares them, where they are not those of a 64-bit
    /// call. A `loff_t` or a `u64` takes two registers, the low half first.
    pub fn compat_syscall_parameters(self, name: &str) -> Option<&'static str> {
        Some(match name {
            "mmap" | "select" => "void *arg",
            "mmap2" => "void *addr, size_t len, int prot, int flags, int fd, unsigned long pgoff",
            "clone" => {
                "unsigned long clone_flags, void *newsp, int *parent_tidptr, void *tls, int *child_tidptr"
            }
            "_llseek" => {
                "unsigned int fd, unsigned int offset_high, unsigned int offset_low, void *result, unsigned int whence"
            }
            "truncate64" => "char *path, loff_t length",
            "ftruncate64" => "unsigned int fd, loff_t length",
            "ftruncate" => "unsigned int fd, long length",
            "fadvise64_64" => "int fd, loff_t offset, loff_t len, int advice",
            "statfs64" => "char *pathname, size_t sz, void *buf",
            "fstatfs64" => "unsigned int fd, size_t sz, void *buf",
            "waitpid" => "pid_t pid, int *stat_addr, int options",
            "socketcall" => "int call, void *args",
            "signal" => "int sig, void *handler",
            "sigaction" => "int sig, void *act, void *oact",
            "sigprocmask" => "int how, void *nset, void *oset",
            "umount" => "char *name",
            "nice" => "int increment",
            _ => return None,
        })
    }

    /// The names that the kernel's `sys_enter_NAME` tracepoint with this call's parameters may have.
    pub fn syscall_event_names(self, name: &str) -> [String; 4] {
        let stem = match name {
            "umount2" => "umount",
            "_newselect" => "select",
            "ugetrlimit" => "getrlimit",
            _ => {
                ["_time64", "64", "32"].iter().find_map(|it| name.strip_suffix(it)).unwrap_or(name)
            }
        };
        [name.to_owned(), stem.to_owned(), format!("new{stem}"), format!("{stem}64")]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_has_a_name_in_each_abi() {
        assert_eq!(Arch::X86_64.syscall_name(20, false), Some("writev"));
        assert_eq!(Arch::X86_64.syscall_name(20, true), Some("getpid"));
        let on_arm64 =
            [(56, false), (79, false), (5, true)].map(|it| Arch::Arm64.syscall_name(it.0, it.1));
        assert_eq!(on_arm64, ["openat", "newfstatat", "open"].map(Some));
        assert_eq!(Arch::X86_64.syscall_name((SyscallId::NUMBERS - 1).into(), false), None);
    }
}
