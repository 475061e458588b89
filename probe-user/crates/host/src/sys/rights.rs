//! What this process may do: its capabilities, and what the kernel forbids even to root.

use rustix::thread::CapabilitySet;

use super::setting;

pub const LEAVE_LOCKDOWN: &str = "boot with `lockdown=integrity`, or turn Secure Boot off";
pub const ALLOW_PERF_EVENTS: &str =
    "run `sysctl kernel.perf_event_paranoid=2`, or run bprobe as root";

pub fn has(wanted: CapabilitySet) -> bool {
    rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(wanted))
}

/// Debian and Ubuntu add levels at which CAP_PERFMON is not enough.
pub fn keeps_perf_events_for_admins() -> bool {
    setting("/proc/sys/kernel/perf_event_paranoid") > Some(2)
}

/// The kernel lists the modes, with its own in brackets. Without securityfs there is no list.
pub fn lockdown_mode() -> Option<String> {
    let modes: String = setting("/sys/kernel/security/lockdown")?;
    Some(modes.split_once('[')?.1.split_once(']')?.0.to_owned())
}

/// Why the kernel answers a tracer with "permission denied", and the way out.
pub fn why_denied() -> String {
    let needed = [(CapabilitySet::BPF, "CAP_BPF"), (CapabilitySet::PERFMON, "CAP_PERFMON")];
    let lacking: Vec<&str> =
        needed.into_iter().filter(|(it, _)| !has(*it)).map(|(_, name)| name).collect();
    let is_admin = has(CapabilitySet::SYS_ADMIN);
    let is_in_user_namespace =
        setting::<String>("/proc/self/uid_map").is_some_and(|map| !map.ends_with("4294967295"));
    match lockdown_mode().as_deref() {
        _ if is_in_user_namespace => {
            "root in a user namespace has no right to trace; run bprobe on the host".into()
        }
        _ if !is_admin && !lacking.is_empty() => format!(
            "this process lacks {}; run it as root, or in a privileged container",
            lacking.join(" and ")
        ),
        Some("confidentiality") => format!("the kernel is in lockdown; {LEAVE_LOCKDOWN}"),
        _ if !is_admin && keeps_perf_events_for_admins() => {
            format!("kernel.perf_event_paranoid is above 2; {ALLOW_PERF_EVENTS}")
        }
        _ if !is_admin => "this takes CAP_SYS_ADMIN too; run it as root".into(),
        None => format!("the kernel may be in lockdown; if so, {LEAVE_LOCKDOWN}"),
        Some(_) => "a seccomp filter or a security module forbids it; see its log".into(),
    }
}

/// Advice on how to make the kernel show its addresses, which `kptr_restrict` hides.
pub fn how_to_see_addresses() -> &'static str {
    match has(CapabilitySet::SYSLOG) {
        true => "run `sysctl kernel.kptr_restrict=1`",
        false => "run as root or with CAP_SYSLOG, and with kernel.kptr_restrict at 1 or 0",
    }
}
