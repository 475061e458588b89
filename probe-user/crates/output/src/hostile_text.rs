//! Hostile text, for the tests of every format.

use proptest::prelude::*;

/// Spelled out apart from the code that escapes them.
const STEERING: &str = "\u{2028}\u{2029}\u{61c}\u{200e}\u{200f}\u{202a}\u{202b}\u{202c}\u{202d}\u{202e}\
                        \u{2066}\u{2067}\u{2068}\u{2069}";

/// Text that tries to get out of a terminal's line, a JSON string, a folded frame or an XML element.
pub(crate) fn nasty_text() -> impl Strategy<Value = String> {
    let markup = r#"[;<>&"'\\ ]|]]>|</text><script>|\x1b\[2J"#;
    let pattern = format!(r"([\x00-\x1f\x7f-\x9f]|[{STEERING}\x{{ffff}}]|{markup}|\PC){{0,8}}");
    proptest::string::string_regex(&pattern).unwrap()
}

/// Whether nothing in it steers a terminal, but for newlines and tabs.
pub(crate) fn is_inert(text: &str) -> bool {
    !text.contains(|c: char| (c.is_control() && c != '\n' && c != '\t') || STEERING.contains(c))
}
