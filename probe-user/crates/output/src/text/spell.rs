//! How values and stacks read in text. Nothing that passes through here can steer a terminal.

use std::fmt::Arguments;
use std::io::Write;

use probe_common::stack::Frame;
use probe_host::escape::printable;

use super::screen::{DIM, Screen};
use super::units;
use crate::model::Stacks;
use crate::push_number;
use crate::value::{Gloss, Remark, Value, escape_invalid, short_name};

pub(super) fn push_value(out: &mut Vec<u8>, value: &Value<'_>) {
    match value {
        Value::Integer(number, gloss) => push_integer(out, *number, gloss),
        Value::Bool(flag) => out.extend_from_slice(if *flag { b"true" } else { b"false" }),
        Value::Single(bits) => push_formatted(out, format_args!("{:?}", f32::from_bits(*bits))),
        Value::Double(bits) => push_formatted(out, format_args!("{:?}", f64::from_bits(*bits))),
        Value::Hex(number) => push_formatted(out, format_args!("{number:#x}")),
        Value::Word(word) | Value::Enumerator(_, word) => push_bare(out, word),
        Value::Bytes(bytes) => out.extend_from_slice(hex::encode(bytes).as_bytes()),
        Value::Text(text) | Value::Verbatim(text) => push_quoted(out, text),
        Value::RawText(bytes) => {
            push_formatted(out, format_args!("\"{}\"", escape_invalid(bytes, within_quotes)));
        }
        Value::Stack(stack) => {
            push_joined(out, *b"[]", &stack.frames, |out, it| push_bare(out, &short_name(it)));
            out.extend_from_slice(if stack.status.is_some() { b"..." } else { b"" });
        }
        Value::List(items) | Value::Tuple(items) => push_joined(out, *b"[]", items, push_value),
        Value::Struct(members) => push_joined(out, *b"{}", members, |out, (name, value)| {
            push_bare(out, name);
            out.push(b'=');
            push_value(out, value);
        }),
        Value::Map(entries) => push_joined(out, *b"{}", entries, |out, entry| match entry {
            Value::List(pair) if let [key, value] = &pair[..] => {
                push_value(out, key);
                out.extend_from_slice(b": ");
                push_value(out, value);
            }
            other => push_value(out, other),
        }),
        Value::Variant(name, content) | Value::Object(name, content) => {
            push_bare(out, name);
            match &**content {
                Value::Struct(_) => push_value(out, content),
                Value::Tuple(parts) => push_joined(out, *b"()", parts, push_value),
                other => push_joined(out, *b"()", std::slice::from_ref(other), push_value),
            }
        }
        Value::Truncated(start) => {
            push_value(out, start);
            out.extend_from_slice(b"...");
        }
        Value::Absent(status) => push_formatted(out, format_args!("<{status}>")),
        Value::Unknown => out.push(b'?'),
        Value::Explained(_, Remark::Instead(meaning)) => push_bare(out, meaning),
        Value::Explained(value, Remark::After(meaning)) => {
            push_value(out, value);
            push_remark(out, meaning);
        }
    }
}

/// A value in a table's key, where a string that is one plain word needs no quotes.
pub fn key(key: &Value<'_>) -> String {
    match key {
        Value::Text(text) | Value::Verbatim(text) if is_plain_word(text) => printable(text).into(),
        _ => value(key),
    }
}

/// A value for a format with quotes of its own: a string as it is, and a number without its gloss.
pub fn plain(it: &Value<'_>) -> String {
    match it {
        Value::Integer(number, _) => number.to_string(),
        Value::Text(text) | Value::Verbatim(text) => printable(text).into(),
        Value::RawText(bytes) => escape_invalid(bytes, |text| printable(text).into()),
        Value::Truncated(start) => plain(start) + "...",
        Value::Explained(value, _) => plain(value),
        _ => value(it),
    }
}

pub(super) fn value(value: &Value<'_>) -> String {
    let mut out = Vec::new();
    push_value(&mut out, value);
    String::from_utf8_lossy(&out).into_owned()
}

