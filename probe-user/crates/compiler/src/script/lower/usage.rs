//! How each function is called, for the error about a call that fits none.

use probe_host::error::Error;

use super::aggregations::figure_of;

/// Each function, with how it is called.
const USAGES: [&str; 41] = [
    "assert(CONDITION, MESSAGE)",
    "printf(FORMAT, ...)",
    "errorf(FORMAT, ...)",
    "warnf(FORMAT, ...)",
    "print(VALUE) or print(@map[, TOP[, DIV]])",
    "clear(@map)",
    "zero(@map)",
    "delete(@map, KEY)",
    "has_key(@map, KEY)",
    "len(@map)",
    "exit([STATUS])",
    "time([FORMAT])",
    "cat(PATH, ...)",
    "join(ARGV[, SEPARATOR])",
    "str(ADDRESS[, LENGTH])",
    "buf(ADDRESS[, LENGTH])",
    "strlen(STRING)",
    "strncmp(A, B, LENGTH)",
    "strcontains(STRING, PART)",
    "strerror(NUMBER)",
    "strftime(FORMAT, NSECS)",
    "syscall_name(NUMBER)",
    "signal_name(NUMBER)",
    "cgroup_path(ID)",
    "cgroupid(PATH)",
    "ntop([FAMILY, ]ADDRESS)",
    "pton(TEXT)",
    "macaddr(ADDRESS)",
    "bswap(INTEGER)",
    "ksym(ADDRESS)",
    "usym(ADDRESS)",
    "kaddr(NAME)",
    "uaddr(NAME)",
    "kptr(ADDRESS)",
    "uptr(ADDRESS)",
    "reg(NAME)",
    "path(POINTER[, LENGTH])",
    "entry(VALUE)",
    "nsecs()",
    "pid([curr_ns|init])",
    "tid([curr_ns|init])",
];

pub(super) fn bad_call(name: &str) -> Error {
    let function = |usage: &'static str| usage.split('(').next().unwrap_or(usage);
    match name {
        "system" | "signal" | "signal_thread" | "override" => {
            Error::request(format!("{name}() changes the system, and bprobe only looks"))
        }
        "tseries" => Error::request("bprobe doesn't support tseries()")
            .hint("print and clear a map in an `interval` probe"),
        _ if figure_of(name).is_some() => {
            Error::request(format!("{name}() can only be assigned to a map"))
                .hint(format!("write `@name = {name}(...)`"))
        }
        _ => match USAGES.into_iter().find(|usage| function(usage) == name) {
            Some(usage) => Error::request(format!("{name}() doesn't take these arguments"))
                .hint(format!("write {usage}")),
            None => Error::request(format!("there is no function or macro `{name}`")).suggest(
                name,
                USAGES.map(function).into_iter().chain(["count", "sum", "hist", "lhist", "stats"]),
            ),
        },
    }
}
