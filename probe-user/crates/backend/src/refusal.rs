//! Why the kernel would not take a probe, in the user's terms.
//!
//! The kernel's lists are slow to read, so each is read only once a probe has been refused.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;
use std::{fs, io};

use probe_common::arch::Arch;
use probe_common::plan::{Side, Trigger};
use probe_host::error::{Doing, Result};
use probe_host::sys::tracefs::Tracefs;
use probe_host::sys::{kallsyms, rights};

/// The kernel's own "not supported", which was never meant to reach user space.
const ENOTSUPP: i32 = 524;
/// The stretches of the kernel's code that no kprobe may enter.
const FORBIDDEN_TEXT: [&str; 3] = ["kprobes", "noinstr", "entry"];

static ADDRESSES: LazyLock<HashMap<&str, u64>> = LazyLock::new(|| {
    kallsyms::all().iter().map(|symbol| (symbol.name.as_str(), symbol.address)).collect()
});
static BLACKLIST: LazyLock<HashSet<String>> = LazyLock::new(|| {
    column(&fs::read_to_string("/sys/kernel/debug/kprobes/blacklist").unwrap_or_default(), 1)
});
static TRACEABLE: LazyLock<Option<HashSet<String>>> = LazyLock::new(|| {
    Some(column(&Tracefs::open().ok()?.read("available_filter_functions").ok()?, 0))
});

/// Whether ftrace can hook the function, if the kernel tells.
pub(super) fn is_traceable(function: &str) -> Option<bool> {
    TRACEABLE.as_ref().map(|functions| functions.contains(function))
}

/// A shortage is no one site's fault, and would spoil the rest of the run too.
pub(super) fn is_shortage(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
}

/// Whether one of several probes that failed together can be the cause. Only in the kernel can a
/// single place be forbidden.
fn may_be_one_site(side: Side, cause: &io::Error) -> bool {
    let is_denied = matches!(cause.raw_os_error(), None | Some(libc::EPERM | libc::EACCES));
    !is_shortage(cause) && (side == Side::Kernel || !is_denied)
}

/// Probes that the kernel refused together, and its answer.
pub(super) type Refused<T> = (Vec<T>, io::Error);

/// Attaches probes that succeed or fail as a whole. Where one of them may have failed the others,
/// each half is tried again. Gives the probes that stay refused.
pub(super) fn by_halves<T>(
    side: Side,
    probes: &[T],
    attach: &mut impl FnMut(&[T]) -> Result<Option<Refused<T>>>,
) -> Result<Vec<Refused<T>>> {
    if probes.is_empty() {
        return Ok(Vec::new());
    }
    match attach(probes)? {
        Some((failed, cause)) if failed.len() > 1 && may_be_one_site(side, &cause) => {
            let (some, others) = failed.split_at(failed.len() / 2);
            let mut refused = by_halves(side, some, attach)?;
            refused.extend(by_halves(side, others, attach)?);
            Ok(refused)
        }
        outcome => Ok(Vec::from_iter(outcome)),
    }
}

/// The reason for one site. A shortage is an error.
pub(super) fn reason(trigger: &Trigger, cause: io::Error) -> Result<String> {
    if is_shortage(&cause) {
        return Err(cause).doing(|| "attach to all the sites");
    }
    Ok(explain(trigger, &cause))
}

pub(super) fn explain(trigger: &Trigger, cause: &io::Error) -> String {
    match (cause.raw_os_error(), trigger.kernel_code()) {
        (None, _) => cause.to_string(),
        (Some(libc::EPERM | libc::EACCES), _) => rights::why_denied(),
        (Some(libc::ENOSPC), _) if matches!(trigger, Trigger::Watch(_)) => format!(
            "too few of the CPU's {} debug registers are free; each covers up to 8 aligned bytes, \
             and other watchpoints and debuggers take theirs",
            Arch::HOST.debug_registers()
        ),
        (Some(libc::EINVAL), _) if matches!(trigger, Trigger::Watch(_)) => {
            "the kernel allows no watchpoint at this address".into()
        }
        (Some(libc::ENOENT | libc::EOPNOTSUPP | libc::EINVAL), _)
            if let Trigger::Counter(counter) = trigger =>
        {
            format!(
                "this machine can't sample `{}`, and most virtual machines have no hardware \
                 counters; `perf:cpu-clock` needs none",
                counter.name
            )
        }
        (Some(libc::EILSEQ), _) => "the kernel finds no instruction that starts there".into(),
        (Some(libc::EADDRNOTAVAIL), Some(code)) => {
            format!("the kernel has several functions named `{}`", code.symbol)
        }
        (Some(libc::EINVAL | libc::ENOENT | libc::ERANGE), Some(code)) => forbidden(&code.symbol),
        (Some(ENOTSUPP | libc::EOPNOTSUPP | libc::ENOEXEC), _) if trigger.in_user_space() => {
            "uprobes can't take this instruction, such as one with a lock prefix or a trap; \
             try the next one"
                .into()
        }
        (Some(libc::ENOENT), _) if matches!(trigger, Trigger::RawTracepoint { .. }) => {
            "this kernel has no such tracepoint".into()
        }
        (Some(ENOTSUPP), _) => "the kernel doesn't support a probe there".into(),
        _ => format!("the kernel refused it: {cause}"),
    }
}

fn forbidden(name: &str) -> String {
    let Some(address) = ADDRESSES.get(name) else {
        return format!("the running kernel has no function `{name}`");
    };
    let lies_between = |start: &str, end: &str| {
        let bounds = ADDRESSES.get(start).zip(ADDRESSES.get(end));
        bounds.is_some_and(|(start, end)| (start..end).contains(&address))
    };
    let in_text =
        |part| lies_between(&format!("__{part}_text_start"), &format!("__{part}_text_end"));
    if lies_between("_sinittext", "_einittext") {
        format!("`{name}` is __init code, which the kernel freed after it booted")
    } else if BLACKLIST.contains(name) || FORBIDDEN_TEXT.into_iter().any(in_text) {
        format!("`{name}` is on the kernel's kprobe blacklist")
    } else if is_traceable(name) == Some(false) {
        format!("`{name}` is marked notrace, or is on the kernel's kprobe blacklist")
    } else {
        let near_atomic = match Arch::HOST.kprobe_free_instructions_after_atomic() {
            0 => String::new(),
            count => {
                format!("it is up to {count} instructions after an atomic or ordered load, or ")
            }
        };
        format!(
            "{near_atomic}the kernel patches that instruction itself, or `{name}` is on the kprobe \
             blacklist"
        )
    }
}

/// The words at one position of each line.
fn column(text: &str, position: usize) -> HashSet<String> {
    text.lines()
        .filter_map(|line| line.split_whitespace().nth(position))
        .map(str::to_owned)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn halving_finds_the_culprits_unless_all_are_denied() {
        let refused = |code| {
            let mut attach = |probes: &[u32]| {
                let fails = probes.contains(&2) || probes.contains(&5);
                Ok(fails.then(|| (probes.to_vec(), io::Error::from_raw_os_error(code))))
            };
            let refused = by_halves(Side::User, &[1, 2, 3, 4, 5], &mut attach).unwrap();
            Vec::from_iter(refused.into_iter().map(|(probes, _)| probes))
        };
        assert_eq!(refused(ENOTSUPP), [[2], [5]]);
        assert_eq!(refused(libc::EPERM), [[1, 2, 3, 4, 5]]);
    }
}
