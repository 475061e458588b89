//! Why the kernel would not take a probe, in the user's terms.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::{fs, io};

use probe_common::plan::{KernelCode, Trigger};

use super::attach::kernel_code;
use crate::sys::kallsyms;
use crate::sys::tracefs::Tracefs;

/// The kernel's own "not supported", which was never meant to reach user space.
const ENOTSUPP: i32 = 524;
const BLACKLIST: &str = "/sys/kernel/debug/kprobes/blacklist";
/// The stretches of the kernel's code that no kprobe may enter.
const FORBIDDEN_TEXT: [&str; 3] = ["kprobes", "noinstr", "entry"];

/// Reads the kernel's lists, which is slow, only once a probe has been refused.
pub(super) struct Diagnosis {
    addresses: LazyCell<HashMap<String, u64>>,
    blacklist: LazyCell<HashSet<String>>,
    traceable: LazyCell<Option<HashSet<String>>>,
}

impl Diagnosis {
    pub(super) fn new() -> Self {
        Self {
            addresses: LazyCell::new(|| {
                let symbols = kallsyms::all().iter();
                symbols.map(|symbol| (symbol.name.clone(), symbol.address)).collect()
            }),
            blacklist: LazyCell::new(|| {
                column(&fs::read_to_string(BLACKLIST).unwrap_or_default(), 1)
            }),
            traceable: LazyCell::new(|| {
                Some(column(&Tracefs::open().ok()?.read("available_filter_functions").ok()?, 0))
            }),
        }
    }

    /// Whether ftrace can hook the function, if the kernel tells.
    pub(super) fn is_traceable(&self, function: &str) -> Option<bool> {
        self.traceable.as_ref().map(|functions| functions.contains(function))
    }

    pub(super) fn explain(&self, trigger: &Trigger, cause: &io::Error) -> String {
        let in_user_space = trigger.in_user_space();
        match (cause.raw_os_error(), kernel_code(trigger)) {
            (None, _) => cause.to_string(),
            (Some(libc::EPERM | libc::EACCES), _) => {
                format!("{cause}: it takes root, and a kernel that is not in lockdown")
            }
            (Some(libc::EMFILE), _) => "too many open files: raise the limit with `ulimit -n`".into(),
            (Some(libc::EILSEQ), _) => "the kernel finds no instruction that starts there".into(),
            (Some(libc::EADDRNOTAVAIL), Some(code)) => {
                format!("the kernel has several functions named `{}`", code.symbol)
            }
            (Some(libc::EINVAL | libc::ENOENT | libc::ERANGE), Some(code)) => self.forbidden(code),
            (Some(ENOTSUPP | libc::EOPNOTSUPP | libc::ENOEXEC), _) if in_user_space => {
                "uprobes can't take this instruction, such as one with a lock prefix or a trap; try the next one".into()
            }
            (Some(libc::ENOENT), _) if matches!(trigger, Trigger::RawTracepoint { .. }) => {
                "this kernel has no such tracepoint".into()
            }
            (Some(ENOTSUPP), _) => "the kernel doesn't support a probe there".into(),
            _ => format!("the kernel refused it: {cause}"),
        }
    }

    fn forbidden(&self, code: &KernelCode) -> String {
        let name = &code.symbol;
        let Some(address) = self.addresses.get(name) else {
            return format!("the running kernel has no function `{name}`");
        };
        let lies_between = |start: &str, end: &str| {
            let bounds = self.addresses.get(start).zip(self.addresses.get(end));
            bounds.is_some_and(|(start, end)| (start..end).contains(&address))
        };
        let in_text =
            |part| lies_between(&format!("__{part}_text_start"), &format!("__{part}_text_end"));
        if lies_between("_sinittext", "_einittext") {
            format!("`{name}` is __init code, which the kernel freed after it booted")
        } else if self.blacklist.contains(name) || FORBIDDEN_TEXT.into_iter().any(in_text) {
            format!("`{name}` is on the kernel's kprobe blacklist")
        } else if self.is_traceable(name) == Some(false) {
            format!("`{name}` is marked notrace, or is on the kernel's kprobe blacklist")
        } else {
            format!(
                "the kernel forbids a probe there: `{name}` is on its blacklist, or it patches that instruction itself"
            )
        }
    }
}

/// The words at one position of each line.
fn column(text: &str, position: usize) -> HashSet<String> {
    text.lines()
        .filter_map(|line| line.split_whitespace().nth(position))
        .map(str::to_owned)
        .collect()
}
