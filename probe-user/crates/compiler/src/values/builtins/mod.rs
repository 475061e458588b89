//! The functions that give a value, in `attach` and in scripts alike.

mod addresses;
mod kernel;
mod network;
mod paths;
mod strings;
mod tasks;

use std::ops::RangeInclusive;

use probe_common::plan::{Expr, Space, Width};
use probe_common::script::Rendering;
use probe_host::error::{Error, Result};
use probe_host::escape::harmless;

use super::strings::literal;
use super::{Lowerer, Operand, Ty, Value};
use crate::lang::ast::{self, ExprKind};

/// It gets a number of arguments that its builtin allows.
type Lower = fn(&mut Lowerer<'_>, &[CallArgument<'_>]) -> Result<Value>;

pub(super) struct Builtin {
    name: &'static str,
    /// How its arguments are written, for errors.
    parameters: &'static str,
    /// `None` if its arguments are not all values, so that the parser or the walk handles it.
    function: Option<(RangeInclusive<usize>, Lower)>,
}

const fn function(
    name: &'static str,
    parameters: &'static str,
    arity: RangeInclusive<usize>,
    lower: Lower,
) -> Builtin {
    Builtin { name, parameters, function: Some((arity, lower)) }
}

const fn special_form(name: &'static str, parameters: &'static str) -> Builtin {
    Builtin { name, parameters, function: None }
}

