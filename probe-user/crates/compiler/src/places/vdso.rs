//! Functions that the C library hands over to the vDSO, such as `gettimeofday` and `time`.
//!
//! The vDSO is no file, so it can't take a uprobe. The last instruction that such a call runs in a
//! file is the caller's jump or call through its GOT, and the probe goes there.

use probe_binary::arch::Flow;

use super::{Copy, Targets};

/// What the vDSO has. An IFUNC of such a name exists to choose it, though its code may not show that:
/// a recent glibc only returns an address that the loader has looked up.
const VDSO_FUNCTIONS: [&str; 5] =
    ["time", "gettimeofday", "clock_gettime", "clock_getres", "getcpu"];

/// The places that stand for the function's entry, if it is one of the vDSO and has known callers.
pub(super) fn entries_in_callers(function: &Copy, targets: &Targets) -> Option<Vec<Copy>> {
    let (library, name) = (function.binary, &function.name);
    function.is_resolver().then_some(())?;
    let aliases = Vec::from_iter(library.symbols().starting_at(function.address).map(|it| it.name));
    aliases.iter().any(|alias| VDSO_FUNCTIONS.contains(alias)).then_some(())?;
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
