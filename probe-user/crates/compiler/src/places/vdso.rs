//! Functions that the C library hands over to the vDSO, such as `gettimeofday` and `time`.
//!
//! The vDSO is no file, so it can't take a uprobe. The last instruction that such a call runs in a
//! file is the caller's jump or call through its GOT, and the probe goes there.

use probe_binary::arch::{Flow, Taken};
use probe_binary::debuginfo::binary::Binary;

use super::{Copy, Targets};

/// How the names in the vDSO start on x86-64, and on arm64.
const VDSO_PREFIXES: [&[u8]; 2] = [b"__vdso_", b"__kernel_"];

/// The places that stand for the function's entry, if it is one of the vDSO and has known callers.
pub(super) fn entries_in_callers(function: &Copy, targets: &Targets) -> Option<Vec<Copy>> {
    let (library, name) = (function.binary, &function.name);
    if !function.is_resolver() || !looks_up_vdso(library, function.address) {
        return None;
    }
    let aliases = Vec::from_iter(library.symbols().starting_at(function.address).map(|it| it.name));
    let files = targets.process.files().iter().filter_map(|file| targets.open(file).ok());
    let mut entries = Vec::new();
    for caller in files.filter(|file| file.dynamic_symbols().has_any(&aliases)) {
        let users = caller.users_through_got(&aliases, library, function.address);
        let branches = users.filter(|it| it.flow != Flow::Next);
        entries.extend(branches.map(|branch| function.in_caller(caller, branch)));
    }
    if entries.is_empty() {
        targets.notices.warn(format!(
            "`{name}` runs in the vDSO, where no probe can go, so its calls are not seen; with \
             `-p PID` or `-- COMMAND`, the calls in that program's own code are probed"
        ));
        return None;
    }
    targets.notices.warn(format!(
        "`{name}` runs in the vDSO, so it is probed where the program and its libraries call it; \
         calls through a function pointer, or from files that are loaded later, are not seen"
    ));
    Some(entries)
}

/// Such an IFUNC resolver looks its choice up by a name such as `__vdso_time`.
fn looks_up_vdso(binary: &Binary, resolver: u64) -> bool {
    let is_vdso_name = |at: u64| {
        let starts_with = |prefix: &[u8]| {
            binary.code(&(at..at.saturating_add(prefix.len() as u64))) == Some(prefix)
        };
        VDSO_PREFIXES.into_iter().any(starts_with)
    };
    binary.extent(resolver).iter().any(|range| {
        let taken = binary.machine_code(range).addresses_taken();
        taken.into_iter().any(|it| matches!(it, Taken::Relative(at) if is_vdso_name(at)))
    })
}