#[rustfmt::skip]
static BUILTINS: &[Builtin] = &[
    function("str", "ADDRESS[, LENGTH]", 1..=2, |l, a| l.string_at(&a[0], a.get(1))),
    function("buf", "ADDRESS[, LENGTH]", 1..=2, |l, a| l.buffer_at(&a[0], a.get(1))),
    function("strlen", "STRING", 1..=1, |l, a| l.length_of_string(&a[0])),
    function("len", "VALUE", 1..=1, |l, a| l.length_of_any(&a[0])),
    function("strncmp", "A, B, LENGTH", 3..=3, |l, a| l.compare_starts(&a[0], &a[1], &a[2])),
    function("startswith", "STRING, START", 2..=2, |l, a| l.starts_with(&a[0], &a[1])),
    function("contains", "STRING, PART", 2..=2, |l, a| l.contains(&a[0], &a[1])),
    function("strcontains", "STRING, PART", 2..=2, |l, a| l.contains(&a[0], &a[1])),
    function("strstr", "STRING, PART", 2..=2, |l, a| l.position(&a[0], &a[1])),
    function("str_concat", "STRING, STRING", 2..=2, |l, a| l.concatenation(&a[0], &a[1])),
    function("strcap", "STRING", 1..=1, |l, a| l.capacity(&a[0])),
    function("memcmp", "A, B, LENGTH", 3..=3, |l, a| l.compare_bytes([&a[0], &a[1]], &a[2])),
    function("path", "POINTER[, LENGTH]", 1..=2, |l, a| l.path(&a[0], a.get(1))),

    function("ntohs", "INTEGER", 1..=1, |l, a| l.swap_bytes(&a[0], Some(Width::W16))),
    function("htons", "INTEGER", 1..=1, |l, a| l.swap_bytes(&a[0], Some(Width::W16))),
    function("ntohl", "INTEGER", 1..=1, |l, a| l.swap_bytes(&a[0], Some(Width::W32))),
    function("htonl", "INTEGER", 1..=1, |l, a| l.swap_bytes(&a[0], Some(Width::W32))),
    function("bswap", "INTEGER", 1..=1, |l, a| l.swap_bytes(&a[0], None)),
    function("ntop", "[FAMILY, ]ADDRESS", 1..=2, |l, a| match a {
        [family, address] => l.ip_address(Some(family), address),
        _ => l.ip_address(None, &a[0]),
    }),
    function("pton", "TEXT", 1..=1, |l, a| l.parsed_ip_address(&a[0])),
    function("macaddr", "ADDRESS", 1..=1, |l, a| l.mac_address(&a[0])),

    function("strerror", "NUMBER", 1..=1, |l, a| a[0].rendered(l, Rendering::ErrorText)),
    function("syscall_name", "NUMBER[, IS_32_BIT]", 1..=2, |l, a| {
        let is_compat = a.get(1).map(|it| it.integer(l)).transpose()?.map(|(_, it)| it);
        a[0].integer(l).map(|(_, number)| l.syscall_name(number, is_compat))
    }),
    function("signal_name", "NUMBER", 1..=1, |l, a| a[0].rendered(l, Rendering::SignalName)),
    function("strftime", "FORMAT, NSECS", 2..=2, |l, a| {
        a[0].format(l).and_then(|format| a[1].rendered(l, Rendering::Time { format }))
    }),
    function("cgroup_path", "ID", 1..=2, |l, a| l.cgroup_path(&a[0], a.get(1))),
    function("cgroupid", "PATH", 1..=1, |l, a| l.cgroup_id(&a[0])),

    function("ppid", "[TASK]", 0..=1, |l, a| l.of_given_task(a.first(), &["real_parent", "tgid"])),
    function("pcomm", "[TASK]", 0..=1, |l, a| l.of_given_task(a.first(), &["real_parent", "group_leader", "comm"])),
    function("leader_tid", "[TASK]", 0..=1, |l, a| l.of_given_task(a.first(), &["group_leader", "pid"])),
    function("leader_comm", "[TASK]", 0..=1, |l, a| l.of_given_task(a.first(), &["group_leader", "comm"])),
    function("comm", "[PID]", 1..=1, |l, a| a[0].rendered(l, Rendering::ProcessName)),
    function("numaid", "", 0..=0, |l, _| l.numa_node()),
    function("usermode", "", 0..=0, |l, _| l.in_user_mode()),

    function("ksym", "ADDRESS", 1..=1, |l, a| l.symbol_at(&a[0], false)),
    function("usym", "ADDRESS", 1..=1, |l, a| l.symbol_at(&a[0], true)),
    function("kaddr", "NAME", 1..=1, |l, a| {
        a[0].literal(l).map(|name| Value::Word(Ty::U64, l.kernel_address(&name)))
    }),
    function("uaddr", "NAME", 1..=1, |l, a| l.user_address(&a[0])),
    function("kptr", "ADDRESS", 1..=1, |l, a| l.pointer_into(Space::Either, &a[0])),
    function("uptr", "ADDRESS", 1..=1, |l, a| l.pointer_into(Space::User, &a[0])),
    function("reg", "NAME", 1..=1, |l, a| l.register_named(&a[0])),

    function("IS_ERR", "POINTER", 1..=1, |l, a| l.is_error_pointer(&a[0], false)),
    function("is_err", "POINTER", 1..=1, |l, a| l.is_error_pointer(&a[0], false)),
    function("IS_ERR_OR_NULL", "POINTER", 1..=1, |l, a| l.is_error_pointer(&a[0], true)),
    function("PTR_ERR", "POINTER", 1..=1, |l, a| l.pointer_error(&a[0])),
    function("MAJOR", "DEVICE", 1..=1, |l, a| l.device_part(&a[0], true)),
    function("MINOR", "DEVICE", 1..=1, |l, a| l.device_part(&a[0], false)),
    function("file_inode", "FILE", 1..=1, |l, a| l.file_inode(&a[0])),
    function("tcp_sk", "SK", 1..=1, |l, a| l.socket_as(&a[0], "tcp_sock")),
    function("udp_sk", "SK", 1..=1, |l, a| l.socket_as(&a[0], "udp_sock")),
    function("inet_sk", "SK", 1..=1, |l, a| l.socket_as(&a[0], "inet_sock")),
    function("inet_csk", "SK", 1..=1, |l, a| l.socket_as(&a[0], "inet_connection_sock")),
    function("eth_hdr", "SKB", 1..=1, |l, a| l.packet_header(&a[0], "mac_header", "ethhdr")),
    function("ip_hdr", "SKB", 1..=1, |l, a| l.packet_header(&a[0], "network_header", "iphdr")),
    function("ipv6_hdr", "SKB", 1..=1, |l, a| l.packet_header(&a[0], "network_header", "ipv6hdr")),
    function("tcp_hdr", "SKB", 1..=1, |l, a| l.packet_header(&a[0], "transport_header", "tcphdr")),
    function("udp_hdr", "SKB", 1..=1, |l, a| l.packet_header(&a[0], "transport_header", "udphdr")),
    function("in_compat_syscall", "", 0..=0, |l, _| l.in_compat_syscall().map(Value::boolean)),
    special_form("per_cpu", "VARIABLE, CPU"),
    special_form("per_cpu_ptr", "POINTER, CPU"),
    special_form("this_cpu_ptr", "POINTER"),
    special_form("percpu_kaddr", "NAME[, CPU]"),

    special_form("container_of", "POINTER, struct NAME, MEMBER"),
    special_form("offsetof", "struct NAME, MEMBER"),
    special_form("entry", "VALUE"),
    special_form("nsecs", "[monotonic|boot|tai|cputime]"),
    special_form("pid", "[curr_ns|init]"),
    special_form("tid", "[curr_ns|init]"),
];

