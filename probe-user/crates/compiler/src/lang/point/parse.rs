//! Reads a probe point from the outside in: pattern, modifier, line or offset, then the name.

use std::ops::RangeInclusive;

use probe_host::error::{Error, Result};

use super::fragment::Fragment;
use super::{ALL_LINES, CodePlace, FunctionName, Modifier, Point, StaticKind, Within};
use crate::lang::{check_length, counters, excerpt};

const SOURCE_SUFFIXES: [&str; 22] = [
    "c", "h", "cc", "cpp", "cxx", "c++", "C", "hh", "hpp", "hxx", "h++", "tcc", "ipp", "inl",
    "inc", "rs", "go", "s", "S", "asm", "zig", "f90",
];

impl Point {
    pub fn parse(text: &str) -> Result<Self> {
        check_length(text, "probe point")?;
        let text = text.trim();
        Fragment::mask(text)
            .and_then(|mask| point(Fragment::new(text, &mask)))
            .map_err(|error| error.within(text))
    }

    /// `NAME:*` as the lines of a function. Any other point stays as it is.
    pub(crate) fn star_as_lines(self) -> Self {
        match self {
            Self::Static { kind: None, provider, name } if name == "*" => {
                let is_glob = provider.contains(['*', '?', '[']);
                let function = FunctionName { name: provider, is_glob, qualifier: None };
                let place = CodePlace::Function(function, Within::Lines(ALL_LINES));
                Self::Code { place, modifier: None }
            }
            other => other,
        }
    }

    /// The return of the function that this point names.
    pub(crate) fn at_return(self) -> Result<Self> {
        let place = match self {
            Self::Code { place, modifier: None | Some(Modifier::Return) } => Some(place),
            Self::Static { .. } => return Err(static_has_no_code()),
            Self::Syscall(_) => {
                return Err(Error::request("a system call has no code of its own to follow")
                    .hint("name the kernel's function for it"));
            }
            Self::Counter(_) | Self::Watch(_) => {
                return Err(Error::request("a counter or a watchpoint has no return or latency"));
            }
            _ => None,
        };
        let place = match place {
            Some(CodePlace::Function(name, Within::Entry | Within::Offset(0))) => {
                CodePlace::Function(name, Within::Entry)
            }
            Some(address @ CodePlace::Address(_)) => address,
            _ => {
                return Err(Error::request(
                    "`%return` goes with a function, not with a line or an offset",
                )
                .hint("write `FUNC%return`; to see what a line did, use `%next`"));
            }
        };
        Ok(Self::Code { place, modifier: Some(Modifier::Return) })
    }
}

fn static_has_no_code() -> Error {
    Error::request("a tracepoint or marker has no lines, offsets or returns")
        .hint("write `provider:name` alone; a C++ name takes `::`")
}

fn point(whole: Fragment<'_>) -> Result<Point> {
    if let Some(rate) = whole.strip_prefix("profile:").filter(Fragment::starts_with_digit) {
        let hertz = rate.text.parse().ok().filter(|hertz| *hertz > 0);
        return hertz.map(|hertz| Point::Profile { hertz }).ok_or_else(|| {
            rate.error("a timer's rate is a whole number of hertz above 0").hint("try `profile:99`")
        });
    }
    // With a second colon, the word is a namespace.
    let after = |prefix| whole.strip_prefix(prefix).filter(|rest| !rest.mask.starts_with(':'));
    if let Some(event) = after("perf:") {
        return counter(event);
    }
    if let Some(name) = after("syscall:") {
        return Ok(Point::Syscall(name.text.trim_end_matches("%return").to_owned()));
    }
    if let Some(object) = after("watch:") {
        if object.text.trim().is_empty() {
            return Err(whole.error("expected what to watch").hint("try `watch:VARIABLE`"));
        }
        return Ok(Point::Watch(object.text.to_owned()));
    }
    let (head, pattern, is_next) = match whole.split_once(';') {
        Some((head, pattern)) => {
            let before_next = pattern.text.strip_suffix("%next");
            let text = before_next.unwrap_or(pattern.text);
            if text.trim().is_empty() {
                return Err(pattern.error("expected the line's text after `;`"));
            }
            (head, Some(Within::Pattern(text.to_owned())), before_next.is_some())
        }
        None => (without_function_size(whole), None, false),
    };
    let (head, modifier) = modifier(head)?;
    let modifier = modifier.or(is_next.then_some(Modifier::Next));
    let (name, within) = match (position(head)?, pattern) {
        (Some(_), Some(_)) => {
            return Err(whole
                .error("a pattern doesn't go with a line or an offset")
                .hint("drop one"));
        }
        (Some(position), None) => position,
        (None, pattern) => (head, pattern.unwrap_or(Within::Entry)),
    };
    if name.text.is_empty() {
        return Err(whole.error("this probe point lacks a function or a file"));
    }
    if name.split_at_lone_colon().is_some() && !is_file(name) {
        let point = static_point(name)?;
        if modifier.is_some() || within != Within::Entry {
            return Err(whole.blame(static_has_no_code()));
        }
        return Ok(point);
    }
    if modifier == Some(Modifier::Next) && matches!(within, Within::Lines(_)) {
        return Err(whole
            .error("`%next` goes with one line, not with a range")
            .hint("move the range"));
    }
    let place = place(name, within)?;
    match modifier {
        Some(Modifier::Return) => {
            Point::Code { place, modifier: None }.at_return().map_err(|error| whole.blame(error))
        }
        _ => Ok(Point::Code { place, modifier }),
    }
}

