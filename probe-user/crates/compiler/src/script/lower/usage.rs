//! How each function is called, for the error about a call that fits none.

use probe_host::error::Error;

use super::aggregations::figure_of;
use crate::lang::unsupported;
use crate::values::{builtin_names, wrong_arguments};

/// Each function that only scripts have, with how it is called.
const USAGES: [&str; 14] = [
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
];

pub(super) fn bad_call(name: &str) -> Error {
    let function = |usage: &'static str| usage.split('(').next().unwrap_or(usage);
    match name {
        "system" | "signal" | "signal_thread" | "override" => {
            Error::request(format!("{name}() changes the system, and bprobe only looks"))
        }
        "tseries" => unsupported("tseries()").hint("print and clear a map in an `interval` probe"),
        _ if figure_of(name).is_some() => {
            Error::request(format!("{name}() can only be assigned to a map"))
                .hint(format!("write `@name = {name}(...)`"))
        }
        _ => match USAGES.into_iter().find(|usage| function(usage) == name) {
            Some(usage) => wrong_arguments(name, usage),
            None => Error::request(format!("there is no function or macro `{name}`")).suggest(
                name,
                USAGES
                    .map(function)
                    .into_iter()
                    .chain(builtin_names())
                    .chain(["count", "sum", "hist", "lhist", "stats"]),
            ),
        },
    }
}
