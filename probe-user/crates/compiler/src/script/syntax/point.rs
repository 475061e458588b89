//! Attach points, such as `kprobe:vfs_*` and `interval:1s`.

use probe_host::error::{Error, Result};

use super::unsupported;
use crate::lang::limits::MAX_TEXT_LEN;
use crate::lang::literal::{SECOND, nanoseconds_in, script_integer};
use crate::lang::point::{has_source_suffix, line_range};
use crate::lang::{counters, excerpt};
use crate::script::ast::{AttachPoint, CodeProvider, ITERATORS};

/// Each provider's name, its other names, and how its points are written.
pub(super) const PROVIDERS: [(&str, &[&str], &str); 18] = [
    ("begin", &[], "`begin`"),
    ("end", &[], "`end`"),
    ("interval", &["i"], "`interval:1s`, `interval:ms:100` or `interval:hz:10`"),
    ("profile", &["p"], "`profile:hz:99`, `profile:ms:10` or `profile:10ms`"),
    ("kprobe", &["k"], "`kprobe:[MODULE:]FUNCTION` or `kprobe:\"FILE:LINE\"`"),
    ("kretprobe", &["kr"], "`kretprobe:[MODULE:]FUNCTION`"),
    ("uprobe", &["u"], "`uprobe:BINARY:FUNCTION` or `uprobe:BINARY@FILE:LINE`"),
    ("uretprobe", &["ur"], "`uretprobe:BINARY:FUNCTION`"),
    ("fentry", &["f", "kfunc"], "`fentry:[MODULE:]FUNCTION`"),
    ("fexit", &["fr", "kretfunc"], "`fexit:[MODULE:]FUNCTION`"),
    ("tracepoint", &["t"], "`tracepoint:GROUP:NAME`"),
    ("rawtracepoint", &["rt"], "`rawtracepoint:NAME`"),
    ("syscall", &[], "`syscall:NAME`"),
    ("usdt", &["U"], "`usdt:BINARY:[PROVIDER:]NAME`"),
    ("software", &["s"], "`software:EVENT[:PERIOD]`"),
    ("hardware", &["h"], "`hardware:EVENT[:PERIOD]`"),
    ("watchpoint", &["w"], "`watchpoint:[BINARY:]VARIABLE` or `watchpoint:0xADDRESS:LENGTH:w`"),
    ("iter", &["it"], "`iter:task`, `iter:task_file` or `iter:task_vma`"),
];

const LACKING: [(&str, &str); 4] =
    [("asyncwatchpoint", "aw"), ("self", "self"), ("bench", "bench"), ("test", "test")];

pub(super) fn parse(text: &str, positional: &[String]) -> Result<AttachPoint> {
    let longest_argument = positional.iter().map(String::len).max().unwrap_or(0);
    if text.len() + text.matches('$').count() * longest_argument > MAX_TEXT_LEN {
        return Err(Error::request(format!("this point is longer than {MAX_TEXT_LEN} bytes")));
    }
    let parts = split(text, positional)?;
    let parts: Vec<&str> = parts.iter().map(String::as_str).collect();
    let (written, parts) = parts.split_first().unwrap_or((&"", &[]));
    let known = PROVIDERS
        .iter()
        .find(|(name, others, _)| name.eq_ignore_ascii_case(written) || others.contains(written));
    let Some((provider, _, usage)) = known else { return Err(unknown_provider(written)) };
    if let ("software" | "hardware", [name] | [name, _]) = (*provider, parts) {
        let period = parts.get(1).filter(|period| !period.is_empty());
        let period = period.map(|period| script_integer(period).unwrap_or(0));
        return counters::find(name, period).map(AttachPoint::Counter);
    }
    let is_complete = parts.last() != Some(&"");
    point(provider, parts).filter(|_| is_complete).ok_or_else(|| {
        Error::request(format!("this is not a point of `{provider}`"))
            .hint(format!("write {usage}"))
    })
}

fn unknown_provider(written: &str) -> Error {
    let names = PROVIDERS.map(|(name, ..)| name);
    let error = match LACKING.iter().find(|(name, short)| [*name, *short].contains(&written)) {
        Some((name, _)) => unsupported(format_args!("`{name}` probes")),
        None => Error::request(format!("there is no kind of probe `{}`", excerpt(written)))
            .suggest(written, names),
    };
    error.hint(format!("the kinds are {}", names.join(", ")))
}

/// Splits at the colons outside quotes, with the parameters put in.
fn split(text: &str, positional: &[String]) -> Result<Vec<String>> {
    // A NUL stands in for an escaped quote, which is part of a name.
    let text = text.replace("\\\"", "\0");
    if text.matches('"').count() % 2 == 1 {
        return Err(Error::request("a quote in this point is never closed"));
    }
    let (mut parts, mut part) = (Vec::new(), String::new());
    for (index, stretch) in text.split('"').enumerate() {
        if index % 2 == 1 {
            part.push_str(&stretch.replace('\0', "\""));
            continue;
        }
        for c in with_parameters(stretch, positional)?.chars() {
            if c == ':' { parts.push(std::mem::take(&mut part)) } else { part.push(c) }
        }
    }
    parts.push(part);
    Ok(parts)
}

