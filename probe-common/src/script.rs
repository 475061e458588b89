//! What a script asks of user space: actions, renderings, and bpftrace's way to show values.

use crate::plan::Reset;

/// Whose rules the output follows where bprobe's and bpftrace's differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Convention {
    #[default]
    Bprobe,
    /// A symbol has no offset, every float is a double, and enumerators sort by number. A tuple
    /// has no member names. Rows sort by the figure that they show, and stay when they are zeroed.
    Bpftrace,
}

/// Something for user space to do, with a record's fields as its arguments. Such a record starts
/// with its layout's id and has no other header.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// Formats the fields as `printf` does.
    Print { format: String },
    /// The same, as a warning or an error on stderr.
    Complain { format: String, is_error: bool },
    /// Prints the one field, and a newline.
    PrintValue,
    /// Prints the items of the one field, a list of strings, up to the first that is null.
    Join { separator: String },
    /// Prints the file whose path is the formatted fields, up to `max_bytes`.
    Cat { format: String, max_bytes: u32 },
    /// Has the shell run the format, with each field as one word, and prints its output.
    System { format: String },
    /// Prints the plan's aggregate at `index`, resets it, or does both in one step so that no hit
    /// falls between. The optional fields are how many rows to print, and what to divide them by.
    Map { index: usize, prints: bool, reset: Option<Reset> },
    /// Adds a hit to the plan's aggregate at `index`, which lives in user space and may have
    /// `max_keys` rows. The one field is the input, and the key follows at [`Self::KEY`].
    Measure { index: usize, max_keys: u32 },
    /// Ends the run, with the first field as its status.
    Exit,
}

impl Action {
    pub const KEY: u32 = 16;

    /// Whether it is dropped once the output has ended. A map in the kernel would still take a hit.
    pub fn is_for_output(&self) -> bool {
        !matches!(self, Self::Measure { .. })
    }
}

/// A value that only user space can turn into text.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Rendering {
    /// 8 bytes that say whether the address has 4 bytes or 16, then 16 bytes.
    Inet,
    /// 6 bytes.
    MacAddress,
    /// The length of a `struct sockaddr` in 8 bytes, then its bytes.
    SocketAddress,
    /// Laid out as [`crate::meaning::Endpoints`].
    Endpoints,
    /// Laid out as [`crate::meaning::OpenFile`].
    OpenFile,
    /// No bytes: a string of the script's own, whose escapes are meant for the terminal.
    Verbatim {
        text: String,
    },
    /// A time of CLOCK_MONOTONIC, shown in `strftime`'s format with `%f` for microseconds.
    /// This variant and those below it are numbers of 8 bytes.
    Time {
        format: String,
    },
    ErrorText,
    /// With [`Self::COMPAT_CALL`] added for a call of the 32-bit ABI.
    SyscallName,
    SignalName,
    UserName,
    /// A pid, shown as the name that its process has by then.
    ProcessName,
    CgroupPath,
    /// The id of a cgroup, shown as one of the names of the container that it is in.
    Container(ContainerPart),
}

impl Rendering {
    pub const COMPAT_CALL: u64 = 1 << 62;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ContainerPart {
    Name,
    Pod,
    Namespace,
}

impl ContainerPart {
    pub const ALL: [Self; 3] = [Self::Name, Self::Pod, Self::Namespace];

    /// What expressions call it.
    pub fn word(self) -> &'static str {
        match self {
            Self::Name => "container",
            Self::Pod => "pod",
            Self::Namespace => "namespace",
        }
    }
}