pub(crate) fn builtin_names() -> impl Iterator<Item = &'static str> {
    BUILTINS.iter().map(|builtin| builtin.name)
}

pub(super) fn find(name: &str) -> Option<&'static Builtin> {
    BUILTINS.iter().find(|builtin| builtin.name == name)
}

/// The error for a call whose arguments don't fit the function's parameters.
pub(crate) fn wrong_arguments(name: &str, usage: &str) -> Error {
    Error::request(format!("{name}() doesn't take these arguments")).hint(format!("write {usage}"))
}

impl Lowerer<'_> {
    /// A builtin that needs no argument also goes by its bare name.
    pub(crate) fn bare_builtin(&mut self, name: &str) -> Result<Option<Value>> {
        let lower = find(name).and_then(|builtin| builtin.taking(0).ok());
        lower.map(|lower| lower(self, &[])).transpose()
    }
}

impl Builtin {
    /// How to lower a call with so many arguments.
    pub(super) fn taking(&self, count: usize) -> Result<Lower> {
        match &self.function {
            Some((arity, lower)) if arity.contains(&count) => Ok(*lower),
            _ => Err(wrong_arguments(self.name, &format!("{}({})", self.name, self.parameters))),
        }
    }
}

/// A lowered argument of a call, with the expression that its errors point at.
pub(crate) struct CallArgument<'e> {
    pub(super) value: Value,
    pub(super) expr: &'e ast::Expr,
}

impl CallArgument<'_> {
    fn blame(&self, error: Error) -> Error {
        self.expr.mark.blame(error)
    }

    fn integer(&self, lowerer: &Lowerer<'_>) -> Result<(Ty, Expr)> {
        lowerer.number(self.value.clone()).map_err(|error| self.blame(error))
    }

    fn operand(&self, lowerer: &Lowerer<'_>) -> Result<Operand> {
        lowerer.operand(self.value.clone()).map_err(|error| self.blame(error))
    }

    pub(crate) fn string(&self, lowerer: &mut Lowerer<'_>) -> Result<Operand> {
        lowerer.text(self.value.clone()).map_err(|error| self.blame(error))
    }

    /// The number, which the output will turn into text.
    fn rendered(&self, lowerer: &Lowerer<'_>, rendering: Rendering) -> Result<Value> {
        Ok(Value::Word(Ty::rendered(rendering), self.integer(lowerer)?.1))
    }

    pub(crate) fn constant(&self, lowerer: &Lowerer<'_>) -> Result<i64> {
        let known = self.integer(lowerer).ok().and_then(|(_, value)| value.as_const());
        let unknown =
            || Error::request("this must be a number that is known before the run starts");
        known.map(u64::cast_signed).ok_or_else(|| self.blame(unknown()))
    }

    pub(crate) fn literal(&self, lowerer: &mut Lowerer<'_>) -> Result<String> {
        let known = literal(&self.string(lowerer)?)
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        known.ok_or_else(|| self.blame(Error::request("this must be a string in quotes")))
    }

    /// A text that is printed as it stands. One that the traced binary supplies is made harmless.
    pub(crate) fn format(&self, lowerer: &mut Lowerer<'_>) -> Result<String> {
        let text = self.literal(lowerer)?;
        Ok(if is_written_out(self.expr) { text } else { harmless(&text).into_owned() })
    }
}

/// Whether it can only be a string that the user wrote.
fn is_written_out(expr: &ast::Expr) -> bool {
    match &expr.kind {
        ExprKind::String(_) => true,
        ExprKind::Conditional { then, otherwise, .. } => {
            is_written_out(then) && is_written_out(otherwise)
        }
        _ => false,
    }
}