fn is_plain_word(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "_-+./:@".contains(c))
}

pub(super) fn push_bare(out: &mut Vec<u8>, text: &str) {
    if is_plain_ascii(text) {
        out.extend_from_slice(text.as_bytes());
    } else {
        out.extend_from_slice(printable(text).as_bytes());
    }
}

fn push_quoted(out: &mut Vec<u8>, text: &str) {
    out.push(b'"');
    if is_plain_ascii(text) {
        out.extend_from_slice(text.as_bytes());
    } else {
        out.extend_from_slice(within_quotes(text).as_bytes());
    }
    out.push(b'"');
}

fn within_quotes(text: &str) -> String {
    printable(&text.replace('\\', r"\\").replace('"', "\\\"")).into_owned()
}

/// The usual case, in which no character needs a closer look.
fn is_plain_ascii(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'"' && byte != b'\\')
}

fn push_integer(out: &mut Vec<u8>, number: i128, gloss: &Gloss<'_>) {
    if *gloss == Gloss::Duration {
        return units::push_duration(out, number);
    }
    match i64::try_from(number) {
        Ok(narrow) => push_number(out, narrow),
        Err(_) => push_number(out, number),
    }
    match (gloss, u8::try_from(number)) {
        (Gloss::Name(name), _) => push_remark(out, name),
        (Gloss::Char, Ok(byte @ (b' '..=b'~' | b'\t' | b'\n' | b'\r'))) => {
            push_formatted(out, format_args!(" ({:?})", char::from(byte)));
        }
        _ => {}
    }
}

fn push_remark(out: &mut Vec<u8>, remark: &str) {
    out.extend_from_slice(b" (");
    push_bare(out, remark);
    out.push(b')');
}

fn push_joined<T>(
    out: &mut Vec<u8>,
    [open, close]: [u8; 2],
    parts: &[T],
    push: impl Fn(&mut Vec<u8>, &T),
) {
    out.push(open);
    for (index, part) in parts.iter().enumerate() {
        if index > 0 {
            out.extend_from_slice(b", ");
        }
        push(out, part);
    }
    out.push(close);
}

fn push_formatted(out: &mut Vec<u8>, text: Arguments<'_>) {
    // Writing to memory can't fail.
    let _ = out.write_fmt(text);
}

/// One indented line a frame, innermost first, with a rule between the kernel's and the user's.
pub(super) fn stack_lines(stacks: &Stacks, screen: &Screen) -> Vec<String> {
    const INDENT: &str = "        ";
    let mut lines = Vec::new();
    if stacks.kernel.is_none() && stacks.user.is_none() {
        return lines;
    }
    for (index, (name, stack)) in stacks.named().enumerate() {
        if index > 0 {
            lines.push(screen.paint(DIM, &format!("{INDENT}--")));
        }
        lines.extend(
            stack.frames.iter().map(|frame| format!("{INDENT}{}", frame_text(frame, screen))),
        );
        lines.extend(stack.status.map(|status| format!("{INDENT}<{name}: {status}>")));
    }
    lines
}

fn frame_text(frame: &Frame, screen: &Screen) -> String {
    let mut text = match (&frame.function, frame.address) {
        // Without a line, only the offset tells the places of a function apart.
        (Some(function), _) => match frame.offset.as_ref().filter(|_| frame.line.is_none()) {
            Some(at) => format!("{}{}+{:#x}", printable(function), printable(at.suffix), at.bytes),
            None => printable(function).into_owned(),
        },
        (None, Some(address)) => format!("{address:#x}"),
        (None, None) => "?".to_owned(),
    };
    let mut place = match (&frame.file, frame.line, &frame.module) {
        (Some(file), Some(line), _) => format!(" at {file}:{line}"),
        (Some(file), None, _) => format!(" at {file}"),
        (None, _, Some(module)) => format!(" in {module}"),
        (None, _, None) => String::new(),
    };
    if frame.inlined {
        place.push_str(" (inlined)");
    }
    text.push_str(&screen.paint(DIM, &printable(&place)));
    text
}
