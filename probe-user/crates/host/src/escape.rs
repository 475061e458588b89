//! Escapes control characters, so that untrusted text can't control a terminal.

use std::borrow::Cow;
use std::io;

use serde::Serialize;

/// Whether it could move the cursor, end a line, or change the order in which text is shown.
pub fn steers(c: char) -> bool {
    let ends_line = matches!(c, '\u{2028}' | '\u{2029}');
    let sets_direction = matches!(
        c,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    );
    c.is_control() || ends_line || sets_direction
}

/// The text as one line, with escapes such as `\n` and `\u{1b}` in place of control characters.
pub fn printable(text: &str) -> Cow<'_, str> {
    escaped(text, steers)
}

/// As [`printable`], but it keeps lines and tabs: scripts print whole texts.
pub fn harmless(text: &str) -> Cow<'_, str> {
    escaped(text, |c| steers(c) && !matches!(c, '\n' | '\t'))
}

/// For a source snippet. Its renderer escapes ASCII controls itself, so only the others are
/// replaced, and byte offsets stay valid.
pub(crate) fn blotted(text: &str) -> String {
    let stand_in = |c: char| if c.len_utf8() == 2 { '¿' } else { '\u{fffd}' };
    text.chars().map(|c| if steers(c) && !c.is_ascii() { stand_in(c) } else { c }).collect()
}

fn escaped(text: &str, is_unwanted: impl Fn(char) -> bool) -> Cow<'_, str> {
    if !text.contains(&is_unwanted) {
        return Cow::Borrowed(text);
    }
    let mut safe = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if is_unwanted(c) { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    Cow::Owned(safe)
}

/// Appends JSON that reads back as the same value, and is safe to show on a terminal too.
#[inline]
pub fn push_json(out: &mut Vec<u8>, value: &impl Serialize) {
    // Writing to memory can't fail, and all our keys are strings.
    let _ = value.serialize(&mut serde_json::Serializer::with_formatter(out, Inert));
}

/// JSON itself escapes only the first 32 characters.
struct Inert;

impl serde_json::ser::Formatter for Inert {
    #[inline]
    fn write_string_fragment<W>(&mut self, out: &mut W, text: &str) -> io::Result<()>
    where
        W: ?Sized + io::Write,
    {
        if text.bytes().all(|byte| byte <= b'~') {
            return out.write_all(text.as_bytes());
        }
        text.chars().try_for_each(|c| match steers(c) {
            true => write!(out, "\\u{:04x}", u32::from(c)),
            false => out.write_all(c.encode_utf8(&mut [0; 4]).as_bytes()),
        })
    }
}