fn with_parameters(text: &str, positional: &[String]) -> Result<String> {
    let mut pieces = text.split('$');
    let mut whole = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let after = piece.trim_start_matches(|c: char| c.is_ascii_digit());
        let digits = &piece[..piece.len() - after.len()];
        let index = digits.parse::<usize>().ok().and_then(|number| number.checked_sub(1));
        match index.and_then(|index| positional.get(index)) {
            _ if digits.is_empty() => whole.push('$'),
            Some(value) => whole.push_str(value),
            None => {
                return Err(Error::request(format!("this point needs the argument `${digits}`"))
                    .hint("give it after the script, as in `bprobe run SCRIPT ARG`"));
            }
        }
        whole.push_str(after);
    }
    Ok(whole)
}

fn point(provider: &str, parts: &[&str]) -> Option<AttachPoint> {
    let marker = |binary: &str, provider: &str, name: &str| AttachPoint::Marker {
        binary: named(binary),
        provider: named(provider).unwrap_or_else(|| "*".to_owned()),
        name: name.to_owned(),
    };
    Some(match (provider, parts) {
        ("begin", []) => AttachPoint::Begin,
        ("end", []) => AttachPoint::End,
        ("interval", _) => AttachPoint::Interval { period_ns: period(parts)? },
        ("profile", _) => AttachPoint::Profile { period_ns: period(parts)? },
        ("kprobe", _) => in_kernel(CodeProvider::Kprobe, parts)?,
        ("kretprobe", _) => in_kernel(CodeProvider::Kretprobe, parts)?,
        ("fentry", _) => in_kernel(CodeProvider::Fentry, parts)?,
        ("fexit", _) => in_kernel(CodeProvider::Fexit, parts)?,
        ("uprobe", _) => in_binary(CodeProvider::Uprobe, parts)?,
        ("uretprobe", _) => in_binary(CodeProvider::Uretprobe, parts)?,
        ("tracepoint", [group, name]) if !group.is_empty() => {
            AttachPoint::Tracepoint { group: (*group).to_owned(), name: (*name).to_owned() }
        }
        ("tracepoint", [glob]) if glob.contains('*') => {
            AttachPoint::Tracepoint { group: (*glob).to_owned(), name: "*".to_owned() }
        }
        ("rawtracepoint", [name] | [_, name]) => {
            AttachPoint::RawTracepoint { name: (*name).to_owned() }
        }
        ("watchpoint", [address, length @ ("1" | "2" | "4" | "8"), "w"]) => {
            let (address, bits) = (script_integer(address)?, 8 * script_integer(length)?);
            AttachPoint::Watch { binary: None, object: format!("{address:#x}:u{bits}") }
        }
        ("watchpoint", [object]) => AttachPoint::Watch { binary: None, object: (*object).into() },
        ("watchpoint", [binary, object]) if script_integer(binary).is_none() => {
            AttachPoint::Watch { binary: named(binary), object: (*object).into() }
        }
        ("syscall", [name]) => AttachPoint::Syscall { name: (*name).to_owned() },
        ("iter", [name]) => {
            AttachPoint::Iterator { name: ITERATORS.into_iter().find(|it| it == name)? }
        }
        ("usdt", [name]) => marker("", "", name),
        ("usdt", [binary, name]) => marker(binary, "", name),
        ("usdt", [binary, provider, name]) => marker(binary, provider, name),
        _ => return None,
    })
}

/// None for a part that leaves the choice open.
fn named(part: &str) -> Option<String> {
    (!matches!(part, "" | "*")).then(|| part.to_owned())
}

fn in_kernel(provider: CodeProvider, parts: &[&str]) -> Option<AttachPoint> {
    let (module, point) = match parts {
        [] => return None,
        [_] => (None, parts),
        [_, line]
            if line.parse::<u32>().is_ok() || (*line != "*" && line_range(line).is_some()) =>
        {
            (None, parts)
        }
        [module, point @ ..] => (named(module), point),
    };
    Some(AttachPoint::Code { provider, binary: None, module, point: point.join(":") })
}

fn in_binary(provider: CodeProvider, parts: &[&str]) -> Option<AttachPoint> {
    let (binary, point) = match parts {
        [] => return None,
        [place, line]
            if line.parse::<u32>().is_ok()
                && let Some((binary, file)) = place.rsplit_once('@')
                && has_source_suffix(file) =>
        {
            let (binary, point) = (named(binary), format!("{file}:{line}"));
            return Some(AttachPoint::Code { provider, binary, module: None, point });
        }
        [_] => (None, parts),
        [binary, "cpp", point @ ..] if !point.is_empty() => (named(binary), point),
        [binary, point @ ..] => (named(binary), point),
    };
    Some(AttachPoint::Code { provider, binary, module: None, point: point.join(":") })
}

fn period(parts: &[&str]) -> Option<u64> {
    let nanoseconds = match parts {
        [duration] => script_integer(duration),
        ["hz", rate] => SECOND.checked_div(script_integer(rate)?),
        [unit @ ("s" | "ms" | "us"), count] => {
            script_integer(count)?.checked_mul(nanoseconds_in(unit)?)
        }
        _ => None,
    };
    // As in bpftrace: less than a microsecond means that the unit was forgotten.
    nanoseconds.filter(|period| *period >= 1_000)
}