/// Without a period, a software counter fires for each of its events.
fn counter(text: Fragment<'_>) -> Result<Point> {
    let (name, period) = match text.split_once(':') {
        Some((name, period)) => (name, Some(number(period)?)),
        None => (text, None),
    };
    let mut counter = counters::find(name.text, period).map_err(|error| text.blame(error))?;
    if period.is_none() && counter.is_software() && !counters::is_clock(counter) {
        counter.period = 1;
    }
    Ok(Point::Counter(counter))
}

/// `A-B`, `A-` or `*`.
pub fn line_range(text: &str) -> Option<RangeInclusive<u32>> {
    match text.split_once('-') {
        Some((first, "")) => Some(first.parse().ok()?..=u32::MAX),
        Some((first, last)) => Some(first.parse().ok()?..=last.parse().ok()?),
        None => (text == "*").then_some(ALL_LINES),
    }
}

/// Splits off `:A-B`, and `:*` where what comes before it can't be a provider.
fn lines(text: Fragment<'_>) -> Result<Option<(Fragment<'_>, Within)>> {
    let split = text.rsplit_once(':').filter(|(name, _)| !name.mask.ends_with(':'));
    let Some((name, end, range)) = split.and_then(|(a, b)| Some((a, b, line_range(b.mask)?)))
    else {
        return Ok(None);
    };
    if range.is_empty() {
        return Err(end.error("the range ends before it starts"));
    }
    let is_code =
        is_file(name) || name.mask.contains(['"', '@', '(', '<']) || name.mask.contains("::");
    Ok((is_code || end.mask != "*").then_some((name, Within::Lines(range))))
}

/// The kernel writes a place in an oops or a stack as `f+0x5/0x370`, with the function's size last.
fn without_function_size(text: Fragment<'_>) -> Fragment<'_> {
    let is_hex = |part: Fragment<'_>| part.mask.starts_with("0x") && number(part).is_ok();
    let ends_in_offset =
        |place: Fragment<'_>| place.rsplit_once('+').is_some_and(|(_, end)| is_hex(end));
    match text.rsplit_once('/') {
        Some((place, size)) if is_hex(size) && ends_in_offset(place) => place,
        _ => text,
    }
}

fn modifier(text: Fragment<'_>) -> Result<(Fragment<'_>, Option<Modifier>)> {
    let Some((head, word)) = text.rsplit_once('%') else { return Ok((text, None)) };
    let modifier = match word.mask {
        "return" => Modifier::Return,
        "next" => Modifier::Next,
        // A marker's prefix, `operator%`, or an escape such as `%2e` in a Go symbol.
        _ if head.text.is_empty() || head.ends_in_operator() => return Ok((text, None)),
        other if !other.bytes().all(|byte| byte.is_ascii_alphabetic()) => return Ok((text, None)),
        other => {
            return Err(word
                .error(format!("there is no `%{}`", excerpt(other)))
                .hint("a point can end in `%return` or `%next`"));
        }
    };
    Ok((head, Some(modifier)))
}

/// Splits off `:LINE`, a range of lines or `+OFFSET`.
fn position(text: Fragment<'_>) -> Result<Option<(Fragment<'_>, Within)>> {
    if let Some(found) = lines(text)? {
        return Ok(Some(found));
    }
    let numbered = |sign| text.rsplit_once(sign).filter(|(_, number)| number.starts_with_digit());
    let is_word = |number: &Fragment<'_>| number.text.bytes().all(|b| b.is_ascii_alphanumeric());
    if let Some((name, line)) = numbered(':').filter(|(name, _)| !name.mask.ends_with(':')) {
        if line.text.bytes().all(|byte| byte.is_ascii_digit()) {
            let number =
                line.text.parse().map_err(|_| line.error("this line number is too large"))?;
            return Ok(Some((name, Within::Line(number))));
        }
        // Tracepoints such as `9p:9p_client_req` start with a digit too.
        if is_file(name) || line.mask.contains(['@', '-', '+']) {
            return Err(line
                .error("expected a line number or a range")
                .hint("write `FILE:LINE`, `FILE:A-B`, `FUNC:N` or `FUNC@FILE:N`"));
        }
    }
    match numbered('+').filter(|(_, offset)| is_word(offset)) {
        Some((name, offset)) => Ok(Some((name, Within::Offset(number(offset)?)))),
        None => Ok(None),
    }
}

fn number(text: Fragment<'_>) -> Result<u64> {
    let parsed = match text.text.to_ascii_lowercase().strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.text.parse(),
    };
    parsed.map_err(|_| text.error("expected a number of 64 bits, in decimal or after `0x` in hex"))
}

