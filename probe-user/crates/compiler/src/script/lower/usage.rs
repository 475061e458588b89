//! How each function is called, for the error about a call that fits none.

use probe_host::error::Error;

use super::aggregations::is_aggregation;
use crate::lang::unsupported;
use crate::values::{builtin_names, wrong_arguments};

/// Each function that only scripts have, with how it is called.
const USAGES: [&str; 28] = [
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
    "find(@map, KEY, $variable)",
    "system(FORMAT, ...)",
    "signal(SIGNAL)",
    "signal_thread(SIGNAL)",
    "fail(FORMAT, ...)",
    "static_assert(CONDITION, MESSAGE)",
    "assert_str(VALUE)",
    "typeinfo(VALUE)",
    "is_literal(VALUE)",
    "is_str(VALUE)",
    "is_ptr(VALUE)",
    "is_array(VALUE)",
    "is_integer(VALUE)",
    "is_unsigned_integer(VALUE)",
];

pub(super) fn bad_call(name: &str) -> Error {
    let function = |usage: &'static str| usage.split('(').next().unwrap_or(usage);
    match name {
        "override" | "write_user" => Error::request(format!(
            "{name}() changes what the traced code computes, which bprobe never does"
        )),
        "debugf" => unsupported("debugf()").hint("use printf() or warnf()"),
        "skboutput" => unsupported("skboutput()").hint("buf() shows a packet's bytes"),
        "socket_cookie" => {
            unsupported("socket_cookie()").hint("use the socket's address as the key")
        }
        "unwatch" | "kfunc_exist" | "kfunc_allowed" => unsupported(format_args!("{name}()")),
        _ if is_aggregation(name) => {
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