pub(crate) fn has_source_suffix(path: &str) -> bool {
    path.rsplit_once('.').is_some_and(|(_, end)| SOURCE_SUFFIXES.contains(&end))
}

/// Quotes keep a Go function such as `"net/http.Get"` from being a path.
fn is_file(name: Fragment<'_>) -> bool {
    let has_suffix = has_source_suffix(&name.unquoted());
    let has_directory = name.split_once('/').is_some_and(|(first, _)| {
        !first.ends_in_operator() && first.split_at_lone_colon().is_none()
    });
    (has_suffix || has_directory) && !name.mask.contains('@')
}

fn place(name: Fragment<'_>, within: Within) -> Result<CodePlace> {
    match within {
        Within::Line(0) if is_file(name) => Err(name.error("a file's lines count from 1")),
        Within::Line(line) if is_file(name) => {
            Ok(CodePlace::FileLine { file: name.unquoted(), line })
        }
        Within::Lines(lines) if is_file(name) => {
            Ok(CodePlace::FileLines { file: name.unquoted(), lines })
        }
        Within::Pattern(pattern) if is_file(name) => {
            Ok(CodePlace::FilePattern { file: name.unquoted(), pattern })
        }
        _ if name.starts_with_digit() => address(name, &within).map(CodePlace::Address),
        _ => Ok(CodePlace::Function(function_name(name)?, within)),
    }
}

fn address(text: Fragment<'_>, within: &Within) -> Result<u64> {
    if !text.text.to_ascii_lowercase().starts_with("0x") {
        return Err(text
            .error("a function's name can't start with a digit")
            .hint("an address starts with `0x`, and a line is `FILE:LINE`"));
    }
    let offset = match within {
        Within::Entry => 0,
        Within::Offset(offset) => *offset,
        Within::Line(_) | Within::Lines(_) | Within::Pattern(_) => {
            return Err(text
                .error("an address has no lines")
                .hint("name the function or the file"));
        }
    };
    number(text)?.checked_add(offset).ok_or_else(|| text.error("the sum doesn't fit in 64 bits"))
}

fn function_name(text: Fragment<'_>) -> Result<FunctionName> {
    let (name, qualifier) = match text.split_once('@') {
        Some((name, rest)) => (name, Some(rest.strip_prefix("@").unwrap_or(rest).unquoted())),
        None => (text, None),
    };
    if name.unquoted().is_empty() || qualifier.as_deref() == Some("") {
        return Err(text
            .error("a name is missing here")
            .hint("write `FUNC`, `FUNC@FILE`, `FUNC@VERSION` or `FILE:LINE`"));
    }
    if let Some((head, _)) =
        name.rsplit_once('%').filter(|(_, end)| matches!(end.mask, "return" | "next"))
    {
        return Err(name
            .after(head)
            .error("`%return` or `%next` comes once, at the end of the point"));
    }
    Ok(FunctionName { name: name.unquoted(), is_glob: name.is_glob(), qualifier })
}

fn static_point(text: Fragment<'_>) -> Result<Point> {
    let prefixes = [
        ("tracepoint:", StaticKind::Tracepoint),
        ("%", StaticKind::Marker),
        ("sdt_", StaticKind::Marker),
    ];
    let (kind, rest) = prefixes
        .into_iter()
        .find_map(|(prefix, kind)| Some((Some(kind), text.strip_prefix(prefix)?)))
        .unwrap_or((None, text));
    // perf spells a marker with both prefixes too.
    let rest =
        if text.mask.starts_with('%') { rest.strip_prefix("sdt_").unwrap_or(rest) } else { rest };
    match rest.split_at_lone_colon() {
        Some((provider, name))
            if !provider.text.is_empty() && !name.text.is_empty() && !name.mask.contains(':') =>
        {
            Ok(Point::Static { kind, provider: provider.unquoted(), name: name.unquoted() })
        }
        _ => Err(text
            .error("expected `provider:name`, `FILE:LINE` or `FUNC:N`")
            .hint("a program or library is named apart, with `-x`")),
    }
}
